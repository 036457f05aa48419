//! The forms in which a session's audio travels: 16-bit PCM, and a telephone's G.711.

use media::PCM_RATE;
use plane::Fault;
use serde_json::{Value, json};

use crate::gateway::api::Fields;

#[derive(Clone, Copy, PartialEq)]
pub enum Codec {
    Pcm(u32),
    MuLaw,
    ALaw,
}

impl Codec {
    pub fn read(mut fields: Fields) -> Result<Self, Fault> {
        let codec = match fields.take::<String>("type")?.as_deref() {
            None | Some("audio/pcm") => Self::Pcm(fields.within("rate", 8000..=48_000)?.unwrap_or(PCM_RATE)),
            Some("audio/pcmu") => Self::MuLaw,
            Some("audio/pcma") => Self::ALaw,
            Some(other) => {
                Err(fields.invalid("type", format_args!("must be audio/pcm, audio/pcmu or audio/pcma; got {other:?}")))?
            }
        };
        fields.allow("rate", &[json!(8000)])?;
        fields.finish().map(|()| codec)
    }

    pub fn to_json(self) -> Value {
        match self {
            Self::Pcm(rate) => json!({"type": "audio/pcm", "rate": rate}),
            Self::MuLaw => json!({"type": "audio/pcmu"}),
            Self::ALaw => json!({"type": "audio/pcma"}),
        }
    }

    pub fn rate(self) -> u32 {
        if let Self::Pcm(rate) = self { rate } else { 8000 }
    }

    /// The bytes of a sample.
    pub fn width(self) -> usize {
        if let Self::Pcm(_) = self { 2 } else { 1 }
    }

    pub fn decode(self, bytes: &[u8]) -> Vec<f32> {
        let level = |sample: &[u8]| match self {
            Self::Pcm(_) => i16::from_le_bytes([sample[0], sample[1]]),
            Self::MuLaw | Self::ALaw => self.expand(sample[0]),
        };
        bytes.chunks_exact(self.width()).map(|sample| f32::from(level(sample)) / 32768.0).collect()
    }

    /// From 16-bit PCM at this codec's rate.
    pub fn encode(self, pcm: &[u8]) -> Vec<u8> {
        match self {
            Self::Pcm(_) => pcm.into(),
            _ => pcm.as_chunks().0.iter().map(|&sample| self.compress(i16::from_le_bytes(sample))).collect(),
        }
    }

    /// G.711 is a float of 8 bits: a sign that is set for positive levels, 3 bits of exponent and 4 of mantissa.
    fn expand(self, code: u8) -> i16 {
        let bits = i16::from(code ^ self.inverted_bits());
        let (exponent, mantissa) = (bits >> 4 & 7, bits & 15);
        let size = match self {
            Self::MuLaw => ((8 * mantissa + 132) << exponent) - 132,
            _ if exponent == 0 => 16 * mantissa + 8,
            _ => (8 * mantissa + 132) << exponent,
        };
        if bits & 128 == 0 { -size } else { size }
    }

    fn compress(self, level: i16) -> u8 {
        let bias = if self == Self::MuLaw { 132 } else { 0 };
        let size = level.saturating_abs().saturating_add(bias);
        let exponent = (size | 128).ilog2() - 7;
        let shift = if self == Self::MuLaw { exponent } else { exponent.max(1) } + 3;
        (u8::from(level >= 0) << 7 | (exponent as u8) << 4 | (size >> shift) as u8 & 15) ^ self.inverted_bits()
    }

    fn inverted_bits(self) -> u8 {
        if self == Self::MuLaw { 0x7f } else { 0x55 }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn g711_has_the_standard_levels_and_keeps_every_one() {
        assert_eq!([0xff, 0xfe, 0x80, 0x00].map(|code| Codec::MuLaw.expand(code)), [0, 8, 32124, -32124]);
        assert_eq!([0xd5, 0x55, 0xaa, 0x2a].map(|code| Codec::ALaw.expand(code)), [8, -8, 32256, -32256]);
        for codec in [Codec::MuLaw, Codec::ALaw] {
            let levels = (0..=255).map(|code| codec.expand(code));
            levels.for_each(|level| assert_eq!(codec.expand(codec.compress(level)), level));
            assert!(codec.expand(codec.compress(i16::MIN)) < -32000);
        }
    }
}
