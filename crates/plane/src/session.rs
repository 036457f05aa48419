//! A client's request at the gateway, through all its attempts: its route, its journal, and what the client has.

use std::hash::{DefaultHasher, Hasher};
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};

use crate::inlet::Inlet;
use crate::message::Body;
use crate::{
    Chunk, ClipFile, Fault, Framing, Job, LinkId, Links, Message, Payload, RequestId, Role, Span, Trace, micros,
};

/// One stage's part in a request.
#[derive(Clone, Debug)]
pub struct Leg {
    pub stage: String,
    pub job: Job,
    /// The later legs that take this one's output.
    pub feeds: Vec<usize>,
    pub to_client: bool,
}

pub type Itinerary = Vec<Leg>;

impl Leg {
    /// The only leg of its request.
    pub fn alone(stage: &str, job: Job) -> Self {
        Self { stage: stage.into(), job, feeds: Vec::new(), to_client: true }
    }

    fn cast(&mut self, role: Option<Role>) {
        self.job.clip.iter_mut().for_each(|clip| clip.role = role);
    }

    /// Whether the least difference in what is encoded moves all the later bytes of its file.
    fn is_brittle(&self) -> bool {
        match (&self.job.clip, &self.job.speech) {
            (Some(clip), _) => !matches!(clip.file, ClipFile::Npy | ClipFile::NpyF32),
            (None, speech) => speech.as_ref().is_some_and(|speech| speech.framing == Framing::Uneven),
        }
    }
}

/// A leg of the current attempt.
pub struct Booking {
    pub link: LinkId,
    pub replica: String,
    pub granted: bool,
    pub done: bool,
    /// Present if the leg's output goes to the client.
    pub inlet: Option<Inlet>,
    /// Of the bytes of a brittle file that this attempt has given.
    pub digest: DefaultHasher,
}

/// How much of a leg's output has come, in any attempt.
#[derive(Clone, Copy, Default)]
struct Progress {
    offset: u64,
    digest: Option<u64>,
    ended: bool,
}

/// A request that had begun is between routes.
pub struct Rescue {
    pub cause: Fault,
    pub deadline: Instant,
}

pub struct Session {
    pub id: RequestId,
    pub trace: Trace,
    pub legs: Itinerary,
    progress: Vec<Progress>,
    /// Empty between routes, and once the request is complete or has failed.
    pub bookings: Vec<Booking>,
    pub avoid: Vec<LinkId>,
    /// The leg of each worker that was lost under it.
    pub bereaved: Vec<usize>,
    pub rescue: Option<Rescue>,
    pub inbox: Vec<(usize, Payload)>,
    /// When the inbox last stopped being empty.
    pub unread_since: Instant,
    pub fault: Option<Fault>,
}

impl Session {
    pub fn new(id: RequestId, trace: Trace, legs: Itinerary, now: Instant) -> Self {
        let (bookings, avoid, bereaved, rescue, inbox, fault) = Default::default();
        let progress = vec![Progress::default(); legs.len()];
        Self { id, trace, legs, progress, bookings, avoid, bereaved, rescue, inbox, unread_since: now, fault }
    }

    pub fn message(&self, body: Body) -> Message {
        Message::Request { id: self.id, trace: self.trace, body }
    }

    pub fn is_running(&self) -> bool {
        !self.bookings.is_empty() && self.bookings.iter().all(|booking| booking.granted)
    }

    pub fn is_complete(&self) -> bool {
        self.legs.iter().zip(&self.progress).all(|(leg, so_far)| !leg.to_client || so_far.ended)
    }

    pub fn relies_on(&self, link: LinkId) -> bool {
        self.bookings.iter().any(|booking| booking.link == link && !booking.done)
    }

    /// Adds a last leg, which helps `leader`: it has the same input, and the two feed each other.
    pub fn add_helper(&mut self, leader: usize) {
        let (index, mut helper) =
            (self.legs.len(), Leg { feeds: vec![leader], to_client: false, ..self.legs[leader].clone() });
        self.legs.iter_mut().filter(|leg| leg.feeds.contains(&leader)).for_each(|leg| leg.feeds.push(index));
        self.legs[leader].feeds.push(index);
        self.legs[leader].cast(Some(Role::Leader));
        helper.cast(Some(Role::Helper));
        self.legs.push(helper);
    }

    pub fn has_helper(&self) -> bool {
        self.legs.len() > self.progress.len()
    }

    pub fn drop_helper(&mut self) {
        let count = self.progress.len();
        self.legs.truncate(count);
        for leg in &mut self.legs {
            leg.feeds.retain(|&next| next < count);
            leg.cast(None);
        }
    }

    pub fn has_begun_a_brittle_file(&self) -> bool {
        self.progress.iter().any(|so_far| so_far.digest.is_some())
    }

