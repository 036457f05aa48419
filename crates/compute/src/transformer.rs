//! A stack of pre-norm decoder layers. A family loads it under its checkpoint's own names.

use anyhow::Result;
use tch::Tensor;

use crate::{Attention, FeedForward, GatedMlp, Heads, KvCache, Layout, Placement, RmsNorm, Rotation};

pub struct Layer<M = GatedMlp> {
    pub attention_norm: RmsNorm,
    pub attention: Attention,
    pub mlp_norm: RmsNorm,
    pub mlp: M,
}

/// For a model that mixes the heads itself.
impl Layer {
    /// The queries, keys and values of `x`. Each is `[rows, heads * dim]`.
    pub fn project(&self, x: &Tensor) -> [Tensor; 3] {
        let Heads { query, kv, dim } = self.attention.heads;
        let qkv = self.attention.qkv.forward_normed(x, &self.attention_norm);
        [(0, query), (query, kv), (query + kv, kv)].map(|(start, count)| qkv.narrow(1, start * dim, count * dim))
    }

    /// The rest of the layer, once attention has `mixed` the values for each row of `x`.
    pub fn finish(&self, mixed: &Tensor, x: &Tensor) -> Tensor {
        let x = self.attention.out.forward_plus(&mixed.reshape([x.size()[0], -1]), x);
        self.mlp.forward_residual(&x, &self.mlp_norm)
    }
}

pub struct Transformer<M = GatedMlp> {
    pub layers: Vec<Layer<M>>,
    pub norm: RmsNorm,
}

impl<M: FeedForward> Transformer<M> {
    pub fn new_cache(&self, tokens: usize, placement: Placement) -> Result<KvCache> {
        KvCache::new(self.layers.len(), self.layers[0].attention.heads, tokens, placement)
    }

    /// The keys and values of one token.
    pub fn cache_values(&self) -> i64 {
        self.layers.iter().map(|layer| 2 * layer.attention.heads.kv * layer.attention.heads.dim).sum()
    }

    /// Takes the embeddings of a layout's rows to the normed hidden states of its outputs.
    pub fn forward(&self, x: Tensor, rotation: &Rotation, layout: &Layout, cache: &KvCache) -> Tensor {
        self.forward_with(x, rotation, layout, cache, |_, x| x)
    }

    /// `after` gets each layer's index and output, and gives the next one's input.
    pub fn forward_with(
        &self,
        mut x: Tensor,
        rotation: &Rotation,
        layout: &Layout,
        cache: &KvCache,
        after: impl Fn(usize, Tensor) -> Tensor,
    ) -> Tensor {
        for (index, (layer, cache)) in self.layers.iter().zip(&cache.layers).enumerate() {
            x = layer.attention.add_to(&x, &layer.attention_norm, rotation, layout, cache);
            x = after(index, layer.mlp.add_to(&x, &layer.mlp_norm, layout));
        }
        self.norm.forward(&layout.output_rows(&x))
    }
}
