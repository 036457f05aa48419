//! A session's state, and how it takes turns. It does no I/O, and is told the time.

use std::sync::Arc;
use std::time::{Duration, Instant};

use plane::Mark;
use serde_json::json;

use super::commands::Proposal;
use super::guesses::Guesses;
use super::hearing::Hearing;
use super::history::{History, media_bytes, older_turns};
use super::item::{Item, Part};
use super::listener::{Cue, Listener};
use super::request::Request;
use super::response::{Order, Outcome, Response};
use super::settings::{Options, Settings};
use super::{Abilities, Ears, Outbox, Sound, new_id};
use crate::gateway::api::ApiError;
use crate::gateway::api::sockets::{Machine, Output, Ticket, refusal};
use crate::gateway::{Event, Origin};

/// Turns are dropped once the context leaves a reply fewer tokens than this.
const MIN_ROOM: u32 = 256;
/// A response that has no output by then is announced without.
const ANNOUNCE_AFTER: Duration = Duration::from_secs(1);
/// Two minutes. With the longest turn on top, the history still loses no sound before it is heard.
const MAX_UNHEARD_BYTES: usize = 8 << 20;

pub struct Session {
    pub origin: Origin,
    pub abilities: Abilities,
    pub settings: Settings,
    pub proposal: Option<Proposal>,
    pub outbox: Outbox,
    pub listener: Listener,
    pub history: History,
    pub response: Option<Response>,
    /// While the user speaks, the id that the turn will have.
    pub turn: Option<String>,
    /// Whether a turn has ended that no response has taken up.
    pub owes_response: bool,
    pub guesses: Guesses,
    pub hearing: Option<Hearing>,
    /// The most tokens that a reply may ask for, as far as the thinker's refusals have shown.
    pub room: u32,
    /// When the client will have played all that it was sent.
    pub plays_until: Instant,
}

impl Session {
    pub fn new(now: Instant, origin: Origin, abilities: Abilities, settings: Settings) -> Self {
        let (proposal, outbox, history, response, turn, owes_response, guesses, hearing) = Default::default();
        let (listener, room, plays_until) = (Listener::new(settings.codec), u32::MAX, now);
        let mut session = Self {
            origin,
            abilities,
            settings,
            proposal,
            outbox,
            listener,
            history,
            response,
            turn,
            owes_response,
            guesses,
            hearing,
            room,
            plays_until,
        };
        session.show_settings("session.created");
        session
    }

    pub fn show_settings(&mut self, kind: &str) {
        self.outbox.event(kind, json!({"session": self.settings.to_json(&format!("sess_{}", self.origin.id()))}));
    }

    pub fn follow(&mut self, now: Instant, cue: Cue) {
        let Some(detection) = self.settings.detection else { return };
        match cue {
            Cue::Started { ms } => {
                let id = self.turn.insert(new_id("item"));
                self.outbox.event("input_audio_buffer.speech_started", json!({"audio_start_ms": ms, "item_id": id}));
                if detection.interrupt_response {
                    self.interrupt(now, "turn_detected");
                }
            }
            Cue::Paused(sound) if self.abilities.ears == Ears::Words => {
                self.guesses.guess(self.origin.sibling(), self.transcription_of(sound), &mut self.outbox);
            }
            Cue::Paused(sound) => self.guess_reply(Part::Sound(sound)),
            Cue::Resumed => self.guesses.clear(),
            Cue::Stopped { ms, sound } => {
                self.commit(ms, sound);
                self.owes_response |= detection.create_response && self.settings.replies;
                self.advance(now);
            }
        }
    }

    pub fn commit(&mut self, ms: usize, sound: Sound) {
        if let Some(id) = &self.turn {
            self.outbox.event("input_audio_buffer.speech_stopped", json!({"audio_end_ms": ms, "item_id": id}));
        }
        let id = self.turn.take().unwrap_or_else(|| new_id("item"));
        let event = json!({"item_id": id, "previous_item_id": self.history.last_id()});
        self.outbox.event("input_audio_buffer.committed", event);
        self.add(self.history.items.len(), Item::user(id.clone(), Part::Sound(sound)));
        if self.abilities.ears == Ears::Sound && self.settings.transcription.is_some() {
            let error = refusal("no_transcriber", "this model hears the sound itself, and makes no transcript".into());
            self.tell_of_hearing("failed", &id, 0, json!({"error": error.to_json()}));
        }
    }

    pub fn add(&mut self, at: usize, item: Item) {
        self.history.insert(at, item, &mut self.outbox);
        self.history.show("conversation.item.done", at, &mut self.outbox);
        self.history.trim(self.abilities.ears, &mut self.outbox);
    }

    /// Stops the response in every stage, and leaves in the history what the user has heard.
    pub fn interrupt(&mut self, now: Instant, reason: &'static str) {
        // A response beside the conversation is no part of its turns.
        if reason != "turn_detected" || self.response.as_ref().is_some_and(|response| response.order.is_kept) {
            self.finish(Outcome::Cancelled(reason));
        }
        self.history.stop_playback(now, &mut self.outbox);
        self.plays_until = now;
    }

    pub fn respond(&mut self, now: Instant, order: Order) {
        self.owes_response &= !order.is_kept;
        self.response = Some(Response::new(now, self.origin.sibling(), order, self.plays_until));
    }

    pub fn finish(&mut self, outcome: Outcome) {
        let Some(response) = self.response.take() else { return };
        self.plays_until = response.speech.ends_at;
        // What one odd request has shown does not hold for the conversation.
        if self.room < MIN_ROOM || response.order.input.is_some() || !response.order.is_kept {
            self.room = u32::MAX;
        }
        response.finish(outcome, &mut self.history, &mut self.outbox);
        self.history.trim(self.abilities.ears, &mut self.outbox);
    }

