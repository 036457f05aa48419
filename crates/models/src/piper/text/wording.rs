//! Rewrites one written clause as the words a person would say.

use std::sync::LazyLock;

use regex::Captures;

use super::abbreviations;
use super::characters::SUPERSCRIPTS;
use super::numerals::{cardinal, ordinal};
use super::quantities;
use super::rewrite::Say::{Text, With};
use super::rewrite::{Rewriter, Rule, group};
use super::tables::{listed, look_up};

/// The marks that survive rewriting, all of which the voice knows.
pub const PUNCTUATION: [char; 6] = ['.', ',', ';', ':', '!', '?'];

const SYMBOLS: &str = "&=and +=plus @=at /=slash %=percent ‰=per_mille #=hash $=dollar €=euro £=pound ¥=yen ×=times \
    ÷=divided_by ±=plus_or_minus ≈=approximately √=square_root_of ∞=infinity °=degrees §=section ©=copyright →=to \
    ⇒=implies α=alpha β=beta γ=gamma δ=delta Δ=delta ε=epsilon θ=theta λ=lambda μ=mu π=pi σ=sigma Σ=sigma ∑=sum \
    φ=phi ω=omega Ω=omega ∈=in ∉=not_in ∪=union ∩=intersection ∖=without ⊂=subset_of ⊄=not_a_subset_of \
    ⊆=subset_or_equal_to ⊈=not_a_subset_or_equal_to ⊃=superset_of ⊇=superset_or_equal_to ∅=the_empty_set ∀=for_all \
    ∃=there_exists ∄=there_is_no ¬=not ∧=and ∨=or ⊕=x-or ⇔=if_and_only_if ≡=is_equivalent_to ∴=therefore";
const ADDRESS_SYMBOLS: &str = ".=dot -=dash _=underscore :=colon ?=question_mark ~=tilde";
const LATEX: &str = "times=× cdot=× div=÷ pm=± approx=≈ sqrt=√ infty=∞ le=≤ leq=≤ ge=≥ geq=≥ neq=≠ text= mathrm= \
    mathbf= boxed= left= right= quad=";
const ENTITIES: &str = "amp=& lt=< gt=> quot=\" apos=' #39=' nbsp=_";
const ROMAN: &str = "I II III IV V VI VII VIII IX X XI XII XIII XIV XV XVI XVII XVIII XIX XX";
const NUMBERED_THINGS: &str = "War Chapter Part Act Phase Type Volume Book Section Stage Class Level Title Episode";
const RULERS: &str = "Henry Edward George Charles James William Richard Elizabeth Louis Philip Paul Pius Leo Napoleon";

/// Marks that only count at the start of a line: fences, rules, quotes, headings, bullets and check boxes.
const LINE_MARKS: &[Rule] =
    &[(r"^ *(?:```+|~~~+)[\w+#-]* *$", Text("")), (r"^(?: |>|#{1,6} |[-*+•] |\[[ xX]\] )+", Text(""))];

