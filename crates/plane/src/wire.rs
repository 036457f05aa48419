//! The bytes of a packet: a header frame, then at most one frame of tensor data.
//!
//! The header is the protocol version (two bytes, little-endian), a bincode [`Stamp`] and a bincode [`Part`].

use anyhow::{Context, Result, ensure};
use bincode::config::{Config, standard};
use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::{Message, Micros, RequestId};

pub const VERSION: u16 = 3;
/// The largest frame: a header, or a fragment of a tensor. Sending one holds up its link for about a millisecond.
pub const MAX_FRAME_BYTES: usize = 4 << 20;
pub const MAX_TENSOR_BYTES: u64 = 1 << 30;
/// Room in a header for the version and the stamp.
const STAMP_BYTES: usize = 64;

#[derive(Clone, Debug)]
pub struct Packet {
    pub header: Bytes,
    pub data: Option<Bytes>,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Stamp {
    /// Drawn anew each time that a node starts.
    pub incarnation: u64,
    /// The packets that the sender sent on this link before.
    pub seq: u64,
    /// The bytes that the sender has read from this link, which is its peer's link credit.
    pub received: u64,
    /// The sender's time, and the least by which its clock has been ahead of this field in the peer's packets.
    pub clock: Micros,
    pub least_lag: Option<Micros>,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Part {
    Heartbeat,
    /// The sender does not know this link, or no longer.
    Reset,
    Message(Message),
    /// More of the tensor in this request's last message.
    Fragment(RequestId),
}

fn encoding() -> impl Config {
    // The limit counts each number at its full width, which may be eight times its width in the frame.
    standard().with_limit::<{ 8 * MAX_FRAME_BYTES }>()
}

pub fn to_bytes(value: impl Serialize) -> Vec<u8> {
    bincode::serde::encode_to_vec(value, encoding()).expect("messages hold only plain data")
}

impl Part {
    pub fn encode(&self) -> Vec<u8> {
        to_bytes(self)
    }

    /// libzmq drops for good a link that carries too large a frame, so the sender checks.
    pub fn check_size(encoded: &[u8]) -> Result<()> {
        let limit = MAX_FRAME_BYTES - STAMP_BYTES;
        ensure!(encoded.len() <= limit, "a header of {} bytes is over the limit of {limit}", encoded.len());
        Ok(())
    }
}

impl Packet {
    pub(crate) fn new(stamp: Stamp, part: &[u8], data: Option<Bytes>) -> Self {
        Self { header: [&VERSION.to_le_bytes(), &to_bytes(stamp)[..], part].concat().into(), data }
    }

    pub(crate) fn size(&self) -> u64 {
        (self.header.len() + self.data.as_ref().map_or(0, Bytes::len)) as u64
    }

    pub(crate) fn decode(&self) -> Result<(Stamp, Part)> {
        let (version, rest) = self.header.split_first_chunk().context("the header is empty")?;
        let version = u16::from_le_bytes(*version);
        ensure!(version == VERSION, "the peer speaks protocol version {version}, and this program {VERSION}");
        let (decoded, used) = bincode::serde::decode_from_slice(rest, encoding()).context("the header is malformed")?;
        ensure!(used == rest.len(), "the header has {} stray bytes", rest.len() - used);
        Ok(decoded)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn packet(header: Vec<u8>) -> Packet {
        Packet { header: header.into(), data: None }
    }

    fn valid() -> Vec<u8> {
        let body = crate::message::Body::Failed(crate::Fault::internal("x".repeat(40)));
        let message = Message::Request { id: RequestId { number: 0, attempt: 0 }, trace: Default::default(), body };
        Packet::new(Stamp::default(), &Part::Message(message).encode(), None).header.into()
    }

    #[test]
    fn another_version_is_named() {
        let mut header = valid();
        header[0] = 9;
        assert!(packet(header).decode().unwrap_err().to_string().contains("protocol version 9"));
    }

    #[test]
    fn a_claimed_length_past_the_limit_is_an_error_and_no_allocation() {
        let mut header = valid();
        header.truncate(header.len() - 41);
        header.push(253);
        header.extend((1u64 << 60).to_le_bytes());
        assert!(format!("{:#}", packet(header).decode().unwrap_err()).contains("LimitExceeded"));
    }

    #[test]
    fn cut_headers_are_errors() {
        assert!((0..valid().len()).all(|length| packet(valid()[..length].to_vec()).decode().is_err()));
    }
}
