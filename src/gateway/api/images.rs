//! `POST /v1/images/generations`: an image is a clip of one frame.

use actix_web::web::{Data, Payload, ReqData};
use actix_web::{HttpRequest, HttpResponse};
use base64::prelude::*;
use futures_util::future::try_join_all;
use plane::{ClipFile, Fault};
use serde_json::json;

use super::contract::requests;
use super::videos::Request;
use super::{ApiError, Fields, body, unix_time};
use crate::gateway::{Gateway, Origin};

pub const MAX_IMAGES: i64 = 10;

/// The format's name too.
pub fn read_format(fields: &mut Fields) -> Result<(ClipFile, &'static str), Fault> {
    let format = match fields.take::<String>("output_format")?.as_deref() {
        None | Some("png") => (ClipFile::Png, "png"),
        Some("webp") => (ClipFile::Webp, "webp"),
        Some("jpeg" | "jpg") => {
            (ClipFile::Jpeg { quality: fields.within("output_compression", 0..=100)?.unwrap_or(100).max(1) }, "jpeg")
        }
        Some(other) => {
            return Err(fields.invalid("output_format", format_args!("must be png, jpeg or webp, got {other:?}")));
        }
    };
    // The other two are lossless.
    fields.allow("output_compression", &[json!(100)]).map(|()| format)
}

pub async fn handle(
    gateway: Data<Gateway>,
    origin: ReqData<Origin>,
    http: HttpRequest,
    body: Payload,
) -> Result<HttpResponse, ApiError> {
    let mut fields = body::json(&http, body, &requests::IMAGE).await?;
    let ((file, format), count) = (read_format(&mut fields)?, fields.within("n", 1..=MAX_IMAGES)?.unwrap_or(1));
    let as_file =
        match fields.take::<String>("response_format")?.as_deref() {
            None | Some("b64_json") => false,
            Some("file") if count == 1 => true,
            Some(other) => Err(fields
                .invalid("response_format", format_args!("must be b64_json, or file for one image; got {other:?}")))?,
        };
    fields.allow("stream", &[json!(false)])?;
    fields.allow("quality", &[json!("auto"), json!("standard")])?;
    fields.allow("background", &[json!("auto"), json!("opaque")])?;
    let Request { itinerary, description, .. } = Request::read(&gateway, fields, file).await?;
    // Each is a request of its own, with the next seed.
    let generate = async |index: i64| {
        let mut itinerary = itinerary.clone();
        itinerary
            .iter_mut()
            .flat_map(|leg| &mut leg.job.sampling.seed)
            .for_each(|seed| *seed = seed.wrapping_add(index));
        let mut reply = gateway.open(if index == 0 { *origin } else { origin.sibling() }, itinerary).await?;
        reply.collect(|_| Ok(())).await.map(|(_, image, _)| (image, reply.progress))
    };
    let mut images = try_join_all((0..count).map(generate)).await?;
    if as_file {
        return Ok(HttpResponse::Ok().content_type(format!("image/{format}")).body(images.remove(0).0));
    }
    let data: Vec<_> = images.iter().map(|(image, _)| json!({"b64_json": BASE64_STANDARD.encode(image)})).collect();
    Ok(HttpResponse::Ok().json(json!({
        "created": unix_time(), "data": data, "output_format": format, "size": description.dimensions(),
        "prompt_truncated": images[0].1.prompt_cut, "preset": description.preset,
        "skipped_steps": images.iter().map(|(_, progress)| progress.skipped_steps).max(),
    })))
}
