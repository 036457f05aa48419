//! The plane carries requests between the gateway and the stages.
//!
//! Only [`Network`] and [`Sockets`] do I/O. [`Links`], [`Dispatcher`], [`Station`] and [`Desk`] are state machines
//! that take the time as an argument, so a test can stall or kill any part of a pipeline without sleeping.

mod chunk;
mod clip;
mod clock;
mod conversation;
mod desk;
mod dispatcher;
mod fault;
mod home;
mod inlet;
mod job;
mod link;
mod links;
mod message;
mod network;
mod replicas;
mod session;
mod size;
mod sockets;
mod span;
mod speech;
mod station;
mod tools;
mod traces;
mod transcript;
mod wire;

pub use chunk::{CHUNK_OVERHEAD, Chunk, Dtype, Ending, Finish, Mark, Measured, Payload, RawTensor};
pub use clip::{
    Clip, ClipFile, ClipOptions, ClipProfile, Consumers, FrameFormat, Notice, Preset, Range, Role, Snapshot,
};
pub use clock::{Micros, micros};
pub use conversation::*;
pub use desk::{Desk, Need, Order, Orders, Report, Work};
pub use dispatcher::{Dispatcher, Policy, Ticket};
pub use fault::{Fault, FaultKind, guarded};
pub use home::runtime;
pub use job::{Codes, Input, Job, Sampling};
pub use links::{Effect, LinkEvent, LinkId, Links, Node, PEER_TIMEOUT, TICK};
pub use message::{Hello, Load, Message, Profile, RequestId, Trace, Vitals};
pub use network::Network;
pub use replicas::Replica;
pub use session::{Itinerary, Leg};
pub use size::{Adjustment, Size, SizeRules};
pub use sockets::Sockets;
pub use span::{Kind, Making, Span};
pub use speech::*;
pub use station::{Intake, Station, Traffic};
pub use tools::*;
pub use traces::{Attempt, Record, Traces};
pub use transcript::*;
pub use wire::{MAX_TENSOR_BYTES, Packet, VERSION};
