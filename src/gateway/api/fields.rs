//! Reads a JSON object field by field. Whatever is left at the end is refused, so no option is ignored silently.

use std::fmt::Display;
use std::ops::RangeInclusive;
use std::time::Duration;

use actix_multipart::{Multipart, MultipartError};
use actix_web::http::StatusCode;
use actix_web::{HttpMessage, HttpRequest, web};
use bytes::Bytes;
use futures_util::{TryStreamExt, stream};
use plane::Fault;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

use super::ApiError;

pub const MAX_BODY_BYTES: usize = 2 << 20;
pub const BODY_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct Fields {
    /// The path of this object in the request, as errors give it.
    prefix: String,
    values: Map<String, Value>,
}

fn unreadable(problem: &dyn Display) -> ApiError {
    ApiError::new(StatusCode::BAD_REQUEST, "invalid_json", format!("the body is not JSON: {problem}"))
}

pub fn broken_form(error: MultipartError) -> ApiError {
    ApiError::new(StatusCode::BAD_REQUEST, "invalid_form", format!("the body is not a multipart form: {error}"))
}

async fn read_body(body: web::Payload, limit: usize) -> Result<Bytes, ApiError> {
    let (late, large) = (
        format!("the body took over {BODY_TIMEOUT:?} to come"),
        format!("the body is over the limit of {limit} bytes"),
    );
    tokio::time::timeout(BODY_TIMEOUT, body.to_bytes_limited(limit))
        .await
        .map_err(|_| ApiError::new(StatusCode::REQUEST_TIMEOUT, "body_timeout", late))?
        .map_err(|_| ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, "body_too_large", large))?
        .map_err(|error| unreadable(&error))
}

impl Fields {
    pub async fn receive(body: web::Payload) -> Result<Self, ApiError> {
        Self::receive_up_to(body, MAX_BODY_BYTES).await
    }

    pub async fn receive_up_to(body: web::Payload, limit: usize) -> Result<Self, ApiError> {
        let bytes = read_body(body, limit).await?;
        let text = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes);
        Ok(Self::new(serde_json::from_slice(text).map_err(|error| unreadable(&error))?)?)
    }

    /// Takes a multipart form too. Its values are read as JSON, except those of the `texts`.
    pub async fn receive_form(request: &HttpRequest, body: web::Payload, texts: &[&str]) -> Result<Self, ApiError> {
        if !request.content_type().eq_ignore_ascii_case("multipart/form-data") {
            return Self::receive(body).await;
        }
        let bytes = read_body(body, MAX_BODY_BYTES).await?;
        let (mut form, mut fields) = (Multipart::new(request.headers(), stream::iter([Ok(bytes)])), Self::default());
        while let Some(field) = form.try_next().await.map_err(broken_form)? {
            let name = field.name().unwrap_or_default().to_owned();
            fields.add_form_value(name, field.try_collect::<Vec<_>>().await.map_err(broken_form)?.concat(), texts)?;
        }
        Ok(fields)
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
        Ok(Self { prefix: format!("{}{name}.", self.prefix), values })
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

    pub fn within<T: DeserializeOwned + PartialOrd + Display>(
        &mut self,
        name: &str,
        range: RangeInclusive<T>,
    ) -> Result<Option<T>, Fault> {
        match self.take(name)? {
            Some(value) if !range.contains(&value) => {
                Err(self
                    .invalid(name, format_args!("must be between {} and {}, got {value}", range.start(), range.end())))
            }
            value => Ok(value),
        }
    }

    pub fn require<T: DeserializeOwned>(&mut self, name: &str) -> Result<T, Fault> {
        self.take(name)?.ok_or_else(|| self.invalid(name, "is required"))
    }

    pub fn object(&mut self, name: &str) -> Result<Option<Self>, Fault> {
        self.values.swap_remove(name).map(|value| self.nested(name, value)).transpose()
    }

    /// Moves the fields whose name starts with `start` into an object of their own.
    pub fn split_off(&mut self, start: &str) -> Self {
        let (named, rest): (Map<_, _>, _) =
            std::mem::take(&mut self.values).into_iter().partition(|(name, _)| name.starts_with(start));
        self.values = rest;
        let values = named.into_iter().map(|(name, value)| (name[start.len()..].into(), value)).collect();
        Self { prefix: format!("{}{start}", self.prefix), values }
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
        self.values.keys().next().map_or(Ok(()), |name| Err(self.invalid(name, "is not a supported field")))
    }
}
