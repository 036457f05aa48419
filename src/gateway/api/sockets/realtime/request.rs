//! The requests that a session makes of the pipeline.

use actix_web::web::{self, Data};
use base64::prelude::*;
use plane::{Fault, Itinerary, Media, Transcription};
use serde_json::{Value, json};

use super::Sound;
use super::item::{Body, Item, Part};
use super::settings::Options;
use crate::gateway::Gateway;
use crate::gateway::api::sockets::Ask;
use crate::gateway::api::{ApiError, Fields, chat, transcriptions};

#[derive(Clone, PartialEq)]
pub enum Request {
    /// The `input_audio` parts of the body are blank, and `sounds` has theirs in order.
    Chat {
        body: Value,
        sounds: Vec<Sound>,
    },
    Transcribe(Sound, Transcription),
}

impl Request {
    pub fn trial_transcription(transcription: Transcription) -> Self {
        Self::Transcribe([0.0; 1600].into(), transcription)
    }

    /// Each request begins as the one before did, so the thinker finds it in its prefix cache.
    pub fn chat<'a>(options: &Options, max_tokens: Option<u32>, items: impl IntoIterator<Item = &'a Item>) -> Self {
        let (mut messages, mut sounds) = (Vec::new(), Vec::new());
        if !options.instructions.trim().is_empty() {
            messages.push(json!({"role": "system", "content": options.instructions}));
        }
        for item in items.into_iter().filter(|item| !item.is_blank()) {
            match &item.body {
                Body::Message { role, parts } => {
                    messages.push(json!({"role": role, "content": content(parts, &mut sounds)}));
                }
                Body::Call { call_id, name, arguments } => {
                    if messages.last().is_none_or(|last| last["role"] != "assistant") {
                        messages.push(json!({"role": "assistant", "content": ""}));
                    }
                    let (last, function) = (messages.len() - 1, json!({"name": name, "arguments": arguments}));
                    let mut calls = messages[last]["tool_calls"].as_array().cloned().unwrap_or_default();
                    calls.push(json!({"id": call_id, "type": "function", "function": function}));
                    messages[last]["tool_calls"] = calls.into();
                }
                Body::Output { call_id, output } => {
                    messages.push(json!({"role": "tool", "tool_call_id": call_id, "content": output}));
                }
            }
        }
        // An assistant that speaks first still needs something to answer.
        if messages.is_empty() {
            messages.push(json!({"role": "user", "content": "Hello."}));
        }
        let mut body = options.chat_body();
        (body["messages"], body["max_tokens"]) = (messages.into(), max_tokens.into());
        Self::Chat { body, sounds }
    }
}

fn content(parts: &[Part], sounds: &mut Vec<Sound>) -> Value {
    if let [part] = parts
        && !part.is_media()
    {
        return part.text().into();
    }
    let part = |part: &Part| match part {
        Part::Sound(sound) => {
            sounds.push(sound.clone());
            json!({"type": "input_audio"})
        }
        Part::Image(url) => json!({"type": "image_url", "image_url": {"url": url}}),
        _ => json!({"type": "text", "text": part.text()}),
    };
    parts.iter().map(part).collect()
}

fn attach(mut body: Value, sounds: &[Sound]) -> Value {
    let messages = body["messages"].as_array_mut().into_iter().flatten();
    let parts = messages.filter_map(|message| message["content"].as_array_mut()).flatten();
    for (part, sound) in parts.filter(|part| part["type"] == "input_audio").zip(sounds) {
        part["input_audio"] = json!({"data": BASE64_STANDARD.encode(media::wav::encode(sound, Media::SAMPLE_RATE))});
    }
    body
}

impl Ask for Request {
    async fn itinerary(self, gateway: &Data<Gateway>) -> Result<Itinerary, ApiError> {
        match self {
            Self::Chat { mut body, sounds } => {
                if !sounds.is_empty() {
                    body = web::block(move || attach(body, &sounds)).await.map_err(Fault::internal)?;
                }
                Ok(chat::Request::read(gateway, Fields::new(body)?).await?.itinerary)
            }
            Self::Transcribe(sound, transcription) => {
                Ok(transcriptions::itinerary(gateway, &sound, transcription).await?)
            }
        }
    }
}
