//! Weights laid out for the CPU, and the convolution that reads them.

use std::cell::RefCell;
use std::marker::PhantomData;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use memmap2::{Advice, MmapMut, MmapRaw};
use tch::{Device, Kind, Tensor};

use super::dozens::{self, Dozens, Outlier};
use super::pool::{parallel, threads};
use super::rows::Rows;
use super::shim::new_matrix;
use super::tile::{Product, Strided, Weight, multiply};
use super::vector::{Kernel, LANES, Vector, dispatch, is_wide};
use crate::Fused;

const PANELS_PER_TASK: usize = 4;
/// About 30 µs of work: short enough to share out evenly.
const PRODUCTS_PER_TASK: usize = 1_500_000;

/// A panel is `[tap, input, LANES]` in f32, `[tap, input / 2, LANES]` in pairs of 16 bits, or in dozens. Panels are dealt
/// out into as many runs as a task has panels, so that task after task reads the same few long streams of memory.
struct Matrix {
    slab: Arc<MmapRaw>,
    offset: usize,
    element: Element,
    panels_per_run: usize,
    inputs: usize,
    taps: usize,
    dilation: usize,
}

enum Element {
    Float,
    Bf16Pair,
    HalfPair,
    /// With the outliers of each panel.
    Dozens(Vec<Vec<Outlier>>),
}

/// Many f32 checkpoints were trained in f16. In that form they lose nothing, and take half the time to read.
fn narrowed(matrix: &Tensor) -> Option<Tensor> {
    let exact = |part: &Tensor| Some(part.to_kind(Kind::Half)).filter(|halves| halves.to_kind(Kind::Float).equal(part));
    // Each part stays in the cache, and most matrices fail at the first.
    let parts = matrix.to_kind(Kind::Float).split(LANES as i64 * 4, 0);
    Some(Tensor::cat(&parts.iter().map(exact).collect::<Option<Vec<_>>>()?, 0))
}

pub struct Packed {
    matrix: Matrix,
    /// Padded to whole panels, as the matrix is.
    bias: Option<Tensor>,
    outputs: usize,
}

/// Decoding streams every weight once a token, so they share huge pages, in the order that they were loaded.
fn allocate(bytes: usize) -> (Arc<MmapRaw>, usize) {
    static CURRENT: Mutex<Option<(Arc<MmapRaw>, usize)>> = Mutex::new(None);
    let mut current = CURRENT.lock().expect("no holder panics");
    current.take_if(|(slab, used)| *used + bytes > slab.len());
    let (slab, used) = current.get_or_insert_with(|| {
        let slab = MmapMut::map_anon(bytes.max(64 << 20)).expect("there is memory for the weights");
        // Without huge pages it is only slower.
        let _ = slab.advise(Advice::HugePage);
        (Arc::new(slab.into()), 0)
    });
    *used += bytes;
    (slab.clone(), *used - bytes)
}

type Layout = (Element, Arc<MmapRaw>, usize);

fn in_whole_words(matrix: &Tensor, inputs: usize, panels_per_run: usize, padding: i64) -> Layout {
    let (element, mut elements) = match matrix.kind() {
        Kind::BFloat16 if inputs.is_multiple_of(2) => (Element::Bf16Pair, matrix.contiguous().view_dtype(Kind::Int)),
        _ if inputs.is_multiple_of(2)
            && let Some(halves) = narrowed(matrix) =>
        {
            (Element::HalfPair, halves)
        }
        _ => (Element::Float, matrix.to_kind(Kind::Float).contiguous()),
    };
    if padding > 0 {
        elements = elements.constant_pad_nd([0, 0, 0, padding]);
    }
    let panels = elements.reshape([panels_per_run as i64, -1, LANES as i64, elements.size()[1]]).permute([1, 0, 3, 2]);
    let (slab, offset) = allocate(panels.kind().elt_size_in_bytes() * panels.numel());
    // SAFETY: `allocate` gave this range to nobody else, and the view ends with this statement.
    unsafe { Tensor::from_blob(slab.as_ptr().add(offset), &[panels.numel() as i64], &[1], panels.kind(), Device::Cpu) }
        .view_as(&panels)
        .copy_(&panels);
    (element, slab, offset)
}

