//! A clip or an image. Interpolation and ffmpeg take seconds, so each has a thread of its own, and speech never waits.
//!
//! Frames and narration are taken in the order in which they come, so neither holds back the other's producer.

use std::io::Read;
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context, Result, bail, ensure};
use compute::Placement;
use models::rife::{Interpolation, Rife};
use models::video::Prepared;
use models::{Output, wire};
use plane::{Clip, Ending, Fault, Finish, Need, Notice, Payload, Size, Work};
use tch::{Device, Kind, Tensor};
use tokio::sync::mpsc::{Receiver, Sender, channel};

use super::pictures::Pictures;
use super::{PIECE_BYTES, WINDOW};
use crate::runtime::guarded;

/// What a materializer's films share.
pub struct Studio {
    pub interpolator: Option<Mutex<Rife>>,
    pub placement: Placement,
    pub wake: Box<dyn Fn() + Send + Sync>,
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

/// The device thread's end. Dropping it ends the film's thread, and with that ffmpeg.
pub struct Film {
    inputs: Sender<Payload>,
    outputs: Receiver<Result<Output>>,
}

impl Film {
    pub fn start(studio: &Arc<Studio>, clip: Clip) -> Result<Self, Fault> {
        let interpolation =
            clip.interpolation.map(|(exponent, scale)| Interpolation::new(exponent, scale)).transpose()?;
        if interpolation.is_some() && studio.interpolator.is_none() {
            let problem = "needs a materializer with a `model`, and this server's has none";
            return Err(Fault::invalid("enable_frame_interpolation", problem));
        }
        let ((inputs, taken), (given, outputs)) = (channel(1), channel(2));
        let mut editor = Editor { studio: studio.clone(), inputs: taken, outputs: given };
        let work = move || {
            if let Err(error) = guarded(|| editor.run(&clip, interpolation)) {
                // With the request gone, nobody is left to tell.
                let _ = editor.send(Err(error));
            }
        };
        std::thread::Builder::new().name("film".into()).spawn(work).map_err(Fault::internal)?;
        Ok(Self { inputs, outputs })
    }

    pub fn next_piece(&mut self) -> Result<Vec<Output>> {
        Ok(vec![self.outputs.try_recv()??])
    }
}

impl Work for Film {
    fn need(&self) -> Need {
        if !self.outputs.is_empty() {
            Need::Credit(WINDOW / 2)
        } else if self.inputs.capacity() > 0 {
            Need::Input
        } else {
            Need::Wait
        }
    }

    fn feed(&mut self, payload: Payload) -> Result<()> {
        // There is room, so this fails only if the thread has ended, and then its error is the next output.
        let _ = self.inputs.try_send(payload);
        Ok(())
    }
}

/// The film's thread.
struct Editor {
    studio: Arc<Studio>,
    inputs: Receiver<Payload>,
    outputs: Sender<Result<Output>>,
}

impl Editor {
    fn run(&mut self, clip: &Clip, mut interpolation: Option<Interpolation>) -> Result<()> {
        self.studio.placement.claim_thread(1)?;
        let (mut size, mut fps) = (clip.size(), clip.fps);
        if let Some(interpolation) = &interpolation {
            (size, fps) = (Size { frames: interpolation.frames(size.frames), ..size }, fps * interpolation.factor());
        }
        let mut pictures = Pictures::start(clip.file, size, fps)?;
        let (mut streams, mut ending) = (1 + u8::from(clip.narrated), Ending::default());
        while streams > 0 {
            let input = self.inputs.blocking_recv().context("the request is closed")?;
            (self.studio.wake)();
            match input {
                Payload::Video { frames, format } => {
                    let mut video = Prepared::receive(format, &frames)?;
                    if let Some(state) = &mut interpolation {
                        video = video.interpolate(|frames| self.studio.interpolate(state, frames))?;
                    }
                    self.send_bytes(&pictures.push(video)?[..])?;
                    self.send(Ok(Payload::Notice(Notice::Frames { done: pictures.frames(), total: size.frames })))?;
                }
                Payload::Samples { samples, rate } => {
                    pictures.narrate(&Vec::try_from(wire::receive(&samples, Kind::Float, &[])?)?, rate)?;
                }
                Payload::End(end) => {
                    streams -= 1;
                    ending = if end.finish == Finish::Length { end } else { ending };
                }
                _ => bail!("a film takes only frames and samples"),
            }
        }
        ensure!(pictures.frames() == size.frames, "{} of {} frames came", pictures.frames(), size.frames);
        pictures.finish()?.map_or(Ok(()), |file| self.send_bytes(file))?;
        self.send(Ok(Payload::End(ending)))
    }

    fn send_bytes(&self, mut file: impl Read) -> Result<()> {
        let mut piece = vec![0; PIECE_BYTES];
        while let size @ 1.. = file.read(&mut piece)? {
            self.send(Ok(Payload::Bytes(Tensor::from_slice(&piece[..size]))))?;
        }
        Ok(())
    }

    fn send(&self, output: Result<Output>) -> Result<()> {
        self.outputs.blocking_send(output).ok().context("the request is closed")?;
        (self.studio.wake)();
        Ok(())
    }
}
