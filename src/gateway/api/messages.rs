//! Reads a chat request's `messages`, and the fields that bear on their media.

use plane::{Content, Fault, Input, Media, Part, Turn};
use serde_json::{Value, json};

use super::Fields;
use super::attachments::{self, Attachment, Kind, VideoOptions};
use super::body::MAX_BODY_BYTES;
use super::tools::read_call;
use crate::pipeline::Config;

pub const MAX_MESSAGES: usize = 4096;
/// Qwen3-Omni's template takes time in the square of a message's parts.
const MAX_PARTS: usize = 256;
const MAX_ATTACHMENTS: usize = 32;

pub struct Messages {
    /// Their media are blank until they are decoded.
    turns: Vec<Turn>,
    attachments: Vec<Attachment>,
    takes_media: bool,
    text_bytes: usize,
    blank: bool,
    video: VideoOptions,
}

impl Messages {
    pub fn read(fields: &mut Fields, takes_media: bool) -> Result<Self, Fault> {
        let mut messages: Vec<Value> = fields.require("messages")?;
        if !(1..=MAX_MESSAGES).contains(&messages.len()) {
            return Err(fields
                .invalid("messages", format_args!("must have 1 to {MAX_MESSAGES} entries, got {}", messages.len())));
        }
        attach_listed_media(fields, &mut messages)?;
        let video = if takes_media { VideoOptions::read(fields)? } else { VideoOptions::default() };
        let mut read =
            Self { turns: Vec::new(), attachments: Vec::new(), takes_media, text_bytes: 0, blank: true, video };
        for (index, message) in messages.into_iter().enumerate() {
            read.read_turn(fields.nested(&format!("messages[{index}]"), message)?)?;
        }
        match read.text_bytes {
            _ if read.blank => Err(fields.invalid("messages", "must not all be blank")),
            bytes if bytes > MAX_BODY_BYTES => Err(fields
                .invalid("messages", format_args!("must have at most {MAX_BODY_BYTES} bytes of text, got {bytes}"))),
            _ => Ok(read),
        }
    }

    fn read_turn(&mut self, mut message: Fields) -> Result<(), Fault> {
        let role: String = match message.require::<String>("role")?.as_str() {
            "developer" => "system".into(),
            role @ ("system" | "user" | "assistant" | "tool") => role.into(),
            other => {
                return Err(message.invalid(
                    "role",
                    format_args!("must be system, developer, user, assistant or tool, got {other:?}"),
                ));
            }
        };
        let listed: Vec<Value> = message.take("tool_calls")?.unwrap_or_default();
        if role != "assistant" && !listed.is_empty() {
            return Err(message.invalid("tool_calls", "is only for the role assistant"));
        }
        let call = |(index, call)| read_call(message.nested(&format!("tool_calls[{index}]"), call)?);
        let calls = listed.into_iter().enumerate().map(call).collect::<Result<Vec<_>, _>>()?;
        let answers: Option<String> = (role == "tool").then(|| message.require("tool_call_id")).transpose()?;
        let name: Option<String> = message.take("name")?;
        let labels = calls.iter().flat_map(|(id, call)| [id, &call.name, &call.arguments]).chain(&answers).chain(&name);
        self.text_bytes += labels.map(String::len).sum::<usize>();
        // A reply that is sent back as it came has its words in both places, or has none.
        let said = match message.take::<Value>("audio")? {
            Some(mut audio) => audio.get_mut("transcript").map(Value::take),
            None => message.take("refusal")?.or((role == "assistant").then(|| json!(""))),
        };
        let content = match message.take("content")?.or(said).or((!calls.is_empty()).then(|| json!(""))) {
            Some(Value::String(text)) => Content::Text(self.count(text)),
            Some(Value::Array(parts)) if parts.len() > MAX_PARTS => {
                return Err(message.invalid("content", format_args!("must have at most {MAX_PARTS} parts")));
            }
            Some(Value::Array(parts)) => {
                let part = |(index, part)| self.read_part(message.nested(&format!("content[{index}]"), part)?);
                Content::Parts(parts.into_iter().enumerate().map(part).collect::<Result<_, _>>()?)
            }
            _ => return Err(message.invalid("content", "must be a string or a list of parts")),
        };
        message.skip(&["annotations", "refusal", "parsed", "reasoning_content", "discarded_tool_call"]);
        message.finish().map(|()| self.turns.push(Turn { role, content, name, calls, answers }))
    }

