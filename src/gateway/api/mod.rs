//! OpenAI's API, a module for each endpoint.

mod attachments;
mod body;
pub mod chat;
mod clip;
mod completion;
pub mod connections;
pub mod contract;
mod error;
mod fields;
pub mod images;
mod memory;
mod messages;
pub mod operations;
mod plan;
pub mod sockets;
pub mod speech;
mod streaming;
mod tools;
pub mod traces;
pub mod transcriptions;
pub mod videos;

pub use error::ApiError;
pub use fields::Fields;

pub(super) fn unix_time() -> u64 {
    std::time::UNIX_EPOCH.elapsed().map_or(0, |elapsed| elapsed.as_secs())
}
