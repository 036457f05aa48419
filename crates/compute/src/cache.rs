//! The paged cache of keys and values, and where a step's rows lie in it.

use std::ops::Range;

use anyhow::{Context, Result};
use tch::{Device, Tensor};

use crate::graphs::{bucket, padded};
use crate::{Heads, Inputs, Placement};

/// The positions in a block of the cache.
pub const BLOCK: usize = 16;

pub struct KvCache {
    pub(crate) layers: Vec<LayerCache>,
    blocks: usize,
}

/// Both are `[blocks, kv heads, BLOCK, dim]`. On the CPU the keys are stored with their last two axes swapped,
/// so that one vector holds a dimension of all of a block's positions.
pub(crate) struct LayerCache {
    pub keys: Tensor,
    pub values: Tensor,
}

impl KvCache {
    /// On the CPU, memory is taken only as blocks are first written.
    pub fn new(layers: usize, heads: Heads, tokens: usize, placement: Placement) -> Result<Self> {
        let blocks = tokens.div_ceil(BLOCK);
        // One more block takes the writes of padding rows.
        let shape = [layers as i64, 2, blocks as i64 + 1, heads.kv, BLOCK as i64, heads.dim];
        let memory = Tensor::f_empty(shape, placement.options()).with_context(|| {
            let bytes = shape.iter().product::<i64>() * placement.kind().elt_size_in_bytes() as i64;
            format!("a cache of {tokens} tokens needs {bytes} bytes; lower `cache_tokens`")
        })?;
        if memory.device() == Device::Cpu {
            crate::cpu::Rows::pages(&memory, BLOCK).prefer_huge_pages();
        }
        let layer = |pair: Tensor| {
            let swapped = pair.get(0).view([-1, heads.kv, heads.dim, BLOCK as i64]).transpose(2, 3);
            LayerCache {
                keys: if placement.device == Device::Cpu { swapped } else { pair.get(0) },
                values: pair.get(1),
            }
        };
        Ok(Self { layers: memory.unbind(0).into_iter().map(layer).collect(), blocks })
    }

    pub fn blocks(&self) -> usize {
        self.blocks
    }

    /// The sizes of step that a model should run once before it serves: on CUDA each graph's, and one past them.
    pub fn warm_up_sizes(&self) -> Vec<usize> {
        let largest = if self.layers[0].keys.device().is_cuda() { 2 * Layout::MAX_GRAPH_ROWS } else { BLOCK };
        (0..=largest.ilog2()).map(|power| (1 << power).min(self.blocks * BLOCK)).collect()
    }
}

/// The positions of one sequence that a step computes, and the blocks that hold all of the sequence.
#[derive(Clone, Debug, PartialEq)]
pub struct Span {
    pub positions: Range<usize>,
    pub blocks: Vec<u32>,
    /// Whether the span reaches the end of its sequence, so that its last row gives an output.
    pub completes: bool,
}

impl Span {
    /// The first rows of an empty cache.
    pub fn first(rows: usize) -> Self {
        Self { positions: 0..rows, blocks: (0..rows.div_ceil(BLOCK) as u32).collect(), completes: true }
    }

    /// Where a position of this sequence lies among all those of the cache.
    pub fn slot(&self, position: usize) -> i64 {
        (self.blocks[position / BLOCK] as usize * BLOCK + position % BLOCK) as i64
    }
}

/// A step's rows: its spans end to end, then on CUDA padding up to a bucket's size.
pub struct Layout {
    pub(crate) spans: Vec<Span>,
    /// i32: each row's position, then where each row's blocks start in this tensor, then the blocks.
    pub(crate) index: Tensor,
    rows: usize,
    /// i32: the last row of each span that completes, then padding.
    pub(crate) last_rows: Tensor,
    /// Whether the device reads the layout from `index` alone, so that a graph can replay the step.
    pub(crate) replayable: bool,
}

