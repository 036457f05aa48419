//! One response: the events that tell of it, and the items that it adds to the conversation.

use std::time::{Duration, Instant};

use base64::prelude::*;
use plane::{Ending, Finish, ToolCall};
use serde_json::{Value, json};

use super::history::History;
use super::item::{Body, Item, Part, Speech};
use super::settings::{Options, Settings};
use super::{Outbox, joined, new_id};
use crate::gateway::Origin;
use crate::gateway::api::ApiError;
use crate::gateway::api::sockets::Ticket;

/// The socket's queue counts messages, so short ones keep little audio ahead of an interruption.
const DELTAS_PER_SECOND: usize = 5;

pub enum Outcome {
    Ended(Ending),
    /// With OpenAI's name for the reason.
    Cancelled(&'static str),
    Failed(ApiError),
}

/// What a `response.create` asks for.
pub struct Order {
    pub options: Options,
    pub metadata: Value,
    /// Takes the place of the history.
    pub input: Option<Vec<Item>>,
    /// Whether the output joins the history.
    pub is_kept: bool,
}

impl Order {
    pub fn usual(settings: &Settings) -> Self {
        Self { options: settings.options.clone(), metadata: Value::Null, input: None, is_kept: true }
    }
}

pub struct Response {
    pub order: Order,
    /// That of the next request, or of the one that is open.
    pub origin: Origin,
    /// None while it waits for a transcript.
    pub ticket: Option<Ticket>,
    /// The items that were left out to fit the context.
    pub left_out: Vec<String>,
    pub created: Instant,
    /// None until the client is told. That waits for the request to be admitted, since the id is the request's.
    pub id: Option<String>,
    /// The id of its message, once that has begun.
    pub item_id: Option<String>,
    /// A response that is not spoken has just its text here.
    pub speech: Speech,
    /// Less than a sample.
    odd: Vec<u8>,
    /// They follow the message, so a response that is interrupted calls nothing.
    pub calls: Vec<ToolCall>,
}

impl Response {
    /// The client is playing earlier audio until `busy_until`.
    pub fn new(now: Instant, origin: Origin, order: Order, busy_until: Instant) -> Self {
        let (text, length, is_whole, heard) = Default::default();
        let speech = Speech { text, length, is_whole, speed: order.options.speed, ends_at: busy_until, heard };
        let (ticket, left_out, id, item_id, odd, calls) = Default::default();
        Self { order, origin, ticket, left_out, created: now, id, item_id, speech, odd, calls }
    }

    pub fn announce(&mut self, outbox: &mut Outbox) {
        if self.id.is_none() {
            self.id = Some(format!("resp_{}", self.origin.id()));
            outbox.event("response.created", self.to_json(json!({"status": "in_progress", "output": []})));
        }
    }

    pub fn write(&mut self, text: &str, history: &mut History, outbox: &mut Outbox) {
        // A reply that only calls a function may begin with a blank line.
        let text = if self.speech.text.is_empty() { text.trim_start() } else { text };
        if !text.is_empty() {
            self.open_message(history, outbox);
            self.speech.text.push_str(text);
            let kind = self.pick("response.output_audio_transcript.delta", "response.output_text.delta");
            self.emit_content(kind, json!({"delta": text}), outbox);
        }
    }

    pub fn speak(&mut self, now: Instant, pcm: &[u8], history: &mut History, outbox: &mut Outbox) {
        let (mut pcm, codec) = ([&self.odd, pcm].concat(), self.order.options.codec);
        self.odd = pcm.split_off(pcm.len() & !1);
        for piece in pcm.chunks(2 * (codec.rate() as usize / DELTAS_PER_SECOND)) {
            self.open_message(history, outbox);
            let length = Duration::from_secs(piece.len() as u64 / 2) / codec.rate();
            self.speech.length += length;
            self.speech.ends_at = self.speech.ends_at.max(now) + length;
            let delta = BASE64_STANDARD.encode(codec.encode(piece));
            self.emit_content("response.output_audio.delta", json!({"delta": delta}), outbox);
        }
    }

