//! Puts a gateway, its HTTP server and perhaps its workers together, and takes them apart in order.

use std::net::{TcpListener, ToSocketAddrs};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use crate::gateway::{self, Access, Gateway};
use crate::launcher::Launcher;
use crate::pipeline::Pipeline;
use crate::rendezvous::Rendezvous;
use crate::signals::StopSignals;
use crate::{cli, hub};

pub const POLL: Duration = Duration::from_millis(10);
const REMIND_EVERY: Duration = Duration::from_secs(10);

/// `omnistage serve`
pub fn serve(arguments: cli::Serve) -> Result<()> {
    let listener = listen(&arguments.http)?;
    let pipeline = Pipeline::load(arguments.model.as_deref(), &arguments.pipeline)?;
    with_workers(pipeline, async |gateway| serve_http(gateway, listener).await)
}

/// `omnistage gateway`
pub fn gateway(arguments: cli::Gateway) -> Result<()> {
    let (secret, listener) = (arguments.secret.read()?, listen(&arguments.serve.http)?);
    let address =
        arguments.listen.to_socket_addrs().ok().and_then(|addresses| addresses.min_by_key(|address| address.is_ipv6()));
    let address = address.with_context(|| format!("--listen takes HOST:PORT, got {:?}", arguments.listen))?;
    let pipeline = Pipeline::load(arguments.serve.model.as_deref(), &arguments.serve.pipeline)?;
    actix::System::with_tokio_rt(plane::runtime).block_on(async {
        let gateway = Gateway::start(pipeline, &format!("tcp://{address}"), &secret, None)?;
        tracing::info!("workers join at {}", gateway.address.trim_start_matches("tcp://"));
        serve_http(gateway, listener).await
    })
}

/// Gets the pipeline's models, and runs `work` beside a worker for each of its stages.
pub fn with_workers(mut pipeline: Pipeline, work: impl AsyncFnOnce(Arc<Gateway>) -> Result<()>) -> Result<()> {
    for model in pipeline.stages.iter().filter_map(|stage| stage.model.as_ref()) {
        hub::gather(model, pipeline.config.random_weights)?;
    }
    pipeline.plan_memory(None)?;
    let rendezvous = Rendezvous::new()?;
    actix::System::with_tokio_rt(plane::runtime).block_on(async {
        let (scaler, orders) = tokio::sync::mpsc::channel(1);
        let gateway = Gateway::start(pipeline, &rendezvous.endpoint(), &rendezvous.secret, Some(scaler))?;
        let mut launcher = Launcher::new(&gateway, &rendezvous)?;
        let outcome = tokio::select! {
            outcome = work(gateway.clone()) => outcome,
            outcome = launcher.run(orders) => outcome,
        };
        launcher.stop().await;
        outcome
    })
}

/// Resolves once every stage has a warm replica.
pub async fn ready(gateway: &Gateway) {
    while !gateway.missing_stages().await.is_empty() {
        tokio::time::sleep(POLL).await;
    }
}

fn listen(http: &cli::Http) -> Result<(TcpListener, Access)> {
    let cli::Http { host, port, .. } = http;
    let listener =
        TcpListener::bind((host.as_str(), *port)).with_context(|| format!("cannot listen on {host}:{port}"))?;
    let access = Access::new(http, listener.local_addr()?.ip())?;
    Ok((listener, access))
}

/// After a signal, new requests are refused and open ones get a grace period, which a second signal ends.
async fn serve_http(gateway: Arc<Gateway>, (listener, access): (TcpListener, Access)) -> Result<()> {
    let (mut signals, url, start) =
        (StopSignals::listen()?, format!("http://{}", listener.local_addr()?), Instant::now());
    let server = gateway::http::server(gateway.clone(), listener, access)?;
    let (handle, server) = (server.handle(), actix::spawn(server));
    tracing::info!("listening on {url}");
    let announce = async {
        while tokio::time::timeout(REMIND_EVERY, ready(&gateway)).await.is_err() {
            tracing::info!("waiting for a replica of: {}", gateway.missing_stages().await.join(", "));
        }
        tracing::info!("ready in {:.1} s", start.elapsed().as_secs_f64());
        std::future::pending().await
    };
    tokio::select! {
        () = announce => {}
        () = signals.next() => {}
    }
    gateway.drain();
    let drained = async {
        while !gateway.is_idle().await {
            tokio::time::sleep(POLL).await;
        }
    };
    let graceful = tokio::select! {
        ended = tokio::time::timeout(Duration::from_secs(gateway.pipeline.config.drain_seconds.into()), drained) => ended.is_ok(),
        () = signals.next() => false,
    };
    handle.stop(graceful).await;
    gateway.jobs.clear();
    gateway.flush_traces().await;
    Ok(server.await??)
}
