//! The materializer: samples or frames come in, and the bytes of a file leave.

mod film;
mod pictures;
mod sound;

use std::sync::{Arc, Mutex};

use anyhow::Result;
use compute::Placement;
use media::{AudioEncoder, AudioFormat, MP3_BYTES_PER_SECOND};
use models::rife::Rife;
use models::{Model, Output, Streaming};
use plane::{Intake, Need, Payload, Profile, Work};

use film::{Film, Studio};
use sound::Recording;

/// Ten seconds of the most compact format.
const WINDOW: u64 = 10 * MP3_BYTES_PER_SECOND;
const PIECE_BYTES: usize = (WINDOW / 2 - plane::CHUNK_OVERHEAD) as usize;

pub struct Materializer(Arc<Studio>);

pub enum File {
    Sound(Box<Recording>),
    Film(Film),
}

impl Materializer {
    /// `wake` makes the device thread look at its requests again.
    pub fn new(interpolator: Option<Rife>, placement: Placement, wake: impl Fn() + Send + Sync + 'static) -> Self {
        Self(Arc::new(Studio { interpolator: interpolator.map(Mutex::new), placement, wake: Box::new(wake) }))
    }
}

impl Work for File {
    fn need(&self) -> Need {
        match self {
            Self::Sound(recording) => recording.need(),
            Self::Film(film) => film.need(),
        }
    }

    fn feed(&mut self, payload: Payload) -> Result<()> {
        match self {
            Self::Sound(recording) => recording.feed(payload),
            Self::Film(film) => film.feed(payload),
        }
    }
}

impl Model for Materializer {
    type State = File;

    fn profile(&self) -> Profile {
        Profile { window: WINDOW, ..Profile::default() }
    }

    fn intake(&self) -> Intake<File> {
        let studio = self.0.clone();
        Box::new(move |job| {
            job.sampling.only("materializer", &[])?;
            Ok(match job.clip {
                Some(clip) => File::Film(Film::start(&studio, clip)?),
                None => File::Sound(Recording::new(&job.speech.unwrap_or_default().format)?.into()),
            })
        })
    }

    fn warm_up(&mut self) -> Result<()> {
        self.0.warm_up()?;
        [AudioFormat::Pcm, AudioFormat::Mp3]
            .into_iter()
            .try_for_each(|format| AudioEncoder::new(format, 22_050)?.push(&[0.0; 2048]).map(drop))
    }
}

impl Streaming for Materializer {
    fn step(&mut self, states: &mut [&mut File]) -> Vec<Result<Vec<Output>>> {
        let next_piece = |file: &mut &mut File| match file {
            File::Sound(recording) => Ok(recording.next_piece()),
            File::Film(film) => film.next_piece(),
        };
        states.iter_mut().map(next_piece).collect()
    }
}
