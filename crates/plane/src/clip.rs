//! A request for a clip or an image, and what the stages say of it.

use serde::{Deserialize, Serialize};

use crate::{RawTensor, Size, SizeRules};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Clip {
    /// Its size is complete, and valid for the model.
    pub options: ClipOptions,
    pub negative_prompt: String,
    /// Before interpolation.
    pub fps: u32,
    /// The exponent and the scale.
    pub interpolation: Option<(u32, f64)>,
    pub file: ClipFile,
    /// Whether the materializer gets speech too.
    pub narrated: bool,
    /// Set by the dispatcher, for two replicas that share each step.
    pub role: Option<Role>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Role {
    /// It runs the prompt and the solver.
    Leader,
    /// It runs the negative prompt.
    Helper,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Preset {
    #[default]
    Default,
    /// Shortcuts that change the pixels.
    Fast,
}

impl Clip {
    /// Before interpolation.
    pub fn size(&self) -> Size {
        self.options.size_or(Size::default())
    }

    pub fn consumers(&self) -> Consumers {
        Consumers { interpolation: self.interpolation.is_some(), float_output: self.file == ClipFile::NpyF32 }
    }
}

/// The fields of a request that shape its latents, apart from the prompts.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ClipOptions {
    pub width: Option<u32>,
    pub height: Option<u32>,
    pub num_frames: Option<u32>,
    pub num_inference_steps: Option<u32>,
    pub sigmas: Option<Vec<f64>>,
    pub timesteps: Option<Vec<f64>>,
    pub flow_shift: Option<f64>,
    pub guidance_scale: Option<f64>,
    pub guidance_scale_2: Option<f64>,
    pub boundary_ratio: Option<f64>,
    #[serde(default)]
    pub preset: Preset,
    pub cache_threshold: Option<f64>,
    pub max_skipped_steps: Option<u32>,
    pub seed: u64,
}

impl ClipOptions {
    pub fn size_or(&self, default: Size) -> Size {
        Size {
            width: self.width.unwrap_or(default.width),
            height: self.height.unwrap_or(default.height),
            frames: self.num_frames.unwrap_or(default.frames),
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum ClipFile {
    #[default]
    Mp4,
    Npy,
    NpyF32,
    Png,
    Jpeg {
        quality: u8,
    },
    Webp,
}

/// What a diffusion model can make, and what it makes unless told.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct ClipProfile {
    pub rules: SizeRules,
    pub size: Size,
    pub fps: u32,
    /// A guided clip of more tokens than this may have a helper.
    pub splits_above: Option<u64>,
}

impl ClipProfile {
    pub(crate) fn splits(&self, clip: &Clip) -> bool {
        let (Size { width, height, frames }, SizeRules { side_step, frame_step, .. }) = (clip.size(), self.rules);
        let tokens =
            [width / side_step, height / side_step, frames / frame_step + 1].map(u64::from).iter().product::<u64>();
        clip.options.guidance_scale.is_none_or(|scale| scale > 1.0)
            && self.splits_above.is_some_and(|least| tokens > least)
    }
}

/// The solver's state after `step_index` steps.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Snapshot<T = RawTensor> {
    pub step_index: u32,
    pub state: T,
}

/// News for the client, long before the file.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Notice {
    /// Every stage has a place for the request.
    Admitted,
    PromptCut,
    Steps {
        done: u32,
        total: u32,
        skipped: u32,
    },
    Frames {
        done: u32,
        total: u32,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Range {
    /// -1 to 1
    Signed,
    /// 0 to 1
    Unit,
}

/// What still needs the frames as floats.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Consumers {
    pub interpolation: bool,
    pub float_output: bool,
}

/// What travels beside the tensor. The encoding fixes the layout, so no invalid pair of them can be written.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum FrameFormat {
    /// `[batch, frames, height, width, 3]`, from 0 to 255.
    Uint8,
    /// f32 `[batch, 3, frames, height, width]`.
    Float { range: Range, pending: Consumers },
}
