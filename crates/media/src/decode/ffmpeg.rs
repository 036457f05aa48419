//! Runs ffprobe and ffmpeg on an upload. As processes, they keep a decoder's crash away from the server.

use std::io::{Read, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use tempfile::NamedTempFile;

use super::{MAX_PIXELS, check_duration};

/// None of these can name another file or a URL, as a playlist can.
const CONTAINERS: &str = "wav,mp3,flac,ogg,aac,mov,matroska";
const MAX_CPU_SECONDS: &str = "120";

pub struct Upload {
    /// An MP4 cannot be read from a pipe, as its index may come last.
    pub file: NamedTempFile,
    pub max_seconds: f64,
}

pub struct Header {
    streams: Vec<Value>,
    /// A recorder that streams leaves it out.
    pub seconds: Option<f64>,
}

/// A running program, which is stopped when this is dropped.
pub struct Conversion {
    child: Child,
    /// What its failure means.
    problem: &'static str,
}

impl Upload {
    pub fn save(bytes: &[u8]) -> Result<NamedTempFile> {
        let mut file = NamedTempFile::new()?;
        file.write_all(bytes)?;
        Ok(file)
    }

    pub fn probe(&self) -> Result<Header> {
        let entries = ["-of", "json", "-show_entries", "format=duration:stream=codec_type,width,height"];
        let mut probe = self.run("ffprobe", &entries, "is no WAV, MP3, FLAC, Ogg, MP4 or WebM file, or is damaged")?;
        let mut report: Value = serde_json::from_slice(&probe.read(u64::MAX)?)?;
        let seconds = report["format"]["duration"].as_str().and_then(|seconds| seconds.parse().ok());
        check_duration(seconds.unwrap_or(0.0), self.max_seconds)?;
        Ok(Header { streams: serde_json::from_value(report["streams"].take())?, seconds })
    }

    /// A header may lie, so the output stops just past the limit of time, where the caller can see that it is over.
    pub fn convert(&self, output: &[&str]) -> Result<Conversion> {
        let seconds = (self.max_seconds + 1.0).to_string();
        let bounds = ["-timelimit", MAX_CPU_SECONDS, "-t", &seconds];
        self.run("ffmpeg", &[&bounds, output, &["pipe:1"]].concat(), "is damaged, or takes too long to decode")
    }

    fn run(&self, program: &str, arguments: &[&str], problem: &'static str) -> Result<Conversion> {
        let mut command = Command::new(program);
        command.args(["-v", "quiet", "-protocol_whitelist", "file", "-format_whitelist", CONTAINERS]);
        command.args(["-max_pixels", &MAX_PIXELS.to_string(), "-threads", "2", "-i"]).arg(self.file.path());
        // Ctrl-C must reach only the server, which drains.
        command.process_group(0);
        let child = command.args(arguments).stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn();
        Ok(Conversion {
            child: child.with_context(|| format!("needs {program}, which this server cannot run"))?,
            problem,
        })
    }
}

impl Header {
    /// The first `audio` or `video` stream.
    pub fn stream(&self, kind: &str) -> Option<&Value> {
        self.streams.iter().find(|stream| stream["codec_type"] == kind)
    }
}

impl Conversion {
    /// It gives fewer than `bytes` only at the end.
    pub fn read(&mut self, bytes: u64) -> Result<Vec<u8>> {
        let mut output = Vec::new();
        self.child.stdout.as_mut().context("the output is piped")?.take(bytes).read_to_end(&mut output)?;
        ensure!(output.len() as u64 == bytes || self.child.wait()?.success(), self.problem);
        Ok(output)
    }
}

impl Drop for Conversion {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}
