//! A stage's device thread.

use std::collections::VecDeque;
use std::num::NonZeroUsize;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Condvar, Mutex};
use std::time::{Duration, Instant};

use anyhow::Result;
use metrics::{counter, gauge, histogram};
use models::Output;
use models::wire::Outgoing;
use plane::{Chunk, Fault, Orders, Report, RequestId, Work};

use super::output::{Handle, OutputQueue};

/// Steps that the device may be ahead of their publication.
const OUTPUT_QUEUE: NonZeroUsize = NonZeroUsize::new(4).unwrap();

pub type Desk<S> = plane::Desk<S, Outgoing>;
pub type Outcomes = Vec<(RequestId, Result<Vec<Output>>)>;

pub trait Runner {
    type State: Work;

    /// Runs some of the `ready` requests, which come the most urgent first. With no outcome, the thread sleeps.
    fn step(&mut self, desk: &mut Desk<Self::State>, ready: &[RequestId]) -> Outcomes;
}

/// Orders on their way from the actor. None once the stage has stopped.
pub struct Mailbox<S> {
    orders: Mutex<Option<Orders<S>>>,
    woken: AtomicBool,
    changed: Condvar,
    pub activity: Mutex<Activity>,
}

/// What the device thread tells its actor of itself.
#[derive(Clone, Copy, Default)]
pub struct Activity {
    pub paused: u64,
    pub stalls: u64,
    worked: Duration,
    working_since: Option<Instant>,
}

impl Activity {
    /// A step may be longer than the time between two looks.
    pub fn worked(&self) -> Duration {
        self.worked + self.working_since.map_or(Duration::ZERO, |since| since.elapsed())
    }
}

impl<S> Mailbox<S> {
    pub fn new() -> Arc<Self> {
        let (woken, changed, activity) = Default::default();
        Arc::new(Self { orders: Mutex::new(Some(Orders::default())), woken, changed, activity })
    }

    pub fn post(&self, orders: &mut Orders<S>) {
        if !orders.is_empty() {
            self.orders.lock().expect("no holder panics").iter_mut().for_each(|posted| posted.append(orders));
            self.changed.notify_one();
        }
    }

    /// Makes the device thread take a turn, with or without orders.
    pub fn wake(&self) {
        let _between_check_and_sleep = self.orders.lock().expect("no holder panics");
        self.woken.store(true, SeqCst);
        self.changed.notify_one();
    }

    /// Sleeps on the device thread, which counts as no work, and then takes another turn.
    pub fn rest(&self, time: Duration) {
        let start = Instant::now();
        std::thread::sleep(time);
        self.activity
            .lock()
            .expect("no holder panics")
            .working_since
            .iter_mut()
            .for_each(|since| *since += start.elapsed());
        self.wake();
    }

    pub fn close(&self) {
        self.orders.lock().expect("no holder panics").take();
        self.changed.notify_one();
    }

    fn take(&self, wait: bool) -> Option<Orders<S>> {
        let orders = self.orders.lock().expect("no holder panics");
        let orders = self.changed.wait_while(orders, |orders| {
            !self.woken.swap(false, SeqCst) && wait && orders.as_ref().is_some_and(Orders::is_empty)
        });
        orders.expect("no holder panics").as_mut().map(std::mem::take)
    }
}

/// Schedules, runs and commits one step. Returns how many requests took part.
pub fn turn<R: Runner>(runner: &mut R, desk: &mut Desk<R::State>) -> usize {
    let start = Instant::now();
    let ready = desk.ready(start);
    let outcomes = runner.step(desk, &ready);
    let (batch, step) = (outcomes.len(), start.elapsed());
    for (id, outputs) in outcomes {
        desk.charge(id, step);
        let emit = |output: Output| output.try_map(Outgoing::start).map(|output| desk.emit(Instant::now(), id, output));
        if let Err(error) = outputs.and_then(|outputs| outputs.into_iter().try_for_each(emit)) {
            desk.fail(id, Fault::internal(error));
        }
    }
    batch
}

