//! The consumer's end of one request's edge: it checks what arrives, and returns credit.

use std::collections::VecDeque;

use anyhow::{Result, ensure};

use crate::message::{Body, LegIndex, Source};
use crate::{Chunk, Kind, LinkId, Micros, Span};

pub struct Inlet {
    pub from: LegIndex,
    window: u64,
    /// The way back to the producer, from its first chunk until it is released.
    link: Option<LinkId>,
    next_seq: u64,
    next_offset: u64,
    received: u64,
    consumed: u64,
    returned: u64,
    ended: bool,
    /// Of the chunks that have come and are not yet consumed.
    spans: VecDeque<Span>,
}

impl Inlet {
    pub fn new(Source { from, window }: Source) -> Self {
        Self {
            from,
            window,
            link: None,
            next_seq: 0,
            next_offset: 0,
            received: 0,
            consumed: 0,
            returned: 0,
            ended: false,
            spans: VecDeque::new(),
        }
    }

    /// Returns the answer for the producer, if the chunk calls for one.
    pub fn accept(&mut self, now: Micros, link: LinkId, chunk: &Chunk) -> Result<Option<(LinkId, Body)>> {
        ensure!(!self.ended, "a chunk came after the end of its stream");
        ensure!(chunk.seq == self.next_seq, "chunk {} came in place of {}", chunk.seq, self.next_seq);
        ensure!(chunk.offset == self.next_offset, "offset {} came in place of {}", chunk.offset, self.next_offset);
        let (&Chunk { seq, making, .. }, kind, bytes) = (chunk, Kind::of(&chunk.payload), chunk.payload.cost());
        self.received += bytes;
        ensure!(self.received - self.returned <= self.window, "the producer overdrew its credit");
        self.spans.push_back(Span { from: self.from, seq, kind, bytes, making, arrived: now, taken: now });
        self.next_seq += 1;
        self.next_offset += chunk.payload.units();
        self.link = Some(link);
        self.ended = chunk.payload.is_end();
        Ok(if self.ended { self.release() } else { None })
    }

    /// Marks the oldest chunk as taken.
    pub fn consume(&mut self, taken: Micros) -> Option<Span> {
        let span = self.spans.pop_front()?;
        self.consumed += span.bytes;
        Some(Span { taken, ..span })
    }

    pub fn consume_all(&mut self, taken: Micros) -> impl Iterator<Item = Span> {
        std::iter::from_fn(move || self.consume(taken))
    }

    /// Credit goes back a quarter of a window at a time. A step needs half at most, so none waits on the remainder.
    pub fn credit(&mut self) -> Option<(LinkId, Body)> {
        let link = self.link.filter(|_| self.consumed - self.returned >= (self.window / 4).max(1))?;
        self.returned = self.consumed;
        Some((link, Body::Credit { consumed: self.consumed }))
    }

    pub fn release(&mut self) -> Option<(LinkId, Body)> {
        Some((self.link.take()?, Body::Release))
    }

    pub fn unconsumed(&self) -> u64 {
        self.received - self.consumed
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Payload;

    fn token(seq: u64, offset: u64) -> Chunk {
        Chunk {
            seq,
            offset,
            making: Default::default(),
            payload: Payload::Token { id: 0, text: "x".repeat(36), marks: Vec::new() },
        }
    }

    #[test]
    fn gaps_and_overdrafts_are_errors() {
        let mut inlet = Inlet::new(Source { from: 0, window: 250 });
        let mut error = |chunk| inlet.accept(0, LinkId(0), &chunk).err().map(|error| error.to_string());
        assert_eq!(error(token(0, 0)), None);
        assert_eq!(error(token(2, 1)).unwrap(), "chunk 2 came in place of 1");
        assert_eq!(error(token(1, 5)).unwrap(), "offset 5 came in place of 1");
        assert_eq!(error(token(1, 1)), None);
        assert_eq!(error(token(2, 2)).unwrap(), "the producer overdrew its credit");
    }
}
