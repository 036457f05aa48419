//! What holds for any text, from its break tags to its phonemes.

use std::sync::LazyLock;

use super::{Phonemizer, Phrase, Splitter};
use crate::breaks::{Breaks, Piece};
use crate::fuzzing::{Target, within_memory};

pub const TARGET: Target = Target { seeds, check };
pub static PHONEMIZER: LazyLock<Phonemizer> = LazyLock::new(|| Phonemizer::new().unwrap());
const VOICE_SYMBOLS: &str = " .,;:!?ˈˌːʲabdefhijklmnpstuvwzðŋɐɑɒɔəɛɜɡɪɹʃʊʌʒθ";

fn seeds() -> Vec<Vec<u8>> {
    LazyLock::force(&PHONEMIZER);
    let texts = [
        "Ask Dr. J. McCoy, e.g. tomorrow etc. The U.S. No. 5 though: I <3 HTTP's walking — Henry VIII!",
        "# Heading\r\n1. **boiling** `a!=b`\n- [x] pouring\n| A | -- |\n```rust\n> [the guide](http://x.org/a) &amp;",
        "$1.5M-2 or £0.01 on 2024-01-15, 9:05 p.m., March 3rd, the '70s, 1½ tsp. between 5 km/h and -3°C",
        "(555) 010-4477 v1.2.3 99999999999999999999th 1,200.5% jo@mail.net 2*3 - 1 = x² \\frac{a}{b} $\\pi$ 1e-3",
        "Waiting <break time=\"500ms\"/> another <BREAK time='1.5s'></break> nothing <break time=2s> finally <b>",
        "“cafe\u{301}” ٣ π 你好。 Привет 🙂 ∀x ∉ ∅ \0 ﬁ ㎞ … because",
    ];
    texts.map(Vec::from).into()
}

pub fn assert_speakable(phrase: &Phrase) {
    assert!(phrase.words.len() <= 250 && phrase.words.starts_with(|c: char| c.is_ascii_alphabetic()), "{phrase:?}");
    let phonemes = PHONEMIZER.phonemes(&phrase.words).unwrap();
    assert!(phonemes.chars().all(|c| VOICE_SYMBOLS.contains(c)), "{phrase:?}: {phonemes}");
    assert!(phonemes.chars().count() < 900, "{phrase:?}: {phonemes}");
    let count = |text: &str| text.split(' ').filter(|word| word.contains(char::is_alphabetic)).count();
    assert!(count(&phonemes) >= count(&phrase.words), "{phrase:?} lost a word: {phonemes}");
}

/// The text less its tags, and its phrases.
fn speak<'a>(fragments: impl Iterator<Item = &'a str>) -> (String, Vec<Phrase>) {
    let (mut breaks, mut splitter, mut untagged) = (Breaks::new(None), Splitter::default(), String::new());
    let pieces: Vec<_> = fragments.flat_map(|fragment| breaks.push(fragment)).collect();
    for piece in pieces.into_iter().chain(breaks.finish()) {
        match piece {
            Piece::Text(text) => {
                splitter.push(&text);
                untagged += &text;
            }
            Piece::Pause(ms) => {
                splitter.pause(ms);
                untagged += " ";
            }
        }
    }
    splitter.finish();
    (untagged, std::iter::from_fn(|| splitter.next_phrase()).collect())
}

fn check(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    // The constant is for the caches of the patterns.
    let (untagged, phrases) = within_memory((32 << 20) + 1024 * text.len(), || speak([&*text].into_iter()));
    assert_eq!(speak(text.split("")).1, phrases, "{text:?}");
    phrases.iter().filter(|phrase| !phrase.words.is_empty()).for_each(assert_speakable);
    assert!(untagged == text || text.to_lowercase().contains("break"), "{text:?} has no tag");

    // Shorter words may be abbreviations, and longer ones may not fit a phrase.
    let is_plain = |word: &&str| (7..30).contains(&word.len()) && word.bytes().all(|byte| byte.is_ascii_lowercase());
    let said = phrases.iter().map(|phrase| &*phrase.words).collect::<Vec<_>>().join(" ");
    let mut rest = said.as_str();
    for word in untagged.split([' ', '\n']).filter(is_plain) {
        rest = rest.split_once(word).unwrap_or_else(|| panic!("{text:?} lost {word:?}: {said:?}")).1;
    }
}

#[test]
fn any_text_is_speakable_whole_and_independent_of_its_fragments() {
    TARGET.test(500);
}
