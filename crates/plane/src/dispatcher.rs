//! The gateway's side of the protocol: it reserves a route for each request, and finds another when that is lost.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use crate::inlet::Inlet;
use crate::message::{Body, Destination, LegIndex, Source};
use crate::replicas::{self, Replica, Replicas, Wish};
use crate::session::{Booking, Rescue, Session};
use crate::{
    Attempt, Fault, FaultKind, Itinerary, LinkEvent, LinkId, Links, Message, Node, Notice, Payload, RequestId, TICK,
    Trace, Traces, micros,
};

/// When a whole deployment stops, its replicas are all seen to drain within this time, and none is handed work.
const HANDOVER_DELAY: Duration = TICK.saturating_mul(2);
/// How long a request that was handed over waits, if another gateway took the place that was there for it.
const HANDOVER_TIMEOUT: Duration = Duration::from_secs(30);
/// The replicas of one stage that a request outlives. With no limit, one that kills them would kill them all.
const MAX_LOSSES: usize = 2;

/// A client's request, through all its attempts.
pub type Ticket = u64;

#[derive(Clone, Copy, Default)]
pub struct Policy {
    /// A request whose client takes nothing for this long fails.
    pub stall_timeout: Option<Duration>,
    /// How long after a lost replica was last heard its requests wait for another.
    pub failover_timeout: Duration,
    /// How many ended requests keep their trace.
    pub traces: usize,
}

pub struct Dispatcher {
    links: Links,
    policy: Policy,
    replicas: Replicas,
    sessions: BTreeMap<Ticket, Session>,
    readable: BTreeSet<Ticket>,
    pub traces: Traces,
    /// The requests that were moved off a replica of each stage.
    pub failovers: BTreeMap<String, u64>,
}

