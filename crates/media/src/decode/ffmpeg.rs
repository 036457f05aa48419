//! Runs ffprobe and ffmpeg on an upload. As processes, they keep a decoder's crash away from the server.

use std::io::{Read, Write};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, Resource, Rlimit, getrlimit, prlimit};
use serde_json::Value;
use tempfile::NamedTempFile;

use super::{MAX_PIXELS, check_duration};
use crate::ffmpeg::Ffmpeg;

/// None of these can name another file or a URL, as a playlist can.
const CONTAINERS: &str = "wav,mp3,flac,ogg,aac,mov,matroska";
const MAX_CPU_SECONDS: u64 = 120;
const MAX_MEMORY_BYTES: u64 = 2 << 30;

pub struct Upload {
    /// An MP4 cannot be read from a pipe, as its index may come last.
    pub file: NamedTempFile,
    pub max_seconds: f64,
}

pub struct Header {
    streams: Vec<Value>,
    /// A recorder that streams leaves it out.
    pub seconds: Option<f64>,
    pub container: String,
}

/// A running program, which is stopped when this is dropped.
pub struct Conversion {
    pub program: Ffmpeg,
    /// What its failure means.
    problem: String,
}

impl Upload {
    pub fn save(bytes: &[u8]) -> Result<NamedTempFile> {
        let mut file = NamedTempFile::new()?;
        file.write_all(bytes)?;
        Ok(file)
    }

    pub fn probe(&self) -> Result<Header> {
        let entries = "format=format_name,duration:stream=codec_type,width,height,sample_rate,duration";
        let problem = "is no WAV, MP3, FLAC, Ogg, MP4 or WebM file, or is damaged";
        let mut probe = self.run("ffprobe", &["-of", "json", "-show_entries", entries], problem.into())?;
        let mut report: Value = serde_json::from_slice(&probe.read(u64::MAX)?)?;
        let container = report["format"]["format_name"].as_str().unwrap_or_default().to_owned();
        // Bare AAC has no length. ffprobe guesses one from the first frames, and a quiet start makes that far too long.
        let seconds = number(&report["format"]["duration"]).filter(|_| container != "aac");
        check_duration(seconds.unwrap_or(0.0), self.max_seconds)?;
        Ok(Header { streams: serde_json::from_value(report["streams"].take())?, seconds, container })
    }

    /// A header may lie, so the output stops just past the limit of time, where the caller can see that it is over.
    pub fn convert(&self, output: &[&str]) -> Result<Conversion> {
        let seconds = (self.max_seconds + 1.0).to_string();
        // Each thread's stack counts as memory, and there would be one for every core.
        let bounds = ["-nostdin", "-filter_threads", "2", "-threads", "2", "-t", &seconds];
        self.decode("ffmpeg", &[&bounds, output, &["pipe:1"]].concat())
    }

    pub fn decode(&self, program: &str, arguments: &[&str]) -> Result<Conversion> {
        let limits = format!("{MAX_CPU_SECONDS} s of CPU time or {} GiB of memory", MAX_MEMORY_BYTES >> 30);
        self.run(program, arguments, format!("is damaged, or takes over {limits} to decode"))
    }

    fn run(&self, name: &str, arguments: &[&str], problem: String) -> Result<Conversion> {
        let mut command = Command::new(name);
        command.args(["-protocol_whitelist", "file", "-format_whitelist", CONTAINERS]);
        command.args(["-max_pixels", &MAX_PIXELS.to_string(), "-threads", "2", "-i"]).arg(self.file.path());
        // Debian's ffmpeg may load OpenBLAS, which sets memory aside for each core.
        let program = Ffmpeg::spawn(command.args(arguments).env("OPENBLAS_NUM_THREADS", "1"))
            .with_context(|| format!("needs {name}, which this server cannot run"))?;
        for (resource, most) in [(Resource::Cpu, MAX_CPU_SECONDS), (Resource::Data, MAX_MEMORY_BYTES)] {
            let most = Some(getrlimit(resource).current.map_or(most, |inherited| inherited.min(most)));
            prlimit(Some(Pid::from_child(&program.process)), resource, Rlimit { current: most, maximum: most })?;
        }
        Ok(Conversion { program, problem })
    }
}

/// ffprobe gives most numbers as text.
pub fn number(value: &Value) -> Option<f64> {
    value.as_str()?.parse().ok()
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
        let (mut output, process) = (Vec::new(), &mut self.program.process);
        process.stdout.as_mut().context("the output is piped")?.take(bytes).read_to_end(&mut output)?;
        if (output.len() as u64) < bytes {
            self.finish()?;
        }
        Ok(output)
    }

    pub fn finish(&mut self) -> Result<()> {
        ensure!(self.program.process.wait()?.success(), "{}", self.problem);
        Ok(())
    }
}
