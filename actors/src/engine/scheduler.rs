//! Decides the rows of each step, and the blocks that hold them. It touches no tensor.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};

use compute::{BLOCK, Span};
use plane::RequestId;

use super::blocks::{Block, Blocks};

/// A step with streams that are decoding stays this small, so that they keep their pace.
const ROWS_BESIDE_DECODING: usize = 1024;

/// A sequence that has a place in the cache.
#[derive(Default)]
struct Resident {
    blocks: Vec<Block>,
    computed: usize,
    /// The prefix hash of each full, computed block.
    prefixes: Vec<u64>,
}

#[derive(Default)]
pub struct Plan {
    pub batch: Vec<(RequestId, Span)>,
    /// Sequences that the whole cache could not hold.
    pub outgrown: Vec<RequestId>,
    pub waiting: u32,
    pub cached_tokens: u64,
    pub preempted: u64,
}

pub struct Scheduler {
    blocks: Blocks,
    residents: BTreeMap<RequestId, Resident>,
    /// The most rows of prefill in a step, which bounds how long decoding waits.
    prefill_chunk: usize,
    /// Keyed at random, so that no client can craft a prompt that collides with another's.
    hasher: RandomState,
}

impl Scheduler {
    pub fn new(blocks: usize, prefill_chunk: usize) -> Self {
        Self { blocks: Blocks::new(blocks), residents: BTreeMap::new(), prefill_chunk, hasher: RandomState::new() }
    }

    pub fn blocks_used(&self) -> usize {
        self.blocks.count() - self.blocks.available()
    }

    pub fn retain(&mut self, is_live: impl Fn(RequestId) -> bool) {
        for (_, resident) in self.residents.extract_if(.., |&id, _| !is_live(id)) {
            self.blocks.release(resident.blocks);
        }
    }

    /// Takes the sequences that have their input and credit, with their keys, the most urgent first.
    pub fn schedule(&mut self, ready: &[(RequestId, &[u64])]) -> Plan {
        let mut plan = Plan::default();
        for (rank, &(id, keys)) in ready.iter().enumerate() {
            if keys.len() > self.blocks.count() * BLOCK {
                plan.outgrown.push(id);
                continue;
            }
            // Nobody enters ahead of one that waits, so a long prompt cannot starve.
            let may_enter = plan.waiting == 0;
            if !((may_enter || self.residents.contains_key(&id)) && self.make_room(rank, ready, &mut plan)) {
                plan.waiting += 1;
            }
        }
        let decoding = ready
            .iter()
            .filter(|(id, keys)| self.residents.get(id).is_some_and(|resident| keys.len() == resident.computed + 1));
        let mut budget = match decoding.count() {
            0 => self.prefill_chunk,
            rows => self.prefill_chunk.min(ROWS_BESIDE_DECODING.saturating_sub(rows).max(BLOCK)),
        };
        for &(id, keys) in ready {
            let Some(resident) = self.residents.get(&id).filter(|resident| keys.len() <= resident.blocks.len() * BLOCK)
            else {
                continue;
            };
            let left = keys.len() - resident.computed;
            let rows = if left > 1 { left.min(budget) } else { left };
            budget -= if left > 1 { rows } else { 0 };
            if rows > 0 {
                let positions = resident.computed..resident.computed + rows;
                let blocks = resident.blocks[..positions.end.div_ceil(BLOCK)].iter().map(Block::index).collect();
                plan.batch.push((id, Span { positions, blocks, completes: rows == left }));
            }
        }
        plan
    }

    /// Gives a sequence the blocks for all its keys, or leaves it as it was.
    ///
    /// Any sequence may evict one that is not ready. One that is running may also evict those that are less urgent.
    fn make_room(&mut self, rank: usize, ready: &[(RequestId, &[u64])], plan: &mut Plan) -> bool {
        let (id, keys) = ready[rank];
        let running = self.residents.contains_key(&id);
        let mut resident = self.residents.remove(&id).unwrap_or_else(|| self.cached_prefix(keys));
        let missing = keys.len().div_ceil(BLOCK) - resident.blocks.len();
        while self.blocks.available() < missing {
            let paused = self.residents.keys().rev().find(|&&other| ready.iter().all(|&(id, _)| id != other));
            let mut later = ready[rank + 1..]
                .iter()
                .rev()
                .map(|(id, _)| id)
                .filter(|id| running && self.residents.contains_key(id));
            let Some(victim) = paused.or_else(|| later.next()).copied() else { break };
            self.retain(|id| id != victim);
            plan.preempted += 1;
        }
        let fits = self.blocks.available() >= missing;
        if fits {
            resident.blocks.extend((0..missing).filter_map(|_| self.blocks.allocate()));
            plan.cached_tokens += if running { 0 } else { resident.computed as u64 };
        }
        if fits || running {
            self.residents.insert(id, resident);
        } else {
            self.blocks.release(resident.blocks);
        }
        fits
    }

    /// The last row is always computed, since its output is not cached.
    fn cached_prefix(&mut self, keys: &[u64]) -> Resident {
        let mut resident = Resident::default();
        for keys in keys[..keys.len().saturating_sub(1)].chunks_exact(BLOCK) {
            let prefix = self.hasher.hash_one((resident.prefixes.last(), keys));
            let Some(block) = self.blocks.share(prefix) else { break };
            resident.blocks.push(block);
            resident.prefixes.push(prefix);
            resident.computed += BLOCK;
        }
        resident
    }

    /// Records that a step has computed a sequence's rows up to `computed`.
    pub fn advance(&mut self, id: RequestId, keys: &[u64], computed: usize) {
        let Some(resident) = self.residents.get_mut(&id) else { return };
        resident.computed = computed;
        for (block, keys) in
            resident.blocks.iter().zip(keys[..computed].chunks_exact(BLOCK)).skip(resident.prefixes.len())
        {
            let prefix = self.hasher.hash_one((resident.prefixes.last(), keys));
            self.blocks.publish(block, prefix);
            resident.prefixes.push(prefix);
        }
    }
}