impl Dispatcher {
    pub fn new(links: Links, policy: Policy) -> Self {
        let (replicas, sessions, readable, failovers) = Default::default();
        Self { links, policy, replicas, sessions, readable, traces: Traces::new(policy.traces), failovers }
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
    pub fn open(&mut self, ticket: Ticket, trace: Trace, arrived: Instant, legs: Itinerary) {
        self.enter(ticket, trace, arrived, legs, None);
    }

    /// For a later part of work that has begun. It is let in, and waits, as a request that has lost its replica.
    pub fn open_sequel(&mut self, ticket: Ticket, trace: Trace, arrived: Instant, legs: Itinerary) {
        let cause = Fault::unavailable(legs.first().map_or("", |leg| &leg.stage), "has no replica with room");
        let rescue = Rescue { cause, deadline: self.links.now() + self.policy.failover_timeout };
        self.enter(ticket, trace, arrived, legs, Some(rescue));
    }

    fn enter(&mut self, ticket: Ticket, mut trace: Trace, arrived: Instant, legs: Itinerary, rescue: Option<Rescue>) {
        let stages = legs.iter().map(|leg| leg.stage.clone()).collect();
        trace.recorded = self.traces.begin(ticket, trace, micros(arrived), stages);
        let mut session = Session::new(RequestId { number: ticket, attempt: 0 }, trace, legs, arrived);
        session.rescue = rescue;
        self.sessions.insert(ticket, session);
        self.book(ticket, None);
    }

    /// Forgets a request, and cancels whatever is left of it.
    pub fn close(&mut self, ticket: Ticket) {
        self.finish(ticket, "cancelled");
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
        self.traces.add(session.id, None, session.consume(&mut self.links));
        match &session.fault {
            Some(fault) if session.inbox.is_empty() => Err(fault.clone()),
            _ => Ok(std::mem::take(&mut session.inbox)),
        }
    }

    fn route(&self, session: &Session, resumed: bool) -> Result<Vec<LinkId>, Fault> {
        let (ticket, avoid) = (session.id.number, &session.avoid[..]);
        let wishes =
            session.legs.iter().map(|leg| Wish { stage: &leg.stage, input: &leg.job.input, ticket, resumed, avoid });
        wishes.map(|wish| replicas::pick(&self.replicas, wish)).collect()
    }

    /// Reserves a route. With none to be had, a request that had begun waits, and a new one is refused.
    fn book(&mut self, ticket: Ticket, refusal: Option<Fault>) {
        let Some(session) = self.sessions.get(&ticket) else { return };
        let mut route = match (self.route(session, session.rescue.is_some()), &session.rescue) {
            (Ok(route), _) => route,
            (Err(_), Some(rescue)) if self.links.now() < rescue.deadline => return,
            (Err(_), Some(rescue)) => return self.fail(ticket, rescue.cause.clone()),
            (Err(fault), None) => return self.fail(ticket, refusal.unwrap_or(fault)),
        };
        // Whatever ended the first attempt, the next does not depend on two replicas.
        if let Some(session) = self.sessions.get_mut(&ticket).filter(|session| session.id.attempt == 0)
            && let Some((leader, helper)) = replicas::pick_helper(&self.replicas, &session.legs, &route)
        {
            session.add_helper(leader);
            self.traces.add_leg(ticket, &session.legs[leader].stage);
            route.push(helper);
        }
        if let Err(error) = self.reserve(ticket, &route) {
            self.fail(ticket, Fault::internal(error));
        }
    }

    fn reserve(&mut self, ticket: Ticket, route: &[LinkId]) -> anyhow::Result<()> {
        let Some(session) = self.sessions.get_mut(&ticket) else { return Ok(()) };
        let source = |(from, link)| Source { from: from as LegIndex, window: self.replicas[link].hello.profile.window };
        let sources: Vec<_> = route.iter().enumerate().map(source).collect();
        for (index, (leg, &link)) in session.legs.iter().zip(route).enumerate() {
            let (inlet, replica) = (leg.to_client.then(|| Inlet::new(sources[index])), &self.replicas[&link].hello);
            let (replica, digest) = (replica.replica.clone(), Default::default());
            session.bookings.push(Booking { link, replica, granted: false, done: false, inlet, digest });
            self.replicas.entry(link).and_modify(|replica| replica.held += 1);
            let feeders = session.legs.iter().zip(&sources).filter(|(feeder, _)| feeder.feeds.contains(&index));
            let (job, inputs) = (Box::new(leg.job.clone()), feeders.map(|(_, &source)| source).collect());
            self.links.send(link, session.message(Body::Reserve { job, inputs, resumed: session.rescue.is_some() }))?;
        }
        Ok(())
    }

    /// Gives up the current route. Its late messages will find another attempt number.
    fn unbook(&mut self, ticket: Ticket) {
        let Some(session) = self.sessions.get_mut(&ticket) else { return };
        let unread = session.bookings.iter_mut().filter_map(|booking| booking.inlet.as_mut());
        let now = micros(self.links.now());
        self.traces.add(session.id, None, unread.flat_map(|inlet| inlet.consume_all(now)).collect());
        for booking in std::mem::take(&mut session.bookings).into_iter().filter(|booking| !booking.done) {
            self.replicas.entry(booking.link).and_modify(|replica| replica.held -= 1);
            self.links.tell(booking.link, session.message(Body::Cancel));
        }
        session.drop_helper();
        session.id.attempt = session.id.attempt.wrapping_add(1);
    }

    fn finish(&mut self, ticket: Ticket, outcome: &'static str) {
        self.unbook(ticket);
        self.traces.end(ticket, micros(self.links.now()), outcome);
    }

    fn fail(&mut self, ticket: Ticket, fault: Fault) {
        self.finish(ticket, fault.outcome());
        if let Some(session) = self.sessions.get_mut(&ticket) {
            (session.fault, session.rescue) = (Some(fault), None);
            self.readable.insert(ticket);
        }
    }

    /// Moves the request off the replica that the fault names.
    fn recover(&mut self, ticket: Ticket, fault: Fault) {
        let Some(session) = self.sessions.get_mut(&ticket) else { return };
        let (FaultKind::Busy { stage } | FaultKind::Unavailable { stage }) = &fault.kind else {
            return self.fail(ticket, fault);
        };
        let Some((leg, culprit)) =
            session.bookings.iter().enumerate().find(|(leg, _)| session.legs[*leg].stage == *stage)
        else {
            return self.fail(ticket, fault);
        };
        // A fault names a stage, so it does not say which of two replicas to avoid.
        let is_shared = session.has_helper() && session.legs.last().is_some_and(|helper| helper.stage == *stage);
        session.avoid.extend((!is_shared).then_some(culprit.link));
        if session.is_running() {
            let losses = 1 + session.bereaved.iter().filter(|&&other| other == leg).count();
            if losses > MAX_LOSSES {
                let message = format!("{fault}. That is {losses} times under this request, which may be the cause");
                return self.fail(ticket, Fault { message, ..fault });
            }
            // Stages that share a process die together, and any of them may be the first to be missed.
            let in_process = |other: &usize| session.bookings[*other].replica == culprit.replica;
            session.bereaved.extend((0..session.bookings.len()).filter(in_process));
            let heard = self.replicas.get(&culprit.link).map_or(self.links.now(), |replica| replica.heard);
            session.rescue = Some(Rescue { cause: fault.clone(), deadline: heard + self.policy.failover_timeout });
        }
        self.unbook(ticket);
        self.book(ticket, Some(fault));
    }

    /// Moves each request off the replicas that are leaving, if a whole route is there for it.
    fn hand_over(&mut self, now: Instant) {
        let has_lingered = |replica: &Replica| replica.leaving.is_some_and(|since| now - since >= HANDOVER_DELAY);
        let leaving = self.replicas.iter().filter(|(_, replica)| has_lingered(replica));
        for (link, stage) in leaving.map(|(&link, replica)| (link, replica.hello.stage.clone())).collect::<Vec<_>>() {
            for ticket in self.tickets(|session| session.relies_on(link) && session.is_running()) {
                let session = &self.sessions[&ticket];
                if !session.has_begun_a_brittle_file() && self.route(session, true).is_ok() {
                    let cause = Fault::unavailable(&stage, "was shutting down");
                    let rescue = Some(Rescue { cause, deadline: now + HANDOVER_TIMEOUT });
                    self.sessions.entry(ticket).and_modify(|session| session.rescue = rescue);
                    self.unbook(ticket);
                    self.book(ticket, None);
                }
            }
        }
    }

    /// A replica that was passed over has by now either been missed, or may have room again.
    fn book_the_waiting(&mut self) {
        for ticket in self.tickets(|session| session.rescue.is_some() && session.bookings.is_empty()) {
            self.sessions.entry(ticket).and_modify(|session| session.avoid.clear());
            match &self.sessions[&ticket].rescue {
                Some(rescue) if self.links.now() >= rescue.deadline => self.fail(ticket, rescue.cause.clone()),
                _ => self.book(ticket, None),
            }
        }
    }

    fn tickets(&self, wanted: impl Fn(&Session) -> bool) -> Vec<Ticket> {
        self.sessions.iter().filter(|(_, session)| wanted(session)).map(|(&ticket, _)| ticket).collect()
    }

    fn start(&mut self, ticket: Ticket) {
        let Some(session) = self.sessions.get_mut(&ticket) else { return };
        let cause = session.rescue.take().filter(|_| session.id.attempt > 0).map(|rescue| rescue.cause);
        let now = self.links.now();
        if let Some(Fault { kind: FaultKind::Unavailable { stage }, .. }) = &cause {
            *self.failovers.entry(stage.clone()).or_default() += 1;
        }
        let (number, cause) = (session.id.attempt, cause.map(|cause| cause.message));
        let replicas = session.bookings.iter().map(|booking| booking.replica.clone()).collect();
        self.traces.attempt(ticket, Attempt { number, started: micros(now), cause, replicas, spans: Vec::new() });
        session.avoid.clear();
        // A clip may have no other news for minutes.
        if let Some(leg) = session.legs.iter().position(|leg| leg.job.clip.is_some()) {
            session.queue(now, leg, Payload::Notice(Notice::Admitted));
            self.readable.insert(ticket);
        }
        // Last stage first, so that each is ready when its input comes.
        for (index, leg) in session.legs.iter().enumerate().rev() {
            let from = index as LegIndex;
            let workers = leg.feeds.iter().map(|&next| {
                let Replica { hello, .. } = &self.replicas[&session.bookings[next].link];
                Destination { from, stage: hello.stage.clone(), address: Some(hello.address.clone()) }
            });
            // If the link to the gateway breaks, this stage is the one to replace.
            let client = leg.to_client.then(|| Destination { from, stage: leg.stage.clone(), address: None });
            let outputs = workers.chain(client).collect();
            self.links.tell(session.bookings[index].link, session.message(Body::Start { outputs }));
        }
    }

    fn answer(&mut self, link: LinkId, id: RequestId, body: Body) {
        let ticket = id.number;
        let Some(session) = self.sessions.get_mut(&ticket).filter(|session| session.id == id) else { return };
        let has_started = session.is_running();
        match (body, session.bookings.iter_mut().enumerate().find(|(_, booking)| booking.link == link)) {
            (Body::Drew(codes), Some((leg, _))) => session.legs[leg].job.codes.push(codes),
            (Body::Granted, Some((_, booking))) if !booking.granted => {
                booking.granted = true;
                if session.is_running() {
                    self.start(ticket);
                }
            }
            (Body::Done, Some((_, booking))) if has_started && !booking.done => {
                booking.done = true;
                self.replicas.entry(link).and_modify(|replica| replica.held -= 1);
            }
            (Body::Failed(fault), Some(_)) => self.recover(ticket, fault),
            (Body::Data { from, chunk }, _) => match session.collect(&mut self.links, link, from.into(), chunk) {
                Ok(()) => {
                    self.readable.insert(ticket);
                    if session.is_complete() {
                        self.finish(ticket, "completed");
                    }
                }
                Err(error) => self.fail(ticket, Fault::internal(error)),
            },
            _ => {}
        }
    }

    fn lose(&mut self, link: LinkId, reason: &str) {
        let Some(Replica { hello, load, .. }) = self.replicas.get_mut(&link) else { return };
        if !std::mem::replace(&mut load.draining, true) {
            tracing::warn!("lost replica {} of the {} stage: {reason}", hello.replica, hello.stage);
        }
        let fault = Fault::unavailable(&hello.stage, format_args!("was lost: {reason}"));
        for ticket in self.tickets(|session| session.relies_on(link)) {
            self.recover(ticket, fault.clone());
        }
        self.replicas.remove(&link);
    }
}

impl Node for Dispatcher {
    fn links(&mut self) -> &mut Links {
        &mut self.links
    }

