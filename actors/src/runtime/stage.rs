//! A stage's actor: it joins the gateways, and moves messages between its links and its device thread.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Context as TaskContext;

use actix::{Actor, AsyncContext, Context, Handler, Message};
use metrics::{counter, gauge};
use plane::{Measured, Node, Report, Sockets, Station};

use super::device::Mailbox;
use super::worker::Worker;
use super::{Linked, Pump};

/// Gateways are dialled, and metrics sent, on every so many ticks.
const SLOW_TICKS: u64 = 2;

pub struct Stage<S> {
    pub name: String,
    pub worker: Arc<Worker>,
    pub station: Station<S>,
    pub sockets: Sockets,
    pub mailbox: Arc<Mailbox<S>>,
    pub ticks: u64,
}

// Nothing in a stage is pinned, whatever its requests hold.
impl<S> Unpin for Stage<S> {}

/// A step's reports. The output thread waits for each to be handled, so the actor's mailbox holds one at most.
pub struct Publish(pub Vec<Report>);

impl Message for Publish {
    type Result = ();
}

impl<S: 'static> Actor for Stage<S> {
    type Context = Context<Self>;

    fn started(&mut self, context: &mut Context<Self>) {
        self.join();
        context.spawn(Pump);
    }
}

impl<S: 'static> Handler<Publish> for Stage<S> {
    type Result = ();

    fn handle(&mut self, Publish(reports): Publish, _: &mut Context<Self>) {
        let (mut chunks, mut bytes) = (0, 0);
        for report in reports {
            if let Report::Output(_, chunk) = &report {
                chunks += 1;
                bytes += chunk.payload.tensor().map_or(0, Measured::bytes);
            }
            self.station.report(report);
        }
        counter!("omnistage_chunks_sent_total", "stage" => self.name.clone()).increment(chunks);
        counter!("omnistage_tensor_bytes_sent_total", "stage" => self.name.clone()).increment(bytes);
    }
}

impl<S> Stage<S> {
    fn join(&mut self) {
        self.station.join(&self.worker.settings.gateways.borrow());
    }

    fn send_metrics(&mut self) {
        let load = self.station.load();
        let gauges = [
            ("omnistage_running_requests", load.running.into()),
            ("omnistage_waiting_requests", load.waiting.into()),
            ("omnistage_inbox_bytes", self.station.inbox_bytes()),
            ("omnistage_link_queue_bytes", self.station.links().queued_bytes()),
        ];
        gauges.into_iter().for_each(|(name, value)| gauge!(name, "stage" => self.name.clone()).set(value as f64));
        if !load.draining {
            self.station.broadcast(&plane::Message::Metrics((self.worker.settings.render_metrics)()));
        }
    }
}

impl<S: 'static> Linked for Stage<S> {
    fn pump(&mut self, task: &mut TaskContext<'_>) {
        while self.sockets.drive(task, &mut self.station) {
            self.ticks += 1;
            if self.worker.draining.load(Relaxed) {
                self.station.drain();
                if self.station.is_idle() {
                    self.mailbox.close();
                }
            }
            if self.ticks.is_multiple_of(SLOW_TICKS) {
                self.join();
                self.send_metrics();
            }
        }
        self.mailbox.post(&mut self.station.orders);
    }
}
