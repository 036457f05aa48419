//! Hosts stages in a worker process. Each has three threads' worth of work:
//!
//! - its actor handles messages, and never waits for the device;
//! - its device thread loops: schedule, run, commit;
//! - its output thread waits for each step's copies to the host, and hands them to the actor.

mod courtesy;
mod device;
mod output;
mod pump;
mod stage;
mod worker;

#[cfg(test)]
pub(crate) use device::turn;
pub(crate) use device::{Desk, Outcomes, Runner};
pub(crate) use plane::guarded;
pub use pump::{Linked, Pump};
pub use worker::{StageSettings, WorkerSettings, run_worker};
