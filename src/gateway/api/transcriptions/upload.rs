//! Takes a form whose file may be far too large for memory.

use std::io::Write;

use actix_multipart::Multipart;
use actix_web::http::StatusCode;
use actix_web::{HttpRequest, web};
use futures_util::TryStreamExt;
use plane::Fault;
use tempfile::NamedTempFile;
use tokio::sync::{Semaphore, SemaphorePermit};

use crate::gateway::api::body::{Pace, broken_form, declared_length};
use crate::gateway::api::contract::requests;
use crate::gateway::api::{ApiError, Fields};
use crate::pipeline::Config;

const MAX_FILE_BYTES: usize = 2 << 30;
/// Of all the other fields together.
const MAX_TEXT_BYTES: usize = 64 << 10;
const TEXTS: [&str; 5] = ["model", "language", "prompt", "response_format", "stream"];

/// The disk that all uploads may take. Each takes a share at least, so this bounds their number too.
static DISK: Semaphore = Semaphore::const_new(DISK_BYTES / SHARE_BYTES);
const DISK_BYTES: usize = 4 << 30;
const SHARE_BYTES: usize = 32 << 20;

pub struct Upload {
    pub file: NamedTempFile,
    pub disk: SemaphorePermit<'static>,
}

pub async fn receive(request: &HttpRequest, body: web::Payload, config: &Config) -> Result<(Fields, Upload), ApiError> {
    let too_large = |name: &str, limit: usize| {
        let message = format!("`{name}` takes the form over its limit of {limit} bytes");
        ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, "body_too_large", message).with_param(name)
    };
    if declared_length(request) > Some(MAX_FILE_BYTES + MAX_TEXT_BYTES) {
        return Err(too_large("file", MAX_FILE_BYTES));
    }
    let full = |_| {
        let limits = format!("{} files or {DISK_BYTES} bytes", DISK_BYTES / SHARE_BYTES);
        Fault::full(format_args!("uploads are at their limit of {limits}"))
    };
    let share = || DISK.try_acquire().map_err(full);
    let (mut disk, mut file, mut fields) = (share()?, None, Fields::default());
    let (mut form, mut pace) = (Multipart::new(request.headers(), body), Pace::new(config));
    let (mut file_bytes, mut text_bytes) = (0, 0);
    while let Some(mut field) = pace.wait(form.try_next()).await?.map_err(broken_form)? {
        let (name, mut text) = (field.name().unwrap_or_default().to_owned(), Vec::new());
        if name == "file" && file.replace(NamedTempFile::new().map_err(Fault::internal)?).is_some() {
            Err(Fault::invalid("file", "must be given once"))?;
        }
        text_bytes += name.len() + 64;
        while text_bytes <= MAX_TEXT_BYTES
            && let Some(bytes) = pace.wait(field.try_next()).await?.map_err(broken_form)?
        {
            pace.count(bytes.len());
            let Some(file) = file.as_mut().filter(|_| name == "file") else {
                text_bytes += bytes.len();
                text.extend(bytes);
                continue;
            };
            file_bytes += bytes.len();
            if file_bytes > MAX_FILE_BYTES {
                return Err(too_large("file", MAX_FILE_BYTES));
            } else if file_bytes > disk.num_permits() * SHARE_BYTES {
                disk.merge(share()?);
            }
            file.write_all(&bytes)
                .map_err(|error| Fault::internal(format_args!("cannot store the upload: {error}")))?;
        }
        if text_bytes > MAX_TEXT_BYTES {
            return Err(too_large(&name, MAX_TEXT_BYTES));
        } else if name != "file" {
            fields.add_form_value(name, text, &TEXTS)?;
        }
    }
    let file = file.ok_or_else(|| Fault::invalid("file", "is required"))?;
    // The declaration requires a file.
    fields.add_form_value("file".into(), Vec::new(), &[])?;
    fields = fields.declared_as(&requests::TRANSCRIPTION);
    fields.skip(&["file"]);
    Ok((fields, Upload { file, disk }))
}
