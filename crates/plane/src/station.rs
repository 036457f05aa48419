//! A stage replica's side of the protocol: it grants reservations, and moves chunks and credit between its
//! neighbours and its [`Desk`](crate::Desk).

use std::collections::BTreeMap;
use std::time::Instant;

use anyhow::Context;

use crate::chunk::Recipient;
use crate::inlet::Inlet;
use crate::message::{Body, Destination, LegIndex, Source};
use crate::{
    Chunk, Fault, FaultKind, Hello, Job, LinkEvent, LinkId, Links, Load, Message, Node, Order, Orders, Report,
    RequestId, Span, Trace, guarded, micros,
};

const SPANS_IN_A_MESSAGE: usize = 4096;

/// Validates a job and makes its state. It runs on the actor's thread, so a refusal never waits for the device.
pub type Intake<W> = Box<dyn Fn(Job) -> Result<W, Fault> + Send>;

struct Outlet {
    link: LinkId,
    to: Destination,
    consumed: u64,
    /// The chunks that this consumer was spared, and their cost.
    spared: (u64, u64),
}

#[derive(PartialEq)]
enum Phase {
    Reserved,
    Running,
    /// The last chunk is sent. Until each consumer has it, a broken link must still fail the request.
    Delivering,
}

struct Visit {
    gateway: LinkId,
    trace: Trace,
    phase: Phase,
    inlets: Vec<Inlet>,
    outlets: Vec<Outlet>,
    /// Of the input that was taken since the last tick.
    spans: Vec<Span>,
}

impl Visit {
    /// Spans are kept on this process's clock, and leave on the gateway's.
    fn send_spans(&mut self, links: &mut Links, id: RequestId) {
        let (mut spans, offset) = (std::mem::take(&mut self.spans), links.clock_offset(self.gateway));
        if self.trace.recorded && !spans.is_empty() {
            spans.iter_mut().for_each(|span| (span.arrived, span.taken) = (span.arrived + offset, span.taken + offset));
            for spans in spans.chunks(SPANS_IN_A_MESSAGE) {
                links.tell(self.gateway, Message::Request { id, trace: self.trace, body: Body::Spans(spans.into()) });
            }
        }
    }

    fn release_producers(&mut self, links: &mut Links, id: RequestId) {
        for inlet in &mut self.inlets {
            self.spans.extend(inlet.consume_all(micros(links.now())));
            if let Some((link, body)) = inlet.release() {
                links.tell(link, Message::Request { id, trace: self.trace, body });
            }
        }
        self.send_spans(links, id);
    }
}

/// What has been sent along an edge.
#[derive(Clone, Copy, Default)]
pub struct Traffic {
    pub messages: u64,
    pub bytes: u64,
}

pub struct Station<W> {
    links: Links,
    hello: Hello,
    intake: Intake<W>,
    /// Control links, with the address of each.
    gateways: BTreeMap<LinkId, String>,
    /// Data links, by address.
    consumers: BTreeMap<String, LinkId>,
    visits: BTreeMap<RequestId, Visit>,
    waiting_in_model: u32,
    draining: bool,
    announced: Load,
    pub orders: Orders<W>,
    /// By the consumer's stage.
    pub traffic: BTreeMap<String, Traffic>,
}

impl<W> Station<W> {
    pub fn new(links: Links, hello: Hello, intake: Intake<W>) -> Self {
        let (gateways, consumers, visits, announced, orders, traffic) = Default::default();
        Self {
            links,
            hello,
            intake,
            gateways,
            consumers,
            visits,
            waiting_in_model: 0,
            draining: false,
            announced,
            orders,
            traffic,
        }
    }

    /// Registers with each of these gateways, and keeps doing so. Others are kept until their link breaks.
    pub fn join(&mut self, addresses: &[String]) {
        for address in addresses {
            if !self.draining && !self.gateways.values().any(|joined| joined == address) {
                let link = self.links.dial(address);
                self.gateways.insert(link, address.clone());
                self.links.tell(link, Message::Hello(self.hello.clone()));
                self.links.tell(link, Message::Load(self.announced));
            }
        }
    }

    /// Refuses new requests from now on.
    pub fn drain(&mut self) {
        self.draining = true;
        self.announce();
    }

    /// Whether no request is left and every peer has what was sent.
    pub fn is_idle(&self) -> bool {
        self.visits.is_empty() && self.links.is_flushed()
    }

    pub fn load(&self) -> Load {
        let count = |phase| self.visits.values().filter(|visit| visit.phase == phase).count() as u32;
        let (reserved, started) = (count(Phase::Reserved), count(Phase::Running));
        let queued = self.waiting_in_model.min(started);
        Load { running: started - queued, waiting: reserved + queued, draining: self.draining }
    }

    /// The bytes of input that the model has yet to take.
    pub fn inbox_bytes(&self) -> u64 {
        self.visits.values().flat_map(|visit| &visit.inlets).map(Inlet::unconsumed).sum()
    }

