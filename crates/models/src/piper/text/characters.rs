//! Folds typographic variants, so that later steps know one form of each character.

use unicode_normalization::char::{decompose_compatible, is_combining_mark};

pub const SUPERSCRIPTS: &str = "⁰¹²³⁴⁵⁶⁷⁸⁹";

/// Emits the plain form of `c`, which may be no character or several.
pub fn fold(c: char, mut emit: impl FnMut(char)) {
    let plain = match c {
        '\n' | '\u{b}' | '\u{c}' | '\u{85}' | '\u{2028}' | '\u{2029}' => "\n",
        '\u{ad}' | '\u{200c}'..='\u{200f}' | '\u{2060}' | '\u{feff}' | '™' | 'ℹ' => "",
        '‘' | '’' | '‚' | 'ʼ' | 'ʻ' | '´' | '′' => "'",
        '“' | '”' | '„' | '«' | '»' | '″' => "\"",
        '‐' | '‑' | '‒' | '–' | '−' => "-",
        '―' => "—",
        '⁄' | '∕' => "/",
        '。' => ". ",
        // Transliteration comes too late for these: the rules would find the unit `s` in `5 søstre`.
        'ß' => "ss",
        'æ' => "ae",
        'Æ' => "Ae",
        'œ' => "oe",
        'Œ' => "Oe",
        'ø' => "o",
        'Ø' => "O",
        'ł' => "l",
        'Ł' => "L",
        'đ' | 'ð' => "d",
        'Đ' | 'Ð' => "D",
        'þ' => "th",
        'Þ' => "Th",
        'ı' => "i",
        // Decomposed, these would join the digits before them or lose their stroke.
        '¼'..='¾' | '⅐'..='⅞' => {
            emit(' ');
            return decompose_compatible(c, |part| emit(if part == '⁄' { '/' } else { part }));
        }
        _ if "≠∉∄⊄⊈⁻".contains(c) || SUPERSCRIPTS.contains(c) => return emit(c),
        _ if c.is_whitespace() || c.is_control() || c == '\u{200b}' => " ",
        _ => {
            return decompose_compatible(c, |part| {
                if !is_combining_mark(part) {
                    emit(part);
                }
            });
        }
    };
    plain.chars().for_each(emit);
}

pub fn folded(text: &str) -> String {
    let mut plain = String::new();
    text.chars().for_each(|c| fold(c, |part| plain.push(part)));
    plain
}
