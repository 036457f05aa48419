//! Runs a pipeline's workers as child processes, and restarts those that die.

use std::os::unix::fs::PermissionsExt;
use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use rustix::process::{Pid, Signal, getpid, getppid, kill_process, set_parent_process_death_signal};
use tempfile::TempDir;
use tokio::process::{Child, Command};
use tokio::sync::watch;
use tokio::task::JoinSet;

use crate::cli::SECRET_VARIABLE;
use crate::pipeline::Pipeline;

const BACK_OFF: std::ops::RangeInclusive<Duration> = Duration::from_secs(1)..=Duration::from_secs(30);
/// By the time that workers are stopped, their requests have ended.
const EXIT_WAIT: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Starting,
    Serving,
    Stopping,
}

/// What the processes of one machine share: a fresh secret, and a private folder for their sockets.
pub struct Rendezvous {
    folder: TempDir,
    pub secret: String,
}

impl Rendezvous {
    pub fn new() -> Result<Self> {
        let folder =
            tempfile::Builder::new().prefix("omnistage-").permissions(PermissionsExt::from_mode(0o700)).tempdir();
        let secret = format!("{:032x}{:032x}", rand::random::<u128>(), rand::random::<u128>());
        Ok(Self { folder: folder.context("cannot make a folder for the sockets")?, secret })
    }

    pub fn endpoint(&self) -> String {
        format!("ipc://{}/link", self.folder.path().display())
    }

    /// This program again, as a child that has the secret and dies with this process, however that ends.
    /// Spawn it from the main thread, since it is really the spawning thread that it follows.
    pub fn child(&self) -> Result<Command> {
        let (mut command, parent) = (Command::new(std::env::current_exe()?), getpid());
        // In its own group, Ctrl-C reaches it only through this process, which drains first.
        command.env(SECRET_VARIABLE, &self.secret).stdin(Stdio::null()).process_group(0).kill_on_drop(true);
        let follow_parent = move || {
            set_parent_process_death_signal(Some(Signal::KILL))?;
            if getppid() == Some(parent) { Ok(()) } else { Err(std::io::ErrorKind::NotFound.into()) }
        };
        // SAFETY: the closure makes two system calls, and allocates nothing.
        unsafe { command.pre_exec(follow_parent) };
        Ok(command)
    }
}

pub struct Launcher {
    phase: watch::Sender<Phase>,
    supervisors: JoinSet<Result<()>>,
}

impl Launcher {
    pub fn start(pipeline: &Pipeline, rendezvous: &Rendezvous) -> Result<Self> {
        let config = rendezvous.folder.path().join("pipeline.toml");
        std::fs::write(&config, toml::to_string(&pipeline.config)?)?;
        let (phase, mut supervisors) = (watch::Sender::new(Phase::Starting), JoinSet::new());
        for (name, stages) in pipeline.workers() {
            for _ in 0..stages[0].settings.replicas.get() {
                let mut command = rendezvous.child()?;
                command.arg("worker").args(stages.iter().flat_map(|stage| ["--stage", &stage.name]));
                command.args(["--join", &rendezvous.endpoint(), "--config"]).arg(&config);
                supervisors.spawn(supervise(name.clone(), command, phase.subscribe()));
            }
        }
        Ok(Self { phase, supervisors })
    }

    /// A worker that exits before this point has a fault that a restart would not cure.
    pub fn mark_serving(&self) {
        self.phase.send_replace(Phase::Serving);
    }

    /// Resolves if a worker cannot start.
    pub async fn failure(&mut self) -> anyhow::Error {
        match self.supervisors.join_next().await {
            Some(Ok(Err(error))) => error,
            _ => std::future::pending().await,
        }
    }

    pub async fn stop(self) {
        self.phase.send_replace(Phase::Stopping);
        self.supervisors.join_all().await;
    }
}

async fn supervise(name: String, mut command: Command, mut phase: watch::Receiver<Phase>) -> Result<()> {
    let mut back_off = *BACK_OFF.start();
    loop {
        let (mut child, born) =
            (command.spawn().with_context(|| format!("cannot start the {name} worker"))?, Instant::now());
        let status = tokio::select! {
            status = child.wait() => status?,
            () = stopping(&mut phase) => return end(child).await,
        };
        if *phase.borrow() == Phase::Starting {
            bail!("the {name} worker ended while starting ({status})");
        }
        if born.elapsed() > *BACK_OFF.end() {
            back_off = *BACK_OFF.start();
        }
        tracing::warn!("the {name} worker ended ({status}); restarting it in {} s", back_off.as_secs());
        if tokio::time::timeout(back_off, stopping(&mut phase)).await.is_ok() {
            return Ok(());
        }
        back_off = (2 * back_off).min(*BACK_OFF.end());
    }
}

async fn stopping(phase: &mut watch::Receiver<Phase>) {
    let _ = phase.wait_for(|&phase| phase == Phase::Stopping).await;
}

async fn end(mut child: Child) -> Result<()> {
    if let Some(pid) = child.id().and_then(|pid| Pid::from_raw(pid as i32)) {
        kill_process(pid, Signal::TERM)?;
    }
    if tokio::time::timeout(EXIT_WAIT, child.wait()).await.is_err() {
        child.kill().await?;
    }
    Ok(())
}