    fn handle(&mut self, event: LinkEvent) {
        let now = self.links.now();
        match event {
            LinkEvent::Message(link, Message::Hello(hello)) => {
                tracing::debug!("replica {} of the {} stage joined", hello.replica, hello.stage);
                let (load, vitals, held, leaving) = Default::default();
                self.replicas.entry(link).or_insert(Replica { hello, load, vitals, held, heard: now, leaving });
                self.book_the_waiting();
            }
            LinkEvent::Message(link, Message::Load(load)) => {
                let leaving = |replica: &Replica| replica.leaving.or(load.draining.then_some(now));
                self.replicas
                    .entry(link)
                    .and_modify(|replica| (replica.load, replica.leaving) = (load, leaving(replica)));
            }
            LinkEvent::Message(link, Message::Vitals(vitals)) => {
                self.replicas.entry(link).and_modify(|replica| replica.vitals = vitals);
            }
            LinkEvent::Message(link, Message::Request { id, body: Body::Spans(spans), .. }) => {
                if let Some(replica) = self.replicas.get(&link) {
                    self.traces.add(id, Some(&replica.hello.stage), spans);
                }
            }
            LinkEvent::Message(link, Message::Request { id, body, .. }) => self.answer(link, id, body),
            LinkEvent::Broken(link, reason) => self.lose(link, &reason),
        }
    }

