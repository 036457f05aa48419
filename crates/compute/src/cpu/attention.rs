//! Paged attention. A block of keys is one panel of a product, and a block of values one segment of another.

use std::cell::RefCell;
use std::ops::Range;

use tch::Tensor;

use super::pointwise::{exp, normalize, peak, sum};
use super::pool::parallel;
use super::rows::Rows;
use super::shim::new_matrix;
use super::tile::{Product, Strided, multiply};
use super::vector::{Kernel, LANES, Vector, dispatch, vectorized};
use crate::BLOCK;
use crate::attention::Mixing;

const POSITIONS_PER_TASK: usize = 16;
const _: () = assert!(BLOCK == LANES);

struct Job<'a> {
    /// Query heads for each key head.
    group: usize,
    kv_heads: usize,
    dim: usize,
    qkv: Rows<'a>,
    /// The weight and epsilon for queries, then for keys.
    norms: Option<[(&'a [f32], f32); 2]>,
    cos: Rows<'a>,
    sin: Rows<'a>,
    /// A row for each block and head.
    keys: Rows<'a>,
    values: Rows<'a>,
    output: Rows<'a>,
}

/// Some positions of one sequence, for one key head.
struct Task<'a> {
    job: &'a Job<'a>,
    first_row: usize,
    positions: Range<usize>,
    blocks: &'a [u32],
    head: usize,
}

pub fn attend(mixing: &Mixing) -> Tensor {
    let Mixing { heads, qkv, head_norms, rotation, layout, cache } = *mixing;
    let output = new_matrix(layout.rows(), (heads.query * heads.dim) as usize);
    let [keys, values] = [&cache.keys, &cache.values].map(|cache| Rows::pages(cache, BLOCK * heads.dim as usize));
    let job = Job {
        group: (heads.query / heads.kv) as usize,
        kv_heads: heads.kv as usize,
        dim: heads.dim as usize,
        qkv: Rows::of(qkv),
        norms: head_norms
            .map(|norms| norms.each_ref().map(|norm| (Rows::of(&norm.weight).row(0), norm.epsilon as f32))),
        cos: Rows::of(&rotation.cos),
        sin: Rows::of(&rotation.sin),
        keys,
        values,
        output: Rows::of(&output),
    };
    let mut tasks = Vec::new();
    for (row, span) in layout.placed_spans() {
        for head in 0..job.kv_heads {
            for start in span.positions.clone().step_by(POSITIONS_PER_TASK) {
                let positions = start..span.positions.end.min(start + POSITIONS_PER_TASK);
                tasks.push(Task {
                    job: &job,
                    first_row: row + start - span.positions.start,
                    positions,
                    blocks: &span.blocks,
                    head,
                });
            }
        }
    }
    // Where each sequence is one task, as in decoding, no task reads what another writes.
    let independent = tasks.len() == layout.spans.len() * job.kv_heads;
    if !independent {
        parallel(tasks.len(), |task| tasks[task].write_cache());
    }
    parallel(tasks.len(), |task| {
        if independent {
            tasks[task].write_cache();
        }
        thread_local!(static SCRATCH: RefCell<Vec<f32>> = RefCell::default());
        SCRATCH.with_borrow_mut(|scratch| dispatch((&tasks[task], scratch)));
    });
    output
}

impl Job<'_> {
    /// Copies a head out of a row of `qkv`, normed and turned. Heads count through the queries, then the keys.
    #[inline(always)]
    fn prepare(&self, row: usize, head: usize, prepared: &mut [f32]) {
        prepared.copy_from_slice(&self.qkv.row(row)[head * self.dim..][..self.dim]);
        if let Some(norms) = self.norms {
            let (weight, epsilon) = norms[usize::from(head >= self.group * self.kv_heads)];
            normalize(prepared, weight, epsilon);
        }
        let (low, high) = prepared.split_at_mut(self.dim / 2);
        for (((low, high), cos), sin) in low.iter_mut().zip(high).zip(self.cos.row(row)).zip(self.sin.row(row)) {
            (*low, *high) = (*low * cos - *high * sin, *high * cos + *low * sin);
        }
    }
}

impl Task<'_> {
    /// The row of the cache that holds this task's head for the sequence's `index`-th block.
    #[inline(always)]
    fn page(&self, index: usize) -> usize {
        self.blocks[index] as usize * self.job.kv_heads + self.head
    }

    fn write_cache(&self) {
        let Job { group, kv_heads, dim, qkv, keys, values, .. } = *self.job;
        let mut key = vec![0.0; dim];
        vectorized(
            #[inline(always)]
            || {
                for (row, position) in (self.first_row..).zip(self.positions.clone()) {
                    let (page, slot) = (self.page(position / BLOCK), position % BLOCK);
                    self.job.prepare(row, group * kv_heads + self.head, &mut key);
                    for (at, &value) in (slot..).step_by(BLOCK).zip(&key) {
                        // SAFETY: a step writes each position of a head once, and nothing reads it meanwhile.
                        unsafe { keys.part_mut(page, at..at + 1)[0] = value };
                    }
                    let value = &qkv.row(row)[((group + 1) * kv_heads + self.head) * dim..][..dim];
                    // SAFETY: as for the key.
                    unsafe { values.part_mut(page, slot * dim..(slot + 1) * dim) }.copy_from_slice(value);
                }
            },
        );
    }
}

