//! The gateway's side of the protocol: it reserves a route for each request, collects what comes back, and keeps
//! the journal from which the request can begin again on another route.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use anyhow::{Context, bail};

use crate::inlet::Inlet;
use crate::message::{Body, Destination, LegIndex, Source};
use crate::replicas::{self, Replica, Replicas};
use crate::{
    Chunk, ClipFile, Fault, FaultKind, Job, LinkEvent, LinkId, Links, Message, Node, Notice, Payload, RequestId, Trace,
};

/// A request that loses two replicas may be what kills them.
const MAX_LOSSES: u8 = 1;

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

/// A client's request, through all its attempts.
pub type Ticket = u64;

/// A leg of the current attempt.
struct Booking {
    replica: LinkId,
    granted: bool,
    done: bool,
    /// Present if the leg's output goes to the client.
    inlet: Option<Inlet>,
    /// The cost of what has come but is not yet taken.
    untaken: u64,
}

/// How much of a leg's output has come, in any attempt.
#[derive(Clone, Copy, Default)]
struct Progress {
    offset: u64,
    ended: bool,
}

struct Session {
    id: RequestId,
    trace: Trace,
    legs: Itinerary,
    progress: Vec<Progress>,
    /// Empty once the request is complete or has failed.
    bookings: Vec<Booking>,
    avoid: Vec<LinkId>,
    losses: u8,
    inbox: Vec<(usize, Payload)>,
    /// When the inbox last stopped being empty.
    unread_since: Instant,
    fault: Option<Fault>,
}

pub struct Dispatcher {
    links: Links,
    replicas: Replicas,
    sessions: BTreeMap<Ticket, Session>,
    readable: BTreeSet<Ticket>,
    stall_timeout: Duration,
}

impl Dispatcher {
    /// A request whose client takes nothing for `stall_timeout` fails.
    pub fn new(links: Links, stall_timeout: Duration) -> Self {
        Self { links, replicas: Replicas::new(), sessions: BTreeMap::new(), readable: BTreeSet::new(), stall_timeout }
    }

    pub fn replicas(&self) -> impl Iterator<Item = &Replica> {
        self.replicas.values()
    }

    /// The requests that have not been closed.
    pub fn open_requests(&self) -> usize {
        self.sessions.len()
    }

    /// The bytes that wait for clients to take them.
    pub fn inbox_bytes(&self) -> u64 {
        self.sessions.values().flat_map(|session| &session.inbox).map(|(_, payload)| payload.cost()).sum()
    }

    /// Asks a replica of each stage for a place. Output and faults both come by [`Self::take`].
    pub fn open(&mut self, ticket: Ticket, trace: Trace, legs: Itinerary) {
        let session = Session {
            id: RequestId { number: ticket, attempt: 0 },
            trace,
            progress: vec![Progress::default(); legs.len()],
            legs,
            bookings: Vec::new(),
            avoid: Vec::new(),
            losses: 0,
            inbox: Vec::new(),
            unread_since: self.links.now(),
            fault: None,
        };
        self.sessions.insert(ticket, session);
        if let Err(fault) = self.book(ticket) {
            self.fail(ticket, fault);
        }
    }

    /// Forgets a request, and cancels whatever is left of it.
    pub fn close(&mut self, ticket: Ticket) {
        self.unbook(ticket);
        self.sessions.remove(&ticket);
        self.readable.remove(&ticket);
    }

    /// A request for which [`Self::take`] has something new.
    pub fn poll_readable(&mut self) -> Option<Ticket> {
        self.readable.pop_first()
    }

    /// Hands over the outputs that have come, each with its leg, and returns their credit. A fault follows them.
    pub fn take(&mut self, ticket: Ticket) -> Result<Vec<(usize, Payload)>, Fault> {
        let session = self.sessions.get_mut(&ticket).ok_or_else(|| Fault::internal("the request is closed"))?;
        for booking in &mut session.bookings {
            let untaken = std::mem::take(&mut booking.untaken);
            if let Some((link, body)) = booking.inlet.as_mut().and_then(|inlet| inlet.consume(untaken)) {
                self.links.tell(link, Message::Request { id: session.id, trace: session.trace, body });
            }
        }
        match &session.fault {
            Some(fault) if session.inbox.is_empty() => Err(fault.clone()),
            _ => Ok(std::mem::take(&mut session.inbox)),
        }
    }

