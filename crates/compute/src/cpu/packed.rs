//! Weights laid out for the CPU, and the convolution that reads them.

use std::cell::RefCell;
use std::marker::PhantomData;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use memmap2::{Advice, MmapMut, MmapRaw};
use tch::{Device, Kind, Tensor};

use super::pool::parallel;
use super::rows::{Rows, new_matrix};
use super::tile::{Product, Weight, multiply};
use super::vector::{Kernel, LANES, Vector, dispatch};
use crate::Fused;

const PANELS_PER_TASK: usize = 4;
/// About 30 µs of work: short enough to share out evenly.
const PRODUCTS_PER_TASK: usize = 1_500_000;

/// `[panel, tap, input, LANES]` in f32, or `[panel, tap, input / 2, LANES]` in pairs of bf16.
pub struct Packed {
    slab: Arc<MmapRaw>,
    offset: usize,
    paired: bool,
    /// Padded to whole panels.
    bias: Vec<f32>,
    inputs: usize,
    outputs: usize,
    taps: usize,
    dilation: usize,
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

impl Packed {
    /// `matrix` is `[outputs, taps * inputs]`.
    pub fn new(matrix: &Tensor, bias: Option<&Tensor>, taps: usize, dilation: usize) -> Self {
        let (outputs, depth) = matrix.size2().expect("weights are a matrix");
        let (outputs, inputs) = (outputs as usize, depth as usize / taps);
        let padding = (outputs.next_multiple_of(LANES) - outputs) as i64;
        let paired = matrix.kind() == Kind::BFloat16 && inputs % 2 == 0;
        let mut elements =
            if paired { matrix.contiguous() } else { matrix.to_kind(Kind::Float).contiguous() }.view_dtype(Kind::Int);
        if padding > 0 {
            elements = elements.constant_pad_nd([0, 0, 0, padding]);
        }
        let panels = elements.view([-1, LANES as i64, elements.size()[1]]).transpose(1, 2);
        let (slab, offset) = allocate(4 * panels.numel());
        // SAFETY: `allocate` gave this range to nobody else, and the view ends with this statement.
        unsafe { Tensor::from_blob(slab.as_ptr().add(offset), &[panels.numel() as i64], &[1], Kind::Int, Device::Cpu) }
            .view_as(&panels)
            .copy_(&panels);
        let mut bias = bias.map_or_else(Vec::new, |bias| Vec::try_from(bias).expect("a bias is a vector"));
        bias.resize(outputs.next_multiple_of(LANES), 0.0);
        Self { slab, offset, paired, bias, inputs, outputs, taps, dilation }
    }

    fn reach(&self) -> usize {
        (self.taps - 1) * self.dilation
    }

    pub fn convolve(&self, x: &Tensor, fused: Fused) -> Tensor {
        let (x, before) = (Rows::of(x), fused.pad.0 as usize);
        let rows = (x.count + before + fused.pad.1 as usize).checked_sub(self.reach()).expect("the input is too short");
        let plus: Vec<_> = fused.plus.iter().map(|term| Rows::of(term)).collect();
        let fits = x.width == self.inputs && plus.iter().all(|term| (term.count, term.width) == (rows, self.outputs));
        assert!(fits, "a convolution's operands do not fit");
        let output = new_matrix(rows, self.outputs);
        let job = Job { packed: self, x, before, leak: fused.leak, plus: &plus, output: Rows::of(&output) };

        let panels = self.bias.len() / LANES;
        let per_row = self.taps * self.inputs * LANES * panels.min(PANELS_PER_TASK);
        let blocks = rows.div_ceil((PRODUCTS_PER_TASK / per_row).max(36));
        let (height, groups) = (rows.div_ceil(blocks.max(1)).next_multiple_of(6), panels.div_ceil(PANELS_PER_TASK));
        let blocks = rows.div_ceil(height.max(1));
        // Neighbouring tasks share whichever operand is larger, so that it stays in one core's cache.
        let weights_are_larger = self.taps * self.outputs > rows;
        parallel(blocks * groups, |task| {
            let (block, group) =
                if weights_are_larger { (task % blocks, task / blocks) } else { (task / groups, task % groups) };
            let rows = block * height..rows.min((block + 1) * height);
            let panels = group * PANELS_PER_TASK..panels.min((group + 1) * PANELS_PER_TASK);
            thread_local!(static SCRATCH: RefCell<Vec<f32>> = RefCell::default());
            SCRATCH.with_borrow_mut(|scratch| dispatch(Task { job: &job, rows, panels, scratch }));
        });
        output
    }
}

struct Job<'a> {
    packed: &'a Packed,
    x: Rows<'a>,
    /// Rows of zeros before `x`.
    before: usize,
    leak: Option<f32>,
    plus: &'a [Rows<'a>],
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
        let Job { packed, x, before, leak, .. } = *job;
        let read = rows.start..rows.end + packed.reach();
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
        match packed.paired {
            true => multiply::<V>(
                &Taps::<u32> { job, left, first_row: rows.start, weight: PhantomData },
                rows.len(),
                panels,
            ),
            false => multiply::<V>(
                &Taps::<f32> { job, left, first_row: rows.start, weight: PhantomData },
                rows.len(),
                panels,
            ),
        }
    }
}

