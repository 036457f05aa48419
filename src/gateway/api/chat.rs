//! `POST /v1/chat/completions`

use actix_web::HttpResponse;
use actix_web::web::{Data, Payload, ReqData};
use base64::prelude::*;
use bytes::Bytes;
use media::AudioFormat;
use models::Actor;
use plane::{ClipFile, Ending, Fault, Finish, Input, Itinerary, Mark, ToolCall};
use serde_json::{Value, json};

use super::clip::Description;
use super::fields::MAX_BODY_BYTES;
use super::messages::Messages;
use super::plan::{Branch, Plan};
use super::streaming::{event_stream, respond, server_sent_event};
use super::tools::read_tools;
use super::{ApiError, Fields, unix_time};
use crate::gateway::{Event, Gateway, Origin, Reply};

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
                let description = plan.read_clip(&mut video, ClipFile::Mp4, spoken).await?;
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
        let (turns, media) = messages.decode(&gateway.pipeline.config.media_hosts).await?;
        let (model, mut itinerary) = (plan.model.clone(), plan.chat_itinerary(turns, media));
        if let Some(thinker) = itinerary.iter_mut().find(|leg| matches!(leg.job.input, Input::Chat(_))) {
            thinker.job.tools = tools;
        }
        Ok(Self { itinerary, model, format, video, stream, include_usage })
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

pub async fn handle(gateway: Data<Gateway>, origin: ReqData<Origin>, body: Payload) -> Result<HttpResponse, ApiError> {
    let mut thinkers = gateway.pipeline.stages.iter().filter(|stage| stage.actor == Actor::Thinker);
    let takes_media = thinkers.any(|thinker| gateway.pipeline.encoder_of(thinker).is_some());
    let limit = if takes_media { MAX_BODY_BYTES_WITH_MEDIA } else { MAX_BODY_BYTES };
    let Request { itinerary, model, format, video, stream, include_usage } =
        Request::read(&gateway, Fields::receive_up_to(body, limit).await?).await?;
    let reply = gateway.open(*origin, itinerary).await?;
    let mut completion = Completion {
        id: origin.id(),
        created: unix_time(),
        model,
        format,
        video,
        include_usage,
        begun: false,
        calls: 0,
    };
    if stream {
        let on_fault = |error: ApiError| Ok(server_sent_event(json!({"error": error.to_json()})));
        return Ok(respond(event_stream(), reply, move |event| completion.chunk(event), on_fault));
    }
    Ok(HttpResponse::Ok().json(completion.whole(reply).await?))
}

struct Completion {
    id: String,
    created: u64,
    model: String,
    format: Option<AudioFormat>,
    video: Option<Description>,
    include_usage: bool,
    begun: bool,
    calls: usize,
}

impl Completion {
    fn wrap(&self, object: &str, choices: Value, usage: Option<Ending>) -> Value {
        let usage = usage.map(|Ending { input_tokens, output_tokens, .. }| {
            json!({"prompt_tokens": input_tokens, "completion_tokens": output_tokens, "total_tokens": input_tokens + output_tokens})
        });
        json!({"id": format!("chatcmpl-{}", self.id), "object": object, "created": self.created, "model": self.model, "choices": choices, "usage": usage})
    }

    /// Audio is not kept, so its id has expired from the start.
    fn audio(&self, bytes: &[u8], transcript: &str) -> Value {
        json!({"id": format!("audio-{}", self.id), "data": BASE64_STANDARD.encode(bytes), "transcript": transcript, "expires_at": self.created})
    }

    fn call(&mut self, ToolCall { name, arguments }: ToolCall) -> Value {
        self.calls += 1;
        let id = format!("call_{}_{}", self.id, self.calls);
        json!({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}})
    }

    fn finish_reason(&self, Ending { finish, .. }: Ending) -> Value {
        if finish == Finish::Stop && self.calls > 0 { json!("tool_calls") } else { json!(finish) }
    }

    async fn whole(&mut self, mut reply: Reply) -> Result<Value, Fault> {
        let (mut calls, mut discarded) = (Vec::new(), String::new());
        let note = |event: &Event| {
            match event {
                Event::Mark(Mark::Call(call)) => calls.push(self.call(call.clone())),
                Event::Mark(Mark::Discarded(text)) => discarded.push_str(text),
                _ => {}
            }
            Ok(())
        };
        let (text, mut file, ending) = reply.collect(note).await?;
        let content = (calls.is_empty() || !text.is_empty()).then_some(&text);
        let mut message = json!({"role": "assistant", "content": content, "refusal": null});
        if !calls.is_empty() {
            message["tool_calls"] = calls.into();
        }
        if !discarded.is_empty() {
            message["discarded_tool_call"] = discarded.into();
        }
        if let Some(format) = self.format {
            format.seal(&mut file);
            message["audio"] = self.audio(&file, &text);
        }
        if let Some(video) = &self.video {
            message["video"] = video.to_json(reply.progress.prompt_cut);
            message["video"]["data"] = BASE64_STANDARD.encode(&file).into();
        }
        let choice =
            json!({"index": 0, "message": message, "finish_reason": self.finish_reason(ending), "logprobs": null});
        Ok(self.wrap("chat.completion", json!([choice]), Some(ending)))
    }

    fn chunk(&mut self, event: Event) -> Bytes {
        let audio = |key: &str, value: String| json!({"id": format!("audio-{}", self.id), key: value});
        let (mut delta, ending) = match event {
            Event::Text(text) if self.format.is_some() => {
                (json!({"content": text, "audio": audio("transcript", text.clone())}), None)
            }
            Event::Text(text) => (json!({"content": text}), None),
            Event::Mark(Mark::Call(call)) => {
                let mut call = self.call(call);
                call["index"] = (self.calls - 1).into();
                (json!({"tool_calls": [call]}), None)
            }
            Event::Mark(Mark::Discarded(text)) => (json!({"discarded_tool_call": text}), None),
            Event::Mark(_) => return Bytes::new(),
            Event::Progress(progress) => {
                let mut video = self.video.as_ref().map(|video| video.to_json(progress.prompt_cut)).unwrap_or_default();
                video["progress"] = progress.percent.into();
                (json!({"video": video}), None)
            }
            Event::File(bytes) if self.video.is_some() => {
                (json!({"video": {"data": BASE64_STANDARD.encode(bytes)}}), None)
            }
            Event::File(bytes) => (json!({"audio": audio("data", BASE64_STANDARD.encode(bytes))}), None),
            Event::Done(ending) if self.format.is_some() => {
                (json!({"audio": {"expires_at": self.created}}), Some(ending))
            }
            Event::Done(ending) => (json!({}), Some(ending)),
        };
        if !std::mem::replace(&mut self.begun, true) {
            delta["role"] = "assistant".into();
        }
        let choice =
            json!({"index": 0, "delta": delta, "finish_reason": ending.map(|ending| self.finish_reason(ending))});
        let chunk = |choices, usage| server_sent_event(self.wrap("chat.completion.chunk", choices, usage));
        let usage = ending.filter(|_| self.include_usage).map(|ending| chunk(json!([]), Some(ending)));
        let done = ending.map(|_| server_sent_event("[DONE]"));
        [chunk(json!([choice]), None), usage.unwrap_or_default(), done.unwrap_or_default()].concat().into()
    }
}
