//! Runs a pipeline's workers as child processes, restarts those that die, and adds or retires replicas.

use std::cell::Cell;
use std::convert::Infallible;
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use actix_web::rt::task::JoinHandle;
use anyhow::{Context, Result, bail};
use futures_util::future::{join_all, try_join_all};
use plane::Fault;
use rustix::process::{Pid, Signal, kill_process};
use tokio::process::{Child, Command};
use tokio::sync::{mpsc, oneshot};

use crate::deployment::POLL;
use crate::gateway::Gateway;
use crate::rendezvous::Rendezvous;

const BACK_OFF: std::ops::RangeInclusive<Duration> = Duration::from_secs(1)..=Duration::from_secs(30);
/// How long a worker may take to exit once its requests have ended.
const EXIT_WAIT: Duration = Duration::from_secs(2);

pub struct Rescale {
    pub stage: String,
    pub replicas: usize,
    pub done: oneshot::Sender<Result<(), Fault>>,
}

/// A worker that is kept running.
struct Post {
    stages: Vec<String>,
    is_warm: Rc<Cell<bool>>,
    /// Takes the time that the worker has to leave.
    dismiss: oneshot::Sender<Duration>,
    supervisor: JoinHandle<()>,
}

pub struct Launcher<'a> {
    gateway: &'a Arc<Gateway>,
    rendezvous: &'a Rendezvous,
    config: PathBuf,
    posts: Vec<Post>,
}

impl<'a> Launcher<'a> {
    pub fn new(gateway: &'a Arc<Gateway>, rendezvous: &'a Rendezvous) -> Result<Self> {
        let config = rendezvous.folder.path().join("pipeline.toml");
        let mut settings = gateway.pipeline.config.clone();
        // A relative path would be read as beside this file.
        for model in settings.stages.values_mut().filter_map(|stage| stage.model.as_mut()) {
            if crate::hub::is_local(model.as_ref()) {
                *model = std::path::absolute(&model)?.to_string_lossy().into();
            }
        }
        std::fs::write(&config, toml::to_string(&settings)?)?;
        Ok(Self { gateway, rendezvous, config, posts: Vec::new() })
    }

    /// Resolves only if one of the pipeline's own workers cannot start.
    pub async fn run(&mut self, mut orders: mpsc::Receiver<Rescale>) -> Result<()> {
        let workers = self.gateway.pipeline.workers().into_iter().flat_map(|(_, stages)| {
            let names: Vec<_> = stages.iter().map(|stage| stage.name.clone()).collect();
            std::iter::repeat_n(names, stages[0].settings.replicas.get().into())
        });
        self.hire(workers.collect()).await?;
        while let Some(Rescale { stage, replicas, done }) = orders.recv().await {
            let _ = done.send(self.rescale(&stage, replicas).await);
        }
        std::future::pending().await
    }

    /// An added replica has a process of its own, and only such a one can be taken away.
    async fn rescale(&mut self, stage: &str, replicas: usize) -> Result<(), Fault> {
        let hosts = self.posts.iter().filter(|post| post.stages.iter().any(|name| name == stage));
        let (present, shared) = (hosts.clone().count(), hosts.filter(|post| post.stages.len() > 1).count());
        if replicas < shared {
            let problem = format!("must be at least {shared}, since so many share a process with other stages");
            return Err(Fault::invalid("replicas", problem));
        }
        tracing::info!("scaling the {stage} stage from {present} to {replicas}");
        let before = self.posts.len();
        if let Err(error) = self.hire(vec![vec![stage.into()]; replicas.saturating_sub(present)]).await {
            dismiss(self.posts.split_off(before), self.notice()).await;
            return Err(Fault::internal(error));
        }
        // The warm stay, and of those the oldest, for their caches.
        self.posts.sort_by_key(|post| !post.is_warm.get());
        let (mut kept, notice) = (shared, self.notice());
        let surplus = self.posts.extract_if(.., |post| {
            kept += usize::from(post.stages == [stage]);
            post.stages == [stage] && kept > replicas
        });
        dismiss(surplus.collect(), notice).await;
        let is_down = |post: &Post| !post.is_warm.get() && post.stages.iter().any(|name| name == stage);
        let deadline = Instant::now() + notice;
        while self.posts.iter().any(is_down) {
            if Instant::now() > deadline {
                return Err(Fault::unavailable(stage, "has a replica that is still being restarted"));
            }
            tokio::time::sleep(POLL).await;
        }
        Ok(())
    }

