//! What a socket's protocol is to its connection: messages and outputs go in, and messages and requests come out.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};
use std::time::Instant;

use actix_web::http::StatusCode;
use actix_web::web::Data;
use actix_ws::Message;
use plane::Itinerary;
use serde_json::Value;

use crate::gateway::api::ApiError;
use crate::gateway::api::body::count_values;
use crate::gateway::{Event, Gateway, Origin};

/// Holds a request open. Dropping it cancels the request in every stage.
pub type Ticket = Arc<Origin>;

/// A request's next events, or why it has failed.
pub type Output = Result<Vec<Event>, ApiError>;

/// A request, before it is validated.
pub trait Ask: 'static {
    async fn itinerary(self, gateway: &Data<Gateway>) -> Result<Itinerary, ApiError>;
}

pub trait Machine: Send + 'static {
    type Ask: Ask + Send;
    const MAX_MESSAGE_BYTES: usize;

    fn outbox(&mut self) -> &mut Outbox<Self::Ask>;
    /// Takes a client's message. One that sets options gives requests that try them, which are validated and not run.
    /// [`Self::checked`] is then the next call.
    fn receive(&mut self, now: Instant, message: &str) -> Vec<Self::Ask>;
    fn checked(&mut self, now: Instant, verdict: Result<(), ApiError>);
    fn output(&mut self, now: Instant, ticket: &Ticket, output: Output);
    /// Tells the client of an error.
    fn complain(&mut self, error: ApiError);
    fn tick(&mut self, _now: Instant) {}
    /// Whether its requests must catch up before it takes another message.
    fn is_behind(&self) -> bool {
        false
    }
}

pub struct Outbox<A> {
    messages: VecDeque<Message>,
    bytes: usize,
    pub asks: Vec<(Weak<Origin>, A)>,
}

impl<A> Default for Outbox<A> {
    fn default() -> Self {
        Self { messages: VecDeque::new(), bytes: 0, asks: Vec::new() }
    }
}

impl<A> Outbox<A> {
    pub fn push(&mut self, message: Message) {
        self.bytes += cost(&message);
        self.messages.push_back(message);
    }

    pub fn json(&mut self, message: &Value) {
        self.push(Message::Text(message.to_string().into()));
    }

    pub fn ask(&mut self, origin: Origin, ask: A) -> Ticket {
        let ticket = Arc::new(origin);
        self.asks.push((Arc::downgrade(&ticket), ask));
        ticket
    }

    pub fn front(&self) -> Option<&Message> {
        self.messages.front()
    }

    pub fn pop(&mut self) -> Option<Message> {
        self.messages.pop_front().inspect(|message| self.bytes -= cost(message))
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }
}

fn cost(message: &Message) -> usize {
    size_of::<Message>()
        + match message {
            Message::Text(text) => text.len(),
            Message::Binary(bytes) | Message::Pong(bytes) => bytes.len(),
            _ => 0,
        }
}

pub fn parse(message: &str) -> Result<Value, ApiError> {
    count_values(message.as_bytes())?;
    serde_json::from_str(message).map_err(|error| refusal("invalid_json", format!("the message is not JSON: {error}")))
}

pub fn refusal(code: &'static str, message: String) -> ApiError {
    ApiError::new(StatusCode::BAD_REQUEST, code, message)
}
