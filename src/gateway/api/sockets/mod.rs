//! The WebSocket endpoints. Each is a [`Machine`] with no I/O, which a connection drives.

mod connection;
mod machine;
pub mod realtime;
pub mod speech;

use machine::{Ask, Machine, Outbox, Output, Ticket, parse, refusal};
