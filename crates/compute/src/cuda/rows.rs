//! The bf16 kernels that pass once over very many rows.

use std::ffi::CStr;

use tch::{Kind, Tensor};

use super::operands::{blocks, new};
use super::program::{Program, address};
use crate::bulk::{LARGEST_FP8, SMALLEST_PEAK};
use crate::{RowNorm, Sum, Then};

const THREADS: i64 = 256;

/// The threads that share a row. Each holds about four runs of eight values.
fn lanes(width: i64) -> i64 {
    ((width as u64).div_ceil(32).next_power_of_two() as i64).min(THREADS)
}

fn program(width: i64) -> Program {
    let definitions = format!(
        "constexpr int WIDTH = {width}, LANES = {}, THREADS = {THREADS}; \
         constexpr float LARGEST_FP8 = {LARGEST_FP8:e}, SMALLEST_PEAK = {SMALLEST_PEAK:e};",
        lanes(width)
    );
    Program { definitions, source: include_str!("rows.cu") }
}

/// # Safety
/// As for [`Program::launch`].
unsafe fn launch(name: &CStr, rows: i64, width: i64, arguments: &[u64]) {
    // SAFETY: passed on to the caller.
    unsafe { program(width).launch(name, (blocks(rows * lanes(width), THREADS), 1), THREADS as u32, arguments) }
}

/// Whether the kernels take rows of this tensor.
pub fn takes(x: &Tensor) -> bool {
    x.device().is_cuda() && x.kind() == Kind::BFloat16 && x.size()[x.dim() - 1] % 8 == 0
}

fn aligned(tensor: &Tensor, kind: Kind) -> u64 {
    let address = address(tensor, kind);
    assert!(address.is_multiple_of(16), "a kernel's operand is not aligned");
    address
}

/// Writes the norm to `out`, and gives the sum if it has an update.
pub fn add_and_norm(sum: &Sum, norm: &RowNorm, out: &Tensor) -> Option<Tensor> {
    let base = sum.base.flatten(0, -2);
    let ((rows, width), sequences) = (base.size2().expect("it is a matrix"), sum.base.size()[0]);
    let tokens = rows / sequences;
    let (update, gate) = sum.update.as_ref().map_or((None, None), |(update, gate)| (Some(update), gate.as_ref()));
    let total = update.map(|_| Tensor::empty(sum.base.size(), (Kind::BFloat16, base.device())));
    let whole = |tensor: &Tensor| {
        assert_eq!(tensor.size(), sum.base.size());
        aligned(tensor, Kind::BFloat16)
    };
    // Its address, and its stride from one sequence to the next.
    let term = |term: Option<&Tensor>| {
        let Some(term) = term else { return [0, 0] };
        let count = term.numel() as i64;
        assert!(count == width || count == sequences * width, "a term does not fit its rows");
        [aligned(term, Kind::Float), if count == width { 0 } else { width as u64 / 8 }]
    };
    let ([gate, gate_stride], [scale, scale_stride]) = (term(gate), term(Some(norm.scale)));
    let [turns, head_runs] = match norm.then {
        Then::Rotate(turns) => {
            let pairs = turns.size()[2];
            assert!(turns.size() == [tokens, 1, pairs, 2] && pairs % 4 == 0 && width % (2 * pairs) == 0);
            [aligned(turns, Kind::Float), pairs as u64 / 4]
        }
        _ => [0, 0],
    };
    let stride = base.stride();
    assert!(takes(&base) && stride[0] % 8 == 0 && stride[1] == 1 && rows <= u32::MAX.into());
    assert!(norm.shift.is_none_or(|shift| shift.numel() == norm.scale.numel()));
    let arguments = [
        rows as u64,
        tokens as u64,
        aligned(&base.get(0), Kind::BFloat16),
        stride[0] as u64 / 8,
        term(sum.bias.as_ref())[0],
        update.map_or(0, whole),
        gate,
        gate_stride,
        total.as_ref().map_or(0, whole),
        norm.epsilon.to_bits(),
        scale,
        term(norm.shift)[0],
        scale_stride,
        matches!(norm.then, Then::Silu).into(),
        turns,
        head_runs,
        whole(out),
    ];
    // SAFETY: every shape was checked above.
    unsafe { launch(c"add_and_norm", rows, width, &arguments) };
    total
}

/// The rows in fp8, and their scales as a column. It needs Hopper or later.
pub fn to_fp8(x: &Tensor, gelu: bool) -> [Tensor; 2] {
    let (rows, width) = x.size2().expect("it is a matrix");
    assert!(takes(x));
    let (values, scales) = (new([rows, width], Kind::Float8e4m3fn, x), new([rows, 1], Kind::Float, x));
    let [to, scales_to] = [&values, &scales].map(|tensor| tensor.data_ptr() as u64);
    // SAFETY: the outputs were made for these rows.
    unsafe { launch(c"to_fp8", rows, width, &[rows as u64, aligned(x, Kind::BFloat16), gelu.into(), to, scales_to]) };
    [values, scales]
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_kernels_compile_for_narrow_and_wide_rows() {
        for (width, hopper) in [(96, false), (96, true), (8960, true)] {
            let ptx = super::program(width).compile(hopper).unwrap().into_string().unwrap();
            assert!(ptx.contains(".entry add_and_norm(") && ptx.contains(".entry to_fp8(") == hopper);
        }
    }
}
