//! Attention and sampling.

use tch::{Kind, Tensor};

use super::operands::{bf16, blocks, new, strided};
use super::program::{Program, address};
use crate::attention::Mixing;
use crate::nearby::Window;
use crate::{BLOCK, Draws, Heads};

/// About twice the warps that an H100 runs at once.
const ATTENDING_WARPS: i64 = 2048;

fn attention_program(Heads { query, kv, dim }: Heads, kind: Kind, tiled: bool) -> Program {
    let element = if kind == Kind::Float { "float" } else { "bf16" };
    let definitions =
        format!("typedef {element} T; constexpr int HEADS = {query}, KV_HEADS = {kv}, DIM = {dim}, BLOCK = {BLOCK};");
    let source = if tiled { include_str!("tiled_attention.cu") } else { include_str!("attention.cu") };
    Program { definitions, source }
}

pub fn has_tiled_attention(heads: Heads, kind: Kind) -> bool {
    kind == Kind::BFloat16 && [64, 128].contains(&heads.dim) && heads.query / heads.kv <= 16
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
    let (program, index) = (attention_program(heads, kind, false), address(&layout.index, Kind::Int));
    // SAFETY: `Mixing::run` checked the shapes, and `Layout::new` that every block lies in the cache.
    unsafe {
        let arguments = [qkv, query_norm, key_norm, epsilon, cos, sin, index, keys, values, mixed];
        program.launch(c"prepare_heads", (rows, blocks(heads.query + heads.kv, 4)), 128, &arguments);
        if !has_tiled_attention(heads, kind) {
            program.launch(c"attend", (rows, heads.query), 512, &[index, keys, values, mixed]);
            return output;
        }
        let splits = (ATTENDING_WARPS / (rows * heads.kv)).clamp(1, 32).min(layout.most_blocks as i64);
        let parts = (splits > 1).then(|| new([rows * heads.query * splits, heads.dim + 4], Kind::Float, &output));
        let (program, parts) =
            (attention_program(heads, kind, true), parts.as_ref().map_or(0, |parts| address(parts, Kind::Float)));
        let arguments = [index, rows as u64, splits as u64, keys, values, mixed, parts];
        program.launch(c"attend_tiles", (blocks(rows, 4), heads.kv * splits), 32 * rows.min(4) as u32, &arguments);
        if splits > 1 {
            program.launch(c"join", (rows, heads.query), heads.dim as u32, &[index, parts, splits as u64, mixed]);
        }
    }
    output
}

fn nearby_program(dim: i64) -> Program {
    Program { definitions: format!("constexpr int DIM = {dim};"), source: include_str!("nearby.cu") }
}

pub fn attend_nearby(qkv: [&Tensor; 3], window: Option<&Window>) -> Option<Tensor> {
    let ((batch, rows, heads, dim), (_, seen, kv, _)) = (qkv[0].size4().ok()?, qkv[1].size4().ok()?);
    let operand = |x| {
        strided(x)
            .filter(|(_, [_, _, head])| *head == dim as u64)
            .map(|(at, strides)| (at, strides.map(|stride| stride / 8)))
    };
    let [(queries, [query_batch, query_row, _]), (keys, strides), (values, value_strides)] =
        [operand(qkv[0])?, operand(qkv[1])?, operand(qkv[2])?];
    let fits = qkv[1..].iter().all(|x| x.size() == [batch, seen, kv, dim])
        && window.is_none_or(|window| {
            window.before.size() == [batch] && window.slopes.is_none_or(|slopes| slopes.size() == [heads])
        });
    if !fits || seen < rows || heads % kv != 0 || strides != value_strides || ![64, 128].contains(&dim) {
        return None;
    }
    let (span, before) = window.map_or((seen, 0), |window| (seen - rows + 1, address(window.before, Kind::Int64)));
    let slopes = window.and_then(|window| window.slopes).map_or(0, |slopes| address(slopes, Kind::Float));
    let (output, grid) = (new([batch, rows, heads, dim], Kind::BFloat16, qkv[0]), (batch * rows, blocks(heads, 4)));
    let ([key_batch, key_row, _], [rows, heads, group, span]) =
        (strides, [rows, heads, heads / kv, span].map(|size| size as u64));
    let arguments = [
        queries,
        query_batch,
        query_row,
        keys,
        values,
        key_batch,
        key_row,
        rows,
        heads,
        group,
        span,
        before,
        slopes,
        bf16(&output),
    ];
    // SAFETY: the shapes were checked above.
    unsafe { nearby_program(dim).launch(c"attend_nearby", grid, 128, &arguments) };
    Some(output)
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
    use super::super::product::Tiling;
    use super::super::{pointwise, route};
    use super::*;
    use crate::Routing;

    #[test]
    fn every_kernel_compiles() {
        let heads = Heads { query: 32, kv: 4, dim: 128 };
        let tiling = Tiling::routed(8, 768);
        let programs = [
            (attention_program(heads, Kind::Float, false), "attend"),
            (attention_program(heads, Kind::BFloat16, false), "attend"),
            (attention_program(heads, Kind::BFloat16, true), "attend_tiles"),
            (nearby_program(64), "attend_nearby"),
            (sampling_program(), "sample"),
            (tiling.program(true, true, false), "product"),
            (tiling.program(false, false, true), "product"),
            (route::program(Routing { experts: 128, per_row: 8, normalized: true }), "route"),
            (pointwise::program(), "snake"),
        ];
        for ((program, kernel), hopper) in programs.iter().flat_map(|entry| [(entry, false), (entry, true)]) {
            assert!(program.compile(hopper).unwrap().to_string_lossy().contains(&format!(".entry {kernel}(")));
        }
    }
}
