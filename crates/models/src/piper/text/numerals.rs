//! Numbers in American English words.

#[rustfmt::skip]
const SMALL: [&str; 20] = [
    "zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven", "twelve",
    "thirteen", "fourteen", "fifteen", "sixteen", "seventeen", "eighteen", "nineteen",
];
const TENS: [&str; 8] = ["twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety"];
const POWERS: [(u32, &str); 6] =
    [(15, "quadrillion"), (12, "trillion"), (9, "billion"), (6, "million"), (3, "thousand"), (2, "hundred")];
#[rustfmt::skip]
const ORDINAL_ENDINGS: [(&str, &str); 7] = [
    ("one", "first"), ("two", "second"), ("three", "third"), ("ve", "fth"), ("eight", "eighth"), ("nine", "ninth"),
    ("y", "ieth"),
];

pub fn cardinal(n: u64) -> String {
    let (head, separator, rest) = match POWERS.iter().find(|(power, _)| n >= 10u64.pow(*power)) {
        Some(&(power, name)) => (format!("{} {name}", cardinal(n / 10u64.pow(power))), ' ', n % 10u64.pow(power)),
        None if n < 20 => return SMALL[n as usize].into(),
        None => (TENS[n as usize / 10 - 2].into(), '-', n % 10),
    };
    if rest == 0 { head } else { format!("{head}{separator}{}", cardinal(rest)) }
}

pub fn ordinal(n: u64) -> String {
    let words = cardinal(n);
    let irregular = |&(ending, new): &(&str, &str)| Some(format!("{}{new}", words.strip_suffix(ending)?));
    ORDINAL_ENDINGS.iter().find_map(irregular).unwrap_or_else(|| format!("{words}th"))
}

pub fn year(n: u64) -> String {
    match n % 100 {
        _ if n < 1000 || n % 1000 < 10 => cardinal(n),
        0 => format!("{} hundred", cardinal(n / 100)),
        rest => format!("{} {}", cardinal(n / 100), two_digits(rest)),
    }
}

/// The second half of a year or of a time of day.
pub fn two_digits(n: u64) -> String {
    if n < 10 { format!("oh {}", cardinal(n)) } else { cardinal(n) }
}

/// The digits of `text`, one by one.
pub fn digits(text: &str) -> String {
    text.chars().filter_map(|c| c.to_digit(10)).map(|digit| SMALL[digit as usize]).collect::<Vec<_>>().join(" ")
}

/// A written number such as `1,200.5`. Leading zeros, or many digits without separators, mark a code.
pub fn decimal(text: &str) -> String {
    let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
    let is_code = whole.starts_with('0') || (whole.len() > 9 && !whole.contains(',') && !whole.ends_with("000"));
    let value = whole.replace(',', "").parse().ok().filter(|_| !is_code);
    let words = value.map_or_else(|| digits(whole), cardinal);
    if fraction.is_empty() { words } else { format!("{words} point {}", digits(fraction)) }
}
