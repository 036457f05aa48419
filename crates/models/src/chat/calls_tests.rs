use plane::{Finish, Mark, ToolCall, ToolChoice, Tools};

use super::calls::CallForm;
use super::calls_properties::sift_pieces;
use CallForm::{Bare, Tagged};

const RAIN: &str = r#"{"name": "rain", "arguments": {"in": "Łódź"}}"#;

fn tools() -> Tools {
    Tools { names: vec!["rain".into(), "rainbow".into()], ..Tools::default() }
}

fn call(name: &str, arguments: &str) -> Mark {
    Mark::Call(ToolCall { name: name.into(), arguments: arguments.into() })
}

fn rain() -> Mark {
    call("rain", r#"{"in": "Łódź"}"#)
}

/// The text and the marks, which must be the same whole, cut in two anywhere, and a character at a time.
fn sift_with(form: CallForm, tools: &Tools, reply: &str, finish: Finish) -> Option<(String, Vec<Mark>)> {
    let stream = |pieces: Vec<&str>| sift_pieces(form, tools, &pieces, finish);
    let whole = stream(vec![reply]);
    assert_eq!(stream(reply.split("").collect()), whole);
    for (at, _) in reply.char_indices() {
        assert_eq!(stream(vec![&reply[..at], &reply[at..], ""]), whole, "cut at {at}");
    }
    whole
}

fn sift(form: CallForm, reply: &str) -> Option<(String, Vec<Mark>)> {
    sift_with(form, &tools(), reply, Finish::Stop)
}

#[test]
fn calls_are_taken_out_of_the_text_with_the_gaps_around_them() {
    let tagged = format!("<tool_call>\n{RAIN}\n</tool_call>");
    for (reply, text, count) in [
        (format!("\n{tagged}\n"), "", 1),
        (format!("If 1 < 2, I look.\n\n{tagged}\n{tagged} Done. "), "If 1 < 2, I look. Done. ", 2),
        (format!("<tool_call>[{RAIN}, {RAIN}]</tool_call>"), "", 2),
        (format!("<tool_call>{RAIN}\n{RAIN}</tool_call>"), "", 2),
        (format!("<tool_call>{RAIN}"), "", 1),
        (format!("<think>Use <tool_call> tags.</think>\n{tagged}"), "<think>Use <tool_call> tags.</think>", 1),
    ] {
        assert_eq!(sift(Tagged, &reply), Some((text.into(), vec![rain(); count])), "{reply}");
    }
}

#[test]
fn text_that_only_looks_like_a_call_is_kept_whole() {
    for reply in [" a <tool> b <tool_cal \n", "ends in <tool_", r#"{"name": "rainy", "parameters": {}} {"na"#, ";"] {
        for form in [Tagged, Bare] {
            assert_eq!(sift(form, reply), Some((reply.into(), Vec::new())));
        }
    }
}

#[test]
fn arguments_are_given_as_written() {
    let odd = r#"{"a":"</tool_call> \"}\ud83d\ude00", "id": 123456789012345678901234567890, "b": [-1.5e3, true, {}]}"#;
    for (written, arguments) in [
        (format!(r#"{{"arguments": {odd}, "name": "f"}}"#), odd),
        (r#"{"name": "f", "arguments": "{\"a\": 1}"}"#.into(), r#"{"a": 1}"#),
        (r#"{"name": "f"}"#.into(), "{}"),
    ] {
        assert_eq!(sift(Tagged, &format!("<tool_call>{written}</tool_call>")).unwrap().1, [call("f", arguments)]);
    }
}

#[test]
fn a_bare_call_is_known_by_its_name() {
    let reply = "Well: {\n \"name\":\"rainbow\", \"parameters\": {}}; ".to_owned()
        + r#"{"type": "function", "name": "rain", "parameters": {"in": "Łódź"}}"#;
    assert_eq!(sift(Bare, &reply), Some(("Well:".into(), vec![call("rainbow", "{}"), rain()])));
    assert_eq!(sift(Bare, r#"{"name": "rain", "parameters": {in}}"#), None);
}

#[test]
fn a_malformed_call_is_an_error() {
    for written in [
        "rain(Paris)</tool_call>",
        "</tool_call>",
        r#"{"name": "rain", "arguments": {"#,
        r#"{"name": "rain", "arguments": [1]}</tool_call>"#,
        r#"{"name": "rain", "in": "Paris"}</tool_call>"#,
        r#"{"arguments": {}}</tool_call>"#,
        r#"{"name": "rain"} and so on"#,
    ] {
        assert_eq!(sift(Tagged, &format!("Hm. <tool_call>{written}")), None, "{written}");
    }
}

#[test]
fn a_call_that_is_cut_anywhere_is_neither_made_nor_said_nor_lost() {
    for (at, _) in RAIN.char_indices() {
        let cut = format!("<tool_call>{}", &RAIN[..at]);
        let sifted = sift_with(Tagged, &tools(), &format!("Hm. {cut}"), Finish::Length);
        assert_eq!(sifted, Some(("Hm.".into(), vec![Mark::Discarded(cut)])));
    }
}

#[test]
fn the_choice_and_the_limit_of_one_call_take_effect() {
    let (tagged, marks) = (format!("<tool_call>{RAIN}</tool_call>"), |form, tools: Tools, reply: &str| {
        sift_with(form, &tools, reply, Finish::Stop).map(|(_, marks)| marks)
    });
    assert_eq!(marks(Tagged, Tools { single: true, ..tools() }, &tagged.repeat(2)), Some(vec![rain()]));
    let forbidden = Tools { choice: ToolChoice::None, ..tools() };
    assert_eq!(marks(Tagged, forbidden, &tagged), Some(vec![Mark::Discarded(tagged)]));
    for form in [Tagged, Bare] {
        for (choice, rest) in
            [(ToolChoice::Required, r#"f", "arguments": {}}"#), (ToolChoice::Named("f".into()), " {}}")]
        {
            let reply = form.opening(&choice) + rest;
            assert_eq!(marks(form, Tools { choice, ..tools() }, &reply), Some(vec![call("f", "{}")]));
        }
    }
}
