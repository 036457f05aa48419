//! The WebSocket endpoints. Each is a [`Machine`] with no I/O, which a connection drives.

mod connection;
mod machine;
mod realtime;
mod speech;

use actix_web::web::{self, ServiceConfig};

use crate::gateway::http::resource;
use machine::{Ask, Machine, Outbox, Output, Ticket, parse, refusal};

pub fn routes(config: &mut ServiceConfig) {
    config
        .service(resource("/v1/realtime", web::get().to(realtime::handle)))
        .service(resource("/v1/audio/speech/stream", web::get().to(speech::handle)));
}
