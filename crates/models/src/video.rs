//! Video as a typed value, and its preparation for the copy to the host.
//!
//! A model emits [`Unprepared`] frames. Preparing them consumes them, and a [`Prepared`] comes only from that or from
//! a link, validated. Neither can be cloned, and no call leads back from the second to the first.

use anyhow::{Result, bail, ensure};
use plane::RawTensor;
pub use plane::{Consumers, FrameFormat as Format, Range};
use tch::{Device, Kind, TchError, Tensor};

use crate::wire;

pub(crate) const COLOURS: i64 = 3;
/// From `[batch, colours, frames, height, width]` to `[batch, frames, height, width, colours]`.
const COLOURS_LAST: [i64; 5] = [0, 2, 3, 4, 1];

/// Why frames were not reduced to uint8.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum FloatReason {
    Disabled,
    Interpolation,
    FloatOutput,
    OutOfMemory,
}

impl FloatReason {
    /// Its name in a metric.
    pub fn label(self) -> &'static str {
        match self {
            Self::Disabled => "disabled",
            Self::Interpolation => "interpolation",
            Self::FloatOutput => "float_output",
            Self::OutOfMemory => "out_of_memory",
        }
    }
}

/// Normalized float `[batch, 3, frames, height, width]`, with any strides.
pub struct Unprepared {
    frames: Tensor,
    range: Range,
}

pub struct Prepared {
    frames: Tensor,
    format: Format,
}

impl Unprepared {
    pub fn new(frames: Tensor, range: Range) -> Result<Self> {
        ensure!(
            frames.is_floating_point() && is_clip(&frames.size(), 1),
            "video must be float [batch, 3, frames, height, width], got {:?} {:?}",
            frames.kind(),
            frames.size()
        );
        Ok(Self { frames, range })
    }

    /// Reduces the frames to uint8 on their device, or says why they stay float. `free_cache` empties the allocator's
    /// cache, and is called if the reduction runs out of memory.
    pub fn prepare(
        self,
        reduces: bool,
        pending: Consumers,
        free_cache: impl FnOnce(),
    ) -> Result<(Prepared, Option<FloatReason>)> {
        self.prepare_with(reduces.then_some(reduce), pending, free_cache)
    }

    fn prepare_with(
        self,
        reduce: Option<impl FnOnce(&Tensor, Range) -> Result<Tensor, TchError>>,
        pending: Consumers,
        free_cache: impl FnOnce(),
    ) -> Result<(Prepared, Option<FloatReason>)> {
        let Self { mut frames, range } = self;
        let reason = match reduce {
            None => FloatReason::Disabled,
            Some(_) if pending.interpolation => FloatReason::Interpolation,
            Some(_) if pending.float_output => FloatReason::FloatOutput,
            Some(reduce) => match reduce(&frames, range) {
                Ok(frames) => return Ok((Prepared { frames, format: Format::Uint8 }, None)),
                Err(error) if is_out_of_memory(&error) => {
                    // The reduction's intermediates went with its stack. The device has no room for a float copy either.
                    free_cache();
                    frames = frames.f_to(Device::Cpu)?;
                    FloatReason::OutOfMemory
                }
                Err(error) => return Err(error.into()),
            },
        };
        let frames = compact(&frames, Kind::Float)?;
        Ok((Prepared { frames, format: Format::Float { range, pending } }, Some(reason)))
    }
}

impl Prepared {
    /// Copies frames off a link, if they have the type and layout that `format` claims.
    pub fn receive(format: Format, raw: &RawTensor) -> Result<Self> {
        let shape: Vec<i64> = raw.shape.iter().map(|&size| size.into()).collect();
        let kind = match format {
            Format::Uint8 if is_clip(&shape, 4) => Kind::Uint8,
            Format::Float { .. } if is_clip(&shape, 1) => Kind::Float,
            _ => bail!("got video of shape {shape:?}, which does not fit {format:?}"),
        };
        Ok(Self { frames: wire::receive(raw, kind, &shape[1..])?, format })
    }

    /// What to send. The tensor is contiguous, and shares its memory with nothing.
    pub fn into_parts(self) -> (Format, Tensor) {
        (self.format, self.frames)
    }

    /// Runs the pending interpolation, which takes and gives `[batch, 3, frames, height, width]` from 0 to 1.
    pub fn interpolate(self, run: impl FnOnce(&Tensor) -> Result<Tensor>) -> Result<Self> {
        let Format::Float { range, pending: pending @ Consumers { interpolation: true, .. } } = self.format else {
            bail!("video that is {:?} awaits no interpolation", self.format);
        };
        let Unprepared { frames, range } = Unprepared::new(run(&to_unit(&self.frames, range)?)?, Range::Unit)?;
        let format = Format::Float { range, pending: Consumers { interpolation: false, ..pending } };
        Ok(Self { frames: compact(&frames, Kind::Float)?, format })
    }

