//! The process's pool of CPU threads.
//!
//! A decode step has some 150 parallel sections of 20 µs, too short for a sleeping thread to join. So a helper
//! lingers briefly after a section, and then sleeps. The caller never waits for one to arrive: it takes over the
//! tasks of a helper whose core another worker holds.

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize};
use std::sync::{Mutex, OnceLock};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

const LINGER: Duration = Duration::from_micros(150);

static POOL: OnceLock<Pool> = OnceLock::new();

struct Section<'a> {
    task: &'a (dyn Fn(usize) + Sync),
    panicked: AtomicBool,
}

/// A thread's run of neighbouring tasks, as `start << 32 | end`. It takes from the front, and others from the back.
#[repr(align(128))]
#[derive(Default)]
struct Share(AtomicU64);

struct Pool {
    /// Held for the length of a section.
    turn: Mutex<()>,
    section: AtomicPtr<Section<'static>>,
    shares: Vec<Share>,
    unfinished: AtomicUsize,
    caller: Mutex<Option<Thread>>,
    helpers: Vec<Thread>,
}

pub fn start_pool(threads: usize) {
    POOL.get_or_init(|| {
        let spawn = |index| {
            let helper = thread::Builder::new().name("compute".into()).spawn(move || POOL.wait().help(index));
            helper.expect("a thread can be started").thread().clone()
        };
        let (turn, section, unfinished, caller) = Default::default();
        let shares = (0..threads.max(1)).map(|_| Share::default()).collect();
        Pool { turn, section, shares, unfinished, caller, helpers: (1..threads).map(spawn).collect() }
    });
}

pub fn threads() -> usize {
    POOL.get().map_or(1, |pool| pool.shares.len())
}

/// Runs `task` for each index below `count`. A caller that finds the pool busy runs them itself.
pub fn parallel(count: usize, task: impl Fn(usize) + Sync) {
    let pool = POOL.get().filter(|pool| count > 1 && !pool.helpers.is_empty());
    let Some((pool, turn)) = pool.and_then(|pool| Some((pool, pool.turn.try_lock().ok()?))) else {
        return (0..count).for_each(task);
    };
    let section = Section { task: &task, panicked: AtomicBool::new(false) };
    pool.run(count, &section);
    drop(turn);
    assert!(!section.panicked.into_inner(), "a CPU kernel panicked");
}

impl Share {
    /// An atomic operation stalls the loads around it, so the owner takes several tasks while it has many.
    fn claim(&self, from_front: bool) -> Option<Range<usize>> {
        let split = |share: u64| (share >> 32, share & u64::from(u32::MAX));
        let count = |(start, end): (u64, u64)| ((end - start) / 2).clamp(1, 4);
        let shrink = |share| {
            let left = split(share);
            (left.0 < left.1).then(|| if from_front { share + (count(left) << 32) } else { share - 1 })
        };
        let (start, end) = split(self.0.try_update(SeqCst, SeqCst, shrink).ok()?);
        let claimed = if from_front { start..start + count((start, end)) } else { end - 1..end };
        Some(claimed.start as usize..claimed.end as usize)
    }

    fn is_empty(&self) -> bool {
        let share = self.0.load(SeqCst);
        share >> 32 == share & u64::from(u32::MAX)
    }
}

impl Pool {
    fn run(&self, count: usize, section: &Section) {
        self.section.store(std::ptr::from_ref(section).cast_mut().cast(), SeqCst);
        self.unfinished.store(count, SeqCst);
        let border = |index: usize| (count * index).div_ceil(self.shares.len()) as u64;
        for (index, share) in self.shares.iter().enumerate() {
            share.0.store(border(index) << 32 | border(index + 1), SeqCst);
        }
        self.helpers.iter().take(count - 1).for_each(Thread::unpark);
        self.work(0);
        if !linger(|| self.unfinished.load(SeqCst) == 0) {
            // A helper lost its core in mid-task. Sleeping offers it this one.
            *self.caller.lock().expect("no holder panics") = Some(thread::current());
            while self.unfinished.load(SeqCst) != 0 {
                thread::park();
            }
        }
    }

    fn work(&self, own: usize) {
        let mut finished = 0;
        for owner in (own..self.shares.len()).chain(0..own) {
            while let Some(tasks) = self.shares[owner].claim(owner == own) {
                finished += tasks.len();
                // SAFETY: `run` stored the section before any task could be claimed, and it does not return
                // until this thread has reported every task that it claimed.
                let section = unsafe { &*self.section.load(SeqCst) };
                if catch_unwind(AssertUnwindSafe(|| tasks.for_each(section.task))).is_err() {
                    section.panicked.store(true, SeqCst);
                }
            }
        }
        if finished > 0 && self.unfinished.fetch_sub(finished, SeqCst) == finished && own != 0 {
            self.caller.lock().expect("no holder panics").take().inspect(|caller| caller.unpark());
        }
    }

    fn help(&self, own: usize) {
        loop {
            if linger(|| self.shares.iter().any(|share| !share.is_empty())) {
                self.work(own);
            } else {
                thread::park();
            }
        }
    }
}

/// Waits a short time for `condition`, and lets any other thread have the core meanwhile.
fn linger(condition: impl Fn() -> bool) -> bool {
    let start = Instant::now();
    while start.elapsed() < LINGER {
        for _ in 0..64 {
            if condition() {
                return true;
            }
            std::hint::spin_loop();
        }
        thread::yield_now();
    }
    false
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_task_runs_once_for_callers_on_several_threads() {
        start_pool(3);
        let call = || {
            for count in (0..2000).map(|round| round % 23) {
                let runs: Vec<_> = (0..count).map(|_| AtomicUsize::new(0)).collect();
                parallel(count, |index| _ = runs[index].fetch_add(1, SeqCst));
                assert!(runs.iter().all(|runs| runs.load(SeqCst) == 1));
            }
        };
        thread::scope(|scope| drop([scope.spawn(call), scope.spawn(call)]));
    }

    #[test]
    fn a_panic_reaches_the_caller_and_the_pool_lives() {
        start_pool(3);
        assert!(catch_unwind(|| parallel(8, |index| assert_ne!(index, 7))).is_err());
        let total = AtomicUsize::new(0);
        parallel(8, |index| _ = total.fetch_add(index, SeqCst));
        assert_eq!(total.into_inner(), 28);
    }
}
