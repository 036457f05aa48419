//! The English text front end of the Piper voice.
//!
//! [`Splitter`] folds characters, finds clauses, rewrites each as plain words and joins them into phrases.
//! [`Phonemizer`] turns a phrase into the symbols that the voice was trained on.

mod abbreviations;
mod characters;
mod clauses;
mod dictionary;
mod letters;
mod numerals;
mod phonemizer;
#[cfg(test)]
mod properties;
mod quantities;
mod rewrite;
mod splitter;
mod tables;
#[cfg(test)]
mod tests;
mod wording;

pub use phonemizer::Phonemizer;
pub use splitter::{Phrase, Splitter};
