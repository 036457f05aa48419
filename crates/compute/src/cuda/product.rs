//! Products with a few rows.

use tch::{Kind, Tensor};

use super::operands::{aligned, bf16, blocks, dense, new};
use super::program::Program;
use crate::RmsNorm;

/// How a block of `product.cu` is cut.
#[derive(Clone, Copy)]
pub(super) struct Tiling {
    warps: i64,
    loads: i64,
    strips: i64,
    tiles: i64,
}

impl Tiling {
    /// None where cuBLAS, with its extra launches, is faster than every block reading all of the input.
    fn dense(rows: i64, weights: i64) -> Option<Self> {
        let tiles = blocks(rows, 8).min(2);
        (rows <= 16 || rows * weights <= 1 << 26).then_some(Self { warps: 8, loads: 4, strips: 1, tiles })
    }

    /// For experts that take so many rows on average.
    pub fn routed(rows: i64, depth: i64) -> Self {
        let (loads, tiles) = (if depth % 384 == 0 { 3 } else { 4 }, if rows < 6 { 1 } else { 2 });
        Self { warps: 4, loads, strips: 2, tiles }
    }

    /// The rows of input that a block takes.
    pub fn columns(self) -> i64 {
        8 * self.tiles
    }

    pub fn program(self, normed: bool, gated: bool, routed: bool) -> Program {
        let Self { warps, loads, strips, tiles } = self;
        let definitions = format!(
            "constexpr int WARPS = {warps}, LOADS = {loads}, STRIPS = {strips}, TILES = {tiles};
             constexpr bool NORMED = {normed}, GATED = {gated}, ROUTED = {routed};"
        );
        Program { definitions, source: include_str!("product.cu") }
    }

    /// # Safety
    /// As for [`Program::launch`].
    pub unsafe fn launch(self, gated: bool, groups: i64, arguments: [u64; 14]) {
        let [_, outputs, _, _, _, _, norm, .., routes, _, _] = arguments;
        let grid = (blocks(outputs as i64, self.strips * if gated { 8 } else { 16 }), groups);
        // SAFETY: passed on to the caller.
        unsafe {
            self.program(norm != 0, gated, routes != 0).launch(c"product", grid, 32 * self.warps as u32, &arguments)
        }
    }
}

/// `x` through an optional norm, a matrix and its bias, and an optional SwiGLU, plus an optional residual.
pub fn product(
    x: &Tensor,
    norm: Option<&RmsNorm>,
    (matrix, bias): (&Tensor, Option<&Tensor>),
    gated: bool,
    residual: Option<&Tensor>,
) -> Option<Tensor> {
    let ((input, stride), weights) = (aligned(x)?, dense(matrix)?);
    let ((rows, depth), outputs) = (x.size2().ok()?, matrix.size()[0] / if gated { 2 } else { 1 });
    let fits = matrix.size()[1] == depth
        && norm.is_none_or(|norm| norm.weight.size() == [depth])
        && bias.is_none_or(|bias| bias.size() == matrix.size()[..1])
        && residual.is_none_or(|residual| residual.size() == [rows, outputs]);
    let tiling = Tiling::dense(rows, matrix.numel() as i64).filter(|_| fits && rows <= 256)?;
    let (residual, residual_stride) = residual.map_or(Some((0, 0)), aligned)?;
    let (scales, epsilon) = norm.map_or((0, 0), |norm| (bf16(&norm.weight), norm.epsilon.to_bits()));
    let output = new([rows, outputs], Kind::BFloat16, x);
    let ([width, depth, count], bias, to) =
        ([outputs, depth, rows].map(|size| size as u64), bias.map_or(0, bf16), bf16(&output));
    let arguments =
        [weights, width, depth, input, stride, count, scales, epsilon, bias, residual, residual_stride, 0, 0, to];
    // SAFETY: the shapes were checked above.
    unsafe { tiling.launch(gated, blocks(rows, tiling.columns()), arguments) };
    Some(output)
}
