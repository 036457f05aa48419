//! Runs a streaming model: each step goes to the most urgent requests.

use anyhow::anyhow;
use models::Streaming;
use plane::RequestId;

use crate::runtime::{Desk, Outcomes, Runner, guarded};

pub struct Streamer<M>(pub M);

impl<M: Streaming> Runner for Streamer<M> {
    type State = M::State;

    fn step(&mut self, desk: &mut Desk<M::State>, ready: &[RequestId]) -> Outcomes {
        let batch = &ready[..ready.len().min(self.0.batch_limit())];
        if batch.is_empty() {
            return Vec::new();
        }
        // After a panic no state in the batch can be trusted.
        let results = guarded(|| Ok(self.0.step(&mut desk.works(batch))));
        let results = results.unwrap_or_else(|error| batch.iter().map(|_| Err(anyhow!("{error:#}"))).collect());
        batch.iter().copied().zip(results).collect()
    }
}
