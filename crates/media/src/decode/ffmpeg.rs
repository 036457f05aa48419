//! Runs ffprobe and ffmpeg on an upload. As processes, they keep a decoder's crash away from the server.

use std::io::{BufRead, BufReader, Read, Write};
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
    pub seconds: f64,
    /// What the file says of its length. A recorder that streams says nothing.
    stated: Option<f64>,
    /// Ogg and Matroska state the time at which they end, and that at which they start need not be zero.
    offset: f64,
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
        let entries = "format=format_name,start_time,duration:stream=codec_type,width,height,sample_rate,duration";
        let problem = "is no WAV, MP3, FLAC, Ogg, MP4 or WebM file, or is damaged";
        let mut probe = self.run("ffprobe", &["-of", "json", "-show_entries", entries], problem.into())?;
        let mut report: Value = serde_json::from_slice(&probe.read(u64::MAX)?)?;
        let container = report["format"]["format_name"].as_str().unwrap_or_default().to_owned();
        let [start, stated] = ["start_time", "duration"].map(|name| number(&report["format"][name]));
        let offset = start.filter(|_| matches!(container.as_str(), "ogg" | "matroska,webm")).unwrap_or(0.0).max(0.0);
        // For AAC and some MP3s, ffprobe guesses from the first frames, and a quiet start makes that far too long.
        let credible = stated.filter(|seconds| offset < 1.0 && (0.0..=self.max_seconds).contains(seconds));
        let seconds = credible.map_or_else(|| self.measure(), Ok)?;
        check_duration(seconds, self.max_seconds)?;
        Ok(Header { streams: serde_json::from_value(report["streams"].take())?, seconds, stated, offset, container })
    }

    /// The time from the first packet to the end of the last.
    fn measure(&self) -> Result<f64> {
        let (mut first, mut seconds) = (None, 0.0);
        let (mut listing, packets) = self.list(&["-show_entries", "packet=pts_time,duration_time"])?;
        for (start, length) in packets {
            seconds = f64::max(seconds, start + length - *first.get_or_insert(start));
            if seconds > self.max_seconds + 1.0 {
                return Ok(seconds);
            }
        }
        listing.finish().map(|()| seconds)
    }

    /// The lines of a report of ffprobe's that begin with two numbers. A second that is not known counts as zero.
    pub fn list(&self, arguments: &[&str]) -> Result<(Conversion, impl Iterator<Item = (f64, f64)> + use<>)> {
        let mut listing = self.decode("ffprobe", &[&["-of", "csv=p=0"], arguments].concat())?;
        let pairs = BufReader::new(listing.program.take_output()?).lines().map_while(Result::ok).filter_map(|line| {
            let mut fields = line.split(',').map(|field| field.parse::<f64>().ok());
            Some((fields.next()??, fields.next()?.unwrap_or(0.0)))
        });
        Ok((listing, pairs))
    }

    /// A header may lie, so the output stops just past the limit of time, where the caller can see that it is over.
    pub fn convert(&self, output: &[&str]) -> Result<Conversion> {
        let seconds = (self.max_seconds + 1.0).to_string();
        // Each thread's stack counts as memory, and there would be one for every core.
        let bounds = ["-nostdin", "-filter_threads", "2", "-threads", "2", "-t", &seconds];
        self.decode("ffmpeg", &[&bounds, output, &["pipe:1"]].concat())
    }

    fn decode(&self, program: &str, arguments: &[&str]) -> Result<Conversion> {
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

    /// The length that the file promises for one of its streams, or zero.
    pub fn promise(&self, stream: &Value) -> f64 {
        number(&stream["duration"]).or(self.stated).map_or(0.0, |end| end - self.offset)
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
