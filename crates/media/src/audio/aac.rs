//! AAC-LC in ADTS frames, through an ffmpeg process: no AAC library has a licence that this project can link.

use std::io;
use std::sync::Mutex;
use std::thread::JoinHandle;

use anyhow::{Result, anyhow};

use super::{Codec, Sink, little_endian};
use crate::ffmpeg::Ffmpeg;

/// ffmpeg takes longer to load than a talker to speak, so a finished request leaves one that waits, with its rate.
static SPARE: Mutex<Option<(u32, Ffmpeg)>> = Mutex::new(None);

pub struct Aac {
    rate: u32,
    ffmpeg: Ffmpeg,
    /// Frames come some time after their samples, and must not wait for the next ones.
    reader: JoinHandle<io::Result<u64>>,
}

fn start_ffmpeg(rate: u32) -> Result<Ffmpeg> {
    // Left to itself, ffmpeg would study seconds of input first, and write its version into the first frame.
    let arguments = format!(
        "-probesize 32 -analyzeduration 0 -f s16le -ar {rate} -ac 1 -i pipe:0 -filter_threads 1 \
         -c:a aac -aac_coder fast -b:a {} -flags +bitexact -flush_packets 1 -f adts pipe:1",
        (6 * rate).min(64_000)
    );
    Ffmpeg::start("ffmpeg", "/".as_ref(), &arguments)
}

fn swap_spare(new: Option<(u32, Ffmpeg)>) -> Option<(u32, Ffmpeg)> {
    std::mem::replace(&mut SPARE.lock().expect("no holder panics"), new)
}

impl Aac {
    pub fn start(rate: u32, mut sink: Sink) -> Result<Self> {
        let fits = |(own, spare): &mut (u32, Ffmpeg)| *own == rate && matches!(spare.process.try_wait(), Ok(None));
        let mut ffmpeg = swap_spare(None).take_if(fits).map_or_else(|| start_ffmpeg(rate), |(_, spare)| Ok(spare))?;
        let mut frames = ffmpeg.take_output()?;
        let reader = std::thread::Builder::new().name("aac".into()).spawn(move || io::copy(&mut frames, &mut sink))?;
        Ok(Self { rate, ffmpeg, reader })
    }
}

impl Codec for Aac {
    fn push(&mut self, levels: &[i16]) -> Result<()> {
        self.ffmpeg.write(&little_endian(levels))
    }

    fn finish(mut self: Box<Self>) -> Result<()> {
        self.ffmpeg.finish()?;
        self.reader.join().map_err(|_| anyhow!("the AAC reader panicked"))??;
        swap_spare(start_ffmpeg(self.rate).ok().map(|spare| (self.rate, spare)));
        Ok(())
    }
}
