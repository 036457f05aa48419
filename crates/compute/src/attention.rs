//! Causal self-attention over the paged cache, with rotary embeddings and grouped queries.

use tch::{Device, Kind, Tensor};

use crate::cache::LayerCache;
use crate::{BLOCK, KvCache, Layout, Linear, RmsNorm, cpu, cuda};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Heads {
    pub query: i64,
    pub kv: i64,
    pub dim: i64,
}

pub struct Rotary {
    /// f32, `[dim / 2]`. Dimension `i` turns with dimension `i + dim / 2`.
    pub frequencies: Tensor,
}

/// f32, each `[rows, dim / 2]`.
pub struct Rotation {
    pub(crate) cos: Tensor,
    pub(crate) sin: Tensor,
}

impl Rotary {
    pub fn new(dim: i64, base: f64, device: Device) -> Self {
        let exponents = Tensor::arange_start_step(0, dim, 2, (Kind::Float, Device::Cpu)) / dim as f64;
        Self { frequencies: Tensor::pow_scalar(base, &exponents).reciprocal().to(device) }
    }

    pub fn at(&self, positions: &Tensor) -> Rotation {
        Rotation::new(&(positions.unsqueeze(1) * &self.frequencies))
    }
}

impl Rotation {
    pub fn new(angles: &Tensor) -> Self {
        Self { cos: angles.cos(), sin: angles.sin() }
    }

    /// `x` is `[rows, heads, dim]`.
    pub fn apply(&self, x: &Tensor) -> Tensor {
        cuda::rotate(x, self).unwrap_or_else(|| self.plain(x))
    }

    pub(crate) fn plain(&self, x: &Tensor) -> Tensor {
        let (halves, cos, sin) = (x.chunk(2, -1), self.cos.unsqueeze(1), self.sin.unsqueeze(1));
        let turned = [&halves[0] * &cos - &halves[1] * &sin, &halves[1] * &cos + &halves[0] * &sin];
        Tensor::cat(&turned, -1).to_kind(x.kind())
    }
}

pub struct Attention {
    pub heads: Heads,
    pub qkv: Linear,
    /// For each query head and each key head.
    pub head_norms: Option<[RmsNorm; 2]>,
    pub out: Linear,
}

/// The operands of attention proper: it norms and turns the heads, writes the cache, and mixes the values.
pub(crate) struct Mixing<'a> {
    pub heads: Heads,
    /// `[rows, (query + 2 kv) * dim]`
    pub qkv: &'a Tensor,
    pub head_norms: Option<&'a [RmsNorm; 2]>,
    pub rotation: &'a Rotation,
    pub layout: &'a Layout,
    pub cache: &'a LayerCache,
}

impl Attention {
    /// `x`, plus attention over its normed rows.
    pub(crate) fn add_to(
        &self,
        x: &Tensor,
        norm: &RmsNorm,
        rotation: &Rotation,
        layout: &Layout,
        cache: &LayerCache,
    ) -> Tensor {
        self.out.forward_plus(&self.mix(&self.qkv.forward_normed(x, norm), rotation, layout, cache), x)
    }

    /// For a model that norms `x` itself. It uses this `layer` of the cache.
    pub fn forward_plus(
        &self,
        x: &Tensor,
        rotation: &Rotation,
        layout: &Layout,
        (cache, layer): (&KvCache, usize),
        residual: &Tensor,
    ) -> Tensor {
        self.out.forward_plus(&self.mix(&self.qkv.forward(x), rotation, layout, &cache.layers[layer]), residual)
    }

    fn mix(&self, qkv: &Tensor, rotation: &Rotation, layout: &Layout, cache: &LayerCache) -> Tensor {
        Mixing { heads: self.heads, qkv, head_norms: self.head_norms.as_ref(), rotation, layout, cache }.run()
    }
}

