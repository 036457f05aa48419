//! Keeps libzmq's I/O thread on one core, and has the actors' thread sleep there.
//!
//! Each hands a message to the other and then sleeps. Waking a thread on an idle core takes longer than the rest of a hop.

use std::cell::Cell;
use std::sync::LazyLock;

use rustix::thread::{CpuSet, sched_getaffinity, sched_getcpu, sched_setaffinity};
use tokio::runtime::{Builder, Runtime};

/// The kernel starts a program on its least busy core, which spreads the processes of a host.
static HOME: LazyLock<usize> = LazyLock::new(sched_getcpu);

thread_local! {
    /// The cores that a thread had before it came home.
    static AWAY: Cell<Option<CpuSet>> = const { Cell::new(None) };
}

/// Only speed depends on it, so a refusal is no error.
fn come_home() {
    let is_allowed = |cores: &CpuSet| *HOME < CpuSet::MAX_CPU && cores.is_set(*HOME);
    AWAY.set(sched_getaffinity(None).ok().filter(is_allowed).inspect(|_| {
        let mut home = CpuSet::new();
        home.set(*HOME);
        let _ = sched_setaffinity(None, &home);
    }));
}

fn leave_home() {
    let _ = AWAY.take().map(|cores| sched_setaffinity(None, &cores));
}

/// The threads that `start` spawns stay at home.
pub(crate) fn at_home<T>(start: impl FnOnce() -> T) -> T {
    come_home();
    let started = start();
    leave_home();
    started
}

/// For the actors that own sockets. While it is awake, it and all that it spawns may use any core.
pub fn runtime() -> Runtime {
    let runtime =
        Builder::new_current_thread().enable_all().on_thread_park(come_home).on_thread_unpark(leave_home).build();
    runtime.expect("a runtime needs only a few descriptors")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_threads_that_start_at_home_are_confined() {
        let of_a_new_thread = || std::thread::spawn(|| sched_getaffinity(None).unwrap().count()).join().unwrap();
        let all = of_a_new_thread();
        assert_eq!(at_home(of_a_new_thread), 1);
        runtime().block_on(async {
            tokio::time::sleep(std::time::Duration::from_millis(2)).await;
            assert_eq!(of_a_new_thread(), all);
        });
    }
}
