//! Holds a value to the part of JSON Schema that describes function arguments and request bodies.

use serde_json::Value;

/// A `$ref` may lead back to itself.
const MAX_DEPTH: usize = 256;
pub const UNDECLARED: &str = "is not declared";

#[derive(Debug)]
pub struct Breach {
    /// As in `.stops[2].city`.
    pub path: String,
    pub problem: String,
}

pub struct Checker<'a> {
    pub root: &'a Value,
    /// A field that is null counts as left out, and the case of a listed word does not count.
    pub lenient: bool,
    /// The steps that are left, since alternatives can multiply.
    pub fuel: usize,
}

impl Checker<'_> {
    /// Knows `type`, `enum`, `required`, `properties`, `additionalProperties`, `items`, `anyOf` and a local `$ref`.
    pub fn check(&mut self, schema: &Value, value: &Value, depth: usize) -> Result<(), Breach> {
        let ensure = |holds: bool, problem: &dyn Fn() -> String| {
            holds.then_some(()).ok_or_else(|| Breach { path: String::new(), problem: problem() })
        };
        let under = |step: String, breach: Breach| Breach { path: step + &breach.path, ..breach };
        let [kinds, values, required, choices] = ["type", "enum", "required", "anyOf"].map(|key| listed(&schema[key]));
        self.fuel = self.fuel.saturating_sub(1 + kinds.len() + values.len() + required.len());
        ensure(self.fuel > 0 && depth < MAX_DEPTH, &|| "has a schema that is too long to follow".into())?;
        ensure(*schema != false, &|| UNDECLARED.into())?;
        if let Some(target) = schema["$ref"].as_str().and_then(|path| self.root.pointer(path.strip_prefix('#')?)) {
            self.check(target, value, depth + 1)?;
        }
        let is_typed = kinds.is_empty() || kinds.iter().any(|kind| has_type(value, kind));
        ensure(is_typed, &|| format!("must be of type {}", schema["type"]))?;
        let is_same = |other: &Value| match (other, value) {
            (Value::Number(other), Value::Number(own)) => other.as_f64() == own.as_f64(),
            (Value::String(other), Value::String(own)) if self.lenient => other.eq_ignore_ascii_case(own),
            _ => other == value,
        };
        ensure(values.is_empty() || values.iter().any(is_same), &|| format!("must be one of {}", schema["enum"]))?;
        let fits = choices.is_empty() || choices.iter().any(|choice| self.check(choice, value, depth + 1).is_ok());
        ensure(fits, &|| "has none of the forms that it may have".into())?;
        for (index, item) in value.as_array().filter(|_| schema["items"].is_object()).into_iter().flatten().enumerate()
        {
            self.check(&schema["items"], item, depth + 1).map_err(|breach| under(format!("[{index}]"), breach))?;
        }
        let Some(fields) = value.as_object() else { return Ok(()) };
        let missing = required.iter().find(|name| name.as_str().is_some_and(|name| !fields.contains_key(name)));
        missing.map_or(Ok(()), |name| ensure(false, &|| format!("lacks {name}")))?;
        let others = schema.get("additionalProperties").filter(|_| schema["patternProperties"].is_null());
        for (name, field) in fields {
            let own = schema["properties"].get(name).or(others).filter(|_| !(self.lenient && field.is_null()));
            let own = own.unwrap_or(&Value::Null);
            self.check(own, field, depth + 1).map_err(|breach| under(format!(".{name}"), breach))?;
        }
        Ok(())
    }
}

fn listed(value: &Value) -> &[Value] {
    value.as_array().map_or(if value.is_string() { std::slice::from_ref(value) } else { &[] }, Vec::as_slice)
}

fn has_type(value: &Value, kind: &Value) -> bool {
    match value {
        Value::Null => kind == "null",
        Value::Bool(_) => kind == "boolean",
        Value::Number(number) => {
            kind == "number" || kind == "integer" && number.as_f64().is_some_and(|n| n == n.trunc())
        }
        Value::String(_) => kind == "string",
        Value::Array(_) => kind == "array",
        Value::Object(_) => kind == "object",
    }
}
