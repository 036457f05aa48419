//! bf16 weights in a dozen bits each, and none rounded. Decoding is bound by memory, so a quarter less is read.
//!
//! Nearly every weight's magnitude lies between 2^-15 and 2, where the top four bits of the exponent are the same. Three
//! weights keep their other bits in place, and hold a fourth in those holes. A weight outside that range is stored as
//! 2^-15, and the difference is added on its own.

use super::tile::Weight;
use super::vector::{LANES, Pairs, Vector};

/// Each constant is for both weights of a pair.
const HOLES: u32 = 0x7800_7800;
const USUAL: u32 = 0x3800_3800;
/// Where the parts of the fourth pair lie: in which of the others, how far they move left from there, and to which bits.
const PARTS: [(usize, i32, u32); 4] =
    [(0, -11, 0x000f_000f), (1, -7, 0x00f0_00f0), (2, -3, 0x0700_0700), (2, 1, 0x8000_8000)];
/// An outlier costs as much as some fifty other weights.
const WEIGHTS_PER_OUTLIER: usize = 600;

/// Eight weights, of neighbouring depths.
pub type Dozens = [u32; 3];

impl Weight for Dozens {
    const DEPTH: usize = 8;
    type Lanes = [Pairs; 3];

    #[inline(always)]
    fn load<V: Vector>(lanes: &Self::Lanes, step: usize) -> V {
        let usual = V::splat(f32::from_bits(USUAL));
        let pairs = match lanes.get(step / 2) {
            Some(own) => usual.with_bits(own, 0, !HOLES),
            None => with_part(with_part(with_part(with_part(usual, lanes, 0), lanes, 1), lanes, 2), lanes, 3),
        };
        pairs.half(step % 2 == 1)
    }
}

#[inline(always)]
fn with_part<V: Vector>(pairs: V, lanes: &[Pairs; 3], part: usize) -> V {
    let (holder, shift, mask) = PARTS[part];
    pairs.with_bits(&lanes[holder], shift, mask)
}

/// What a stored weight lacks.
pub struct Outlier {
    pub output: u32,
    pub input: u32,
    pub rest: f32,
}

fn is_usual(pair: u32) -> bool {
    pair & HOLES == USUAL
}

/// Whether a matrix, given as pairs of bf16, has few enough outliers to gain.
pub fn suits(pairs: &[u32]) -> bool {
    pairs.iter().filter(|&&pair| !is_usual(pair)).count() * WEIGHTS_PER_OUTLIER <= 2 * pairs.len()
}

/// Packs the rows of one panel, whose first is the output `first`, into `[input / 8, 3, LANES]`.
pub fn pack<'a>(rows: impl Iterator<Item = &'a [u32]>, first: usize, panel: &mut [u32]) -> Vec<Outlier> {
    let mut outliers = Vec::new();
    for (lane, row) in rows.enumerate() {
        for (group, (&(mut pairs), place)) in row.as_chunks::<4>().0.iter().zip(panel.chunks_mut(3 * LANES)).enumerate()
        {
            if !pairs.into_iter().all(is_usual) {
                for (depth, weight) in bytemuck::cast_slice_mut::<_, u16>(&mut pairs).iter_mut().enumerate() {
                    if *weight & HOLES as u16 != USUAL as u16 {
                        let [given, stored] = [*weight, USUAL as u16].map(|bits| f32::from_bits(u32::from(bits) << 16));
                        let (output, input) = ((first + lane) as u32, (8 * group + depth) as u32);
                        outliers.push(Outlier { output, input, rest: given - stored });
                        *weight = USUAL as u16;
                    }
                }
            }
            let mut dozens: Dozens = std::array::from_fn(|own| pairs[own] & !HOLES);
            for (holder, shift, mask) in PARTS {
                dozens[holder] |= (pairs[3] & mask).rotate_right(shift as u32);
            }
            (0..3).for_each(|own| place[own * LANES + lane] = dozens[own]);
        }
    }
    outliers
}
