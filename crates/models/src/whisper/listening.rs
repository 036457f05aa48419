//! One request's state: it goes through its sounds a window at a time, and sends each window's tokens together.
//!
//! They are the language, the words and the end, or the end alone. The next window's place follows from them and
//! the sound, so a journal of them is given again with no work for the model.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use anyhow::{Result, anyhow, bail};
use bytes::Bytes;
use plane::{
    Dtype, Ending, Fault, Heard, Input, Job, Mark, Media, Need, Payload, RawTensor, Segment, Transcription, Work,
};
use tokenizers::DecodeOptions;

use super::loudness::{Loudness, window_length};
use super::vocabulary::Vocabulary;
use super::window::{Drawn, Task, Window, hash};
use super::{SECOND, WINDOW};
use crate::{Output, Sequence};

/// The tokens that [`Recent`] may hold: hours of speech.
const RECENT_TOKENS: usize = 1 << 16;

/// The tokens of sounds that thinkers had lately, by digest. A conversation brings its earlier sounds with every turn.
#[derive(Clone, Default)]
pub struct Recent(Arc<Mutex<VecDeque<Remembered>>>);
type Remembered = (u64, Vec<u32>);

impl Recent {
    fn get(&self, digest: u64) -> Option<Vec<u32>> {
        let sounds = self.0.lock().expect("no holder panics");
        sounds.iter().find(|(own, _)| *own == digest).map(|(_, tokens)| tokens.clone())
    }

    fn put(&self, digest: u64, tokens: Vec<u32>) {
        let (mut sounds, mut total) = (self.0.lock().expect("no holder panics"), 0);
        sounds.retain(|(own, _)| *own != digest);
        sounds.push_front((digest, tokens));
        sounds.retain(|(_, tokens)| {
            total += tokens.len() + 16;
            total <= RECENT_TOKENS
        });
    }
}

struct Sound {
    data: Bytes,
    digest: u64,
    /// Where the current window starts.
    seek: usize,
    language: Option<u32>,
    has_words: bool,
    sent: Vec<u32>,
}

pub struct Listening {
    task: Arc<Task>,
    /// Absent when the words are for the client, or are drawn at random.
    recent: Option<Recent>,
    timestamps: bool,
    sounds: VecDeque<Sound>,
    window: Window,
    /// Tokens to give again, from the current window's on.
    known: VecDeque<u32>,
    /// The current window's outcome, if it is silent or known.
    settled: Option<Vec<u32>>,
    turns: u64,
    output_tokens: u64,
}

impl Sound {
    fn len(&self) -> usize {
        self.data.len() / size_of::<f32>()
    }

    /// A window's worth, and one more to show that the sound goes on.
    fn ahead(&self) -> Vec<f32> {
        let [start, end] = [self.seek, self.len().min(self.seek + WINDOW + 1)].map(|at| at * size_of::<f32>());
        bytemuck::pod_collect_to_vec(&self.data[start..end])
    }

    fn next_window(&mut self, task: &Arc<Task>, timestamps: bool) -> Window {
        let (timed, mut samples) = (timestamps || self.len() > WINDOW, self.ahead());
        // The model's first timestamp is within a second, so it cannot skip a long silence itself.
        if timed && let Some(audible) = Loudness::of(&samples).trim(0..WINDOW).filter(|part| part.start > SECOND) {
            self.seek += audible.start;
            samples = self.ahead();
        }
        samples.truncate(window_length(&samples));
        let digest = hash((self.digest, self.seek, samples.len()));
        Window::new(task.clone(), samples, digest, self.language, timed)
    }
}

impl Listening {
    pub fn new(vocabulary: Arc<Vocabulary>, recent: Recent, job: Job) -> Result<Self, Fault> {
        job.sampling.only("encoder", &["temperature"])?;
        let Input::Media { parts, tracks } = job.input else { return Err(Fault::invalid("messages", "has no sound")) };
        let temperature = job.sampling.temperature.unwrap_or(0.0);
        let recent = (job.transcription.is_none() && temperature == 0.0).then_some(recent);
        let Transcription { language, prompt, translate, timestamps, continues } =
            job.transcription.unwrap_or_default();
        let language = language.map(|given| vocabulary.language(&given)).transpose()?;
        if !job.journal.iter().all(|&token| vocabulary.contains(token)) {
            return Err(Fault::internal("the journal is another model's"));
        }
        let mut tracks = tracks.into_iter();
        let sound = |Media { param, digest, picture, .. }: Media| match tracks.next().filter(|_| picture.is_none()) {
            Some(RawTensor { dtype: Dtype::F32, data, .. }) if !data.is_empty() => {
                Ok(Sound { data, digest, seek: 0, language, has_words: continues, sent: Vec::new() })
            }
            Some(_) => Err(Fault::invalid(&param, "is empty: it has no samples")),
            None => Err(Fault::invalid(&param, "must be a sound, as this model takes only text and speech")),
        };
        let mut sounds = parts.into_iter().map(sound).collect::<Result<VecDeque<_>, _>>()?;
        let task = Arc::new(Task {
            prompt: vocabulary.prompt(&prompt.unwrap_or_default())?,
            vocabulary,
            translate,
            temperature,
            seed: job.sampling.seed.unwrap_or(0) as u64,
        });
        let first = sounds.front_mut().ok_or_else(|| Fault::invalid("messages", "has no sound"))?;
        let (window, known) = (first.next_window(&task, timestamps), job.journal.into());
        let mut listening =
            Self { task, recent, timestamps, sounds, window, known, settled: None, turns: 0, output_tokens: 0 };
        listening.recall();
        Ok(listening)
    }

