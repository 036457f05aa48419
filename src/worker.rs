//! `omnistage worker`: turns stages of a pipeline into the settings of a worker process.

use std::net::{SocketAddr, ToSocketAddrs, UdpSocket};
use std::num::NonZero;
use std::path::Path;
use std::time::Duration;

use actors::{StageSettings, WorkerSettings, run_worker};
use anyhow::{Context, Result, ensure};
use compute::Placement;
use models::Spec;
use plane::Network;
use tokio::sync::watch;

use crate::gateway::metrics;
use crate::pipeline::{Pipeline, Stage};
use crate::signals::StopSignals;
use crate::{cli, hub};

const RESOLVE_EVERY: Duration = Duration::from_secs(2);

pub fn run(arguments: cli::Worker) -> Result<()> {
    let network = Network::new(&arguments.secret.read()?)?;
    let mut pipeline = Pipeline::load(arguments.model.as_deref(), &arguments.pipeline)?;
    // The plan makes tensors, so the devices must be found before it.
    for stage in arguments.stages.iter().filter_map(|name| pipeline.stage(name)).filter(|stage| stage.model.is_some()) {
        Placement::new(pipeline.placement(stage).device, None)
            .with_context(|| format!("the {} stage cannot run", stage.name))?;
    }
    pipeline.plan_memory(Some(&arguments.stages))?;
    let find = |name| {
        pipeline
            .stage(name)
            .with_context(|| format!("there is no stage `{name}`; the pipeline has {}", pipeline.config.stage_names()))
    };
    let stages = arguments.stages.iter().map(|name| find(name)).collect::<Result<Vec<_>>>()?;

    let mut own_address = None;
    let (gateways, endpoints, advertised_host) = if arguments.join.starts_with("ipc://") {
        let endpoints = (0..stages.len()).map(|index| format!("{}-{}-{index}", arguments.join, std::process::id()));
        (watch::channel(vec![arguments.join.clone()]).1, endpoints.collect(), None)
    } else {
        let (gateways, first) = follow(&arguments.join)?;
        let facing = address_facing(first)?;
        let bind = arguments.bind.unwrap_or(facing);
        if arguments.advertise.is_none() && arguments.bind.is_none_or(|bind| bind.ip().is_unspecified()) {
            own_address = Some((facing, first));
        }
        let port = |index| if bind.port() == 0 { 0 } else { bind.port().saturating_add(index) };
        let endpoints: Vec<_> = (0..stages.len() as u16)
            .map(|index| format!("tcp://{}", SocketAddr::new(bind.ip(), port(index))))
            .collect();
        let facing_host = facing.to_string().strip_suffix(":0").map(String::from);
        (gateways, endpoints, arguments.advertise.or(facing_host.filter(|_| bind.ip().is_unspecified())))
    };

    let replica = format!("{}-{}", rustix::system::uname().nodename().to_string_lossy(), std::process::id());
    let threads = stages.iter().filter_map(|stage| stage.settings.threads).max();
    let recorder = metrics::install(Some(&replica))?;
    let settings = WorkerSettings {
        network,
        gateways,
        advertised_host,
        replica,
        threads: threads.map_or_else(std::thread::available_parallelism, |threads| Ok(threads.into()))?.get(),
        grace: Duration::from_secs(pipeline.config.drain_seconds.into()),
        render_metrics: Box::new(move || recorder.render()),
    };
    let stages = stages.iter().zip(endpoints).map(|(stage, endpoint)| {
        stage_settings(&pipeline, stage, endpoint).with_context(|| format!("the {} stage cannot run", stage.name))
    });
    let stages = stages.collect::<Result<_>>()?;
    let outcome = actix::System::with_tokio_rt(plane::runtime).block_on(async {
        let mut signals = StopSignals::listen()?;
        let report = |ready| {
            own_address.into_iter().try_for_each(|(address, gateway)| check_address(address, gateway))?;
            arguments.ready_file.as_deref().map_or(Ok(()), |file| mark(file, ready))
        };
        report(false)?;
        run_worker(settings, stages, signals.next(), report).await
    });
    if let Err(error) = &outcome {
        eprintln!("error: {error:#}");
    }
    // Another stage's thread may still be inside libtorch, whose destructors would pull the floor from under it.
    // SAFETY: nothing is buffered, and `_exit` has no precondition.
    unsafe { libc::_exit(outcome.is_err().into()) }
}

