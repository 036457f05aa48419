//! The input buffer, and the detector that finds turns in it. Its only clock is the audio's own.

use anyhow::{Result, ensure};
use media::Resampler;
use plane::Media;

use super::Sound;
use super::codec::Codec;
use super::detector::{Detector, FRAME};
use super::settings::Detection;

const MAX_SECONDS: usize = 300;
const MIN_MS: usize = 100;

/// Lengths and positions count samples.
const MS: usize = Media::SAMPLE_RATE as usize / 1000;
/// How long before its onset is certain a voice may have begun.
const LEAD: usize = 32 * FRAME;
/// A turn's sound ends this long after its voice. From then on, it is known unless the voice comes back.
const TAIL: usize = 6 * FRAME;
/// What is kept of audio with no voice in it, for a client that commits it all the same.
const QUIET: usize = 30_000 * MS;
/// Each pause has the whole turn heard again, so those of a longer one are not told.
const GUESSED: usize = 30_000 * MS;

pub enum Cue {
    Started {
        ms: usize,
    },
    /// If the turn is over, this is its sound.
    Paused(Sound),
    Resumed,
    Stopped {
        ms: usize,
        sound: Sound,
    },
}

struct Speech {
    start: usize,
    voiced_until: usize,
    /// In noise, the last words may not stand out. They belong to the turn all the same.
    suspected_until: usize,
    paused: bool,
}

pub struct Listener {
    codec: Codec,
    /// Less than a sample.
    odd: Vec<u8>,
    resampler: Option<Resampler>,
    samples: Vec<f32>,
    /// The positions of the first of `samples`, and of the first that the detector has yet to see.
    first: usize,
    scanned: usize,
    detector: Detector,
    speech: Option<Speech>,
}

impl Listener {
    pub fn new(codec: Codec) -> Self {
        let (odd, resampler, samples, first, scanned, detector, speech) = Default::default();
        Self { codec, odd, resampler, samples, first, scanned, detector, speech }
    }

    /// A whole recording.
    pub fn decode(codec: Codec, bytes: &[u8]) -> Result<Sound> {
        let mut listener = Self::new(codec);
        listener.append(bytes, None)?;
        listener.commit()
    }

    pub fn set_codec(&mut self, codec: Codec) -> Result<()> {
        if std::mem::replace(&mut self.codec, codec) == codec { Ok(()) } else { self.flush() }
    }

    pub fn append(&mut self, bytes: &[u8], detection: Option<&Detection>) -> Result<Vec<Cue>> {
        let (rate, width) = (self.codec.rate(), self.codec.width());
        // The detector makes room by itself.
        let held_ms = if detection.is_some() { 0 } else { self.samples.len() / MS };
        let ms = held_ms + bytes.len() / width * 1000 / rate as usize;
        ensure!(ms <= 1000 * MAX_SECONDS, "is over the buffer's limit of {MAX_SECONDS} s");
        self.odd.extend(bytes);
        let odd = self.odd.split_off(self.odd.len() / width * width);
        let samples = self.codec.decode(&std::mem::replace(&mut self.odd, odd));
        if self.resampler.is_none() && rate != Media::SAMPLE_RATE {
            self.resampler = Some(Resampler::new(rate, Media::SAMPLE_RATE)?);
        }
        let resampled = self.resampler.as_mut().map(|resampler| resampler.push(&samples)).transpose()?;
        self.samples.extend(resampled.unwrap_or(samples).into_iter().map(|sample| sample.clamp(-1.0, 1.0)));

        let (mut cues, end) = (Vec::new(), self.first + self.samples.len());
        match detection {
            Some(detection) => (0..(end - self.scanned) / FRAME).for_each(|_| self.scan(detection, &mut cues)),
            None => self.scanned = end,
        }
        Ok(cues)
    }

    fn scan(&mut self, detection: &Detection, cues: &mut Vec<Cue>) {
        self.detector.push(&self.samples[self.scanned - self.first..][..FRAME], detection.threshold);
        self.scanned += FRAME;
        let (now, silence) = (self.scanned, detection.silence_duration_ms * MS);
        let Some(speech) = &mut self.speech else {
            if self.detector.is_onset() {
                let lead = LEAD.min(self.detector.suspected * FRAME);
                let start = now.saturating_sub(lead + detection.prefix_padding_ms * MS).max(self.first);
                self.speech = Some(Speech { start, voiced_until: now, suspected_until: now, paused: false });
                cues.push(Cue::Started { ms: start / MS });
            } else if now - self.first > 2 * QUIET {
                self.forget(now - QUIET);
            }
            return;
        };
        if self.detector.voiced > 0 {
            speech.voiced_until = now;
        }
        if self.detector.suspected > 0 {
            speech.suspected_until = now;
            if std::mem::take(&mut speech.paused) {
                cues.pop_if(|cue| matches!(cue, Cue::Paused(_)));
                cues.push(Cue::Resumed);
            }
        }
        let (quiet, end) = (now - speech.voiced_until, now.min(speech.suspected_until + TAIL));
        let sound = || self.samples[speech.start - self.first..end - self.first].into();
        if quiet >= silence.max(1) || now - speech.start >= 1000 * MAX_SECONDS * MS {
            cues.push(Cue::Stopped { ms: now / MS, sound: sound() });
            self.forget(end);
        } else if now == speech.suspected_until + TAIL && now - speech.start <= GUESSED {
            cues.push(Cue::Paused(sound()));
            speech.paused = true;
        }
    }

    /// Takes the speech that has begun, or else the whole buffer.
    pub fn commit(&mut self) -> Result<Sound> {
        let ms = self.samples.len() / MS;
        self.flush()?;
        ensure!(self.samples.len() >= MIN_MS * MS, "must have at least {MIN_MS} ms of audio, got {ms}");
        let sound = self.samples[self.speech.as_ref().map_or(0, |speech| speech.start - self.first)..].into();
        self.forget(self.first + self.samples.len());
        Ok(sound)
    }

    pub fn clear(&mut self) -> Result<()> {
        self.flush().map(|()| self.forget(self.first + self.samples.len()))
    }

    /// For when the detector is turned off. The audio stays.
    pub fn abandon_speech(&mut self) {
        (self.speech, self.detector.voiced) = (None, 0);
    }

    pub fn position_ms(&self) -> usize {
        (self.first + self.samples.len()) / MS
    }

    fn flush(&mut self) -> Result<()> {
        self.odd.clear();
        let tail = self.resampler.take().map(|mut resampler| resampler.finish()).transpose()?;
        self.samples.extend(tail.into_iter().flatten().map(|sample| sample.clamp(-1.0, 1.0)));
        Ok(())
    }

    fn forget(&mut self, until: usize) {
        self.samples.drain(..until - self.first);
        (self.first, self.scanned) = (until, self.scanned.max(until));
        self.abandon_speech();
    }
}