fn in_dozens(matrix: &Tensor, taps: usize, panels_per_run: usize) -> Option<Layout> {
    let inputs = matrix.size()[1] as usize;
    let fits = is_wide() && matrix.kind() == Kind::BFloat16 && taps == 1 && inputs.is_multiple_of(Dozens::DEPTH);
    let pairs = fits.then(|| matrix.contiguous().view_dtype(Kind::Int))?;
    // SAFETY: the tensor is contiguous, holds so many words, and outlives the slice.
    let pairs = unsafe { std::slice::from_raw_parts(pairs.data_ptr().cast::<u32>(), pairs.numel()) };
    let words = dozens::suits(pairs).then_some(3 * LANES * inputs / Dozens::DEPTH)?;
    let (slab, offset) = allocate(4 * words * panels_per_run * PANELS_PER_TASK);
    let pack = |(panel, rows): (usize, &[u32])| {
        // SAFETY: `allocate` gave this range to nobody else, and each panel has its own part of it.
        let place = unsafe {
            let start = slab.as_mut_ptr().add(offset).cast::<u32>();
            std::slice::from_raw_parts_mut(start.add(slot(panel, panels_per_run) * words), words)
        };
        dozens::pack(rows.chunks(inputs / 2), panel * LANES, place)
    };
    Some((Element::Dozens(pairs.chunks(LANES * inputs / 2).enumerate().map(pack).collect()), slab, offset))
}

/// How many panels lie before this one in memory.
#[inline(always)]
fn slot(panel: usize, panels_per_run: usize) -> usize {
    panel % PANELS_PER_TASK * panels_per_run + panel / PANELS_PER_TASK
}

impl Packed {
    /// `matrix` is `[outputs, taps * inputs]`.
    pub fn new(matrix: &Tensor, bias: Option<&Tensor>, taps: usize, dilation: usize) -> Self {
        let (outputs, depth) = matrix.size2().expect("weights are a matrix");
        let (outputs, inputs) = (outputs as usize, depth as usize / taps);
        let panels_per_run = outputs.div_ceil(LANES * PANELS_PER_TASK);
        let padding = (panels_per_run * PANELS_PER_TASK * LANES - outputs) as i64;
        let (element, slab, offset) = in_dozens(matrix, taps, panels_per_run)
            .unwrap_or_else(|| in_whole_words(matrix, inputs, panels_per_run, padding));
        let bias = bias.map(|bias| bias.to_kind(Kind::Float).constant_pad_nd([0, padding]));
        Self { matrix: Matrix { slab, offset, element, panels_per_run, inputs, taps, dilation }, bias, outputs }
    }

    pub fn convolve(&self, x: &Tensor, fused: Fused) -> Tensor {
        let Matrix { inputs, taps, dilation, .. } = self.matrix;
        let (x, before, reach) = (Rows::of(x), fused.pad.0 as usize, (taps - 1) * dilation);
        let rows = (x.count + before + fused.pad.1 as usize).checked_sub(reach).expect("the input is too short");
        let plus = fused.plus.iter().map(|term| Rows::of(term));
        let fits = x.width == inputs && plus.clone().all(|term| (term.count, term.width) == (rows, self.outputs));
        assert!(fits, "a convolution's operands do not fit");
        // Tiles read and write whole panels, so a ragged output is trimmed, and gets its terms, afterwards.
        let (panels, ragged) = (self.outputs.div_ceil(LANES), !self.outputs.is_multiple_of(LANES));
        let bias = self.bias.iter().map(|bias| Rows::of(bias).repeated());
        let (output, terms) = (new_matrix(rows, panels * LANES), bias.chain(plus.filter(|_| !ragged)).collect());
        let job = Job { matrix: &self.matrix, x, before, reach, leak: fused.leak, terms, output: Rows::of(&output) };

        let per_row = taps * inputs * LANES * panels.min(PANELS_PER_TASK);
        let blocks = rows.div_ceil((PRODUCTS_PER_TASK / per_row).max(36));
        let height = rows.div_ceil(blocks.max(1)).next_multiple_of(12);
        let blocks = rows.div_ceil(height.max(1));
        // One block of rows makes few tasks, so every thread gets the same number, each of whole pairs of panels.
        let (pairs, share) = (panels.div_ceil(2), if blocks == 1 { threads() } else { 1 });
        let groups = panels.div_ceil(PANELS_PER_TASK).next_multiple_of(share).min(pairs);
        let border = |group: usize| panels.min(2 * (group * pairs).div_ceil(groups));
        // Neighbouring tasks share whichever operand is larger, so that it stays in one core's cache.
        let weights_are_larger = taps * self.outputs > rows;
        parallel(blocks * groups, |task| {
            let (block, group) =
                if weights_are_larger { (task % blocks, task / blocks) } else { (task / groups, task % groups) };
            let rows = block * height..rows.min((block + 1) * height);
            let panels = border(group)..border(group + 1);
            thread_local!(static SCRATCH: RefCell<Vec<f32>> = RefCell::default());
            SCRATCH.with_borrow_mut(|scratch| dispatch(Task { job: &job, rows, panels, scratch }));
        });
        match ragged {
            true => {
                fused.plus.iter().fold(output.narrow(1, 0, self.outputs as i64).contiguous(), |sum, &term| sum + term)
            }
            false => output,
        }
    }
}

struct Job<'a> {
    matrix: &'a Matrix,
    x: Rows<'a>,
    /// Rows of zeros before `x`.
    before: usize,
    reach: usize,
    leak: Option<f32>,
    terms: Vec<Rows<'a>>,
    output: Rows<'a>,
}

