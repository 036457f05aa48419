//! A clip or an image.
//!
//! Frames and narration are taken in the order in which they come, so neither holds back the other's producer.

use std::io::{BufReader, Write};
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context, Result, bail, ensure};
use compute::Placement;
use media::AudioFormat;
use models::rife::{Interpolation, Rife};
use models::video::Prepared;
use plane::{Clip, Ending, Fault, Finish, Notice, Payload, Size, Speech};
use tch::{Device, Kind, Tensor};

use super::PIECE_BYTES;
use super::pictures::Pictures;
use super::sound::Track;
use super::workshop::{Inputs, Outputs, Wake, Workshop};

/// What a materializer's films share.
pub struct Studio {
    pub interpolator: Option<Mutex<Rife>>,
    pub placement: Placement,
}

impl Studio {
    fn interpolate(&self, state: &mut Interpolation, frames: &Tensor) -> Result<Tensor> {
        // The weights never change, so another film's panic has not harmed them.
        let model = self.interpolator.as_ref().context("there is no interpolator")?.lock();
        Ok(model.unwrap_or_else(PoisonError::into_inner).push(state, frames)?.to(Device::Cpu))
    }

    /// It also waits for the weights to reach the device, before other streams read them.
    pub fn warm_up(&self) -> Result<()> {
        if self.interpolator.is_some() {
            let frames = Tensor::zeros([1, 3, 2, 32, 32], (Kind::Float, Device::Cpu));
            self.interpolate(&mut Interpolation::new(1, 1.0)?, &frames).map(drop)?;
        }
        Ok(())
    }
}

pub fn start(studio: &Arc<Studio>, wake: &Wake, clip: Clip, speech: Speech) -> Result<Workshop, Fault> {
    let interpolation = clip.interpolation.map(|(exponent, scale)| Interpolation::new(exponent, scale)).transpose()?;
    if interpolation.is_some() && studio.interpolator.is_none() {
        let problem = "needs a materializer with a `model`, and this server's has none";
        return Err(Fault::invalid("enable_frame_interpolation", problem));
    }
    let film = Film { studio: studio.clone(), clip, interpolation, narration: Track::new(speech, AudioFormat::Wav) };
    Workshop::start(wake, PIECE_BYTES, move |inputs, outputs| film.edit(inputs, outputs))
}

struct Film {
    studio: Arc<Studio>,
    clip: Clip,
    interpolation: Option<Interpolation>,
    narration: Track,
}

impl Film {
    fn edit(mut self, mut inputs: Inputs, mut outputs: Outputs) -> Result<()> {
        self.studio.placement.claim_thread(1)?;
        let (mut size, mut fps) = (self.clip.size(), self.clip.fps);
        if let Some(interpolation) = &self.interpolation {
            (size, fps) = (Size { frames: interpolation.frames(size.frames), ..size }, fps * interpolation.factor());
        }
        let mut pictures = Pictures::start(self.clip.file, size, fps)?;
        let (mut streams, mut ending) = (1 + u8::from(self.clip.narrated), Ending::default());
        while streams > 0 {
            match inputs.next()? {
                Payload::Video { frames, format } => {
                    let mut video = Prepared::receive(format, &frames)?;
                    if let Some(state) = &mut self.interpolation {
                        video = video.interpolate(|frames| self.studio.interpolate(state, frames))?;
                    }
                    outputs.write_all(&pictures.push(video)?)?;
                    outputs.send(Payload::Notice(Notice::Frames { done: pictures.frames(), total: size.frames }))?;
                }
                Payload::Samples { samples, rate } => pictures.narrate(self.narration.push(&samples, rate)?)?,
                Payload::End(end) => {
                    streams -= 1;
                    ending = if end.finish == Finish::Length { end } else { ending };
                }
                _ => bail!("a film takes only frames and samples"),
            }
        }
        ensure!(pictures.frames() == size.frames, "{} of {} frames came", pictures.frames(), size.frames);
        if self.clip.narrated {
            pictures.narrate(self.narration.finish()?)?;
        }
        if let Some(file) = pictures.finish()? {
            std::io::copy(&mut BufReader::with_capacity(PIECE_BYTES, file), &mut outputs)?;
        }
        outputs.send(Payload::End(ending))
    }
}
