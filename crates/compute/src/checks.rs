//! Checks each CUDA kernel against its ATen form on the device at hand, so that an untried card cannot be silently wrong.

mod video;

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use tch::{Device, Kind, Tensor};

use crate::attention::Mixing;
use crate::experts::Mixture;
use crate::history::Unfolding;
use crate::nearby::{self, Window};
use crate::{
    BLOCK, Checkpoint, Conv, Draws, Experts, Gate, Heads, Inputs, KvCache, Layout, Linear, Noise, Placement, RmsNorm,
    Rotary, Rotation, Routing, Snake, Span, Strategy,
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

    fn snake(&mut self, width: i64) -> Snake {
        Snake { frequency: self.values(&[width], 2.0), gain: self.values(&[width], 1.0) }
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

/// The last row is padding, if there are several.
fn experts(rows: i64, routing: Routing, width: i64, inner: i64) -> (String, Case) {
    let run = move |operands: &mut Operands, kernel| {
        let (hollow, used) = (Checkpoint::hollow(), (rows - 1).max(1));
        Experts::load(&hollow.root(), routing, width, inner, 0)?;
        let tensors: BTreeMap<_, _> =
            hollow.asked().into_iter().map(|(name, shape)| (name, operands.values(&shape, 0.1))).collect();
        let checkpoint = Checkpoint::from_tensors("the check", tensors, operands.1);
        let experts = Experts::load(&checkpoint.root(), routing, width, inner, 0)?;
        // Ranks have no ties, which the two forms might break differently.
        let logits = &operands.1.activation(&(operands.0.normal(&[rows, routing.experts]).argsort(1, false) / 16 - 6));
        let [x, residual] = &[1.0, 0.1].map(|scale| operands.values(&[rows, width], scale));
        let shared = (!routing.normalized).then(|| [width, 1].map(|width| operands.values(&[rows, width], 1.0)));
        let tally = &Tensor::from_slice(&[used as i32, 0]).to(x.device());
        let mixture = Mixture { x, logits, shared: shared.as_ref(), residual, tally };
        Ok(if kernel { experts.mix(&mixture) } else { experts.mix_unfused(&mixture) }.narrow(0, 0, used))
    };
    (format!("experts, {rows} rows, {} of {}", routing.per_row, routing.experts), Box::new(run))
}

/// Each sequence has so many positions in the cache, and so many new ones.
fn attention(heads: Heads, sequences: &'static [(usize, usize)]) -> (String, Case) {
    let rows: usize = sequences.iter().map(|(_, new)| new).sum();
    let run = move |operands: &mut Operands, kernel| {
        let (mut blocks, device) = (0.., operands.1.device);
        let span = |&(old, new): &(usize, usize)| Span {
            positions: old..old + new,
            blocks: blocks.by_ref().take((old + new).div_ceil(BLOCK)).collect(),
            completes: true,
        };
        let spans = sequences.iter().map(span).collect();
        let cache = KvCache::new(1, heads, blocks.start as usize * BLOCK, operands.1)?;
        for tensor in [&cache.layers[0].keys, &cache.layers[0].values] {
            tensor.shallow_clone().copy_(&operands.values(&tensor.size(), 1.0));
        }
        let mut layout = Layout::new(spans, &cache);
        layout.tensors().into_iter().for_each(|tensor| *tensor = tensor.to(device));
        let (norms, rotation) =
            ([0, 1].map(|_| operands.norm(heads.dim)), Rotary::new(heads.dim, 1e6, device).at(&layout.positions()));
        let qkv = operands.values(&[layout.rows() as i64, (heads.query + 2 * heads.kv) * heads.dim], 1.0);
        let mixing = Mixing {
            heads,
            qkv: &qkv,
            head_norms: Some(&norms),
            rotation: &rotation,
            layout: &layout,
            cache: &cache.layers[0],
        };
        Ok(if kernel { mixing.run() } else { mixing.plain() }.narrow(0, 0, rows as i64))
    };
    (format!("attention, {rows} rows, {}/{} heads of {}", heads.query, heads.kv, heads.dim), Box::new(run))
}

fn nearby(Heads { query, kv, dim }: Heads, rows: i64, earlier: i64) -> (String, Case) {
    let run = move |operands: &mut Operands, kernel| {
        let qkv = [(rows, query), (earlier + rows, kv), (earlier + rows, kv)]
            .map(|(rows, heads)| operands.values(&[3, rows, heads, dim], 1.0));
        let before = &Tensor::from_slice(&[0, earlier / 2, 1000]).to(operands.1.device);
        let slopes = operands.values(&[query], 0.1).abs().to_kind(Kind::Float);
        let window = (earlier > 0).then_some(Window { before, slopes: Some(&slopes) });
        Ok(if kernel { nearby::attend } else { nearby::plain }(qkv.each_ref(), window.as_ref()))
    };
    (format!("attention over {} keys, heads of {dim}", earlier + rows), Box::new(run))
}

fn convolution(rows: i64, width: i64, dilation: i64) -> (String, Case) {
    let run = move |operands: &mut Operands, kernel| {
        let conv =
            Conv::new(&operands.values(&[width, width, 7], 0.05), Some(operands.values(&[width], 1.0)), dilation);
        let (x, past) = (&operands.values(&[3, rows, width], 1.0), operands.values(&[3, conv.reach() * width], 1.0));
        let (snake, starts) = (operands.snake(width), Tensor::from_slice(&[0i64, 5, -9]).to(x.device()));
        let unfolding = Unfolding { x, past: Some(&past), snake: Some(&snake), starts: Some(&starts) };
        let outputs = if kernel { conv.forward_unfolding(&unfolding) } else { conv.forward_joined(&unfolding) };
        Ok(Tensor::cat(&outputs.map(|output| output.flatten(0, -1)), 0))
    };
    (format!("causal convolution, {rows} rows of {width}"), Box::new(run))
}

fn cases(thorough: bool) -> Vec<(String, Case)> {
    let swiglu: Case = Box::new(|operands, kernel| {
        let x = operands.values(&[33, 208], 2.0);
        Ok(if kernel { Gate::Swiglu.forward(&x) } else { Gate::Swiglu.plain(&x) })
    });
    let snake: Case = Box::new(|operands, kernel| {
        let (snake, x) = (operands.snake(96), operands.values(&[2, 50, 96], 3.0));
        Ok(if kernel { snake.forward(&x) } else { snake.plain(&x) })
    });
    let norm: Case = Box::new(|operands, kernel| {
        let (norm, x) = (operands.norm(2504), operands.values(&[5, 3000], 3.0).narrow(1, 8, 2504));
        Ok(if kernel { norm.forward(&x) } else { norm.plain(&x) })
    });
    let rotation: Case = Box::new(|operands, kernel| {
        let rotation = Rotation::new(&operands.values(&[9, 32], 3.0).to_kind(Kind::Float));
        let x = operands.values(&[9, 20, 64], 1.0).narrow(1, 2, 5);
        Ok(if kernel { rotation.apply(&x) } else { rotation.plain(&x) })
    });
    // The CPU's kernel stands in for the ATen form, against which it is tested.
    let sampling: Case = Box::new(|operands, kernel| {
        let strategy = |(temperature, top_k, top_p)| Strategy { temperature, top_k, top_p, ..Strategy::GREEDY };
        let strategies = [(0.0, 0, 1.0), (1.0, 50, 0.8), (0.9, 50, 1.0), (0.5, 0, 0.3)].map(strategy);
        let mut draws = Draws::fresh((0..16).map(|index| (strategies[index % 4], 1, index as u64)));
        let logits = operands.values(&[16, 5000], 2.0).to(if kernel { operands.1.device } else { Device::Cpu });
        draws.tensors().into_iter().for_each(|tensor| *tensor = tensor.to(logits.device()));
        Ok(draws.sample(&logits).to(operands.1.device))
    });
    let mut cases = vec![
        product(3, 520, 208, true, true),
        product(11, 520, 200, false, false),
        experts(20, Routing { experts: 12, per_row: 3, normalized: true }, 64, 40),
        experts(100, Routing { experts: 12, per_row: 3, normalized: false }, 64, 40),
        attention(Heads { query: 32, kv: 4, dim: 128 }, &[(0, 37), (600, 1), (21, 10)]),
        nearby(Heads { query: 6, kv: 3, dim: 64 }, 4, 71),
        convolution(20, 40, 9),
        ("RMS norm".into(), norm),
        ("rotary embedding".into(), rotation),
        ("SwiGLU".into(), swiglu),
        ("snake".into(), snake),
        ("sampling".into(), sampling),
    ];
    if thorough {
        cases.extend([
            product(1, 2048, 5120, true, false),
            product(8, 9216, 3072, false, false),
            product(16, 3072, 4096, true, true),
            product(48, 1024, 1024, true, false),
            experts(1, Routing { experts: 128, per_row: 8, normalized: true }, 512, 192),
            experts(256, Routing { experts: 128, per_row: 6, normalized: false }, 256, 384),
            experts(1024, Routing { experts: 128, per_row: 8, normalized: true }, 256, 192),
            attention(Heads { query: 9, kv: 3, dim: 64 }, &[(5, 250), (100, 1)]),
            attention(Heads { query: 32, kv: 8, dim: 128 }, &[(2500, 1)]),
            attention(Heads { query: 16, kv: 2, dim: 128 }, &[(300, 1023), (0, 1)]),
            attention(Heads { query: 4, kv: 2, dim: 80 }, &[(0, 37), (600, 1)]),
            nearby(Heads { query: 32, kv: 8, dim: 128 }, 3, 0),
            convolution(1920, 96, 3),
        ]);
        cases.extend(video::cases(true));
    }
    cases
}

/// Call it on a thread that has claimed a CUDA device.
pub fn check_kernels(placement: Placement, thorough: bool) -> Result<Vec<Finding>> {
    check(placement, cases(thorough))
}

fn check(placement: Placement, cases: Vec<(String, Case)>) -> Result<Vec<Finding>> {
    let check = |(kernel, case): (String, Case)| {
        let run = |bf16, kernel| {
            case(&mut Operands(Noise::new(0), Placement { bf16, ..placement }), kernel)
                .map(|result| result.to_kind(Kind::Float))
        };
        let exact = run(false, false)?;
        let error = |result: Tensor| ((result - &exact).norm() / exact.norm()).double_value(&[]);
        Ok(Finding { kernel, error: error(run(true, true)?), aten_error: error(run(true, false)?) })
    };
    cases.into_iter().map(check).collect()
}

/// The short form, which a worker runs as it starts.
pub fn verify_kernels(placement: Placement) -> Result<()> {
    verify(check_kernels(placement, false)?)
}

/// The same for a worker that denoises or decodes video.
pub fn verify_video_kernels(placement: Placement) -> Result<()> {
    if placement.kind() == Kind::BFloat16 { verify(check(placement, video::cases(false))?) } else { Ok(()) }
}

fn verify(findings: Vec<Finding>) -> Result<()> {
    for finding in findings {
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
