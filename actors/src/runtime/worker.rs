//! A worker process: it loads its stages side by side, serves until it is told to stop, and drains.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::{Duration, Instant};

use actix::{Actor as _, Arbiter, ArbiterHandle};
use anyhow::{Context, Result, bail};
use compute::Placement;
use models::{Actor, Autoregressive, Diffusion, Family, Host, Model, Options, Spec, Streaming, VideoDecoder};
use plane::{FaultKind, Hello, Job, Links, Network, Sampling, Sockets, Station, guarded};
use tokio::sync::{mpsc, oneshot, watch};

use super::courtesy::Courteous;
use super::device::{self, Desk, Mailbox, Runner};
use super::stage::{Publish, Stage};
use crate::diffusion::Stepper;
use crate::engine::Engine;
use crate::frames::FrameStream;
use crate::materializer::Materializer;
use crate::streamer::Streamer;

pub struct WorkerSettings {
    pub network: Network,
    /// The address of every gateway.
    pub gateways: watch::Receiver<Vec<String>>,
    pub advertised_host: Option<String>,
    pub replica: String,
    pub threads: usize,
    pub grace: Duration,
    pub render_metrics: Box<dyn Fn() -> String + Send + Sync>,
}

pub struct StageSettings {
    pub name: String,
    pub actor: Actor,
    /// A materializer may have none.
    pub model: Option<(Family, Spec)>,
    pub options: Options,
    pub endpoint: String,
    pub max_requests: u32,
    /// The defaults that the gateway gives this stage's requests.
    pub sampling: Sampling,
    pub prefill_chunk: usize,
}

pub struct Worker {
    pub settings: WorkerSettings,
    pub draining: AtomicBool,
    /// The stages that have loaded and not yet stopped.
    serving: AtomicUsize,
    actors: ArbiterHandle,
}

/// Serves until `stop` resolves and the open requests have ended. Call it on an actix system.
/// Twice a second, `report` is told whether every stage takes work.
pub async fn run_worker(
    settings: WorkerSettings,
    stages: Vec<StageSettings>,
    stop: impl Future<Output = ()>,
    report: impl Fn(bool) -> Result<()>,
) -> Result<()> {
    let worker = Arc::new(Worker { settings, draining: false.into(), serving: 0.into(), actors: Arbiter::current() });
    let (count, (sender, mut endings)) = (stages.len(), mpsc::channel(stages.len().max(1)));
    let mut gpus = HashMap::<_, Arc<AtomicUsize>>::new();
    for stage in stages {
        let gpu = stage.model.as_ref().map(|(_, spec)| spec.placement.device).filter(|device| device.is_cuda());
        let pressed = gpu.map_or_else(Arc::default, |gpu| gpus.entry(gpu).or_default().clone());
        let (worker, sender) = (worker.clone(), sender.clone());
        std::thread::Builder::new().name(stage.name.clone()).spawn(move || {
            let ending = guarded(|| Hosting { worker: &worker, stage: &stage, pressed }.load());
            sender.blocking_send(ending.with_context(|| format!("the {} stage cannot run", stage.name)))
        })?;
    }
    let mut stop = std::pin::pin!(stop);
    while !worker.draining.load(Relaxed) {
        tokio::select! {
            Some(ending) = endings.recv() => return report(false).and(ending),
            () = &mut stop => worker.draining.store(true, Relaxed),
            () = tokio::time::sleep(2 * plane::TICK) => {}
        }
        report(worker.serving.load(Relaxed) == count && !worker.draining.load(Relaxed))?;
    }
    let deadline = tokio::time::Instant::now() + worker.settings.grace;
    while worker.serving.load(Relaxed) > 0 {
        match tokio::time::timeout_at(deadline, endings.recv()).await {
            Ok(ending) => ending.unwrap_or(Ok(()))?,
            Err(_) => bail!("requests were still open after {} s of draining", worker.settings.grace.as_secs()),
        }
    }
    Ok(())
}

/// One stage, on its device thread.
struct Hosting<'a> {
    worker: &'a Arc<Worker>,
    stage: &'a StageSettings,
    /// Shared by the stages on its GPU.
    pressed: Arc<AtomicUsize>,
}

