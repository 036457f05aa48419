//! The output plane: a bounded queue of publications, and the thread that runs them in order.

use std::collections::VecDeque;
use std::num::NonZeroUsize;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, OnceLock};
use std::thread::JoinHandle;

use anyhow::{Result, ensure};

use super::guarded;

/// It owns what it publishes, and can reach no scheduler state.
type Publication = Box<dyn FnOnce() -> Result<()> + Send>;

/// How a publication ended. It holds none of what was published.
#[derive(Clone, Default)]
pub struct Handle(Arc<OnceLock<Result<(), String>>>);

impl Handle {
    pub fn is_finished(&self) -> bool {
        self.0.get().is_some()
    }

    /// Waits for the result, which is the same each time.
    pub fn resolve(&self) -> Result<(), &str> {
        self.0.wait().as_ref().map_err(String::as_str).copied()
    }
}

#[derive(Default)]
struct State {
    waiting: VecDeque<(Publication, Handle)>,
    /// Those that wait, and the one that is running.
    occupied: usize,
    closed: bool,
}

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    changed: Condvar,
}

impl Shared {
    fn when(&self, ready: impl Fn(&State) -> bool) -> MutexGuard<'_, State> {
        self.changed
            .wait_while(self.state.lock().expect("no holder panics"), |state| !ready(state))
            .expect("no holder panics")
    }

    fn drain(&self) {
        let next = || self.when(|state| state.closed || !state.waiting.is_empty()).waiting.pop_front();
        while let Some((publication, handle)) = next() {
            handle.0.get_or_init(|| guarded(publication).map_err(|error| format!("{error:#}")));
            self.when(|_| true).occupied -= 1;
            self.changed.notify_all();
        }
    }
}

pub struct OutputQueue {
    shared: Arc<Shared>,
    capacity: NonZeroUsize,
    thread: Mutex<Option<JoinHandle<()>>>,
}

impl OutputQueue {
    pub fn new(capacity: NonZeroUsize) -> Result<Self> {
        let shared = Arc::new(Shared::default());
        let drained = shared.clone();
        let thread = std::thread::Builder::new().name("output".into()).spawn(move || drained.drain())?;
        Ok(Self { shared, capacity, thread: Mutex::new(Some(thread)) })
    }

    /// Blocks while the queue is full.
    pub fn submit(&self, publication: impl FnOnce() -> Result<()> + Send + 'static) -> Result<Handle> {
        let mut state = self.shared.when(|state| state.closed || state.occupied < self.capacity.get());
        ensure!(!state.closed, "the output queue is closed");
        let handle = Handle::default();
        state.waiting.push_back((Box::new(publication), handle.clone()));
        state.occupied += 1;
        drop(state);
        self.shared.changed.notify_all();
        Ok(handle)
    }

    /// Refuses new work, and returns once all that was accepted is published.
    pub fn close(&self) {
        self.shared.when(|_| true).closed = true;
        self.shared.changed.notify_all();
        if let Some(thread) = self.thread.lock().expect("no holder panics").take() {
            thread.join().expect("publications are guarded");
        }
    }
}

impl Drop for OutputQueue {
    fn drop(&mut self) {
        self.close();
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc::{SyncSender, sync_channel};
    use std::thread;
    use std::time::Duration;

    use anyhow::bail;

    use super::*;

    fn queue(capacity: usize) -> OutputQueue {
        OutputQueue::new(capacity.try_into().unwrap()).unwrap()
    }

    /// A publication that lasts until it is sent its result.
    fn hold(queue: &OutputQueue) -> (SyncSender<Result<()>>, Handle) {
        let (release, released) = sync_channel(1);
        (release, queue.submit(move || released.recv()?).unwrap())
    }

    fn stays_blocked<T>(thread: &thread::ScopedJoinHandle<T>) -> bool {
        thread::sleep(Duration::from_millis(50));
        !thread.is_finished()
    }

    #[test]
    fn publications_run_in_order_on_another_thread_with_no_handle_resolved() {
        let (queue, (sender, published)) = (queue(3), sync_channel(100));
        for number in 0..100 {
            let sender = sender.clone();
            queue.submit(move || Ok(sender.send((number, thread::current().id()))?)).unwrap();
        }
        assert!(
            published
                .iter()
                .take(100)
                .zip(0..)
                .all(|((number, by), place)| number == place && by != thread::current().id())
        );
    }

    #[test]
    fn submit_blocks_while_full_and_a_slot_frees_when_its_publication_ends_well_or_badly() {
        for result in [Ok(()), Err(anyhow::anyhow!("lost"))] {
            let queue = queue(2);
            let ((first, _), _second) = (hold(&queue), hold(&queue));
            thread::scope(|scope| {
                let third = scope.spawn(|| queue.submit(|| Ok(())));
                assert!(stays_blocked(&third));
                first.send(result).unwrap();
                assert!(third.join().unwrap().is_ok());
            });
        }
    }

    #[test]
    fn a_handle_gives_the_same_result_each_time_and_a_failure_harms_no_other() {
        let queue = queue(1);
        let handles = [queue.submit(|| bail!("lost")), queue.submit(|| panic!("torn")), queue.submit(|| Ok(()))]
            .map(Result::unwrap);
        for _ in 0..2 {
            assert_eq!(handles.each_ref().map(Handle::resolve), [Err("lost"), Err("torn"), Ok(())]);
        }
    }

    #[test]
    fn what_was_published_is_released_while_its_handle_lives() {
        let (queue, tensor) = (queue(1), Arc::new([0u8; 16]));
        let owned = tensor.clone();
        let handle = queue.submit(move || owned.first().map(drop).ok_or_else(|| anyhow::anyhow!("empty"))).unwrap();
        assert_eq!((handle.resolve(), Arc::strong_count(&tensor)), (Ok(()), 1));
    }

    #[test]
    fn close_refuses_new_and_blocked_work_and_drains_what_was_accepted() {
        let queue = queue(2);
        let ((release, first), second) = (hold(&queue), queue.submit(|| Ok(())).unwrap());
        thread::scope(|scope| {
            let blocked = scope.spawn(|| queue.submit(|| Ok(())));
            assert!(stays_blocked(&blocked));
            let closing = scope.spawn(|| queue.close());
            assert!(blocked.join().unwrap().is_err());
            assert!(stays_blocked(&closing) && !second.is_finished());
            release.send(Ok(())).unwrap();
        });
        assert!(first.is_finished() && second.is_finished() && queue.submit(|| Ok(())).is_err());
    }
}
