//! The fields that describe a clip or an image, wherever they stand.

use models::rife::Interpolation;
use plane::{Adjustment, Clip, ClipFile, ClipOptions, Fault, Preset, Size};
use serde_json::{Value, json};

use super::Fields;
use super::plan::Plan;
use crate::gateway::Progress;

const MAX_PROMPT_BYTES: usize = 32 << 10;
pub const MAX_FPS: u32 = 120;

/// What the file will hold.
#[derive(Clone)]
pub struct Description {
    pub size: Size,
    pub fps: u32,
    pub adjustments: Vec<Adjustment>,
    pub preset: Preset,
}

impl Description {
    pub fn dimensions(&self) -> String {
        format!("{}x{}", self.size.width, self.size.height)
    }

    pub fn to_json(&self, progress: Progress) -> Value {
        let seconds = f64::from(self.size.frames) / f64::from(self.fps);
        json!({
            "size": self.dimensions(), "num_frames": self.size.frames, "fps": self.fps, "seconds": seconds.to_string(),
            "adjustments": self.adjustments, "prompt_truncated": progress.prompt_cut, "preset": self.preset,
            "skipped_steps": progress.skipped_steps,
        })
    }
}

fn read_text(fields: &mut Fields, name: &str) -> Result<String, Fault> {
    match fields.take::<String>(name)?.unwrap_or_default() {
        text if text.len() <= MAX_PROMPT_BYTES => Ok(text),
        text => {
            Err(fields.invalid(name, format_args!("must have at most {MAX_PROMPT_BYTES} bytes, got {}", text.len())))
        }
    }
}

pub fn read_prompt(fields: &mut Fields) -> Result<String, Fault> {
    let prompt = Some(read_text(fields, "prompt")?).filter(|prompt| !prompt.trim().is_empty());
    prompt.ok_or_else(|| fields.invalid("prompt", "is required, and must not be blank"))
}

/// `size` overrides `width` and `height`.
fn read_sides(fields: &mut Fields) -> Result<(Option<u32>, Option<u32>), Fault> {
    let sides = (fields.take("width")?, fields.take("height")?);
    let Some(size) = fields.take::<String>("size")?.filter(|size| size != "auto") else { return Ok(sides) };
    let parsed = size.split_once(['x', 'X']).and_then(|(width, height)| width.parse().ok().zip(height.parse().ok()));
    let sides = parsed.ok_or_else(|| fields.invalid("size", format_args!("must be WIDTHxHEIGHT, got {size:?}")))?;
    Ok(Some(sides).unzip())
}

/// `num_frames` overrides `seconds`, which OpenAI's clients send as a string.
fn read_length(fields: &mut Fields, fps: u32) -> Result<Option<u32>, Fault> {
    let frames = fields.take("num_frames")?;
    let Some(given) = fields.take::<Value>("seconds")? else { return Ok(frames) };
    let seconds = given.as_f64().or_else(|| given.as_str()?.parse().ok()).filter(|&seconds| seconds > 0.0);
    let seconds = seconds.ok_or_else(|| fields.invalid("seconds", format_args!("must be above 0, got {given}")))?;
    Ok(frames.or(Some((seconds * f64::from(fps)).round().max(1.0) as u32)))
}

fn read_interpolation(fields: &mut Fields) -> Result<Option<(u32, f64)>, Fault> {
    if fields.take("enable_frame_interpolation")? == Some(true) {
        let exponent = fields.take("frame_interpolation_exp")?.unwrap_or(1);
        return Ok(Some((exponent, fields.take("frame_interpolation_scale")?.unwrap_or(1.0))));
    }
    for name in ["frame_interpolation_exp", "frame_interpolation_scale"] {
        if fields.take::<f64>(name)?.is_some_and(|value| value != 1.0) {
            return Err(fields.invalid(name, "has no effect unless `enable_frame_interpolation` is true"));
        }
    }
    Ok(None)
}

impl Plan<'_> {
    pub async fn read_clip(
        &mut self,
        fields: &mut Fields,
        file: ClipFile,
        narrated: bool,
    ) -> Result<Description, Fault> {
        let profile = self.clip_profile().await?;
        let (fps, num_frames, interpolation) = match file {
            ClipFile::Png | ClipFile::Jpeg { .. } | ClipFile::Webp => (profile.fps, Some(1), None),
            _ => {
                let fps = fields.within("fps", 1..=MAX_FPS)?.unwrap_or(profile.fps);
                (fps, read_length(fields, fps)?, read_interpolation(fields)?)
            }
        };
        let (width, height) = read_sides(fields)?;
        let asked = ClipOptions { width, height, num_frames, ..ClipOptions::default() };
        let (size, adjustments) = profile.rules.fit(asked.size_or(profile.size))?;
        let preset = match fields.take::<String>("preset")?.as_deref() {
            None | Some("default") => Preset::Default,
            Some("fast") => Preset::Fast,
            Some(other) => return Err(fields.invalid("preset", format_args!("must be default or fast, got {other:?}"))),
        };
        let options = ClipOptions {
            width: Some(size.width),
            height: Some(size.height),
            num_frames: Some(size.frames),
            num_inference_steps: fields.take("num_inference_steps")?,
            sigmas: fields.take("sigmas")?,
            timesteps: fields.take("timesteps")?,
            flow_shift: fields.take("flow_shift")?,
            guidance_scale: fields.take("guidance_scale")?,
            guidance_scale_2: fields.take("guidance_scale_2")?,
            boundary_ratio: fields.take("boundary_ratio")?,
            preset,
            cache_threshold: fields.take("cache_threshold")?,
            max_skipped_steps: fields.take("max_skipped_steps")?,
            // The stage takes it from its sampling options.
            seed: 0,
        };
        fields.allow("true_cfg_scale", &[json!(1), json!(1.0)])?;
        fields.allow("num_outputs_per_prompt", &[json!(1)])?;
        let negative_prompt = read_text(fields, "negative_prompt")?;
        self.clip = Some(Clip { options, negative_prompt, fps, interpolation, file, narrated, role: None });
        let mut description = Description { size, fps, adjustments, preset };
        if let Some((exponent, scale)) = interpolation {
            let interpolation = Interpolation::new(exponent, scale)?;
            (description.size.frames, description.fps) =
                (interpolation.frames(size.frames), fps * interpolation.factor());
        }
        Ok(description)
    }
}
