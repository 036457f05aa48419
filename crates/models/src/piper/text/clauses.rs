//! Finds clause boundaries in written text.
//!
//! The scanner takes one character at a time, so fragmentation cannot matter, and holds a bounded amount of text, so
//! time is linear.

use super::abbreviations;
use super::tables::listed;

/// Bytes held before a clause without punctuation is passed on: after a word, at any space, and anywhere.
const WORD_LIMIT: usize = 250;
const SPACE_LIMIT: usize = 400;
const HARD_LIMIT: usize = 600;
/// A shorter line was ended on purpose; a longer one may just be wrapped.
const WRAP_COLUMN: usize = 40;
/// Quotes, brackets and emphasis, which may stand between a word, its punctuation and the space.
const WRAPPERS: &[char] = &['"', '\'', '(', ')', '[', ']', '*', '_', '`', '~'];
/// After an abbreviation, these show that its dot also ended the sentence.
const SENTENCE_OPENERS: &str = "After Also An And As At But For He Her His How However I If In It Its My Now Our \
    Please She So That The Their Then There These They This To We What When Why You Your";

/// What ends a clause, weakest first.
#[derive(Clone, Copy, Debug, Default, PartialEq, PartialOrd)]
pub enum Break {
    /// No boundary: the scanner was full.
    Space,
    Clause,
    Sentence,
    #[default]
    Line,
}

pub struct Clause {
    pub text: String,
    pub starts_line: bool,
    pub end: Break,
}

enum Verdict {
    Cut(Break),
    Continue,
    Wait,
}

#[derive(Default)]
pub struct Scanner {
    text: String,
    /// The offset just after a punctuation mark that awaits its verdict.
    candidate: Option<usize>,
    previous_break: Break,
    previous_mark: Option<char>,
    column: usize,
    line_may_wrap: bool,
    pub clauses: Vec<Clause>,
}

impl Scanner {
    pub fn push(&mut self, c: char) {
        if self.line_may_wrap && c != ' ' {
            self.line_may_wrap = false;
            if !c.is_lowercase() {
                self.end_line();
            }
        }
        if c != '\n' {
            self.column += 1;
            self.append(c);
        } else if std::mem::take(&mut self.column) < WRAP_COLUMN {
            self.end_line();
        } else {
            self.append(' ');
            self.line_may_wrap = true;
        }
    }

    pub fn end_line(&mut self) {
        self.cut(self.text.len(), Break::Line);
    }

    /// Ends the clause here, whatever follows.
    pub fn interrupt(&mut self) {
        self.append(' ');
        if !self.text.trim().is_empty() {
            self.cut(self.text.len(), Break::Clause);
        }
    }

    fn append(&mut self, c: char) {
        if c == ' ' && self.text.ends_with(' ') {
            return;
        }
        // `!` is cut without looking ahead, and `!=` must not become "equals".
        if c == '=' && self.text.is_empty() && self.previous_mark == Some('!') {
            self.text.push('!');
        }
        self.text.push(c);
        self.settle();
        if ".,;:!?-—".contains(c) {
            self.candidate = Some(self.text.len());
            self.settle();
        }
        let limit = match c {
            ' ' if self.text.trim_end().ends_with(char::is_alphabetic) => WORD_LIMIT,
            ' ' => SPACE_LIMIT,
            _ => HARD_LIMIT,
        };
        if self.text.len() >= limit {
            self.cut(self.text.len(), Break::Space);
        }
    }

    fn settle(&mut self) {
        let Some(at) = self.candidate else { return };
        let (before, after) = self.text.split_at(at);
        match judge(before, after, self.previous_mark == Some(',')) {
            Verdict::Cut(end) => self.cut(at, end),
            Verdict::Continue => self.candidate = None,
            Verdict::Wait => {}
        }
    }

    fn cut(&mut self, at: usize, end: Break) {
        let text: String = self.text.drain(..at).collect();
        self.candidate = None;
        self.previous_mark = text.chars().next_back();
        let starts_line = std::mem::replace(&mut self.previous_break, end) == Break::Line;
        self.clauses.push(Clause { text, starts_line, end });
    }
}

/// Decides whether the mark that ends `before` is a boundary, as early as `after` allows.
fn judge(before: &str, after: &str, follows_comma: bool) -> Verdict {
    let mut chars = before.chars();
    let (mark, body) = (chars.next_back().unwrap_or(' '), chars.as_str());
    let word = last_word(body);
    let end = if ".!?".contains(mark) && !word.ends_with('.') { Break::Sentence } else { Break::Clause };
    let plain_word = !word.is_empty() && word.chars().all(|c| c.is_alphabetic() || "'-".contains(c));
    let in_code = body.matches('`').count() % 2 == 1;
    if (",;!?".contains(mark) && plain_word && !in_code) || (mark == '—' && !word.ends_with(char::is_numeric)) {
        return Verdict::Cut(end);
    }
    let after = after.trim_start_matches(WRAPPERS);
    let Some(next) = after.chars().next() else { return Verdict::Wait };
    match mark {
        '—' if !next.is_numeric() => Verdict::Cut(end),
        '-' if word.ends_with('-') && word.starts_with(char::is_alphabetic) && next != '>' => Verdict::Cut(end),
        _ if next != ' ' => Verdict::Continue,
        '-' => judge_hyphen(body, after.trim_start()),
        '.' if !follows_comma && is_list_number(body) => Verdict::Continue,
        '.' if end == Break::Sentence => judge_dot(word, after.trim_start()),
        // The colons of a table's ruler, or a smiley.
        ':' | ';' if body.ends_with(['-', ' ']) => Verdict::Continue,
        _ => Verdict::Cut(end),
    }
}

/// A hyphen before a space is a dash, unless it is a bullet, a minus, a range or half a word.
fn judge_hyphen(body: &str, next: &str) -> Verdict {
    let operand = last_word(body.trim_end_matches([' ', '-']));
    if !body.ends_with([' ', '-']) || operand.len() < 2 || !body.contains(char::is_alphanumeric) {
        Verdict::Continue
    } else if next.is_empty() {
        Verdict::Wait
    } else if next.starts_with(|c: char| c.is_numeric() || "$€£".contains(c)) {
        Verdict::Continue
    } else {
        Verdict::Cut(Break::Clause)
    }
}

fn judge_dot(word: &str, next: &str) -> Verdict {
    let ends_sentence = if abbreviations::leads_on(word) {
        Some(false)
    } else if abbreviations::precedes_number(word) {
        next.chars().next().map(|c| !c.is_numeric())
    } else if abbreviations::may_end_sentence(word) {
        let next_word = next.split_once(|c: char| !c.is_alphabetic());
        next_word.map(|(opener, _)| listed(SENTENCE_OPENERS, opener))
    } else {
        Some(true)
    };
    match ends_sentence {
        Some(true) => Verdict::Cut(Break::Sentence),
        Some(false) => Verdict::Continue,
        None => Verdict::Wait,
    }
}

fn last_word(text: &str) -> &str {
    text.rsplit(' ').next().unwrap_or(text).trim_matches(WRAPPERS)
}

fn is_list_number(text: &str) -> bool {
    let number = text.trim_start_matches([' ', '#', '>', '*', '_']);
    (1..=2).contains(&number.len()) && number.bytes().all(|b| b.is_ascii_digit())
}
