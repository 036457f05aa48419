//! Up to 30 s of sound, and the attempts to decode it. Nothing of it is sent until one has come out well.

use std::cell::OnceCell;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::Arc;

use anyhow::{Context, Result};
use compute::{Draws, Encoded, Strategy};
use plane::Segment;
use tch::Tensor;

use super::SECOND;
use super::loudness::{Loudness, pause_near};
use super::vocabulary::Vocabulary;

/// What each attempt adds to the request's temperature. All but the first have timestamps, which steady the model.
const HEAT: [f32; 4] = [0.0, 0.0, 0.4, 0.8];
/// Faster than anyone speaks.
const TOKENS_PER_SECOND: usize = 10;

/// What all the windows of a request share.
pub struct Task {
    pub vocabulary: Arc<Vocabulary>,
    pub prompt: Vec<u32>,
    pub translate: bool,
    pub temperature: f32,
    pub seed: u64,
}

/// At the start, the token is the likeliest language and the score is the chance of no speech. Later it is a logprob.
pub struct Drawn {
    token: u32,
    score: f32,
}

pub struct Window {
    task: Arc<Task>,
    pub samples: Vec<f32>,
    pub loudness: Loudness,
    pub encoded: OnceCell<Encoded>,
    /// Of the sound, and of this window's place in it.
    digest: u64,
    language: Option<u32>,
    timed: bool,
    /// The first words, as an earlier replica sent them.
    sent: Vec<u32>,
    attempt: usize,
    pub restarts: u64,
    pub tokens: Vec<u32>,
    pub keys: Vec<u64>,
    /// Where the words begin among the tokens, once the task has been given.
    first_word: Option<usize>,
    logprobs: f32,
    no_speech: f32,
}

pub fn hash(value: impl std::hash::Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(value)
}

impl Window {
    pub fn new(task: Arc<Task>, samples: Vec<f32>, digest: u64, language: Option<u32>, timed: bool) -> Self {
        let (encoded, sent, attempt, restarts, tokens, keys, first_word, logprobs, no_speech) = Default::default();
        let loudness = Loudness::of(&samples);
        let mut window = Self {
            task,
            samples,
            loudness,
            encoded,
            digest,
            language,
            timed,
            sent,
            attempt,
            restarts,
            tokens,
            keys,
            first_word,
            logprobs,
            no_speech,
        };
        window.restart();
        window
    }

    /// Makes the outcome begin with these tokens.
    pub fn resume(&mut self, sent: &[u32]) {
        let [language, words @ ..] = sent else { return };
        self.timed = words.first().map_or(self.timed, |&first| self.task.vocabulary.time(first).is_some());
        (self.language, self.sent) = (Some(*language), words.into());
        self.restart();
    }

    fn restart(&mut self) {
        (self.tokens, self.keys, self.first_word, self.logprobs) = Default::default();
        self.restarts += 1;
        // A prompt would sway the choice of language.
        let prompt = if self.language.is_some() { self.task.prompt.clone() } else { Vec::new() };
        self.extend(prompt.into_iter().chain([self.task.vocabulary.start]));
    }

    fn extend(&mut self, tokens: impl IntoIterator<Item = u32>) {
        self.tokens.extend(tokens);
        self.keys.extend(self.tokens[self.keys.len()..].iter().map(|token| hash((self.digest, token))));
    }

    fn temperature(&self) -> f32 {
        self.task.temperature + HEAT[self.attempt]
    }

    pub fn draw(&self, logits: &Tensor) -> Result<Drawn> {
        let vocabulary = &self.task.vocabulary;
        let logprob = |token: u32| logits.log_softmax(0, None).double_value(&[token.into()]) as f32;
        let Some(words) = self.first_word.map(|first| &self.tokens[first..]) else {
            let languages = logits.narrow(0, vocabulary.languages.start.into(), vocabulary.languages.len() as i64);
            let best = (languages.numel() > 0).then(|| languages.argmax(0, false).int64_value(&[]) as u32);
            let token = best.map_or(vocabulary.start, |best| vocabulary.languages.start + best);
            return Ok(Drawn { token, score: logprob(vocabulary.no_speech).exp() });
        };
        vocabulary.constrain(logits, words, self.timed);
        let strategy = Strategy { temperature: self.temperature(), ..Strategy::GREEDY };
        let draws = Draws::fresh([(strategy, self.task.seed, hash((self.digest, self.attempt, words.len())))]);
        let drawn = u32::try_from(draws.sample(&logits.copy().unsqueeze(0)).int64_value(&[0]));
        let token = self.sent.get(words.len()).copied().or(drawn.ok()).context("the model's logits are not finite")?;
        Ok(Drawn { token, score: logprob(token) })
    }