    fn book(&mut self, ticket: Ticket) -> Result<(), Fault> {
        let Some(session) = self.sessions.get_mut(&ticket) else { return Ok(()) };
        let route = session.legs.iter().map(|leg| replicas::pick(&self.replicas, &leg.stage, &session.avoid));
        let route = route.collect::<Result<Vec<_>, _>>()?;
        let source = |(from, link)| Source { from: from as LegIndex, window: self.replicas[link].hello.profile.window };
        let sources: Vec<_> = route.iter().enumerate().map(source).collect();
        for (index, (leg, &replica)) in session.legs.iter().zip(&route).enumerate() {
            let inlet = leg.to_client.then(|| Inlet::new(sources[index]));
            session.bookings.push(Booking { replica, granted: false, done: false, inlet, untaken: 0 });
            self.replicas.entry(replica).and_modify(|replica| replica.held += 1);
            let feeders = session.legs.iter().zip(&sources).filter(|(feeder, _)| feeder.feeds.contains(&index));
            let body =
                Body::Reserve { job: Box::new(leg.job.clone()), inputs: feeders.map(|(_, &source)| source).collect() };
            let message = Message::Request { id: session.id, trace: session.trace, body };
            self.links.send(replica, message).map_err(Fault::internal)?;
        }
        Ok(())
    }

    /// Gives up the current route. Its late messages will find another attempt number.
    fn unbook(&mut self, ticket: Ticket) {
        let Some(session) = self.sessions.get_mut(&ticket) else { return };
        for booking in session.bookings.drain(..).filter(|booking| !booking.done) {
            self.replicas.entry(booking.replica).and_modify(|replica| replica.held -= 1);
            self.links
                .tell(booking.replica, Message::Request { id: session.id, trace: session.trace, body: Body::Cancel });
        }
        session.id.attempt += 1;
    }

    fn fail(&mut self, ticket: Ticket, fault: Fault) {
        self.unbook(ticket);
        if let Some(session) = self.sessions.get_mut(&ticket) {
            session.fault = Some(fault);
            self.readable.insert(ticket);
        }
    }

    /// Moves the request off the replica that the fault names, if another will take it.
    fn recover(&mut self, ticket: Ticket, fault: Fault) {
        let Some(session) = self.sessions.get_mut(&ticket) else { return };
        let (FaultKind::Busy { stage } | FaultKind::Unavailable { stage }) = &fault.kind else {
            return self.fail(ticket, fault);
        };
        let culprits = session.legs.iter().zip(&session.bookings).filter(|(leg, _)| leg.stage == *stage);
        session.avoid.extend(culprits.map(|(_, booking)| booking.replica));
        session.losses += u8::from(session.bookings.iter().all(|booking| booking.granted));
        let may_retry = session.losses <= MAX_LOSSES && !session.has_begun_a_whole_file();
        self.unbook(ticket);
        if !may_retry || self.book(ticket).is_err() {
            self.fail(ticket, fault);
        }
    }

    fn start(&mut self, ticket: Ticket) {
        let Some(session) = self.sessions.get_mut(&ticket) else { return };
        // A clip may have no other news for minutes.
        if let Some(leg) = session.legs.iter().position(|leg| leg.job.clip.is_some()) {
            session.queue(self.links.now(), leg, Payload::Notice(Notice::Admitted));
            self.readable.insert(ticket);
        }
        // Last stage first, so that each is ready when its input comes.
        for (index, leg) in session.legs.iter().enumerate().rev() {
            let from = index as LegIndex;
            let workers = leg.feeds.iter().map(|&next| {
                let Replica { hello, .. } = &self.replicas[&session.bookings[next].replica];
                Destination { from, stage: hello.stage.clone(), address: Some(hello.address.clone()) }
            });
            // If the link to the gateway breaks, this stage is the one to replace.
            let client = leg.to_client.then(|| Destination { from, stage: leg.stage.clone(), address: None });
            let body = Body::Start { outputs: workers.chain(client).collect() };
            self.links
                .tell(session.bookings[index].replica, Message::Request { id: session.id, trace: session.trace, body });
        }
    }

    fn answer(&mut self, link: LinkId, id: RequestId, body: Body) {
        let ticket = id.number;
        let Some(session) = self.sessions.get_mut(&ticket).filter(|session| session.id == id) else { return };
        match (body, session.bookings.iter_mut().find(|booking| booking.replica == link)) {
            (Body::Granted, Some(booking)) => {
                booking.granted = true;
                if session.bookings.iter().all(|booking| booking.granted) {
                    self.start(ticket);
                }
            }
            (Body::Done, Some(booking)) if booking.granted && !booking.done => {
                booking.done = true;
                self.replicas.entry(link).and_modify(|replica| replica.held -= 1);
            }
            (Body::Failed(fault), Some(_)) => self.recover(ticket, fault),
            (Body::Data { from, chunk }, _) => match session.collect(&mut self.links, link, from.into(), chunk) {
                Ok(()) => {
                    self.readable.insert(ticket);
                    if session.legs.iter().zip(&session.progress).all(|(leg, so_far)| !leg.to_client || so_far.ended) {
                        self.unbook(ticket);
                    }
                }
                Err(error) => self.fail(ticket, Fault::internal(error)),
            },
            _ => {}
        }
    }

