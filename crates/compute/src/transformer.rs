//! A stack of pre-norm decoder layers. A family loads it under its checkpoint's own names.

use anyhow::Result;
use tch::Tensor;

use crate::{Attention, GatedMlp, KvCache, Layout, Placement, RmsNorm, Rotation};

pub struct Layer {
    pub attention_norm: RmsNorm,
    pub attention: Attention,
    pub mlp_norm: RmsNorm,
    pub mlp: GatedMlp,
}

pub struct Transformer {
    pub layers: Vec<Layer>,
    pub norm: RmsNorm,
}

impl Transformer {
    pub fn new_cache(&self, tokens: usize, placement: Placement) -> Result<KvCache> {
        KvCache::new(self.layers.len(), self.layers[0].attention.heads, tokens, placement)
    }

    /// Takes the embeddings of a layout's rows to the normed hidden states of its outputs.
    pub fn forward(&self, mut x: Tensor, rotation: &Rotation, layout: &Layout, cache: &KvCache) -> Tensor {
        for (layer, cache) in self.layers.iter().zip(&cache.layers) {
            x = layer.attention.forward_plus(&layer.attention_norm.forward(&x), rotation, layout, cache, &x);
            x = layer.mlp.forward_plus(&layer.mlp_norm.forward(&x), &x);
        }
        self.norm.forward(&x.index_select(0, &layout.last_rows))
    }
}
