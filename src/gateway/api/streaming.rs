//! Turns a reply into a response body, which is read only as fast as the client takes it.

use std::fmt::Display;

use actix_web::http::header::{CACHE_CONTROL, HeaderName};
use actix_web::{HttpResponse, HttpResponseBuilder};
use bytes::Bytes;
use futures_util::stream::unfold;

use super::ApiError;
use crate::gateway::{Event, Reply};

pub fn server_sent_event(data: impl Display) -> Bytes {
    format!("data: {data}\n\n").into()
}

pub fn event_stream() -> HttpResponseBuilder {
    let mut response = HttpResponse::Ok();
    response.content_type("text/event-stream").insert_header((CACHE_CONTROL, "no-cache"));
    response
}

pub fn file_bytes(event: Event) -> Bytes {
    if let Event::File(bytes) = event { bytes } else { Bytes::new() }
}

/// `on_fault` gives the body's last bytes, or an error that breaks the transfer. Either way the end is not clean.
pub fn respond(
    mut response: HttpResponseBuilder,
    reply: Reply,
    encode: impl FnMut(Event) -> Bytes + 'static,
    on_fault: fn(ApiError) -> Result<Bytes, ApiError>,
) -> HttpResponse {
    // Asks a proxy to pass each chunk on at once.
    response.insert_header((HeaderName::from_static("x-accel-buffering"), "no"));
    response.streaming(unfold(Some((reply, encode)), move |state| async move {
        let (mut reply, mut encode) = state?;
        Some(match reply.next().await {
            Ok(events) => {
                let done = matches!(events.last(), Some(Event::Done(_)));
                let bytes = events.into_iter().map(&mut encode).collect::<Vec<_>>().concat();
                (Ok(bytes.into()), (!done).then_some((reply, encode)))
            }
            Err(fault) => {
                // The server writes out what it holds only while the body is pending, and a broken body drops it.
                tokio::task::yield_now().await;
                (on_fault(fault.into()), None)
            }
        })
    }))
}
