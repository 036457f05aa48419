//! The events that a client sends. One that is wrong changes nothing, and gets an `error` event.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use plane::Fault;
use serde_json::{Value, json};

use super::history::fits;
use super::item::{Body, Item, Part, read_audio};
use super::request::Request;
use super::response::{Order, Outcome};
use super::session::Session;
use super::settings::Settings;
use crate::gateway::api::sockets::{parse, refusal};
use crate::gateway::api::{ApiError, Fields};

const MAX_EVENT_ID_BYTES: usize = 512;
const MAX_INPUT_ITEMS: usize = 64;

/// A change that waits for the verdict on its options.
pub struct Proposal {
    event_id: Option<String>,
    change: Change,
}

enum Change {
    Session(Settings),
    Response(Order),
    /// An item with an image, and its place. One that cannot be read would fail every later response.
    Item(usize, Item),
}

impl Session {
    /// Gives the requests that try a proposal, if the event makes one.
    pub fn obey(&mut self, now: Instant, message: &str) -> Vec<Request> {
        let event = parse(message);
        let event_id = event.as_ref().ok().and_then(|event| event["event_id"].as_str());
        let event_id = event_id.map(|id| id[..id.floor_char_boundary(MAX_EVENT_ID_BYTES)].to_owned());
        match event.and_then(|event| self.apply(now, event)) {
            Ok(Some(change)) => {
                let trials = match &change {
                    Change::Session(settings) => settings.trials(self.abilities),
                    Change::Response(order) => vec![Request::chat(&order.options, None, [])],
                    Change::Item(_, item) => vec![Request::chat(&self.settings.options, None, [item])],
                };
                self.proposal = Some(Proposal { event_id, change });
                return trials;
            }
            Ok(None) => {}
            Err(error) => self.refuse(error.to_json(), event_id),
        }
        Vec::new()
    }

    pub fn settle(&mut self, now: Instant, verdict: Result<(), ApiError>) {
        let Some(Proposal { event_id, change }) = self.proposal.take() else { return };
        match (change, verdict) {
            (Change::Response(order), Ok(())) => self.respond(now, order),
            (Change::Item(at, item), Ok(())) => self.add(at, item),
            (Change::Item(..), Err(error)) => self.refuse(renamed(&error, "item"), event_id),
            (Change::Session(settings), Ok(())) => match self.listener.set_codec(settings.codec) {
                Ok(()) => self.adopt(settings),
                Err(error) => self.refuse(ApiError::from(Fault::internal(error)).to_json(), event_id),
            },
            (Change::Response(_), Err(error)) => self.refuse(renamed(&error, "response"), event_id),
            (Change::Session(_), Err(error)) => self.refuse(renamed(&error, "session"), event_id),
        }
    }

    fn adopt(&mut self, settings: Settings) {
        if settings.detection.is_none() {
            self.listener.abandon_speech();
            self.turn = None;
        }
        self.settings = settings;
        self.show_settings("session.updated");
    }

    fn refuse(&mut self, mut error: Value, event_id: Option<String>) {
        error["event_id"] = event_id.into();
        self.outbox.event("error", json!({"error": error}));
    }

