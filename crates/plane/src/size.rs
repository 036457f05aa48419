//! The sizes of clip that a model can make.

use serde::{Deserialize, Serialize};

use crate::Fault;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Size {
    pub width: u32,
    pub height: u32,
    pub frames: u32,
}

/// A value that a job uses in place of the one requested, and reports.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Adjustment {
    pub param: String,
    pub requested: u32,
    pub used: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct SizeRules {
    /// Sides are multiples of this.
    pub side_step: u32,
    /// The frame count is one more than a multiple of this.
    pub frame_step: u32,
    pub max_side: u32,
    pub max_frames: u32,
}

impl SizeRules {
    /// The valid size that is closest to `size`, except that frames round by whole steps: with 4, both 6 and 7 give 5, 8 gives 9.
    pub fn nearest(self, size: Size) -> Size {
        let side = |side: u32| {
            (side.clamp(self.side_step, self.max_side) + (self.side_step - 1) / 2) / self.side_step * self.side_step
        };
        let frames = size.frames.min(self.max_frames) / self.frame_step * self.frame_step + 1;
        Size { width: side(size.width), height: side(size.height), frames }
    }

    /// Rounds the frame count. Any other broken rule is an error that gives the nearest valid values.
    pub fn fit(self, size: Size) -> Result<(Size, Vec<Adjustment>), Fault> {
        let (Self { side_step, max_side, max_frames, .. }, fitted) = (self, self.nearest(size));
        for (param, given, valid) in [("width", size.width, fitted.width), ("height", size.height, fitted.height)] {
            if given != valid {
                let problem = format!(
                    "must be a multiple of {side_step} from {side_step} to {max_side}, got {given}; \
                     the nearest valid size is {}x{}",
                    fitted.width, fitted.height
                );
                return Err(Fault::invalid(param, problem));
            }
        }
        let (requested, used) = (size.frames, fitted.frames);
        if !(1..=max_frames).contains(&requested) {
            let problem = format!("must be from 1 to {max_frames}, got {requested}; the nearest valid count is {used}");
            return Err(Fault::invalid("num_frames", problem));
        }
        let rounded = (requested != used).then(|| Adjustment { param: "num_frames".into(), requested, used });
        Ok((fitted, rounded.into_iter().collect()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const RULES: SizeRules = SizeRules { side_step: 32, frame_step: 4, max_side: 2048, max_frames: 253 };

    #[test]
    fn a_frame_count_is_rounded_and_reported() {
        for (frames, used) in [(1, 1), (3, 1), (4, 5), (7, 5), (8, 9), (81, 81), (252, 253)] {
            let (size, adjustments) = RULES.fit(Size { width: 64, height: 2048, frames }).unwrap();
            assert_eq!(size, Size { width: 64, height: 2048, frames: used });
            let reported: Vec<_> = adjustments.iter().map(|change| (change.requested, change.used)).collect();
            assert_eq!(reported, if frames == used { vec![] } else { vec![(frames, used)] });
        }
    }

    #[test]
    fn any_other_broken_rule_is_refused_with_the_nearest_values() {
        for (width, height, frames, param, nearest) in [
            (1280, 720, 5, "`height`", "1280x704"),
            (0, 50, 5, "`width`", "32x64"),
            (u32::MAX, 64, 5, "`width`", "2048x64"),
            (64, 64, 0, "`num_frames`", "count is 1"),
            (64, 64, u32::MAX, "`num_frames`", "count is 253"),
        ] {
            let message = RULES.fit(Size { width, height, frames }).unwrap_err().message;
            assert!(message.starts_with(param) && message.ends_with(nearest), "{message}");
        }
    }
}
