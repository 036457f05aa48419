//! A prompt and its reply, as rows of a thinker.

use anyhow::{Context, Result};

use super::Reply;
use crate::Output;

pub struct Conversation {
    /// The prompt, then the reply. A token's key is its id.
    pub keys: Vec<u64>,
    pub reply: Reply,
    /// How the reply begins: as an earlier attempt wrote it, or with the opening of a call that is required.
    /// All but its last token are prefilled, and it stands in for the first draw.
    given: Vec<u32>,
}

impl Conversation {
    pub(super) fn new(prompt: &[u32], reply: Reply, given: Vec<u32>) -> Self {
        let known = prompt.iter().chain(&given[..given.len().saturating_sub(1)]);
        Self { keys: known.map(|&token| token.into()).collect(), reply, given }
    }

    pub fn commit(&mut self, drawn: i64) -> Result<Vec<Output>> {
        let mut tokens = std::mem::take(&mut self.given);
        if tokens.is_empty() {
            tokens.push(u32::try_from(drawn).ok().context("the model's logits are not finite")?);
        }
        self.keys.extend(tokens.last().map(|&token| u64::from(token)));
        let mut outputs = Vec::new();
        for token in tokens {
            if !outputs.last().is_some_and(Output::is_end) {
                outputs.extend(self.reply.push(token)?);
            }
        }
        Ok(outputs)
    }
}
