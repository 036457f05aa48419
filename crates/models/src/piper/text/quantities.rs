//! Rules for everything with digits in it. Specific forms come first; the last rule takes what is left.

use regex::Captures;

use super::numerals::{cardinal, decimal, digits, ordinal, two_digits, year};
use super::rewrite::Say::{Text, With};
use super::rewrite::{Rule, group};
use super::tables::{entries, listed, look_up};

const MONTHS: &str = "January February March April May June July August September October November December";
/// `_` is a space, and `~` is where the plural takes its s.
const UNITS: &str = "km=kilometer~ m=meter~ cm=centimeter~ mm=millimeter~ μm=micrometer~ nm=nanometer~ mi=mile~ \
    yd=yard~ ft=feet kg=kilogram~ g=gram~ mg=milligram~ μg=microgram~ mcg=microgram~ lb=pound~ lbs=pound~ oz=ounce~ \
    L=liter~ l=liter~ ml=milliliter~ mL=milliliter~ dL=deciliter~ gal=gallon~ tsp=teaspoon~ tbsp=tablespoon~ h=hour~ \
    hr=hour~ hrs=hour~ min=minute~ mins=minute~ s=second~ sec=second~ ms=millisecond~ μs=microsecond~ ns=nanosecond~ \
    yr=year~ yrs=year~ mo=month~ mph=mile~_per_hour kph=kilometer~_per_hour rpm=revolution~_per_minute \
    fps=frame~_per_second KB=kilobyte~ kB=kilobyte~ MB=megabyte~ GB=gigabyte~ TB=terabyte~ KiB=kibibyte~ \
    MiB=mebibyte~ GiB=gibibyte~ kbps=kilobit~_per_second Mbps=megabit~_per_second Gbps=gigabit~_per_second Hz=hertz \
    kHz=kilohertz MHz=megahertz GHz=gigahertz W=watt~ kW=kilowatt~ MW=megawatt~ GW=gigawatt~ kWh=kilowatt_hour~ \
    V=volt~ mA=milliamp~ mAh=milliamp_hour~ kJ=kilojoule~ kcal=kilocalorie~ dB=decibel~ px=pixel~ k=thousand \
    °=degree~ °C=degree~_Celsius °F=degree~_Fahrenheit ¢=cent~ $=dollar~ €=euro~ £=pound~ ¥=yen ₹=rupee~ \
    USD=U-S_dollar~ EUR=euro~ GBP=pound~";
const SCALES: &str = "k=thousand K=thousand m=million M=million b=billion B=billion bn=billion T=trillion";
const PERIODS: &str = "hour day week month year night person";

