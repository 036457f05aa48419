//! Toy models for three stages, whose output is a known function of the request.

use std::collections::VecDeque;

use bytes::Bytes;
use plane::{CHUNK_OVERHEAD, Ending, Fault, Input, Itinerary, Job, Leg, Need, Payload, Sampling, Work};

pub const STAGES: [&str; 3] = ["thinker", "talker", "materializer"];
pub const MAX_TOKENS: u32 = 30;
const MAX_CHUNK: usize = 100;

pub fn window(stage: &str) -> u64 {
    let chunks = if stage == "thinker" { MAX_TOKENS as u64 + 1 } else { 2 };
    chunks * (CHUNK_OVERHEAD + MAX_CHUNK as u64)
}

#[derive(Clone, Copy, Debug)]
pub struct Prompt {
    pub seed: u32,
    pub tokens: u32,
    pub spoken: bool,
    /// The talker stops after this many tokens.
    pub cut: u32,
}

impl Prompt {
    pub fn itinerary(self) -> Itinerary {
        let leg = |index: usize, input, max_tokens| Leg {
            stage: STAGES[index].into(),
            job: Job { input, sampling: Sampling { max_tokens, ..Default::default() }, ..Default::default() },
            feeds: (self.spoken && index < 2).then_some(index + 1).into_iter().collect(),
            to_client: index != 1,
        };
        let mut legs = vec![leg(0, Input::Text(self.seed.to_string()), Some(self.tokens))];
        if self.spoken {
            legs.extend([leg(1, Input::Upstream, Some(self.cut)), leg(2, Input::Upstream, None)]);
        }
        legs
    }

    pub fn text(self) -> Vec<u32> {
        (0..self.tokens).map(|index| token(self.seed, index)).collect()
    }

    pub fn audio(self) -> Vec<u8> {
        self.text().into_iter().take(if self.spoken { self.cut as usize } else { 0 }).flat_map(speak).collect()
    }
}

fn token(seed: u32, index: u32) -> u32 {
    (seed ^ index).wrapping_mul(2_654_435_761) >> 8
}

fn speak(token: u32) -> impl Iterator<Item = u8> {
    (0..token % 150).map(move |at| token.wrapping_add(at) as u8)
}

pub struct Toy {
    tokens: VecDeque<u32>,
    bytes: VecDeque<u8>,
    tokens_left: u32,
    ended: bool,
}

impl Toy {
    pub fn new(job: Job) -> Result<Self, Fault> {
        let limit = job.sampling.max_tokens.unwrap_or(u32::MAX);
        let mut toy = Self { tokens: VecDeque::new(), bytes: VecDeque::new(), tokens_left: limit, ended: false };
        if let Input::Text(seed) = job.input {
            let seed =
                seed.parse().ok().filter(|_| limit <= MAX_TOKENS).ok_or(Fault::invalid("input", "is damaged"))?;
            // The journal is replayed as given, so a wrong one shows in the reply.
            let fresh = (job.journal.len() as u32..limit).map(|index| token(seed, index));
            toy.tokens = job.journal.iter().copied().chain(fresh).collect();
            toy.ended = true;
        }
        Ok(toy)
    }

    /// Chunks have any size, so two attempts cut the same bytes in different places.
    pub fn step(&mut self, size: usize) -> Payload {
        if let Some(id) = self.tokens.pop_front() {
            return Payload::Token { id, text: "word".into(), marks: Vec::new() };
        }
        let size = (1 + size % MAX_CHUNK).min(self.bytes.len());
        match size {
            0 => Payload::End(Ending::default()),
            _ => Payload::Bytes(Bytes::from_iter(self.bytes.drain(..size)).into()),
        }
    }
}

impl Work for Toy {
    fn need(&self) -> Need {
        if self.bytes.is_empty() && !self.ended { Need::Input } else { Need::Credit(CHUNK_OVERHEAD + MAX_CHUNK as u64) }
    }

    fn feed(&mut self, payload: Payload) -> anyhow::Result<()> {
        match payload {
            Payload::Token { id, .. } => {
                self.bytes.extend(speak(id));
                self.tokens_left = self.tokens_left.saturating_sub(1);
                self.ended = self.tokens_left == 0;
            }
            Payload::Bytes(bytes) => self.bytes.extend(bytes.data),
            _ => self.ended = true,
        }
        Ok(())
    }
}
