//! One item of a conversation: a message, a function's call, or its output.

use std::time::{Duration, Instant};

use base64::prelude::*;
use plane::Fault;
use serde_json::{Value, json};
use unicode_segmentation::UnicodeSegmentation;

use super::codec::Codec;
use super::listener::Listener;
use super::{Ears, Sound, joined, new_id};
use crate::gateway::api::Fields;

const MAX_ID_BYTES: usize = 128;
const MAX_PARTS: usize = 16;
const MAX_TEXT_BYTES: usize = 256 << 10;
/// The usual pace of speech. Counted in UTF-8, it is about the same in English and in Chinese.
const BYTES_PER_SECOND: f64 = 15.0;

#[derive(Clone)]
pub struct Item {
    pub id: String,
    pub status: &'static str,
    pub body: Body,
}

#[derive(Clone)]
pub enum Body {
    Message { role: &'static str, parts: Vec<Part> },
    Call { call_id: String, name: String, arguments: String },
    Output { call_id: String, output: String },
}

#[derive(Clone)]
pub enum Part {
    Text(String),
    Image(String),
    /// What the user said, and then the same as words if the pipeline transcribes.
    Sound(Sound),
    Transcript(String),
    Speech(Speech),
}

/// What the assistant said. It keeps all its text, so that the client's truncation can correct the server's.
#[derive(Clone)]
pub struct Speech {
    pub text: String,
    /// Of the audio that was sent.
    pub length: Duration,
    /// Whether that covers all the text.
    pub is_whole: bool,
    pub speed: f64,
    /// When a client that plays the audio as it comes will reach its end.
    pub ends_at: Instant,
    pub heard: Option<Duration>,
}

impl Speech {
    /// Talkers do not say when each word falls, so the pace is taken to be even. A word that has begun counts.
    fn heard_text(&self) -> &str {
        let Some(heard) = self.heard else { return &self.text };
        let pace = match self.is_whole {
            true => self.text.len() as f64 / self.length.as_secs_f64(),
            false => BYTES_PER_SECOND * self.speed,
        };
        let said = (pace * heard.as_secs_f64()).round() as usize;
        let unheard = self.text.unicode_word_indices().map(|(at, _)| at).find(|&at| at >= said);
        self.text[..unheard.unwrap_or(self.text.len())].trim_end()
    }
}

impl Part {
    fn read(mut fields: Fields, role: &str, codec: Codec, ears: Ears) -> Result<Self, Fault> {
        let part = match (fields.require::<String>("type")?.as_str(), role) {
            ("input_text" | "output_text" | "text", _) => Self::Text(fields.require("text")?),
            ("output_audio", "assistant") => Self::Text(fields.require("transcript")?),
            ("input_audio", "user") => match (read_audio(&mut fields, ears)?, fields.take("transcript")?) {
                (Some(bytes), _) => {
                    Self::Sound(Listener::decode(codec, &bytes).map_err(|error| fields.invalid("audio", error))?)
                }
                (None, words) => Self::Transcript(words.ok_or_else(|| fields.invalid("audio", "is required"))?),
            },
            ("input_image", "user") if ears == Ears::Sound => {
                fields.allow("detail", &[json!("auto"), json!("high")])?;
                Self::Image(fields.require("image_url")?)
            }
            (other, _) => {
                Err(fields.invalid("type", format_args!("cannot be {other:?} for the {role} of this model")))?
            }
        };
        fields.finish().map(|()| part)
    }

    pub fn text(&self) -> &str {
        match self {
            Self::Text(text) | Self::Transcript(text) => text,
            Self::Speech(speech) => speech.heard_text(),
            Self::Image(_) | Self::Sound(_) => "",
        }
    }

    pub fn is_media(&self) -> bool {
        matches!(self, Self::Image(_) | Self::Sound(_))
    }

    pub fn media_bytes(&self) -> usize {
        match self {
            Self::Image(url) => url.len(),
            Self::Sound(sound) => size_of_val::<[f32]>(sound),
            _ => 0,
        }
    }

    /// Media are not sent back.
    fn to_json(&self, role: &str) -> Value {
        match self {
            Self::Text(text) if role == "assistant" => json!({"type": "output_text", "text": text}),
            Self::Text(text) => json!({"type": "input_text", "text": text}),
            Self::Image(_) => json!({"type": "input_image"}),
            Self::Sound(_) => json!({"type": "input_audio", "transcript": null}),
            Self::Transcript(words) => json!({"type": "input_audio", "transcript": words}),
            Self::Speech(speech) => json!({"type": "output_audio", "transcript": speech.heard_text()}),
        }
    }
}

pub fn read_audio(fields: &mut Fields, ears: Ears) -> Result<Option<Vec<u8>>, Fault> {
    let Some(audio) = fields.take::<String>("audio")? else { return Ok(None) };
    if ears == Ears::None {
        return Err(fields.invalid("audio", "needs an encoder that listens, and this pipeline has none"));
    }
    BASE64_STANDARD.decode(audio).map(Some).map_err(|_| fields.invalid("audio", "is not base64"))
}

impl Item {
    pub fn new(id: String, body: Body) -> Self {
        Self { id, status: "completed", body }
    }