    pub fn finish(mut self, outcome: Outcome, history: &mut History, outbox: &mut Outbox) {
        self.announce(outbox);
        let (status, details) = match &outcome {
            Outcome::Ended(Ending { finish: Finish::Stop, .. }) => ("completed", None),
            Outcome::Ended(_) => ("incomplete", Some(json!({"reason": "max_output_tokens"}))),
            Outcome::Cancelled(reason) => ("cancelled", Some(json!({"reason": reason}))),
            Outcome::Failed(error) => ("failed", Some(json!({"error": error.to_json()}))),
        };
        let ending = if let Outcome::Ended(ending) = outcome { Some(ending) } else { None };
        let mut output = Vec::new();
        if let Some(id) = self.item_id.clone() {
            self.speech.is_whole = ending.is_some();
            output.push(self.close_message(id, status == "completed", history, outbox));
        }
        for call in std::mem::take(&mut self.calls).into_iter().filter(|_| ending.is_some()) {
            output.push(self.call(call, output.len(), history, outbox));
        }
        let usage = ending.map(|Ending { input_tokens: input, output_tokens: output, .. }| {
            json!({"input_tokens": input, "output_tokens": output, "total_tokens": input + output})
        });
        let details = details.map(|details| joined([json!({"type": status}), details]));
        let result = json!({"status": status, "status_details": details, "output": output, "usage": usage});
        outbox.event("response.done", self.to_json(result));
    }

    fn open_message(&mut self, history: &mut History, outbox: &mut Outbox) {
        if self.item_id.is_none() {
            let id = self.item_id.insert(new_id("item")).clone();
            self.add(id, Body::Message { role: "assistant", parts: Vec::new() }, 0, history, outbox);
            self.emit_content("response.content_part.added", self.part(), outbox);
        }
    }

    fn close_message(&self, id: String, is_complete: bool, history: &mut History, outbox: &mut Outbox) -> Value {
        let text = &self.speech.text;
        let part = if self.order.options.spoken {
            self.emit_content("response.output_audio.done", json!({}), outbox);
            self.emit_content("response.output_audio_transcript.done", json!({"transcript": text}), outbox);
            Part::Speech(self.speech.clone())
        } else {
            self.emit_content("response.output_text.done", json!({"text": text}), outbox);
            Part::Text(text.clone())
        };
        self.emit_content("response.content_part.done", self.part(), outbox);
        let status = if is_complete { "completed" } else { "incomplete" };
        self.complete(
            Item { id, status, body: Body::Message { role: "assistant", parts: vec![part] } },
            0,
            history,
            outbox,
        )
    }

    fn call(
        &self,
        ToolCall { name, arguments }: ToolCall,
        index: usize,
        history: &mut History,
        outbox: &mut Outbox,
    ) -> Value {
        let (id, call_id) = (new_id("item"), new_id("call"));
        let body = |arguments| Body::Call { call_id: call_id.clone(), name: name.clone(), arguments };
        self.add(id.clone(), body(String::new()), index, history, outbox);
        let place = json!({"response_id": self.id, "item_id": id, "output_index": index, "call_id": call_id});
        outbox.event("response.function_call_arguments.delta", joined([place.clone(), json!({"delta": arguments})]));
        let whole = json!({"name": name, "arguments": arguments});
        outbox.event("response.function_call_arguments.done", joined([place, whole]));
        self.complete(Item::new(id, body(arguments)), index, history, outbox)
    }

    fn add(&self, id: String, body: Body, index: usize, history: &mut History, outbox: &mut Outbox) {
        let item = Item { id, status: "in_progress", body };
        let event = json!({"response_id": self.id, "output_index": index, "item": item.to_json()});
        outbox.event("response.output_item.added", event);
        if self.order.is_kept {
            history.insert(history.items.len(), item, outbox);
        }
    }

    fn complete(&self, item: Item, index: usize, history: &mut History, outbox: &mut Outbox) -> Value {
        let shown = item.to_json();
        outbox
            .event("response.output_item.done", json!({"response_id": self.id, "output_index": index, "item": shown}));
        if let Some(at) = history.position(&item.id) {
            history.items[at] = item;
            history.show("conversation.item.done", at, outbox);
        }
        shown
    }

    fn pick<T>(&self, spoken: T, written: T) -> T {
        if self.order.options.spoken { spoken } else { written }
    }

    fn part(&self) -> Value {
        let (kind, key) = self.pick(("audio", "transcript"), ("text", "text"));
        json!({"part": {"type": kind, key: self.speech.text}})
    }

    fn emit_content(&self, kind: &str, fields: Value, outbox: &mut Outbox) {
        let place = json!({"response_id": self.id, "item_id": self.item_id, "output_index": 0, "content_index": 0});
        outbox.event(kind, joined([place, fields]));
    }

    fn to_json(&self, state: Value) -> Value {
        let own = json!({"id": self.id, "object": "realtime.response", "metadata": self.order.metadata});
        json!({"response": joined([own, state, self.order.options.to_json()])})
    }
}
