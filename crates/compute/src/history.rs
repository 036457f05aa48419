//! The state of causal decoders that stream, batched across requests.
//!
//! Every causal layer needs only the last few rows of its own input. A request keeps all of those in one flat tensor,
//! so a batch is one stack, a step has fixed shapes for a graph, and dropping the tensor is the reset.

use tch::{Kind, Tensor};

/// The past of each request in a batch, for the length of one step. Layers read it in the order that they run.
pub struct History {
    /// `[batch, size]`. None is the start of every stream.
    past: Option<Tensor>,
    read: i64,
    next: Vec<Tensor>,
}

impl History {
    /// `past` stacks rows that [`Self::finish`] gave. A stream that is starting has a row of zeros.
    pub fn new(past: Option<&Tensor>) -> Self {
        Self { past: past.map(Tensor::shallow_clone), read: 0, next: Vec::new() }
    }

    /// Puts the `keep` rows that came before in front of `x`, which is `[batch, rows, channels]`.
    pub fn extend(&mut self, x: &Tensor, keep: i64) -> Tensor {
        let (batch, rows, channels) = x.size3().expect("a stream is [batch, rows, channels]");
        let before = match &self.past {
            Some(past) => past.narrow(1, self.read, keep * channels).view([batch, keep, channels]),
            None => Tensor::zeros([batch, keep, channels], (x.kind(), x.device())),
        };
        self.read += keep * channels;
        let extended = Tensor::cat(&[&before, x], 1);
        self.next.push(extended.narrow(1, rows, keep).flatten(1, 2));
        extended
    }

    /// Attention in which a row sees itself and the `window` rows before it.
    ///
    /// The first three are `[batch, rows, heads, dim]`, and so is the result. `before` is `[batch]`: the rows that each
    /// stream had before these. `slopes` is `[heads]`, and lowers a score by that much for each row of distance.
    pub fn attend(
        &mut self,
        [queries, keys, values]: [&Tensor; 3],
        window: i64,
        before: &Tensor,
        slopes: Option<&Tensor>,
    ) -> Tensor {
        let (batch, rows, heads, dim) = queries.size4().expect("heads are [batch, rows, heads, dim]");
        let [keys, values] = [keys, values]
            .map(|x| self.extend(&x.flatten(2, 3), window).view([batch, window + rows, -1, dim]).transpose(1, 2));
        let places = Tensor::arange_start(-window, rows, (Kind::Float, queries.device()));
        let distance = places.narrow(0, window, rows).unsqueeze(1) - &places;
        let hidden =
            distance.lt(0).logical_or(&distance.gt(window)).logical_or(&(&places + before.view([-1, 1, 1, 1])).lt(0));
        let bias = slopes.map_or_else(|| distance.zeros_like(), |slopes| -slopes.view([-1, 1, 1]) * &distance);
        let bias = bias.where_scalarother(&hidden.logical_not(), f64::NEG_INFINITY).to_kind(queries.kind());
        let grouped = keys.size()[1] != heads;
        Tensor::scaled_dot_product_attention(
            &queries.transpose(1, 2),
            &keys,
            &values,
            Some(bias),
            0.0,
            false,
            None,
            grouped,
        )
        .transpose(1, 2)
    }

    /// `[batch, size]`: each request's past for its next step.
    pub fn finish(self) -> Tensor {
        Tensor::cat(&self.next, 1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Conv;
    use crate::testing::{assert_close, noise};

    #[test]
    fn chunks_of_any_size_join_into_the_whole() {
        let (conv, slopes, x) = (Conv::new(&noise(&[8, 5, 3]), None, 2), noise(&[2]).abs(), noise(&[3, 20, 5]));
        let stream = |size: i64| {
            let mut past = None;
            let step = |(index, x): (i64, Tensor)| {
                let mut history = History::new(past.as_ref());
                let heads = conv.forward_batch(&history.extend(&x, conv.reach()), None).unflatten(2, [2, 4]);
                let mixed = history.attend([&heads; 3], 4, &Tensor::from_slice(&[index * size; 3]), Some(&slopes));
                past = Some(history.finish());
                mixed
            };
            Tensor::cat(&(0..).zip(x.split(size, 1)).map(step).collect::<Vec<_>>(), 1)
        };
        [1, 3, 7].into_iter().for_each(|size| assert_close(&stream(size), &stream(20), 1e-5));
    }
}