    fn count(&mut self, text: String) -> String {
        self.text_bytes += text.len();
        self.blank &= text.trim().is_empty();
        text
    }

    fn read_part(&mut self, mut part: Fields) -> Result<Part, Fault> {
        let name: String = part.require("type")?;
        // Every prefix is cached.
        part.skip(&["prompt_cache_breakpoint", "cache_control"]);
        let (kind, key) = match name.as_str() {
            "text" | "refusal" => {
                let text = self.count(part.require(&name)?);
                return part.finish().map(|()| Part::Text(text));
            }
            other if !self.takes_media => {
                return Err(part.invalid(
                    "type",
                    format_args!("must be text, as this pipeline takes nothing else; got {other:?}"),
                ));
            }
            "input_audio" => (Kind::Sound, "data"),
            "audio_url" => (Kind::Sound, "url"),
            "image_url" => (Kind::Image, "url"),
            "video_url" => (Kind::Video, "url"),
            other => {
                return Err(part.invalid(
                    "type",
                    format_args!("must be text, input_audio, audio_url, image_url or video_url; got {other:?}"),
                ));
            }
        };
        if self.attachments.len() == MAX_ATTACHMENTS {
            return Err(part.invalid(&name, format_args!("is over the limit of {MAX_ATTACHMENTS} media parts")));
        }
        let mut body = part.require_object(&name)?;
        let (param, source) = (format!("{}{name}", part.prefix()), body.require(key)?);
        // The bytes decide the format.
        body.skip(&["format"]);
        body.allow("detail", &[json!("auto"), json!("high")])?;
        body.finish().and(part.finish())?;
        self.attachments.push(Attachment { param, kind, source, is_url: key == "url" });
        self.blank = false;
        Ok(Part::Media(Media::default()))
    }

    /// The thinker's input, and the encoder's if there are media.
    pub async fn decode(mut self, config: &Config) -> Result<(Vec<Turn>, Option<Input>), Fault> {
        if self.attachments.is_empty() {
            return Ok((self.turns, None));
        }
        let (parts, tracks) = attachments::decode(self.attachments, self.video, config).await?;
        let lists = self
            .turns
            .iter_mut()
            .filter_map(|turn| if let Content::Parts(parts) = &mut turn.content { Some(parts) } else { None });
        let blanks = lists.flatten().filter(|part| matches!(part, Part::Media(_)));
        blanks.zip(&parts).for_each(|(blank, media)| *blank = Part::Media(media.clone()));
        Ok((self.turns, Some(Input::Media { parts, tracks })))
    }
}

/// SGLang-Omni's clients list their media beside the messages. They go before the text of the last one.
fn attach_listed_media(fields: &mut Fields, messages: &mut [Value]) -> Result<(), Fault> {
    let mut parts = Vec::new();
    for (list, kind) in [("images", "image_url"), ("audios", "audio_url"), ("videos", "video_url")] {
        let urls: Vec<String> = fields.take(list)?.unwrap_or_default();
        parts.extend(urls.into_iter().map(|url| json!({"type": kind, kind: {"url": url}})));
    }
    if let Some(Value::Object(last)) = messages.last_mut().filter(|_| !parts.is_empty()) {
        match last.swap_remove("content") {
            Some(Value::Array(own)) => parts.extend(own),
            text => parts.extend(text.map(|text| json!({"type": "text", "text": text}))),
        }
        last.insert("content".into(), parts.into());
    }
    Ok(())
}