    /// The window, if the model has to hear it.
    pub fn open_window(&self) -> Option<&Window> {
        self.settled.is_none().then_some(&self.window)
    }

    /// Settles a new window without the model, if it can.
    fn recall(&mut self) {
        let sound = &self.sounds[0];
        if let Some(recent) = self.recent.as_ref().filter(|_| self.known.is_empty() && sound.sent.is_empty()) {
            self.known.extend(recent.get(sound.digest).unwrap_or_default());
        }
        self.settled = match self.known.iter().position(|&token| token == self.task.vocabulary.end) {
            Some(end) => Some(self.known.drain(..=end).take(end).collect()),
            None if self.window.loudness.trim(0..WINDOW).is_none() => Some(Vec::new()),
            None => {
                self.window.resume(&self.known.drain(..).collect::<Vec<_>>());
                None
            }
        };
    }

    pub fn commit(&mut self, drawn: Option<Drawn>) -> Result<Vec<Output>> {
        let Some(tokens) = self.settled.take().or_else(|| self.window.advance(drawn?)) else { return Ok(Vec::new()) };
        let mut outputs = self.tell(&tokens)?;
        let (sound, end) = (&mut self.sounds[0], self.task.vocabulary.end);
        sound.seek += self.window.covered(&tokens);
        sound.sent.extend(tokens.iter().chain([&end]));
        self.output_tokens += tokens.len() as u64 + 1;
        let finished = self.sounds.pop_front_if(|sound| sound.seek >= sound.len());
        let marks = finished.iter().map(|_| Mark::Heard(Heard::EndOfSound)).collect();
        outputs.push(Payload::Token { id: end, text: String::new(), marks });
        if let Some((recent, sound)) = self.recent.as_ref().zip(finished) {
            recent.put(sound.digest, sound.sent);
        }
        self.turns += self.window.restarts;
        match self.sounds.front_mut() {
            Some(sound) => {
                self.window = sound.next_window(&self.task, self.timestamps);
                self.recall();
            }
            None => outputs.push(Payload::End(Ending { output_tokens: self.output_tokens, ..Ending::default() })),
        }
        Ok(outputs)
    }

    /// Gives each token its text, and marks the last of each segment.
    fn tell(&mut self, tokens: &[u32]) -> Result<Vec<Output>> {
        let [language, words @ ..] = tokens else { return Ok(Vec::new()) };
        let (vocabulary, length) = (&self.task.vocabulary, self.window.samples.len());
        let marks = vec![Mark::Heard(Heard::Language(vocabulary.language_code(*language).into()))];
        let mut outputs = vec![Payload::Token { id: *language, text: String::new(), marks }];
        self.sounds[0].language = Some(*language);
        let mut decoder = vocabulary.tokenizer.decode_stream(Vec::new(), DecodeOptions::default());
        let (mut first, mut start, mut has_text) = (0, 0, false);
        for (index, &id) in words.iter().enumerate() {
            let (time, sound) = (vocabulary.time(id).map(|time| time.min(length)), &mut self.sounds[0]);
            let piece = if id < vocabulary.end { decoder.step(&[id]).map_err(|error| anyhow!(error))? } else { None };
            let piece = piece.unwrap_or_default();
            let text = if sound.has_words { piece } else { piece.trim_start().to_owned() };
            has_text |= !text.is_empty();
            sound.has_words |= has_text;
            let mut marks = Vec::new();
            if has_text && (time.is_some() || index + 1 == words.len()) {
                let segment = self.segment(start..time.unwrap_or(length), &words[first..=index]);
                marks.push(Mark::Heard(Heard::Segment(segment)));
            }
            if let Some(time) = time {
                (first, start, has_text) = (index, time, false);
            }
            outputs.push(Payload::Token { id, text, marks });
        }
        Ok(outputs)
    }

    fn segment(&self, samples: Range<usize>, tokens: &[u32]) -> Segment {
        // The model tends to count a long pause as part of the segment beside it.
        let (samples, seek) = (self.window.loudness.trim(samples.clone()).unwrap_or(samples), self.sounds[0].seek);
        let [start, end] = [samples.start, samples.end].map(|at| (seek + at) as f64 / SECOND as f64);
        Segment { seek: (seek * 100 / SECOND) as u64, start, end, tokens: tokens.into(), ..self.window.scores() }
    }
}

impl Work for Listening {
    fn need(&self) -> Need {
        Need::Credit(self.task.vocabulary.window_cost())
    }

    fn feed(&mut self, _: Payload) -> Result<()> {
        bail!("an encoder takes no input from another stage")
    }
}

impl Sequence for Listening {
    /// A settled window writes nothing to the cache, so it must not fill a block.
    fn keys(&self) -> &[u64] {
        self.open_window().map_or(&[0], |window| &window.keys)
    }

    fn turn(&self) -> u64 {
        self.turns + self.window.restarts
    }
}
