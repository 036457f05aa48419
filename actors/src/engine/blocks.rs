//! Who holds each block of the cache, and which prefix it holds.

use std::collections::{BTreeMap, HashMap};

/// A share in a block. It cannot be copied, and goes back by [`Blocks::release`].
pub struct Block(u32);

impl Block {
    pub fn index(&self) -> u32 {
        self.0
    }
}

#[derive(Clone, Default)]
struct Record {
    holders: u32,
    /// The hash of every key up to the block's end, once it is full and computed.
    prefix: Option<u64>,
    released_at: u64,
}

pub struct Blocks {
    records: Vec<Record>,
    /// A stack, so that memory that was never touched stays so.
    empty: Vec<u32>,
    /// Blocks that nobody holds but whose prefix is worth keeping, least recently used first.
    idle: BTreeMap<u64, u32>,
    by_prefix: HashMap<u64, u32>,
    releases: u64,
}

impl Blocks {
    pub fn new(count: usize) -> Self {
        let (idle, by_prefix) = Default::default();
        Self {
            records: vec![Record::default(); count],
            empty: (0..count as u32).rev().collect(),
            idle,
            by_prefix,
            releases: 0,
        }
    }

    pub fn count(&self) -> usize {
        self.records.len()
    }

    pub fn available(&self) -> usize {
        self.empty.len() + self.idle.len()
    }

    pub fn allocate(&mut self) -> Option<Block> {
        let index = self.empty.pop().or_else(|| Some(self.idle.pop_first()?.1))?;
        let record = std::mem::replace(&mut self.records[index as usize], Record { holders: 1, ..Record::default() });
        record.prefix.map(|prefix| self.by_prefix.remove(&prefix));
        Some(Block(index))
    }

    pub fn share(&mut self, prefix: u64) -> Option<Block> {
        let index = *self.by_prefix.get(&prefix)?;
        let record = &mut self.records[index as usize];
        self.idle.remove(&std::mem::take(&mut record.released_at));
        record.holders += 1;
        Some(Block(index))
    }

    /// Offers a block that will not be written again to later sequences.
    pub fn publish(&mut self, block: &Block, prefix: u64) {
        if *self.by_prefix.entry(prefix).or_insert(block.0) == block.0 {
            self.records[block.0 as usize].prefix = Some(prefix);
        }
    }

    /// Takes a sequence's blocks. Its end is evicted before its start, without which the end is of no use.
    pub fn release(&mut self, blocks: Vec<Block>) {
        for Block(index) in blocks.into_iter().rev() {
            let record = &mut self.records[index as usize];
            record.holders -= 1;
            if record.holders == 0 && record.prefix.is_some() {
                self.releases += 1;
                record.released_at = self.releases;
                self.idle.insert(self.releases, index);
            } else if record.holders == 0 {
                self.empty.push(index);
            }
        }
    }
}
