//! `/v1/videos`: jobs, and `POST /v1/videos/sync`

use std::io::Read;

use actix_web::http::StatusCode;
use actix_web::web::{self, Data, Json, Path, Payload, Query, ReqData};
use actix_web::{HttpRequest, HttpResponse};
use bytes::Bytes;
use futures_util::stream::try_unfold;
use models::Actor;
use plane::{ClipFile, Fault, Input, Itinerary};
use serde_json::{Value, json};

use super::clip::{Description, read_prompt};
use super::contract::requests;
use super::plan::{Branch, Plan};
use super::streaming::{file_bytes, respond};
use super::{ApiError, Fields, body};
use crate::gateway::jobs::{Job, Outcome};
use crate::gateway::{Gateway, Origin};

const FORM_TEXTS: [&str; 4] = ["prompt", "negative_prompt", "model", "size"];
pub const MAX_LISTED: usize = 100;
const READ_BYTES: u64 = 256 << 10;

pub struct Request {
    pub itinerary: Itinerary,
    pub description: Description,
    model: String,
    prompt: String,
}

impl Request {
    pub async fn read(gateway: &Gateway, mut fields: Fields, file: ClipFile) -> Result<Self, ApiError> {
        let mut plan = Plan::new(gateway, &mut fields, Actor::Encoder, &[Branch::Pictures], "model")?;
        let (prompt, description) = (read_prompt(&mut fields)?, plan.read_clip(&mut fields, file, false).await?);
        fields.finish()?;
        let model = plan.model.clone();
        Ok(Self { itinerary: plan.itinerary(Input::Text(prompt.clone())), description, model, prompt })
    }
}

pub async fn sync(
    gateway: Data<Gateway>,
    origin: ReqData<Origin>,
    http: HttpRequest,
    body: Payload,
) -> Result<HttpResponse, ApiError> {
    let mut fields = body::json_or_form(&http, body, &requests::VIDEO, &FORM_TEXTS).await?;
    let (file, content_type) = match fields.take::<String>("response_format")?.as_deref() {
        None | Some("mp4") => (ClipFile::Mp4, "video/mp4"),
        Some("npy") => (ClipFile::Npy, "application/x-npy"),
        Some("npy_f32") => (ClipFile::NpyF32, "application/x-npy"),
        Some(other) => {
            Err(fields.invalid("response_format", format_args!("must be mp4, npy or npy_f32, got {other:?}")))?
        }
    };
    let Request { itinerary, description, .. } = Request::read(&gateway, fields, file).await?;
    let mut reply = gateway.open(*origin, itinerary).await?;
    reply.await_file().await?;
    let mut response = HttpResponse::Ok();
    response.content_type(content_type).insert_header(("x-video", description.to_json(reply.progress).to_string()));
    Ok(respond(response, reply, file_bytes, Err))
}

pub async fn create(
    gateway: Data<Gateway>,
    origin: ReqData<Origin>,
    http: HttpRequest,
    body: Payload,
) -> Result<Json<Value>, ApiError> {
    let mut fields = body::json_or_form(&http, body, &requests::VIDEO_JOB, &FORM_TEXTS).await?;
    fields.allow("response_format", &[json!("mp4")])?;
    let Request { itinerary, description, model, prompt } = Request::read(&gateway, fields, ClipFile::Mp4).await?;
    let (reply, id) = (gateway.open(*origin, itinerary).await?, format!("video_{}", origin.id()));
    let mut facts = description.to_json(reply.progress);
    (facts["model"], facts["prompt"]) = (model.into(), prompt.into());
    gateway.jobs.start(&id, facts, reply).map_err(Fault::internal)?;
    retrieve(gateway, id.into()).await
}

fn describe(job: &Job) -> Value {
    let (status, progress, error) = match &job.outcome {
        None => (if job.progress.has_begun { "in_progress" } else { "queued" }, job.progress.percent, None),
        Some(Outcome { file: Ok(_), .. }) => ("completed", 100, None),
        Some(Outcome { file: Err(fault), .. }) => {
            ("failed", job.progress.percent, Some(ApiError::from(fault.clone()).to_json()))
        }
    };
    let mut described = job.facts.clone();
    let state = [
        ("id", json!(job.id)),
        ("object", json!("video")),
        ("status", json!(status)),
        ("progress", json!(progress)),
        ("prompt_truncated", json!(job.progress.prompt_cut)),
        ("skipped_steps", json!(job.progress.skipped_steps)),
        ("error", json!(error)),
        ("created_at", json!(job.created_at)),
        ("completed_at", json!(job.outcome.as_ref().map(|outcome| outcome.at))),
        ("expires_at", json!(job.outcome.as_ref().map(|outcome| outcome.expires_at))),
    ];
    state.into_iter().for_each(|(name, value)| described[name] = value);
    described
}

