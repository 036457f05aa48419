//! From a prompt to token ids, cleaned as diffusers cleans it.

use std::sync::LazyLock;

use anyhow::{Result, ensure};
use html_escape::decode_html_entities;
use regex::Regex;
use tokenizers::Tokenizer;
use unicode_normalization::UnicodeNormalization;

use super::{Config, TEXT_ROWS, TOKENIZER};
use crate::Spec;
use crate::chat::token_ids;
use crate::files::read_tokenizer;

/// One repair can expose another, as in `&amp;rsquo;`. The bound keeps cleaning linear in the text's length.
const REPAIR_PASSES: usize = 8;

pub struct Prompt {
    /// They end with the end token.
    pub tokens: Vec<u32>,
    /// Whether the text was cut at the token limit.
    pub truncated: bool,
}

pub struct Prompter {
    /// Random weights have none, and take a token for each byte.
    tokenizer: Option<Tokenizer>,
    vocabulary: u32,
    end: u32,
}

impl Prompter {
    pub fn load(spec: &Spec, config: &Config) -> Result<Self> {
        let tokenizer = (!spec.random_weights).then(|| read_tokenizer(&spec.path.join(TOKENIZER))).transpose()?;
        Ok(Self { tokenizer, vocabulary: config.text.vocab_size.try_into()?, end: config.text.eos_token_id })
    }

    pub fn tokenize(&self, text: &str) -> Result<Prompt> {
        let text = clean(text);
        let mut tokens: Vec<u32> = match &self.tokenizer {
            Some(tokenizer) => token_ids(tokenizer, &text)?,
            None => text.bytes().map(|byte| u32::from(byte) % self.vocabulary).collect(),
        };
        let truncated = tokens.len() >= TEXT_ROWS as usize;
        tokens.truncate(TEXT_ROWS as usize - 1);
        tokens.push(self.end);
        ensure!(tokens.iter().all(|&id| id < self.vocabulary), "the tokenizer has tokens that the text encoder lacks");
        Ok(Prompt { tokens, truncated })
    }
}

fn clean(text: &str) -> String {
    let (mut repaired, mut is_markup) = (String::new(), false);
    for line in text.split_inclusive('\n') {
        // From the first line that may be HTML, ftfy leaves entities alone.
        is_markup |= line.contains('<');
        let pass =
            |line: String, _| repair(&if is_markup { line.as_str().into() } else { decode_html_entities(&line) });
        repaired += &(0..REPAIR_PASSES).fold(line.to_owned(), pass);
    }
    decode_html_entities(&decode_html_entities(&repaired)).split_whitespace().collect::<Vec<_>>().join(" ")
}

/// What ftfy does to text that was decoded correctly.
fn repair(text: &str) -> String {
    static TERMINAL_ESCAPE: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"\x1b\[[\d;]*[a-zA-Z]").expect("it is valid"));
    let mut repaired = String::with_capacity(text.len());
    for symbol in TERMINAL_ESCAPE.replace_all(text, "").chars() {
        match symbol {
            'ʼ' | '‘'..='‛' => repaired.push('\''),
            '“'..='‟' => repaired.push('"'),
            'ﬅ' => repaired.push_str("ſt"),
            // Ligatures, then full-width and half-width forms.
            'Ĳ' | 'ĳ' | 'ŉ' | 'Ǆ'..='ǌ' | 'Ǳ'..='ǳ' | 'ﬀ'..='ﬆ' | '\u{ff01}'..='\u{ffef}' => {
                repaired.extend(symbol.nfkc())
            }
            '\0'..='\x08' | '\x0b' | '\x0e'..='\x1f' | '\x7f' => {}
            '\u{206a}'..='\u{206f}' | '\u{feff}' | '\u{fff9}'..='\u{fffc}' => {}
            _ => repaired.push(symbol),
        }
    }
    repaired.nfc().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cleaning_gives_what_diffusers_gives() {
        for (text, cleaned) in [
            (" a\u{a0}\r\n b\u{3000}", "a b"),
            ("“ﬂy’s” ｗｉｄｅ，e\u{301}", "\"fly's\" wide,é"),
            ("it&amp;amp;rsquo;s R&D", "it's R&D"),
            ("<b> it&rsquo;s &amp;amp;amp;", "<b> it’s &amp;"),
            ("\u{feff}\x1b[31mred\x1b[0m\0", "red"),
        ] {
            assert_eq!(clean(text), cleaned);
        }
    }
}
