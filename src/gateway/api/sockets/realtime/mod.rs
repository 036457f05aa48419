//! `/v1/realtime`: OpenAI's Realtime API, on top of chat and transcription requests.

mod codec;
mod commands;
mod detector;
mod guesses;
mod hearing;
mod history;
mod item;
mod listener;
mod request;
mod response;
mod session;
mod settings;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::time::Instant;

use actix_web::web::{Data, Payload, Query, ReqData};
use actix_web::{HttpRequest, HttpResponse};
use models::Actor;
use plane::Fault;
use serde::Deserialize;
use serde_json::{Map, Value};

use super::connection::{accept, check};
use crate::gateway::api::{ApiError, transcriptions};
use crate::gateway::{Gateway, Origin};
use request::Request;
use session::Session;
use settings::Settings;

type Outbox = super::Outbox<Request>;

/// Mono, at 16 kHz.
type Sound = Arc<[f32]>;

/// What a pipeline does with the user's speech.
#[derive(Clone, Copy, PartialEq)]
pub enum Ears {
    /// It is transcribed, and the history keeps the words.
    Words,
    /// The history keeps it, and the thinker hears it.
    Sound,
    None,
}

#[derive(Clone, Copy)]
pub struct Abilities {
    ears: Ears,
    speaks: bool,
    /// The limit of a reply for which the client sets none.
    max_tokens: u32,
}

#[derive(Deserialize)]
struct Address {
    model: Option<String>,
    intent: Option<String>,
}

pub async fn handle(
    gateway: Data<Gateway>,
    origin: ReqData<Origin>,
    request: HttpRequest,
    body: Payload,
) -> Result<HttpResponse, ApiError> {
    let query = Query::<Address>::from_query(request.query_string()).map_err(|error| Fault::invalid("query", error))?;
    let (Address { model, intent }, pipeline) = (query.into_inner(), &gateway.pipeline);
    let thinker = pipeline.stages.iter().find(|stage| stage.actor == Actor::Thinker);
    let ears = match transcriptions::listener(&gateway, "").await {
        // Only a replica can say which kind of encoder it is.
        Ok(stage) if gateway.missing_stages().await.contains(&stage.name.as_str()) => {
            Err(Fault::unavailable(&stage.name, "has no ready replica"))?
        }
        Ok(_) => Ears::Words,
        Err(_) if thinker.and_then(|thinker| pipeline.encoder_of(thinker)).is_some() => Ears::Sound,
        Err(_) => Ears::None,
    };
    let routes = pipeline.routes(Actor::Thinker, Actor::Materializer);
    let abilities = Abilities {
        ears,
        speaks: routes.iter().flatten().any(|stage| stage.actor == Actor::Talker),
        max_tokens: thinker.and_then(|thinker| thinker.settings.sampling.max_tokens).unwrap_or(2048),
    };
    let mut settings = Settings::new(model.unwrap_or_else(|| pipeline.config.name.clone()), abilities);
    match intent.as_deref() {
        None => {}
        Some("transcription") => settings.only_transcribe(),
        Some(other) => Err(Fault::invalid("intent", format_args!("must be transcription or left out, got {other:?}")))?,
    }
    check(&gateway, settings.trials(abilities)).await?;
    accept(gateway, &request, body, Session::new(Instant::now(), *origin, abilities, settings))
}

fn new_id(kind: &str) -> String {
    format!("{kind}_{:016x}", rand::random::<u64>())
}

/// The fields of all these objects.
fn joined<const N: usize>(objects: [Value; N]) -> Value {
    let fields = |object| if let Value::Object(fields) = object { fields } else { Map::new() };
    Value::Object(objects.into_iter().flat_map(fields).collect())
}

impl Outbox {
    fn event(&mut self, kind: &str, fields: Value) {
        self.json(&joined([serde_json::json!({"type": kind, "event_id": new_id("event")}), fields]));
    }
}
