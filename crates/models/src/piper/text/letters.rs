//! Guesses a pronunciation from spelling, in the dictionary's alphabet (`A` eɪ, `I` aɪ, `W` aʊ, `Y` ɔɪ, `Q` əʊ).
//!
//! Unknown words are mostly names and coinages, so open syllables get continental vowels.

use super::tables::entries;

pub const VOWEL_SOUNDS: &str = "AIQWYaeiuɐɑɒɔəɛɜɪʊʌᵊ";

/// The first entry that matches wins. `^` and `$` are the ends of the word. After a `/` comes what must follow:
/// `V` a vowel, `C` anything else, `E` one of e, i and y, `M` one consonant and a final silent e.
const SPELLINGS: &str = "^kn=n ^gn=n ^ps=s ^wr=ɹ ^ng=n ^x/V=ʃ ^x=ɛks tion=ʃən sion=ʒən ture$=ʧə ous$=əs eau=Q \
    igh=I augh=ɔː ough=Q tch=ʧ sch=ʃ chr=kɹ ch=ʧ sh=ʃ zh=ʒ sz=ʃ cz=ʧ th=θ ph=f wh=w gh=ɡ kh=k bh=b dh=d ck=k \
    ng/C=ŋ nk=ŋk que$=k qu=kw dg/E=ʤ c/E=s g/e$=ʤ g/y=ʤ cc=k ml$=məl ble$=bəl y/V=j h/C= r/C= \
    arr=aɹ err=ɛɹ irr=ɪɹ orr=ɒɹ urr=ʌɹ air=ɛː ear/C=ɪə eer=ɪə ar/C=ɑː er/C=ɜː ir/C=ɜː ur/C=ɜː or/C=ɔː \
    aa=ɑː ae=A ai=I ay=A ao=W au=W aw/C=ɔː ah/C=ɑː ee=iː ea=iː ei=A ey$=i ey=A eu=uː ew/C=uː ie$=i ie=iː iy=iː yy=i \
    oa=Q oo=uː ou=uː ow/C=Q oi=Y oy=Y oh/C=Q ue$=uː a/M=A e/M=iː i/M=I y/M=I o/M=Q u/M=uː \
    a$=ə e$=A i$=i y$=i o$=Q u$=uː i/V=i u/V=uː a=a e=ɛ i=ɪ y=ɪ o=ɒ u=ʌ c=k g=ɡ j=ʤ q=k r=ɹ x=ks";

pub fn is_vowel(letter: char) -> bool {
    "aeiouy".contains(letter.to_ascii_lowercase())
}

/// A word needs a vowel, and no heap of consonants.
pub fn is_pronounceable(word: &str) -> bool {
    let longest_heap = if word.len() <= 4 { 2 } else { 5 };
    word.len() > 2 && word.contains(is_vowel) && word.split(is_vowel).all(|heap| heap.len() <= longest_heap)
}

/// The sounds of a lower-case ASCII word, with one stress.
pub fn guess(word: &str) -> String {
    let mut sounds = sounds(word);
    let syllables: Vec<usize> = (0..sounds.len()).filter(|&at| is_syllable(sounds[at])).collect();
    let stress_is_late = word.ends_with(['a', 'i', 'o', 'u']) || ["ic", "ion", "es"].iter().any(|e| word.ends_with(e));
    let Some(&stressed) = syllables.get(syllables.len().saturating_sub(if stress_is_late { 2 } else { 3 })) else {
        return sounds.concat();
    };
    for &at in &syllables {
        let is_open = syllables.contains(&(at + 1)) || (syllables.contains(&(at + 2)) && sounds[at + 1].len() < 3);
        sounds[at] = match sounds[at] {
            "a" if is_open && at == stressed && stress_is_late => "ɑː",
            "ɪ" if is_open && at == stressed && stress_is_late => "iː",
            "ɒ" if is_open => "Q",
            "ʌ" if is_open => "uː",
            "a" | "ɒ" | "ʌ" | "ɜː" if at != stressed && at != syllables[0] => "ə",
            sound => sound,
        };
    }
    sounds.insert(stressed, "ˈ");
    sounds.concat()
}

fn is_syllable(sound: &str) -> bool {
    sound.contains(|c| VOWEL_SOUNDS.contains(c))
}

fn sounds(word: &str) -> Vec<&str> {
    let mut sounds = Vec::new();
    let mut at = 0;
    while at < word.len() {
        let rest = &word[at..];
        let is_silent_e = rest == "e" && word[..at].contains(is_vowel);
        let is_doubled = !rest.starts_with(is_vowel) && word[..at].ends_with(&rest[..1]);
        let (length, sound) = if is_silent_e || is_doubled {
            (1, "")
        } else {
            entries(SPELLINGS).find_map(|entry| apply(entry, rest, at == 0)).unwrap_or((1, &rest[..1]))
        };
        sounds.push(sound);
        at += length;
    }
    sounds
}

/// How many letters of `rest` an entry of [`SPELLINGS`] takes, and their sound.
fn apply((pattern, sound): (&str, &'static str), rest: &str, starts_word: bool) -> Option<(usize, &'static str)> {
    let pattern = if starts_word { pattern.trim_start_matches('^') } else { pattern };
    let (letters, context) = pattern.split_at(pattern.find(['/', '$']).unwrap_or(pattern.len()));
    let after = rest.strip_prefix(letters)?;
    let fits = match context.trim_start_matches('/') {
        "V" => after.starts_with(is_vowel),
        "C" => !after.starts_with(is_vowel) && !after.starts_with('r'),
        "E" => after.starts_with(['e', 'i', 'y']),
        "M" => after.len() == 2 && !after.starts_with(is_vowel) && after.ends_with('e'),
        literal => literal.strip_suffix('$').map_or_else(|| after.starts_with(literal), |ending| after == ending),
    };
    fits.then_some((letters.len(), sound))
}