    /// Begins whatever is due.
    fn advance(&mut self, now: Instant) {
        self.hearing.take_if(|hearing| self.history.position(&hearing.item_id).is_none());
        if self.hearing.is_none() && self.abilities.ears == Ears::Words {
            self.hearing = self.hear_next();
        }
        if self.hearing.is_none() && self.turn.is_none() && self.response.is_none() && self.owes_response {
            self.owes_response = false;
            // A noise that held no words gets no answer.
            let last = self.history.items.iter().rfind(|item| !item.is_blank() && !item.has_role("system"));
            if last.is_some_and(|item| item.has_role("user")) {
                self.respond(now, Order::usual(&self.settings));
            }
        }
        if let Some(mut response) =
            self.response.take_if(|response| self.hearing.is_none() && response.ticket.is_none())
        {
            let items = response.order.input.as_ref().unwrap_or(&self.history.items);
            let request =
                self.chat(&response.order.options, items.iter().filter(|item| !response.left_out.contains(&item.id)));
            let ticket = self.guesses.ask(response.origin, request, &mut self.outbox);
            (response.origin, response.ticket) = (*ticket, Some(ticket));
            self.response = Some(response);
        }
        if let Some((ticket, events)) = self.guesses.due.pop() {
            self.output(now, &ticket, Ok(events));
        } else if self.turn.is_none() {
            self.guesses.clear();
        }
    }

    fn chat<'a>(&self, options: &Options, items: impl Iterator<Item = &'a Item>) -> Request {
        let max_tokens = options.max_tokens.unwrap_or(self.abilities.max_tokens).min(self.room);
        Request::chat(options, Some(max_tokens), items)
    }

    fn guess_reply(&mut self, said: Part) {
        let turn = Item::user(String::new(), said);
        let will_answer = self.settings.replies && self.settings.detection.is_some_and(|set| set.create_response);
        if will_answer && self.response.is_none() && self.hearing.is_none() && !turn.is_blank() {
            let request = self.chat(&self.settings.options, self.history.items.iter().chain([&turn]));
            self.guesses.guess(self.origin.sibling(), request, &mut self.outbox);
        }
    }

    fn reply(&mut self, now: Instant, events: Vec<Event>) {
        let (Some(response), history, outbox) = (&mut self.response, &mut self.history, &mut self.outbox) else {
            return;
        };
        if response.order.is_kept && response.order.input.is_none() {
            response.left_out.drain(..).for_each(|id| history.delete(&id, outbox));
        }
        response.announce(outbox);
        for event in events {
            match event {
                Event::Text(text) => response.write(&text, history, outbox),
                Event::File(pcm) => response.speak(now, &pcm, history, outbox),
                Event::Mark(Mark::Call(call)) => response.calls.push(call),
                Event::Done(ending) => return self.finish(Outcome::Ended(ending)),
                Event::Mark(_) | Event::Progress(_) => {}
            }
        }
    }

    /// Only a stage knows its context and its tokens, so a conversation that it refuses as too long is tried again:
    /// with less room for the reply, and then without its older turns. Those are deleted only if that helps.
    fn refit(&mut self, error: ApiError) {
        let Some(response) = &mut self.response else { return };
        let (shown, order) = (error.to_json(), &response.order);
        let overflows = error.to_string().contains("context of") && response.item_id.is_none();
        let asked = order.options.max_tokens.unwrap_or(self.abilities.max_tokens).min(self.room);
        let lacks_room = shown["param"] == "max_tokens";
        let items = order.input.as_ref().unwrap_or(&self.history.items).iter();
        match older_turns(items.filter(|item| !response.left_out.contains(&item.id))) {
            older if overflows && lacks_room && asked / 2 >= if older.is_some() { MIN_ROOM } else { 1 } => {
                self.room = asked / 2;
            }
            Some(older) if overflows => {
                response.left_out.extend(older);
                self.room = u32::MAX;
            }
            _ => return self.finish(Outcome::Failed(error)),
        }
        (response.ticket, response.origin) = (None, self.origin.sibling());
    }
}

impl Machine for Session {
    type Ask = Request;
    const MAX_MESSAGE_BYTES: usize = 16 << 20;

    fn outbox(&mut self) -> &mut Outbox {
        &mut self.outbox
    }

    fn receive(&mut self, now: Instant, message: &str) -> Vec<Request> {
        let trials = self.obey(now, message);
        self.advance(now);
        trials
    }

    fn checked(&mut self, now: Instant, verdict: Result<(), ApiError>) {
        self.settle(now, verdict);
        self.advance(now);
    }

    fn output(&mut self, now: Instant, ticket: &Ticket, output: Output) {
        let is_it = |other: &Ticket| Arc::ptr_eq(other, ticket);
        if let Some(hearing) = self.hearing.take_if(|hearing| is_it(&hearing.ticket)) {
            self.hear(hearing, output);
        } else if self.response.as_ref().and_then(|response| response.ticket.as_ref()).is_some_and(is_it) {
            match output {
                Ok(events) => self.reply(now, events),
                Err(error) => self.refit(error),
            }
        } else if let Some(words) = self.guesses.hold(ticket, output) {
            self.guess_reply(Part::Transcript(words.trim().into()));
        }
        self.advance(now);
    }

    fn complain(&mut self, error: ApiError) {
        self.outbox.event("error", json!({"error": error.to_json()}));
    }

    fn is_behind(&self) -> bool {
        self.hearing.is_some() && media_bytes(&self.history.items) > MAX_UNHEARD_BYTES
    }

    fn tick(&mut self, now: Instant) {
        if let Some(response) = self.response.as_mut().filter(|response| now >= response.created + ANNOUNCE_AFTER) {
            response.announce(&mut self.outbox);
        }
    }
}
