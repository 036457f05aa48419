//! Matrices that are packed as a request runs, and attention in which every row sees every other.

use std::cell::RefCell;
use std::ops::Range;

use tch::Tensor;

use super::pointwise::{exp, peak, sum};
use super::pool::parallel;
use super::rows::Rows;
use super::shim::{describe, new_matrix};
use super::tile::{Product, Strided, multiply};
use super::vector::{Kernel, LANES, Vector, dispatch};

const PANELS_PER_TASK: usize = 4;
/// With this many, a head's keys, its values and the scores stay in a core's own cache.
const ROWS_PER_TASK: usize = 24;

/// Matrices of one shape, as `[matrix, panel, depth, LANES]`. The last panel of each is padded with zeros.
pub struct Panels {
    values: Tensor,
    count: usize,
    panels: usize,
    depth: usize,
}

impl Panels {
    /// `matrices` is `[count, depth, columns]`, with any strides.
    pub fn new(matrices: &Tensor) -> Self {
        let (start, &[count, depth, columns], &[per_matrix, per_step, per_column], _) = describe(matrices) else {
            panic!("matrices are [count, depth, columns]")
        };
        let [count, depth, columns, per_matrix, per_step, per_column] =
            [count, depth, columns, per_matrix, per_step, per_column].map(|size| size as usize);
        let extent = (count - 1) * per_matrix + (depth - 1) * per_step + (columns - 1) * per_column + 1;
        // SAFETY: the tensor's storage reaches from its first value to its last.
        let source = unsafe { std::slice::from_raw_parts(start, extent) };
        let panels = columns.div_ceil(LANES);
        let values = new_matrix(count * panels, depth * LANES);
        let packed = Rows::of(&values);
        parallel(count * panels, |index| {
            let (matrix, first) = (index / panels, index % panels * LANES);
            let (source, used) = (&source[matrix * per_matrix + first * per_column..], LANES.min(columns - first));
            // SAFETY: each panel belongs to one task.
            let panel = unsafe { packed.part_mut(index, 0..packed.width) };
            for (step, lanes) in panel.as_chunks_mut::<LANES>().0.iter_mut().enumerate() {
                let source = &source[step * per_step..];
                *lanes = match source.first_chunk() {
                    Some(whole) if per_column == 1 && used == LANES => *whole,
                    _ => std::array::from_fn(|lane| if lane < used { source[lane * per_column] } else { 0.0 }),
                };
            }
        });
        Self { values, count, panels, depth }
    }

    /// Each matrix takes its own run of a row's values. The products, padded to whole panels, stand side by side.
    pub fn multiply(&self, x: &Tensor) -> Tensor {
        let (x, packed, &Self { count, panels, depth, .. }) = (Rows::of(x), Rows::of(&self.values), self);
        assert_eq!(x.width, count * depth, "a product's operands do not fit");
        let product = new_matrix(x.count, count * panels * LANES);
        let (output, groups) = (Rows::of(&product), panels.div_ceil(PANELS_PER_TASK));
        parallel(count * groups, |task| {
            let (matrix, first) = (task / groups, task % groups * PANELS_PER_TASK);
            let part =
                Part::new(&packed, matrix * panels, x.at(0, matrix * depth), output.at(0, matrix * panels * LANES));
            dispatch((part, x.count, first..panels.min(first + PANELS_PER_TASK)));
        });
        product
    }
}

/// Rows times one of the matrices.
struct Part {
    left: Strided<f32>,
    right: Strided<f32>,
    output: (*mut f32, usize),
}

impl Part {
    #[inline(always)]
    fn new(packed: &Rows, first_panel: usize, left: (*mut f32, usize), output: (*mut f32, usize)) -> Self {
        Self { left: (left.0, left.1), right: (packed.row(first_panel).as_ptr(), packed.width), output }
    }
}

// SAFETY: whoever makes a part gives it rows of the matrix's depth, and an output of its panels that is no other's.
unsafe impl Product for Part {
    type Weight = f32;

    #[inline(always)]
    fn segments(&self) -> usize {
        1
    }

