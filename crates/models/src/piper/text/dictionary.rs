//! Pronounces one word: from misaki's British dictionaries, else from its parts, else from its letters.
//!
//! Only misaki's data and plural and past endings are used. Its own pipeline leaves unknown words silent, and runs a
//! neural tagger that costs more than the rest of the front end.

use std::collections::HashMap;

use misaki_rs::lexicon::PhonemeEntry;
use misaki_rs::{Language, Lexicon};

use super::letters;
use super::tables::{entries, look_up};

/// Longer words are not taken apart, which bounds the search.
const MAX_COMPOUND: usize = 32;
/// Words that the dictionaries lack or give a rare sense, and that their spelling does not reveal.
const ADDITIONS: &str = "miz=mˈɪz py=pˈI json=ʤˈAsᵊn nvidia=ɛnvˈɪdiə qwen=kwˈɛn ios=ˌIQˈɛs os=ˌQˈɛs ai=ˌAˈI \
    wifi=wˈIfI async=ˈAsɪŋk regex=ɹˈɛʤɛks git=ɡˈɪt gif=ɡˈɪf url=jˌuːˌɑːɹˈɛl api=ˌApˌiːˈI edu=ˌiːdˌiːjˈuː \
    usa=jˌuːˌɛsˈA io=ˌIˈQ re=ɹˌiː cetera=sˈɛtəɹə hmm=hˈʌm hm=hˈʌm fiance=fiˈɒnsA fiancee=fiˈɒnsA";
const PREFIXES: &str = "un=ˌʌn re=ɹˌiː de=dˌiː pre=pɹˌiː non=nˌɒn mis=mˌɪs dis=dˌɪs multi=mˌʌlti giga=ɡˈɪɡə \
    tera=tˈɛɹə mebi=mˈɛbi gibi=ɡˈɪbi kibi=kˈɪbi milli=mˈɪli";
/// The sounds of `s` and `d` depend on the stem.
const SUFFIXES: &str = "'s=s s=s es=s 'd=d ed=d 'll=əl 've=əv 're=ə n't=ənt ing=ɪŋ in=ɪn er=ə est=ɪst ly=li \
    ness=nəs less=ləs ful=fəl able=əbᵊl ment=mənt ize=Iz ise=Iz ization=IzˈAʃᵊn ism=ɪzᵊm ist=ɪst ish=ɪʃ ify=ɪfI";

pub struct Dictionary(Lexicon);

impl Dictionary {
    pub fn load() -> Self {
        Self(Lexicon::new(Language::EnglishGB))
    }

    /// The sounds of ASCII letters and apostrophes. `tags` choose among variants, best first.
    pub fn pronounce(&self, word: &str, tags: &[&str]) -> String {
        let acronym = word.strip_suffix('s').filter(|stem| stem.len() > 1 && is_capitals(stem) && !stem.contains('\''));
        if let Some(sounds) = self.derived(word, tags, 2).filter(|_| acronym.is_none()) {
            return sounds;
        }
        if let Some(stem) = acronym.or_else(|| word.strip_suffix("'s")) {
            return self.0.append_s(&self.part(stem.trim_end_matches("'s")));
        }
        let parts = camel_case_parts(word);
        if parts.len() > 1 {
            return parts.iter().map(|part| self.part(part)).collect::<Vec<_>>().join(" ");
        }
        let plain = word.replace('\'', "").to_lowercase();
        let squeezed = [2, 1].map(|most| squeeze(&plain, most));
        let known = squeezed.iter().find_map(|form| self.entry(form, tags).filter(|_| form.len() > 1));
        known.or_else(|| self.compound(&plain)).unwrap_or_else(|| {
            let looks_like_initials = is_capitals(word) && (plain.len() <= 3 || is_short_and_awkward(&plain));
            if letters::is_pronounceable(&plain) && !looks_like_initials {
                letters::guess(&squeezed[0])
            } else {
                self.spell(&plain)
            }
        })
    }

    /// The names of the letters, with the stress on the last.
    pub fn spell(&self, word: &str) -> String {
        let names = word.chars().filter_map(|c| variant(self.0.golds.get(&c.to_uppercase().to_string())?, &[]));
        // Only R has this vowel, and its r is heard before another letter.
        let names = names.collect::<String>().replace("ɑːˈ", "ɑːɹˈ");
        names.replacen('ˈ', "ˌ", names.matches('ˈ').count().saturating_sub(1))
    }

    /// Whether capitals are a word and also initials, like `US` and `WHO`.
    pub fn is_also_initials(&self, word: &str) -> bool {
        matches!(self.0.golds.get(word), Some(PhonemeEntry::Tagged(tags)) if tags.get("NOUN") == Some(&None))
    }

    /// Whether capitals can only be an ordinary word.
    pub fn is_only_a_word(&self, word: &str) -> bool {
        self.0.golds.contains_key(&word.to_lowercase()) && !self.0.golds.contains_key(word)
    }

