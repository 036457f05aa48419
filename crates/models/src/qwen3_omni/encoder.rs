//! The encoder: each step turns one sound or picture into the thinker's rows for it.

use std::collections::VecDeque;
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use compute::Weights;
use plane::{CHUNK_OVERHEAD, Ending, Fault, Input, Intake, Job, Need, Payload, Profile, RawTensor, Work};
use tch::{Device, Kind, Tensor};

use super::audio::AudioTower;
use super::briefing::conditioning;
use super::config::Config;
use super::tracks::{Clip, Grid, Tracks};
use super::vision::VisionTower;
use crate::{Actor, Model, Output, Spec, Streaming, wire};

pub struct Towers {
    audio: AudioTower,
    vision: VisionTower,
}

impl Towers {
    pub fn load(config: &Config, weights: &Weights) -> Result<Self> {
        Ok(Self {
            audio: AudioTower::load(config, &weights.at("thinker.audio_tower"))?,
            vision: VisionTower::load(config, &weights.at("thinker.visual"))?,
        })
    }
}

pub struct Encoder {
    config: Arc<Config>,
    towers: Towers,
}

enum Track {
    Picture(Grid),
    Sound(Clip),
}

/// The tracks that are left.
pub struct Encoding(VecDeque<(Track, RawTensor)>);

impl Encoder {
    pub fn load(spec: &Spec) -> Result<Self> {
        let (config, towers) = super::load_network(spec, Actor::Encoder, Towers::load)?;
        Ok(Self { config: config.into(), towers })
    }

    fn encode(&self, Encoding(tracks): &mut Encoding) -> Result<Vec<Output>> {
        let output = match tracks.pop_front().context("there is no media to encode")? {
            (Track::Sound(clip), raw) => {
                conditioning("sound", self.towers.audio.forward(&wire::receive(&raw, Kind::Float, &[])?, clip))
            }
            (Track::Picture(grid), raw) => {
                let frame: Vec<_> = raw.shape.iter().skip(1).take(2).map(|&side| side.into()).chain([3]).collect();
                conditioning("picture", self.towers.vision.forward(&wire::receive(&raw, Kind::Uint8, &frame)?, grid))
            }
        };
        Ok([output].into_iter().chain(tracks.is_empty().then_some(Payload::End(Ending::default()))).collect())
    }
}

impl Encoding {
    fn new(config: &Config, job: Job) -> Result<Self, Fault> {
        job.sampling.only("encoder", &[])?;
        let Input::Media { parts, tracks: values } = job.input else {
            return Err(Fault::invalid("messages", "has no media"));
        };
        let tracks = Tracks::measure(config, &parts.iter().collect::<Vec<_>>())?.into_iter();
        let tracks = tracks.flat_map(|Tracks { grid, clip }| [grid.map(Track::Picture), clip.map(Track::Sound)]);
        Ok(Self(tracks.flatten().zip(values).collect()))
    }
}

impl Work for Encoding {
    /// The window covers a whole context, and the thinker admits no more.
    fn need(&self) -> Need {
        Need::Credit(0)
    }

    fn feed(&mut self, _: Payload) -> Result<()> {
        bail!("an encoder takes no input from another stage")
    }
}

impl Model for Encoder {
    type State = Encoding;

    fn profile(&self) -> Profile {
        let (text, vision) = (&self.config.thinker_config.text_config, &self.config.thinker_config.vision_config);
        let row = CHUNK_OVERHEAD + 4 * (1 + vision.deepstack_visual_indexes.len() as u64) * text.hidden_size as u64;
        Profile { window: row.saturating_mul(text.max_position_embeddings as u64), ..Profile::default() }
    }

    fn intake(&self) -> Intake<Encoding> {
        let config = self.config.clone();
        Box::new(move |job| Encoding::new(&config, job))
    }

    fn warm_up(&mut self) -> Result<()> {
        let chunk = 2 * self.config.thinker_config.audio_config.n_window;
        let padded = chunk * i64::from(self.config.preprocessor.hop_length);
        let _ = self
            .towers
            .audio
            .forward(&Tensor::zeros([padded], (Kind::Float, Device::Cpu)), Clip { padded, frames: chunk, chunk });
        let image = Tensor::zeros([1, 8, 8, 3], (Kind::Uint8, Device::Cpu));
        let _ = self.towers.vision.forward(&image, Grid { steps: 1, height: 2, width: 2, step_seconds: None });
        Ok(())
    }
}

impl Streaming for Encoder {
    fn step(&mut self, states: &mut [&mut Encoding]) -> Vec<Result<Vec<Output>>> {
        states.iter_mut().map(|state| self.encode(state)).collect()
    }
}
