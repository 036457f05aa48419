//! `POST /v1/audio/speech`

use actix_web::web::{Data, Payload, ReqData};
use actix_web::{HttpRequest, HttpResponse};
use base64::prelude::*;
use media::AudioFormat;
use models::Actor;
use plane::{Fault, Input, Itinerary};
use serde_json::{Value, json};

use super::contract::requests;
use super::plan::{Branch, Plan};
use super::streaming::{event_stream, file_bytes, respond, server_sent_event};
use super::{ApiError, Fields, body};
use crate::gateway::{Event, Gateway, Origin};

pub const MAX_CHARACTERS: usize = 4096;

pub struct Request {
    pub itinerary: Itinerary,
    format: AudioFormat,
    as_events: bool,
    /// Only a file that is held back to its end can have its length in its header.
    whole: bool,
}

impl Request {
    pub async fn read(gateway: &Gateway, mut fields: Fields) -> Result<Self, ApiError> {
        let mut plan = Plan::new(gateway, &mut fields, Actor::Talker, &[Branch::Speech], "model")?;
        let input: String = fields.require("input")?;
        match input.chars().count() {
            _ if input.trim().is_empty() => Err(fields.invalid("input", "must not be blank"))?,
            length if length > MAX_CHARACTERS => {
                Err(fields
                    .invalid("input", format_args!("must have at most {MAX_CHARACTERS} characters, got {length}")))?
            }
            _ => {}
        }
        let as_events = match fields.take::<String>("stream_format")?.as_deref() {
            None | Some("audio") => false,
            Some("sse") => true,
            Some(other) => Err(fields.invalid("stream_format", format_args!("must be audio or sse, got {other:?}")))?,
        };
        let whole = fields.take("stream")? == Some(false) && !as_events;
        let format = plan.read_speech(&mut fields, ("response_format", "mp3")).await?;
        fields.finish()?;
        Ok(Self { itinerary: plan.itinerary(Input::Text(input)), format, as_events, whole })
    }
}

pub async fn handle(
    gateway: Data<Gateway>,
    origin: ReqData<Origin>,
    http: HttpRequest,
    body: Payload,
) -> Result<HttpResponse, ApiError> {
    let fields = body::json(&http, body, &requests::SPEECH).await?;
    let Request { itinerary, format, as_events, whole } = Request::read(&gateway, fields).await?;
    let has_own_limit = itinerary[0].job.sampling.max_tokens.is_some();
    let mut reply = gateway.open(*origin, itinerary).await?;
    if as_events {
        let on_fault =
            |error: ApiError| Ok(server_sent_event(json!({"type": "speech.audio.error", "error": error.to_json()})));
        return Ok(respond(
            event_stream(),
            reply,
            |event| to_json(event).map(server_sent_event).unwrap_or_default(),
            on_fault,
        ));
    }
    if !has_own_limit {
        reply.fail_if_cut(Fault::internal("the talker did not end, and was cut at its cap"));
    }
    let mut response = HttpResponse::Ok();
    response.content_type(format.content_type());
    if whole {
        let (_, mut file, _) = reply.collect(|_| Ok(())).await?;
        format.seal(&mut file);
        return Ok(response.body(file));
    }
    Ok(respond(response, reply, file_bytes, Err))
}

fn to_json(event: Event) -> Option<Value> {
    match event {
        Event::Text(_) | Event::Mark(_) | Event::Progress(_) => None,
        Event::File(bytes) => Some(json!({"type": "speech.audio.delta", "audio": BASE64_STANDARD.encode(bytes)})),
        Event::Done(ending) => {
            let (input, output) = (ending.input_tokens, ending.output_tokens);
            let usage = json!({"input_tokens": input, "output_tokens": output, "total_tokens": input + output});
            Some(json!({"type": "speech.audio.done", "usage": usage, "finish_reason": ending.finish}))
        }
    }
}
