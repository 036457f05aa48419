//! AAC-LC in ADTS frames, through an ffmpeg process: no AAC library has a licence that this project can link.

use std::io;
use std::thread::JoinHandle;

use anyhow::{Result, anyhow};

use super::{Codec, Sink, little_endian};
use crate::ffmpeg::Ffmpeg;

pub struct Aac {
    ffmpeg: Ffmpeg,
    /// Frames come some time after their samples, and must not wait for the next ones.
    reader: JoinHandle<io::Result<u64>>,
}

impl Aac {
    pub fn start(rate: u32, mut sink: Sink) -> Result<Self> {
        // Left to itself, ffmpeg would study seconds of input first, and write its version into the first frame.
        let arguments = format!(
            "-probesize 32 -analyzeduration 0 -f s16le -ar {rate} -ac 1 -i pipe:0 -filter_threads 1 \
             -c:a aac -aac_coder fast -b:a {} -flags +bitexact -flush_packets 1 -f adts pipe:1",
            (6 * rate).min(64_000)
        );
        let mut ffmpeg = Ffmpeg::start("ffmpeg", "/".as_ref(), &arguments)?;
        let mut frames = ffmpeg.take_output()?;
        let reader = std::thread::Builder::new().name("aac".into()).spawn(move || io::copy(&mut frames, &mut sink))?;
        Ok(Self { ffmpeg, reader })
    }
}

impl Codec for Aac {
    fn push(&mut self, levels: &[i16]) -> Result<()> {
        self.ffmpeg.write(&little_endian(levels))
    }

    fn finish(mut self: Box<Self>) -> Result<()> {
        self.ffmpeg.finish()?;
        self.reader.join().map_err(|_| anyhow!("the AAC reader panicked"))??;
        Ok(())
    }
}
