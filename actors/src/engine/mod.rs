//! The autoregressive engine: continuous batching over a paged cache.

mod blocks;
mod scheduler;

use std::collections::BTreeMap;

use anyhow::Context;
use compute::Span;
use metrics::{Counter, Gauge, Histogram, counter, gauge, histogram};
use models::{Autoregressive, Sequence, Visits};
use plane::RequestId;

use crate::runtime::{Desk, Outcomes, Runner, guarded};
use scheduler::Scheduler;

pub struct Engine<M> {
    model: M,
    scheduler: Scheduler,
    turns: BTreeMap<RequestId, u64>,
    blocks_used: Gauge,
    cached_tokens: Counter,
    preemptions: Counter,
    experts: [Histogram; 2],
}

impl<M: Autoregressive> Engine<M> {
    pub fn new(model: M, stage: &str, prefill_chunk: usize) -> Self {
        let labels = [("stage", stage.to_owned())];
        Self {
            scheduler: Scheduler::new(model.cache_blocks(), prefill_chunk),
            model,
            turns: BTreeMap::new(),
            blocks_used: gauge!("omnistage_cache_blocks_used", &labels),
            cached_tokens: counter!("omnistage_prefix_cache_tokens_total", &labels),
            preemptions: counter!("omnistage_preemptions_total", &labels),
            experts: ["omnistage_distinct_experts", "omnistage_uniform_experts"].map(|name| histogram!(name, &labels)),
        }
    }

    fn run(&mut self, desk: &mut Desk<M::State>, batch: &[(RequestId, Span)]) -> Outcomes {
        let (ids, spans): (Vec<_>, Vec<_>) = batch.iter().cloned().unzip();
        let states = desk.works(&ids);
        let mut drawn =
            match guarded(|| self.model.run(&states.iter().map(|state| &**state).collect::<Vec<_>>(), spans)) {
                Ok(drawn) => drawn.into_iter(),
                Err(error) if batch.len() == 1 => return vec![(ids[0], Err(error))],
                Err(_) => return batch.chunks(1).flat_map(|alone| self.run(desk, alone)).collect(),
            };
        if let Some(Visits { distinct, uniform }) = self.model.experts_visited() {
            self.experts[0].record(distinct);
            self.experts[1].record(uniform);
        }
        let mut journal = Vec::new();
        let commit = |((id, span), state): (&(RequestId, Span), &mut M::State)| {
            self.scheduler.advance(*id, state.keys(), span.positions.end);
            let draw = || {
                let drawn = drawn.next().context("the model drew too little")?;
                journal.extend(M::to_codes(&drawn).map(|codes| (*id, codes)));
                self.model.commit(state, drawn)
            };
            (*id, if span.completes { guarded(draw) } else { Ok(Vec::new()) })
        };
        let outcomes = batch.iter().zip(states).map(commit).collect();
        journal.into_iter().for_each(|(id, codes)| desk.journal(id, codes));
        outcomes
    }

    /// Commits a draw of an earlier attempt for each request that has one left. Their rows are prefilled afterwards.
    fn replay(&self, desk: &mut Desk<M::State>, ready: &[RequestId]) -> Outcomes {
        let replay = |&id: &RequestId| {
            let (drawn, state) = (M::from_codes(desk.recall(id)?)?, desk.works(&[id]).pop()?);
            Some((id, guarded(|| self.model.commit(state, drawn))))
        };
        ready.iter().filter_map(replay).collect()
    }
}

impl<M: Autoregressive> Runner for Engine<M> {
    type State = M::State;

    fn step(&mut self, desk: &mut Desk<M::State>, ready: &[RequestId]) -> Outcomes {
        let replayed = self.replay(desk, ready);
        if !replayed.is_empty() {
            return replayed;
        }
        self.scheduler.retain(|id| desk.contains(id));
        self.turns.retain(|&id, _| desk.contains(id));
        let (ready, later) = ready.split_at(ready.len().min(self.model.batch_limit()));
        let states = desk.works(ready);
        for (&id, state) in ready.iter().zip(&states) {
            if self.turns.insert(id, state.turn()).is_some_and(|turn| turn != state.turn()) {
                self.scheduler.retain(|other| other != id);
            }
        }
        let plan = self
            .scheduler
            .schedule(&ready.iter().zip(&states).map(|(&id, state)| (id, state.keys())).collect::<Vec<_>>());
        desk.set_waiting(plan.waiting + later.len() as u32);
        self.blocks_used.set(self.scheduler.blocks_used() as f64);
        self.cached_tokens.increment(plan.cached_tokens);
        self.preemptions.increment(plan.preempted);
        let outgrown = plan
            .outgrown
            .into_iter()
            .map(|id| (id, Err(anyhow::anyhow!("the sequence is longer than the whole cache"))));
        let mut outcomes: Outcomes = outgrown.collect();
        if !plan.batch.is_empty() {
            outcomes.extend(self.run(desk, &plan.batch));
        }
        outcomes
    }
}

#[cfg(test)]
mod tests;
