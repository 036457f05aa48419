//! The paged cache of keys and values, and where a step's rows lie in it.

use std::ops::Range;

use anyhow::{Context, Result};
use tch::{Device, Tensor};

use crate::graphs::bucket;
use crate::{Heads, Inputs, Placement, cuda};

/// The positions in a block of the cache.
pub const BLOCK: usize = 16;

/// The most sequences in a step whose graphs are captured before the first request.
const WARM_OUTPUTS: usize = 128;

pub struct KvCache {
    pub(crate) layers: Vec<LayerCache>,
    blocks: usize,
    heads: Heads,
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
        Ok(Self { layers: memory.unbind(0).into_iter().map(layer).collect(), blocks, heads })
    }

    pub fn blocks(&self) -> usize {
        self.blocks
    }

    fn device(&self) -> Device {
        self.layers[0].keys.device()
    }

    /// The most rows of a step that a graph replays. Only the tiled kernel keeps up with ATen on long prompts.
    fn graph_rows(&self) -> usize {
        match self.device() {
            Device::Cuda(_) if cuda::has_tiled_attention(self.heads, self.layers[0].keys.kind()) => {
                Layout::MAX_GRAPH_ROWS
            }
            Device::Cuda(_) => 256,
            _ => 0,
        }
    }

    /// The steps that a model should run once before it serves: on CUDA each graph's. The largest comes first, so that
    /// the others fit in its memory. Their spans share a block, since nothing reads what they give.
    pub fn warm_up_steps(&self) -> Vec<Vec<Span>> {
        let spread = |rows: usize| {
            let count = rows.min(WARM_OUTPUTS);
            (0..count).map(|index| Span::first((rows + index) / count)).collect()
        };
        match self.graph_rows() {
            0 => [BLOCK, 1].map(|rows| vec![Span::first(rows)]).into(),
            most => (1..=most).rev().filter(|&rows| bucket(rows) == rows).map(spread).collect(),
        }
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
    /// i32: each row's position; where each row's blocks start in this tensor; the first row of each tile, padded with
    /// the count of rows to one more than that count; then the blocks. A tile is a few rows of one span.
    pub(crate) index: Tensor,
    rows: usize,
    /// i64: the last row of each span that completes, then padding. None if that is every row.
    last_rows: Option<Tensor>,
    outputs: usize,
    /// i32, `[2, 1]`: the rows that are no padding, and a count to which each layer adds the experts that they visit.
    pub(crate) tally: Tensor,
    /// No span has more blocks, here or in a replay.
    pub(crate) most_blocks: usize,
    /// Whether the device reads the layout from `index` alone, so that a graph can replay the step.
    pub(crate) replayable: bool,
}

impl Layout {
    pub const MAX_GRAPH_ROWS: usize = 2048;

    pub fn new(mut spans: Vec<Span>, cache: &KvCache) -> Self {
        for Span { positions, blocks, .. } in &spans {
            let fits =
                positions.end <= blocks.len() * BLOCK && blocks.iter().all(|&block| (block as usize) < cache.blocks);
            assert!(fits && !positions.is_empty(), "a span lies outside the cache");
        }
        let used: usize = spans.iter().map(|span| span.positions.len()).sum();
        let replayable = used <= cache.graph_rows();
        let rows = if replayable { bucket(used) } else { used };
        spans.extend((used..rows).map(|_| Span {
            positions: 0..1,
            blocks: vec![cache.blocks as u32],
            completes: false,
        }));

        let mut layout = Self::of(spans, used, cache, replayable);
        // The draws are a graph of their own, whether or not the rows are one.
        if cache.device().is_cuda() && layout.outputs > 0 {
            layout.outputs = bucket(layout.outputs);
        }
        let listed = if replayable { rows } else { layout.outputs } as i64;
        layout.last_rows = layout.last_rows.map(|list| list.constant_pad_nd([0, listed - list.size()[0]]));
        layout
    }

    /// The same positions of `batch` sequences that share the cache evenly. It is on the device, with no padding,
    /// so it can be a constant inside a graph.
    pub fn lockstep(batch: usize, positions: Range<usize>, cache: &KvCache) -> Self {
        let (each, rows, device) = (cache.blocks / batch, batch * positions.len(), cache.device());
        assert!(positions.end <= each * BLOCK && !positions.is_empty(), "a span lies outside the cache");
        let span = |at| {
            let blocks = (at * each..(at + 1) * each).map(|block| block as u32).collect();
            Span { positions: positions.clone(), blocks, completes: true }
        };
        let mut layout =
            Self { most_blocks: each, ..Self::of((0..batch).map(span).collect(), rows, cache, device.is_cuda()) };
        layout.last_rows.take_if(|_| rows == batch);
        layout.tensors().into_iter().for_each(|tensor| *tensor = tensor.to(device));
        layout
    }

    fn of(spans: Vec<Span>, used: usize, cache: &KvCache, replayable: bool) -> Self {
        let rows = spans.iter().map(|span| span.positions.len()).sum();
        let tile_rows = (16 / (cache.heads.query / cache.heads.kv) as usize).max(1);
        let (mut index, mut last_rows, mut row, mut tile) = (vec![rows as i32; 3 * rows + 1], Vec::new(), 0, 0);
        for span in &spans {
            for (offset, position) in span.positions.clone().enumerate() {
                (index[row], index[rows + row]) = (position as i32, index.len() as i32);
                if offset % tile_rows == 0 {
                    index[2 * rows + tile] = row as i32;
                    tile += 1;
                }
                row += 1;
            }
            index.extend(span.blocks.iter().map(|&block| block as i32));
            last_rows.extend(span.completes.then_some(row as i64 - 1));
        }
        Self {
            spans,
            index: Tensor::from_slice(&index),
            rows,
            outputs: last_rows.len(),
            last_rows: Some(Tensor::from_slice(&last_rows)),
            tally: Tensor::from_slice(&[used as i32, 0]).view([2, 1]),
            most_blocks: cache.blocks,
            replayable,
        }
    }

    pub fn rows(&self) -> usize {
        self.rows
    }

    /// How many sequences draw from the step, on CUDA padded to a bucket.
    pub fn outputs(&self) -> usize {
        self.outputs
    }

    /// The rows of `x` that give the step's output. On CUDA, any number of padding rows follow them.
    pub fn output_rows(&self, x: &Tensor) -> Tensor {
        self.last_rows.as_ref().map_or_else(|| x.shallow_clone(), |rows| x.index_select(0, rows))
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
        [&mut self.index, &mut self.tally].into_iter().chain(&mut self.last_rows).collect()
    }

    fn replayable(&self) -> bool {
        self.replayable
    }
}
