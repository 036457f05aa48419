//! A stretch of a phrase, at any layer's rate.
//!
//! Each layer computes only the rows that the next one reads, and pads only at the phrase's own ends. So a chunk
//! equals the same rows of the whole, and costs little more than its share.

use std::ops::Range;

use compute::{Conv, Fused};
use tch::Tensor;

/// The length of a phrase whose end has not come.
pub const OPEN_ENDED: i64 = 1 << 40;

pub struct Signal {
    pub rows: Tensor,
    /// The place of the first row in the phrase.
    pub start: i64,
    /// The rows of the whole phrase.
    pub length: i64,
}

pub fn widen(range: &Range<i64>, by: i64) -> Range<i64> {
    range.start - by..range.end + by
}

impl Signal {
    pub fn whole(rows: Tensor) -> Self {
        Self { start: 0, length: rows.size()[0], rows }
    }

    pub fn end(&self) -> i64 {
        self.start + self.rows.size()[0]
    }

    /// The part of `range` that lies in the phrase.
    pub fn clip(&self, range: &Range<i64>) -> Range<i64> {
        range.start.max(0)..range.end.min(self.length)
    }

    pub fn at(&self, range: &Range<i64>) -> Tensor {
        assert!(range.start >= self.start, "a layer reads rows that were not computed");
        self.rows.narrow(0, range.start - self.start, range.end - range.start)
    }

    pub fn map(&self, change: impl FnOnce(&Tensor) -> Tensor) -> Self {
        Self { rows: change(&self.rows), ..*self }
    }

    /// Runs a convolution over the rows `read`, which are zeros outside the phrase.
    pub fn convolve_over(&self, conv: &Conv, read: &Range<i64>, leak: Option<f32>, plus: &[&Tensor]) -> Tensor {
        let inside = self.clip(read);
        conv.forward(&self.at(&inside), Fused { leak, pad: (inside.start - read.start, read.end - inside.end), plus })
    }

    /// The `wanted` rows of a centred convolution, plus the same rows of other signals.
    pub fn convolve(&self, conv: &Conv, wanted: &Range<i64>, leak: Option<f32>, plus: &[&Self]) -> Self {
        let wanted = self.clip(wanted);
        let terms: Vec<_> = plus.iter().map(|term| term.at(&wanted)).collect();
        let rows = self.convolve_over(conv, &widen(&wanted, conv.reach() / 2), leak, &terms.iter().collect::<Vec<_>>());
        Self { rows, start: wanted.start, length: self.length }
    }
}
