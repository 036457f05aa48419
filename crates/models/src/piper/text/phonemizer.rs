//! Pronounces a phrase: picks each word's variant from its neighbours, and writes it as espeak's `en` would.

use anyhow::{Result, ensure};

use super::characters;
use super::dictionary::{Dictionary, is_capitals};
use super::letters::VOWEL_SOUNDS;
use super::tables::{entries, listed, look_up};
use super::wording::{self, PUNCTUATION};

/// The word before tells "to record" from "the record", and "have read" from "will read".
const BEFORE_VERB: &str = "to i you we they he she who will would can could should shall may might must do does did \
    don't doesn't didn't can't cannot won't please let's i'll you'll we'll they'll not never always often also";
const BEFORE_NOUN: &str = "a an the my your his her its our their of in for on no any each every";
const BEFORE_PAST: &str = "have has had i've you've we've they've is are was were be been being he she already";
/// A word followed by one of these is a verb, and `a` followed by an operator is a variable.
const OBJECTS: &str = "the a an your my it them this";
const OPERATORS: &str = "is plus minus times equals squared cubed divided over and or to";
/// In capitals, these are stressed words rather than initials.
const EMPHASISED: &str = "AM AS BE HE HI IN IS ME OH OR ACT ADD AID AIM CAT CAP CARE NICE START SAD";
/// How espeak writes these words in mid-phrase.
const WEAK_FORMS: &str = "a=ɐ an=ɐn i=I";
const ESPEAK_SPELLINGS: &str = "ɛː=eə ɪə=iə əː=ɜː ᵊ=ə A=eɪ I=aɪ W=aʊ Y=ɔɪ Q=əʊ ʤ=dʒ ʧ=tʃ";
/// espeak's English is northern: "bath" has the vowel of "cat", and "one" that of "gone". The voices learned that.
const NORTHERN_VOWELS: &str = "ɑːs=as ɑːf=af ɑːθ=aθ ɑːns=ans ɑːnt=ant ɑːnd=and ɑːnʧ=anʧ ɑːmp=amp";

/// Turns the words of a [`Phrase`](super::Phrase) into phonemes.
pub struct Phonemizer {
    dictionary: Dictionary,
}

impl Phonemizer {
    /// Loads the embedded dictionaries, and compiles the splitter's rules ahead of the first request.
    pub fn new() -> Result<Self> {
        wording::prepare();
        Ok(Self { dictionary: Dictionary::load() })
    }

    /// One code point per symbol of the voice, with punctuation. Fails if `words` has no word.
    pub fn phonemes(&self, words: &str) -> Result<String> {
        let words = &characters::folded(words);
        let mut phonemes = String::new();
        for clause in words.split_inclusive(PUNCTUATION) {
            let words = clause.split(|c: char| !c.is_ascii_alphabetic() && c != '\'' && c != '-');
            let words: Vec<_> = words.map(|word| word.trim_matches(['\'', '-'])).filter(|w| !w.is_empty()).collect();
            if !words.is_empty() {
                phonemes += &self.clause(&words);
                phonemes.extend(clause.chars().next_back().filter(|mark| PUNCTUATION.contains(mark)));
                phonemes.push(' ');
            }
        }
        ensure!(phonemes.pop().is_some(), "no word to pronounce in {words:?}");
        Ok(replace_all(phonemes, ESPEAK_SPELLINGS))
    }

