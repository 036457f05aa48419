//! Reads a JSON object field by field. Whatever is left at the end is refused, so no option is ignored silently.

use std::fmt::{Debug, Display};
use std::ops::RangeInclusive;

use models::chat::schema::{Breach, Checker, UNDECLARED};
use plane::Fault;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

#[derive(Default)]
pub struct Fields {
    /// The path of this object in the request, as errors give it.
    prefix: String,
    values: Map<String, Value>,
    /// How it breaks its declaration. That is told last, since a handler knows better words for most faults.
    breach: Option<Breach>,
}

impl Fields {
    pub fn declared_as(self, shape: &Value) -> Self {
        let mut whole = Value::Object(self.values);
        let breach = Checker { root: shape, lenient: true, fuel: usize::MAX }.check(shape, &whole, 0).err();
        Self { values: whole.as_object_mut().map(std::mem::take).unwrap_or_default(), breach, ..self }
    }

    pub fn add_form_value(&mut self, name: String, bytes: Vec<u8>, texts: &[&str]) -> Result<(), Fault> {
        let text = String::from_utf8(bytes).map_err(|_| Fault::invalid(&name, "is not text; no file is supported"))?;
        let value: Value =
            serde_json::from_str(&text).ok().filter(|_| !texts.contains(&name.as_str())).unwrap_or(text.into());
        // OpenAI's clients send a list as `name[]`, once for each item.
        match name.strip_suffix("[]").map(|name| self.values.entry(name).or_insert(json!([]))) {
            Some(Value::Array(list)) => list.push(value),
            None if !value.is_null() => drop(self.values.insert(name, value)),
            _ => {}
        }
        Ok(())
    }

    pub fn new(body: Value) -> Result<Self, Fault> {
        Ok(Self { prefix: String::new(), ..Self::default().nested("body", body)? })
    }

    /// An object that was found at `name`.
    pub fn nested(&self, name: &str, value: Value) -> Result<Self, Fault> {
        let Value::Object(mut values) = value else { return Err(self.invalid(name, "must be an object")) };
        // Clients send null for what they leave out.
        values.retain(|_, value| !value.is_null());
        Ok(Self { prefix: format!("{}{name}.", self.prefix), values, breach: None })
    }

    pub fn prefix(&self) -> &str {
        &self.prefix
    }

    pub fn invalid(&self, name: &str, problem: impl Display) -> Fault {
        Fault::invalid(&format!("{}{name}", self.prefix), problem)
    }

    pub fn take<T: DeserializeOwned>(&mut self, name: &str) -> Result<Option<T>, Fault> {
        let parsed = self.values.swap_remove(name).map(serde_json::from_value).transpose();
        parsed.map_err(|error| self.invalid(name, format_args!("is wrong: {error}")))
    }

    pub fn within<T: DeserializeOwned + PartialOrd + Display + Debug>(
        &mut self,
        name: &str,
        range: RangeInclusive<T>,
    ) -> Result<Option<T>, Fault> {
        match self.take(name)? {
            Some(value) if !range.contains(&value) => Err(self
                .invalid(name, format_args!("must be between {:?} and {:?}, got {value}", range.start(), range.end()))),
            value => Ok(value),
        }
    }

    pub fn require<T: DeserializeOwned>(&mut self, name: &str) -> Result<T, Fault> {
        self.take(name)?.ok_or_else(|| self.invalid(name, "is required"))
    }

    pub fn object(&mut self, name: &str) -> Result<Option<Self>, Fault> {
        self.values.swap_remove(name).map(|value| self.nested(name, value)).transpose()
    }

    pub fn require_object(&mut self, name: &str) -> Result<Self, Fault> {
        self.object(name)?.ok_or_else(|| self.invalid(name, "is required"))
    }

    /// Moves the fields whose name starts with `start` into an object of their own.
    pub fn split_off(&mut self, start: &str) -> Self {
        let (named, rest): (Map<_, _>, _) =
            std::mem::take(&mut self.values).into_iter().partition(|(name, _)| name.starts_with(start));
        self.values = rest;
        let values = named.into_iter().map(|(name, value)| (name[start.len()..].into(), value)).collect();
        Self { prefix: format!("{}{start}", self.prefix), values, breach: None }
    }

    pub fn names(&self) -> Vec<String> {
        self.values.keys().cloned().collect()
    }

    /// Accepts fields that only label a request.
    pub fn skip(&mut self, names: &[&str]) {
        self.values.retain(|name, _| !names.contains(&name.as_str()));
    }

    /// Accepts an option that is not supported, if it asks for what happens anyway.
    pub fn allow(&mut self, name: &str, neutral: &[Value]) -> Result<(), Fault> {
        match self.values.swap_remove(name) {
            Some(value) if !neutral.contains(&value) => {
                Err(self.invalid(name, format_args!("is not supported, except as {}", neutral[0])))
            }
            _ => Ok(()),
        }
    }

    pub fn finish(self) -> Result<(), Fault> {
        match (self.values.keys().min(), &self.breach) {
            (Some(name), _) => Err(self.invalid(name, "is not a supported field")),
            (None, Some(Breach { path, problem })) => {
                let problem = if problem == UNDECLARED { "has no effect on this endpoint" } else { problem };
                Err(self.invalid(path.strip_prefix('.').unwrap_or("body"), problem))
            }
            (None, None) => Ok(()),
        }
    }
}
