use super::properties::{PHONEMIZER, assert_speakable};
use super::{Phrase, Splitter};

fn drain(splitter: &mut Splitter) -> Vec<Phrase> {
    std::iter::from_fn(|| splitter.next_phrase()).collect()
}

fn phrases(text: &str) -> Vec<Phrase> {
    let mut splitter = Splitter::default();
    splitter.push(text);
    splitter.finish();
    drain(&mut splitter)
}

fn words(text: &str) -> String {
    phrases(text).into_iter().map(|phrase| phrase.words).collect::<Vec<_>>().join(" ")
}

#[test]
fn phrases_end_at_boundaries_and_carry_pauses() {
    let cases: &[(&str, &[(u32, &str)])] = &[
        ("Sure, I can. Shall we?", &[(0, "Sure,"), (0, "I can."), (200, "Shall we?")]),
        ("Oh, hello there!", &[(0, "Oh, hello there!")]),
        ("One thing—just one", &[(0, "One thing,"), (0, "just one.")]),
        ("Ask Dr. J. K. Lee, e.g. now.", &[(0, "Ask Doctor J K Lee,"), (0, "for example now.")]),
        ("Pens, etc. They help.", &[(0, "Pens,"), (0, "et cetera."), (200, "They help.")]),
        ("The U.S. Navy won. No. 5 lost.", &[(0, "The U-S Navy won."), (200, "number five lost.")]),
        ("# Tea\r\n\r\n1. **Boil** it\r\n- Pour", &[(0, "Tea."), (350, "one, Boil it."), (350, "Pour.")]),
        ("| A | Age |\n|:--|--:|\n| Bo | 4 |", &[(0, "A, Age."), (350, "Bo, four.")]),
        ("\n```rust\nlet x\n```\n---\n> Done", &[(0, "let x."), (350, "Done.")]),
        (
            "This line is long enough to have been wrapped\nby an editor of old. Later, sentences, however long, stay.",
            &[
                (0, "This line is long enough to have been wrapped by an editor of old."),
                (200, "Later, sentences, however long, stay."),
            ],
        ),
        (" \n*** ... 🙂 --- !!!", &[]),
    ];
    for (text, expected) in cases {
        let phrases = phrases(text);
        assert_eq!(phrases.iter().map(|p| (p.pause_ms, p.words.as_str())).collect::<Vec<_>>(), *expected);
    }
}

#[test]
fn a_phrase_is_released_by_the_first_character_that_settles_it() {
    for text in ["Hello,", "Hello!", "**Right**,", "Hello—", "Hello. ", "Take 12, ", "Note: ", "# Title\n"] {
        let (last, _) = text.char_indices().next_back().unwrap();
        let mut splitter = Splitter::default();
        splitter.push(&text[..last]);
        assert_eq!(splitter.next_phrase(), None, "{text}");
        splitter.push(&text[last..]);
        assert!(splitter.next_phrase().is_some(), "{text}");
    }
}

