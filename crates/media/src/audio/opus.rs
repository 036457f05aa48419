//! Opus in Ogg (RFC 7845). The pre-skip and the last granule make it decode to exactly the samples that went in.

use anyhow::Result;
use ogg::{PacketWriteEndInfo as End, PacketWriter};
use opus::{Application, Bitrate, Channels, Encoder};

use super::{Codec, LEAST_BYTES_PER_SECOND, Sink};

/// Ogg counts Opus samples at this rate, whatever theirs is.
const GRANULE_RATE: u64 = 48_000;
const PACKETS_PER_SECOND: u32 = 50;
/// A page leaves only when it is full. 60 ms fit in any talker's first chunk.
const PACKETS_PER_PAGE: u64 = 3;
/// A random one would differ between two attempts at a request.
const SERIAL: u32 = u32::from_le_bytes(*b"omni");
const VENDOR: &[u8] = b"omnistage";

pub struct Opus {
    encoder: Encoder,
    pages: PacketWriter<'static, Vec<u8>>,
    sink: Sink,
    rate: u32,
    lookahead: usize,
    pending: Vec<i16>,
    packets: u64,
}

impl Opus {
    pub fn new(rate: u32, sink: Sink) -> Result<Self> {
        let mut encoder = Encoder::new(rate, Channels::Mono, Application::Audio)?;
        encoder.set_bitrate(Bitrate::Bits(8 * LEAST_BYTES_PER_SECOND as i32))?;
        encoder.set_vbr(false)?;
        encoder.set_complexity(4)?;
        let (lookahead, pages) = (encoder.get_lookahead()? as usize, PacketWriter::new(Vec::new()));
        let mut opus = Self { encoder, pages, sink, rate, lookahead, pending: Vec::new(), packets: 0 };
        let pre_skip = (opus.granules(lookahead) as u16).to_le_bytes();
        let (version_and_channels, gain_and_mapping, no_comments) = ([1, 1], [0; 3], [0; 4]);
        let head = [&b"OpusHead"[..], &version_and_channels, &pre_skip, &rate.to_le_bytes(), &gain_and_mapping];
        let tags = [&b"OpusTags"[..], &(VENDOR.len() as u32).to_le_bytes(), VENDOR, &no_comments];
        for packet in [head.concat(), tags.concat()] {
            opus.pages.write_packet(packet, SERIAL, End::EndPage, 0)?;
        }
        Ok(opus)
    }

    fn granules(&self, samples: usize) -> u64 {
        samples as u64 * GRANULE_RATE / u64::from(self.rate)
    }

    fn packet_samples(&self) -> usize {
        (self.rate / PACKETS_PER_SECOND) as usize
    }

    /// Encodes the whole packets that wait. With `padding`, the last ends the stream, and so much of it is not played.
    fn encode(&mut self, padding: Option<usize>) -> Result<()> {
        let (size, pending) = (self.packet_samples(), std::mem::take(&mut self.pending));
        for (index, levels) in pending.chunks_exact(size).enumerate() {
            self.packets += 1;
            let granule = self.packets * self.granules(size);
            let (end, granule) = match padding.filter(|_| (index + 1) * size == pending.len()) {
                Some(padding) => (End::EndStream, granule - self.granules(padding)),
                None if self.packets.is_multiple_of(PACKETS_PER_PAGE) => (End::EndPage, granule),
                None => (End::NormalPacket, granule),
            };
            let packet = self.encoder.encode_vec(levels, (LEAST_BYTES_PER_SECOND / PACKETS_PER_SECOND) as usize)?;
            self.pages.write_packet(packet, SERIAL, end, granule)?;
        }
        self.pending = pending.chunks_exact(size).remainder().into();
        Ok(self.sink.write_all(&std::mem::take(self.pages.inner_mut()))?)
    }
}

impl Codec for Opus {
    fn push(&mut self, levels: &[i16]) -> Result<()> {
        self.pending.extend(levels);
        self.encode(None)
    }

    fn finish(mut self: Box<Self>) -> Result<()> {
        let played = self.pending.len() + self.lookahead;
        let padded = played.next_multiple_of(self.packet_samples());
        self.pending.resize(padded, 0);
        self.encode(Some(padded - played))
    }
}