struct Taps<'a, W> {
    job: &'a Job<'a>,
    /// The task's padded input rows, and their stride.
    left: (*const f32, usize),
    first_row: usize,
    weight: PhantomData<W>,
}

impl<W: Weight> Taps<'_, W> {
    #[inline(always)]
    fn tap_elements(&self) -> usize {
        self.job.packed.inputs / W::DEPTH * LANES
    }
}

// SAFETY: `left` covers the task's rows and the convolution's reach, and `Packed::new` laid out every panel's taps.
unsafe impl<W: Weight> Product for Taps<'_, W> {
    type Weight = W;

    #[inline(always)]
    fn segments(&self) -> usize {
        self.job.packed.taps
    }

    #[inline(always)]
    fn depth(&self, _: usize) -> usize {
        self.job.packed.inputs
    }

    #[inline(always)]
    fn left(&self, tap: usize) -> (*const f32, usize) {
        (self.left.0.wrapping_add(tap * self.job.packed.dilation * self.left.1), self.left.1)
    }

    #[inline(always)]
    fn right(&self, tap: usize, panel: usize) -> (*const W, usize) {
        let Packed { slab, offset, taps, .. } = self.job.packed;
        (
            slab.as_ptr().wrapping_add(*offset).cast::<W>().wrapping_add((panel * taps + tap) * self.tap_elements()),
            LANES,
        )
    }

    #[inline(always)]
    fn lookahead(&self, panels: usize) -> usize {
        panels * self.job.packed.taps * self.tap_elements()
    }

    #[inline(always)]
    fn finish(&self, row: usize, panel: usize, sums: [f32; LANES]) {
        let (row, first) = (self.first_row + row, panel * LANES);
        match self.job.packed.outputs - first {
            LANES.. => self.job.store(row, first, sums, LANES),
            width => self.job.store_part(row, first, sums, width),
        }
    }
}

impl Job<'_> {
    /// With a constant `width` this is a few vector instructions.
    #[inline(always)]
    fn store(&self, row: usize, first: usize, mut sums: [f32; LANES], width: usize) {
        let columns = first..first + width;
        sums.iter_mut().zip(&self.packed.bias[columns.clone()]).for_each(|(sum, bias)| *sum += bias);
        for term in self.plus {
            sums.iter_mut().zip(&term.row(row)[columns.clone()]).for_each(|(sum, term)| *sum += term);
        }
        // SAFETY: each row and panel belongs to one task.
        unsafe { self.output.part_mut(row, columns) }.copy_from_slice(&sums[..width]);
    }

    #[inline(never)]
    fn store_part(&self, row: usize, first: usize, sums: [f32; LANES], width: usize) {
        self.store(row, first, sums, width);
    }
}