    pub fn user(id: String, part: Part) -> Self {
        Self::new(id, Body::Message { role: "user", parts: vec![part] })
    }

    pub fn read(kind: &str, mut fields: Fields, codec: Codec, ears: Ears) -> Result<Self, Fault> {
        let mut id = |name: &str, kind: &str| match fields.take::<String>(name)? {
            Some(id) if !(1..=MAX_ID_BYTES).contains(&id.len()) => {
                Err(fields.invalid(name, format_args!("must have 1 to {MAX_ID_BYTES} bytes")))
            }
            id => Ok(id.unwrap_or_else(|| new_id(kind))),
        };
        let (id, call_id) = (id("id", "item")?, id("call_id", "call")?);
        let (body, longest) = match kind {
            "message" => {
                let role: String = fields.require("role")?;
                let role = ["system", "user", "assistant"].into_iter().find(|known| *known == role);
                let role = role.ok_or_else(|| fields.invalid("role", "must be system, user or assistant"))?;
                let parts: Vec<Value> = fields.require("content")?;
                if parts.len() > MAX_PARTS {
                    return Err(fields.invalid("content", format_args!("must have at most {MAX_PARTS} parts")));
                }
                let part = |(at, part)| Part::read(fields.nested(&format!("content[{at}]"), part)?, role, codec, ears);
                let parts = parts.into_iter().enumerate().map(part).collect::<Result<_, _>>()?;
                (Body::Message { role, parts }, "content")
            }
            "function_call" => {
                let (name, arguments) = (fields.require("name")?, fields.require::<String>("arguments")?);
                if !serde_json::from_str(&arguments).is_ok_and(|parsed: Value| parsed.is_object()) {
                    return Err(fields.invalid("arguments", "must be a JSON object, as text"));
                }
                (Body::Call { call_id, name, arguments }, "arguments")
            }
            "function_call_output" => (Body::Output { call_id, output: fields.require("output")? }, "output"),
            _ => Err(fields.invalid("type", "must be message, function_call or function_call_output"))?,
        };
        let item = Self::new(id, body);
        if item.text_bytes() > MAX_TEXT_BYTES {
            return Err(fields.invalid(longest, format_args!("must have at most {MAX_TEXT_BYTES} bytes of text")));
        }
        fields.skip(&["object", "status"]);
        fields.finish().map(|()| item)
    }

    pub fn has_role(&self, wanted: &str) -> bool {
        matches!(self.body, Body::Message { role, .. } if role == wanted)
    }

    pub fn parts(&self) -> &[Part] {
        if let Body::Message { parts, .. } = &self.body { parts } else { &[] }
    }

    pub fn parts_mut(&mut self) -> &mut [Part] {
        if let Body::Message { parts, .. } = &mut self.body { parts } else { &mut [] }
    }

    pub fn speech(&mut self) -> Option<&mut Speech> {
        if let [Part::Speech(speech)] = self.parts_mut() { Some(speech) } else { None }
    }

    /// Such as a turn that held no words, or a reply of which nothing was heard.
    pub fn is_blank(&self) -> bool {
        matches!(&self.body, Body::Message { parts, .. }
            if parts.iter().all(|part| !part.is_media() && part.text().trim().is_empty()))
    }

    pub fn text_bytes(&self) -> usize {
        match &self.body {
            Body::Message { parts, .. } => parts.iter().map(|part| part.text().len()).sum(),
            Body::Call { name, arguments, .. } => name.len() + arguments.len(),
            Body::Output { output, .. } => output.len(),
        }
    }

    pub fn to_json(&self) -> Value {
        let body = match &self.body {
            Body::Message { role, parts } => {
                let content: Value = parts.iter().map(|part| part.to_json(role)).collect();
                json!({"type": "message", "role": role, "content": content})
            }
            Body::Call { call_id, name, arguments } => {
                json!({"type": "function_call", "call_id": call_id, "name": name, "arguments": arguments})
            }
            Body::Output { call_id, output } => {
                json!({"type": "function_call_output", "call_id": call_id, "output": output})
            }
        };
        joined([json!({"id": self.id, "object": "realtime.item", "status": self.status}), body])
    }
}