pub const RULES: &[Rule] = &[
    (r"\b(\d{4})[-/](\d\d)[-/](\d\d)(?:T|\b)", With(|m| date(&m[2], &m[3], &m[1]))),
    (r"\b(\d\d?)[-/.](\d\d?)[-/.](\d{4})\b", With(numeric_date)),
    (r"\b(\d\d?)/(\d\d?)/(\d\d)\b", With(numeric_date)),
    (r"(?:\+\d{1,3}[-. ]?)?(?:\(\d{3}\) ?|\b(?:1-)?\d{3}[-.])\d{3}[-.]\d{4}\b", With(code)),
    (r"\+\d{1,3}(?:[- ]\d{2,6}){2,5}|\b\d+(?:-\d+){2,}\b|\b\d{3}-\d\d(?:[1-9]\d|\d[1-9])\b", With(code)),
    (r"\b[vV](\d+\.\d)", Text("version $1")),
    (r"\d+(?:\.\d+){2,}", With(|m| Some(m[0].replace('.', " point ")))),
    (r"(^|[^\w.])\.(\d+)", With(|m| Some(format!("{} point {} ", &m[1], digits(&m[2]))))),
    (r"(\d)[eE]\+?(-?\d{1,3})\b", Text("$1 times ten^$2")),
    (r"\^2($|[^\d.]|\.$)", Text(" squared $1")),
    (r"\^3($|[^\d.]|\.$)", Text(" cubed $1")),
    (r"([\w)}]) ?\^ ?([-\w({])", Text("$1 to the power of $2")),
    (r"(:\d\d(?: [AP]-M)?) ?- ?(\d)", Text("$1 to $2")),
    // A rising pair is a range unless arithmetic follows. "Times" is no sign of that: `3 - 5 times a day`.
    (
        r"(\d) - (NUM(?: ?[+×÷<>≤≥≠≈]| [-/] | (?:equals|plus|minus)\b| (?:is|gives) (?:-|negative|minus|equal|less)))",
        Text("$1 minus $2"),
    ),
    (r"(NUM)(%|[a-z]{1,2}| [AP]-M)?( ?)[-—] ?([$€£]?)(NUM)( ?=)?", With(range_or_difference)),
    (r#"((?:^|[ (\[{=,:+×÷/<>≤≥≠≈|])["']?)-([$€£]?\d)"#, Text("$1 minus $2")),
    (r"(\d|\b[a-z]|\)) - (\d|[a-z]\b|\()|\b([a-z])-(\d)", Text("$1$3 minus $2$4")),
    (r"\b(\d\d?):([0-5]\d)(?::([0-5]\d))?( [AP]-M|\b)", With(time)),
    (r"(\d):(\d)", Text("$1 to $2")),
    (r"([$€£¥₹]) ?(NUM)( to NUM)?(?:( (?:thousand|[mb]illion|trillion))\b|(bn|[kKmMbBT])\b)?", With(money)),
    (r"\b([A-Z][a-z]{2,8})\.? (\d\d?)(?:st|nd|rd|th)?\b( to \d\d?\b)?", With(month_and_day)),
    (r"\b(?:the )?(\d\d?)(?:st|nd|rd|th)? ([A-Z][a-z]{2,8})\b", With(day_and_month)),
    (r"(NUM)(?i:st|nd|rd|th)\b", With(|m| Some(ordinal(m[1].replace(',', "").parse().ok()?)))),
    // A bare `30s` is seconds. Where the words before make it a decade, it gains the apostrophe that says so.
    (
        r"(?:'|(?:\b(?i:the|my|your|his|her|our|their|early|mid|late)|'s)[ -])[2-9]0s(?:(?: and | or | to |/)[2-9]0s)*",
        With(|m| Some(m[0].replace("0s", "0's"))),
    ),
    (r"'?\b(?:([12]\d\d0)'?|([2-9]0)')s\b", With(decade)),
    (r#"\b(\d)' ?(\d\d?)(?:"|'')"#, Text("$1 foot $2")),
    (r"\b(?:24/7|50/50|9/11)\b", With(|m| Some(m[0].replace('/', " ")))),
    (r"\b(\d+ +)?(\d{1,3})/(\d{1,3})\b(?: ([a-z]+)\b(\.)?)?", With(fraction)),
    (r"([\d)]) ?/ ?([\d(]|minus )", Text("$1 divided by $2")),
    (r"(\d) x (\d)", Text("$1 times $2")),
    (r"\b([1-9]\d*)x(\d)", Text("$1 by $2")),
    (r"° ([CF])\b", Text("°$1")),
    (r"\b(NUM)([ -]?)(sq\.? )?([°μ]?[A-Za-z]+\b|[°¢$€£¥₹])( squared| cubed)?(\. [a-z]|['-]\w)?", With(measure)),
    (r"(\d +)?(\w+%?) */([a-zA-Z]+)\b", With(rate)),
    (r"\b((?i:in|since|year) )(1\d{3})($|[ )]|[,.;:!?](?:$| ))", With(early_year)),
    (r"NUM", With(bare_number)),
];

fn month(name: &str) -> Option<&'static str> {
    MONTHS.split(' ').find(|month| *month == name || month[..3] == *name || (name, *month) == ("Sept", "September"))
}

fn day(number: &str) -> Option<String> {
    number.parse().ok().filter(|day| (1..=31).contains(day)).map(ordinal)
}

fn date(month: &str, day_number: &str, year_number: &str) -> Option<String> {
    let month = MONTHS.split(' ').nth(month.parse::<usize>().ok()?.checked_sub(1)?)?;
    Some(format!("{month} {}, {} ", day(day_number)?, year(year_number.parse().ok()?)))
}

/// The month comes first unless it cannot.
fn numeric_date(m: &Captures) -> Option<String> {
    date(&m[1], &m[2], &m[3]).or_else(|| date(&m[2], &m[1], &m[3]))
}

fn month_and_day(m: &Captures) -> Option<String> {
    let last = group(m, 3).strip_prefix(" to ").map_or(Some(String::new()), |n| Some(format!(" to {}", day(n)?)))?;
    Some(format!("{} {}{last}", month(&m[1])?, day(&m[2])?))
}

fn day_and_month(m: &Captures) -> Option<String> {
    Some(format!("the {} of {}", day(&m[1])?, month(&m[2])?))
}

/// Telephone numbers and the like: digit by digit, with a pause between groups.
fn code(m: &Captures) -> Option<String> {
    let groups: Vec<_> = m[0].split(|c: char| !c.is_ascii_digit()).filter(|g| !g.is_empty()).map(digits).collect();
    Some(format!(" {}{} ", if m[0].starts_with('+') { "plus " } else { "" }, groups.join(", ")))
}

/// `10-20` and `10 - 20` are ranges; `20 - 10` and `10-20 =` are sums.
fn range_or_difference(m: &Captures) -> Option<String> {
    let value = |index: usize| m[index].replace(',', "").parse::<f64>().ok();
    let falls = !m[3].is_empty() && m.get(2).is_none() && value(1) >= value(5);
    let word = if falls || m.get(6).is_some() { "minus" } else { "to" };
    Some(format!("{}{} {word} {}{}{}", &m[1], group(m, 2), &m[4], &m[5], group(m, 6)))
}

fn time(m: &Captures) -> Option<String> {
    let hour = m[1].parse().ok().filter(|hour| *hour <= 24)?;
    let minutes = match m[2].parse().ok()? {
        0 if !m[4].is_empty() => String::new(),
        0 if (1..=12).contains(&hour) => "o'clock".into(),
        0 => "hundred".into(),
        minutes => two_digits(minutes),
    };
    let seconds = group(m, 3).trim_start_matches('0');
    let seconds = if seconds.is_empty() { String::new() } else { format!(" and {seconds} s") };
    Some(format!("{} {minutes}{seconds}{}", cardinal(hour), &m[4]))
}

fn unit(symbol: &str, singular: bool) -> Option<String> {
    let name = look_up(UNITS, symbol)?.replace('_', " ");
    Some(if singular { name.replace('~', "").replace("feet", "foot") } else { name.replace('~', "s") })
}

fn money(m: &Captures) -> Option<String> {
    let (amount, upper) = (&m[2], group(m, 3));
    let scale = look_up(SCALES, group(m, 5)).unwrap_or(group(m, 4));
    let plain = scale.is_empty() && upper.is_empty();
    let Some((whole, cents)) = amount.split_once('.').filter(|(_, cents)| plain && cents.len() == 2) else {
        return Some(format!(" {}{upper} {scale} {} ", decimal(amount), unit(&m[1], plain && amount == "1")?));
    };
    let major = format!(" {} {} ", decimal(whole), unit(&m[1], whole == "1")?);
    let cents = cents.parse().ok()?;
    let minor = match (&m[1], cents) {
        (_, 0) => return Some(major),
        ("£", 1) => "penny".into(),
        ("£", _) => "pence".into(),
        _ => unit("¢", cents == 1)?,
    };
    Some(format!("{} {} {minor} ", if whole == "0" { String::new() } else { major + "and" }, cardinal(cents)))
}

fn fraction(m: &Captures) -> Option<String> {
    let (above, below): (u64, u64) = (m[2].parse().ok()?, m[3].parse().ok()?);
    let part = match below {
        _ if above > below || below < 2 => return None,
        _ if above == below || below == 10 || below > 16 => return Some(m[0].replace('/', " out of ")),
        2 => "half".into(),
        4 => "quarter".into(),
        _ => ordinal(below),
    };
    let whole = m.get(1).map_or(String::new(), |whole| format!("{} and ", whole.as_str()));
    let noun = unit(group(m, 4), whole.is_empty()).unwrap_or_else(|| [group(m, 4), group(m, 5)].concat());
    Some(format!("{whole}{} {part}{} {noun}", cardinal(above), if above == 1 { "" } else { "s" }))
}

fn measure(m: &Captures) -> Option<String> {
    let name = unit(&m[4], &m[1] == "1" || &m[2] == "-")?;
    let shape = match (group(m, 3), group(m, 5)) {
        ("", "") => "",
        (_, " cubed") => "cubic",
        _ => "square",
    };
    Some(format!("{} {shape} {name}{}", decimal(&m[1]), group(m, 6).trim_start_matches('.')))
}

fn decade(m: &Captures) -> Option<String> {
    Some(format!("{}s", year(m.get(1).or(m.get(2))?.as_str().parse().ok()?)).replace("ys", "ies"))
}

/// Earlier rules have already spelled out some units, so their names count as well as their symbols.
fn is_unit(word: &str) -> bool {
    let names =
        |name: &str| name.split('_').any(|part| part.replace('~', "s") == word || part.replace('~', "") == word);
    listed("foot penny pence", word) || entries(UNITS).any(|(symbol, name)| symbol == word || names(name))
}

/// A slash is "per" only after a quantity: not in `day/night` or `month/year`.
fn rate(m: &Captures) -> Option<String> {
    let counted = m.get(1).is_some() || m[2].starts_with(char::is_numeric);
    let measured = is_unit(&m[2]) && !listed(PERIODS, &m[2]);
    let per = if listed(PERIODS, &m[3]) { m[3].into() } else { unit(&m[3], true)? };
    (counted || measured).then(|| format!("{}{} per {per}", group(m, 1), &m[2]))
}

fn early_year(m: &Captures) -> Option<String> {
    Some(format!("{}{}{}", &m[1], year(m[2].parse().ok()?), &m[3]))
}

fn bare_number(m: &Captures) -> Option<String> {
    let as_year = m[0].parse().ok().filter(|n| m[0].len() == 4 && (1500..2100).contains(n));
    Some(format!(" {} ", as_year.map_or_else(|| decimal(&m[0]), year)))
}
