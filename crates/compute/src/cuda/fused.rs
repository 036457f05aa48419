//! The bf16 kernels of a decode step. Each function gives None for operands that its kernel does not take.

use tch::{Kind, Tensor};

use super::program::{Program, address};
use crate::{RmsNorm, Routing};

/// Past this, every block reading all of the input costs more than cuBLAS's extra launches.
const MAX_PRODUCT_ROWS: i64 = 16;
const MAX_ROUTED_ROWS: i64 = 256;

/// The address and row stride of a bf16 matrix on CUDA whose rows can be read 16 bytes at a time.
fn aligned(matrix: &Tensor) -> Option<(u64, u64)> {
    if !matrix.device().is_cuda() || matrix.kind() != Kind::BFloat16 || matrix.numel() == 0 {
        return None;
    }
    let (&[_, width], &[stride, 1]) = (&matrix.size()[..], &matrix.stride()[..]) else { return None };
    let address = matrix.data_ptr() as u64;
    (address.is_multiple_of(16) && stride % 8 == 0 && width % 8 == 0).then_some((address, stride as u64))
}

fn dense(matrix: &Tensor) -> Option<u64> {
    Some(aligned(matrix).filter(|_| matrix.is_contiguous())?.0)
}

fn bf16(tensor: &Tensor) -> u64 {
    address(tensor, Kind::BFloat16)
}

fn new(shape: [i64; 2], kind: Kind, like: &Tensor) -> Tensor {
    Tensor::empty(shape, (kind, like.device()))
}

pub(super) fn product_program(tiles: i64, normed: bool, gated: bool, routed: bool) -> Program {
    let definitions =
        format!("constexpr int TILES = {tiles}; constexpr bool NORMED = {normed}, GATED = {gated}, ROUTED = {routed};");
    Program { definitions, source: include_str!("product.cu") }
}

/// The blocks that cover so many outputs.
fn blocks(outputs: i64, gated: bool) -> i64 {
    (outputs as u64).div_ceil(if gated { 8 } else { 16 }) as i64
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
    if rows > MAX_PRODUCT_ROWS || !fits {
        return None;
    }
    let (residual, residual_stride) = residual.map_or(Some((0, 0)), aligned)?;
    let (scales, epsilon) = norm.map_or((0, 0), |norm| (bf16(&norm.weight), norm.epsilon.to_bits()));
    let (output, [width, depth, count]) =
        (new([rows, outputs], Kind::BFloat16, x), [outputs, depth, rows].map(|size| size as u64));
    let arguments = [
        weights,
        width,
        depth,
        input,
        stride,
        count,
        scales,
        epsilon,
        bias.map_or(0, bf16),
        residual,
        residual_stride,
        0,
        1,
        bf16(&output),
    ];
    // SAFETY: the shapes were checked above.
    unsafe {
        product_program((rows + 7) / 8, norm.is_some(), gated, false).launch(
            c"product",
            (blocks(outputs, gated), 1),
            256,
            &arguments,
        )
    };
    Some(output)
}

pub(super) fn route_program(Routing { experts, per_row, normalized }: Routing) -> Program {
    let definitions = format!(
        "constexpr int EXPERTS = {experts}, PER_ROW = {per_row}, MAX_ROWS = {MAX_ROUTED_ROWS}; constexpr bool NORMALIZED = {normalized};"
    );
    Program { definitions, source: include_str!("route.cu") }
}

/// Routes the rows of `x` by their `logits`, and adds their experts' outputs to `residual`.
pub fn experts(
    x: &Tensor,
    logits: &Tensor,
    routing: Routing,
    [gate_up, down]: [&Tensor; 2],
    residual: &Tensor,
) -> Option<Tensor> {
    let (input, added) = (dense(x)?, dense(residual)?);
    let ((rows, width), (count, _, inner)) = (x.size2().ok()?, down.size3().ok()?);
    let fits = [logits.size(), residual.size(), gate_up.size(), down.size()]
        == [
            vec![rows, routing.experts],
            vec![rows, width],
            vec![routing.experts, 2 * inner, width],
            vec![count, width, inner],
        ];
    if !fits
        || rows > MAX_ROUTED_ROWS
        || count != routing.experts
        || count > 256
        || routing.per_row > count.min(32)
        || inner % 8 != 0
    {
        return None;
    }
    let pairs = rows * routing.per_row;
    let most_groups = pairs.min(count + pairs / 8);
    let (shares, groups) = (new([rows, routing.per_row], Kind::Float, x), new([1 + most_groups, 9], Kind::Int, x));
    let [hidden, parts, output] =
        [[pairs, inner], [pairs, width], [rows, width]].map(|shape| new(shape, Kind::BFloat16, x));
    let (shares_at, groups_at, router) =
        (address(&shares, Kind::Float), address(&groups, Kind::Int), route_program(routing));
    // SAFETY: the shapes were checked above, and `route` makes at most `most_groups` groups, of pairs below `pairs`.
    unsafe {
        router.launch(c"route", (1, 1), 1024, &[bf16(logits), rows as u64, shares_at, groups_at]);
        let products =
            [(gate_up, input, width, routing.per_row, &hidden, true), (down, bf16(&hidden), inner, 1, &parts, false)];
        for (stack, input, depth, per_row, to, gated) in products {
            let [outputs, depth, per_row] = [to.size()[1], depth, per_row].map(|size| size as u64);
            let arguments = [bf16(stack), outputs, depth, input, depth, 0, 0, 0, 0, 0, 0, groups_at, per_row, bf16(to)];
            product_program(1, false, gated, true).launch(
                c"product",
                (blocks(outputs as i64, gated), most_groups),
                256,
                &arguments,
            );
        }
        router.launch(
            c"gather",
            (rows, (width + 255) / 256),
            256,
            &[bf16(&parts), shares_at, added, width as u64, bf16(&output)],
        );
    }
    Some(output)
}

pub(super) fn pointwise_program() -> Program {
    Program { definitions: String::new(), source: include_str!("pointwise.cu") }
}

/// Runs a kernel that makes `width` values for each row of `x`, with further operands that are a row each.
fn pointwise(name: &std::ffi::CStr, x: &Tensor, width: i64, operands: &[&Tensor]) -> Option<Tensor> {
    let input = dense(x).filter(|_| width % 8 == 0 && operands.iter().all(|operand| operand.size() == [width]))?;
    let output = new([x.size()[0], width], Kind::BFloat16, x);
    let (runs, operands) = (output.numel() as u64 / 8, operands.iter().map(|operand| bf16(operand)));
    let arguments: Vec<_> =
        [input, runs, width as u64 / 8].into_iter().chain(operands).chain([bf16(&output)]).collect();
    // SAFETY: each caller passes its kernel's operands, and a width that goes with that of `x`.
    unsafe { pointwise_program().launch(name, (runs.div_ceil(256) as i64, 1), 256, &arguments) };
    Some(output)
}

pub fn swiglu(x: &Tensor) -> Option<Tensor> {
    pointwise(c"swiglu", x, x.size2().ok()?.1 / 2, &[])
}

pub fn snake(x: &Tensor, frequency: &Tensor, gain: &Tensor) -> Option<Tensor> {
    pointwise(c"snake", x, x.size2().ok()?.1, &[frequency, gain])
}
