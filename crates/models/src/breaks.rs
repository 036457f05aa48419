//! Pauses that a text asks for with `<break time="500ms"/>`, and the silence that a decoder makes of them.

use std::sync::LazyLock;

use plane::{CHUNK_OVERHEAD, Fault, Payload};
use regex::Regex;
use tch::{Tensor, kind::FLOAT_CPU};

use crate::Output;

const MAX_TAG_CHARACTERS: usize = 64;
const MAX_PAUSE_MS: u32 = 10_000;
const MAX_TOTAL_MS: u32 = 300_000;

static VALID: LazyLock<Regex> = LazyLock::new(|| {
    let time = r"\s*([0-9]+\.?[0-9]*|\.[0-9]+)\s*(ms|s)\s*";
    Regex::new(&format!(r#"(?i)^<break\s+time\s*=\s*(?:"{time}"|'{time}')\s*/?\s*>$"#)).expect("a valid pattern")
});
/// The part of a damaged or unfinished tag that is markup. Words that follow it are still said.
static MARKUP: LazyLock<Regex> = LazyLock::new(|| {
    let attribute = r#"\w+\s*=\s*(?:"[^"]*"|'[^']*'|["']?[\w.]*)|t(?:i(?:me?)?)?\s*$"#;
    Regex::new(&format!(r"(?i)^</?break(?:\s*(?:{attribute}))*\s*/?\s*>?")).expect("a valid pattern")
});

#[derive(Debug, PartialEq)]
pub enum Piece {
    Text(String),
    /// In milliseconds of the model's audio, so that it lasts as long as its tag says at any speed.
    Pause(u32),
}

/// Takes the tags out of a growing text, a character at a time, so that its fragments cannot matter.
///
/// A thinker cannot be refused, so here a damaged tag is dropped, and a pause is cut to its limit.
pub struct Breaks {
    stretch: f32,
    /// What may be the start of a tag.
    held: String,
    total_ms: u32,
    pieces: Vec<Piece>,
    problem: Option<String>,
}

impl Breaks {
    pub fn new(stretch: Option<f32>) -> Self {
        Self { stretch: stretch.unwrap_or(1.0), held: String::new(), total_ms: 0, pieces: Vec::new(), problem: None }
    }

    /// The pieces of a client's whole text, in which a wrong tag is an error.
    pub fn read(&mut self, text: &str) -> Result<Vec<Piece>, Fault> {
        text.chars().for_each(|c| self.take(c));
        let pieces = self.finish();
        self.problem.take().map_or(Ok(pieces), |problem| Err(Fault::invalid("input", problem)))
    }

    pub fn push(&mut self, text: &str) -> Vec<Piece> {
        text.chars().for_each(|c| self.take(c));
        std::mem::take(&mut self.pieces)
    }

    pub fn finish(&mut self) -> Vec<Piece> {
        self.release();
        std::mem::take(&mut self.pieces)
    }

    fn take(&mut self, c: char) {
        if c == '<' {
            self.release();
        } else if self.held.is_empty() {
            return self.say(c.encode_utf8(&mut [0; 4]));
        }
        self.held.push(c);
        if c == '>' || is_tag(&self.held) == Some(false) || self.held.chars().count() == MAX_TAG_CHARACTERS {
            self.release();
        }
    }

    fn release(&mut self) {
        let held = std::mem::take(&mut self.held);
        if is_tag(&format!("{held} ")) != Some(true) {
            self.say(&held);
        } else if let Some((_, [number, unit])) = VALID.captures(&held).map(|parts| parts.extract()) {
            let ms = number.parse().unwrap_or(0f64) * if unit.len() == 1 { 1000.0 } else { 1.0 };
            self.pause(ms.round() as u32, &held);
        } else if !held.eq_ignore_ascii_case("</break>") {
            self.problem.get_or_insert(format!(
                "has a wrong tag at {held:?}; a pause is written <break time=\"500ms\"/> or <break time=\"1.5s\"/>, \
                 in at most {MAX_TAG_CHARACTERS} characters"
            ));
            self.say(&MARKUP.replace(&held, " "));
        }
    }

    fn pause(&mut self, wanted: u32, tag: &str) {
        let ms = wanted.min(MAX_PAUSE_MS).min(MAX_TOTAL_MS - self.total_ms);
        if ms < wanted {
            let (each, total) = (MAX_PAUSE_MS / 1000, MAX_TOTAL_MS / 1000);
            self.problem.get_or_insert(format!("may pause for {each} s at a time and {total} s in all; {tag} is over"));
        }
        self.total_ms += ms;
        self.pieces.push(Piece::Pause((ms as f32 * self.stretch).round() as u32));
    }

    fn say(&mut self, text: &str) {
        match self.pieces.last_mut() {
            Some(Piece::Text(before)) => before.push_str(text),
            _ => self.pieces.extend((!text.is_empty()).then(|| Piece::Text(text.into()))),
        }
    }
}

/// Whether a text starts with a tag of this name. None if it is too short to tell.
fn is_tag(text: &str) -> Option<bool> {
    let Some(name) = text.strip_prefix("</").or(text.strip_prefix('<')) else { return Some(false) };
    let mut chars = name.chars();
    for letter in "break".chars() {
        if !chars.next()?.eq_ignore_ascii_case(&letter) {
            return Some(false);
        }
    }
    chars.next().map(|next| next.is_whitespace() || "/>".contains(next))
}

/// What a decoder still owes of a pause. It leaves half a second at a time, so a step stays within its window.
pub struct Silence {
    rate: u32,
    samples: u64,
}

impl Silence {
    pub fn new(rate: u32, ms: u32) -> Self {
        Self { rate, samples: u64::from(rate) * u64::from(ms) / 1000 }
    }

    fn next_size(&self) -> Option<u64> {
        Some(self.samples.min((self.rate / 2).into())).filter(|&size| size > 0)
    }

    /// The credit for the next chunk, if any is owed.
    pub fn cost(&self) -> Option<u64> {
        self.next_size().map(|size| CHUNK_OVERHEAD + 4 * size)
    }

    pub fn next_chunk(&mut self) -> Option<Output> {
        let size = self.next_size()?;
        self.samples -= size;
        Some(Payload::Samples { samples: Tensor::zeros([size as i64], FLOAT_CPU), rate: self.rate })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn show(pieces: Vec<Piece>) -> String {
        let show = |piece| match piece {
            Piece::Text(text) => text,
            Piece::Pause(ms) => format!("[{ms}]"),
        };
        pieces.into_iter().map(show).collect()
    }

    /// What a talker gets of a thinker's text, which must be the same for all fragments.
    fn streamed(text: &str) -> String {
        let results = [1, 2, 7, usize::MAX].map(|size| {
            let (mut breaks, chars) = (Breaks::new(None), text.chars().collect::<Vec<_>>());
            let said: String = chars.chunks(size).map(|part| show(breaks.push(&String::from_iter(part)))).collect();
            said + &show(breaks.finish())
        });
        assert!(results.iter().all(|result| *result == results[0]), "{results:?}");
        results[0].clone()
    }

    #[test]
    fn tags_become_pauses_and_other_text_stays() {
        let cases = [
            (r#"a<break time="500ms"/>é"#, "a[500]é"),
            ("<BREAK\n time = ' 1.5 s ' / ><break time='.25s'></break>", "[1500][250]"),
            (r#"1 <<break time="10s"/> 2"#, "1 <[10000] 2"),
            ("a < break, <breakfast> <b>é</b> <é <brea", "a < break, <breakfast> <b>é</b> <é <brea"),
        ];
        for (text, expected) in cases {
            assert_eq!([show(Breaks::new(None).read(text).unwrap()), streamed(text)], [expected; 2]);
        }
    }

    #[test]
    fn a_wrong_tag_is_refused_from_a_client_and_never_said_for_a_thinker() {
        let (long, many) = (" and on".repeat(20), r#"<break time="10s"/>"#.repeat(31));
        let cases = [
            (r#"a<break time="soon"/>b"#, "a b"),
            (r#"a<break time="-1s"/>b<break>c<break strength='weak' />d"#, "a b c d"),
            (r#"a<break time=2s>b<break time="5"#, "a b "),
            ("a<break ti", "a "),
            (&format!(r#"a<break time="1s"{long}"#), &format!("a{long}")),
            (r#"<break time="99999999999999s"/>"#, "[10000]"),
            (&many, &("[10000]".repeat(30) + "[0]")),
        ];
        for (text, expected) in cases {
            assert!(Breaks::new(None).read(text).is_err(), "{text}");
            assert_eq!(streamed(text), expected);
        }
    }
}