    pub fn broadcast(&mut self, message: &Message) {
        self.gateways.keys().for_each(|&link| self.links.tell(link, message.clone()));
    }

    fn announce(&mut self) {
        let load = self.load();
        if std::mem::replace(&mut self.announced, load) != load {
            self.broadcast(&Message::Load(load));
        }
    }

    pub fn report(&mut self, report: Report) {
        match report {
            Report::Output(id, chunk) => self.publish(id, chunk),
            Report::Consumed(id, from, taken) => {
                if let Some(visit) = self.visits.get_mut(&id)
                    && let Some(inlet) = visit.inlets.iter_mut().find(|inlet| inlet.from == from)
                {
                    visit.spans.extend(inlet.consume(taken));
                    if let Some((link, body)) = inlet.credit() {
                        self.links.tell(link, Message::Request { id, trace: visit.trace, body });
                    }
                }
            }
            Report::Drew(id, codes) => {
                if let Some(&Visit { gateway, trace, .. }) = self.visits.get(&id) {
                    self.links.tell(gateway, Message::Request { id, trace, body: Body::Drew(codes) });
                }
            }
            Report::Failed(id, fault) => self.fail(id, fault),
            Report::Waiting(count) => self.waiting_in_model = count,
        }
        self.announce();
    }

    fn publish(&mut self, id: RequestId, mut chunk: Chunk) {
        let Some(visit) = self.visits.get_mut(&id) else { return };
        chunk.making.made += self.links.clock_offset(visit.gateway);
        let mut spared = false;
        let sent = visit.outlets.iter_mut().try_for_each(|outlet| {
            let recipient = match outlet.to.address {
                None => Recipient::Gateway,
                Some(_) if outlet.to.stage == self.hello.stage => Recipient::OwnStage,
                Some(_) => Recipient::NextStage,
            };
            if !chunk.payload.is_for(recipient) {
                spared = true;
                outlet.spared = (outlet.spared.0 + 1, outlet.spared.1 + chunk.payload.cost());
                return Ok(());
            }
            let consumer = if outlet.to.address.is_some() { &outlet.to.stage } else { "gateway" };
            let traffic = self.traffic.entry(consumer.into()).or_default();
            (traffic.messages, traffic.bytes) = (traffic.messages + 1, traffic.bytes + chunk.payload.cost());
            let chunk = Chunk { seq: chunk.seq - outlet.spared.0, ..chunk.clone() };
            let body = Body::Data { from: outlet.to.from, chunk };
            self.links.send(outlet.link, Message::Request { id, trace: visit.trace, body })
        });
        if let Err(error) = sent {
            self.fail(id, Fault::internal(error));
        } else if chunk.payload.is_end() {
            visit.phase = Phase::Delivering;
            visit.release_producers(&mut self.links, id);
        } else if spared {
            self.pass_on_credit(id);
        }
    }

    fn reserve(
        &mut self,
        gateway: LinkId,
        id: RequestId,
        trace: Trace,
        mut job: Job,
        inputs: Vec<Source>,
        resumed: bool,
    ) {
        let (load, pace) = (self.load(), job.speech.as_ref().and_then(|speech| speech.stretch));
        let codes = std::mem::take(&mut job.codes);
        let work = if load.draining {
            Err(Fault::unavailable(&self.hello.stage, "is shutting down"))
        } else if load.running + load.waiting >= self.hello.limit(resumed) {
            Err(Fault::busy(&self.hello.stage))
        } else {
            guarded(|| Ok((self.intake)(job))).unwrap_or_else(|panic| Err(Fault::internal(panic)))
        };
        let body = match work {
            Ok(work) => {
                let (inlets, (outlets, spans)) = (inputs.into_iter().map(Inlet::new).collect(), Default::default());
                self.visits.insert(id, Visit { gateway, trace, phase: Phase::Reserved, inlets, outlets, spans });
                self.orders.push(id, Order::Open(work));
                pace.into_iter().for_each(|pace| self.orders.push(id, Order::Pace(pace)));
                self.orders.push(id, Order::Recall(codes));
                Body::Granted
            }
            Err(fault) => Body::Failed(fault),
        };
        self.links.tell(gateway, Message::Request { id, trace, body });
    }

    fn start(&mut self, id: RequestId, outputs: Vec<Destination>) {
        let Some(visit) = self.visits.get_mut(&id) else { return };
        let Some(gateway) = self.gateways.get(&visit.gateway) else { return };
        for to in outputs {
            let address = to.address.as_ref().unwrap_or(gateway);
            let link = *self.consumers.entry(address.clone()).or_insert_with(|| self.links.dial(address));
            visit.outlets.push(Outlet { link, to, consumed: 0, spared: (0, 0) });
        }
        visit.phase = Phase::Running;
        self.pass_on_credit(id);
    }

