//! The gateway's actor. Handlers pull their output from it, so nothing queues for a client beyond its credit.

use std::collections::HashMap;
use std::task::Context as TaskContext;
use std::time::Instant;

use actix::{Actor, ActorFutureExt, AsyncContext, Context, Handler, Message, MessageResult, WrapFuture};
use actors::{Linked, Pump};
use metrics_exporter_prometheus::PrometheusHandle;
use plane::{Dispatcher, Fault, Itinerary, Node, Payload, Sockets, Ticket};
use tokio::sync::oneshot;

use super::Origin;
use super::otlp::Exporter;

/// Outputs, each with its leg.
pub type Delivery = Result<Vec<(usize, Payload)>, Fault>;

pub struct Switchboard {
    dispatcher: Dispatcher,
    sockets: Sockets,
    recorder: PrometheusHandle,
    exporter: Option<Exporter>,
    /// The handlers that wait for output. Each has one call out at a time.
    waiting: HashMap<Ticket, oneshot::Sender<Delivery>>,
}

pub struct Open {
    pub origin: Origin,
    pub itinerary: Itinerary,
    /// Resolves when the handler is dropped, which is how a client's leaving shows.
    pub gone: oneshot::Receiver<()>,
    pub first: oneshot::Sender<Delivery>,
}

pub struct Next(pub Ticket, pub oneshot::Sender<Delivery>);

pub struct Inspect<T>(pub Box<dyn FnOnce(&Dispatcher) -> T + Send>);

impl Message for Open {
    type Result = ();
}

impl Message for Next {
    type Result = ();
}

impl<T: 'static> Message for Inspect<T> {
    type Result = T;
}

impl Switchboard {
    pub fn new(
        dispatcher: Dispatcher,
        sockets: Sockets,
        recorder: PrometheusHandle,
        exporter: Option<Exporter>,
    ) -> Self {
        Self { dispatcher, sockets, recorder, exporter, waiting: HashMap::new() }
    }

    /// The dispatcher, with its clock set.
    fn now(&mut self) -> &mut Dispatcher {
        self.dispatcher.links().set_now(Instant::now());
        &mut self.dispatcher
    }

    fn deliver(&mut self, ticket: Ticket) {
        let Some(handler) = self.waiting.remove(&ticket) else { return };
        match self.now().take(ticket) {
            Ok(outputs) if outputs.is_empty() => drop(self.waiting.insert(ticket, handler)),
            // A handler that has just gone is about to close its request.
            delivery => drop(handler.send(delivery)),
        }
    }
}

impl Actor for Switchboard {
    type Context = Context<Self>;

    fn started(&mut self, context: &mut Context<Self>) {
        context.spawn(Pump);
    }
}

impl Linked for Switchboard {
    fn pump(&mut self, task: &mut TaskContext<'_>) {
        // Taking output returns credit, which is more to send.
        let mut delivered = true;
        while std::mem::take(&mut delivered) {
            if self.sockets.drive(task, &mut self.dispatcher) {
                self.recorder.run_upkeep();
                let export = |record: &_| self.exporter.iter().for_each(|exporter| exporter.export(record));
                self.dispatcher.traces.settle(plane::micros(Instant::now()), export);
            }
            while let Some(ticket) = self.dispatcher.poll_readable() {
                self.deliver(ticket);
                delivered = true;
            }
        }
    }
}

impl Handler<Open> for Switchboard {
    type Result = ();

    fn handle(
        &mut self,
        Open { origin: Origin { ticket, trace, arrived, is_sequel }, itinerary, gone, first }: Open,
        context: &mut Context<Self>,
    ) {
        let open = if is_sequel { Dispatcher::open_sequel } else { Dispatcher::open };
        open(self.now(), ticket, trace, arrived, itinerary);
        self.waiting.insert(ticket, first);
        context.spawn(gone.into_actor(self).then(move |_, this, _| {
            this.waiting.remove(&ticket);
            this.now().close(ticket);
            // The pump has had its turn already, and the cancels must not wait for the next tick.
            tokio::task::yield_now().into_actor(this)
        }));
    }
}

impl Handler<Next> for Switchboard {
    type Result = ();

    fn handle(&mut self, Next(ticket, handler): Next, _: &mut Context<Self>) {
        self.waiting.insert(ticket, handler);
        self.deliver(ticket);
    }
}

impl<T: 'static> Handler<Inspect<T>> for Switchboard {
    type Result = MessageResult<Inspect<T>>;

    fn handle(&mut self, Inspect(look): Inspect<T>, _: &mut Context<Self>) -> Self::Result {
        MessageResult(look(&self.dispatcher))
    }
}
