//! An ffmpeg process that encodes what is written to it. Dropping it ends the process.

use std::fs::File;
use std::io::{Seek, Write};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, ChildStdout, Command, Stdio};

use anyhow::{Context, Result, bail};

pub struct Ffmpeg {
    pub process: Child,
    /// Its errors. A pipe could fill up and stall it.
    log: File,
}

impl Ffmpeg {
    pub fn start(program: &str, folder: &Path, arguments: &str) -> Result<Self> {
        let log = tempfile::tempfile()?;
        let process = Command::new(program)
            .args(["-nostdin", "-loglevel", "error"])
            .args(arguments.split_whitespace())
            .current_dir(folder)
            // Ctrl-C is for the server, which lets open work finish.
            .process_group(0)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(log.try_clone()?)
            .spawn()
            .with_context(|| format!("cannot run {program}, which AAC and MP4 output need: install it on the PATH"))?;
        Ok(Self { process, log })
    }

    pub fn take_output(&mut self) -> Result<ChildStdout> {
        self.process.stdout.take().context("ffmpeg's output is taken")
    }

    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        let written = self.process.stdin.as_mut().context("ffmpeg has ended")?.write_all(bytes);
        // How it ended says more than the broken pipe does.
        written.or_else(|error| self.finish().and(Err(error).context("ffmpeg stopped reading")))
    }

    /// Closes its input, and waits.
    pub fn finish(&mut self) -> Result<()> {
        let status = self.process.wait()?;
        if !status.success() {
            self.log.rewind()?;
            bail!("ffmpeg failed ({status}) {}", std::io::read_to_string(&self.log).unwrap_or_default().trim());
        }
        Ok(())
    }
}

impl Drop for Ffmpeg {
    fn drop(&mut self) {
        // Neither can do harm once it has ended.
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