    /// Contiguous uint8 `[batch, frames, height, width, 3]`: the same pixels, whichever way they travelled.
    pub fn into_uint8(self) -> Result<Tensor> {
        match self.format {
            Format::Uint8 => Ok(self.frames),
            Format::Float { range, pending } if pending == Consumers::default() => Ok(reduce(&self.frames, range)?),
            format => bail!("video that is {format:?} is still needed as floats"),
        }
    }

    /// Contiguous f32 `[batch, frames, height, width, 3]`, from 0 to 1.
    pub fn into_f32(self) -> Result<Tensor> {
        let Format::Float { range, pending: Consumers { interpolation: false, .. } } = self.format else {
            bail!("video that is {:?} cannot be a float output", self.format);
        };
        Ok(to_unit(&self.frames, range)?.f_permute(COLOURS_LAST)?.f_contiguous()?)
    }
}

pub(crate) fn is_clip(shape: &[i64], colour_axis: usize) -> bool {
    shape.len() == 5 && shape[colour_axis] == COLOURS && !shape.contains(&0)
}

/// Always a copy, even of a tensor that is contiguous: that may be a view which keeps a larger one alive.
fn compact(x: &Tensor, kind: Kind) -> Result<Tensor, TchError> {
    let mut copy = Tensor::f_empty(x.size(), (kind, x.device()))?;
    copy.f_copy_(x)?;
    Ok(copy)
}

/// A new f32 tensor.
fn to_unit(frames: &Tensor, range: Range) -> Result<Tensor, TchError> {
    let mut unit = frames.f_to_dtype(Kind::Float, false, true)?;
    if range == Range::Signed {
        unit = unit.f_mul_scalar_(0.5)?.f_add_scalar_(0.5)?;
    }
    unit.f_clamp_(0.0, 1.0)
}

fn reduce(frames: &Tensor, range: Range) -> Result<Tensor, TchError> {
    compact(&to_unit(frames, range)?.f_mul_scalar_(255.0)?.f_round_()?.f_permute(COLOURS_LAST)?, Kind::Uint8)
}