    /// Works backwards, because "the", "to" and a final r depend on the sound that follows.
    fn clause(&self, words: &[&str]) -> String {
        let mut sounds: Vec<String> = Vec::new();
        for (at, word) in words.iter().enumerate().rev() {
            let (previous, next) = (at.checked_sub(1).map_or("", |at| words[at]), words.get(at + 1).unwrap_or(&""));
            let next_sound = sounds.last().and_then(|sound| sound.trim_start_matches(['ˈ', 'ˌ']).chars().next());
            let before_vowel = next_sound.is_some_and(|c| VOWEL_SOUNDS.contains(c));
            let lower = word.to_lowercase();
            let sound = match lower.as_str() {
                "the" if before_vowel => "ðɪ".into(),
                "to" if before_vowel => "tʊ".into(),
                "to" if next_sound.is_some() => "tə".into(),
                _ => self.word(word, previous, next),
            };
            sounds.push(in_espeak_accent(&lower, sound, before_vowel));
        }
        sounds.reverse();
        // A clause with no main stress, like "It is.", would be mumbled.
        if !sounds.iter().any(|sound| sound.contains('ˈ'))
            && let Some(last) = sounds.last_mut()
        {
            *last = last.replace('ˌ', "");
            last.insert(last.find(|c| VOWEL_SOUNDS.contains(c)).unwrap_or(0), 'ˈ');
        }
        sounds.join(" ")
    }

    fn word(&self, word: &str, previous: &str, next: &str) -> String {
        if word.contains('-') {
            return self.hyphenated(word);
        }
        let is_word = |other| self.dictionary.is_only_a_word(other) || listed(EMPHASISED, other);
        let is_shouted = [previous, next].into_iter().any(|o| o.len() > 1 && is_capitals(o) && is_word(o));
        let (lower, before, after) = (word.to_lowercase(), previous.to_lowercase(), next.to_lowercase());
        let is_letter = match word {
            "A" if !previous.is_empty() && !is_shouted => true,
            "a" | "A" => next.is_empty() || listed(OPERATORS, &after),
            "I" | "i" => next.is_empty(),
            _ => word.len() == 1,
        };
        if is_letter || (!is_shouted && self.dictionary.is_also_initials(word) && !listed(EMPHASISED, word)) {
            return self.dictionary.spell(word);
        }
        if let Some(sound) = look_up(WEAK_FORMS, &lower).filter(|_| !next.is_empty()) {
            return sound.into();
        }
        // The dictionary files the stressed form for the end of a clause under "None".
        let tags = ["None", part_of_speech(&before, &lower, &after)];
        self.dictionary.pronounce(word, if next.is_empty() { &tags } else { &tags[1..] })
    }

    fn hyphenated(&self, word: &str) -> String {
        let parts: Vec<_> = word.split('-').map(|part| part.trim_matches('\'')).filter(|p| !p.is_empty()).collect();
        if parts.iter().all(|part| part.len() == 1) {
            return self.dictionary.spell(word);
        }
        let sound = |part: &&str| if *part == "a" { "ɐ".into() } else { self.word(part, "", "") };
        parts.iter().map(sound).collect()
    }
}

/// The dictionary's tag for the likely reading of a word like "record" or "read".
fn part_of_speech(before: &str, word: &str, after: &str) -> &'static str {
    match word {
        "used" if after == "to" && !listed("is are was were be been", before) => "VBD",
        "used" => "DEFAULT",
        // As a noun, "close" is far rarer than as an adjective.
        _ if listed(BEFORE_NOUN, before) && word != "close" => "NOUN",
        "read" | "wound" if listed(BEFORE_PAST, before) => "VBD",
        _ if listed(BEFORE_VERB, before) || listed(OBJECTS, after) => "VERB",
        _ => "DEFAULT",
    }
}

fn in_espeak_accent(word: &str, mut sound: String, before_vowel: bool) -> String {
    if !word.contains("ar") && !word.contains("al") {
        sound = replace_all(sound, NORTHERN_VOWELS);
    }
    if word.contains("one") || word == "once" {
        sound = sound.replace("wˈʌn", "wˈɒn").replace("wʌn", "wɒn");
    }
    if word.starts_with('a') && sound.starts_with('ə') {
        sound = sound.replacen('ə', "ɐ", 1);
    }
    if before_vowel && word.strip_suffix('e').unwrap_or(word).ends_with('r') && sound.ends_with(['ə', 'ː']) {
        sound.push('ɹ');
    } else if before_vowel && (word == "the" || sound.trim_end_matches('ː').ends_with(['i', 'I'])) {
        sound.push('ʲ');
    }
    sound
}

fn replace_all(text: String, table: &'static str) -> String {
    entries(table).fold(text, |text, (from, to)| text.replace(from, to))
}
