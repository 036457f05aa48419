//! The messages of a link.

use serde::{Deserialize, Serialize};

use crate::{Chunk, ClipProfile, Codes, Fault, Input, Job, RawTensor, Span};

/// One attempt at a client's request. A resumed request is a new attempt, so late messages of the old one miss it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct RequestId {
    pub number: u64,
    pub attempt: u16,
}

/// A W3C trace context.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Trace {
    pub trace_id: u128,
    /// The caller's, or zero.
    pub parent_span: u64,
    /// Whether it goes to a collector.
    pub sampled: bool,
    /// Whether the gateway wants its spans.
    pub recorded: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Message {
    /// A warm replica joins a gateway.
    Hello(Hello),
    Load(Load),
    Vitals(Vitals),
    Request {
        id: RequestId,
        trace: Trace,
        body: Body,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Body {
    // From the gateway to a stage.
    Reserve {
        job: Box<Job>,
        inputs: Vec<Source>,
        resumed: bool,
    },
    Start {
        outputs: Vec<Destination>,
    },
    Cancel,
    // From a stage to the gateway.
    Granted,
    /// Every consumer has all that it needs from this stage.
    Done,
    Failed(Fault),
    /// For the journal.
    Drew(Codes),
    /// Of the chunks that this stage has taken.
    Spans(Vec<Span>),
    // From a producer to a consumer, and back.
    Data {
        from: LegIndex,
        chunk: Chunk,
    },
    /// `consumed` is the total so far.
    Credit {
        consumed: u64,
    },
    /// The consumer needs nothing more: it has the end of the stream, or has finished early.
    Release,
}

/// A stage's place in a request's itinerary.
pub type LegIndex = u8;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Source {
    pub from: LegIndex,
    pub window: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Destination {
    /// The leg that the producer is, as this consumer knows it.
    pub from: LegIndex,
    pub stage: String,
    /// None is the gateway that made the reservation.
    pub address: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Hello {
    pub stage: String,
    pub replica: String,
    pub pid: u32,
    /// Where producers reach this replica.
    pub address: String,
    pub capacity: u32,
    pub profile: Profile,
    /// A diffusion stage has one.
    pub clips: Option<ClipProfile>,
}

impl Hello {
    /// Requests that have lost their replica may overfill another, since the alternative is to cut them short.
    pub(crate) fn limit(&self, resumed: bool) -> u32 {
        self.capacity.saturating_mul(1 + u32::from(resumed))
    }
}

/// What the plane and the gateway know of a stage's model.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Profile {
    /// The bytes of one request's output that may be unconsumed. No step may need more than half of it.
    pub window: u64,
    /// The units of output in a second of audio, for a stage that makes audio.
    pub units_per_second: Option<f64>,
    pub voices: Vec<String>,
    /// Whether the stage turns sound into words.
    pub transcribes: bool,
    /// Whether a talker speaks only its own thinker's replies.
    pub replies_only: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Load {
    pub running: u32,
    pub waiting: u32,
    pub draining: bool,
}

/// What a replica reports now and then.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Vitals {
    /// The requests that wait for credit, and how often one has had to.
    pub paused: u64,
    pub stalls: u64,
    /// The input that its model has yet to take.
    pub queued_bytes: u64,
    /// The share of the last seconds in which its device thread had work.
    pub busy: f64,
    /// Prometheus text.
    pub metrics: String,
}

impl Message {
    pub(crate) fn request(&self) -> Option<RequestId> {
        match self {
            Self::Request { id, .. } => Some(*id),
            _ => None,
        }
    }

    /// The tensors that travel beside this message's header.
    pub(crate) fn tensors_mut(&mut self) -> &mut [RawTensor] {
        use crate::Payload::{Branch, Bytes, Conditioning, End, Frames, Notice, Samples, Snapshot, Token, Video};
        match self {
            Self::Request { body: Body::Data { chunk, .. }, .. } => match &mut chunk.payload {
                Frames { frames: tensor, .. }
                | Samples { samples: tensor, .. }
                | Bytes(tensor)
                | Video { frames: tensor, .. }
                | Snapshot(crate::Snapshot { state: tensor, .. })
                | Branch { tensor, .. }
                | Conditioning { tensor, .. } => std::slice::from_mut(tensor),
                Token { .. } | Notice(_) | End(_) => &mut [],
            },
            Self::Request { body: Body::Reserve { job, .. }, .. } => match &mut **job {
                Job { input: Input::Media { tracks, .. }, .. } => tracks,
                Job { snapshot: Some(snapshot), .. } => std::slice::from_mut(&mut snapshot.state),
                _ => &mut [],
            },
            _ => &mut [],
        }
    }
}