struct Task<'a> {
    job: &'a Job<'a>,
    rows: Range<usize>,
    panels: Range<usize>,
    scratch: &'a mut Vec<f32>,
}

impl Kernel for Task<'_> {
    #[inline(always)]
    fn run<V: Vector>(self) {
        let Self { job, rows, panels, scratch } = self;
        let Job { matrix, x, before, reach, leak, .. } = *job;
        let read = rows.start..rows.end + reach;
        let left = if leak.is_none() && read.start >= before && read.end <= before + x.count {
            (x.row(read.start - before).as_ptr(), x.stride)
        } else {
            scratch.resize(scratch.len().max(read.len() * x.width), 0.0);
            let slope = leak.unwrap_or(1.0);
            for (row, copy) in read.zip(scratch.chunks_exact_mut(x.width)) {
                match row.checked_sub(before).filter(|&row| row < x.count) {
                    Some(row) => copy
                        .iter_mut()
                        .zip(x.row(row))
                        .for_each(|(to, &x)| *to = if x * slope > x { x * slope } else { x }),
                    None => copy.fill(0.0),
                }
            }
            (scratch.as_ptr(), x.width)
        };
        match &matrix.element {
            Element::Float => multiply::<V, _>(&Taps::<f32>::new(job, left, rows.start), rows.len(), panels),
            Element::Bf16Pair => multiply::<V, _>(&Taps::<u32>::new(job, left, rows.start), rows.len(), panels),
            Element::HalfPair => multiply::<V, _>(&Taps::<[u16; 2]>::new(job, left, rows.start), rows.len(), panels),
            Element::Dozens(outliers) => {
                multiply::<V, _>(&Taps::<Dozens>::new(job, left, rows.start), rows.len(), panels.clone());
                for &Outlier { output, input, rest } in outliers[panels].iter().flatten() {
                    for row in 0..rows.len() {
                        // SAFETY: `left` covers the task's rows, and these outputs are the task's own.
                        unsafe {
                            let sum = job.output.start.add((rows.start + row) * job.output.stride + output as usize);
                            *sum += rest * *left.0.add(row * left.1 + input as usize);
                        }
                    }
                }
            }
        }
    }
}

struct Taps<'a, W> {
    job: &'a Job<'a>,
    /// The task's padded input rows.
    left: Strided<f32>,
    first_row: usize,
    weight: PhantomData<W>,
}

impl<'a, W: Weight> Taps<'a, W> {
    #[inline(always)]
    fn new(job: &'a Job<'a>, left: Strided<f32>, first_row: usize) -> Self {
        Self { job, left, first_row, weight: PhantomData }
    }

    #[inline(always)]
    fn tap_elements(&self) -> usize {
        self.job.matrix.inputs / W::DEPTH * LANES
    }

    /// In elements.
    #[inline(always)]
    fn panel_start(&self, panel: usize) -> usize {
        let Matrix { panels_per_run, taps, .. } = self.job.matrix;
        slot(panel, *panels_per_run) * taps * self.tap_elements()
    }
}

// SAFETY: `left` covers the task's rows and the convolution's reach, and `Packed::new` laid out every panel's taps.
unsafe impl<W: Weight> Product for Taps<'_, W> {
    type Weight = W;

    #[inline(always)]
    fn segments(&self) -> usize {
        self.job.matrix.taps
    }

    #[inline(always)]
    fn depth(&self, _: usize) -> usize {
        self.job.matrix.inputs
    }

    #[inline(always)]
    fn left(&self, tap: usize) -> Strided<f32> {
        (self.left.0.wrapping_add(tap * self.job.matrix.dilation * self.left.1), self.left.1)
    }

    #[inline(always)]
    fn right(&self, tap: usize, panel: usize) -> Strided<W> {
        let Matrix { slab, offset, .. } = self.job.matrix;
        (
            slab.as_ptr()
                .wrapping_add(*offset)
                .cast::<W>()
                .wrapping_add(self.panel_start(panel) + tap * self.tap_elements()),
            LANES,
        )
    }

    #[inline(always)]
    fn lookahead(&self, panels: Range<usize>) -> usize {
        self.panel_start(panels.end).wrapping_sub(self.panel_start(panels.start))
    }

    #[inline(always)]
    fn output(&self) -> (*mut f32, usize) {
        let Rows { start, stride, .. } = self.job.output;
        (start.wrapping_add(self.first_row * stride), stride)
    }

    #[inline(always)]
    fn terms(&self) -> usize {
        self.job.terms.len()
    }

    #[inline(always)]
    fn term(&self, index: usize) -> Strided<f32> {
        let Rows { start, stride, .. } = self.job.terms[index];
        (start.wrapping_add(self.first_row * stride), stride)
    }
}
