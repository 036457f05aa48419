//! Thinkers and talkers that share a GPU: one whose streams are all well ahead gives way to one that is pressed.
//!
//! Stream priorities cannot do this. A talker is never idle under load, and would keep new requests from the thinker.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use plane::RequestId;

use super::device::{Desk, Mailbox, Outcomes, Runner};

/// Tokens or frames a second. Text is read at this pace, and a decoder's growing chunks need 1.5 times speech's 12.5.
const PACE: f64 = 20.0;
/// A stream with a smaller lead on that pace is pressed.
const MARGIN: Duration = Duration::from_millis(100);
const LOOK_AGAIN: Duration = Duration::from_micros(500);

pub struct Courteous<R: Runner> {
    runner: R,
    mailbox: Arc<Mailbox<R::State>>,
    /// How many stages on the device are pressed.
    pressed: Arc<AtomicUsize>,
    is_pressed: bool,
}

impl<R: Runner> Courteous<R> {
    pub fn new(runner: R, mailbox: Arc<Mailbox<R::State>>, pressed: Arc<AtomicUsize>) -> Self {
        Self { runner, mailbox, pressed, is_pressed: false }
    }

    fn declare(&mut self, is_pressed: bool) {
        match (std::mem::replace(&mut self.is_pressed, is_pressed), is_pressed) {
            (false, true) => drop(self.pressed.fetch_add(1, Relaxed)),
            (true, false) => drop(self.pressed.fetch_sub(1, Relaxed)),
            _ => {}
        }
    }
}

impl<R: Runner> Runner for Courteous<R> {
    type State = R::State;

    fn step(&mut self, desk: &mut Desk<R::State>, ready: &[RequestId]) -> Outcomes {
        let soon = Instant::now() + MARGIN;
        self.declare(ready.iter().any(|&id| desk.runs_out(id, PACE).is_some_and(|time| time < soon)));
        if !ready.is_empty() && !self.is_pressed && self.pressed.load(Relaxed) > 0 {
            self.mailbox.rest(LOOK_AGAIN);
            return Vec::new();
        }
        let outcomes = self.runner.step(desk, ready);
        // With no outcome, the thread sleeps.
        self.declare(self.is_pressed && !outcomes.is_empty());
        outcomes
    }
}

#[cfg(test)]
mod tests {
    use plane::{Need, Order, Orders, Payload, Work};

    use super::super::device::turn;
    use super::*;

    /// Each step puts its stream an hour ahead.
    struct Writer;

    impl Work for Writer {
        fn need(&self) -> Need {
            Need::Credit(0)
        }

        fn feed(&mut self, _: Payload) -> anyhow::Result<()> {
            Ok(())
        }
    }

    impl Runner for Writer {
        type State = Self;

        fn step(&mut self, _: &mut Desk<Self>, ready: &[RequestId]) -> Outcomes {
            let hour =
                || Payload::Bytes(tch::Tensor::zeros([3600 * PACE as i64], (tch::Kind::Uint8, tch::Device::Cpu)));
            ready.iter().map(|&id| (id, Ok(vec![hour()]))).collect()
        }
    }

    #[test]
    fn a_stage_that_is_ahead_waits_only_while_another_is_pressed() {
        let pressed = Arc::<AtomicUsize>::default();
        let mut stages = [(); 2].map(|()| {
            let (mut desk, mut orders, id) = (Desk::new(None), Orders::default(), RequestId { number: 1, attempt: 0 });
            [Order::Open(Writer), Order::Limit(u64::MAX)].into_iter().for_each(|order| orders.push(id, order));
            desk.obey(Instant::now(), orders);
            (Courteous::new(Writer, Mailbox::new(), pressed.clone()), desk)
        });
        let stepped = [0, 0, 1, 0, 0, 1, 0].map(|stage| turn(&mut stages[stage].0, &mut stages[stage].1));
        assert_eq!(stepped, [1, 1, 1, 0, 0, 1, 1]);
    }
}
