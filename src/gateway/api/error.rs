//! Errors, in OpenAI's shape.

use std::fmt;

use actix_web::http::{StatusCode, header};
use actix_web::{HttpResponse, ResponseError};
use plane::{Fault, FaultKind};
use serde_json::{Value, json};

/// An error may quote the request, but not megabytes of it.
const MAX_MESSAGE_BYTES: usize = 500;

#[derive(Debug)]
pub struct ApiError {
    status: StatusCode,
    code: &'static str,
    message: String,
    param: Option<String>,
}

impl ApiError {
    pub fn new(status: StatusCode, code: &'static str, message: String) -> Self {
        Self { status, code, message, param: None }
    }

    pub fn with_param(self, param: &str) -> Self {
        Self { param: Some(param.into()), ..self }
    }

    pub fn to_json(&self) -> Value {
        let kind = match self.status {
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            status if status.is_client_error() => "invalid_request_error",
            _ => "server_error",
        };
        json!({"message": shortened(&self.message), "type": kind, "param": self.param.as_deref().map(shortened), "code": self.code})
    }
}

/// Keeps both ends: the field is named at the start, and what it takes often at the end.
fn shortened(text: &str) -> String {
    if text.len() <= MAX_MESSAGE_BYTES {
        return text.into();
    }
    let (head, tail) =
        (text.floor_char_boundary(MAX_MESSAGE_BYTES / 2), text.ceil_char_boundary(text.len() - MAX_MESSAGE_BYTES / 2));
    format!("{}…{}", &text[..head], &text[tail..])
}

impl From<Fault> for ApiError {
    fn from(Fault { kind, message }: Fault) -> Self {
        let (status, code, param) = match kind {
            FaultKind::Invalid { param } => (StatusCode::BAD_REQUEST, "invalid_value", Some(param)),
            FaultKind::Busy { .. } => (StatusCode::TOO_MANY_REQUESTS, "stage_busy", None),
            FaultKind::Unavailable { .. } => (StatusCode::SERVICE_UNAVAILABLE, "stage_unavailable", None),
            FaultKind::ShuttingDown => (StatusCode::SERVICE_UNAVAILABLE, "shutting_down", None),
            FaultKind::Stalled => (StatusCode::REQUEST_TIMEOUT, "client_stalled", None),
            FaultKind::Internal => (StatusCode::INTERNAL_SERVER_ERROR, "internal_error", None),
        };
        Self { status, code, message, param }
    }
}

impl fmt::Display for ApiError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for ApiError {}

impl ResponseError for ApiError {
    fn status_code(&self) -> StatusCode {
        self.status
    }

    fn error_response(&self) -> HttpResponse {
        let mut response = HttpResponse::build(self.status);
        if matches!(self.status, StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE) {
            response.insert_header((header::RETRY_AFTER, 1));
        }
        response.json(json!({"error": self.to_json()}))
    }
}
