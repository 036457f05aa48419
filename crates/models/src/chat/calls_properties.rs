//! What holds for any reply that is sifted for tool calls. The input's first byte picks the settings.

use plane::{Finish, Mark, ToolChoice, Tools};
use serde_json::Value;

use super::calls::{CallForm, Calls};
use crate::fuzzing::{Target, within_memory};

pub const TARGET: Target = Target { seeds, check };

fn seeds() -> Vec<Vec<u8>> {
    let replies = [
        "If 1 < 2, look.\n<tool_call>\n{\"name\": \"f\", \"arguments\": {\"in\": \"Łódź}\"}}\n</tool_call>\n Done. ",
        r#"<tool_call>[{"name": "f"}, {"name": "g", "arguments": "{\"a\": 1}"}]</tool_call> <tool_call>{"name":"f"}"#,
        r#"<think>Use <tool_call>.</think> {"name": "f", "parameters": {"a": [-1.5e3, {}]}}; {"type": "function","#,
        r#"f", "arguments": {"a": "</tool_call>"}} {"name": "f", "parameters": {}} </tool_call>;"#,
    ];
    (0..32).flat_map(|settings| replies.map(|reply| [&[settings], reply.as_bytes()].concat())).collect()
}

/// The text and the marks of a reply that comes in these pieces, unless it is malformed.
pub fn sift_pieces(form: CallForm, tools: &Tools, pieces: &[&str], finish: Finish) -> Option<(String, Vec<Mark>)> {
    let (mut calls, mut text, mut marks) = (Calls::new(form, tools), String::new(), Vec::new());
    for (index, piece) in pieces.iter().enumerate() {
        let (sure, ended) = calls.push(piece, (index + 1 == pieces.len()).then_some(finish)).ok()?;
        text += &sure;
        marks.extend(ended);
    }
    Some((text, marks))
}

fn check(input: &[u8]) {
    let Some((&settings, written)) = input.split_first() else { return };
    let form = [CallForm::Tagged, CallForm::Bare][usize::from(settings & 1)];
    let finish = [Finish::Stop, Finish::Length][usize::from(settings >> 1 & 1)];
    let choices = [ToolChoice::Auto, ToolChoice::None, ToolChoice::Required, ToolChoice::Named("f".into())];
    let choice = choices[usize::from(settings >> 3 & 3)].clone();
    let reply = form.opening(&choice) + &String::from_utf8_lossy(written);
    let tools = Tools { names: vec!["f".into()], choice, single: settings & 4 > 0, definitions: Vec::new() };

    let whole = within_memory((1 << 16) + 512 * reply.len(), || sift_pieces(form, &tools, &[&reply], finish));
    assert_eq!(sift_pieces(form, &tools, &Vec::from_iter(reply.split("")), finish), whole, "{reply:?}");
    let Some((text, marks)) = whole else { return };
    assert!(!marks.is_empty() || text == reply, "text was lost");
    let calls = marks.iter().filter_map(|mark| if let Mark::Call(call) = mark { Some(call) } else { None });
    let most = if tools.choice == ToolChoice::None {
        0
    } else if tools.single {
        1
    } else {
        usize::MAX
    };
    assert!(calls.clone().count() <= most);
    calls.for_each(|call| assert!(serde_json::from_str::<Value>(&call.arguments).unwrap().is_object()));
}

#[test]
fn any_reply_is_sifted_the_same_in_pieces_and_loses_no_text() {
    TARGET.test(2000);
}
