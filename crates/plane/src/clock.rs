//! Times that can be sent, and the difference between two hosts' clocks.

use std::sync::LazyLock;
use std::time::Instant;

/// A time on one process's monotonic clock, which has no agreed start.
pub type Micros = i64;

/// How far two clocks may drift apart in a tick: 100 parts in a million.
const DRIFT_PER_TICK: Micros = crate::TICK.as_micros() as Micros / 10_000;

pub fn micros(at: Instant) -> Micros {
    static START: LazyLock<Instant> = LazyLock::new(Instant::now);
    at.duration_since(*START).as_micros() as Micros - START.duration_since(at).as_micros() as Micros
}

/// A packet's lag, from its sender's clock to its receiver's, is the trip plus the clocks' difference. That difference
/// has opposite signs in the two directions, so the least lag each way gives it, to within half the quickest round trip.
#[derive(Default)]
pub struct Skew {
    pub least_lag: Option<Micros>,
    peers_least_lag: Option<Micros>,
}

impl Skew {
    pub fn observe(&mut self, now: Instant, sent: Micros, peers_least_lag: Option<Micros>) {
        let lag = micros(now).saturating_sub(sent);
        (self.least_lag, self.peers_least_lag) = (Some(self.least_lag.unwrap_or(lag).min(lag)), peers_least_lag);
    }

    /// Lets later packets replace the best one so far.
    pub fn age(&mut self) {
        self.least_lag = self.least_lag.map(|lag| lag.saturating_add(DRIFT_PER_TICK));
    }

    /// What turns a time of ours into the peer's.
    pub fn offset(&self) -> Micros {
        self.least_lag.zip(self.peers_least_lag).map_or(0, |(ours, theirs)| theirs / 2 - ours / 2)
    }
}
