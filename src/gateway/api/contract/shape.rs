//! The words in which requests and replies are declared. Each gives JSON Schema.

use std::ops::RangeInclusive;

use serde::Serialize;
use serde_json::{Map, Value, json};

/// A name, which ends with `!` if the field is required; its shape; and what it means.
pub type Field<'a> = (&'a str, Value, &'a str);

pub fn text() -> Value {
    json!({"type": "string"})
}

pub fn flag() -> Value {
    json!({"type": "boolean"})
}

pub fn integer() -> Value {
    json!({"type": "integer"})
}

pub fn number() -> Value {
    json!({"type": "number"})
}

pub fn any() -> Value {
    json!({})
}

pub fn binary() -> Value {
    json!({"type": "string", "format": "binary"})
}

pub fn base64() -> Value {
    json!({"type": "string", "contentEncoding": "base64"})
}

pub fn within<T: Serialize>(range: RangeInclusive<T>) -> Value {
    let shape = if json!(range.start()).is_f64() { number() } else { integer() };
    shape.with("minimum", range.start()).with("maximum", range.end())
}

pub fn one_of<T: Serialize>(values: impl IntoIterator<Item = T>) -> Value {
    json!({"enum": Vec::from_iter(values)})
}

pub fn either(shapes: impl IntoIterator<Item = Value>) -> Value {
    json!({"anyOf": Vec::from_iter(shapes)})
}

pub fn or_null(shape: Value) -> Value {
    either([shape, json!({"type": "null"})])
}

pub fn list(item: Value) -> Value {
    json!({"type": "array", "items": item})
}

pub fn map(value: Value) -> Value {
    json!({"type": "object", "additionalProperties": value})
}

/// An option that is not supported, but may ask for what happens anyway.
pub fn neutral<T: Serialize>(name: &str, values: impl IntoIterator<Item = T>) -> Field<'_> {
    (name, one_of(values), "Accepted only as what happens anyway.")
}

pub fn ignored<const N: usize>(names: [&str; N]) -> [Field<'_>; N] {
    names.map(|name| (name, any(), "Accepted, and has no bearing on the reply."))
}

/// An object of a request, which may have no other field.
pub fn object<'a>(fields: impl IntoIterator<Item = Field<'a>>) -> Value {
    let (mut properties, mut required) = (Map::new(), Vec::new());
    for (name, shape, meaning) in fields {
        required.extend(name.strip_suffix('!'));
        let shape = if meaning.is_empty() { shape } else { shape.with("description", meaning) };
        properties.insert(name.trim_end_matches('!').into(), shape);
    }
    json!({"type": "object", "properties": properties, "required": required, "additionalProperties": false})
}

/// An object of a reply, which may gain fields. A name ends with `?` if the field may be absent.
pub fn record<'a>(fields: impl IntoIterator<Item = (&'a str, Value)>) -> Value {
    let fields = Vec::from_iter(fields);
    let required: Vec<_> = fields.iter().map(|(name, _)| *name).filter(|name| !name.ends_with('?')).collect();
    let properties: Value = fields.into_iter().map(|(name, shape)| (name.trim_end_matches('?'), shape)).collect();
    json!({"type": "object", "properties": properties, "required": required})
}

pub trait With {
    fn with(self, key: &str, value: impl Serialize) -> Value;

    /// The document gives a named shape once, and refers to it.
    fn named(self, name: &str) -> Value;
}

impl With for Value {
    fn with(mut self, key: &str, value: impl Serialize) -> Value {
        self[key] = json!(value);
        self
    }

    fn named(self, name: &str) -> Value {
        self.with("title", name)
    }
}