    #[inline(always)]
    fn depth(&self, _: usize) -> usize {
        self.right.1 / LANES
    }

    #[inline(always)]
    fn left(&self, _: usize) -> Strided<f32> {
        self.left
    }

    #[inline(always)]
    fn right(&self, _: usize, panel: usize) -> Strided<f32> {
        (self.right.0.wrapping_add(panel * self.right.1), LANES)
    }

    #[inline(always)]
    fn lookahead(&self, panels: Range<usize>) -> usize {
        panels.len() * self.right.1
    }

    #[inline(always)]
    fn output(&self) -> (*mut f32, usize) {
        self.output
    }
}

impl Kernel for (Part, usize, Range<usize>) {
    #[inline(always)]
    fn run<V: Vector>(self) {
        multiply::<V, _>(&self.0, self.1, self.2);
    }
}

struct Job<'a> {
    dim: usize,
    qkv: Rows<'a>,
    keys: Rows<'a>,
    values: Rows<'a>,
    output: Rows<'a>,
}

struct Task<'a> {
    job: &'a Job<'a>,
    head: usize,
    rows: Range<usize>,
    scores: &'a mut Vec<f32>,
}

/// `qkv` is `[rows, 3 * heads * dim]`, and `dim` a multiple of [`LANES`].
pub fn attend_to_all(qkv: &Tensor, heads: usize) -> Tensor {
    let parts = qkv.unflatten(1, [3, heads as i64, -1]).unbind(1);
    let (keys, values) = (Panels::new(&parts[1].permute([1, 2, 0])), Panels::new(&parts[2].transpose(0, 1)));
    let (rows, dim) = (values.depth, keys.depth);
    assert!(dim.is_multiple_of(LANES), "a head is whole panels");
    let mixed = new_matrix(rows, heads * dim);
    let [qkv, keys, values, output] = [qkv, &keys.values, &values.values, &mixed].map(Rows::of);
    let (job, blocks) = (Job { dim, qkv, keys, values, output }, rows.div_ceil(ROWS_PER_TASK));
    parallel(heads * blocks, |task| {
        let (head, first) = (task / blocks, task % blocks * ROWS_PER_TASK);
        let rows = first..rows.min(first + ROWS_PER_TASK);
        thread_local!(static SCORES: RefCell<Vec<f32>> = RefCell::default());
        SCORES.with_borrow_mut(|scores| dispatch(Task { job: &job, head, rows, scores }));
    });
    mixed
}

impl Kernel for Task<'_> {
    #[inline(always)]
    fn run<V: Vector>(self) {
        let Self { job: &Job { dim, qkv, keys, values, output }, head, rows, scores } = self;
        let (width, columns) = (qkv.count.next_multiple_of(LANES), head * dim..(head + 1) * dim);
        scores.resize(scores.len().max(rows.len() * width + LANES), 0.0);
        let skip = scores.as_ptr().align_offset(size_of::<[f32; LANES]>());
        let scores = &mut scores[skip..][..rows.len() * width];

        let queries = qkv.at(rows.start, columns.start);
        let part = Part::new(&keys, head * width / LANES, queries, (scores.as_mut_ptr(), width));
        multiply::<V, _>(&part, rows.len(), 0..width / LANES);
        let (scale, mut totals) = (1.0 / (dim as f32).sqrt(), [0.0; ROWS_PER_TASK]);
        for (scores, total) in scores.chunks_exact_mut(width).zip(&mut totals) {
            scores[qkv.count..].fill(f32::NEG_INFINITY);
            let top = peak(scores);
            for score in scores.iter_mut() {
                *score = exp((*score - top) * scale);
            }
            *total = sum(scores);
        }
        let mixed = output.at(rows.start, columns.start);
        let part = Part::new(&values, head * dim / LANES, (scores.as_mut_ptr(), width), mixed);
        multiply::<V, _>(&part, rows.len(), 0..dim / LANES);
        for (row, total) in rows.zip(totals) {
            // SAFETY: each row and head of the output belongs to one task.
            unsafe { output.part_mut(row, columns.clone()) }.iter_mut().for_each(|sum| *sum /= total);
        }
    }
}
