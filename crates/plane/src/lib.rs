//! The plane carries requests between the gateway and the stages.
//!
//! Only [`Network`] and [`Sockets`] do I/O. [`Links`], [`Dispatcher`], [`Station`] and [`Desk`] are state machines
//! that take the time as an argument, so a test can stall or kill any part of a pipeline without sleeping.

mod chunk;
mod clip;
mod conversation;
mod desk;
mod dispatcher;
mod fault;
mod inlet;
mod job;
mod link;
mod links;
mod message;
mod network;
mod replicas;
mod size;
mod sockets;
mod speech;
mod station;
mod tools;
mod transcript;
mod wire;

pub use chunk::{CHUNK_OVERHEAD, Chunk, Dtype, Ending, Finish, Mark, Measured, Payload, RawTensor};
pub use clip::{Clip, ClipFile, ClipOptions, ClipProfile, Consumers, FrameFormat, Notice, Range, Snapshot};
pub use conversation::*;
pub use desk::{Desk, Need, Order, Orders, Report, Work};
pub use dispatcher::{Dispatcher, Itinerary, Leg, Ticket};
pub use fault::{Fault, FaultKind};
pub use job::{Input, Job, Sampling};
pub use links::{Effect, LinkEvent, LinkId, Links, Node, PEER_TIMEOUT, TICK};
pub use message::{Hello, Load, Message, Profile, RequestId, Trace};
pub use network::Network;
pub use replicas::Replica;
pub use size::{Adjustment, Size, SizeRules};
pub use sockets::Sockets;
pub use speech::*;
pub use station::{Intake, Station};
pub use tools::*;
pub use transcript::*;
pub use wire::{MAX_TENSOR_BYTES, Packet, VERSION};
