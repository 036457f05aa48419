//! Runs ffprobe and ffmpeg on an upload. As processes, they keep a decoder's crash away from the server.

use std::io::Write;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use tempfile::NamedTempFile;

use super::{MAX_PIXELS, MAX_SECONDS, check_duration};

/// None of these can name another file or a URL, as a playlist can.
const CONTAINERS: &str = "wav,mp3,flac,ogg,aac,mov,matroska";
const MAX_CPU_SECONDS: &str = "120";

pub struct Upload {
    /// An MP4 cannot be read from a pipe, as its index may come last.
    file: NamedTempFile,
    streams: Vec<Value>,
    /// A recorder that streams leaves it out.
    pub seconds: Option<f64>,
}

impl Upload {
    pub fn open(bytes: &[u8]) -> Result<Self> {
        let mut upload = Self { file: NamedTempFile::new()?, streams: Vec::new(), seconds: None };
        upload.file.write_all(bytes)?;
        let entries = ["-of", "json", "-show_entries", "format=duration:stream=codec_type,width,height"];
        let report = upload.run("ffprobe", &entries, "is no WAV, MP3, FLAC, Ogg, MP4 or WebM file, or is damaged")?;
        let mut report: Value = serde_json::from_slice(&report)?;
        upload.streams = serde_json::from_value(report["streams"].take())?;
        upload.seconds = report["format"]["duration"].as_str().and_then(|seconds| seconds.parse().ok());
        check_duration(upload.seconds.unwrap_or(0.0))?;
        Ok(upload)
    }

    /// The first `audio` or `video` stream.
    pub fn stream(&self, kind: &str) -> Option<&Value> {
        self.streams.iter().find(|stream| stream["codec_type"] == kind)
    }

    /// A header may lie, so the output stops just past the limit of time, where the caller can see that it is over.
    pub fn convert(&self, output: &[&str]) -> Result<Vec<u8>> {
        let seconds = (MAX_SECONDS + 1.0).to_string();
        let bounds = ["-timelimit", MAX_CPU_SECONDS, "-t", &seconds];
        self.run("ffmpeg", &[&bounds, output, &["pipe:1"]].concat(), "is damaged, or takes too long to decode")
    }

    fn run(&self, program: &str, arguments: &[&str], problem: &'static str) -> Result<Vec<u8>> {
        let mut command = Command::new(program);
        command.args(["-v", "quiet", "-protocol_whitelist", "file", "-format_whitelist", CONTAINERS]);
        command.args(["-max_pixels", &MAX_PIXELS.to_string(), "-threads", "2", "-i"]).arg(self.file.path());
        let output = command.args(arguments).stdin(Stdio::null()).output();
        let output = output.with_context(|| format!("needs {program}, which this server cannot run"))?;
        ensure!(output.status.success(), problem);
        Ok(output.stdout)
    }
}
