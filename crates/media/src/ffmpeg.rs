//! An ffmpeg or ffprobe process. Dropping it ends the process.

use std::io::{PipeReader, Read, Write};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, ChildStdout, Command, Stdio};

use anyhow::{Context, Result, bail};
use rustix::io::ioctl_fionbio;

pub struct Ffmpeg {
    pub process: Child,
    log: PipeReader,
}

impl Ffmpeg {
    /// To encode what is written to it.
    pub fn start(program: &str, folder: &Path, arguments: &str) -> Result<Self> {
        Self::spawn(Command::new(program).arg("-nostdin").args(arguments.split_whitespace()).current_dir(folder))
            .with_context(|| format!("cannot run {program}, which AAC and MP4 output need: install it on the PATH"))
    }

    pub fn spawn(command: &mut Command) -> std::io::Result<Self> {
        // Errors that do not fit the pipe are dropped, so they can neither stall it nor fill a disk.
        let (log, errors) = std::io::pipe()?;
        ioctl_fionbio(&log, true).and(ioctl_fionbio(&errors, true))?;
        command.args(["-loglevel", "error"]).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(errors);
        // Ctrl-C is for the server, which lets open work finish.
        Ok(Self { process: command.process_group(0).spawn()?, log })
    }

    /// The errors that it has logged since the last call.
    pub fn complaints(&mut self) -> String {
        let mut text = Vec::new();
        let _ = self.log.read_to_end(&mut text);
        String::from_utf8_lossy(&text).trim().into()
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
            bail!("ffmpeg failed ({status}) {}", self.complaints());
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
