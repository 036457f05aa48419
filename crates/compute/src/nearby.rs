//! Attention over a few keys, with no cache.

use tch::{Kind, Tensor};

use crate::cuda;

/// Makes attention causal. The keys have some rows more than the queries, in front, and a row sees that many before its own.
pub(crate) struct Window<'a> {
    /// i64, `[batch]`: the rows that each stream had before the queries. No key lies earlier.
    pub before: &'a Tensor,
    /// f32, `[heads]`: a score is lowered by that much for each row of distance.
    pub slopes: Option<&'a Tensor>,
}

/// Every query sees every key of its own batch. All are `[batch, rows, heads, dim]`, and so is the result.
pub fn attend_within(qkv: [&Tensor; 3]) -> Tensor {
    attend(qkv, None)
}

pub(crate) fn attend(qkv: [&Tensor; 3], window: Option<&Window>) -> Tensor {
    cuda::attend_nearby(qkv, window).unwrap_or_else(|| plain(qkv, window))
}

pub(crate) fn plain(qkv: [&Tensor; 3], window: Option<&Window>) -> Tensor {
    let [queries, keys, values] = qkv.map(|x| x.transpose(1, 2));
    let (rows, earlier) = (queries.size()[2], keys.size()[2] - queries.size()[2]);
    let bias = window.map(|Window { before, slopes }| {
        let places = Tensor::arange_start(-earlier, rows, (Kind::Float, queries.device()));
        let distance = places.narrow(0, earlier, rows).unsqueeze(1) - &places;
        let hidden =
            distance.lt(0).logical_or(&distance.gt(earlier)).logical_or(&(&places + before.view([-1, 1, 1, 1])).lt(0));
        let bias = slopes.map_or_else(|| distance.zeros_like(), |slopes| -slopes.view([-1, 1, 1]) * &distance);
        bias.where_scalarother(&hidden.logical_not(), f64::NEG_INFINITY).to_kind(queries.kind())
    });
    let grouped = keys.size()[1] != queries.size()[1];
    Tensor::scaled_dot_product_attention(&queries, &keys, &values, bias, 0.0, false, None, grouped).transpose(1, 2)
}
