//! The one matrix product behind linear layers, convolutions and attention.
//!
//! The right operand comes in panels of [`LANES`] columns. Each output is one chain of multiply-adds in depth order,
//! so its bits do not depend on the tile that it falls in.

use std::ops::Range;

use super::vector::{LANES, Pairs, Vector};

/// Where a matrix starts, and the elements from one of its rows to the next.
pub type Strided<T> = (*const T, usize);

/// An element of the right operand.
pub trait Weight: Copy {
    /// The steps in depth that one element holds.
    const DEPTH: usize;
    /// [`LANES`] elements.
    type Lanes;

    fn load<V: Vector>(lanes: &Self::Lanes, step: usize) -> V;
}

impl Weight for f32 {
    const DEPTH: usize = 1;
    type Lanes = [f32; LANES];

    #[inline(always)]
    fn load<V: Vector>(lanes: &Self::Lanes, _: usize) -> V {
        V::load(lanes)
    }
}

/// Two bf16 values, of neighbouring depths.
impl Weight for u32 {
    const DEPTH: usize = 2;
    type Lanes = Pairs;

    #[inline(always)]
    fn load<V: Vector>(lanes: &Self::Lanes, step: usize) -> V {
        V::splat(0.0).with_bits(lanes, 0, u32::MAX).half(step == 1)
    }
}

/// Two f16 values. Their lanes hold one depth, and then the next.
impl Weight for [u16; 2] {
    const DEPTH: usize = 2;
    type Lanes = [[u16; LANES]; 2];

    #[inline(always)]
    fn load<V: Vector>(lanes: &Self::Lanes, step: usize) -> V {
        V::from_halves(&lanes[step])
    }
}

/// A sum of products, each over one segment of the depth: a convolution's tap, or a block of the cache.
///
/// # Safety
/// For every row and panel passed to [`multiply`], the pointers and strides must describe readable memory,
/// and for the output memory that nothing else touches.
pub unsafe trait Product {
    type Weight: Weight;

    fn segments(&self) -> usize;
    fn depth(&self, segment: usize) -> usize;
    fn left(&self, segment: usize) -> Strided<f32>;
    fn right(&self, segment: usize, panel: usize) -> Strided<Self::Weight>;
    fn output(&self) -> (*mut f32, usize);

    /// How many matrices are added to the product.
    fn terms(&self) -> usize {
        0
    }

    fn term(&self, _index: usize) -> Strided<f32> {
        (std::ptr::null(), 0)
    }

    /// How far ahead of the right operand to prefetch, in elements, while working on these panels.
    fn lookahead(&self, _panels: Range<usize>) -> usize {
        0
    }
}

#[derive(Clone, Copy)]
struct Place {
    first_row: usize,
    first_panel: usize,
    /// Which of the tiles over these panels this is.
    tile: usize,
    tiles: usize,
}

#[inline(always)]
pub fn multiply<V: Vector, P: Product>(product: &P, rows: usize, mut panels: Range<usize>) {
    // Even tiles: a short last one would leave the multipliers waiting on each other.
    let tiles = rows.div_ceil(match panels.len() {
        _ if const { wants_height::<V, P>() } => 8,
        4.. if fits::<V>(4, 4) => 4,
        _ => V::SUMS.min(6),
    });
    let tallest = rows.div_ceil(tiles.max(1));
    while !panels.is_empty() {
        let fits = |&width: &usize| width <= panels.len() && fits::<V>(tallest, width);
        let width = [4, 2].into_iter().find(fits).unwrap_or(1);
        let mut row = 0;
        for tile in 0..tiles {
            let height = rows / tiles + usize::from(tile < rows % tiles);
            let place = Place { first_row: row, first_panel: panels.start, tile, tiles };
            match width {
                4 => any_height::<V, P, 4>(product, place, height),
                2 => any_height::<V, P, 2>(product, place, height),
                _ => any_height::<V, P, 1>(product, place, height),
            }
            row += height;
        }
        panels.start += width;
    }
}

/// Weights that take work to unpack should each serve as many rows as can be.
const fn wants_height<V: Vector, P: Product>() -> bool {
    P::Weight::DEPTH > 2 && fits::<V>(8, 2)
}

/// The widest tile also needs more registers for its weights.
const fn fits<V: Vector>(height: usize, width: usize) -> bool {
    height * width <= if width <= 2 || V::SUMS > 6 { V::SUMS } else { 4 }
}

#[inline(always)]
fn any_height<V: Vector, P: Product, const WIDTH: usize>(product: &P, place: Place, height: usize) {
    match height {
        1 => tile::<V, _, 1, WIDTH>(product, place),
        2 if const { fits::<V>(2, WIDTH) } => tile::<V, _, 2, WIDTH>(product, place),
        3 if const { fits::<V>(3, WIDTH) } => tile::<V, _, 3, WIDTH>(product, place),
        4 if const { fits::<V>(4, WIDTH) } => tile::<V, _, 4, WIDTH>(product, place),
        5 if const { fits::<V>(5, WIDTH) } => tile::<V, _, 5, WIDTH>(product, place),
        6 if const { fits::<V>(6, WIDTH) } => tile::<V, _, 6, WIDTH>(product, place),
        7 if const { fits::<V>(7, WIDTH) && wants_height::<V, P>() } => tile::<V, _, 7, WIDTH>(product, place),
        8 if const { fits::<V>(8, WIDTH) && wants_height::<V, P>() } => tile::<V, _, 8, WIDTH>(product, place),
        _ => unreachable!("`multiply` makes only tiles that fit"),
    }
}

