//! FLAC (RFC 9639). A stream's header gives no length.

use anyhow::{Result, anyhow};
use flacenc::bitsink::ByteSink;
use flacenc::component::{BitRepr, Stream, StreamInfo};
use flacenc::config::Encoder;
use flacenc::error::{Verified, Verify};
use flacenc::source::{Fill, FrameBuf};

use super::{Codec, Sink};

/// About 45 ms, which fits in any talker's first chunk.
const BLOCK: usize = 1024;

pub struct Flac {
    config: Verified<Encoder>,
    info: StreamInfo,
    bytes: ByteSink,
    sink: Sink,
    pending: Vec<i32>,
    frames: usize,
}

/// Some of the library's errors cannot cross threads.
fn failure(error: impl std::fmt::Display) -> anyhow::Error {
    anyhow!("FLAC: {error}")
}

impl Flac {
    pub fn new(rate: u32, sink: Sink) -> Result<Self> {
        let (mut info, mut bytes) = (StreamInfo::new(rate as usize, 1, 16).map_err(failure)?, ByteSink::new());
        info.set_block_sizes(BLOCK, BLOCK).and_then(|()| info.set_frame_sizes(0, 0)).map_err(failure)?;
        Stream::with_stream_info(info.clone()).write(&mut bytes).map_err(failure)?;
        let config = Encoder::default().into_verified().map_err(|(_, error)| failure(error))?;
        Ok(Self { config, info, bytes, sink, pending: Vec::new(), frames: 0 })
    }

    fn encode(&mut self, samples: usize) -> Result<()> {
        let mut buffer = FrameBuf::with_size(1, BLOCK).map_err(failure)?;
        for block in self.pending.drain(..samples).as_slice().chunks(BLOCK) {
            buffer.fill_interleaved(block).map_err(failure)?;
            let frame = flacenc::encode_fixed_size_frame(&self.config, &buffer, self.frames, &self.info);
            frame.map_err(failure)?.write(&mut self.bytes).map_err(failure)?;
            self.frames += 1;
        }
        Ok(self.sink.write_all(std::mem::take(&mut self.bytes).as_slice())?)
    }
}

impl Codec for Flac {
    fn push(&mut self, levels: &[i16]) -> Result<()> {
        self.pending.extend(levels.iter().map(|&level| i32::from(level)));
        self.encode(self.pending.len() / BLOCK * BLOCK)
    }

    fn finish(mut self: Box<Self>) -> Result<()> {
        self.encode(self.pending.len())
    }
}

/// Writes the number of samples into a whole file. Its last frame, found by its sync code and checksum, tells it.
pub fn seal(file: &mut [u8]) -> Option<()> {
    let is_frame = |bytes: &&[u8]| matches!(bytes, [0xff, 0xf8, _, 0x08, ..]) && checksum(bytes) == 0;
    let frame = (0..file.len()).rev().map(|at| &file[at..]).find(is_frame)?;
    // The frame's number is coded as in UTF-8.
    let marks = frame.get(4)?.leading_ones();
    let (number, rest) = frame[4..].split_at_checked(marks.max(1) as usize)?;
    let number =
        number[1..].iter().fold(u32::from(number[0]) & (0x7f >> marks), |n, byte| n << 6 | u32::from(byte & 63));
    let size = match frame[2] >> 4 {
        1 => 192,
        2 => 576,
        6 => u32::from(*rest.first()?) + 1,
        7 => u32::from(u16::from_be_bytes(*rest.first_chunk()?)) + 1,
        power => 1 << power,
    };
    let total = number.checked_mul(BLOCK as u32)?.checked_add(size)?;
    file.get_mut(22..26).map(|field| field.copy_from_slice(&total.to_be_bytes()))
}

fn checksum(bytes: &[u8]) -> u16 {
    let shift = |sum: u16, _| (sum << 1) ^ ((sum >> 15) * 0x8005);
    bytes.iter().fold(0, |sum, &byte| (0..8).fold(sum ^ (u16::from(byte) << 8), shift))
}