impl Kernel for (&Task<'_>, &mut Vec<f32>) {
    #[inline(always)]
    fn run<V: Vector>(self) {
        let (task, scratch) = self;
        let Job { group, dim, .. } = *task.job;
        let (rows, blocks) = (task.positions.len() * group, task.positions.end.div_ceil(BLOCK));
        let width = blocks * BLOCK;
        scratch.resize(scratch.len().max(rows * (dim + width + 1)), 0.0);
        let (queries, rest) = scratch.split_at_mut(rows * dim);
        let (totals, scores) = rest.split_at_mut(rows);

        for (row, query) in queries.chunks_exact_mut(dim).enumerate() {
            task.job.prepare(task.first_row + row / group, task.head * group + row % group, query);
        }
        multiply::<V, _>(&Scores { task, queries, scores: scores.as_mut_ptr(), width }, rows, 0..blocks);
        let scale = 1.0 / (dim as f32).sqrt();
        for (row, (scores, total)) in scores.chunks_exact_mut(width).zip(totals.iter_mut()).enumerate() {
            scores[task.positions.start + row / group + 1..].fill(f32::NEG_INFINITY);
            let top = peak(scores);
            for score in scores.iter_mut() {
                *score = exp((*score - top) * scale);
            }
            *total = sum(scores);
        }
        let mixed = queries;
        multiply::<V, _>(&Mixed { task, shares: scores, mixed: mixed.as_mut_ptr(), width }, rows, 0..dim / LANES);
        for (row, (mixed, total)) in mixed.chunks_exact(dim).zip(totals).enumerate() {
            let first = (task.head * group + row % group) * dim;
            // SAFETY: each row and head of the output belongs to one task.
            let output = unsafe { task.job.output.part_mut(task.first_row + row / group, first..first + dim) };
            output.iter_mut().zip(mixed).for_each(|(output, sum)| *output = sum / *total);
        }
    }
}

struct Scores<'a> {
    task: &'a Task<'a>,
    queries: &'a [f32],
    scores: *mut f32,
    width: usize,
}

// SAFETY: a row is one query, and a panel is a whole page of keys, and the scratch has `width` scores for each row.
unsafe impl Product for Scores<'_> {
    type Weight = f32;

    #[inline(always)]
    fn segments(&self) -> usize {
        1
    }

    #[inline(always)]
    fn depth(&self, _: usize) -> usize {
        self.task.job.dim
    }

    #[inline(always)]
    fn left(&self, _: usize) -> Strided<f32> {
        (self.queries.as_ptr(), self.task.job.dim)
    }

    #[inline(always)]
    fn right(&self, _: usize, block: usize) -> Strided<f32> {
        (self.task.job.keys.row(self.task.page(block)).as_ptr(), LANES)
    }

    /// To the same page of values, which is read next.
    #[inline(always)]
    fn lookahead(&self, _: Range<usize>) -> usize {
        self.task.job.values.start.addr().wrapping_sub(self.task.job.keys.start.addr()) / size_of::<f32>()
    }

    #[inline(always)]
    fn output(&self) -> (*mut f32, usize) {
        (self.scores, self.width)
    }
}

struct Mixed<'a> {
    task: &'a Task<'a>,
    shares: &'a [f32],
    mixed: *mut f32,
    width: usize,
}

// SAFETY: a segment is at most a block of shares, and a panel is LANES columns of a page of values.
// The output has a head for each row.
unsafe impl Product for Mixed<'_> {
    type Weight = f32;

    #[inline(always)]
    fn segments(&self) -> usize {
        self.width / BLOCK
    }

    /// Slots past the sequence's end may hold anything, and zero times NaN is no zero.
    #[inline(always)]
    fn depth(&self, block: usize) -> usize {
        BLOCK.min(self.task.positions.end - block * BLOCK)
    }

    #[inline(always)]
    fn left(&self, block: usize) -> Strided<f32> {
        (self.shares.as_ptr().wrapping_add(block * BLOCK), self.width)
    }

    #[inline(always)]
    fn right(&self, block: usize, panel: usize) -> Strided<f32> {
        (self.task.job.values.row(self.task.page(block)).as_ptr().wrapping_add(panel * LANES), self.task.job.dim)
    }

    #[inline(always)]
    fn output(&self) -> (*mut f32, usize) {
        (self.mixed, self.task.job.dim)
    }
}