    /// Returns the credit of all that has come, and gives its spans.
    pub fn consume(&mut self, links: &mut Links) -> Vec<Span> {
        let (mut spans, now) = (Vec::new(), micros(links.now()));
        for inlet in self.bookings.iter_mut().filter_map(|booking| booking.inlet.as_mut()) {
            spans.extend(inlet.consume_all(now));
            if let Some((link, body)) = inlet.credit() {
                links.tell(link, Message::Request { id: self.id, trace: self.trace, body });
            }
        }
        spans
    }

    /// Journals a chunk and queues it for the client, less whatever an earlier attempt gave.
    pub fn collect(&mut self, links: &mut Links, link: LinkId, leg: usize, chunk: Chunk) -> Result<()> {
        let booking = self.bookings.get_mut(leg).context("a chunk came from outside the route")?;
        let inlet = booking.inlet.as_mut().context("a chunk came from a stage that does not face the client")?;
        if let Some((link, body)) = inlet.accept(micros(links.now()), link, &chunk)? {
            links.tell(link, Message::Request { id: self.id, trace: self.trace, body });
        }
        let (progress, end) = (&mut self.progress[leg], chunk.offset + chunk.payload.units());
        let fresh = match chunk.payload {
            Payload::Snapshot(snapshot) => {
                self.legs[leg].job.snapshot = Some(snapshot);
                return Ok(());
            }
            Payload::Notice(_) => {
                self.queue(links.now(), leg, chunk.payload);
                return Ok(());
            }
            Payload::End(_) if end < progress.offset => bail!("the resumed output is shorter than the first"),
            Payload::End(_) if progress.ended => return Ok(()),
            Payload::End(_) => chunk.payload,
            Payload::Token { .. } if end <= progress.offset => return Ok(()),
            Payload::Token { id, .. } => {
                self.legs[leg].job.journal.push(id);
                chunk.payload
            }
            Payload::Bytes(mut bytes) => {
                let known = progress.offset.clamp(chunk.offset, end) - chunk.offset;
                let known = bytes.data.split_to(bytes.data.len().min(known as usize));
                if self.legs[leg].is_brittle() {
                    booking.digest.write(&known);
                    if end >= progress.offset {
                        let is_same = progress.digest.is_none_or(|digest| digest == booking.digest.finish());
                        ensure!(is_same, "the file was made again on another replica, and does not join the first");
                        booking.digest.write(&bytes.data);
                        progress.digest = Some(booking.digest.finish());
                    }
                }
                if bytes.data.is_empty() {
                    return Ok(());
                }
                if self.legs[leg].job.clip.is_none() {
                    self.legs
                        .iter_mut()
                        .filter_map(|leg| leg.job.speech.as_mut())
                        .for_each(|speech| speech.delivered = end);
                }
                Payload::Bytes(bytes.data.into())
            }
            _ => bail!("a client takes only text and encoded files"),
        };
        (progress.offset, progress.ended) = (end, fresh.is_end());
        self.queue(links.now(), leg, fresh);
        Ok(())
    }

    pub fn queue(&mut self, now: Instant, leg: usize, payload: Payload) {
        if self.inbox.is_empty() {
            self.unread_since = now;
        }
        self.inbox.push((leg, payload));
    }
}

#[cfg(test)]
mod tests {
    use bytes::Bytes;

    use super::*;
    use crate::Speech;
    use crate::message::Source;

    /// What the client gets of attempts that each send these pieces.
    fn join(framing: Framing, attempts: [&[&'static str]; 2]) -> Result<Vec<u8>> {
        let (now, id) = (Instant::now(), RequestId { number: 0, attempt: 0 });
        let job = Job { speech: Some(Speech { framing, ..Speech::default() }), ..Job::default() };
        let leg = Leg::alone("", job);
        let (mut session, mut links) = (Session::new(id, Trace::default(), vec![leg], now), Links::new(0, now));
        for pieces in attempts {
            let (inlet, (replica, digest)) = (Some(Inlet::new(Source { from: 0, window: 1000 })), Default::default());
            session.bookings = vec![Booking { link: LinkId(0), replica, granted: true, done: false, inlet, digest }];
            let mut offset = 0;
            for (seq, piece) in (0..).zip(pieces) {
                let payload = Payload::Bytes(Bytes::from(*piece).into());
                session.collect(
                    &mut links,
                    LinkId(0),
                    0,
                    Chunk { seq, offset, making: Default::default(), payload },
                )?;
                offset += piece.len() as u64;
            }
        }
        Ok(session.inbox.iter().flat_map(|(_, payload)| payload.tensor().unwrap().data.to_vec()).collect())
    }

    #[test]
    fn a_brittle_file_goes_on_only_if_it_was_made_the_same_again() {
        for again in [&["a", "bcd", "ef"][..], &["abcde", "f"], &["abcdef"]] {
            assert_eq!(join(Framing::Uneven, [&["ab", "cde"], again]).unwrap(), b"abcdef");
        }
        assert!(
            join(Framing::Uneven, [&["ab", "cde"], &["aX", "cdef"]]).unwrap_err().to_string().contains("does not join")
        );
        assert_eq!(join(Framing::Samples, [&["ab", "cde"], &["aX", "cdef"]]).unwrap(), b"abcdef");
    }
}