const MARKUP: &[Rule] = &[
    (r"([\w\]]\[[^\[\]]*)?\]\([^ ()]*[/#.](?:[^ ()]|\([^ ()]*\))*\)?", With(link_target)),
    (r"!\[|\[\^\w+\]", Text(" ")),
    (r"</?(?:br|hr|p|b|i|u|em|strong|sub|sup|code|ul|ol|li|div|span) ?/?>", Text(" ")),
    (r"&(#?\w+);", With(|m| look_up(ENTITIES, &m[1]).map(Into::into))),
    (r"</?([A-Za-z][^<> ]*)>", Text(" $1 ")),
    (r"(?:https?://|\bwww\.|\b\w[\w.+_-]*@\w)[\w./:?=&#%@~+_-]*\w/?", With(address)),
    (r"(\d|\b[a-z]|\)) ?// ?(-?\d|\(|[b-z]\b)", Text("$1 ÷ $2")),
    // Elsewhere `<3` is a comparison, not a heart.
    (r"(^ *|[A-Za-z]{3} )<3(!* *)$", Text("$1$2")),
    (r"\bI <3 ", Text("I love ")),
    // Smileys, ornaments and rulers.
    (r"(?:^| )[:;]-?[()DP](?:$|[ .!])|[=+]{4,}|[-=+]*(?:---|\+-)[-=+]+|[@#$%&]{3,}|##+|//+", Text(" ")),
    // Unlike the sign of a second price, a closing `$` has no space before it and no digit after it.
    (r"\$\$|\$([^$ ](?:[^$]*[^$ ])?)\$($|[^\d])", Text(" $1 $2")),
    (r"\\[dt]?frac\{([^{}]*)\}\{([^{}]*)\}", Text(" $1 over $2 ")),
    (r"\\([a-z]+)", With(|m| Some(format!(" {} ", look_up(LATEX, &m[1])?)))),
    (r"(\d) ?\*\* ?(\d+)($|[^\d*])", Text("$1^$2$3")),
    (r"⁻?[⁰¹²³⁴⁵⁶⁷⁸⁹]+", With(exponent)),
    (r"\b\*\b|\b \* \b", Text(" × ")),
    (r"\*\*+|`+|~~+", Text("")),
    (r"([\w)]) \* ([-\w($])|(\))\*([\w(])|(\d)\*(\()", Text("$1$3$5 × $2$4$6")),
    (r"([\d)]|\b[a-z])\*(-\d)", Text("$1 × $2")),
    (r"\*", Text("")),
    (r"_", Text(" ")),
    (r"^ *(\d\d?)[.)] ", Text("$1, ")),
];

const SHORT_FORMS: &[Rule] = &[
    (r"(\d) ?(?i:([ap])(?:\.m\b\.?|m\b))", With(|m| Some(format!("{} {}-M", &m[1], m[2].to_uppercase())))),
    (r"(^ *|\b[a-z]+ |\b(?:In|At|The) )St\.? ([A-Z])", Text("${1}Saint $2")),
    (r"(\d \w+ )Dr\b\.?", Text("${1}Drive")),
    (r"\b([A-Za-z]+(?:\.[A-Za-z])?)\b(\.)?( \d|\w)?", With(abbreviation)),
    (r"\b[A-Za-z](?:\.[A-Za-z])+\b\.?", With(|m| Some(m[0].trim_end_matches('.').to_uppercase().replace('.', "-")))),
    (r"\b([A-Z])\. ", Text("$1 ")),
    (r"\b([A-Z][a-z]+) ([IVX]+)\b", With(roman_numeral)),
    (r"\b([A-G])[#♯]", Text("$1 sharp ")),
    (r"\bw/o\b", Text("without")),
    (r"\bw/ ", Text("with ")),
    (r"\b(and|he|his|him|yes)/(or|she|her|no)\b", Text("$1 $2")),
    (r"\b([A-Z])&([A-Z])\b", Text("$1 and $2")),
    (r"\(s\)", Text("s")),
    (r"#(\d+)\b", Text(" number $1")),
    (r"~ ?(-?[$€£]?\d)", Text(" about $1")),
    (r"([a-z]{2})\.([A-Z][a-z])", Text("$1. $2")),
    (r"(^|[^.])\.([A-Za-z])", Text("$1 dot $2")),
];

const OPERATORS: &[Rule] = &[
    (r"<?[-=]+>|<-+ ", Text(" to ")),
    (r"!==?|≠", Text(" is not equal to ")),
    (r"<=|≤", Text(" is less than or equal to ")),
    (r">=|≥", Text(" is greater than or equal to ")),
    (r"<<+|>>+|::", Text(" ")),
    (r"([\w)]) +< +|\b<\b", Text("$1 is less than ")),
    (r"([\w)]) +> +|\b>\b", Text("$1 is greater than ")),
    (r"< *(\w)", Text(" less than $1")),
    (r"> *(\w)", Text(" more than $1")),
    (r"=+", Text(" equals ")),
    (r"&&", Text("&")),
    (r" \|\| ", Text(" or ")),
    // Whole words of other scripts match here too, and are not in the table.
    (r"[\p{Greek}]+|[^\w ]", With(|m| Some(format!(" {} ", look_up(SYMBOLS, &m[0])?.replace('_', " "))))),
];