/// tch keeps only the text of libtorch's errors. These are the words of its CUDA and CPU allocators.
fn is_out_of_memory(error: &TchError) -> bool {
    ["out of memory", "can't allocate memory"].iter().any(|words| error.to_string().contains(words))
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use compute::Noise;

    use super::*;

    const NONE: Consumers = Consumers { interpolation: false, float_output: false };
    const INTERPOLATION: Consumers = Consumers { interpolation: true, ..NONE };
    const FLOAT_OUTPUT: Consumers = Consumers { float_output: true, ..NONE };

    fn frames() -> Tensor {
        Noise::new(0).normal(&[2, 3, 4, 6, 8])
    }

    fn video() -> Unprepared {
        Unprepared::new(frames(), Range::Signed).unwrap()
    }

    fn prepared(reduces: bool, pending: Consumers) -> Prepared {
        video().prepare(reduces, pending, || panic!("nothing ran out of memory")).unwrap().0
    }

    fn send(video: Prepared) -> (Format, RawTensor) {
        let (format, frames) = video.into_parts();
        (format, wire::Outgoing::start(frames).unwrap().finish().unwrap())
    }

    #[test]
    fn the_reduction_scales_clamps_and_rounds_half_to_even() {
        for (range, kind, values, levels) in [
            (
                Range::Unit,
                Kind::Float,
                [-0.5, 0.5 / 255.0, 1.5 / 255.0, 2.5 / 255.0, 1.0, 7.0],
                [0u8, 0, 2, 2, 255, 255],
            ),
            (Range::Signed, Kind::Float, [-3.0f32, -1.0, 0.0, 0.5, 1.0, 2.0], [0, 0, 128, 191, 255, 255]),
            // Arithmetic in bf16 would give 128 for the third.
            (Range::Signed, Kind::BFloat16, [-3.0, -1.0, -0.001, 0.5, 1.0, 2.0], [0, 0, 127, 191, 255, 255]),
        ] {
            let input = Tensor::from_slice(&values).to_kind(kind).view([1, 1, 1, 2, 3]).permute([0, 4, 1, 2, 3]);
            let before = input.copy();
            let (video, reason) =
                Unprepared::new(input.shallow_clone(), range).unwrap().prepare(true, NONE, || ()).unwrap();
            let (format, raw) = send(video);
            assert_eq!((format, reason, &raw.shape[..]), (Format::Uint8, None, &[1, 1, 1, 2, 3][..]));
            assert_eq!(raw.data[..], levels);
            assert!(input.equal(&before));
        }
    }

    #[test]
    fn float_stays_for_a_reason_as_a_compact_tensor_of_its_own() {
        for (reduces, pending, expected) in [
            (false, NONE, FloatReason::Disabled),
            (true, INTERPOLATION, FloatReason::Interpolation),
            (true, FLOAT_OUTPUT, FloatReason::FloatOutput),
        ] {
            for mut part in [frames().narrow(0, 1, 1), frames().narrow(2, 1, 2)] {
                let before = part.copy();
                let video = Unprepared::new(part.shallow_clone(), Range::Signed).unwrap();
                let (video, reason) = video.prepare(reduces, pending, || ()).unwrap();
                let (format, kept) = video.into_parts();
                assert_eq!((format, reason), (Format::Float { range: Range::Signed, pending }, Some(expected)));
                assert!(!part.zero_().equal(&before) && kept.equal(&before) && kept.is_contiguous());
            }
        }
    }

    #[test]
    fn both_paths_give_the_same_pixels_and_uint8_moves_a_quarter_of_the_bytes() {
        let [small, large] = [true, false].map(|reduces| send(prepared(reduces, NONE)));
        assert_eq!(4 * small.1.data.len(), large.1.data.len());
        let [small, large] =
            [small, large].map(|(format, raw)| Prepared::receive(format, &raw).unwrap().into_uint8().unwrap());
        assert!(small.equal(&large) && small.size() == [2, 4, 6, 8, 3]);
    }

    #[test]
    fn only_running_out_of_memory_frees_the_cache_and_sends_float() {
        let freed = Cell::new(0);
        let attempt = |shape: [i64; 1]| {
            let reduce = |_: &Tensor, _| Tensor::f_empty(shape, (Kind::Uint8, Device::Cpu));
            video().prepare_with(Some(reduce), NONE, || freed.set(freed.get() + 1))
        };
        assert!(attempt([-1]).is_err() && freed.get() == 0);
        let (video, reason) = attempt([1 << 60]).unwrap();
        assert_eq!((reason, freed.get()), (Some(FloatReason::OutOfMemory), 1));
        assert!(video.into_uint8().unwrap().equal(&prepared(true, NONE).into_uint8().unwrap()));
    }

    #[test]
    #[ignore = "needs a GPU, and fills its memory"]
    fn on_a_full_gpu_the_frames_leave_as_floats_and_end_as_the_same_pixels() {
        let placement = compute::Placement::new(Device::Cuda(0), Some(true)).unwrap();
        placement.claim_thread(1).unwrap();
        // As a decoder leaves them.
        let frames = placement.activation(&Noise::new(0).normal(&[1, 4, 480, 832, 3])).permute([0, 4, 1, 2, 3]);
        let prepare = || {
            let video = Unprepared::new(frames.shallow_clone(), Range::Signed).unwrap();
            let (video, reason) = video.prepare(true, NONE, compute::release_cached_memory).unwrap();
            (video.into_uint8().unwrap().to(Device::Cpu), reason)
        };
        let (reduced, mut ballast) = (prepare(), Vec::new());
        for bytes in [1 << 32, 1 << 27, 1 << 22] {
            ballast.extend(std::iter::from_fn(|| Tensor::f_empty([bytes], (Kind::Uint8, placement.device)).ok()));
        }
        let unreduced = prepare();
        assert_eq!((reduced.1, unreduced.1), (None, Some(FloatReason::OutOfMemory)));
        assert!(reduced.0.equal(&unreduced.0));
    }

    #[test]
    fn a_pending_consumer_runs_exactly_once() {
        let identity = |frames: &Tensor| Ok(frames.shallow_clone());
        assert!(
            prepared(true, INTERPOLATION).into_uint8().is_err() && prepared(true, INTERPOLATION).into_f32().is_err()
        );
        assert!(prepared(true, FLOAT_OUTPUT).into_uint8().is_err() && prepared(true, NONE).into_f32().is_err());
        let interpolated = || prepared(true, INTERPOLATION).interpolate(identity).unwrap();
        assert!(interpolated().interpolate(identity).is_err());
        let (pixels, floats) = (interpolated().into_uint8().unwrap(), prepared(true, FLOAT_OUTPUT).into_f32().unwrap());
        assert!(pixels.equal(&(floats * 255.0).round().to_kind(Kind::Uint8)));
    }

    #[test]
    fn a_forged_or_twice_prepared_value_is_refused() {
        let [(uint8, small), (float, large)] = [true, false].map(|reduces| send(prepared(reduces, NONE)));
        let cut = RawTensor { data: small.data.slice(1..), ..small.clone() };
        let retyped = RawTensor { shape: small.shape.clone(), ..large.clone() };
        for (format, raw) in [(float, &small), (uint8, &large), (uint8, &cut), (uint8, &retyped)] {
            assert!(Prepared::receive(format, raw).is_err());
        }
        assert!(Unprepared::new(prepared(true, NONE).into_parts().1, Range::Unit).is_err());
        assert!(Unprepared::new(frames().get(0), Range::Unit).is_err());
    }
}
