//! The `tojson` filter as transformers has it: Python's `json.dumps`, with nothing escaped for HTML.

use minijinja::value::Kwargs;
use minijinja::{Error, ErrorKind};
use serde_json::Value;

pub fn tojson(value: &minijinja::Value, options: Kwargs) -> Result<String, Error> {
    let refusal = |problem: String| Error::new(ErrorKind::InvalidOperation, problem);
    let indent = options.get("indent")?;
    if options.get::<Option<bool>>("ensure_ascii")? == Some(true) {
        return Err(refusal("`ensure_ascii` is not supported".into()));
    }
    options.assert_all_used()?;
    Ok(dump(&serde_json::to_value(value).map_err(|error| refusal(error.to_string()))?, indent, 0))
}

fn dump(value: &Value, indent: Option<usize>, depth: usize) -> String {
    let inner = |value| dump(value, indent, depth + 1);
    let (open, items, close): (_, Vec<_>, _) = match value {
        Value::Array(items) if !items.is_empty() => ('[', items.iter().map(inner).collect(), ']'),
        Value::Object(fields) if !fields.is_empty() => {
            let field = |(key, value): (&String, _)| format!("{}: {}", Value::from(key.as_str()), inner(value));
            ('{', fields.iter().map(field).collect(), '}')
        }
        Value::Number(number) if number.is_f64() => return float(number.as_f64().unwrap_or_default()),
        _ => return value.to_string(),
    };
    let line = |depth| indent.map_or(String::new(), |width| format!("\n{}", " ".repeat(width * depth)));
    let separator = if indent.is_some() { format!(",{}", line(depth + 1)) } else { ", ".into() };
    format!("{open}{}{}{}{close}", line(depth + 1), items.join(&separator), line(depth))
}

/// Python gives an exponent a sign and two digits.
fn float(value: f64) -> String {
    let text = format!("{value:?}");
    let parts = text.split_once('e').and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?)));
    parts.map_or(text.clone(), |(digits, exponent)| format!("{digits}e{exponent:+03}"))
}