const TIDYING: &[Rule] = &[
    (r"[\p{L}&&[^A-Za-z]]+", With(|m| Some(deunicode::deunicode_with_tofu(&m[0], " ")))),
    (r"\.\.+|[—|•]|--+|(?:^| )-(?: |$)| \(|\) ", Text(",")),
    (r",[ ,]*([.;:!?])", Text("$1")),
    (r"[^A-Za-z.,;:!?'-]+", Text(" ")),
    // Apostrophes and hyphens stay only between letters.
    (r"['-]{2,}|\B['-]|['-]\B", Text(" ")),
    (r" *([.,;:!?])[ .,;:!?]*", Text("$1 ")),
    (r"^[ .,;:!?]+| +$", Text("")),
    (r" +", Text(" ")),
];

static LINE_START: LazyLock<Rewriter> = LazyLock::new(|| Rewriter::new(&[LINE_MARKS]));
static CLAUSE: LazyLock<Rewriter> =
    LazyLock::new(|| Rewriter::new(&[MARKUP, SHORT_FORMS, quantities::RULES, OPERATORS, TIDYING]));

/// ASCII words and [`PUNCTUATION`], starting with a letter, or nothing.
pub fn spoken(clause: &str, starts_line: bool) -> String {
    match clause.trim() {
        "" => String::new(),
        _ if starts_line => CLAUSE.apply(&LINE_START.apply(clause)),
        clause => CLAUSE.apply(clause),
    }
}

/// Compiles the rules, so that the first request does not wait for that.
pub fn prepare() {
    spoken("Ready.", true);
}

/// A bracket that touches a name is an index, and what follows it is a call, unless that is a web address.
fn link_target(m: &Captures) -> Option<String> {
    (m.get(1).is_none() || m[0].contains("://")).then(|| format!("{} ", group(m, 1)))
}

fn address(m: &Captures) -> Option<String> {
    let address = m[0].split_once("://").map_or(&m[0], |(_, rest)| rest).trim_end_matches('/');
    let say = |c: char| match look_up(ADDRESS_SYMBOLS, &c.to_string()).or_else(|| look_up(SYMBOLS, &c.to_string())) {
        Some(name) => format!(" {name} "),
        None => c.to_string(),
    };
    Some(address.chars().map(say).collect())
}

fn exponent(m: &Captures) -> Option<String> {
    let plain = |c| SUPERSCRIPTS.chars().position(|raised| raised == c).map_or("-".into(), |digit| digit.to_string());
    Some(format!("^{}", m[0].chars().map(plain).collect::<String>()))
}

fn abbreviation(m: &Captures) -> Option<String> {
    let next = group(m, 3);
    // In `Jan.txt` the dot belongs to a file name.
    let has_dot = m.get(2).is_some() && !next.starts_with(char::is_lowercase);
    let words = abbreviations::spoken(&m[1], has_dot, next.ends_with(char::is_numeric))?;
    Some(if next.is_empty() { words } else { format!("{words} {}", next.trim_start()) })
}

fn roman_numeral(m: &Captures) -> Option<String> {
    let value = ROMAN.split(' ').position(|numeral| numeral == &m[2])? as u64 + 1;
    if listed(RULERS, &m[1]) && value > 1 {
        return Some(format!("{} the {}", &m[1], ordinal(value)));
    }
    (listed(NUMBERED_THINGS, &m[1]) || m[2].contains("II")).then(|| format!("{} {}", &m[1], cardinal(value)))
}
