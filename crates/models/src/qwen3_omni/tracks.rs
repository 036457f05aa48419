//! The size that each sound and picture takes in the model. The encoder and the thinker each work it out, from a
//! request's descriptions alone.

use plane::{Fault, Media, Picture};

use super::config::Config;

const MAX_ASPECT: f64 = 200.0;
/// The area of a video's frames, as the reference's processor bounds it.
const VIDEO_PIXELS: (u32, u32) = (128 * 32 * 32, 768 * 32 * 32);

/// The reference pads the sounds of a request to the longest, which shapes how each of the others ends.
#[derive(Clone, Copy, Debug, Hash)]
pub struct Clip {
    /// The samples, with as much of that padding as makes a difference.
    pub padded: i64,
    pub frames: i64,
    /// The mel frames that are convolved together.
    pub chunk: i64,
}

/// A picture's size in tokens.
#[derive(Clone, Copy, Debug)]
pub struct Grid {
    pub steps: i64,
    pub height: i64,
    pub width: i64,
    /// An image has none.
    pub step_seconds: Option<f32>,
}

#[derive(Clone, Copy, Debug)]
pub struct Tracks {
    pub grid: Option<Grid>,
    pub clip: Option<Clip>,
}

/// What three convolutions of stride 2 leave.
pub fn convolved(length: i64) -> i64 {
    (length + 7) / 8
}

impl Clip {
    pub fn tokens(&self) -> i64 {
        self.frames / self.chunk * convolved(self.chunk) + convolved(self.frames % self.chunk)
    }
}

impl Grid {
    pub fn tokens(&self) -> i64 {
        self.steps * self.height * self.width
    }

    fn new(config: &Config, picture: Picture, param: &str) -> Result<Self, Fault> {
        let (vision, sides) = (&config.thinker_config.vision_config, [picture.height, picture.width].map(f64::from));
        if !(1.0 / MAX_ASPECT..=MAX_ASPECT).contains(&(sides[0] / sides[1])) {
            return Err(Fault::invalid(param, format_args!("has one side over {MAX_ASPECT} times the other")));
        }
        let images = (config.preprocessor.min_pixels, config.preprocessor.max_pixels);
        let (least, most) = if picture.frames_per_second.is_some() { VIDEO_PIXELS } else { images };
        let most = picture.max_pixels.unwrap_or(most.max(picture.min_pixels.unwrap_or(0)));
        let (least, most) = (f64::from(picture.min_pixels.unwrap_or(least.min(most))), f64::from(most));
        let (block, area) = ((vision.patch_size * vision.spatial_merge_size) as f64, sides[0] * sides[1]);
        let nearest = sides.map(|side| (side / block).round_ties_even());
        let [height, width] = match nearest[0] * nearest[1] * block * block {
            pixels if pixels > most => sides.map(|side| (side / (area / most).sqrt() / block).floor().max(1.0)),
            pixels if pixels < least.max(1.0) => {
                sides.map(|side| (side * (least / area).sqrt() / block).ceil().max(1.0))
            }
            _ => nearest,
        };
        Ok(Self {
            steps: picture.frames.div_ceil(vision.temporal_patch_size as u32).into(),
            height: height as i64,
            width: width as i64,
            step_seconds: picture.frames_per_second.map(|rate| (vision.temporal_patch_size as f64 / rate) as f32),
        })
    }
}

impl Tracks {
    pub fn measure(config: &Config, parts: &[&Media]) -> Result<Vec<Self>, Fault> {
        let (window, hop) = (i64::from(config.preprocessor.n_fft), i64::from(config.preprocessor.hop_length));
        let longest = i64::from(parts.iter().filter_map(|part| part.samples).max().unwrap_or(0));
        let measure = |Media { param, picture, samples, .. }: &Media| {
            let clip = |samples: i64| match samples < window {
                true => Err(Fault::invalid(
                    param,
                    format_args!("must have at least {window} samples of sound at 16 kHz, got {samples}"),
                )),
                false => Ok(Clip {
                    padded: longest.min(samples + window + hop),
                    frames: (longest / hop).min((samples + hop - 1) / hop),
                    chunk: (longest / hop).min(2 * config.thinker_config.audio_config.n_window),
                }),
            };
            Ok(Self {
                grid: picture.map(|picture| Grid::new(config, picture, param)).transpose()?,
                clip: samples.map(|samples| clip(samples.into())).transpose()?,
            })
        };
        parts.iter().copied().map(measure).collect()
    }

    /// The tokens of the picture and then of the sound, where there is one.
    pub fn lengths(&self) -> impl Iterator<Item = i64> + use<> {
        self.grid.map(|grid| grid.tokens()).into_iter().chain(self.clip.map(|clip| clip.tokens()))
    }
}
