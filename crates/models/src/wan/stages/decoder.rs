//! The decoder: the VAE, and what it needs of the device's memory.

use anyhow::{Result, ensure};
use compute::Placement;
use plane::{RawTensor, Size};
use tch::{Device, Kind, Tensor};

use crate::video::Unprepared;
use crate::wan::{Config, Decoding, Vae};
use crate::{Actor, Spec, VideoDecoder, wire};

pub struct DecoderStage {
    config: Config,
    vae: Vae,
    placement: Placement,
}

impl DecoderStage {
    pub fn load(spec: &Spec) -> Result<Self> {
        let config = Config::read(&spec.path)?;
        compute::verify_video_kernels(spec.placement)?;
        Ok(Self { vae: Vae::load(spec, &config)?, config, placement: spec.placement })
    }
}

impl VideoDecoder for DecoderStage {
    type Decoding = Decoding;

    /// The other two parts are taken to share the device, if they can.
    fn spare_memory(&self) -> Result<u64> {
        let bytes = |actor| {
            let footprint = self.config.footprint(actor, self.placement)?;
            anyhow::Ok(footprint.weights + u64::from(self.placement.device.is_cuda()) * footprint.workspace)
        };
        let alone = compute::device_memory(self.placement.device)?.saturating_sub(bytes(Actor::Decoder)?);
        Ok(alone.checked_sub(bytes(Actor::Encoder)? + bytes(Actor::Diffusion)?).unwrap_or(alone))
    }

    fn memory_estimate(&self) -> Box<dyn Fn(Size) -> u64 + Send> {
        let (config, kind) = (self.config.clone(), self.placement.kind());
        Box::new(move |size| config.decode_bytes(size, kind))
    }

    fn step_frames(&self) -> u32 {
        self.config.size_rules().frame_step
    }

    fn warm_up(&self) -> Result<()> {
        let latents = Tensor::zeros(self.config.warm_up_plan()?.latent_shape, (Kind::Float, Device::Cpu));
        let mut decoding = self.vae.begin(&latents)?;
        while !decoding.is_done() {
            self.vae.step(&mut decoding)?;
        }
        Ok(())
    }

    fn begin(&self, size: Size, latents: &RawTensor) -> Result<Decoding> {
        ensure!(self.config.size_rules().nearest(size) == size, "this model cannot make a clip of {size:?}");
        self.vae.begin(&wire::receive(latents, Kind::Float, &self.config.latent_shape(size)[1..])?)
    }

    fn step(&self, decoding: &mut Decoding) -> Result<Unprepared> {
        self.vae.step(decoding)
    }

    fn is_done(decoding: &Decoding) -> bool {
        decoding.is_done()
    }
}