    fn lose(&mut self, link: LinkId, reason: &str) {
        let Some(Replica { hello, load, .. }) = self.replicas.remove(&link) else { return };
        if !load.draining {
            tracing::warn!("lost replica {} of the {} stage: {reason}", hello.replica, hello.stage);
        }
        let relies =
            |session: &Session| session.bookings.iter().any(|booking| booking.replica == link && !booking.done);
        let tickets: Vec<_> =
            self.sessions.iter().filter(|(_, session)| relies(session)).map(|(&ticket, _)| ticket).collect();
        for ticket in tickets {
            self.recover(ticket, Fault::unavailable(&hello.stage, format_args!("was lost: {reason}")));
        }
    }
}

impl Session {
    /// Journals a chunk and queues it for the client, less whatever an earlier attempt gave.
    fn collect(&mut self, links: &mut Links, link: LinkId, leg: usize, chunk: Chunk) -> anyhow::Result<()> {
        let booking = self.bookings.get_mut(leg).context("a chunk came from outside the route")?;
        let inlet = booking.inlet.as_mut().context("a chunk came from a stage that does not face the client")?;
        if let Some((link, body)) = inlet.accept(link, &chunk)? {
            links.tell(link, Message::Request { id: self.id, trace: self.trace, body });
        }
        booking.untaken += chunk.payload.cost();
        let progress = &mut self.progress[leg];
        let (known, end) = (progress.offset.saturating_sub(chunk.offset), chunk.offset + chunk.payload.units());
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
            _ if end <= progress.offset => return Ok(()),
            Payload::Token { id, .. } => {
                self.legs[leg].job.journal.push(id);
                chunk.payload
            }
            Payload::Bytes(bytes) => Payload::Bytes(bytes.data.slice(bytes.data.len().min(known as usize)..).into()),
            _ => bail!("a client takes only text and encoded files"),
        };
        *progress = Progress { offset: end, ended: fresh.is_end() };
        self.queue(links.now(), leg, fresh);
        Ok(())
    }

    fn queue(&mut self, now: Instant, leg: usize, payload: Payload) {
        if self.inbox.is_empty() {
            self.unread_since = now;
        }
        self.inbox.push((leg, payload));
    }

    /// Whether part of a compressed picture has come. One pixel's difference in another attempt would change all its
    /// bytes, so the two could not be joined.
    fn has_begun_a_whole_file(&self) -> bool {
        let files = self.legs.iter().zip(&self.progress).filter(|(_, so_far)| so_far.offset > 0);
        files
            .filter_map(|(leg, _)| leg.job.clip.as_ref())
            .any(|clip| !matches!(clip.file, ClipFile::Npy | ClipFile::NpyF32))
    }
}

impl Node for Dispatcher {
    fn links(&mut self) -> &mut Links {
        &mut self.links
    }

    fn handle(&mut self, event: LinkEvent) {
        match event {
            LinkEvent::Message(link, Message::Hello(hello)) => {
                tracing::debug!("replica {} of the {} stage joined", hello.replica, hello.stage);
                let replica = Replica { hello, load: Default::default(), metrics: String::new(), held: 0 };
                self.replicas.entry(link).or_insert(replica);
            }
            LinkEvent::Message(link, Message::Load(load)) => {
                self.replicas.entry(link).and_modify(|replica| replica.load = load);
            }
            LinkEvent::Message(link, Message::Metrics(text)) => {
                self.replicas.entry(link).and_modify(|replica| replica.metrics = text);
            }
            LinkEvent::Message(link, Message::Request { id, body, .. }) => self.answer(link, id, body),
            LinkEvent::Broken(link, reason) => self.lose(link, &reason),
        }
    }

    fn tick(&mut self, now: Instant) {
        let stalled = self.sessions.iter_mut().filter(|(_, session)| {
            !session.inbox.is_empty() && now.duration_since(session.unread_since) > self.stall_timeout
        });
        let stalled: Vec<_> = stalled.map(|(&ticket, session)| (ticket, std::mem::take(&mut session.inbox))).collect();
        for (ticket, _unread) in stalled {
            let message = format!("the client read nothing for {} s", self.stall_timeout.as_secs());
            self.fail(ticket, Fault { kind: FaultKind::Stalled, message });
        }
    }
}
