//! A stage's actor: it joins the gateways, and moves messages between its links and its device thread.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Context as TaskContext;
use std::time::{Duration, Instant};

use actix::{Actor, AsyncContext, Context, Handler, Message};
use metrics::{counter, gauge};
use plane::{Measured, Node, Report, Sockets, Station, Vitals};

use super::device::Mailbox;
use super::worker::Worker;
use super::{Linked, Pump};

/// Gateways are dialled, and metrics sent, on every so many ticks.
const SLOW_TICKS: u64 = 2;

/// The share of recent time in which the device thread worked. Each look counts for a third.
#[derive(Default)]
pub struct Utilization {
    last_look: Option<(Instant, Duration)>,
    share: f64,
}

impl Utilization {
    fn look(&mut self, worked: Duration) -> f64 {
        if let Some((then, before)) = self.last_look.replace((Instant::now(), worked)) {
            let latest = worked.saturating_sub(before).div_duration_f64(then.elapsed()).min(1.0);
            // Rounding down lets an idle stage reach zero.
            self.share = ((2.0 * self.share + latest) / 3.0 * 100.0).floor() / 100.0;
        }
        self.share
    }
}

pub struct Stage<S> {
    pub name: String,
    pub worker: Arc<Worker>,
    pub station: Station<S>,
    pub sockets: Sockets,
    pub mailbox: Arc<Mailbox<S>>,
    pub ticks: u64,
    pub utilization: Utilization,
}

/// If the actor ends by a panic, its worker must end too, or nothing would restart it.
impl<S> Drop for Stage<S> {
    fn drop(&mut self) {
        self.mailbox.close();
    }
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
        self.station.links().set_now(Instant::now());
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

    fn send_vitals(&mut self) {
        let (load, activity) = (self.station.load(), *self.mailbox.activity.lock().expect("no holder panics"));
        let (queued_bytes, busy) = (self.station.inbox_bytes(), self.utilization.look(activity.worked()));
        let gauges = [
            ("omnistage_running_requests", load.running.into()),
            ("omnistage_waiting_requests", load.waiting.into()),
            ("omnistage_paused_requests", activity.paused as f64),
            ("omnistage_inbox_bytes", queued_bytes as f64),
            ("omnistage_link_queue_bytes", self.station.links().queued_bytes() as f64),
            ("omnistage_busy_ratio", busy),
        ];
        gauges.into_iter().for_each(|(name, value)| gauge!(name, "stage" => self.name.clone()).set(value));
        counter!("omnistage_credit_stalls_total", "stage" => self.name.clone()).absolute(activity.stalls);
        for (consumer, traffic) in &self.station.traffic {
            let labels = [("stage", self.name.clone()), ("to", consumer.clone())];
            counter!("omnistage_messages_total", &labels).absolute(traffic.messages);
            counter!("omnistage_message_bytes_total", &labels).absolute(traffic.bytes);
        }
        // A stage that is leaving must fall silent, to learn that all it sent has arrived.
        if !load.draining || load.running + load.waiting > 0 {
            let (paused, stalls, metrics) = (activity.paused, activity.stalls, (self.worker.settings.render_metrics)());
            self.station.broadcast(&plane::Message::Vitals(Vitals { paused, stalls, queued_bytes, busy, metrics }));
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
                self.send_vitals();
            }
        }
        self.mailbox.post(&mut self.station.orders);
    }
}
