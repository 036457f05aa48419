//! Takes a request's body within its limits of size, time and memory.

use std::fmt::Display;
use std::time::Duration;

use actix_multipart::{Multipart, MultipartError};
use actix_web::http::StatusCode;
use actix_web::http::header::CONTENT_LENGTH;
use actix_web::web::{self, Data, Payload};
use actix_web::{HttpMessage, HttpRequest};
use bytes::Bytes;
use futures_util::{TryStreamExt, stream};
use plane::Fault;
use serde_json::Value;
use tokio::time::{Instant, timeout_at};

use super::memory::Share;
use super::{ApiError, Fields};
use crate::gateway::Gateway;
use crate::pipeline::Config;

pub const MAX_BODY_BYTES: usize = 2 << 20;
/// More text than this is parsed on a thread that serves nothing else.
pub const LIGHT_BYTES: usize = 32 << 10;
/// A value of two bytes takes [`VALUE_BYTES`] once it is parsed, so a limit on bytes is not enough.
const MAX_VALUES: usize = 250_000;
const VALUE_BYTES: usize = 256;
const MIN_BYTES_PER_SECOND: f64 = 8192.0;

/// A body may pause for `idle_seconds`, and fall that far behind [`MIN_BYTES_PER_SECOND`].
pub struct Pace {
    slack: Duration,
    deadline: Instant,
}

impl Pace {
    pub fn new(config: &Config) -> Self {
        let slack = Duration::from_secs(config.idle_seconds.get().into());
        Self { slack, deadline: Instant::now() + slack }
    }

    pub async fn wait<T>(&self, next: impl Future<Output = T>) -> Result<T, ApiError> {
        timeout_at(self.deadline, next).await.map_err(|_| {
            let message = format!("the body stalled, or fell {:?} behind {MIN_BYTES_PER_SECOND} bytes/s", self.slack);
            ApiError::new(StatusCode::REQUEST_TIMEOUT, "body_timeout", message)
        })
    }

    pub fn count(&mut self, bytes: usize) {
        let earned = Duration::from_secs_f64(bytes as f64 / MIN_BYTES_PER_SECOND);
        self.deadline = (self.deadline + earned).min(Instant::now() + self.slack);
    }
}

fn unreadable(problem: impl Display) -> ApiError {
    ApiError::new(StatusCode::BAD_REQUEST, "invalid_json", format!("the body is not JSON: {problem}"))
}

pub fn broken_form(error: MultipartError) -> ApiError {
    ApiError::new(StatusCode::BAD_REQUEST, "invalid_form", format!("the body is not a multipart form: {error}"))
}

pub fn declared_length(request: &HttpRequest) -> Option<usize> {
    request.headers().get(CONTENT_LENGTH)?.to_str().ok()?.parse().ok()
}

/// About how many values the text holds, found without building any.
pub fn count_values(json: &[u8]) -> Result<usize, Fault> {
    let (mut count, mut quoted, mut bytes) = (0, false, json.iter());
    while let Some(byte) = bytes.next() {
        match byte {
            b'"' => quoted = !quoted,
            b'\\' => drop(bytes.next()),
            b',' | b'[' | b'{' if !quoted => count += 1,
            _ => {}
        }
    }
    let refusal = || Fault::invalid("body", format_args!("must have at most {MAX_VALUES} JSON values, got {count}"));
    Some(count).filter(|&count| count <= MAX_VALUES).ok_or_else(refusal)
}

async fn read(request: &HttpRequest, mut body: Payload, limit: usize) -> Result<(Vec<u8>, Share), ApiError> {
    let config = &request.app_data::<Data<Gateway>>().expect("the app has its gateway").pipeline.config;
    let (mut bytes, mut share, mut pace) = (Vec::new(), Share::new(config), Pace::new(config));
    let mut length = declared_length(request).unwrap_or(0);
    while length <= limit {
        let Some(piece) = pace.wait(body.try_next()).await?.map_err(unreadable)? else { return Ok((bytes, share)) };
        // Its strings are copied as it is parsed.
        share.grow(2 * piece.len())?;
        pace.count(piece.len());
        bytes.extend_from_slice(&piece);
        length = bytes.len();
    }
    let message = format!("the body is over the limit of {limit} bytes");
    Err(ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, "body_too_large", message))
}

/// What is parsed stays counted for as long as the request lasts.
async fn parse(
    request: &HttpRequest,
    (bytes, mut share): (Vec<u8>, Share),
    work: impl FnOnce(Bytes, &mut Share) -> Result<Fields, ApiError> + Send + 'static,
) -> Result<Fields, ApiError> {
    let is_light = bytes.len() <= LIGHT_BYTES;
    let work = move || work(bytes.into(), &mut share).map(|fields| (fields, share));
    let (fields, share) = if is_light { work() } else { web::block(work).await.map_err(Fault::internal)? }?;
    request.extensions_mut().insert(share);
    Ok(fields)
}

pub async fn json(request: &HttpRequest, body: Payload, shape: &'static Value) -> Result<Fields, ApiError> {
    json_up_to(request, body, shape, MAX_BODY_BYTES).await
}

pub async fn json_up_to(
    request: &HttpRequest,
    body: Payload,
    shape: &'static Value,
    limit: usize,
) -> Result<Fields, ApiError> {
    let work = |bytes: Bytes, share: &mut Share| {
        share.grow(count_values(&bytes)? * VALUE_BYTES)?;
        let text = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes);
        Ok(Fields::new(serde_json::from_slice(text).map_err(unreadable)?)?.declared_as(shape))
    };
    parse(request, read(request, body, limit).await?, work).await
}

/// A form's values are read as JSON, except those of the `texts`.
pub async fn json_or_form(
    request: &HttpRequest,
    body: Payload,
    shape: &'static Value,
    texts: &'static [&str],
) -> Result<Fields, ApiError> {
    if !request.content_type().eq_ignore_ascii_case("multipart/form-data") {
        return json(request, body, shape).await;
    }
    let headers = request.headers().clone();
    let work = move |bytes: Bytes, share: &mut Share| {
        let (mut form, mut fields) = (Multipart::new(&headers, stream::iter([Ok(bytes)])), Fields::default());
        // All of it is here, so nothing waits.
        futures_executor::block_on(async {
            while let Some(field) = form.try_next().await.map_err(broken_form)? {
                let name = field.name().unwrap_or_default().to_owned();
                let value = field.try_collect::<Vec<_>>().await.map_err(broken_form)?.concat();
                share.grow((1 + count_values(&value)?) * VALUE_BYTES)?;
                fields.add_form_value(name, value, texts)?;
            }
            Ok(fields.declared_as(shape))
        })
    };
    parse(request, read(request, body, MAX_BODY_BYTES).await?, work).await
}