    fn apply(&mut self, now: Instant, event: Value) -> Result<Option<Change>, ApiError> {
        let input = event["session"]["audio"]["input"].as_object().into_iter().flatten();
        let cleared: Vec<_> = input.filter(|(_, value)| value.is_null()).map(|(name, _)| name.clone()).collect();
        let mut fields = Fields::new(event)?;
        fields.skip(&["event_id"]);
        match fields.require::<String>("type")?.as_str() {
            "session.update" => {
                let (mut settings, given) = (self.settings.clone(), fields.require_object("session")?);
                fields.finish()?;
                settings.update(given, |name| cleared.iter().any(|other| other == name))?;
                return Ok(Some(Change::Session(settings)));
            }
            "response.create" => return self.read_order(fields).map(|order| Some(Change::Response(order))),
            "response.cancel" => self.cancel(now, fields)?,
            "input_audio_buffer.append" => {
                let bytes = read_audio(&mut fields, self.abilities.ears)?;
                let bytes = fields.finish().and(bytes.ok_or_else(|| Fault::invalid("audio", "is required")))?;
                let cues = self.listener.append(&bytes, self.settings.detection.as_ref());
                cues.map_err(|error| Fault::invalid("audio", error))?.into_iter().for_each(|cue| self.follow(now, cue));
            }
            "input_audio_buffer.commit" => {
                fields.finish()?;
                let empty = |error| refusal("input_audio_buffer_commit_empty", format!("the buffer {error}"));
                let sound = self.listener.commit().map_err(empty)?;
                self.commit(self.listener.position_ms(), sound);
            }
            "input_audio_buffer.clear" => {
                fields.finish().and_then(|()| self.listener.clear().map_err(Fault::internal))?;
                self.turn = None;
                self.outbox.event("input_audio_buffer.cleared", json!({}));
            }
            "conversation.item.create" => return self.create(fields),
            "conversation.item.retrieve" => {
                let at = self.find(&mut fields, "item_id", "item_retrieve_invalid_item_id")?;
                fields.finish()?;
                self.outbox.event("conversation.item.retrieved", json!({"item": self.history.items[at].to_json()}));
            }
            "conversation.item.delete" => {
                let at = self.find(&mut fields, "item_id", "item_delete_invalid_item_id")?;
                fields.finish()?;
                let id = self.stop_making(at);
                self.history.delete(&id, &mut self.outbox);
                self.room = u32::MAX;
            }
            "conversation.item.truncate" => self.truncate(now, fields)?,
            other => Err(fields.invalid("type", format_args!("is no event that this server takes: {other:?}")))?,
        }
        Ok(None)
    }

    /// The place of the item that a field names. Clients go by OpenAI's `code`.
    fn find(&self, fields: &mut Fields, name: &str, code: &'static str) -> Result<usize, ApiError> {
        let (id, param) = (fields.require::<String>(name)?, format!("{}{name}", fields.prefix()));
        let missing = || refusal(code, format!("`{param}` names no item: {id:?}")).with_param(&param);
        self.history.position(&id).ok_or_else(missing)
    }

    /// Cancels the response that is making this item, if one is. Gives the item's id.
    fn stop_making(&mut self, at: usize) -> String {
        let id = self.history.items[at].id.clone();
        if self.history.items[at].status == "in_progress" {
            self.finish(Outcome::Cancelled("client_cancelled"));
        }
        id
    }

    fn create(&mut self, mut fields: Fields) -> Result<Option<Change>, ApiError> {
        let mut given = fields.require_object("item")?;
        let item = Item::read(&given.require::<String>("type")?, given, self.settings.codec, self.abilities.ears)?;
        let at = match fields.take::<String>("previous_item_id")?.as_deref() {
            None => Some(self.history.items.len()),
            Some("root") => Some(0),
            Some(id) => self.history.position(id).map(|at| at + 1),
        };
        let at = fields.finish().and(at.ok_or_else(|| Fault::invalid("previous_item_id", "names no item")))?;
        if self.history.position(&item.id).is_some() || self.turn.as_ref() == Some(&item.id) {
            let message = format!("`item.id` is taken: {:?}", item.id);
            return Err(refusal("item_create_duplicate_item_id", message).with_param("item.id"));
        }
        if let Body::Output { call_id: answered, .. } = &item.body {
            let is_call = |other: &Item| matches!(&other.body, Body::Call { call_id, .. } if call_id == answered);
            if !self.history.items[..at].iter().any(is_call) {
                Err(Fault::invalid("item.call_id", "must be that of an earlier function call"))?;
            }
        }
        if item.parts().iter().any(|part| matches!(part, Part::Image(_))) {
            return Ok(Some(Change::Item(at, item)));
        }
        self.add(at, item);
        Ok(None)
    }

