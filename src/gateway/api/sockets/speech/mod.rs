//! `/v1/audio/speech/stream`: text comes in as it is written, and each sentence is spoken as a request of its own.

mod config;

use std::collections::VecDeque;
use std::time::Instant;

use actix_web::web::{Data, Payload, ReqData};
use actix_web::{HttpRequest, HttpResponse};
use actix_ws::{CloseCode, Message};
use plane::{Fault, Finish};
use serde_json::{Value, json};

use super::{Machine, Outbox, Output, Ticket, connection, parse};
use crate::gateway::api::{ApiError, Fields};
use crate::gateway::{Event, Gateway, Origin};
use config::{Config, Say};

/// Of text that has come and is yet to be spoken.
const MAX_WAITING_BYTES: usize = 64 << 10;
const MAX_WAITING_STEPS: usize = 32 << 10;

pub async fn handle(
    gateway: Data<Gateway>,
    origin: ReqData<Origin>,
    request: HttpRequest,
    body: Payload,
) -> Result<HttpResponse, ApiError> {
    connection::accept(gateway, &request, body, Reader::new(*origin))
}

/// What waits for its turn.
enum Step {
    Say(String),
    Committed,
    Done,
    Close,
}

struct Sentence {
    ticket: Ticket,
    text: String,
    /// The bytes so far. Unless they are streamed, `held` has them.
    bytes: usize,
    held: Vec<u8>,
}

struct Reader {
    origin: Origin,
    outbox: Outbox<Say>,
    config: Option<Config>,
    proposed: Option<Config>,
    /// Text that is no whole piece yet.
    unsplit: String,
    steps: VecDeque<Step>,
    /// Of `unsplit` and the steps.
    waiting_bytes: usize,
    current: Option<Sentence>,
    utterance_index: u64,
    sentence_index: u64,
}

impl Reader {
    fn new(origin: Origin) -> Self {
        let (outbox, config, proposed, unsplit, steps, waiting_bytes, current, utterance_index, sentence_index) =
            Default::default();
        Self {
            origin,
            outbox,
            config,
            proposed,
            unsplit,
            steps,
            waiting_bytes,
            current,
            utterance_index,
            sentence_index,
        }
    }

    fn obey(&mut self, message: &str) -> Result<(), ApiError> {
        let mut fields = Fields::new(parse(message)?)?;
        let kind: String = fields.require("type")?;
        let step = match kind.as_str() {
            "session.config" if self.current.is_some() || !self.unsplit.is_empty() => {
                Err(fields.invalid("type", "may be session.config only while no text waits to be spoken"))?
            }
            "session.config" => return Ok(Config::read(fields).map(|config| self.proposed = Some(config))?),
            "input.text" => return Ok(self.append(fields)?),
            "input.cancel" => return Ok(fields.finish().map(|()| self.cancel())?),
            _ if self.steps.len() >= MAX_WAITING_STEPS => {
                Err(fields.invalid("type", format_args!("is over the limit of {MAX_WAITING_STEPS} waiting messages")))?
            }
            "input.commit" => Step::Committed,
            "input.done" => Step::Done,
            "session.close" => Step::Close,
            other => {
                let known = "session.config, input.text, input.commit, input.done, input.cancel or session.close";
                Err(fields.invalid("type", format_args!("must be {known}; got {other:?}")))?
            }
        };
        fields.finish()?;
        self.steps.extend([Step::Say(std::mem::take(&mut self.unsplit)), step]);
        Ok(())
    }

    fn append(&mut self, mut fields: Fields) -> Result<(), Fault> {
        let text: String = fields.require("text")?;
        fields.finish()?;
        let config = self.config.as_ref().ok_or_else(|| Fault::invalid("text", "must follow a session.config"))?;
        if self.waiting_bytes + text.len() > MAX_WAITING_BYTES {
            return Err(Fault::invalid(
                "text",
                format_args!("is over the limit of {MAX_WAITING_BYTES} unspoken bytes"),
            ));
        }
        self.waiting_bytes += text.len();
        self.unsplit.push_str(&text);
        self.steps.extend(std::iter::from_fn(|| config.granularity.take(&mut self.unsplit)).map(Step::Say));
        Ok(())
    }

    fn cancel(&mut self) {
        if self.current.as_ref().is_some_and(|sentence| sentence.bytes > 0) {
            self.finish(true);
        }
        (self.current, self.unsplit, self.steps, self.waiting_bytes) = Default::default();
        self.end_utterance("input.cancelled");
    }