    fn tick(&mut self, now: Instant) {
        for (&link, replica) in &mut self.replicas {
            replica.heard = self.links.heard(link).unwrap_or(replica.heard);
        }
        self.book_the_waiting();
        self.hand_over(now);
        let Some(timeout) = self.policy.stall_timeout else { return };
        for ticket in self.tickets(|session| !session.inbox.is_empty() && now - session.unread_since > timeout) {
            self.sessions.entry(ticket).and_modify(|session| session.inbox.clear());
            let message = format!("the client read nothing for {} s", timeout.as_secs());
            self.fail(ticket, Fault { kind: FaultKind::Stalled, message });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Hello, Job, Leg};

    /// Believing it would leave the route with a replica whose loss nobody minds.
    #[test]
    fn a_stage_cannot_be_done_before_it_is_started() {
        let (now, id, stages) = (Instant::now(), RequestId { number: 0, attempt: 0 }, ["talker", "decoder"]);
        let mut dispatcher = Dispatcher::new(Links::new(0, now), Policy::default());
        for (link, stage) in (0..).zip(stages) {
            let hello = Hello { stage: stage.into(), capacity: 1, ..Hello::default() };
            dispatcher.handle(LinkEvent::Message(LinkId(link), Message::Hello(hello)));
        }
        let [talker, decoder] = stages.map(|stage| Leg::alone(stage, Job::default()));
        dispatcher.open(0, Trace::default(), now, vec![Leg { feeds: vec![1], ..talker }, decoder]);
        dispatcher.answer(LinkId(1), id, Body::Granted);
        dispatcher.answer(LinkId(1), id, Body::Done);
        assert!(dispatcher.replicas().all(|replica| replica.held == 1));
        dispatcher.lose(LinkId(1), "it died");
        dispatcher.answer(LinkId(0), id, Body::Granted);
        assert_eq!(dispatcher.take(0).unwrap_err().message, "the decoder stage was lost: it died");
        assert!(dispatcher.replicas().all(|replica| replica.held == 0));
    }
}
