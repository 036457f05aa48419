//! A request's own thread. Codecs, interpolation and ffmpeg take time, and no other request may wait for them.

use std::cell::RefCell;
use std::io::{self, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use models::Output;
use plane::{Fault, Need, Payload, Work};
use tch::Tensor;
use tokio::sync::mpsc::{Receiver, Sender, channel};

use super::WINDOW;
use crate::runtime::guarded;

/// Makes the device thread look at its requests again.
pub type Wake = Arc<dyn Fn() + Send + Sync>;

thread_local! {
    /// On a request's own thread: the microseconds that it has worked, and when it last stopped waiting.
    static TIMESHEET: RefCell<Option<(Arc<AtomicU64>, Instant)>> = const { RefCell::new(None) };
}

fn off_the_clock<T>(wait: impl FnOnce() -> T) -> T {
    let worked = TIMESHEET.take().map(|(worked, since)| {
        worked.fetch_add(since.elapsed().as_micros() as u64, Relaxed);
        worked
    });
    let outcome = wait();
    TIMESHEET.set(worked.map(|worked| (worked, Instant::now())));
    outcome
}

/// The device thread's end. Dropping it ends the request's thread, and with that ffmpeg.
pub struct Workshop {
    inputs: Sender<Payload>,
    outputs: Receiver<Result<Output>>,
    worked: Arc<AtomicU64>,
}

pub struct Inputs {
    receiver: Receiver<Payload>,
    wake: Wake,
}

/// What is written to it leaves as pieces of the file. It waits while the client has no credit.
#[derive(Clone)]
pub struct Outputs {
    sender: Sender<Result<Output>>,
    wake: Wake,
    piece_bytes: usize,
}

impl Workshop {
    pub fn start(
        wake: &Wake,
        piece_bytes: usize,
        work: impl FnOnce(Inputs, Outputs) -> Result<()> + Send + 'static,
    ) -> Result<Self, Fault> {
        let ((inputs, receiver), (sender, outputs)) = (channel(1), channel(2));
        let (taken, given) =
            (Inputs { receiver, wake: wake.clone() }, Outputs { sender, wake: wake.clone(), piece_bytes });
        let worked = Arc::<AtomicU64>::default();
        let timesheet = Some((worked.clone(), Instant::now()));
        let run = move || {
            TIMESHEET.set(timesheet);
            if let Err(error) = guarded(|| work(taken, given.clone())) {
                // With the request gone, nobody is left to tell.
                let _ = given.hand_over(Err(error));
            }
        };
        std::thread::Builder::new().name("workshop".into()).spawn(run).map_err(Fault::internal)?;
        Ok(Self { inputs, outputs, worked })
    }

    pub fn next_piece(&mut self) -> Result<Vec<Output>> {
        Ok(vec![self.outputs.try_recv()??])
    }
}

impl Work for Workshop {
    fn need(&self) -> Need {
        if !self.outputs.is_empty() {
            Need::Credit(WINDOW / 2)
        } else if self.inputs.capacity() > 0 {
            Need::Input
        } else {
            Need::Wait
        }
    }

    fn feed(&mut self, payload: Payload) -> Result<()> {
        // There is room, so this fails only if the thread has ended, and then its error is the next output.
        let _ = self.inputs.try_send(payload);
        Ok(())
    }

    fn worked_aside(&mut self) -> Duration {
        Duration::from_micros(self.worked.swap(0, Relaxed))
    }
}

impl Inputs {
    pub fn next(&mut self) -> Result<Payload> {
        let input = off_the_clock(|| self.receiver.blocking_recv()).context("the request is closed")?;
        (self.wake)();
        Ok(input)
    }
}

impl Outputs {
    pub fn send(&self, output: Output) -> Result<()> {
        Ok(self.hand_over(Ok(output))?)
    }

    fn hand_over(&self, output: Result<Output>) -> io::Result<()> {
        off_the_clock(|| self.sender.blocking_send(output)).map_err(|_| io::Error::other("the request is closed"))?;
        (self.wake)();
        Ok(())
    }
}

impl Write for Outputs {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let piece = &bytes[..bytes.len().min(self.piece_bytes)];
        self.hand_over(Ok(Payload::Bytes(Tensor::from_slice(piece)))).map(|()| piece.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
