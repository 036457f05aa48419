//! Why a request was refused or did not finish.

use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};

use anyhow::{Result, anyhow};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Fault {
    pub kind: FaultKind,
    pub message: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum FaultKind {
    /// The request is wrong, in the field `param`.
    Invalid {
        param: String,
    },
    /// The stage has no room.
    Busy {
        stage: String,
    },
    /// The stage is dead, leaving or out of reach.
    Unavailable {
        stage: String,
    },
    /// The gateway is draining.
    ShuttingDown,
    /// The client stopped reading.
    Stalled,
    Internal,
}

impl Fault {
    /// `problem` continues a sentence that starts with the field's name.
    pub fn invalid(param: &str, problem: impl fmt::Display) -> Self {
        Self { kind: FaultKind::Invalid { param: param.into() }, message: format!("`{param}` {problem}") }
    }

    /// For a field that the client gave inside the object `parent`.
    pub fn inside(self, parent: &str) -> Self {
        let FaultKind::Invalid { param } = &self.kind else { return self };
        let message = self.message.replacen(&format!("`{param}`"), &format!("`{parent}.{param}`"), 1);
        Self { kind: FaultKind::Invalid { param: format!("{parent}.{param}") }, message }
    }

    pub fn busy(stage: &str) -> Self {
        let message = format!("the {stage} stage is at its limit of requests; try again shortly");
        Self { kind: FaultKind::Busy { stage: stage.into() }, message }
    }

    /// The gateway itself has no room.
    pub fn full(problem: impl fmt::Display) -> Self {
        Self { kind: FaultKind::Busy { stage: "gateway".into() }, message: format!("{problem}; try again shortly") }
    }

    pub fn unavailable(stage: &str, problem: impl fmt::Display) -> Self {
        Self { kind: FaultKind::Unavailable { stage: stage.into() }, message: format!("the {stage} stage {problem}") }
    }

    /// As metrics and traces name it.
    pub fn outcome(&self) -> &'static str {
        match self.kind {
            FaultKind::Invalid { .. } => "invalid",
            FaultKind::Busy { .. } => "refused",
            _ => "failed",
        }
    }

    pub fn shutting_down() -> Self {
        Self { kind: FaultKind::ShuttingDown, message: "the server is shutting down".into() }
    }

    pub fn internal(error: impl fmt::Display) -> Self {
        Self { kind: FaultKind::Internal, message: format!("{error:#}") }
    }
}

/// tch reports a failed operation by panicking, and that must fail requests rather than the worker.
pub fn guarded<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|panic| {
        let message =
            panic.downcast_ref::<String>().map(String::as_str).or_else(|| panic.downcast_ref::<&str>().copied());
        // libtorch appends its C++ stack.
        Err(anyhow!("{}", message.and_then(|text| text.split("Exception raised from").next()).unwrap_or("a panic")))
    })
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Fault {}