    fn advance(&mut self) {
        while let Some(step) = self.steps.pop_front_if(|_| self.current.is_none()) {
            match step {
                Step::Say(text) => {
                    self.waiting_bytes -= text.len();
                    let Some(config) = self.config.as_ref().filter(|_| text.contains(char::is_alphanumeric)) else {
                        continue;
                    };
                    let ticket = self.outbox.ask(self.origin.sibling(), config.say(text.trim()));
                    self.current = Some(Sentence { ticket, text, bytes: 0, held: Vec::new() });
                }
                Step::Committed => self.emit(json!({"type": "input.committed"})),
                Step::Done => self.end_utterance("session.done"),
                Step::Close => self.outbox.push(Message::Close(Some(CloseCode::Normal.into()))),
            }
        }
    }

    fn end_utterance(&mut self, kind: &str) {
        self.emit(json!({"type": kind, "total_sentences": self.sentence_index}));
        (self.utterance_index, self.sentence_index) = (self.utterance_index + 1, 0);
    }

    fn emit(&mut self, mut event: Value) {
        event["utterance_index"] = self.utterance_index.into();
        self.outbox.json(&event);
    }

    /// Announces the current sentence, unless that is done.
    fn start(&mut self, first_bytes: &[u8]) {
        let (Some(config), Some(sentence @ Sentence { bytes: 0, .. })) = (&self.config, &self.current) else { return };
        let rate = config.body["sample_rate"].as_f64().map(|rate| rate as u32).or(media::wav::rate(first_bytes));
        self.emit(json!({
            "type": "audio.start", "sentence_index": self.sentence_index, "sentence_text": sentence.text.trim(),
            "format": config.body["response_format"], "sample_rate": rate, "request_id": sentence.ticket.id(),
        }));
    }

    fn finish(&mut self, is_cut: bool) {
        let (Some(config), Some(Sentence { bytes, mut held, .. })) = (&self.config, self.current.take()) else {
            return;
        };
        if !held.is_empty() {
            config.format.seal(&mut held);
            self.outbox.push(Message::Binary(held.into()));
        }
        let index = self.sentence_index;
        self.emit(json!({"type": "audio.done", "sentence_index": index, "total_bytes": bytes, "error": is_cut}));
        self.sentence_index += 1;
    }

    fn end(&mut self, error: Option<ApiError>) {
        self.start(&[]);
        let is_cut = error.map(|error| self.complain(error)).is_some();
        self.finish(is_cut);
        self.advance();
    }
}

impl Machine for Reader {
    type Ask = Say;
    const MAX_MESSAGE_BYTES: usize = 1 << 20;

    fn outbox(&mut self) -> &mut Outbox<Say> {
        &mut self.outbox
    }

    fn receive(&mut self, _: Instant, message: &str) -> Vec<Say> {
        self.obey(message).unwrap_or_else(|error| self.complain(error));
        self.advance();
        self.proposed.iter().map(|config| config.say("Hello.")).collect()
    }

    fn checked(&mut self, _: Instant, verdict: Result<(), ApiError>) {
        match (self.proposed.take(), verdict) {
            (_, Err(error)) => self.complain(error),
            (config, Ok(())) => {
                self.config = config;
                self.outbox.json(&json!({"type": "session.configured"}));
            }
        }
    }

    fn output(&mut self, _: Instant, _: &Ticket, output: Output) {
        let events = match output {
            Ok(events) => events,
            Err(error) => return self.end(Some(error)),
        };
        for event in events {
            match event {
                Event::File(bytes) if !bytes.is_empty() => {
                    self.start(&bytes);
                    let (Some(config), Some(sentence)) = (&self.config, &mut self.current) else { return };
                    sentence.bytes += bytes.len();
                    match config.streams {
                        true => self.outbox.push(Message::Binary(bytes)),
                        false => sentence.held.extend_from_slice(&bytes),
                    }
                }
                Event::Done(ending) => {
                    let cut = || super::refusal("length", "the speech was cut at the talker's limit of frames".into());
                    self.end((ending.finish == Finish::Length).then(cut));
                }
                _ => {}
            }
        }
    }

    fn complain(&mut self, error: ApiError) {
        let mut event = error.to_json();
        event["type"] = "error".into();
        self.outbox.json(&event);
    }
}