    /// Gives the outcome once there is one: the language and the words, or nothing if there is no speech.
    pub fn advance(&mut self, Drawn { token, score }: Drawn) -> Option<Vec<u32>> {
        let vocabulary = self.task.vocabulary.clone();
        let language = *self.language.get_or_insert(token);
        let Some(first_word) = self.first_word else {
            if self.tokens.len() <= self.task.prompt.len() {
                self.restart();
            } else {
                self.extend(vocabulary.task(language, self.task.translate, self.timed));
                (self.first_word, self.no_speech) = (Some(self.tokens.len()), score);
                // With no token of a task, the first word is drawn from the start's row, which must be run again.
                self.restarts += u64::from(self.tokens.last() == Some(&vocabulary.start));
            }
            return None;
        };
        self.logprobs += score;
        self.extend([token]);
        let (ended, full) = (token == vocabulary.end, self.tokens.len() >= vocabulary.context);
        let mut words = self.tokens[first_word..self.tokens.len() - usize::from(ended)].to_vec();
        let text: Vec<_> = words.iter().copied().filter(|&token| token < vocabulary.end).collect();
        let too_many = full || text.len() > 16 + TOKENS_PER_SECOND * self.loudness.audible_seconds();
        let repeated = if too_many { repeated_tail(&text) } else { 0 };
        if !ended && !full && repeated == 0 || words.len() < self.sent.len() {
            return None;
        }
        let has_failed = repeated > 0 || !ended && self.last_border(&words).is_none();
        if self.no_speech > 0.6 && (has_failed || self.scores().avg_logprob < -1.0) {
            words.clear();
        } else if has_failed && self.attempt + 1 < HEAT.len() {
            self.attempt += if self.attempt == 0 && self.timed { 2 } else { 1 };
            self.timed |= self.sent.is_empty();
            self.restart();
            return None;
        } else if repeated > 0 {
            let places: Vec<_> = (0..words.len()).filter(|&at| words[at] < vocabulary.end).collect();
            words.truncate(places[text.len() - repeated]);
        }
        // A segment that was left open is heard again, whole, in the next window.
        if words.last().is_some_and(|&last| vocabulary.time(last).is_none()) {
            words.truncate(self.last_border(&words).unwrap_or(words.len()));
        }
        if words.len() < self.sent.len() {
            words = self.sent.clone();
        }
        Some(if words.is_empty() && self.sent.is_empty() { words } else { [vec![language], words].concat() })
    }

    /// The count of words up to the last place where one segment closes and the next opens, a second or more in.
    fn last_border(&self, words: &[u32]) -> Option<usize> {
        let is_border = |pair: &[u32]| pair.iter().all(|&token| self.task.vocabulary.time(token) >= Some(SECOND));
        words.windows(2).rposition(is_border).map(|at| at + 2)
    }

    /// The samples that these words account for. The model may stop early, and the next window then has the rest.
    pub fn covered(&self, words: &[u32]) -> usize {
        let time = |back: usize| self.task.vocabulary.time(*words.iter().nth_back(back)?);
        let early = |&time: &usize| (SECOND..self.samples.len()).contains(&time);
        match time(0).filter(early) {
            Some(end) if time(1).is_some() || self.loudness.goes_on_after(end) => pause_near(&self.samples, end),
            _ => self.samples.len(),
        }
    }

    /// What all of this window's segments have in common.
    pub fn scores(&self) -> Segment {
        let drawn = self.first_word.map_or(1, |first| self.tokens.len() - first);
        let avg_logprob = self.logprobs / drawn as f32;
        Segment { temperature: self.temperature(), avg_logprob, no_speech_prob: self.no_speech, ..Segment::default() }
    }
}

/// How many tokens at the end only repeat a phrase, if that comes three times or more and at some length.
fn repeated_tail(text: &[u32]) -> usize {
    let tail = |period: usize| {
        let length = text.iter().rev().zip(text.iter().rev().skip(period)).take_while(|(a, b)| a == b).count();
        (length >= (2 * period).max(16)).then_some(length)
    };
    (1..=text.len() / 3).find_map(tail).unwrap_or(0)
}

#[cfg(test)]
mod tests;
