//! Checks each CUDA kernel against its ATen form on the device at hand, so that an untried card cannot be silently wrong.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use tch::{Kind, Tensor};

use crate::attention::Mixing;
use crate::{
    BLOCK, Checkpoint, Draws, Experts, Gate, Heads, Inputs, KvCache, Layout, Linear, Noise, Placement, RmsNorm, Rotary,
    Routing, Snake, Span,
};

/// Root-mean-square errors against f32, relative to the size of the result.
pub struct Finding {
    pub kernel: String,
    pub error: f64,
    /// That of ATen in bf16.
    pub aten_error: f64,
}

impl Finding {
    /// A kernel that rounds once may be worse than ATen on one input by chance, but not by half.
    pub fn passes(&self) -> bool {
        self.error <= 1.5 * self.aten_error
    }
}

/// Draws the same values in either precision, each exact in bf16.
struct Operands(Noise, Placement);

impl Operands {
    fn values(&mut self, shape: &[i64], scale: f64) -> Tensor {
        self.1.activation(&(self.0.normal(shape) * scale).to_kind(Kind::BFloat16))
    }

    fn norm(&mut self, width: i64) -> RmsNorm {
        RmsNorm { weight: self.values(&[width], 1.0), epsilon: 1e-6 }
    }
}

/// Gives the kernel's result or the ATen form's.
type Case = Box<dyn Fn(&mut Operands, bool) -> Result<Tensor>>;

fn product(rows: i64, depth: i64, outputs: i64, normed: bool, gated: bool) -> (String, Case) {
    let run = move |operands: &mut Operands, kernel| {
        let layer = Linear::new(
            &operands.values(&[outputs, depth], (depth as f64).powf(-0.5)),
            Some(operands.values(&[outputs], 1.0)),
        );
        let (x, norm, residual) =
            (operands.values(&[rows, depth], 3.0), operands.norm(depth), operands.values(&[rows, outputs], 1.0));
        let (norm, residual) = (normed.then_some(&norm), (!gated).then_some(&residual));
        Ok(if kernel { layer.fused(&x, norm, gated, residual) } else { layer.unfused(&x, norm, gated, residual) })
    };
    (
        format!(
            "product {rows}x{depth}x{outputs}{}{}",
            if normed { ", norm" } else { "" },
            if gated { ", SwiGLU" } else { "" }
        ),
        Box::new(run),
    )
}

fn experts(rows: i64, routing: Routing, width: i64, inner: i64) -> (String, Case) {
    let run = move |operands: &mut Operands, kernel| {
        let hollow = Checkpoint::hollow();
        Experts::load(&hollow.root(), routing, width, inner)?;
        let tensors: BTreeMap<_, _> =
            hollow.asked().into_iter().map(|(name, shape)| (name, operands.values(&shape, 0.1))).collect();
        let experts =
            Experts::load(&Checkpoint::from_tensors("the check", tensors, operands.1).root(), routing, width, inner)?;
        // Ranks have no ties, which the two forms might break differently.
        let logits = operands.1.activation(&(operands.0.normal(&[rows, routing.experts]).argsort(1, false) / 16 - 6));
        let (x, residual) = (operands.values(&[rows, width], 1.0), operands.values(&[rows, width], 0.1));
        Ok(if kernel { experts.mix(&x, &logits, &residual) } else { experts.mix_unfused(&x, &logits, &residual) })
    };
    (format!("experts, {rows} rows, {} of {}", routing.per_row, routing.experts), Box::new(run))
}

