//! One end of a link: an ordered stream of messages that is either whole or broken.
//!
//! A ZeroMQ reconnect loses what was in flight, so packets are numbered and any gap breaks the link.

use std::collections::{HashMap, VecDeque};
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;

use crate::clock::Skew;
use crate::wire::{MAX_FRAME_BYTES, MAX_TENSOR_BYTES, Packet, Part, Stamp};
use crate::{Measured, Message, RawTensor, RequestId, micros};

/// The bytes that may be sent but unread. The peer returns them on receipt, whoever consumes them and whenever,
/// so a paused request takes none.
const WINDOW: u64 = 2 * MAX_FRAME_BYTES as u64;

/// An encoded [`Part`] and its frame of data.
type Unsent = (Vec<u8>, Option<Bytes>);

pub struct Link {
    incarnation: u64,
    peer_incarnation: Option<u64>,
    next_seq: u64,
    expected_seq: u64,
    sent: u64,
    /// `sent`, as of the last packet that was no heartbeat.
    sent_in_earnest: u64,
    acknowledged: u64,
    received: u64,
    reported: u64,
    /// A queue per request. They take turns, so nothing small waits for the whole of something large.
    queues: VecDeque<(Option<RequestId>, VecDeque<Unsent>)>,
    partial: HashMap<RequestId, (Message, Vec<u8>)>,
    heartbeat_due: bool,
    pub heard: Instant,
    pub skew: Skew,
}

impl Link {
    pub fn new(incarnation: u64, now: Instant) -> Self {
        Self {
            incarnation,
            peer_incarnation: None,
            next_seq: 0,
            expected_seq: 0,
            sent: 0,
            sent_in_earnest: 0,
            acknowledged: 0,
            received: 0,
            reported: 0,
            queues: VecDeque::new(),
            partial: HashMap::new(),
            heartbeat_due: true,
            heard: now,
            skew: Skew::default(),
        }
    }

    pub fn send(&mut self, mut message: Message) -> Result<()> {
        let request = message.request();
        let mut fragments = Vec::new();
        for tensor in message.tensors_mut() {
            ensure!(tensor.bytes() == tensor.data.len() as u64, "a tensor's data does not fill its shape");
            check_tensor_size(tensor.bytes())?;
            let data = std::mem::take(&mut tensor.data);
            fragments.extend(data.chunks(MAX_FRAME_BYTES).map(|fragment| data.slice_ref(fragment)));
        }
        let header = Part::Message(message).encode();
        Part::check_size(&header)?;

        let mut fragments = fragments.into_iter();
        let turn = self.queues.iter().position(|(owner, _)| *owner == request).unwrap_or_else(|| {
            self.queues.push_back((request, VecDeque::new()));
            self.queues.len() - 1
        });
        let queue = &mut self.queues[turn].1;
        queue.push_back((header, fragments.next()));
        if let Some(request) = request {
            queue.extend(fragments.map(|fragment| (Part::Fragment(request).encode(), Some(fragment))));
        }
        Ok(())
    }

    pub fn beat(&mut self) {
        self.heartbeat_due = true;
        self.skew.age();
    }

    /// The next packet that the link's credit allows.
    pub fn poll(&mut self, now: Instant) -> Option<Packet> {
        if self.sent - self.acknowledged < WINDOW
            && let Some((owner, mut queue)) = self.queues.pop_front()
        {
            let (part, data) = queue.pop_front()?;
            if !queue.is_empty() {
                self.queues.push_back((owner, queue));
            }
            let packet = self.stamp(now, &part, data);
            self.sent_in_earnest = self.sent;
            return Some(packet);
        }
        let owes_credit = self.received - self.reported >= WINDOW / 4;
        (self.heartbeat_due || owes_credit).then(|| self.stamp(now, &Part::Heartbeat.encode(), None))
    }

    fn stamp(&mut self, now: Instant, part: &[u8], data: Option<Bytes>) -> Packet {
        let (clock, least_lag) = (micros(now), self.skew.least_lag);
        let stamp =
            Stamp { incarnation: self.incarnation, seq: self.next_seq, received: self.received, clock, least_lag };
        let packet = Packet::new(stamp, part, data);
        self.next_seq += 1;
        self.sent += packet.size();
        self.reported = self.received;
        self.heartbeat_due = false;
        packet
    }

