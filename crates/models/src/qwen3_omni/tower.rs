//! The layers of the audio and vision encoders.

use anyhow::Result;
use compute::{LayerNorm, Linear, Rotation, Weights};
use tch::Tensor;

pub struct Mlp {
    first: Linear,
    activation: fn(&Tensor) -> Tensor,
    second: Linear,
}

impl Mlp {
    pub fn load(
        weights: &Weights,
        names: [&str; 2],
        [inputs, inner, outputs]: [i64; 3],
        activation: fn(&Tensor) -> Tensor,
    ) -> Result<Self> {
        Ok(Self {
            first: Linear::load(weights, &[(names[0], inner)], inputs, true)?,
            activation,
            second: Linear::load(weights, &[(names[1], outputs)], inner, true)?,
        })
    }

    pub fn forward(&self, x: &Tensor) -> Tensor {
        self.second.forward(&(self.activation)(&self.first.forward(x)))
    }
}

pub struct Block {
    pub heads: i64,
    pub attention_norm: LayerNorm,
    pub qkv: Linear,
    pub out: Linear,
    pub mlp_norm: LayerNorm,
    pub mlp: Mlp,
}

impl Block {
    /// A row sees the rows of its own run of `window`. The last run may be short.
    pub fn forward(&self, x: &Tensor, window: i64, rotation: Option<&Rotation>) -> Tensor {
        let (rows, whole) = (x.size()[0], x.size()[0] / window * window);
        let qkv = self.qkv.forward(&self.attention_norm.forward(x)).view([rows, 3, self.heads, -1]).unbind(1);
        let turn = |heads: &Tensor| rotation.map_or_else(|| heads.shallow_clone(), |rotation| rotation.apply(heads));
        let qkv = [turn(&qkv[0]), turn(&qkv[1]), qkv[2].shallow_clone()];
        let attend = |(start, length): (i64, i64)| {
            let runs =
                |heads: &Tensor| heads.narrow(0, start, length).unflatten(0, [-1, window.min(length)]).transpose(1, 2);
            let [queries, keys, values] = qkv.each_ref().map(runs);
            let mixed =
                Tensor::scaled_dot_product_attention(&queries, &keys, &values, None::<Tensor>, 0.0, false, None, false);
            mixed.transpose(1, 2).reshape([length, -1])
        };
        let mixed: Vec<_> =
            [(0, whole), (whole, rows - whole)].into_iter().filter(|(_, length)| *length > 0).map(attend).collect();
        let x = self.out.forward_plus(&Tensor::cat(&mixed, 0), x);
        self.mlp.forward(&self.mlp_norm.forward(&x)) + x
    }
}