fn unknown(id: &str) -> ApiError {
    ApiError::new(StatusCode::NOT_FOUND, "video_not_found", format!("there is no video {id:?}; it may have expired"))
}

/// Its values are read as a form's are.
fn query(http: &HttpRequest, shape: &Value) -> Result<Fields, Fault> {
    let (pairs, mut fields) = (Query::<Vec<(String, String)>>::from_query(http.query_string()), Fields::default());
    for (name, value) in pairs.map_err(|error| Fault::invalid("query", format_args!("is wrong: {error}")))?.0 {
        fields.add_form_value(name, value.into(), &["order", "after", "variant"])?;
    }
    Ok(fields.declared_as(shape))
}

pub async fn retrieve(gateway: Data<Gateway>, id: Path<String>) -> Result<Json<Value>, ApiError> {
    gateway.jobs.find(&id, describe).map(Json).ok_or_else(|| unknown(&id))
}

pub async fn delete(gateway: Data<Gateway>, id: Path<String>) -> Result<Json<Value>, ApiError> {
    let deleted = || Json(json!({"id": *id, "object": "video.deleted", "deleted": true}));
    gateway.jobs.remove(&id).then(deleted).ok_or_else(|| unknown(&id))
}

pub async fn list(gateway: Data<Gateway>, http: HttpRequest) -> Result<Json<Value>, ApiError> {
    let mut query = query(&http, &requests::VIDEO_LIST)?;
    let limit = query.within("limit", 0..=MAX_LISTED)?.unwrap_or(20);
    let mut ids = gateway.jobs.ids();
    match query.take::<String>("order")?.as_deref() {
        None | Some("desc") => ids.reverse(),
        Some("asc") => {}
        Some(other) => Err(query.invalid("order", format_args!("must be asc or desc, got {other:?}")))?,
    }
    if let Some(after) = query.take::<String>("after")? {
        let place = ids.iter().position(|id| *id == after).ok_or_else(|| query.invalid("after", "names no video"))?;
        ids.drain(..=place);
    }
    query.finish()?;
    let data: Vec<_> = ids.iter().take(limit).filter_map(|id| gateway.jobs.find(id, describe)).collect();
    let [first, last] = [data.first(), data.last()].map(|job| job.map(|job| &job["id"]));
    Ok(Json(json!({"object": "list", "data": data, "first_id": first, "last_id": last, "has_more": ids.len() > limit})))
}

pub async fn content(gateway: Data<Gateway>, id: Path<String>, http: HttpRequest) -> Result<HttpResponse, ApiError> {
    let mut query = query(&http, &requests::VIDEO_CONTENT)?;
    query.allow("variant", &[json!("video")]).and(query.finish())?;
    // Once it is open, the file outlasts its job's expiry.
    let open = |job: &Job| match job.outcome.as_ref().map(|outcome| &outcome.file) {
        None => Err(ApiError::new(StatusCode::NOT_FOUND, "video_not_ready", "the video is not finished".into())),
        Some(Err(fault)) => Err(ApiError::new(StatusCode::UNPROCESSABLE_ENTITY, "video_failed", fault.message.clone())),
        Some(Ok((path, bytes))) => Ok((std::fs::File::open(path).map_err(Fault::internal)?, *bytes)),
    };
    let (file, bytes) = gateway.jobs.find(&id, open).ok_or_else(|| unknown(&id))??;
    let pieces = try_unfold(file, async |file| {
        let read = move || {
            let mut piece = Vec::new();
            let size = (&file).take(READ_BYTES).read_to_end(&mut piece)?;
            std::io::Result::Ok((size > 0).then(|| (Bytes::from(piece), file)))
        };
        Ok::<_, actix_web::Error>(web::block(read).await??)
    });
    Ok(HttpResponse::Ok().content_type("video/mp4").no_chunking(bytes).streaming(pieces))
}