    /// Returns the message that this packet completes. An error breaks the link.
    pub fn receive(&mut self, now: Instant, stamp: Stamp, part: Part, packet: Packet) -> Result<Option<Message>> {
        ensure!(!matches!(part, Part::Reset), "the peer reset the link");
        ensure!(*self.peer_incarnation.get_or_insert(stamp.incarnation) == stamp.incarnation, "the peer restarted");
        ensure!(stamp.seq == self.expected_seq, "packet {} came in place of {}", stamp.seq, self.expected_seq);
        ensure!(stamp.received <= self.sent, "the peer acknowledged bytes that were never sent");
        self.expected_seq += 1;
        self.acknowledged = stamp.received;
        self.received += packet.size();
        self.heard = now;
        self.skew.observe(now, stamp.clock, stamp.least_lag);

        let data = packet.data.unwrap_or_default();
        match part {
            Part::Heartbeat | Part::Reset => Ok(None),
            Part::Message(message) => self.assemble(message, Vec::new(), data),
            Part::Fragment(request) => {
                let (message, buffer) = self.partial.remove(&request).context("a fragment belongs to no message")?;
                self.assemble(message, buffer, data)
            }
        }
    }

    fn assemble(&mut self, mut message: Message, mut buffer: Vec<u8>, data: Bytes) -> Result<Option<Message>> {
        let unfilled = |tensor: &RawTensor| tensor.data.is_empty() && tensor.bytes() > 0;
        let (Some(request), Some(tensor)) =
            (message.request(), message.tensors_mut().iter_mut().find(|tensor| unfilled(tensor)))
        else {
            ensure!(data.is_empty(), "data came with a message that has no tensor");
            return Ok(Some(message));
        };
        check_tensor_size(tensor.bytes())?;
        let missing = tensor.bytes() as usize - buffer.len();
        if data.len() != missing.min(MAX_FRAME_BYTES) {
            bail!(
                "a frame of {} bytes does not fit a {:?} tensor of shape {:?}",
                data.len(),
                tensor.dtype,
                tensor.shape
            );
        }
        if buffer.is_empty() && data.len() == missing {
            tensor.data = data;
        } else {
            // Room is made in few steps, but never far ahead of the bytes that have come.
            if buffer.capacity() < buffer.len() + data.len() {
                buffer.reserve_exact(missing.min(16 * (buffer.len() + data.len())));
            }
            buffer.extend_from_slice(&data);
            if data.len() == missing {
                tensor.data = std::mem::take(&mut buffer).into();
            }
        }
        if !message.tensors_mut().iter().any(unfilled) {
            return Ok(Some(message));
        }
        ensure!(self.partial.insert(request, (message, buffer)).is_none(), "a message came inside another");
        Ok(None)
    }

    pub fn queued_bytes(&self) -> u64 {
        let unsent = self.queues.iter().flat_map(|(_, queue)| queue);
        unsent.map(|(part, data)| (part.len() + data.as_ref().map_or(0, Bytes::len)) as u64).sum()
    }

    /// Whether the peer has read every message.
    pub fn is_flushed(&self) -> bool {
        self.queues.is_empty() && self.acknowledged >= self.sent_in_earnest
    }
}