/// A container that rejoins its network may get another address, at which no peer would find this worker's sockets.
fn check_address(advertised: SocketAddr, gateway: SocketAddr) -> Result<()> {
    let has_moved = UdpSocket::bind(advertised).is_err() && address_facing(gateway).is_ok();
    ensure!(!has_moved, "this host no longer has the address {}; start the worker again", advertised.ip());
    Ok(())
}

fn mark(file: &Path, ready: bool) -> Result<()> {
    let marked = match ready {
        true => std::fs::write(file, "ready\n"),
        false if file.exists() => std::fs::remove_file(file),
        false => Ok(()),
    };
    marked.with_context(|| format!("cannot use --ready-file {}", file.display()))
}

fn stage_settings(pipeline: &Pipeline, stage: &Stage, endpoint: String) -> Result<StageSettings> {
    let (config, settings, placement) = (&pipeline.config, &stage.settings, pipeline.placement(stage));
    let or_default = |key: Option<NonZero<u32>>, on_cpu, on_cuda| {
        key.map_or(if placement.device.is_cuda() { on_cuda } else { on_cpu }, |value| value.get() as usize)
    };
    let load = |model: &String| -> Result<_> {
        let (family, path) = hub::gather(model, config.random_weights)?;
        let cache_tokens = or_default(settings.cache_tokens, 16_384, 65_536);
        Ok((family, Spec { path, placement, random_weights: config.random_weights, cache_tokens }))
    };
    Ok(StageSettings {
        name: stage.name.clone(),
        actor: stage.actor,
        model: stage.model.as_ref().map(load).transpose()?,
        options: settings.options.clone(),
        endpoint,
        sampling: settings.sampling.clone(),
        max_requests: settings.max_requests.get(),
        prefill_chunk: or_default(settings.prefill_chunk, 96, 2048),
    })
}

/// Waits until the gateway's name resolves, and then keeps its addresses current.
fn follow(name: &str) -> Result<(watch::Receiver<Vec<String>>, SocketAddr)> {
    let has_port = name.rsplit_once(':').is_some_and(|(_, port)| port.parse::<u16>().is_ok());
    ensure!(has_port, "--join takes HOST:PORT, got {name:?}");
    let name = name.to_owned();
    let resolve = move || loop {
        match name.to_socket_addrs().map(Vec::from_iter) {
            Ok(mut addresses) if !addresses.is_empty() => {
                // One gateway with both kinds of address must not be joined twice.
                let has_v4 = addresses.iter().any(SocketAddr::is_ipv4);
                addresses.retain(|address| address.is_ipv4() == has_v4);
                return addresses;
            }
            _ => tracing::warn!("the gateway's name {name} does not resolve; trying again"),
        }
        std::thread::sleep(RESOLVE_EVERY);
    };
    let endpoints = |addresses: Vec<SocketAddr>| addresses.iter().map(|address| format!("tcp://{address}")).collect();
    let addresses = resolve();
    let (first, (sender, receiver)) = (addresses[0], watch::channel(endpoints(addresses)));
    std::thread::Builder::new().name("resolver".into()).spawn(move || {
        while !sender.is_closed() {
            std::thread::sleep(RESOLVE_EVERY);
            sender.send_replace(endpoints(resolve()));
        }
    })?;
    Ok((receiver, first))
}

/// This machine's address on the route to `peer`, with no port. Connecting a UDP socket sends nothing.
fn address_facing(peer: SocketAddr) -> Result<SocketAddr> {
    let socket = UdpSocket::bind(if peer.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" })?;
    socket.connect(peer).with_context(|| format!("there is no route to the gateway at {peer}"))?;
    Ok(SocketAddr::new(socket.local_addr()?.ip(), 0))
}
