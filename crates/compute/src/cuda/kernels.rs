//! Attention and sampling, in f32 and bf16.

use tch::{Kind, Tensor};

use super::program::{Program, address};
use crate::attention::Mixing;
use crate::{BLOCK, Draws, Heads};

fn attention_program(Heads { query, kv, dim }: Heads, kind: Kind) -> Program {
    let element = if kind == Kind::Float { "float" } else { "bf16" };
    let definitions =
        format!("typedef {element} T; constexpr int HEADS = {query}, KV_HEADS = {kv}, DIM = {dim}, BLOCK = {BLOCK};");
    Program { definitions, source: include_str!("attention.cu") }
}

pub fn attend(mixing: &Mixing) -> Tensor {
    let Mixing { heads, qkv, head_norms, rotation, layout, cache } = *mixing;
    let (kind, rows) = (qkv.kind(), layout.rows() as i64);
    let output = Tensor::empty([rows, heads.query * heads.dim], (kind, qkv.device()));
    let [qkv, keys, values, mixed] = [qkv, &cache.keys, &cache.values, &output].map(|tensor| address(tensor, kind));
    let [cos, sin] = [&rotation.cos, &rotation.sin].map(|tensor| address(tensor, Kind::Float));
    let [query_norm, key_norm] =
        head_norms.map_or([0, 0], |norms| norms.each_ref().map(|norm| address(&norm.weight, kind)));
    let epsilon = head_norms.map_or(0.0, |norms| norms[0].epsilon).to_bits();
    let (program, index) = (attention_program(heads, kind), address(&layout.index, Kind::Int));
    // SAFETY: `Mixing::run` checked the shapes, and `Layout::new` that every block lies in the cache.
    unsafe {
        let arguments = [qkv, query_norm, key_norm, epsilon, cos, sin, index, keys, values, mixed];
        program.launch(c"prepare_heads", (rows, heads.query + heads.kv), 32, &arguments);
        program.launch(c"attend", (rows, heads.query), 512, &[index, keys, values, mixed]);
    }
    output
}

fn sampling_program() -> Program {
    Program { definitions: String::new(), source: include_str!("sampling.cu") }
}

/// Overwrites the logits.
pub fn sample(logits: &Tensor, draws: &Draws) -> Tensor {
    let (rows, vocabulary) = logits.size2().expect("logits are a matrix");
    let tokens = Tensor::empty([rows], (Kind::Int64, logits.device()));
    let arguments = [
        address(logits, Kind::Float),
        vocabulary as u64,
        address(&draws.settings, Kind::Float),
        address(&draws.seen, Kind::Int),
        address(&tokens, Kind::Int64),
    ];
    // SAFETY: `Draws::sample` checked the rows, and the kernel checks each token against the vocabulary.
    unsafe { sampling_program().launch(c"sample", (rows, 1), 1024, &arguments) };
    tokens
}

#[cfg(test)]
mod tests {
    use super::super::fused::{pointwise_program, product_program, route_program};
    use super::*;
    use crate::Routing;

    #[test]
    fn every_kernel_compiles() {
        let heads = Heads { query: 32, kv: 4, dim: 128 };
        let programs = [
            (attention_program(heads, Kind::Float), "attend"),
            (attention_program(heads, Kind::BFloat16), "attend"),
            (sampling_program(), "sample"),
            (product_program(2, true, true, false), "product"),
            (product_program(1, false, false, true), "product"),
            (route_program(Routing { experts: 128, per_row: 8, normalized: true }), "route"),
            (pointwise_program(), "snake"),
        ];
        for ((program, kernel), hopper) in programs.iter().flat_map(|entry| [(entry, false), (entry, true)]) {
            assert!(program.compile(hopper).unwrap().to_string_lossy().contains(&format!(".entry {kernel}(")));
        }
    }
}