    fn notice(&self) -> Duration {
        Duration::from_secs(self.gateway.pipeline.config.drain_seconds.into()) + EXIT_WAIT
    }

    /// Resolves once all are warm. One that exits before then has a fault that a restart would not cure.
    async fn hire(&mut self, workers: Vec<Vec<String>>) -> Result<()> {
        let mut starts = Vec::new();
        for stages in workers {
            let mut command = self.rendezvous.child()?;
            command.arg("worker").args(stages.iter().flat_map(|stage| ["--stage", stage]));
            command.args(["--join", &self.rendezvous.endpoint(), "--config"]).arg(&self.config);
            let ((dismiss, dismissed), (started, start)) = (oneshot::channel(), oneshot::channel());
            let (gateway, is_warm) = (self.gateway.clone(), Rc::<Cell<bool>>::default());
            let supervisor =
                Supervisor { stages: stages.clone(), command, gateway, child: None, is_warm: is_warm.clone() };
            let supervisor = actix::spawn(supervisor.run(started, dismissed));
            self.posts.push(Post { stages, is_warm, dismiss, supervisor });
            starts.push(async { start.await? });
        }
        try_join_all(starts).await.map(drop)
    }

    pub async fn stop(self) {
        dismiss(self.posts, EXIT_WAIT).await;
    }
}

async fn dismiss(posts: Vec<Post>, notice: Duration) {
    let leave = |Post { dismiss, supervisor, .. }| {
        let _ = dismiss.send(notice);
        supervisor
    };
    join_all(posts.into_iter().map(leave)).await;
}

struct Supervisor {
    stages: Vec<String>,
    command: Command,
    gateway: Arc<Gateway>,
    child: Option<Child>,
    is_warm: Rc<Cell<bool>>,
}

impl Supervisor {
    async fn run(mut self, started: oneshot::Sender<Result<()>>, dismissed: oneshot::Receiver<Duration>) {
        let keep = async {
            let start = self.start().await;
            let is_warm = start.is_ok();
            let _ = started.send(start);
            if is_warm {
                self.keep_running().await;
            }
        };
        let notice = tokio::select! {
            () = keep => return,
            notice = dismissed => notice.unwrap_or_default(),
        };
        let Some(mut child) = self.child else { return };
        if let Some(pid) = child.id().and_then(|pid| Pid::from_raw(pid as i32)) {
            let _ = kill_process(pid, Signal::TERM);
        }
        if tokio::time::timeout(notice, child.wait()).await.is_err() {
            let _ = child.kill().await;
        }
    }

    async fn start(&mut self) -> Result<()> {
        let name = self.stages.join("+");
        let child = self.child.insert(self.command.spawn().with_context(|| format!("cannot start the {name} worker"))?);
        let pid = child.id();
        while self.gateway.replicas().await.iter().filter(|replica| Some(replica.hello.pid) == pid).count()
            < self.stages.len()
        {
            if let Ok(status) = tokio::time::timeout(POLL, child.wait()).await {
                bail!("the {name} worker ended while starting ({})", status?);
            }
        }
        self.is_warm.set(true);
        Ok(())
    }

    async fn wait(&mut self) -> Result<Infallible> {
        let status = self.child.as_mut().context("no worker runs")?.wait().await?;
        self.is_warm.set(false);
        bail!("the {} worker ended ({status})", self.stages.join("+"))
    }

    async fn keep_running(&mut self) {
        let (mut back_off, mut born) = (*BACK_OFF.start(), Instant::now());
        let Err(mut problem) = self.wait().await;
        loop {
            if born.elapsed() > *BACK_OFF.end() {
                back_off = *BACK_OFF.start();
            }
            tracing::warn!("{problem:#}; restarting it in {} s", back_off.as_secs());
            tokio::time::sleep(back_off).await;
            (back_off, born) = ((2 * back_off).min(*BACK_OFF.end()), Instant::now());
            Err(problem) = match self.start().await {
                Ok(()) => self.wait().await,
                Err(error) => Err(error),
            };
        }
    }
}