fn attention(heads: Heads, rows: usize) -> (String, Case) {
    let run = move |operands: &mut Operands, kernel| {
        let (cache, device) = (KvCache::new(1, heads, rows.next_multiple_of(BLOCK), operands.1)?, operands.1.device);
        let mut layout = Layout::new(vec![Span::first(rows)], &cache);
        layout.tensors().into_iter().for_each(|tensor| *tensor = tensor.to(device));
        let qkv = operands.values(&[rows as i64, (heads.query + 2 * heads.kv) * heads.dim], 1.0);
        let (norms, rotation) =
            ([0, 1].map(|_| operands.norm(heads.dim)), Rotary::new(heads.dim, 1e6, device).at(&layout.positions()));
        let mixing = Mixing {
            heads,
            qkv: &qkv,
            head_norms: Some(&norms),
            rotation: &rotation,
            layout: &layout,
            cache: &cache.layers[0],
        };
        Ok(if kernel { mixing.run() } else { mixing.plain() })
    };
    (format!("attention, {rows} rows, {}/{} heads of {}", heads.query, heads.kv, heads.dim), Box::new(run))
}

fn cases(thorough: bool) -> Vec<(String, Case)> {
    let swiglu: Case = Box::new(|operands, kernel| {
        let x = operands.values(&[33, 208], 2.0);
        Ok(if kernel { Gate::Swiglu.forward(&x) } else { Gate::Swiglu.plain(&x) })
    });
    let snake: Case = Box::new(|operands, kernel| {
        let (snake, x) = (
            Snake { frequency: operands.values(&[96], 2.0), gain: operands.values(&[96], 1.0) },
            operands.values(&[2, 50, 96], 3.0),
        );
        Ok(if kernel { snake.forward(&x) } else { snake.plain(&x) })
    });
    let greedy: Case = Box::new(|operands, kernel| {
        let (mut draws, logits) = (Draws::new([], 4), operands.values(&[4, 5000], 1.0));
        draws.tensors().into_iter().for_each(|tensor| *tensor = tensor.to(logits.device()));
        Ok(if kernel { draws.sample(&logits) } else { logits.argmax(1, false) })
    });
    let mut cases = vec![
        product(3, 520, 208, true, true),
        product(11, 520, 200, false, false),
        experts(20, Routing { experts: 12, per_row: 3, normalized: true }, 64, 40),
        attention(Heads { query: 32, kv: 4, dim: 128 }, 128),
        ("SwiGLU".into(), swiglu),
        ("snake".into(), snake),
        ("greedy sampling".into(), greedy),
    ];
    if thorough {
        cases.extend([
            product(1, 2048, 5120, true, false),
            product(8, 9216, 3072, false, false),
            product(16, 3072, 4096, true, true),
            experts(1, Routing { experts: 128, per_row: 8, normalized: true }, 512, 192),
            experts(256, Routing { experts: 128, per_row: 6, normalized: false }, 256, 384),
            attention(Heads { query: 9, kv: 3, dim: 64 }, 256),
        ]);
    }
    cases
}

/// Call it on a thread that has claimed a CUDA device.
pub fn check_kernels(placement: Placement, thorough: bool) -> Result<Vec<Finding>> {
    let check = |(kernel, case): (String, Case)| {
        let run = |bf16, kernel| {
            case(&mut Operands(Noise::new(0), Placement { bf16, ..placement }), kernel)
                .map(|result| result.to_kind(Kind::Float))
        };
        let exact = run(false, false)?;
        let error = |result: Tensor| ((result - &exact).norm() / exact.norm()).double_value(&[]);
        Ok(Finding { kernel, error: error(run(true, true)?), aten_error: error(run(true, false)?) })
    };
    cases(thorough).into_iter().map(check).collect()
}

/// The short form, which a worker runs as it starts.
pub fn verify_kernels(placement: Placement) -> Result<()> {
    for finding in check_kernels(placement, false)? {
        let Finding { kernel, error, aten_error } = &finding;
        ensure!(
            finding.passes(),
            "the kernel for {kernel} is off by {error:.1e} on this card, and ATen by {aten_error:.1e}"
        );
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    #[test]
    #[ignore = "needs a GPU"]
    fn every_kernel_is_as_close_to_f32_as_atens_bf16() {
        let findings = super::check_kernels(crate::testing::cuda_placements()[1], true).unwrap();
        assert!(findings.iter().all(super::Finding::passes));
    }
}