    fn truncate(&mut self, now: Instant, mut fields: Fields) -> Result<(), ApiError> {
        let at = self.find(&mut fields, "item_id", "item_truncate_invalid_item_id")?;
        let (item, ms) = (&mut self.history.items[at], fields.require::<u64>("audio_end_ms")?);
        fields.allow("content_index", &[json!(0)]).and(fields.finish())?;
        let making = self.response.as_ref().filter(|open| item.status == "in_progress" && open.order.options.spoken);
        let length = making.map(|response| response.speech.length).or(item.speech().map(|speech| speech.length));
        let length = length.ok_or_else(|| Fault::invalid("item_id", "must name a reply that was spoken"))?;
        // A player's clock may run a little past its last sample.
        if Duration::from_millis(ms) > length + Duration::from_secs(1) {
            Err(Fault::invalid("audio_end_ms", format_args!("must be at most {}, got {ms}", length.as_millis())))?;
        }
        let id = self.stop_making(at);
        if let Some(at) = self.history.position(&id) {
            self.history.truncate(at, Duration::from_millis(ms).min(length), &mut self.outbox);
        }
        self.plays_until = now;
        Ok(())
    }

    fn cancel(&mut self, now: Instant, mut fields: Fields) -> Result<(), ApiError> {
        let id = fields.take::<String>("response_id")?;
        fields.finish()?;
        // To the client, a turn that is being transcribed has its response under way.
        if id.is_none() && self.response.is_none() && self.turn.is_none() && self.owes_response {
            self.respond(now, Order::usual(&self.settings));
        }
        if !self.response.as_ref().is_some_and(|response| id.is_none() || response.id == id) {
            return Err(refusal("response_cancel_not_active", "Cancellation failed: no such response is open".into()));
        }
        self.interrupt(now, "client_cancelled");
        Ok(())
    }

    fn read_order(&self, mut fields: Fields) -> Result<Order, ApiError> {
        let (mut given, mut order) = (fields.object("response")?.unwrap_or_default(), Order::usual(&self.settings));
        fields.finish()?;
        if !self.settings.replies {
            Err(Fault::invalid("type", "cannot be response.create in a transcription session"))?;
        }
        let mut audio = given.object("audio")?.unwrap_or_default();
        order.options.update(&mut given, &mut audio)?;
        order.metadata = json!(given.take::<BTreeMap<String, String>>("metadata")?);
        order.is_kept = match given.take::<String>("conversation")?.as_deref() {
            None | Some("auto") => true,
            Some("none") => false,
            Some(_) => Err(given.invalid("conversation", "must be auto or none"))?,
        };
        if let Some(input) = given.take::<Vec<Value>>("input")? {
            if input.len() > MAX_INPUT_ITEMS {
                Err(given.invalid("input", format_args!("must have at most {MAX_INPUT_ITEMS} items")))?;
            }
            let items = order.input.insert(Vec::new());
            for (index, item) in input.into_iter().enumerate() {
                let mut item = given.nested(&format!("input[{index}]"), item)?;
                items.push(match item.require::<String>("type")?.as_str() {
                    "item_reference" => self.history.items[self.find(&mut item, "id", "invalid_value")?].clone(),
                    kind => Item::read(kind, item, self.settings.codec, self.abilities.ears)?,
                });
                if !fits(items, self.abilities.ears) {
                    Err(given.invalid("input", "has more text or media than a conversation may hold"))?;
                }
            }
        }
        audio.finish().and(given.finish())?;
        if self.response.is_some() {
            let message = "a response is open; wait for its response.done, or cancel it".into();
            return Err(refusal("conversation_already_has_active_response", message));
        }
        Ok(order)
    }
}

/// A trial's error names a field of a chat or a transcription. This gives it the client's name for it.
fn renamed(error: &ApiError, root: &str) -> Value {
    let mut shown = error.to_json();
    let Some(theirs) = shown["param"].as_str().map(str::to_owned) else { return shown };
    let in_message = theirs.strip_prefix("messages[").and_then(|rest| rest.split_once("]."));
    let ours = match in_message.map_or(theirs.as_str(), |(_, field)| field) {
        "modalities" => format!("{root}.output_modalities"),
        other => format!("{root}.{}", other.replacen("audio.", "audio.output.", 1).replacen(".function", "", 1)),
    };
    shown["message"] = shown["message"].as_str().map(|message| message.replacen(&theirs, &ours, 1)).into();
    shown["param"] = ours.into();
    shown
}
