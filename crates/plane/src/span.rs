//! Where one message's time went. Its producer and its consumer each fill in a part, on the gateway's clock.

use serde::{Deserialize, Serialize};

use crate::message::LegIndex;
use crate::{Micros, Payload};

/// The producer's part, which travels with the chunk.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Making {
    /// Since the request's previous chunk: the wait for credit, and the steps that it took part in.
    pub credit: Micros,
    pub compute: Micros,
    pub made: Micros,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Span {
    pub from: LegIndex,
    pub seq: u64,
    pub kind: Kind,
    /// The credit that it took.
    pub bytes: u64,
    pub making: Making,
    pub arrived: Micros,
    /// By the consumer's model, or by the client's handler.
    pub taken: Micros,
}

/// All that a trace keeps of a payload.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    Token,
    Conditioning,
    Frames,
    Samples,
    Video,
    Snapshot,
    Notice,
    Bytes,
    End,
}

impl Kind {
    pub(crate) fn of(payload: &Payload) -> Self {
        match payload {
            Payload::Token { .. } => Self::Token,
            Payload::Conditioning { .. } | Payload::Branch { .. } => Self::Conditioning,
            Payload::Frames { .. } => Self::Frames,
            Payload::Samples { .. } => Self::Samples,
            Payload::Video { .. } => Self::Video,
            Payload::Snapshot(_) => Self::Snapshot,
            Payload::Notice(_) => Self::Notice,
            Payload::Bytes(_) => Self::Bytes,
            Payload::End(_) => Self::End,
        }
    }
}

impl Span {
    pub fn began(&self) -> Micros {
        self.making.made.saturating_sub(self.making.credit).saturating_sub(self.making.compute)
    }

    /// Credit, compute, wire and queue. What is left of the clocks' difference could make the wire's negative.
    pub fn phases(&self) -> [Micros; 4] {
        let Making { credit, compute, made } = self.making;
        let arrived = self.arrived.max(made);
        [credit, compute, arrived.saturating_sub(made), self.taken.saturating_sub(arrived)].map(|time| time.max(0))
    }
}
