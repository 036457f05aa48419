//! The materializer: samples or frames come in, and the bytes of a file leave.

mod film;
mod pictures;
mod sound;
mod workshop;

use std::sync::{Arc, Mutex};

use anyhow::Result;
use compute::Placement;
use media::{AudioEncoder, AudioFormat, LEAST_BYTES_PER_SECOND, PCM_RATE, Shaper};
use models::rife::Rife;
use models::{Model, Output, Streaming};
use plane::{Intake, Profile};

use film::Studio;
use workshop::{Wake, Workshop};

/// A step waits until half of this is free, so the unread audio is at most half of it and a piece: 10 s of Opus.
const WINDOW: u64 = 16 * LEAST_BYTES_PER_SECOND as u64;
const COMPRESSED_PIECE_BYTES: usize = 2 * LEAST_BYTES_PER_SECOND as usize;
const PIECE_BYTES: usize = (WINDOW / 2 - plane::CHUNK_OVERHEAD) as usize;

pub struct Materializer {
    studio: Arc<Studio>,
    wake: Wake,
}

impl Materializer {
    /// `wake` makes the device thread look at its requests again.
    pub fn new(interpolator: Option<Rife>, placement: Placement, wake: impl Fn() + Send + Sync + 'static) -> Self {
        Self {
            studio: Arc::new(Studio { interpolator: interpolator.map(Mutex::new), placement }),
            wake: Arc::new(wake),
        }
    }
}

impl Model for Materializer {
    type State = Workshop;

    fn profile(&self) -> Profile {
        Profile { window: WINDOW, ..Profile::default() }
    }

    fn intake(&self) -> Intake<Workshop> {
        let (studio, wake) = (self.studio.clone(), self.wake.clone());
        Box::new(move |job| {
            job.sampling.only("materializer", &[])?;
            let speech = job.speech.unwrap_or_default();
            match job.clip {
                Some(clip) => film::start(&studio, &wake, clip, speech),
                None => sound::start(&wake, speech),
            }
        })
    }

    /// LAME also fills its global tables here, which two threads must not do at once.
    fn warm_up(&mut self) -> Result<()> {
        self.studio.warm_up()?;
        let samples = Shaper::new(22_050, PCM_RATE, 1.0)?.push(vec![0.0; 4096])?;
        [AudioFormat::Mp3, AudioFormat::Opus, AudioFormat::Flac]
            .into_iter()
            .try_for_each(|format| AudioEncoder::new(format, PCM_RATE, std::io::sink())?.push(&samples))
    }
}

impl Streaming for Materializer {
    fn step(&mut self, states: &mut [&mut Workshop]) -> Vec<Result<Vec<Output>>> {
        states.iter_mut().map(|workshop| workshop.next_piece()).collect()
    }
}
