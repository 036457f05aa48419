//! The one matrix product behind linear layers, convolutions and attention.
//!
//! The right operand comes in panels of [`LANES`] columns. Each output is one chain of multiply-adds in depth order,
//! so its bits do not depend on the tile that it falls in.

use std::ops::Range;

use super::vector::{LANES, Vector};

/// An element of the right operand.
pub trait Weight: Copy {
    /// The steps in depth that one element holds.
    const DEPTH: usize;

    fn load<V: Vector>(lanes: &[Self; LANES], step: usize) -> V;
}

impl Weight for f32 {
    const DEPTH: usize = 1;

    #[inline(always)]
    fn load<V: Vector>(lanes: &[Self; LANES], _: usize) -> V {
        V::load(lanes)
    }
}

/// Two bf16 values, of neighbouring depths.
impl Weight for u32 {
    const DEPTH: usize = 2;

    #[inline(always)]
    fn load<V: Vector>(lanes: &[Self; LANES], step: usize) -> V {
        V::widen(lanes, step == 1)
    }
}

/// A sum of products, each over one segment of the depth: a convolution's tap, or a block of the cache.
///
/// # Safety
/// For every row and panel passed to [`multiply`], the pointers and strides must describe readable memory.
pub unsafe trait Product {
    type Weight: Weight;

    fn segments(&self) -> usize;
    fn depth(&self, segment: usize) -> usize;
    /// The segment's part of the first row, and the distance between rows.
    fn left(&self, segment: usize) -> (*const f32, usize);
    /// The segment's part of a panel, and the distance between its elements in depth.
    fn right(&self, segment: usize, panel: usize) -> (*const Self::Weight, usize);
    /// How far ahead of the right operand to prefetch, in elements, while working on this many panels.
    fn lookahead(&self, _panels: usize) -> usize {
        0
    }
    fn finish(&self, row: usize, panel: usize, sums: [f32; LANES]);
}

#[inline(always)]
pub fn multiply<V: Vector>(product: &impl Product, rows: usize, mut panels: Range<usize>) {
    // Even tiles: a short last one would leave the multipliers waiting on each other.
    let tiles = rows.div_ceil(V::SUMS.min(6));
    let tallest = rows.div_ceil(tiles.max(1));
    while !panels.is_empty() {
        let fits = |&width: &usize| width <= panels.len() && fits::<V>(tallest, width);
        let width = [4, 2].into_iter().find(fits).unwrap_or(1);
        let mut row = 0;
        for tile in 0..tiles {
            let height = rows / tiles + usize::from(tile < rows % tiles);
            match width {
                4 => any_height::<V, 4>(product, row, height, panels.start),
                2 => any_height::<V, 2>(product, row, height, panels.start),
                _ => any_height::<V, 1>(product, row, height, panels.start),
            }
            row += height;
        }
        panels.start += width;
    }
}

/// A wider tile also needs more registers for its weights.
const fn fits<V: Vector>(height: usize, width: usize) -> bool {
    height * width <= if width == 1 || V::SUMS > 6 { V::SUMS } else { 4 }
}

#[inline(always)]
fn any_height<V: Vector, const WIDTH: usize>(product: &impl Product, row: usize, height: usize, panel: usize) {
    match height {
        1 => tile::<V, _, 1, WIDTH>(product, row, panel),
        2 if const { fits::<V>(2, WIDTH) } => tile::<V, _, 2, WIDTH>(product, row, panel),
        3 if const { fits::<V>(3, WIDTH) } => tile::<V, _, 3, WIDTH>(product, row, panel),
        4 if const { fits::<V>(4, WIDTH) } => tile::<V, _, 4, WIDTH>(product, row, panel),
        5 if const { fits::<V>(5, WIDTH) } => tile::<V, _, 5, WIDTH>(product, row, panel),
        6 if const { fits::<V>(6, WIDTH) } => tile::<V, _, 6, WIDTH>(product, row, panel),
        _ => unreachable!("`multiply` makes only tiles that fit"),
    }
}

#[inline(always)]
fn tile<V: Vector, P: Product, const HEIGHT: usize, const WIDTH: usize>(
    product: &P,
    first_row: usize,
    first_panel: usize,
) {
    let mut sums = [[V::splat(0.0); WIDTH]; HEIGHT];
    let lookahead = product.lookahead(WIDTH);
    for segment in 0..product.segments() {
        let (left, row_stride) = product.left(segment);
        let rows: [_; HEIGHT] = std::array::from_fn(|row| left.wrapping_add((first_row + row) * row_stride));
        let panels: [_; WIDTH] = std::array::from_fn(|panel| product.right(segment, first_panel + panel));
        for element in 0..product.depth(segment) / P::Weight::DEPTH {
            let elements = panels.map(|(panel, stride)| panel.wrapping_add(element * stride));
            elements.iter().for_each(|element| prefetch(element.wrapping_add(lookahead)));
            for step in 0..P::Weight::DEPTH {
                let mut weights = [V::splat(0.0); WIDTH];
                for (weight, element) in weights.iter_mut().zip(elements) {
                    // SAFETY: the product vouches for its panels.
                    *weight = P::Weight::load(unsafe { &*element.cast() }, step);
                }
                for (sums, row) in sums.iter_mut().zip(rows) {
                    // SAFETY: the product vouches for its rows.
                    let value = V::splat(unsafe { *row.add(element * P::Weight::DEPTH + step) });
                    for (sum, weight) in sums.iter_mut().zip(weights) {
                        *sum = value.mul_add(weight, *sum);
                    }
                }
            }
        }
    }
    for (row, sums) in sums.into_iter().enumerate() {
        for (panel, sum) in sums.into_iter().enumerate() {
            product.finish(first_row + row, first_panel + panel, sum.lanes());
        }
    }
}

#[inline(always)]
fn prefetch<T>(_address: *const T) {
    // SAFETY: a prefetch never faults, and SSE is part of x86-64.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::x86_64::_mm_prefetch(_address.cast(), std::arch::x86_64::_MM_HINT_T1);
    }
}