fn check_tensor_size(bytes: u64) -> Result<()> {
    ensure!(bytes <= MAX_TENSOR_BYTES, "a tensor of {bytes} bytes is over the limit of {MAX_TENSOR_BYTES}");
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::message::Body;
    use crate::{Chunk, Input, Job, Payload, Trace, Vitals};

    fn data(number: u64, bytes: usize) -> Message {
        let content = Bytes::from_iter((0..bytes).map(|at| (at % 251) as u8));
        let chunk = Chunk { seq: 0, offset: 0, making: Default::default(), payload: Payload::Bytes(content.into()) };
        let id = RequestId { number, attempt: 0 };
        Message::Request { id, trace: Trace::default(), body: Body::Data { from: 0, chunk } }
    }

    fn pair() -> (Link, Link) {
        (Link::new(1, Instant::now()), Link::new(2, Instant::now()))
    }

    fn deliver(to: &mut Link, packet: Packet) -> Result<Option<Message>> {
        let (stamp, part) = packet.decode()?;
        to.receive(Instant::now(), stamp, part, packet)
    }

    #[test]
    fn a_small_message_overtakes_a_large_one_which_arrives_whole() {
        let (mut sender, mut receiver) = pair();
        let (large, small) = (data(1, 5 * MAX_FRAME_BYTES + 7), data(2, 10));
        sender.send(large.clone()).unwrap();
        sender.send(small.clone()).unwrap();
        let mut arrived = Vec::new();
        while !sender.is_flushed() {
            while let Some(packet) = sender.poll(Instant::now()) {
                assert!(sender.sent - sender.acknowledged <= WINDOW + packet.size());
                arrived.extend(deliver(&mut receiver, packet).unwrap());
            }
            receiver.beat();
            deliver(&mut sender, receiver.poll(Instant::now()).unwrap()).unwrap();
        }
        assert!(arrived == [small, large]);
    }

    #[test]
    fn a_job_carries_tracks_of_any_size_outside_its_header() {
        let tracks = [MAX_FRAME_BYTES + 1, 0, 3].map(|bytes| Bytes::from(vec![bytes as u8; bytes]).into()).into();
        let job = Box::new(Job { input: Input::Media { parts: Vec::new(), tracks }, ..Job::default() });
        let (id, body) =
            (RequestId { number: 1, attempt: 0 }, Body::Reserve { job, inputs: Vec::new(), resumed: false });
        let (message, (mut sender, mut receiver)) = (Message::Request { id, trace: Trace::default(), body }, pair());
        sender.send(message.clone()).unwrap();
        let arrived =
            std::iter::from_fn(|| sender.poll(Instant::now())).map(|packet| deliver(&mut receiver, packet).unwrap());
        assert!(arrived.eq([None, None, Some(message)]));
    }

    #[test]
    fn an_unread_link_stops_at_its_window_and_still_beats() {
        let (mut sender, _) = pair();
        sender.send(data(1, 5 * MAX_FRAME_BYTES)).unwrap();
        assert_eq!(std::iter::from_fn(|| sender.poll(Instant::now())).count(), 2);
        sender.beat();
        assert!(matches!(sender.poll(Instant::now()).unwrap().decode().unwrap().1, Part::Heartbeat));
    }

    #[test]
    fn a_lost_packet_or_a_short_frame_breaks_the_link() {
        let (mut sender, mut receiver) = pair();
        sender.send(data(1, 10)).unwrap();
        sender.send(data(1, 10)).unwrap();
        let (mut first, second) = (sender.poll(Instant::now()).unwrap(), sender.poll(Instant::now()).unwrap());
        assert_eq!(deliver(&mut receiver, second).unwrap_err().to_string(), "packet 1 came in place of 0");
        first.data = Some(Bytes::from_static(b"short"));
        assert!(deliver(&mut receiver, first).unwrap_err().to_string().contains("5 bytes does not fit"));
    }

    #[test]
    fn the_difference_of_two_drifting_clocks_is_known_to_within_the_quickest_trip() {
        let ((mut near, mut far), start) = (pair(), Instant::now());
        let at = |micros: u64| start + std::time::Duration::from_micros(micros);
        for tick in 0..2000 {
            // The far clock is an hour ahead and gains 60 parts in a million. Seven trips in eight are held up.
            let (now, ahead) = (tick * 250_000, 3_600_000_000 + tick * 15);
            let (there, back) = (100 + tick % 8 * 9000, 100 + (tick + 3) % 8 * 4000);
            let send = |from: &mut Link, sent, to: &mut Link, arrived| {
                from.beat();
                let packet = from.poll(at(sent)).unwrap();
                let (stamp, part) = packet.decode().unwrap();
                to.receive(at(arrived), stamp, part, packet).unwrap();
            };
            send(&mut near, now, &mut far, now + ahead + there);
            send(&mut far, now + ahead + 100_000, &mut near, now + 100_000 + back);
            assert!(tick < 8 || near.skew.offset().abs_diff(ahead as i64) < 200, "at tick {tick}");
        }
    }

    #[test]
    fn the_largest_header_that_is_sent_is_read() {
        let (mut sender, mut receiver) = pair();
        let job = Box::new(Job { journal: vec![0; MAX_FRAME_BYTES - 200], ..Job::default() });
        let body = Body::Reserve { job, inputs: Vec::new(), resumed: false };
        let message = Message::Request { id: RequestId { number: 1, attempt: 0 }, trace: Trace::default(), body };
        sender.send(message.clone()).unwrap();
        assert!(deliver(&mut receiver, sender.poll(Instant::now()).unwrap()).unwrap() == Some(message));
    }

    #[test]
    fn a_tensors_claimed_size_takes_no_memory_until_its_bytes_come() {
        let (mut message, (_, mut receiver)) = (data(1, 0), pair());
        message.tensors_mut()[0].shape = vec![MAX_TENSOR_BYTES as u32];
        let (part, fragment) = (Part::Message(message).encode(), vec![0; MAX_FRAME_BYTES].into());
        assert!(deliver(&mut receiver, Packet::new(Stamp::default(), &part, Some(fragment))).unwrap().is_none());
        assert!(receiver.partial.values().all(|(_, buffer)| buffer.capacity() <= 16 * MAX_FRAME_BYTES));
    }

    #[test]
    fn an_oversized_header_is_refused_by_its_sender() {
        let (mut sender, _) = pair();
        assert!(
            sender.send(Message::Vitals(Vitals { metrics: "x".repeat(MAX_FRAME_BYTES), ..Vitals::default() })).is_err()
        );
        assert!(sender.is_flushed());
    }
}
