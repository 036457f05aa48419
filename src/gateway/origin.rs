//! Who a request is, from the moment that it comes.

use std::time::Instant;

use plane::{Ticket, Trace};

#[derive(Clone, Copy)]
pub struct Origin {
    pub(super) ticket: Ticket,
    pub(super) trace: Trace,
    pub(super) arrived: Instant,
    pub(super) is_sequel: bool,
}

impl Origin {
    /// Joins the trace of a W3C `traceparent` header, or starts one.
    pub fn new(traceparent: Option<&str>) -> Self {
        let fresh = || Trace { trace_id: rand::random(), sampled: true, ..Trace::default() };
        Self {
            ticket: rand::random(),
            trace: traceparent.and_then(parse).unwrap_or_else(fresh),
            arrived: Instant::now(),
            is_sequel: false,
        }
    }

    /// Another request in the same trace, which begins now.
    pub fn sibling(&self) -> Self {
        Self { trace: self.trace, ..Self::new(None) }
    }

    /// A sibling that goes on with this one's work, so that refusing it would lose what has been done.
    pub fn sequel(&self) -> Self {
        Self { is_sequel: true, ..self.sibling() }
    }

    pub fn id(&self) -> String {
        format!("{:016x}", self.ticket)
    }
}

fn parse(traceparent: &str) -> Option<Trace> {
    let mut fields = traceparent.trim().split('-');
    let mut hex = |digits| u128::from_str_radix(fields.next().filter(|field| field.len() == digits)?, 16).ok();
    let (version, trace_id, parent_span, flags) = (hex(2)?, hex(32)?, hex(16)? as u64, hex(2)?);
    let trace = Trace { trace_id, parent_span, sampled: flags & 1 == 1, recorded: false };
    (version != 0xff && trace_id != 0 && parent_span != 0).then_some(trace)
}
