//! Requests that are made while the detector waits through a silence, in the hope that the turn is over.
//!
//! Their output is held back. It counts only if the session goes on to make the very same request.

use std::sync::Arc;

use super::Outbox;
use super::request::Request;
use crate::gateway::api::sockets::{Output, Ticket};
use crate::gateway::{Event, Origin};

/// A reply that has made more before the turn ends is thrown away.
const MAX_HELD_BYTES: usize = 4 << 20;

struct Guess {
    request: Request,
    ticket: Ticket,
    events: Vec<Event>,
}

#[derive(Default)]
pub struct Guesses {
    open: Vec<Guess>,
    /// The output of those that proved right.
    pub due: Vec<(Ticket, Vec<Event>)>,
}

impl Guesses {
    pub fn guess(&mut self, origin: Origin, request: Request, outbox: &mut Outbox) {
        self.open.push(Guess { ticket: outbox.ask(origin, request.clone()), request, events: Vec::new() });
    }

    /// Makes a request in earnest, unless it was guessed.
    pub fn ask(&mut self, origin: Origin, request: Request, outbox: &mut Outbox) -> Ticket {
        let Some(Guess { ticket, events, .. }) = self.open.extract_if(.., |guess| guess.request == request).next()
        else {
            return outbox.ask(origin, request);
        };
        self.due.extend((!events.is_empty()).then(|| (ticket.clone(), events)));
        ticket
    }

    /// Holds a guess's output. Gives the words of a transcription that has just ended.
    pub fn hold(&mut self, ticket: &Ticket, output: Output) -> Option<String> {
        let at = self.open.iter().position(|guess| Arc::ptr_eq(&guess.ticket, ticket))?;
        let Guess { request, events, .. } = &mut self.open[at];
        let size = |event: &Event| if let Event::File(bytes) = event { bytes.len() } else { 0 };
        match output {
            Ok(more) if events.iter().map(size).sum::<usize>() < MAX_HELD_BYTES => events.extend(more),
            // The real request will meet a fault again, and report it.
            _ => {
                self.open.remove(at);
                return None;
            }
        }
        let is_heard = matches!((request, events.last()), (Request::Transcribe(..), Some(Event::Done(_))));
        is_heard.then(|| text_of(events))
    }

    pub fn clear(&mut self) {
        self.open.clear();
    }
}

pub fn text_of(events: &[Event]) -> String {
    events.iter().filter_map(|event| if let Event::Text(text) = event { Some(text.as_str()) } else { None }).collect()
}