#[test]
fn written_forms_become_words() {
    let cases = [
        ("1,200 or 3.14", "one thousand two hundred or three point one four."),
        ("-5 and .5 and 007", "minus five and point five and zero zero seven."),
        ("$12.50 or £0.01", "twelve dollars and fifty cents or one penny."),
        ("$1.5M at 4%", "one point five million dollars at four percent."),
        ("$5-10/month", "five to ten dollars per month."),
        ("the 21st and 112th", "the twenty-first and one hundred twelfth."),
        ("in 1066 or 1905 or the 1990s", "in ten sixty-six or nineteen oh five or the nineteen nineties."),
        ("2024-01-15", "January fifteenth, twenty twenty-four."),
        ("Oct. 3 or 4 July", "October third or the fourth of July."),
        ("9:05 a.m. or 3pm–5pm or 6:00", "nine oh five A-M or three P-M to five P-M or six o'clock."),
        ("1½ or 2/3 or 8/10", "one and one half or two thirds or eight out of ten."),
        ("1 ft at 5 km/h and -3°C", "one foot at five kilometers per hour and minus three degrees Celsius."),
        ("1/2 tsp. salt", "one half teaspoon salt."),
        ("v1.2.3", "version one point two point three."),
        ("(555) 010-4477", "five five five, zero one zero, four four seven seven."),
        ("2*3*4 - 1 = x²", "two times three times four minus one equals x squared."),
        ("a < b and `a!=b`", "a is less than b and a is not equal to b."),
        (r"\(\frac{a}{b} \times 2\pi\)", "a over b times two pi."),
        ("snake_case in C# & C++", "snake case in C sharp and C plus plus."),
        ("https://example.org/a-b?x=1", "example dot org slash a dash b question mark x equals one."),
        ("jo.li@mail.net", "jo dot li at mail dot net."),
        ("See [the *guide*](https://x.org/a,b) ~~now~~ 🎉", "See the guide now."),
        ("Henry VIII (a king) and World War II", "Henry the eighth, a king, and World War two."),
        ("\u{feff}“It’s\u{a0}a cafe\u{301}” in Łódź", "It's a cafe in Lodz."),
        ("3*-2 or 6/-2", "three times minus two or six divided by minus two."),
        ("It is \"-5\" or ~-5", "It is minus five or about minus five."),
        ("3 - 5 is negative", "three minus five is negative."),
        ("3 - 5 + 1", "three minus five plus one."),
        ("3 - 5 times a day", "three to five times a day."),
        ("$2 + 2 = 4$", "two plus two equals four."),
        ("$3.14$ or $10$ or $\\pi$", "three point one four or ten or pi."),
        ("$5+$10 or $2", "five dollars plus ten dollars or two dollars."),
        ("handlers[i](event.data)", "handlers i event dot data."),
        ("7 // 2", "seven divided by two."),
        ("If n <3 stop", "If n is less than three stop."),
        ("I <3 tea", "I love tea."),
        ("Thanks <3", "Thanks."),
        ("Wait 30s", "Wait thirty seconds."),
        ("the 80s and 90s or '70s or her 30s", "the eighties and nineties or seventies or her thirties."),
        ("day/night or month/year", "day slash night or month slash year."),
        ("3 times/day in km/h", "three times per day in km per hour."),
        ("x ∈ A ∪ B", "x in A union B."),
        ("∀x ∉ ∅", "for all x not in the empty set."),
        ("5 søstre", "five sostre."),
    ];
    for (text, expected) in cases {
        assert_eq!(words(text), expected);
    }
}

#[test]
fn long_text_is_capped_and_loses_nothing() {
    for (piece, word) in [("walk and ", "walk"), ("a", "a"), ("w", "w"), ("7", "seven"), ("77,777 ", "thousand")] {
        let count = 4096 / piece.len();
        let text = piece.repeat(count);
        phrases(&text).iter().for_each(assert_speakable);
        assert_eq!(words(&text).matches(word).count(), count, "{piece}");
    }
}

#[test]
fn other_scripts_are_read_in_latin_letters() {
    assert_eq!(words("Say Привет to 北京, and to λόγος."), "Say Privet to Bei Jing, and to logos.");
}

#[test]
fn words_become_phonemes() {
    let cases = [
        ("Hi.", "hˈaɪ."),
        ("The apple, the path?", "ðɪʲ ˈapəl, ðə pˈaθ?"),
        ("Please record the record.", "plˈiːz ɹɪkˈɔːd ðə ɹˈɛkɔːd."),
        ("I have read it.", "aɪ hav ɹˈɛd ɪt."),
        ("Plan A is a plan.", "plˈan ˈeɪ ɪz ɐ plˈan."),
        (
            "Seven green boats sail past tall white cliffs while small birds fly north.",
            "sˈɛvən ɡɹˈiːn bˈəʊts sˈeɪl pˈast tˈɔːl wˈaɪt klˈɪfs wˌaɪl smˈɔːl bˈɜːdz flˈaɪ nˈɔːθ.",
        ),
        ("It is.", "ɪt ˈɪz."),
        ("Who'd go blogging?", "hˌuːd ɡˌəʊ blˈɒɡɪŋ?"),
        ("The US likes APIs.", "ðə jˌuːˈɛs lˈaɪks ˌeɪpˌiːˈaɪz."),
        ("TELL US NOW!", "tˈɛl ˌʌs nˈaʊ!"),
        ("PyTorch tokenizer", "pˈaɪ tˈɔːtʃ tˈəʊkənaɪzə"),
        ("Nakamura's café", "nakəmˈuːɹəz kˈafeɪ"),
        ("xkcd", "ˌɛkskˌeɪsˌiːdˈiː"),
    ];
    for (words, expected) in cases {
        assert_eq!(PHONEMIZER.phonemes(words).unwrap(), expected);
    }
    assert!(PHONEMIZER.phonemes(" ?! ").is_err());
}
