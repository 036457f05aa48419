//! Attention with no mask: within an encoder, and from a decoder to what the encoder gave.

use anyhow::Result;
use tch::{Device, Tensor};

use crate::{Linear, Weights, cpu};

/// Takes `[rows, 3 * heads * dim]` to `[rows, heads * dim]`. Every row sees every other.
pub fn attend_to_all(qkv: &Tensor, heads: i64) -> Tensor {
    match qkv.device() {
        Device::Cpu if qkv.size()[1] % (3 * heads * cpu::LANES as i64) == 0 => cpu::attend_to_all(qkv, heads as usize),
        _ => plain_attention(qkv, heads),
    }
}

fn plain_attention(qkv: &Tensor, heads: i64) -> Tensor {
    let parts = qkv.unflatten(1, [3, heads, -1]).permute([1, 2, 0, 3]).split(1, 0);
    Tensor::scaled_dot_product_attention(&parts[0], &parts[1], &parts[2], None::<Tensor>, 0.0, false, None, false)
        .get(0)
        .transpose(0, 1)
        .flatten(1, 2)
}

/// `[count, depth, columns]`. Each takes its own run of a row's values, and their products stand side by side.
enum Matrices {
    Aten(Tensor),
    Cpu(cpu::Panels, i64),
}

impl Matrices {
    fn new(matrices: &Tensor) -> Self {
        let (count, _, columns) = matrices.size3().expect("matrices are [count, depth, columns]");
        match matrices.device() {
            Device::Cpu if count == 1 || columns % cpu::LANES as i64 == 0 => {
                Self::Cpu(cpu::Panels::new(matrices), count * columns)
            }
            _ => Self::Aten(matrices.shallow_clone()),
        }
    }

    fn multiply(&self, x: &Tensor) -> Tensor {
        match self {
            Self::Cpu(panels, columns) => panels.multiply(x).narrow(1, 0, *columns),
            Self::Aten(matrices) => {
                x.unflatten(1, [matrices.size()[0], -1]).transpose(0, 1).bmm(matrices).transpose(0, 1).flatten(1, 2)
            }
        }
    }
}

/// An encoder's output, as every layer of its decoder reads it.
pub struct Encoded {
    keys: Matrices,
    values: Matrices,
}

impl Encoded {
    /// `rows` is `[positions, width]`.
    pub fn new(rows: &Tensor) -> Self {
        Self { keys: Matrices::new(&rows.tr().unsqueeze(0)), values: Matrices::new(&rows.unsqueeze(0)) }
    }
}

/// The key weights go to the queries, and the value weights to the mixed rows: `q (W x) = (q W) x`. So no layer
/// projects the encoder's rows or keeps a copy of them, which for a short text is less work and far less memory.
pub struct CrossAttention {
    heads: i64,
    query: Linear,
    key: Matrices,
    value: Matrices,
    /// A head's shares add up to 1, so this is added once.
    value_bias: Tensor,
    out: Linear,
}

impl CrossAttention {
    /// Under the names that transformers gives it. A bias on the keys would change no share.
    pub fn load(weights: &Weights, width: i64, heads: i64) -> Result<Self> {
        let by_head = |name| anyhow::Ok(weights.get(name, &[width, width])?.view([heads, -1, width]));
        Ok(Self {
            heads,
            query: Linear::load(weights, &[("q_proj", width)], width, true)?,
            key: Matrices::new(&(by_head("k_proj.weight")? / ((width / heads) as f64).sqrt())),
            value: Matrices::new(&by_head("v_proj.weight")?.transpose(1, 2)),
            value_bias: weights.get("v_proj.bias", &[width])?,
            out: Linear::load(weights, &[("out_proj", width)], width, true)?,
        })
    }

    /// Each of `runs` is a count of `x`'s rows, and what they attend to.
    pub fn forward_plus(&self, x: &Tensor, runs: &[(i64, &Encoded)], residual: &Tensor) -> Tensor {
        let rows = x.size()[0];
        let queries = self.key.multiply(&self.query.forward(x)).reshape([rows * self.heads, -1]);
        let queries = queries.split_with_sizes(runs.iter().map(|(rows, _)| rows * self.heads).collect::<Vec<_>>(), 0);
        let mix = |(queries, (_, encoded)): (&Tensor, &(i64, &Encoded))| {
            encoded.values.multiply(&encoded.keys.multiply(queries).softmax(1, None))
        };
        let mixed = Tensor::cat(&queries.iter().zip(runs).map(mix).collect::<Vec<_>>(), 0).view([rows, -1]);
        self.out.forward_plus(&(self.value.multiply(&mixed) + &self.value_bias), residual)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{assert_close, for_each_cpu_form, noise};
    use crate::{Checkpoint, Placement};

    #[test]
    fn the_cpu_kernels_match_the_aten_forms() {
        for_each_cpu_form(|| {
            for (rows, heads, dim) in [(1, 1, 16), (50, 3, 64), (131, 2, 32)] {
                let qkv = noise(&[rows, 3 * heads * dim]);
                assert_close(&attend_to_all(&qkv, heads), &plain_attention(&qkv, heads), 1e-5);
                for matrices in [noise(&[heads, 7, dim]), noise(&[1, rows, dim]).transpose(1, 2)] {
                    let x = noise(&[rows, matrices.size()[0] * matrices.size()[1]]);
                    assert_close(&Matrices::new(&matrices).multiply(&x), &Matrices::Aten(matrices).multiply(&x), 1e-5);
                }
            }
        });
    }

    #[test]
    fn cross_attention_equals_attention_over_projected_rows() {
        let checkpoint = Checkpoint::random(Placement::CPU);
        let (weights, x, sources) = (checkpoint.root(), noise(&[5, 64]), [noise(&[37, 64]), noise(&[20, 64])]);
        let project = |name: &str, x: &Tensor| {
            // A made-up `matrix` is rounded to bf16, and the keys' and values' weights are not loaded as one.
            let (layer, shape) = (weights.at(name), [64, 64]);
            let weight = if matches!(name, "k_proj" | "v_proj") {
                layer.get("weight", &shape)
            } else {
                layer.matrix("weight", &shape)
            };
            x.linear(&weight.unwrap().to_kind(x.kind()), layer.get("bias", &[64]).ok())
        };
        let heads = |name: &str, x: &Tensor| project(name, x).view([-1, 4, 16]).transpose(0, 1);
        let expected = x.split_with_sizes([2, 3], 0).into_iter().zip(&sources).map(|(x, source)| {
            let shares = (heads("q_proj", &x).bmm(&heads("k_proj", source).transpose(1, 2)) / 4).softmax(2, None);
            project("out_proj", &shares.bmm(&heads("v_proj", source)).transpose(0, 1).flatten(1, 2)) + x
        });
        let [first, second] = sources.each_ref().map(Encoded::new);
        let actual = CrossAttention::load(&weights, 64, 4).unwrap().forward_plus(&x, &[(2, &first), (3, &second)], &x);
        assert_close(&actual, &Tensor::cat(&expected.collect::<Vec<_>>(), 0), 1e-5);
    }
}
