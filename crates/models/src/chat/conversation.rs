//! One request's state in a thinker.

use anyhow::{Context, Result, bail};
use plane::{Need, Payload, Work};

use super::Reply;
use crate::{Output, Sequence};

pub struct Conversation {
    /// The prompt, then the reply. A token's key is its id.
    pub keys: Vec<u64>,
    pub reply: Reply,
    /// The reply of an earlier attempt. All but its last token are prefilled, and it stands in for the first draw.
    journal: Vec<u32>,
}

impl Conversation {
    pub(super) fn new(prompt: &[u32], reply: Reply, journal: Vec<u32>) -> Self {
        let known = prompt.iter().chain(&journal[..journal.len().saturating_sub(1)]);
        Self { keys: known.map(|&token| token.into()).collect(), reply, journal }
    }

    pub fn commit(&mut self, drawn: i64) -> Result<Vec<Output>> {
        let mut tokens = std::mem::take(&mut self.journal);
        if tokens.is_empty() {
            tokens.push(u32::try_from(drawn).ok().context("the model's logits are not finite")?);
        }
        self.keys.extend(tokens.last().map(|&token| u64::from(token)));
        let outputs = tokens.into_iter().map(|token| self.reply.push(token)).collect::<Result<Vec<_>>>()?;
        Ok(outputs.into_iter().flatten().collect())
    }
}

impl Work for Conversation {
    /// The window covers the whole reply.
    fn need(&self) -> Need {
        Need::Credit(0)
    }

    fn feed(&mut self, _: Payload) -> Result<()> {
        bail!("this thinker takes no input from another stage")
    }
}

impl Sequence for Conversation {
    fn keys(&self) -> &[u64] {
        &self.keys
    }
}