impl Hosting<'_> {
    fn load(self) -> Result<()> {
        let placement = self.stage.model.as_ref().map_or(Placement::CPU, |(_, spec)| spec.placement);
        placement.claim_thread(self.worker.settings.threads)?;
        // The nearer a stage is to the listener, the sooner it runs. A chain of small kernels would otherwise keep the
        // GPU just too full for a decoder's larger ones.
        placement.prioritize(match self.stage.actor {
            Actor::Decoder => 2,
            Actor::Talker => 1,
            _ => 0,
        })?;
        if placement.device.is_cuda() {
            compute::verify_kernels(placement)?;
        }
        match &self.stage.model {
            Some((family, spec)) if self.stage.actor != Actor::Materializer => {
                family.load(self.stage.actor, spec, &self.stage.options, self)
            }
            model => {
                let interpolator = model.as_ref().map(|(family, spec)| family.load_interpolator(spec)).transpose()?;
                let mailbox = Mailbox::new();
                let sleeper = mailbox.clone();
                self.serve(Materializer::new(interpolator, placement, move || sleeper.wake()), mailbox, Streamer)
            }
        }
    }

    /// Joins the gateways only once the model is warm.
    fn serve<M: Model, R: Runner<State = M::State>>(
        self,
        mut model: M,
        mailbox: Arc<Mailbox<M::State>>,
        runner: impl FnOnce(M) -> R,
    ) -> Result<()> {
        model.warm_up()?;
        let (profile, intake) = (model.profile(), model.intake());
        // A default that the model refuses would fail every request, and blame the client.
        if let Err(fault) = intake(Job { sampling: self.stage.sampling.clone(), ..Job::default() })
            && matches!(&fault.kind, FaultKind::Invalid { param } if self.stage.sampling.given().any(|name| name == param))
        {
            bail!("in `sampling`, {fault}");
        }
        let desk = Desk::new(profile.units_per_second);
        let StageSettings { name, endpoint, max_requests, .. } = self.stage;
        let replica = self.worker.settings.replica.clone();
        let hello = Hello {
            stage: name.clone(),
            replica,
            pid: std::process::id(),
            capacity: *max_requests,
            profile,
            clips: model.clips(),
            ..Hello::default()
        };

        let (worker, name, endpoint, posts) = (self.worker.clone(), name.clone(), endpoint.clone(), mailbox.clone());
        let (sender, started) = oneshot::channel();
        self.worker.actors.spawn_fn(move || {
            let sockets =
                Sockets::listen(&worker.settings.network, &endpoint, worker.settings.advertised_host.as_deref());
            let _ = sender.send(sockets.map(|sockets| {
                let hello = Hello { address: sockets.address().into(), ..hello };
                let station = Station::new(Links::new(rand::random(), Instant::now()), hello, intake);
                Stage { name, worker, station, sockets, mailbox: posts, ticks: 0, utilization: Default::default() }
                    .start()
            }));
        });
        let actor = started.blocking_recv()??;
        let waiter = Arc::new(tokio::runtime::Builder::new_current_thread().build()?);
        let publish = move |reports| Ok(waiter.block_on(actor.send(Publish(reports)))?);

        self.worker.serving.fetch_add(1, Relaxed);
        let served = device::run(&self.stage.name, runner(model), desk, &mailbox, publish);
        self.worker.serving.fetch_sub(1, Relaxed);
        served
    }
}

impl Host for Hosting<'_> {
    fn autoregressive(self, model: impl Autoregressive) -> Result<()> {
        let stage = self.stage;
        let (mailbox, pressed) = (Mailbox::new(), self.pressed.clone());
        let engine = |model| Engine::new(model, &stage.name, stage.prefill_chunk);
        self.serve(model, mailbox.clone(), |model| Courteous::new(engine(model), mailbox, pressed))
    }

    fn streaming(self, model: impl Streaming) -> Result<()> {
        self.serve(model, Mailbox::new(), Streamer)
    }

    fn diffusion(self, model: impl Diffusion) -> Result<()> {
        let stepper = Stepper::new(model, &self.stage.name);
        self.serve(stepper, Mailbox::new(), |stepper| stepper)
    }

    fn video_decoder(self, model: impl VideoDecoder) -> Result<()> {
        let stream = FrameStream::new(model, &self.stage.options)?;
        self.streaming(stream)
    }
}
