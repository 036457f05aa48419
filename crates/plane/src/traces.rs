//! The traces of a gateway's open and recent requests, in bounded memory. They hold no prompt and no media.

use std::collections::{BTreeMap, VecDeque};

use crate::message::LegIndex;
use crate::{Micros, Span, TICK, Ticket, Trace};

/// About 2 MB for a request, and 20 MB for all those that have ended.
const MAX_SPANS_OF_A_REQUEST: usize = 1 << 15;
const MAX_SPANS: usize = 1 << 18;
/// The stages' last spans come after the request's end.
const SETTLE: Micros = 2 * TICK.as_micros() as Micros;

#[derive(Clone, Debug)]
pub struct Record {
    pub ticket: Ticket,
    pub trace: Trace,
    pub began: Micros,
    /// When, and with what outcome.
    pub ended: Option<(Micros, &'static str)>,
    /// By leg.
    pub stages: Vec<String>,
    pub attempts: Vec<Attempt>,
    /// The messages past the limit, which have no span.
    pub left_out: usize,
}

/// A route that the request ran on.
#[derive(Clone, Debug)]
pub struct Attempt {
    pub number: u16,
    pub started: Micros,
    /// Why the route before this one was given up.
    pub cause: Option<String>,
    /// By leg.
    pub replicas: Vec<String>,
    /// Each with its consumer, where None is the gateway.
    pub spans: Vec<(Option<LegIndex>, Span)>,
}

impl Record {
    pub fn span_count(&self) -> usize {
        self.attempts.iter().map(|attempt| attempt.spans.len()).sum()
    }
}

#[derive(Default)]
pub struct Traces {
    keep: usize,
    records: BTreeMap<Ticket, Record>,
    /// Oldest first. The first `settled` have been polled.
    ended: VecDeque<Ticket>,
    settled: usize,
    spans: usize,
}

impl Traces {
    /// With `keep` at zero, nothing is traced.
    pub(crate) fn new(keep: usize) -> Self {
        Self { keep, ..Self::default() }
    }

    pub fn get(&self, ticket: Ticket) -> Option<&Record> {
        self.records.get(&ticket)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Record> {
        self.records.values()
    }

    /// Returns whether the request is traced.
    pub(crate) fn begin(&mut self, ticket: Ticket, trace: Trace, began: Micros, stages: Vec<String>) -> bool {
        let record = Record { ticket, trace, began, ended: None, stages, attempts: Vec::new(), left_out: 0 };
        self.records.extend((self.keep > 0).then_some((ticket, record)));
        self.keep > 0
    }

    pub(crate) fn add_leg(&mut self, ticket: Ticket, stage: &str) {
        self.records.entry(ticket).and_modify(|record| record.stages.push(stage.into()));
    }

    pub(crate) fn attempt(&mut self, ticket: Ticket, attempt: Attempt) {
        self.records.entry(ticket).and_modify(|record| record.attempts.push(attempt));
    }

    /// `consumer` is a stage, or else the gateway.
    pub(crate) fn add(&mut self, id: crate::RequestId, consumer: Option<&str>, mut spans: Vec<Span>) {
        let Some(record) = self.records.get_mut(&id.number) else { return };
        let (count, legs) = (spans.len(), record.stages.len());
        spans.truncate(MAX_SPANS_OF_A_REQUEST - record.span_count());
        record.left_out += count - spans.len();
        spans.retain(|span| usize::from(span.from) < legs);
        let to = record.stages.iter().position(|stage| Some(stage.as_str()) == consumer).map(|leg| leg as LegIndex);
        if let Some(attempt) = record.attempts.iter_mut().find(|attempt| attempt.number == id.attempt) {
            self.spans += spans.len();
            attempt.spans.extend(spans.into_iter().map(|span| (to, span)));
        }
    }

    /// Only the first ending counts.
    pub(crate) fn end(&mut self, ticket: Ticket, now: Micros, outcome: &'static str) {
        if let Some(record) = self.records.get_mut(&ticket).filter(|record| record.ended.is_none()) {
            record.ended = Some((now, outcome));
            self.ended.push_back(ticket);
        }
    }

    /// Shows each trace once, when it is whole, and then forgets the oldest that are past the limits.
    pub fn settle(&mut self, now: Micros, mut show: impl FnMut(&Record)) {
        let is_whole = |record: &&Record| record.ended.is_some_and(|(ended, _)| now - ended >= SETTLE);
        while let Some(record) = self.ended.get(self.settled).and_then(|ticket| self.get(*ticket)).filter(is_whole) {
            show(record);
            self.settled += 1;
        }
        while self.settled > 0 && (self.ended.len() > self.keep || self.spans > MAX_SPANS) {
            let oldest = self.ended.pop_front().and_then(|ticket| self.records.remove(&ticket));
            self.spans -= oldest.map_or(0, |record| record.span_count());
            self.settled -= 1;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Kind, Making, RequestId};

    fn run(traces: &mut Traces, ticket: Ticket, messages: usize) {
        traces.begin(ticket, Trace::default(), 0, vec!["talker".into()]);
        traces.attempt(ticket, Attempt { number: 0, started: 0, cause: None, replicas: Vec::new(), spans: Vec::new() });
        let span = Span { from: 0, seq: 0, kind: Kind::End, bytes: 0, making: Making::default(), arrived: 0, taken: 0 };
        traces.add(RequestId { number: ticket, attempt: 0 }, None, vec![span; messages]);
        traces.end(ticket, 0, "completed");
    }

    #[test]
    fn each_trace_is_shown_once_and_the_oldest_go_by_count_or_by_size() {
        let (mut traces, mut shown) = (Traces::new(10), Vec::new());
        (0..12).for_each(|ticket| run(&mut traces, ticket, 1));
        traces.settle(SETTLE - 1, |_| panic!("spans may still come"));
        (0..2).for_each(|_| traces.settle(SETTLE, |record| shown.push(record.ticket)));
        assert!(shown.into_iter().eq(0..12) && traces.iter().map(|record| record.ticket).eq(2..12));

        (12..22).for_each(|ticket| run(&mut traces, ticket, MAX_SPANS_OF_A_REQUEST + 5));
        traces.settle(SETTLE, |record| assert_eq!(record.left_out, 5));
        assert_eq!(traces.iter().map(Record::span_count).sum::<usize>(), MAX_SPANS);
    }
}
