//! The least time that a speech model's steps can take, from the bytes that they read and the products that they do.
//! It counts the thinker's and the talker's layers, in bf16, and takes all else to be free.

use std::collections::BTreeMap;

/// What a device can do at best.
#[derive(Clone, Copy)]
pub struct Ceilings {
    pub bytes_per_second: f64,
    pub operations_per_second: f64,
}

/// One pass through a stack of layers. Sizes count values.
#[derive(Clone, Copy, Default)]
pub(crate) struct Pass {
    pub dense: f64,
    pub experts: f64,
    /// Of the experts, for one row.
    pub share: f64,
    /// For one position.
    pub cache: f64,
}

impl Pass {
    /// Over the matrices that a hollow checkpoint was asked for under these prefixes.
    pub fn of(asked: &BTreeMap<String, Vec<i64>>, prefixes: &[&str]) -> Self {
        let values = |of_experts: bool| {
            let own = |name: &str| prefixes.iter().any(|prefix| name.starts_with(prefix));
            let shapes = asked.iter().filter(|(name, _)| own(name) && name.contains(".experts.") == of_experts);
            shapes.map(|(_, shape)| shape.iter().product::<i64>() as f64).sum()
        };
        Self { dense: values(false), experts: values(true), ..Self::default() }
    }

    fn seconds(self, rows: f64, cached: f64, ceilings: Ceilings) -> f64 {
        let read = self.dense + self.experts * visited_share(self.share, rows) + cached * self.cache;
        let products = rows * (self.dense + self.experts * self.share);
        2.0 * f64::max(read / ceilings.bytes_per_second, products / ceilings.operations_per_second)
    }
}

/// The share of a layer's experts that so many rows visit, if each takes `share` of them and all are as likely.
pub(crate) fn visited_share(share: f64, rows: f64) -> f64 {
    1.0 - (1.0 - share).powf(rows)
}

pub struct Floor {
    pub(crate) thinker: Option<Pass>,
    pub(crate) talker: Pass,
    /// What completes a frame: a pass, its rows for each stream, and how often it runs.
    pub(crate) finisher: (Pass, f64, f64),
}

impl Floor {
    pub fn first_audio(&self, prompt: f64, ceilings: Ceilings) -> f64 {
        self.prefill(prompt, ceilings) + self.finishing(1.0, ceilings)
    }

    /// For `streams` that keep in step, which is the best case.
    pub fn reply(&self, streams: f64, [prompt, tokens, frames]: [f64; 3], ceilings: Ceilings) -> f64 {
        let step = |pass: Pass, length: f64| pass.seconds(streams, streams * (prompt + length / 2.0), ceilings);
        self.prefill(streams * prompt, ceilings)
            + self.thinker.map_or(0.0, |thinker| tokens * step(thinker, tokens))
            + frames * (step(self.talker, frames) + self.finishing(streams, ceilings))
    }

    fn prefill(&self, rows: f64, ceilings: Ceilings) -> f64 {
        self.thinker.iter().chain([&self.talker]).map(|pass| pass.seconds(rows, 0.0, ceilings)).sum()
    }

    fn finishing(&self, streams: f64, ceilings: Ceilings) -> f64 {
        let (pass, rows, repeats) = self.finisher;
        repeats * pass.seconds(streams * rows, 0.0, ceilings)
    }
}
