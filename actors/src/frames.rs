//! Runs a video decoder as a stream: it shares out the device's memory, and prepares each step's frames.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use anyhow::{Context, Result, bail};
use metrics::counter;
use models::{Model, Options, Output, Streaming, VideoDecoder};
use plane::{CHUNK_OVERHEAD, Consumers, Ending, Fault, Intake, Need, Payload, Profile, RawTensor, Size, Work};
use serde::Deserialize;

/// The window must hold two steps of the largest frames, as floats.
const MAX_FRAME_PIXELS: u64 = 2048 * 2048;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Settings {
    uint8: Option<bool>,
    memory_bytes: Option<u64>,
}

pub struct FrameStream<M> {
    model: M,
    reduces: bool,
    memory_bytes: u64,
    /// What the clips in progress leave of `memory_bytes`.
    free: Arc<AtomicU64>,
}

pub struct Reel<D> {
    size: Size,
    pending: Consumers,
    credit: u64,
    latents: Option<RawTensor>,
    /// While it has this, it holds `bytes` of `free`.
    decoding: Option<D>,
    bytes: u64,
    free: Arc<AtomicU64>,
}

fn step_credit(frames: u32, pixels: u64) -> u64 {
    u64::from(frames) * pixels * size_of::<[f32; 3]>() as u64 + CHUNK_OVERHEAD
}

impl<D> Work for Reel<D> {
    fn need(&self) -> Need {
        match (&self.decoding, &self.latents) {
            (None, None) => Need::Input,
            // Memory is given back on the device thread, which then takes another turn.
            (None, Some(_)) if self.bytes > self.free.load(Relaxed) => Need::Wait,
            _ => Need::Credit(self.credit),
        }
    }

    fn feed(&mut self, payload: Payload) -> Result<()> {
        let Payload::Conditioning { tensor, .. } = payload else { bail!("the decoder got no latents") };
        self.latents = Some(tensor);
        Ok(())
    }
}

impl<D> Drop for Reel<D> {
    fn drop(&mut self) {
        if self.decoding.is_some() {
            self.free.fetch_add(self.bytes, Relaxed);
        }
    }
}

impl<M: VideoDecoder> FrameStream<M> {
    pub fn new(model: M, options: &Options) -> Result<Self> {
        let Settings { uint8, memory_bytes } = Settings::deserialize(options).context("`options` is wrong")?;
        let memory_bytes = memory_bytes.map_or_else(|| model.spare_memory(), Ok)?;
        Ok(Self { model, reduces: uint8.unwrap_or(true), memory_bytes, free: Arc::new(memory_bytes.into()) })
    }

    fn advance(&self, reel: &mut Reel<M::Decoding>) -> Result<Vec<Output>> {
        if let Some(latents) = reel.latents.take() {
            reel.decoding = Some(self.model.begin(reel.size, &latents)?);
            self.free.fetch_sub(reel.bytes, Relaxed);
        }
        let decoding = reel.decoding.as_mut().context("the decoder got no latents")?;
        let (video, reason) =
            self.model.step(decoding)?.prepare(self.reduces, reel.pending, compute::release_cached_memory)?;
        if let Some(reason) = reason {
            counter!("omnistage_video_float_chunks_total", "reason" => reason.label()).increment(1);
        }
        let (format, frames) = video.into_parts();
        let end = M::is_done(decoding).then(|| Payload::End(Ending::default()));
        Ok([Payload::Video { frames, format }].into_iter().chain(end).collect())
    }
}

impl<M: VideoDecoder> Model for FrameStream<M> {
    type State = Reel<M::Decoding>;

    fn profile(&self) -> Profile {
        Profile { window: 2 * step_credit(self.model.step_frames(), MAX_FRAME_PIXELS), ..Profile::default() }
    }

    fn intake(&self) -> Intake<Self::State> {
        let (estimate, frames) = (self.model.memory_estimate(), self.model.step_frames());
        let (limit, free) = (self.memory_bytes, self.free.clone());
        Box::new(move |job| {
            job.sampling.only("decoder", &[])?;
            let clip = job.clip.ok_or_else(|| Fault::internal("this decoder makes only clips"))?;
            let size = clip.size();
            let pixels = u64::from(size.width) * u64::from(size.height);
            if pixels > MAX_FRAME_PIXELS {
                return Err(Fault::invalid(
                    "size",
                    format_args!("must have at most {MAX_FRAME_PIXELS} pixels, got {pixels}"),
                ));
            }
            let bytes = estimate(size);
            if bytes > limit {
                let problem =
                    format!("needs about {bytes} bytes to decode, over the decoder's `memory_bytes` of {limit}");
                return Err(Fault::invalid("size", problem));
            }
            let (pending, credit) = (clip.consumers(), step_credit(frames, pixels));
            Ok(Reel { size, pending, credit, latents: None, decoding: None, bytes, free: free.clone() })
        })
    }

    fn warm_up(&mut self) -> Result<()> {
        self.model.warm_up()
    }
}

impl<M: VideoDecoder> Streaming for FrameStream<M> {
    fn step(&mut self, states: &mut [&mut Self::State]) -> Vec<Result<Vec<Output>>> {
        states.iter_mut().map(|reel| self.advance(reel)).collect()
    }
}

#[cfg(test)]
mod tests {
    use models::video::{Range, Unprepared};
    use plane::{Clip, Job};
    use tch::{Tensor, kind::FLOAT_CPU};

    use super::*;

    /// There is memory for one clip at a time.
    struct Blank;

    impl VideoDecoder for Blank {
        type Decoding = ();

        fn spare_memory(&self) -> Result<u64> {
            Ok(3)
        }

        fn memory_estimate(&self) -> Box<dyn Fn(Size) -> u64 + Send> {
            Box::new(|_| 2)
        }

        fn step_frames(&self) -> u32 {
            1
        }

        fn warm_up(&self) -> Result<()> {
            Ok(())
        }

        fn begin(&self, _: Size, _: &RawTensor) -> Result<()> {
            Ok(())
        }

        fn step(&self, (): &mut ()) -> Result<Unprepared> {
            Unprepared::new(Tensor::zeros([1, 3, 1, 2, 2], FLOAT_CPU), Range::Unit)
        }

        fn is_done((): &()) -> bool {
            false
        }
    }

    #[test]
    fn a_clip_waits_for_the_memory_that_another_holds() {
        let stream = FrameStream::new(Blank, &Options::new()).unwrap();
        let [mut first, second] = [(); 2].map(|()| {
            let mut reel = stream.intake()(Job { clip: Some(Clip::default()), ..Job::default() }).unwrap();
            reel.feed(Payload::Conditioning { name: String::new(), tensor: bytes::Bytes::new().into() }).unwrap();
            reel
        });
        stream.advance(&mut first).unwrap();
        assert!(matches!((first.need(), second.need()), (Need::Credit(_), Need::Wait)));
        drop(first);
        assert!(matches!(second.need(), Need::Credit(_)));
    }
}