    fn part(&self, part: &str) -> String {
        if part.len() == 1 { self.spell(part) } else { self.pronounce(part, &[]) }
    }

    fn entry(&self, word: &str, tags: &[&str]) -> Option<String> {
        let lower = word.to_lowercase();
        if let Some(sounds) = look_up(ADDITIONS, &lower) {
            return Some(sounds.into());
        }
        let title = lower.get(..1)?.to_uppercase() + &lower[1..];
        let find = |table: &HashMap<String, PhonemeEntry>| {
            [word, &lower, &title].iter().find_map(|form| variant(table.get(*form)?, tags))
        };
        // The larger dictionary has rare words that look like common acronyms.
        find(&self.0.golds).or_else(|| find(&self.0.silvers).filter(|_| word.len() > 3 || !is_capitals(word)))
    }

    /// A dictionary word with at most `suffixes` endings.
    fn derived(&self, word: &str, tags: &[&str], suffixes: usize) -> Option<String> {
        let lower = word.to_lowercase();
        let with_suffix = |(suffix, sound): (&str, &str)| {
            let shortest_stem = if suffix.contains('\'') { 2 } else { 3 + usize::from(is_capitals(word)) };
            let stem = &word[..lower.strip_suffix(suffix).filter(|stem| stem.len() >= shortest_stem)?.len()];
            let stem = stem_spellings(stem, suffix).iter().find_map(|stem| self.derived(stem, tags, suffixes - 1))?;
            Some(match sound {
                "s" => self.0.append_s(&stem),
                "d" => self.0.append_ed(&stem),
                _ => stem + sound,
            })
        };
        self.entry(word, tags).or_else(|| entries(SUFFIXES).filter(|_| suffixes > 0).find_map(with_suffix))
    }

    /// A prefix or a word, then a word. Short parts would be found by chance in any name.
    fn compound(&self, word: &str) -> Option<String> {
        let cuts = (2..word.len().saturating_sub(2)).rev().filter(|_| (7..=MAX_COMPOUND).contains(&word.len()));
        cuts.map(|at| word.split_at(at)).find_map(|(head, tail)| {
            if let Some(prefix) = look_up(PREFIXES, head) {
                return Some(prefix.to_owned() + &self.derived(tail, &[], 2)?);
            }
            let head = variant(self.0.golds.get(head).filter(|_| head.len() > 2)?, &[])?;
            Some(head + &self.derived(tail, &[], 1)?.replace('ˈ', "ˌ"))
        })
    }
}

pub fn is_capitals(word: &str) -> bool {
    !word.contains(char::is_lowercase)
}

fn variant(entry: &PhonemeEntry, tags: &[&str]) -> Option<String> {
    match entry {
        PhonemeEntry::Simple(sounds) => Some(sounds.clone()),
        PhonemeEntry::Tagged(variants) => tags.iter().chain(&["DEFAULT"]).find_map(|tag| variants.get(*tag)?.clone()),
    }
}

/// How a stem may have been written before `suffix` changed it: hop(e)ing, hop(p)ing, happ(y)ier.
fn stem_spellings(stem: &str, suffix: &str) -> Vec<String> {
    let (body, last) = stem.split_at(stem.len() - 1);
    let mut spellings = vec![stem.to_owned()];
    if suffix.starts_with(letters::is_vowel) {
        spellings.insert(usize::from(!body.ends_with(letters::is_vowel)), format!("{stem}e"));
        spellings.extend(body.ends_with(last).then(|| body.to_owned()));
    }
    spellings.extend((last == "i" && suffix != "s").then(|| format!("{body}y")));
    spellings
}

/// `parseHTTPResponse` is `parse`, `HTTP` and `Response`.
fn camel_case_parts(word: &str) -> Vec<&str> {
    let bytes = word.as_bytes();
    let starts_part = |&at: &usize| {
        let ends_acronym = bytes.get(at + 1).is_some_and(u8::is_ascii_lowercase) && &word[at + 1..] != "s";
        bytes[at].is_ascii_uppercase() && (bytes[at - 1].is_ascii_lowercase() || ends_acronym)
    };
    let ends = (1..word.len()).filter(starts_part).chain([word.len()]);
    ends.scan(0, |start, end| Some(&word[std::mem::replace(start, end)..end])).collect()
}

/// Shortens runs of one letter, as in "sooooo".
fn squeeze(word: &str, most: usize) -> String {
    let runs = word.as_bytes().chunk_by(|a, b| a == b);
    runs.flat_map(|run| if run.len() > 2 { &run[..most] } else { run }).map(|&b| char::from(b)).collect()
}

/// `CUDA` starts like a word; `UCLA` and `NCAA` do not.
fn is_short_and_awkward(word: &str) -> bool {
    word.len() == 4 && word.find(letters::is_vowel) != Some(1) && !word.starts_with('y')
}
