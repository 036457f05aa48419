//! Abbreviations: how they are said, and what their dot means for the sentence.

use super::tables::{entries, listed};

/// These lead into more words, so their dot never ends a sentence.
const LEADING: &str = "Mr=Mister Mrs=Missus Ms=Miz Dr=Doctor Prof=Professor Rev=Reverend Gov=Governor Sen=Senator \
    Capt=Captain Lt=Lieutenant Sgt=Sergeant Mt=Mount e.g=for_example i.e=that_is vs=versus cf=compare \
    approx=approximately incl=including esp=especially";
/// These are abbreviations only before a number.
const NUMBERING: &str = "No=number Fig=figure Vol=volume Ch=chapter Sec=section Eq=equation p=page pp=pages ca=circa";
/// These may stand last, where one dot does both jobs.
const TRAILING: &str = "etc=et_cetera Jr=Junior Sr=Senior St=Street Ave=Avenue Rd=Road Blvd=Boulevard Apt=Apartment \
    Inc=Incorporated Ltd=Limited Corp=Corporation Co=Company Dept=Department Ph.D=P-H-D al=al Jan=January \
    Feb=February Mar=March Apr=April Jun=June Jul=July Aug=August Sep=September Sept=September Oct=October \
    Nov=November Dec=December Mon=Monday Tue=Tuesday Tues=Tuesday Wed=Wednesday Thu=Thursday Thurs=Thursday Fri=Friday";
/// These are no words or names, so they are recognised without their dot too.
const DOT_OPTIONAL: &str = "Mr Mrs Ms Dr Prof Mt vs etc approx Jr Sr Ltd Blvd e.g i.e Ph.D";
/// Units that some write with a dot.
const DOTTED_UNITS: &str = "ft oz lb lbs tsp tbsp hr hrs min mins sq";

/// Lower-case entries also match at the start of a sentence, and all match in capitals.
fn expansion(table: &'static str, word: &str) -> Option<&'static str> {
    let shouted = word.len() > 1 && !word.contains(char::is_lowercase) && !listed("MS CO CA AL SEC", word);
    let (short, long) = entries(table).find(|(short, _)| short.eq_ignore_ascii_case(word))?;
    (short == word || shouted || (word.len() > 2 && short == word.to_lowercase())).then_some(long)
}

pub fn leads_on(word: &str) -> bool {
    expansion(LEADING, word).is_some()
}

pub fn precedes_number(word: &str) -> bool {
    expansion(NUMBERING, word).is_some()
}

pub fn may_end_sentence(word: &str) -> bool {
    let letters = word.trim_start_matches(|c: char| c.is_numeric() || c == ':');
    let is_letter = |part: &str| part.len() == 1 && part.starts_with(char::is_alphabetic);
    let is_initial = is_letter(word) && word != "I" && word.starts_with(char::is_uppercase);
    let is_dotted = letters.contains('.') && letters.split('.').all(is_letter);
    is_initial || is_dotted || listed(DOTTED_UNITS, letters) || expansion(TRAILING, word).is_some()
}

/// The words for `word`, if it is an abbreviation where it stands.
pub fn spoken(word: &str, has_dot: bool, before_number: bool) -> Option<String> {
    let unmistakable = has_dot || listed(DOT_OPTIONAL, word);
    let numbering = expansion(NUMBERING, word).filter(|_| before_number);
    let long = numbering.or_else(|| expansion(LEADING, word)).or_else(|| expansion(TRAILING, word));
    long.filter(|_| unmistakable).map(|long| long.replace('_', " "))
}