    /// The slowest consumer sets the pace. With none left, the work is over.
    fn pass_on_credit(&mut self, id: RequestId) {
        let Some(visit) = self.visits.get(&id).filter(|visit| visit.phase != Phase::Reserved) else { return };
        match visit.outlets.iter().map(|outlet| outlet.consumed.saturating_add(outlet.spared.1)).min() {
            Some(consumed) => self.orders.push(id, Order::Limit(consumed.saturating_add(self.hello.profile.window))),
            None => self.close(id, Some(Body::Done)),
        }
    }

    fn take_in(&mut self, link: LinkId, id: RequestId, trace: Trace, from: LegIndex, chunk: Chunk) {
        let Some(visit) = self.visits.get_mut(&id).filter(|visit| visit.phase != Phase::Delivering) else {
            return self.links.tell(link, Message::Request { id, trace, body: Body::Release });
        };
        let (inlet, now) = (visit.inlets.iter_mut().find(|inlet| inlet.from == from), micros(self.links.now()));
        match inlet.context("a chunk came from outside the route").and_then(|inlet| inlet.accept(now, link, &chunk)) {
            Ok(answer) => {
                answer.into_iter().for_each(|(link, body)| self.links.tell(link, Message::Request { id, trace, body }));
                self.orders.push(id, Order::Input(from, chunk.payload));
            }
            Err(error) => self.fail(id, Fault::internal(error)),
        }
    }

    fn fail(&mut self, id: RequestId, mut fault: Fault) {
        if fault.kind == FaultKind::Internal {
            fault.message = format!("the {} stage failed: {}", self.hello.stage, fault.message);
            // What a message quotes may come from the prompt.
            tracing::warn!("request {:016x}: {}", id.number, fault.message.split('"').next().unwrap_or_default());
        }
        self.close(id, Some(Body::Failed(fault)));
    }

    fn close(&mut self, id: RequestId, last_word: Option<Body>) {
        let Some(mut visit) = self.visits.remove(&id) else { return };
        self.orders.push(id, Order::Close);
        if let Some(body) = last_word {
            self.links.tell(visit.gateway, Message::Request { id, trace: visit.trace, body });
        }
        visit.release_producers(&mut self.links, id);
    }

    /// A producer answers for its links, so a consumer has nothing to do when an incoming one breaks.
    fn lose(&mut self, link: LinkId, reason: &str) {
        if let Some(address) = self.gateways.remove(&link) {
            tracing::warn!("the {} stage has no link to the gateway at {address}: {reason}", self.hello.stage);
        }
        let address = self.consumers.extract_if(.., |_, open| *open == link).last().map(|(address, _)| address);
        let mut outlets = self.visits.values().flat_map(|visit| &visit.outlets);
        if let Some((address, outlet)) =
            address.zip(outlets.find(|outlet| outlet.link == link && outlet.to.address.is_some()))
        {
            let (stage, consumer) = (&self.hello.stage, &outlet.to.stage);
            tracing::warn!("the {stage} stage has no link to the {consumer} stage at {address}: {reason}");
        }
        let affected = self.visits.iter().filter_map(|(&id, visit)| {
            let outlet = visit.outlets.iter().find(|outlet| outlet.link == link);
            let fault = outlet.map(|outlet| Fault::unavailable(&outlet.to.stage, format_args!("was lost: {reason}")));
            (visit.gateway == link || fault.is_some()).then_some((id, fault))
        });
        for (id, fault) in affected.collect::<Vec<_>>() {
            self.close(id, fault.map(Body::Failed));
        }
    }

    fn answer(&mut self, link: LinkId, id: RequestId, trace: Trace, body: Body) {
        let outlets = self.visits.get_mut(&id).map(|visit| &mut visit.outlets);
        match (body, outlets) {
            (Body::Reserve { job, inputs, resumed }, None) => self.reserve(link, id, trace, *job, inputs, resumed),
            (Body::Start { outputs }, _) => self.start(id, outputs),
            (Body::Cancel, _) => self.close(id, None),
            (Body::Data { from, chunk }, _) => self.take_in(link, id, trace, from, chunk),
            (Body::Credit { consumed }, Some(outlets)) => {
                outlets.iter_mut().filter(|outlet| outlet.link == link).for_each(|outlet| outlet.consumed = consumed);
                self.pass_on_credit(id);
            }
            (Body::Release, Some(outlets)) => {
                outlets.retain(|outlet| outlet.link != link);
                self.pass_on_credit(id);
            }
            _ => {}
        }
    }
}

impl<W> Node for Station<W> {
    fn links(&mut self) -> &mut Links {
        &mut self.links
    }

    fn handle(&mut self, event: LinkEvent) {
        match event {
            LinkEvent::Message(link, Message::Request { id, trace, body }) => self.answer(link, id, trace, body),
            LinkEvent::Message(link, _) => self.links.sever(link, "a worker took this stage for a gateway".into()),
            LinkEvent::Broken(link, reason) => self.lose(link, &reason),
        }
        self.announce();
    }

    fn tick(&mut self, _: Instant) {
        self.visits.iter_mut().for_each(|(&id, visit)| visit.send_spans(&mut self.links, id));
    }
}
