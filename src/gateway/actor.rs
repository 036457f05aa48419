//! The gateway's actor. Handlers pull their output from it, so nothing queues for a client beyond its credit.

use std::collections::HashMap;
use std::task::Context as TaskContext;

use actix::{Actor, ActorFutureExt, AsyncContext, Context, Handler, Message, MessageResult, WrapFuture};
use actors::{Linked, Pump};
use metrics_exporter_prometheus::PrometheusHandle;
use plane::{Dispatcher, Fault, Itinerary, Payload, Sockets, Ticket};
use tokio::sync::oneshot;

use super::Origin;

/// Outputs, each with its leg.
pub type Delivery = Result<Vec<(usize, Payload)>, Fault>;

pub struct Switchboard {
    dispatcher: Dispatcher,
    sockets: Sockets,
    recorder: PrometheusHandle,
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

pub struct Inspect<T>(pub fn(&Dispatcher) -> T);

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
    pub fn new(dispatcher: Dispatcher, sockets: Sockets, recorder: PrometheusHandle) -> Self {
        Self { dispatcher, sockets, recorder, waiting: HashMap::new() }
    }

    fn deliver(&mut self, ticket: Ticket) {
        let Some(handler) = self.waiting.remove(&ticket) else { return };
        match self.dispatcher.take(ticket) {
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
        Open { origin: Origin { ticket, trace, .. }, itinerary, gone, first }: Open,
        context: &mut Context<Self>,
    ) {
        self.dispatcher.open(ticket, trace, itinerary);
        self.waiting.insert(ticket, first);
        context.spawn(gone.into_actor(self).then(move |_, this, _| {
            this.waiting.remove(&ticket);
            this.dispatcher.close(ticket);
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
