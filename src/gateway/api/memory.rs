//! The memory that all large bodies, decoded media and whole replies may take together.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use metrics::gauge;
use plane::Fault;

use crate::pipeline::Config;

/// So much of a share is not counted, and ordinary requests pass whatever the large ones hold.
const FREE_BYTES: usize = 256 << 10;

static TAKEN: AtomicUsize = AtomicUsize::new(0);

/// Dropping it gives its bytes back.
pub struct Share {
    bytes: usize,
    total: usize,
}

impl Share {
    pub fn new(config: &Config) -> Self {
        Self { bytes: 0, total: config.request_memory_bytes.get() }
    }

    pub fn grow(&mut self, bytes: usize) -> Result<(), Fault> {
        let (more, total) = ((self.bytes + bytes).saturating_sub(FREE_BYTES) - self.counted(), self.total);
        if more > 0 {
            TAKEN.fetch_update(Relaxed, Relaxed, |taken| Some(taken + more).filter(|&sum| sum <= total)).map_err(
                |_| {
                    Fault::full(format_args!(
                        "large requests and replies are at their limit of {total} bytes of memory"
                    ))
                },
            )?;
            gauge!("omnistage_request_memory_bytes").increment(more as f64);
        }
        self.bytes += bytes;
        Ok(())
    }

    fn counted(&self) -> usize {
        self.bytes.saturating_sub(FREE_BYTES)
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        if self.counted() > 0 {
            TAKEN.fetch_sub(self.counted(), Relaxed);
            gauge!("omnistage_request_memory_bytes").decrement(self.counted() as f64);
        }
    }
}

/// Bytes that keep their share for as long as anything refers to them.
pub struct Counted<T>(pub T, #[expect(dead_code, reason = "it is only dropped")] pub Share);

impl<T: AsRef<[u8]>> AsRef<[u8]> for Counted<T> {
    fn as_ref(&self) -> &[u8] {
        self.0.as_ref()
    }
}
