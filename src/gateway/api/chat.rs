//! `POST /v1/chat/completions`

use actix_web::web::{Data, Payload, ReqData};
use actix_web::{HttpRequest, HttpResponse};
use media::AudioFormat;
use models::Actor;
use plane::{ClipFile, Fault, FaultKind, Input, Itinerary};
use serde_json::{Value, json};

use super::body::{self, MAX_BODY_BYTES};
use super::clip::Description;
use super::completion::Completion;
use super::contract::requests;
use super::messages::Messages;
use super::plan::{Branch, Plan};
use super::streaming::{event_stream, respond, server_sent_event};
use super::tools::read_tools;
use super::{ApiError, Fields};
use crate::gateway::{Gateway, Origin};

const MAX_BODY_BYTES_WITH_MEDIA: usize = 64 << 20;

pub struct Request {
    pub itinerary: Itinerary,
    model: String,
    format: Option<AudioFormat>,
    pub video: Option<Description>,
    stream: bool,
    include_usage: bool,
}

impl Request {
    pub async fn read(gateway: &Gateway, mut fields: Fields) -> Result<Self, ApiError> {
        let modalities: Vec<String> = fields.take("modalities")?.unwrap_or_default();
        if let Some(other) = modalities.iter().find(|name| !matches!(name.as_str(), "text" | "audio" | "video")) {
            Err(fields.invalid("modalities", format_args!("may hold text, audio and video, got {other:?}")))?;
        }
        let [spoken, filmed] = ["audio", "video"].map(|wanted| modalities.iter().any(|name| name == wanted));
        let (branches, param): (&[_], _) = match (spoken, filmed) {
            (false, false) => (&[Branch::Text], "model"),
            (true, false) => (&[Branch::Speech], "modalities"),
            (false, true) => (&[Branch::Pictures], "modalities"),
            (true, true) => (&[Branch::Speech, Branch::Pictures], "modalities"),
        };
        let mut plan = Plan::new(gateway, &mut fields, Actor::Thinker, branches, param)?;
        let messages = Messages::read(&mut fields, plan.encoder().is_some())?;
        let tools = read_tools(&mut fields)?;
        if filmed && !tools.offered().is_empty() {
            Err(fields.invalid("tools", "cannot go with video, since a call leaves nothing to film"))?;
        }
        let format = match (spoken, fields.object("audio")?) {
            (false, None) => None,
            (false, Some(_)) => Err(fields.invalid("audio", "has no effect unless `modalities` holds audio"))?,
            (true, audio) => {
                let mut audio = audio.unwrap_or_default();
                if filmed {
                    // The speech is a track of the MP4.
                    audio.allow("format", &[json!("aac")])?;
                }
                let format = plan.read_speech(&mut audio, ("format", "wav")).await?;
                plan.read_voice(&mut fields).await?;
                audio.finish().map(|()| (!filmed).then_some(format))?
            }
        };
        let video = match (filmed, fields.object("video")?) {
            (false, None) => None,
            (false, Some(_)) => Err(fields.invalid("video", "has no effect unless `modalities` holds video"))?,
            (true, video) => {
                let mut video = video.unwrap_or_default();
                let description = plan.read_clip(&mut video, ClipFile::Mp4, spoken).await.map_err(in_video)?;
                video.finish().map(|()| Some(description))?
            }
        };
        let mut stream_options = fields.object("stream_options")?.unwrap_or_default();
        let (stream, include_usage) =
            (fields.take("stream")?.unwrap_or(false), stream_options.take("include_usage")?.unwrap_or(false));
        stream_options.allow("include_obfuscation", &[json!(false), json!(true)])?;
        stream_options.finish()?;
        allow_neutral_options(&mut fields)?;
        fields.finish()?;
        let (turns, media) = messages.decode(&gateway.pipeline.config).await?;
        let (model, mut itinerary) = (plan.model.clone(), plan.chat_itinerary(turns, media));
        if let Some(thinker) = itinerary.iter_mut().find(|leg| matches!(leg.job.input, Input::Chat(_))) {
            thinker.job.tools = tools;
        }
        Ok(Self { itinerary, model, format, video, stream, include_usage })
    }
}

/// A stage names a clip's fields as `/v1/videos` has them.
fn in_video(fault: Fault) -> Fault {
    let fields = &requests::CHAT["properties"]["video"]["properties"];
    match &fault.kind {
        FaultKind::Invalid { param } if fields.get(param).is_some() => fault.inside("video"),
        _ => fault,
    }
}

fn allow_neutral_options(fields: &mut Fields) -> Result<(), Fault> {
    // These bear on billing, storage and speed at OpenAI, and on nothing in the reply.
    fields.skip(&["store", "service_tier", "prediction", "prompt_cache_retention", "prompt_cache_options"]);
    let options: [(&str, &[Value]); 7] = [
        ("n", &[json!(1)]),
        ("logprobs", &[json!(false)]),
        ("top_logprobs", &[json!(0)]),
        ("logit_bias", &[json!({})]),
        ("response_format", &[json!({"type": "text"})]),
        ("functions", &[json!([])]),
        ("verbosity", &[json!("medium")]),
    ];
    options.into_iter().try_for_each(|(name, neutral)| fields.allow(name, neutral))
}

pub async fn handle(
    gateway: Data<Gateway>,
    origin: ReqData<Origin>,
    http: HttpRequest,
    body: Payload,
) -> Result<HttpResponse, ApiError> {
    let mut thinkers = gateway.pipeline.stages.iter().filter(|stage| stage.actor == Actor::Thinker);
    let takes_media = thinkers.any(|thinker| gateway.pipeline.encoder_of(thinker).is_some());
    let limit = if takes_media { MAX_BODY_BYTES_WITH_MEDIA } else { MAX_BODY_BYTES };
    let Request { itinerary, model, format, video, stream, include_usage } =
        Request::read(&gateway, body::json_up_to(&http, body, &requests::CHAT, limit).await?).await?;
    let reply = gateway.open(*origin, itinerary).await.map_err(in_video)?;
    let mut completion = Completion::new(origin.id(), model, format, video, include_usage);
    if stream {
        let on_fault = |error: ApiError| Ok(server_sent_event(json!({"error": error.to_json()})));
        return Ok(respond(event_stream(), reply, move |event| completion.chunks(event), on_fault));
    }
    Ok(HttpResponse::Ok().json(completion.whole(reply).await?))
}