/// Loops until the mailbox closes. `publish` runs on the output thread.
pub fn run<R: Runner>(
    stage: &str,
    mut runner: R,
    mut desk: Desk<R::State>,
    mailbox: &Mailbox<R::State>,
    publish: impl Fn(Vec<Report>) -> Result<()> + Clone + Send + 'static,
) -> Result<()> {
    let labels = [("stage", stage.to_owned())];
    let (step_seconds, batch_size) =
        (histogram!("omnistage_step_seconds", &labels), histogram!("omnistage_batch_size", &labels));
    let (underruns, queued) =
        (counter!("omnistage_underruns_total", &labels), gauge!("omnistage_output_queue_steps", &labels));
    let activity = || mailbox.activity.lock().expect("no holder panics");
    let outputs = OutputQueue::new(OUTPUT_QUEUE)?;
    let mut pending: VecDeque<(Handle, Vec<RequestId>)> = VecDeque::new();
    let mut idle = true;
    while let Some(orders) = mailbox.take(idle) {
        let start = Instant::now();
        activity().working_since = Some(start);
        desk.obey(start, orders);
        let batch = turn(&mut runner, &mut desk);
        if batch > 0 {
            step_seconds.record(start.elapsed());
            batch_size.record(batch as f64);
        }
        let reports = desk.take_reports();
        if !reports.is_empty() {
            let owners = reports
                .iter()
                .filter_map(|report| if let Report::Output(id, _) = report { Some(*id) } else { None })
                .collect();
            let publish = publish.clone();
            pending.push_back((outputs.submit(move || publish(reports.into_iter().map(arrive).collect()))?, owners));
        }
        // A thread that is about to sleep first learns how its publications ended.
        idle = batch == 0;
        let settle = idle;
        while let Some((handle, owners)) = pending.pop_front_if(|(handle, _)| settle || handle.is_finished()) {
            if let Err(error) = handle.resolve() {
                idle &= owners.is_empty();
                owners.into_iter().for_each(|id| desk.fail(id, Fault::internal(error)));
            }
        }
        let worked = activity().worked() + std::mem::take(&mut desk.worked_aside);
        *activity() = Activity { paused: desk.paused() as u64, stalls: desk.stalls, worked, working_since: None };
        underruns.absolute(desk.underruns);
        queued.set(pending.len() as f64);
    }
    outputs.close();
    Ok(())
}

/// Waits for an output's values to reach the host.
fn arrive(report: Report<Outgoing>) -> Report {
    match report {
        Report::Output(id, Chunk { seq, offset, making, payload }) => match payload.try_map(Outgoing::finish) {
            Ok(payload) => Report::Output(id, Chunk { seq, offset, making, payload }),
            Err(error) => Report::Failed(id, Fault::internal(error)),
        },
        Report::Consumed(id, from, at) => Report::Consumed(id, from, at),
        Report::Drew(id, codes) => Report::Drew(id, codes),
        Report::Failed(id, fault) => Report::Failed(id, fault),
        Report::Waiting(count) => Report::Waiting(count),
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc::sync_channel;

    use plane::{Ending, Need, Order, Payload};

    use super::*;

    struct Ender;

    impl Work for Ender {
        fn need(&self) -> Need {
            Need::Credit(0)
        }

        fn feed(&mut self, _: Payload) -> Result<()> {
            Ok(())
        }
    }

    impl Runner for Ender {
        type State = Self;

        fn step(&mut self, _: &mut Desk<Self>, ready: &[RequestId]) -> Outcomes {
            ready.iter().map(|&id| (id, Ok(vec![Payload::End(Ending::default())]))).collect()
        }
    }

    #[test]
    fn the_device_thread_never_publishes_and_fails_a_request_whose_output_was_lost() {
        let (mailbox, mut orders, id) = (Mailbox::new(), Orders::default(), RequestId { number: 1, attempt: 0 });
        orders.push(id, Order::Open(Ender));
        orders.push(id, Order::Limit(0));
        mailbox.post(&mut orders);
        let ((sender, published), closer) = (sync_channel(1), mailbox.clone());
        let publish = move |mut reports: Vec<Report>| {
            let Some(Report::Failed(id, fault)) = reports.pop() else { anyhow::bail!("lost") };
            closer.close();
            Ok(sender.send((id, fault.message, std::thread::current().id()))?)
        };
        run("stage", Ender, Desk::new(None), &mailbox, publish).unwrap();
        let (failed, message, thread) = published.try_recv().unwrap();
        assert!(failed == id && message == "lost" && thread != std::thread::current().id());
    }
}
