//! The gateway: it validates requests, has them admitted, and streams their output to clients.

mod actor;
pub mod api;
mod console;
pub mod http;
mod jobs;
pub mod metrics;
mod reply;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use actix::{Actor, Addr};
use anyhow::Result;
use metrics_exporter_prometheus::PrometheusHandle;
use plane::{Dispatcher, Fault, Itinerary, Links, Network, Replica, Sockets, Ticket, Trace};

use crate::pipeline::Pipeline;
use actor::{Inspect, Switchboard};
use jobs::Jobs;
pub use reply::{Event, Progress, Reply};

/// Who a request is, from the moment that it comes.
#[derive(Clone, Copy)]
pub struct Origin {
    ticket: Ticket,
    trace: Trace,
    arrived: Instant,
}

impl Origin {
    /// Joins the trace of a W3C `traceparent` header, or starts one.
    pub fn new(traceparent: Option<&str>) -> Self {
        let ticket = rand::random();
        let joined = traceparent
            .and_then(|header| u128::from_str_radix(header.split('-').nth(1).filter(|id| id.len() == 32)?, 16).ok());
        let trace = Trace { trace_id: joined.filter(|&id| id != 0).unwrap_or_else(rand::random), parent_span: ticket };
        Self { ticket, trace, arrived: Instant::now() }
    }

    /// Another request in the same trace.
    pub fn sibling(&self) -> Self {
        Self { ticket: rand::random(), ..*self }
    }

    pub fn id(&self) -> String {
        format!("{:016x}", self.ticket)
    }
}

pub struct Gateway {
    pub pipeline: Pipeline,
    /// Where workers join.
    pub address: String,
    pub jobs: Jobs,
    switchboard: Addr<Switchboard>,
    recorder: PrometheusHandle,
    draining: AtomicBool,
}

impl Gateway {
    pub fn start(pipeline: Pipeline, endpoint: &str, secret: &str) -> Result<Arc<Self>> {
        let (sockets, recorder) = (Sockets::listen(&Network::new(secret)?, endpoint, None)?, metrics::install(None)?);
        let stall_timeout = Duration::from_secs(pipeline.config.stall_seconds.get().into());
        let dispatcher = Dispatcher::new(Links::new(rand::random(), Instant::now()), stall_timeout);
        let (address, switchboard) =
            (sockets.address().into(), Switchboard::new(dispatcher, sockets, recorder.clone()).start());
        let jobs = Jobs::new(&pipeline.config);
        Ok(Arc::new(Self { pipeline, address, jobs, switchboard, recorder, draining: false.into() }))
    }

    /// Resolves with the request's first output at hand, so that a refusal or an early fault can still be a status.
    pub async fn open(&self, origin: Origin, itinerary: Itinerary) -> Result<Reply, Fault> {
        if self.is_draining() {
            return Err(Fault::shutting_down());
        }
        Reply::open(self.switchboard.clone(), origin, itinerary).await
    }

    /// Refuses new requests from now on.
    pub fn drain(&self) {
        self.draining.store(true, Relaxed);
    }

    pub fn is_draining(&self) -> bool {
        self.draining.load(Relaxed)
    }

    async fn inspect<T: Default + Send + 'static>(&self, look: fn(&Dispatcher) -> T) -> T {
        self.switchboard.send(Inspect(look)).await.unwrap_or_default()
    }

    pub async fn open_requests(&self) -> usize {
        self.inspect(Dispatcher::open_requests).await
    }

    /// In the pipeline's order.
    pub async fn replicas(&self) -> Vec<Replica> {
        let mut replicas: Vec<_> = self.inspect(|dispatcher| dispatcher.replicas().cloned().collect()).await;
        replicas.sort_by_key(|Replica { hello, .. }| {
            (self.pipeline.stages.iter().position(|stage| stage.name == hello.stage), hello.pid)
        });
        replicas
    }

    /// The stages that have no replica to take work.
    pub async fn missing_stages(&self) -> Vec<&str> {
        let replicas = self.replicas().await;
        let names = self.pipeline.stages.iter().map(|stage| stage.name.as_str());
        names
            .filter(|name| !replicas.iter().any(|replica| replica.hello.stage == *name && !replica.load.draining))
            .collect()
    }

    /// This process's metrics and every replica's, as Prometheus text.
    pub async fn metrics(&self) -> String {
        let replicas = self.replicas().await;
        self.inspect(metrics::observe).await;
        metrics::merge([self.recorder.render()].into_iter().chain(replicas.into_iter().map(|replica| replica.metrics)))
    }
}
