//! MP3 at a constant rate, so that players can tell its length without a tag.

use std::num::NonZeroU32;

use anyhow::{Context, Result, anyhow};
use mp3lame_encoder::{Bitrate, Builder, Encoder, FlushGap, MonoPcm, Quality, max_required_buffer_size};

use super::{Codec, Sink};

pub struct Mp3 {
    encoder: Encoder,
    sink: Sink,
}

impl Mp3 {
    pub fn new(rate: u32, sink: Sink) -> Result<Self> {
        let builder = Builder::new().context("MP3: out of memory")?;
        // The tag's frame could only be filled in at the end.
        let build = || {
            builder
                .with_num_channels(1)?
                .with_sample_rate(rate)?
                .with_output_sample_rate(NonZeroU32::new(rate))?
                .with_brate(if rate < 16_000 { Bitrate::Kbps64 } else { Bitrate::Kbps96 })?
                .with_quality(Quality::Ok)?
                .with_to_write_vbr_tag(false)?
                .build()
        };
        Ok(Self { encoder: build().map_err(|error| anyhow!("MP3: {error}"))?, sink })
    }
}

impl Codec for Mp3 {
    fn push(&mut self, levels: &[i16]) -> Result<()> {
        let mut bytes = Vec::with_capacity(max_required_buffer_size(levels.len()));
        self.encoder.encode_to_vec(MonoPcm(levels), &mut bytes).map_err(|error| anyhow!("MP3: {error}"))?;
        Ok(self.sink.write_all(&bytes)?)
    }

    fn finish(mut self: Box<Self>) -> Result<()> {
        let mut bytes = Vec::with_capacity(max_required_buffer_size(0));
        self.encoder.flush_to_vec::<FlushGap>(&mut bytes).map_err(|error| anyhow!("MP3: {error}"))?;
        Ok(self.sink.write_all(&bytes)?)
    }
}
