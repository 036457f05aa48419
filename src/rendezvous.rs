//! What the processes of one machine share: a fresh secret, and a private folder for their sockets.

use std::os::unix::fs::PermissionsExt;
use std::process::Stdio;

use anyhow::{Context, Result};
use rustix::process::{Signal, getpid, getppid, set_parent_process_death_signal};
use tempfile::TempDir;
use tokio::process::Command;
use tracing::level_filters::LevelFilter;

use crate::cli::SECRET_VARIABLE;

/// A socket's whole path has at most 107 bytes.
const LONGEST_PARENT: usize = 60;

pub struct Rendezvous {
    pub folder: TempDir,
    pub secret: String,
}

impl Rendezvous {
    pub fn new() -> Result<Self> {
        let parent = Some(std::env::temp_dir()).filter(|path| path.as_os_str().len() <= LONGEST_PARENT);
        let mut folder = tempfile::Builder::new();
        let folder = folder
            .prefix("omnistage-")
            .permissions(PermissionsExt::from_mode(0o700))
            .tempdir_in(parent.unwrap_or("/tmp".into()));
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
        command.env("OMNISTAGE_LOG", LevelFilter::current().to_string());
        let follow_parent = move || {
            set_parent_process_death_signal(Some(Signal::KILL))?;
            if getppid() == Some(parent) { Ok(()) } else { Err(std::io::ErrorKind::NotFound.into()) }
        };
        // SAFETY: the closure makes two system calls, and allocates nothing.
        unsafe { command.pre_exec(follow_parent) };
        Ok(command)
    }
}
