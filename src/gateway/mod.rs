//! The gateway: it validates requests, has them admitted, and streams their output to clients.

mod access;
mod actor;
pub mod api;
mod console;
pub mod http;
mod jobs;
pub mod metrics;
mod origin;
mod otlp;
mod reply;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use actix::{Actor, Addr};
use anyhow::Result;
use metrics_exporter_prometheus::PrometheusHandle;
use plane::{Dispatcher, Fault, Itinerary, Links, Network, Policy, Replica, Sockets};
use tokio::sync::mpsc;

use crate::launcher::Rescale;
use crate::pipeline::Pipeline;
pub use access::Access;
use actor::{Inspect, Switchboard};
use jobs::Jobs;
pub use origin::Origin;
use otlp::Exporter;
pub use reply::{Event, Progress, Reply};

pub struct Gateway {
    pub pipeline: Pipeline,
    /// Where workers join.
    pub address: String,
    pub jobs: Jobs,
    /// Absent where something else starts the workers.
    scaler: Option<mpsc::Sender<Rescale>>,
    switchboard: Addr<Switchboard>,
    exporter: Option<Exporter>,
    recorder: PrometheusHandle,
    draining: AtomicBool,
    passes: Arc<()>,
}

/// For a call that makes several requests. A gateway that drains waits for it, and still takes them.
pub struct Pass {
    switchboard: Addr<Switchboard>,
    _counted: Arc<()>,
}

impl Pass {
    /// Resolves with the request's first output at hand, so that a refusal or an early fault can still be a status.
    pub async fn open(&self, origin: Origin, itinerary: Itinerary) -> Result<Reply, Fault> {
        Reply::open(self.switchboard.clone(), origin, itinerary).await
    }
}

impl Gateway {
    pub fn start(
        pipeline: Pipeline,
        endpoint: &str,
        secret: &str,
        scaler: Option<mpsc::Sender<Rescale>>,
    ) -> Result<Arc<Self>> {
        let (sockets, recorder) = (Sockets::listen(&Network::new(secret)?, endpoint, None)?, metrics::install(None)?);
        let (config, exporter) = (&pipeline.config, Exporter::from_environment()?);
        let policy = Policy {
            stall_timeout: Some(Duration::from_secs(config.stall_seconds.get().into())),
            failover_timeout: Duration::from_secs(config.failover_seconds.into()),
            traces: config.keep_traces as usize,
        };
        let dispatcher = Dispatcher::new(Links::new(rand::random(), Instant::now()), policy);
        let (address, jobs) = (sockets.address().into(), Jobs::new(config));
        let switchboard = Switchboard::new(dispatcher, sockets, recorder.clone(), exporter.clone()).start();
        let (draining, passes) = Default::default();
        Ok(Arc::new(Self { pipeline, address, jobs, scaler, switchboard, exporter, recorder, draining, passes }))
    }

    pub fn admit(&self) -> Result<Pass, Fault> {
        let pass = || Pass { switchboard: self.switchboard.clone(), _counted: self.passes.clone() };
        (!self.is_draining()).then(pass).ok_or_else(Fault::shutting_down)
    }

    pub async fn open(&self, origin: Origin, itinerary: Itinerary) -> Result<Reply, Fault> {
        self.admit()?.open(origin, itinerary).await
    }

    /// Refuses new requests from now on.
    pub fn drain(&self) {
        self.draining.store(true, Relaxed);
    }

    pub fn is_draining(&self) -> bool {
        self.draining.load(Relaxed)
    }

    async fn inspect<T: Default + Send + 'static>(&self, look: impl FnOnce(&Dispatcher) -> T + Send + 'static) -> T {
        self.switchboard.send(Inspect(Box::new(look))).await.unwrap_or_default()
    }

    /// Gives the collector, if there is one, the traces of the last requests.
    pub async fn flush_traces(&self) {
        if let Some(exporter) = &self.exporter {
            exporter.flush().await;
        }
    }

    pub async fn is_idle(&self) -> bool {
        self.inspect(Dispatcher::open_requests).await == 0 && Arc::strong_count(&self.passes) == 1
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
        let stages: Vec<_> = self.pipeline.stages.iter().map(|stage| stage.name.clone()).collect();
        self.inspect(move |dispatcher| metrics::observe(dispatcher, &stages)).await;
        let pages = replicas.into_iter().map(|replica| replica.vitals.metrics);
        metrics::merge([self.recorder.render()].into_iter().chain(pages))
    }
}
