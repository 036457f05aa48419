//! All the links of one node, with their heartbeats.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::{Duration, Instant};

use anyhow::Result;

use crate::link::Link;
use crate::wire::{Packet, Part, Stamp};
use crate::{Message, Micros};

/// How often a node calls [`Links::tick`], and so the time between heartbeats.
pub const TICK: Duration = Duration::from_millis(250);
/// A peer that is silent for this long counts as dead.
pub const PEER_TIMEOUT: Duration = Duration::from_secs(3);

/// Chosen by the end that dials, and never used again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct LinkId(pub u64);

/// Work for the transport.
#[derive(Debug)]
pub enum Effect {
    Dial { link: LinkId, address: String },
    Transmit { link: LinkId, packet: Packet },
    Close { link: LinkId },
}

#[derive(Debug)]
pub enum LinkEvent {
    Message(LinkId, Message),
    /// The link is gone, and some of its messages may be lost.
    Broken(LinkId, String),
}

/// A party to the protocol, which a transport drives.
pub trait Node {
    fn links(&mut self) -> &mut Links;
    fn handle(&mut self, event: LinkEvent);
    /// Called every [`TICK`].
    fn tick(&mut self, _now: Instant) {}

    /// Handles what the links have for this node, and returns the transport's next piece of work.
    fn poll(&mut self) -> Option<Effect> {
        while let Some(event) = self.links().events.pop_front() {
            self.handle(event);
        }
        self.links().poll()
    }
}

pub struct Links {
    incarnation: u64,
    dialled: u64,
    now: Instant,
    open: BTreeMap<LinkId, Link>,
    /// Links that may have a packet to send.
    stirred: BTreeSet<LinkId>,
    effects: VecDeque<Effect>,
    events: VecDeque<LinkEvent>,
}

impl Links {
    /// `incarnation` must be random: link ids count up from it.
    pub fn new(incarnation: u64, now: Instant) -> Self {
        let (open, stirred, effects, events) = Default::default();
        Self { incarnation, dialled: 0, now, open, stirred, effects, events }
    }

    pub fn dial(&mut self, address: &str) -> LinkId {
        self.dialled += 1;
        let link = LinkId(self.incarnation.wrapping_add(self.dialled));
        self.open.insert(link, Link::new(self.incarnation, self.now));
        self.effects.push_back(Effect::Dial { link, address: address.into() });
        link
    }

    /// Fails only for a message that is too large. A broken link takes nothing: its owner is told of the break.
    pub fn send(&mut self, link: LinkId, message: Message) -> Result<()> {
        let Some(open) = self.open.get_mut(&link) else { return Ok(()) };
        self.stirred.insert(link);
        open.send(message)
    }

    /// For messages whose size has a small bound.
    pub(crate) fn tell(&mut self, link: LinkId, message: Message) {
        if let Err(error) = self.send(link, message) {
            self.sever(link, format!("{error:#}"));
        }
    }

    pub fn receive(&mut self, now: Instant, link: LinkId, packet: Packet) {
        self.now = now;
        if let Err(error) = self.accept(link, packet) {
            tracing::warn!("closing link {:016x}: {error:#}", link.0);
            self.sever(link, format!("{error:#}"));
        }
    }

    fn accept(&mut self, link: LinkId, packet: Packet) -> Result<()> {
        let (stamp, part) = packet.decode()?;
        if !self.open.contains_key(&link) {
            match (&part, stamp.seq) {
                (Part::Reset, _) => return Ok(()),
                (_, 0) if stamp.received == 0 => self.open.insert(link, Link::new(self.incarnation, self.now)),
                _ => {
                    self.reset(link);
                    return Ok(());
                }
            };
        }
        self.stirred.insert(link);
        if let Some(open) = self.open.get_mut(&link)
            && let Some(message) = open.receive(self.now, stamp, part, packet)?
        {
            self.events.push_back(LinkEvent::Message(link, message));
        }
        Ok(())
    }

    fn reset(&mut self, link: LinkId) {
        let packet = Packet::new(Stamp::default(), &Part::Reset.encode(), None);
        self.effects.push_back(Effect::Transmit { link, packet });
    }

    /// Breaks a link, and tells the peer if it can still hear.
    pub fn sever(&mut self, link: LinkId, reason: String) {
        if self.open.remove(&link).is_some() {
            self.reset(link);
            self.effects.push_back(Effect::Close { link });
            self.events.push_back(LinkEvent::Broken(link, reason));
        }
    }

    pub fn tick(&mut self, now: Instant) {
        self.now = now;
        let mut silent = Vec::new();
        for (&link, open) in &mut self.open {
            open.beat();
            self.stirred.insert(link);
            if now.duration_since(open.heard) > PEER_TIMEOUT {
                silent.push(link);
            }
        }
        for link in silent {
            self.sever(link, format!("no answer for {} s", PEER_TIMEOUT.as_secs()));
        }
    }

    fn poll(&mut self) -> Option<Effect> {
        if let Some(effect) = self.effects.pop_front() {
            return Some(effect);
        }
        while let Some(&link) = self.stirred.first() {
            if let Some(packet) = self.open.get_mut(&link).and_then(|open| open.poll(self.now)) {
                return Some(Effect::Transmit { link, packet });
            }
            self.stirred.remove(&link);
        }
        None
    }

    /// For a node that is about to act of its own accord.
    pub fn set_now(&mut self, now: Instant) {
        self.now = now;
    }

    pub(crate) fn heard(&self, link: LinkId) -> Option<Instant> {
        self.open.get(&link).map(|open| open.heard)
    }

    /// What turns a time of ours into the peer's.
    pub(crate) fn clock_offset(&self, link: LinkId) -> Micros {
        self.open.get(&link).map_or(0, |open| open.skew.offset())
    }

    /// The time of the last tick or packet.
    pub fn now(&self) -> Instant {
        self.now
    }

    /// The bytes that wait for link credit.
    pub fn queued_bytes(&self) -> u64 {
        self.open.values().map(Link::queued_bytes).sum()
    }

    pub fn is_flushed(&self) -> bool {
        self.open.values().all(Link::is_flushed)
    }
}
