//! The sizes of clip that a model can make.

use plane::{Size, SizeRules};

use super::Config;
use super::config::PATCH;

impl Config {
    pub fn size_rules(&self) -> SizeRules {
        let (side_step, frame_step) = ((PATCH * self.vae.space_stride()) as u32, self.vae.time_stride() as u32);
        let positions = self.transformers[0].rope_max_seq_len.max(1);
        SizeRules {
            side_step,
            frame_step,
            max_side: positions * side_step,
            max_frames: (positions - 1) * frame_step + 1,
        }
    }

    /// `[channels, frames, height, width]` of the latents of a valid size.
    pub fn latent_shape(&self, size: Size) -> [i64; 4] {
        let [height, width] = [size.height, size.width].map(|side| i64::from(side) / self.vae.space_stride());
        [self.vae.z_dim, i64::from(size.frames) / self.vae.time_stride() + 1, height, width]
    }
}