/// Loops here count by index: the compiler unrolls those into registers, but keeps an iterator's array in memory.
#[inline(always)]
#[expect(clippy::needless_range_loop)]
fn tile<V: Vector, P: Product, const HEIGHT: usize, const WIDTH: usize>(
    product: &P,
    Place { first_row, first_panel, tile, tiles }: Place,
) {
    let mut sums = [[V::splat(0.0); WIDTH]; HEIGHT];
    // A wide tile has few rows and waits on memory, so it only keeps its own panels coming.
    let lookahead = if WIDTH >= 2 * HEIGHT { 8 * LANES } else { product.lookahead(first_panel..first_panel + WIDTH) };
    // Each tile prefetches its part of the next panels, so that memory stays busy through all of them.
    let pace = if WIDTH >= 2 * HEIGHT { LANES } else { LANES.div_ceil(tiles) };
    for segment in 0..product.segments() {
        let (left, row_stride) = product.left(segment);
        let left = (left.wrapping_add(first_row * row_stride), row_stride);
        let panels: [_; WIDTH] = std::array::from_fn(|panel| product.right(segment, first_panel + panel));
        let elements = product.depth(segment) / P::Weight::DEPTH;
        let ahead = lookahead.wrapping_add(tile * elements * pace);
        // Long elements need no more unrolling.
        let pairs = if P::Weight::DEPTH > 2 { 0 } else { elements / 2 };
        for pair in 0..pairs {
            accumulate(&mut sums, left, &panels, 2 * pair, ahead.wrapping_add(2 * pair * pace));
            accumulate(&mut sums, left, &panels, 2 * pair + 1, ahead.wrapping_add((2 * pair + 1) * pace));
        }
        for element in 2 * pairs..elements {
            accumulate(&mut sums, left, &panels, element, ahead.wrapping_add(element * pace));
        }
    }
    for term in 0..product.terms() {
        let (start, stride) = product.term(term);
        for row in 0..HEIGHT {
            for panel in 0..WIDTH {
                // SAFETY: the product vouches for its terms.
                let values = unsafe { &*start.add((first_row + row) * stride + (first_panel + panel) * LANES).cast() };
                sums[row][panel] = sums[row][panel].add(V::load(values));
            }
        }
    }
    let (start, stride) = product.output();
    for row in 0..HEIGHT {
        for panel in 0..WIDTH {
            // SAFETY: the product vouches for its output.
            sums[row][panel]
                .store(unsafe { &mut *start.add((first_row + row) * stride + (first_panel + panel) * LANES).cast() });
        }
    }
}

/// Adds one element of depth to a tile. The compiler would not unroll a loop of eight such steps.
#[inline(always)]
fn accumulate<V: Vector, W: Weight, const HEIGHT: usize, const WIDTH: usize>(
    sums: &mut [[V; WIDTH]; HEIGHT],
    left: Strided<f32>,
    panels: &[Strided<W>; WIDTH],
    element: usize,
    ahead: usize,
) {
    macro_rules! steps {
        ($($step:literal)*) => {$(
            if const { $step < W::DEPTH } {
                add_step(sums, left, panels, (element, $step), ahead);
            }
        )*};
    }
    steps!(0 1 2 3 4 5 6 7);
}

/// Also prefetches so many elements `ahead` of each panel's start, a cache line at every other step.
#[inline(always)]
#[expect(clippy::needless_range_loop)]
fn add_step<V: Vector, W: Weight, const HEIGHT: usize, const WIDTH: usize>(
    sums: &mut [[V; WIDTH]; HEIGHT],
    (left, row_stride): Strided<f32>,
    panels: &[Strided<W>; WIDTH],
    (element, step): (usize, usize),
    ahead: usize,
) {
    let mut weights = [V::splat(0.0); WIDTH];
    for panel in 0..WIDTH {
        let at = panels[panel].0.wrapping_add(element * panels[panel].1);
        if step.is_multiple_of(2) && 32 * step < size_of::<W::Lanes>() {
            prefetch(panels[panel].0.wrapping_add(ahead).wrapping_byte_add(32 * step));
        }
        // SAFETY: the product vouches for its panels.
        weights[panel] = W::load(unsafe { &*at.cast() }, step);
    }
    for row in 0..HEIGHT {
        // SAFETY: the product vouches for its rows.
        let value = V::splat(unsafe { *left.add(row * row_stride + element * W::DEPTH + step) });
        for panel in 0..WIDTH {
            sums[row][panel] = value.mul_add(weights[panel], sums[row][panel]);
        }
    }
}

#[inline(always)]
fn prefetch<T>(_address: *const T) {
    // SAFETY: a prefetch never faults, and SSE is part of x86-64.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::x86_64::_mm_prefetch(_address.cast(), std::arch::x86_64::_MM_HINT_T0);
    }
}
