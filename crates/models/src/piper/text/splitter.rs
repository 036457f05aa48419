//! Joins clauses into phrases: short ones while the player has little to play, then whole sentences.

use std::collections::VecDeque;

use super::clauses::{Break, Clause, Scanner};
use super::tables::listed;
use super::{characters, wording};

const MAX_PHRASE: usize = 250;
/// "Oh," is over before the next clause is written; "Sure," just lasts.
const MIN_FIRST_PHRASE: usize = 5;
/// About four seconds of speech, in which a slow model writes two of the longest phrases.
const SAFE_LEAD: usize = 60;
const CONJUNCTIONS: &str = "and or but because which that while when where so if with";

/// What the voice says in one breath.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Phrase {
    /// Speakable words with their punctuation. A pause that the text asks for has none.
    pub words: String,
    /// The silence that goes before the words.
    pub pause_ms: u32,
}

/// Turns a stream of written text into phrases, which depend on the text alone and not on its fragments.
#[derive(Default)]
pub struct Splitter {
    scanner: Scanner,
    unsaid: String,
    /// The length of all phrases so far.
    said: usize,
    pause_ms: u32,
    phrases: VecDeque<Phrase>,
}

impl Splitter {
    /// Adds the next fragment of the text.
    pub fn push(&mut self, text: &str) {
        for c in text.chars() {
            characters::fold(c, |plain| self.scanner.push(plain));
            self.take_clauses();
        }
    }

    /// Ends the phrase, and adds a silence to whatever its punctuation gives.
    pub fn pause(&mut self, pause_ms: u32) {
        self.scanner.interrupt();
        self.take_clauses();
        self.emit(self.unsaid.len(), ',');
        self.phrases.push_back(Phrase { words: String::new(), pause_ms });
    }

    /// Ends the text, which releases the last phrase.
    pub fn finish(&mut self) {
        self.scanner.end_line();
        self.take_clauses();
    }

    /// The next complete phrase, if there is one yet.
    pub fn next_phrase(&mut self) -> Option<Phrase> {
        self.phrases.pop_front()
    }

    fn take_clauses(&mut self) {
        for clause in std::mem::take(&mut self.scanner.clauses) {
            self.add(&clause);
        }
    }

    fn add(&mut self, clause: &Clause) {
        let words = wording::spoken(&clause.text, clause.starts_line);
        if !self.unsaid.is_empty() && !words.is_empty() {
            self.unsaid.push(' ');
        }
        self.unsaid.push_str(&words);
        while let Some(limit) = overflow(&self.unsaid) {
            self.emit(best_cut(&self.unsaid[..limit]), ',');
        }
        // Each early phrase is as long as all before it, so a list of single words is not chopped up.
        let player_is_hungry = self.said < SAFE_LEAD && self.unsaid.len() >= self.said.max(MIN_FIRST_PHRASE);
        match clause.end {
            Break::Clause if player_is_hungry => self.emit(self.unsaid.len(), ','),
            Break::Space | Break::Clause => {}
            Break::Sentence => self.end_sentence(200),
            Break::Line => self.end_sentence(350),
        }
    }

    fn end_sentence(&mut self, pause_ms: u32) {
        self.unsaid.truncate(self.unsaid.trim_end_matches(',').len());
        self.emit(self.unsaid.len(), '.');
        if self.said > 0 {
            self.pause_ms = self.pause_ms.max(pause_ms);
        }
    }

    fn emit(&mut self, length: usize, closing: char) {
        let (head, tail) = self.unsaid.split_at(length);
        let mut words = head.trim_end().to_owned();
        self.unsaid = tail.trim_start_matches(|c: char| !c.is_alphabetic()).to_owned();
        if words.is_empty() {
            return;
        }
        if !words.ends_with(wording::PUNCTUATION) {
            words.push(closing);
        }
        self.said += words.len();
        self.phrases.push_back(Phrase { words, pause_ms: std::mem::take(&mut self.pause_ms) });
    }
}

/// The offset at which `words` get too long for a phrase and its closing mark.
fn overflow(words: &str) -> Option<usize> {
    let (mut length, mut since_vowel) = (0, 0);
    words.bytes().position(|b| {
        since_vowel = if b"aeiouyAEIOUY".contains(&b) { 0 } else { since_vowel + 1 };
        // Letters far from any vowel will be spelled, which takes longer.
        length += if since_vowel > 8 { 5 } else { 1 };
        length >= MAX_PHRASE
    })
}

/// Prefers punctuation, then a conjunction, then any space, as long as that leaves no stub.
fn best_cut(words: &str) -> usize {
    let spaces = || words.rmatch_indices(' ').map(|(at, _)| at).take_while(|&at| at > words.len() / 3);
    let starts_clause = |rest: &str| rest.split_once(' ').is_some_and(|(word, _)| listed(CONJUNCTIONS, word));
    spaces()
        .find(|&at| words[..at].ends_with(wording::PUNCTUATION))
        .or_else(|| spaces().find(|&at| starts_clause(&words[at + 1..])))
        .or_else(|| words.rfind(' '))
        .unwrap_or(words.len())
}
