//! Reads the functions that a chat request offers, and the calls in its history.

use plane::{Fault, ToolCall, ToolChoice, Tools};
use serde_json::{Map, Value, json};

use super::Fields;

pub const MAX_TOOLS: usize = 128;
const MAX_NAME_BYTES: usize = 128;
const MAX_DEFINITION_BYTES: usize = 1 << 20;

pub fn read_tools(fields: &mut Fields) -> Result<Tools, Fault> {
    let listed: Vec<Value> = fields.take("tools")?.unwrap_or_default();
    let definitions: Vec<_> = listed.iter().map(Value::to_string).collect();
    let (count, bytes) = (listed.len(), definitions.iter().map(String::len).sum::<usize>());
    if count > MAX_TOOLS || bytes > MAX_DEFINITION_BYTES {
        let limits = format!("takes at most {MAX_TOOLS} functions in {MAX_DEFINITION_BYTES} bytes");
        return Err(fields.invalid("tools", format_args!("{limits}, got {count} in {bytes}")));
    }
    let mut names = Vec::new();
    for (index, tool) in listed.into_iter().enumerate() {
        let mut function = function_of(fields.nested(&format!("tools[{index}]"), tool)?)?;
        let name: String = function.require("name")?;
        let plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-.:/".contains(&byte));
        if !plain || !(1..=MAX_NAME_BYTES).contains(&name.len()) || names.contains(&name) {
            let problem = format!("must be unique, and 1 to {MAX_NAME_BYTES} letters, digits or _-.:/");
            return Err(function.invalid("name", problem));
        }
        // The template shows these to the model as they came.
        function.take::<String>("description")?;
        function.take::<Map<_, _>>("parameters")?;
        function.take::<bool>("strict")?;
        function.finish()?;
        names.push(name);
    }
    let choice = read_choice(fields, &names)?;
    let single = fields.take("parallel_tool_calls")? == Some(false) || matches!(choice, ToolChoice::Named(_));
    Ok(Tools { definitions, names, choice, single })
}

fn read_choice(fields: &mut Fields, names: &[String]) -> Result<ToolChoice, Fault> {
    match fields.take("tool_choice")?.unwrap_or(json!("auto")) {
        word if word == "auto" => Ok(ToolChoice::Auto),
        word if word == "none" => Ok(ToolChoice::None),
        _ if names.is_empty() => Err(fields.invalid("tool_choice", "must be auto or none, as there are no `tools`")),
        word if word == "required" => Ok(ToolChoice::Required),
        named @ Value::Object(_) => {
            let mut function = function_of(fields.nested("tool_choice", named)?)?;
            match function.require("name")? {
                name if names.contains(&name) => function.finish().map(|()| ToolChoice::Named(name)),
                name => Err(function.invalid("name", format_args!("must be one of the `tools`, got {name:?}"))),
            }
        }
        _ => Err(fields.invalid("tool_choice", "must be auto, none, required, or an object that names a function")),
    }
}

/// A call that is sent back, with its id. The stock client's stream helper adds `index` and `parsed_arguments`.
pub fn read_call(mut call: Fields) -> Result<(String, ToolCall), Fault> {
    let id = call.require("id")?;
    call.skip(&["index"]);
    let mut function = function_of(call)?;
    let (name, arguments) = (function.require("name")?, function.take::<String>("arguments")?);
    let arguments = arguments.filter(|text| !text.trim().is_empty()).unwrap_or("{}".into());
    if let Err(error) = serde_json::from_str::<Map<_, _>>(&arguments) {
        return Err(function.invalid("arguments", format_args!("must hold a JSON object: {error}")));
    }
    function.skip(&["parsed_arguments"]);
    function.finish().map(|()| (id, ToolCall { name, arguments }))
}

/// The inside of `{"type": "function", "function": {...}}`.
fn function_of(mut outer: Fields) -> Result<Fields, Fault> {
    outer.allow("type", &[json!("function")])?;
    let function = outer.require_object("function")?;
    outer.finish().map(|()| function)
}