impl Mixing<'_> {
    pub fn run(&self) -> Tensor {
        let Heads { query, kv, dim } = self.heads;
        let rows = self.layout.rows() as i64;
        let fits = self.qkv.size() == [rows, (query + 2 * kv) * dim] && self.rotation.cos.size() == [rows, dim / 2];
        assert!(fits && self.cache.values.size()[1..] == [kv, BLOCK as i64, dim], "attention's operands do not fit");
        match self.qkv.device() {
            Device::Cpu if dim % cpu::LANES as i64 == 0 => cpu::attend(self),
            Device::Cuda(_) if self.layout.replayable || cuda::has_tiled_attention(self.heads, self.qkv.kind()) => {
                cuda::attend(self)
            }
            _ => self.plain(),
        }
    }

    pub fn plain(&self) -> Tensor {
        let Heads { query, kv, dim } = self.heads;
        let parts = self.qkv.view([-1, query + 2 * kv, dim]).split_with_sizes([query, kv, kv], 1);
        let [queries, keys] = [0, 1].map(|part| match self.head_norms {
            Some(norms) => self.rotation.plain(&norms[part].plain(&parts[part])),
            None => self.rotation.plain(&parts[part]),
        });
        let (index, rows) = (self.layout.index.to_kind(Kind::Int64), self.layout.rows() as i64);
        let (positions, starts) = (index.narrow(0, 0, rows), index.narrow(0, rows, rows));
        let blocks = index.index_select(0, &(&starts + positions.floor_divide_scalar(BLOCK as i64)));
        let slots = [Some(blocks), Some(positions.remainder(BLOCK as i64))];
        let _ = self.cache.keys.transpose(1, 2).index_put_(&slots, &keys, false);
        let _ = self.cache.values.transpose(1, 2).index_put_(&slots, &parts[2], false);

        let mut start = 3 * rows + 1;
        let mixed = self.layout.placed_spans().map(|(row, span)| {
            let (length, seen) = (span.positions.len() as i64, span.positions.end as i64);
            let blocks = index.narrow(0, start, span.blocks.len() as i64);
            start += span.blocks.len() as i64;
            let [keys, values] = [&self.cache.keys, &self.cache.values].map(|cache| {
                cache.index_select(0, &blocks).transpose(0, 1).reshape([1, kv, -1, dim]).narrow(2, 0, seen)
            });
            let visible = Tensor::ones([length, seen], (Kind::Bool, index.device())).tril(seen - length);
            let queries = queries.narrow(0, row as i64, length).transpose(0, 1).unsqueeze(0);
            // With a mask, the fused back ends take only equal head counts.
            let [keys, values] = [keys, values].map(|heads| heads.repeat_interleave_self_int(query / kv, 1, query));
            let mixed =
                Tensor::scaled_dot_product_attention(&queries, &keys, &values, Some(visible), 0.0, false, None, false);
            mixed.get(0).transpose(0, 1).reshape([length, -1])
        });
        Tensor::cat(&mixed.collect::<Vec<_>>(), 0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{assert_close, cuda_placements, for_each_cpu_form, noise};
    use crate::{Inputs, Placement, Span};

    /// Prefills two sequences in uneven chunks and then decodes, on a cache of its own for each form.
    fn check_kernel(placement: Placement, dims: [i64; 3], tolerance: f64) {
        for (heads, normed) in [(9, 3, dims[0], false), (4, 4, dims[1], true), (8, 1, dims[2], true)]
            .map(|(query, kv, dim, normed)| (Heads { query, kv, dim }, normed))
        {
            let caches = [0, 1].map(|_| KvCache::new(1, heads, 20 * BLOCK, placement).unwrap());
            for LayerCache { keys, values } in caches.iter().flat_map(|cache| &cache.layers) {
                let _ = (keys.shallow_clone().fill_(f64::NAN), values.shallow_clone().fill_(f64::NAN));
            }
            let norms = [0, 1].map(|_| RmsNorm { weight: placement.activation(&noise(&[heads.dim])), epsilon: 1e-6 });
            let tables = [vec![7, 2, 19, 4, 5, 0, 11, 12, 13], vec![3, 1, 9]];
            for step in [[0..37, 0..1], [37..128, 1..16], [128..129, 16..17], [129..130, 17..19]] {
                let spans = step.into_iter().zip(tables.clone()).map(|(positions, blocks)| Span {
                    positions,
                    blocks,
                    completes: true,
                });
                let mut layout = Layout::new(spans.collect(), &caches[0]);
                layout.tensors().into_iter().for_each(|tensor| *tensor = tensor.to(placement.device));
                let rotation = Rotary::new(heads.dim, 1e4, placement.device).at(&layout.positions());
                let qkv =
                    placement.activation(&noise(&[layout.rows() as i64, (heads.query + 2 * heads.kv) * heads.dim]));
                let [kernel, plain] = caches.each_ref().map(|cache| Mixing {
                    heads,
                    qkv: &qkv,
                    head_norms: normed.then_some(&norms),
                    rotation: &rotation,
                    layout: &layout,
                    cache: &cache.layers[0],
                });
                // Padding rows share one slot, so what they give is arbitrary.
                let used = layout.spans[..2].iter().map(|span| span.positions.len() as i64).sum();
                assert_close(&kernel.run().narrow(0, 0, used), &plain.plain().narrow(0, 0, used), tolerance);
            }
        }
    }

    #[test]
    fn the_cpu_kernel_matches_the_aten_form() {
        for_each_cpu_form(|| check_kernel(Placement::CPU, [64, 16, 128], 1e-5));
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn the_cuda_kernel_matches_the_aten_form() {
        for placement in cuda_placements() {
            check_kernel(placement, [64, 12, 128], if placement.bf16 { 2e-2 } else { 1e-5 });
        }
    }
}
