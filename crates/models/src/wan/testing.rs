//! What the video tests share.

use std::path::{Path, PathBuf};

use compute::Placement;
use tch::{Device, Kind, Tensor};

use super::{Config, Denoiser, Denoising, Options, Prompter, TextEncoder, Vae};
use crate::video::Consumers;
use crate::{Fetch, Spec};

/// The largest difference between two tensors of one shape.
#[track_caller]
pub fn distance(actual: &Tensor, expected: &Tensor) -> f64 {
    assert_eq!(actual.size(), expected.size());
    (actual.to(Device::Cpu).to_kind(Kind::Double) - expected.to(Device::Cpu)).abs().max().double_value(&[])
}

pub struct Disk;

impl Fetch for Disk {
    fn find(&self, name: &Path) -> anyhow::Result<Option<PathBuf>> {
        Ok(name.exists().then(|| name.into()))
    }
}

/// All three stages, in one place.
pub struct Pipeline {
    pub config: Config,
    pub prompter: Prompter,
    pub encoder: TextEncoder,
    pub denoiser: Denoiser,
    pub vae: Vae,
}

impl Pipeline {
    pub fn load(folder: &Path, random_weights: bool, placement: Placement) -> Self {
        tch::set_num_threads(1);
        let path = super::gather(&Disk, folder, random_weights).unwrap();
        let config = Config::read(&path).unwrap();
        let spec = Spec { path, placement, random_weights, cache_tokens: 0 };
        Self {
            prompter: Prompter::load(&spec, &config).unwrap(),
            encoder: TextEncoder::load(&spec, &config).unwrap(),
            denoiser: Denoiser::load(&spec, &config).unwrap(),
            vae: Vae::load(&spec, &config).unwrap(),
            config,
        }
    }

    pub fn embed(&self, prompts: &[&str]) -> Vec<Tensor> {
        prompts.iter().map(|text| self.encoder.encode(&self.prompter.tokenize(text).unwrap().tokens).unwrap()).collect()
    }

    pub fn begin(&self, options: &Options, prompts: [&str; 2]) -> Denoising {
        let plan = self.config.plan(options).unwrap();
        let embeddings = self.embed(&prompts[..1 + usize::from(plan.is_guided())]);
        self.denoiser.begin(plan, &embeddings).unwrap()
    }

    pub fn finish(&self, mut request: Denoising) -> Tensor {
        while !request.is_done() {
            self.denoiser.step(&mut [&mut request]).unwrap();
        }
        request.latents().unwrap()
    }

    /// uint8 `[frames, height, width, 3]` for each step of the decoder.
    pub fn decode(&self, latents: &Tensor) -> Vec<Tensor> {
        let (mut decoding, mut chunks) = (self.vae.begin(latents).unwrap(), Vec::new());
        while !decoding.is_done() {
            let (video, _) = self.vae.step(&mut decoding).unwrap().prepare(true, Consumers::default(), || ()).unwrap();
            chunks.push(video.into_uint8().unwrap().get(0));
        }
        chunks
    }
}
