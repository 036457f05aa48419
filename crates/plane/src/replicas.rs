//! The replicas that a gateway knows, and the choice among them.

use std::collections::BTreeMap;

use crate::{Fault, Hello, LinkId, Load};

#[derive(Clone, Debug)]
pub struct Replica {
    pub hello: Hello,
    pub load: Load,
    /// Prometheus text.
    pub metrics: String,
    /// This gateway's reservations, which are known sooner than the replica's own load.
    pub held: u32,
}

/// Replicas by their control link.
pub type Replicas = BTreeMap<LinkId, Replica>;

/// The least loaded replica of `stage` that has room and is not to be avoided.
pub fn pick(replicas: &Replicas, stage: &str, avoid: &[LinkId]) -> Result<LinkId, Fault> {
    let mut candidates = replicas
        .iter()
        .filter(|(link, replica)| replica.hello.stage == stage && !replica.load.draining && !avoid.contains(link))
        .peekable();
    candidates.peek().ok_or_else(|| Fault::unavailable(stage, "has no ready replica"))?;
    candidates
        .filter(|(_, replica)| replica.held < replica.hello.capacity)
        .min_by_key(|(_, replica)| replica.held.max(replica.load.running + replica.load.waiting))
        .map(|(&link, _)| link)
        .ok_or_else(|| Fault::busy(stage))
}
