//! Sifts the tool calls out of a reply's text as it streams, so that they reach the client and no talker.

use anyhow::{Context, Result, bail};
use plane::{Finish, Mark, ToolCall, ToolChoice, Tools};
use serde_json::{Deserializer, Value};

use super::schema::{Breach, Checker};

pub const OPEN: &str = "<tool_call>";
pub const CLOSE: &str = "</tool_call>";
/// How much of a malformed call its error quotes.
const QUOTED_CHARS: usize = 400;
/// Far more than the longest call needs, and too few to hold up the other requests.
const SCHEMA_STEPS: usize = 200_000;

/// How a model writes a call.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum CallForm {
    /// `{"name": ..., "arguments": {...}}`, or a list of those, between the tags.
    Tagged,
    /// Llama 3's `{"name": ..., "parameters": {...}}`.
    Bare,
}

impl CallForm {
    /// What a reply begins with, so that it has to be a call. It stops where a token is likely to.
    pub fn opening(self, choice: &ToolChoice) -> String {
        let (tag, key) = if self == Self::Tagged { ("<tool_call>\n", "arguments") } else { ("", "parameters") };
        match choice {
            ToolChoice::Auto | ToolChoice::None => String::new(),
            ToolChoice::Required => format!(r#"{tag}{{"name": ""#),
            ToolChoice::Named(name) => format!(r#"{tag}{{"name": "{name}", "{key}":"#),
        }
    }
}

pub struct Calls {
    form: CallForm,
    /// What a call begins with, less any white space.
    starts: Vec<String>,
    /// The functions whose calls must fit their `parameters`.
    strict: Vec<Value>,
    allowed: bool,
    single: bool,
    /// The text that has been passed on.
    said: String,
    /// A call so far, or text that may turn out to come just before one or to begin one.
    held: String,
    inside: bool,
    /// A call has ended, and no text has followed it.
    after_call: bool,
}

impl Calls {
    pub fn new(form: CallForm, tools: &Tools) -> Self {
        let starts = match form {
            CallForm::Tagged => vec![OPEN.into()],
            // Any other JSON is an answer.
            CallForm::Bare => {
                let named = tools.names.iter().map(|name| format!(r#"{{"name":"{name}""#));
                named.chain([r#"{"type":"function""#.into()]).collect()
            }
        };
        let functions = tools.offered().iter().filter_map(|tool| parse(tool).get_mut("function").map(Value::take));
        Self {
            form,
            starts,
            strict: functions.filter(|function| function["strict"] == true).collect(),
            allowed: tools.choice != ToolChoice::None,
            single: tools.single,
            said: String::new(),
            held: String::new(),
            inside: matches!(tools.choice, ToolChoice::Required | ToolChoice::Named(_)),
            after_call: false,
        }
    }

    pub fn is_inside(&self) -> bool {
        self.inside
    }

    /// Whether the reply has all the calls that it may.
    pub fn is_full(&self) -> bool {
        self.single && self.after_call
    }

    /// Returns the text that is now sure to be no call, and the calls that have ended. `finish` comes with the last.
    pub fn push(&mut self, text: &str, finish: Option<Finish>) -> Result<(String, Vec<Mark>)> {
        self.held.push_str(text);
        let (before, mut marks) = (self.said.len(), Vec::new());
        while !self.is_full() && (self.inside || self.pass_text(finish.is_some())) {
            let (calls, length) = match (self.read_call(finish.is_some()), finish) {
                (Ok(Some(read)), _) => read,
                (Ok(None), None) => break,
                (Ok(None), Some(Finish::Length)) => {
                    marks.push(Mark::Discarded(std::mem::take(&mut self.held)));
                    break;
                }
                (unread, _) => {
                    let problem = unread.err().map_or("it is unfinished".into(), |error| error.to_string());
                    let quoted: String = self.held.chars().take(QUOTED_CHARS).collect();
                    bail!("the model wrote a malformed tool call ({problem}): {quoted:?}");
                }
            };
            let written: String = self.held.drain(..length).collect();
            (self.inside, self.after_call) = (false, true);
            match self.allowed && !calls.is_empty() {
                true => marks.extend(calls.into_iter().take(if self.single { 1 } else { usize::MAX }).map(Mark::Call)),
                false => marks.push(Mark::Discarded(written)),
            }
        }
        Ok((self.said[before..].into(), marks))
    }

    /// Passes on what comes before a call, and returns whether one begins. The gaps around calls are left out.
    fn pass_text(&mut self, is_last: bool) -> bool {
        let begins = |(at, _): (usize, &str)| {
            let whole = self.starts.iter().filter_map(|start| begins_with(&self.held[at..], start)).max()?;
            ((whole || !is_last) && !self.is_thinking(at)).then_some((at, whole))
        };
        let (at, whole) = self.held.match_indices(['<', '{']).find_map(begins).unwrap_or((self.held.len(), false));
        let text = &self.held[..at];
        let sure = match text.trim() {
            "" | ";" if self.after_call => "",
            _ if is_last && !whole => text,
            _ => text.trim_end(),
        };
        self.said.push_str(sure);
        self.after_call &= sure.is_empty();
        self.held.drain(..if whole { at } else { sure.len() });
        self.inside = whole;
        whole
    }

    /// A model that reasons first may write about calls there.
    fn is_thinking(&self, at: usize) -> bool {
        let before = [&self.said, &self.held[..at]].concat();
        before.trim_start().starts_with("<think>") && !before.contains("</think>")
    }

    fn checked(&self, call: ToolCall) -> Result<ToolCall> {
        if let Some(function) = self.strict.iter().find(|function| function["name"] == *call.name) {
            let root = &function["parameters"];
            let mut checker = Checker { root, lenient: false, fuel: SCHEMA_STEPS };
            if let Err(Breach { path, problem }) = checker.check(root, &parse(&call.arguments), 0) {
                bail!("its function is strict, and `arguments{path}` {problem}");
            }
        }
        Ok(call)
    }

    /// The calls that the held text begins with, and their length, once they have ended.
    fn read_call(&self, is_last: bool) -> Result<Option<(Vec<ToolCall>, usize)>> {
        let (mut calls, mut rest) = (Vec::new(), self.held.as_str());
        if self.form == CallForm::Tagged {
            let Some((_, after)) = rest.split_once('>') else { return Ok(None) };
            rest = after;
        }
        // Only these can end a call, so a long one is not parsed at every token.
        if !is_last && !rest.contains(if self.form == CallForm::Tagged { CLOSE } else { "}" }) {
            return Ok(None);
        }
        loop {
            let Some((value, length)) = first_value(rest)? else { return Ok(None) };
            for call in value.as_array().map_or(std::slice::from_ref(&value), Vec::as_slice) {
                calls.push(self.checked(read(call, &rest[..length])?)?);
            }
            rest = &rest[length..];
            let next = rest.trim_start();
            rest = match next.strip_prefix(CLOSE) {
                _ if self.form == CallForm::Bare => rest,
                Some(after) => after,
                None if !CLOSE.starts_with(next) => continue,
                // The call is whole without its closing tag.
                None if is_last => "",
                None => return Ok(None),
            };
            return Ok(Some((calls, self.held.len() - rest.len())));
        }
    }
}

/// Whether `text` has all of `start`, or only what may grow into it. White space in JSON does not count.
fn begins_with(text: &str, start: &str) -> Option<bool> {
    let mut symbols = text.chars().filter(|symbol| start == OPEN || !symbol.is_whitespace());
    for wanted in start.chars() {
        match symbols.next() {
            Some(symbol) if symbol == wanted => {}
            other => return other.is_none().then_some(false),
        }
    }
    Some(true)
}

/// The JSON value that `text` begins with and where it ends, unless the text ends first.
fn first_value(text: &str) -> serde_json::Result<Option<(Value, usize)>> {
    let mut values = Deserializer::from_str(text).into_iter();
    match values.next().transpose() {
        Err(error) if error.is_eof() => Ok(None),
        value => Ok(value?.map(|value| (value, values.byte_offset()))),
    }
}

fn read(call: &Value, source: &str) -> Result<ToolCall> {
    let name = call["name"].as_str().filter(|name| !name.is_empty()).context("it has no name")?.into();
    let arguments = match call.get("arguments").or(call.get("parameters")) {
        None if call.as_object().is_some_and(|call| call.keys().all(|key| key == "name" || key == "type")) => "{}",
        Some(Value::String(text)) if serde_json::from_str(text).is_ok_and(|value: Value| value.is_object()) => text,
        // They are given as written, since parsing rounds long numbers.
        Some(arguments @ Value::Object(_)) => {
            let written = |(at, _)| {
                let (value, length) = first_value(&source[at..]).ok()??;
                (value == *arguments).then(|| &source[at..][..length])
            };
            source.match_indices('{').find_map(written).context("its arguments cannot be found")?
        }
        _ => bail!("its arguments are no JSON object"),
    };
    Ok(ToolCall { name, arguments: arguments.into() })
}

/// For JSON that the gateway has checked.
pub fn parse(json: &str) -> Value {
    serde_json::from_str(json).unwrap_or_default()
}
