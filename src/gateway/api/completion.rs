//! A chat reply in OpenAI's form, whole or as chunks.

use base64::prelude::*;
use bytes::Bytes;
use media::AudioFormat;
use plane::{Ending, Fault, Finish, Mark, ToolCall};
use serde_json::{Value, json};

use super::clip::Description;
use super::streaming::server_sent_event;
use super::unix_time;
use crate::gateway::{Event, Reply};

/// Whole samples that need no padding in base64, which the stock client's stream helper joins as text.
const JOINABLE_BYTES: usize = 6;

pub struct Completion {
    id: String,
    created: u64,
    model: String,
    format: Option<AudioFormat>,
    video: Option<Description>,
    include_usage: bool,
    begun: bool,
    calls: usize,
    unsent_audio: Vec<u8>,
}

impl Completion {
    pub fn new(
        id: String,
        model: String,
        format: Option<AudioFormat>,
        video: Option<Description>,
        include_usage: bool,
    ) -> Self {
        let (begun, calls, unsent_audio) = Default::default();
        Self { id, created: unix_time(), model, format, video, include_usage, begun, calls, unsent_audio }
    }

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

    pub async fn whole(&mut self, mut reply: Reply) -> Result<Value, Fault> {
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
            message["video"] = video.to_json(reply.progress);
            message["video"]["data"] = BASE64_STANDARD.encode(&file).into();
        }
        let choice =
            json!({"index": 0, "message": message, "finish_reason": self.finish_reason(ending), "logprobs": null});
        Ok(self.wrap("chat.completion", json!([choice]), Some(ending)))
    }

    pub fn chunks(&mut self, event: Event) -> Bytes {
        match event {
            // Holding back the end of a compressed frame would delay all of it.
            Event::File(bytes) if matches!(self.format, Some(AudioFormat::Wav | AudioFormat::Pcm)) => {
                let mut bytes = [&self.unsent_audio, &bytes[..]].concat();
                self.unsent_audio = bytes.split_off(bytes.len() - bytes.len() % JOINABLE_BYTES);
                self.chunk(Event::File(bytes.into()))
            }
            Event::Done(_) if !self.unsent_audio.is_empty() => {
                let rest = Event::File(std::mem::take(&mut self.unsent_audio).into());
                [self.chunk(rest), self.chunk(event)].concat().into()
            }
            _ => self.chunk(event),
        }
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
                let mut video = self.video.as_ref().map(|video| video.to_json(progress)).unwrap_or_default();
                video["progress"] = progress.percent.into();
                (json!({"video": video}), None)
            }
            Event::File(bytes) if bytes.is_empty() => return Bytes::new(),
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
