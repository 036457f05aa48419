//! Ordered regular-expression rules.

use std::borrow::Cow;

use regex::{Captures, Regex};

/// What replaces a match.
#[derive(Clone, Copy)]
pub enum Say {
    /// A template, in which `$1` is the first group.
    Text(&'static str),
    /// `None` leaves the match as it is.
    With(fn(&Captures) -> Option<String>),
}

pub type Rule = (&'static str, Say);

pub struct Rewriter(Vec<(Regex, Say)>);

impl Rewriter {
    /// In a pattern, `NUM` stands for a number with optional thousands separators and decimals.
    pub fn new(tables: &[&[Rule]]) -> Self {
        let compile = |&(pattern, say): &Rule| {
            let pattern = pattern.replace("NUM", r"(?:(?:\d{1,3}(?:,\d{3})+\b|\d+)(?:\.\d+)?)");
            // ASCII classes compile faster, and keep the digits of other scripts away from the number parser.
            let pattern = pattern.replace(r"\d", "[0-9]").replace(r"\w", "[0-9A-Za-z]").replace(r"\b", r"(?-u:\b)");
            (Regex::new(&pattern).expect("the patterns are constants"), say)
        };
        Self(tables.iter().copied().flatten().map(compile).collect())
    }

    pub fn apply(&self, text: &str) -> String {
        self.0.iter().fold(text.to_owned(), |text, (pattern, say)| {
            let rewritten = match say {
                Say::Text(template) => pattern.replace_all(&text, *template),
                Say::With(words) => pattern.replace_all(&text, |m: &Captures| words(m).unwrap_or_else(|| m[0].into())),
            };
            if let Cow::Owned(changed) = rewritten { changed } else { text }
        })
    }
}

/// The text of an optional group, empty if it took no part.
pub fn group<'a>(captures: &Captures<'a>, index: usize) -> &'a str {
    captures.get(index).map_or("", |m| m.as_str())
}