impl Layout {
    /// Larger steps are long enough to hide their launches.
    pub const MAX_GRAPH_ROWS: usize = 256;

    pub fn new(mut spans: Vec<Span>, cache: &KvCache) -> Self {
        for Span { positions, blocks, .. } in &spans {
            let fits =
                positions.end <= blocks.len() * BLOCK && blocks.iter().all(|&block| (block as usize) < cache.blocks);
            assert!(fits && !positions.is_empty(), "a span lies outside the cache");
        }
        let used: usize = spans.iter().map(|span| span.positions.len()).sum();
        let replayable = cache.layers[0].keys.device().is_cuda() && used <= Self::MAX_GRAPH_ROWS;
        let rows = if replayable { bucket(used) } else { used };
        spans.extend((used..rows).map(|_| Span {
            positions: 0..1,
            blocks: vec![cache.blocks as u32],
            completes: false,
        }));

        let (mut index, mut last_rows) = Self::index(&spans, rows);
        if replayable {
            index = padded(index, rows);
            last_rows.resize(rows, 0);
        }
        Self { spans, index: Tensor::from_slice(&index), rows, last_rows: Tensor::from_slice(&last_rows), replayable }
    }

    /// The same positions of `batch` sequences that share the cache evenly. It is on the device, with no padding,
    /// so it can be a constant inside a graph.
    pub fn lockstep(batch: usize, positions: Range<usize>, cache: &KvCache) -> Self {
        let (each, rows, device) = (cache.blocks / batch, batch * positions.len(), cache.layers[0].keys.device());
        assert!(positions.end <= each * BLOCK && !positions.is_empty(), "a span lies outside the cache");
        let span = |at| {
            let blocks = (at * each..(at + 1) * each).map(|block| block as u32).collect();
            Span { positions: positions.clone(), blocks, completes: true }
        };
        let spans: Vec<_> = (0..batch).map(span).collect();
        let (index, last_rows) = Self::index(&spans, rows);
        let [index, last_rows] = [index, last_rows].map(|list| Tensor::from_slice(&list).to(device));
        Self { spans, index, rows, last_rows, replayable: device.is_cuda() }
    }

    fn index(spans: &[Span], rows: usize) -> (Vec<i32>, Vec<i32>) {
        let (mut index, mut last_rows, mut row) = (vec![0; 2 * rows], Vec::new(), 0);
        for span in spans {
            for position in span.positions.clone() {
                (index[row], index[rows + row]) = (position as i32, index.len() as i32);
                row += 1;
            }
            index.extend(span.blocks.iter().map(|&block| block as i32));
            last_rows.extend(span.completes.then_some(row as i32 - 1));
        }
        (index, last_rows)
    }

    pub fn rows(&self) -> usize {
        self.rows
    }

    /// The rows of the step's output, padding included.
    pub fn outputs(&self) -> usize {
        self.last_rows.numel()
    }

    /// The rows of `x` that give the step's output.
    pub fn output_rows(&self, x: &Tensor) -> Tensor {
        x.index_select(0, &self.last_rows)
    }

    /// Spreads a value for each row that is no padding over all the rows.
    pub fn pad_rows(&self, mut values: Vec<i64>) -> Tensor {
        values.resize(self.rows, 0);
        Tensor::from_slice(&values)
    }

    pub fn positions(&self) -> Tensor {
        self.index.narrow(0, 0, self.rows as i64)
    }

    /// Each span, with the row at which it starts.
    pub(crate) fn placed_spans(&self) -> impl Iterator<Item = (usize, &Span)> {
        self.spans.iter().scan(0, |row, span| Some((std::mem::replace(row, *row + span.positions.len()), span)))
    }
}

impl Inputs for Layout {
    fn tensors(&mut self) -> Vec<&mut Tensor> {
        vec![&mut self.index, &mut self.last_rows]
    }

    fn replayable(&self) -> bool {
        self.replayable
    }
}
