//! The state of causal decoders that stream, batched across requests.
//!
//! Every causal layer needs only the last few rows of its own input. A request keeps all of those in one flat tensor,
//! so a batch is one stack, a step has fixed shapes for a graph, and dropping the tensor is the reset.

use tch::{Kind, Tensor};

use crate::nearby::{self, Window};
use crate::{Conv, Snake, cuda};

/// The past of each request in a batch, for the length of one step. Layers read it in the order that they run.
pub struct History {
    /// `[batch, size]`. None is the start of every stream.
    past: Option<Tensor>,
    read: i64,
    next: Vec<Tensor>,
}

/// The input of a causal layer.
pub(crate) struct Unfolding<'a> {
    /// `[batch, rows, channels]`
    pub x: &'a Tensor,
    /// `[batch, earlier rows * channels]`
    pub past: Option<&'a Tensor>,
    pub snake: Option<&'a Snake>,
    pub starts: Option<&'a Tensor>,
}

impl Unfolding<'_> {
    /// The past and then the new rows, and the next past.
    pub fn plain(&self) -> [Tensor; 2] {
        let (batch, rows, channels) = self.x.size3().expect("a stream is [batch, rows, channels]");
        let mut x = self.snake.map_or_else(|| self.x.shallow_clone(), |snake| snake.forward(self.x));
        if let Some(starts) = self.starts {
            let early = Tensor::arange(rows, (Kind::Int64, x.device())).lt_tensor(&starts.unsqueeze(1));
            x = x.masked_fill(&early.unsqueeze(2), 0);
        }
        let extended = self.past.into_iter().fold(x, |x, past| Tensor::cat(&[past.view([batch, -1, channels]), x], 1));
        let next = extended.slice(1, rows, None, 1).flatten(1, 2);
        [extended, next]
    }
}

impl History {
    /// `past` stacks rows that [`Self::finish`] gave. A stream that is starting has a row of zeros.
    pub fn new(past: Option<&Tensor>) -> Self {
        Self { past: past.map(Tensor::shallow_clone), read: 0, next: Vec::new() }
    }

    /// The next layer's `keep` rows, if it has any.
    fn recall(&mut self, x: &Tensor, keep: i64) -> Option<Tensor> {
        let (batch, size) = (x.size()[0], Some(keep * x.size()[2]).filter(|&size| size > 0)?);
        self.read += size;
        Some(match &self.past {
            Some(past) => past.narrow(1, self.read - size, size),
            None => Tensor::zeros([batch, size], (x.kind(), x.device())),
        })
    }

    /// Puts the `keep` rows that came before in front of `x`, which is `[batch, rows, channels]`.
    pub fn extend(&mut self, x: &Tensor, keep: i64) -> Tensor {
        let past = self.recall(x, keep);
        let unfolding = Unfolding { x, past: past.as_ref(), snake: None, starts: None };
        let [extended, next] = cuda::unfold(&unfolding, 1, 1).unwrap_or_else(|| unfolding.plain());
        self.next.push(next);
        extended
    }

    /// A causal convolution, after any snake. `starts` is i64 `[batch]`: rows of `x` before these count as zeros.
    pub fn convolve(&mut self, conv: &Conv, x: &Tensor, snake: Option<&Snake>, starts: Option<&Tensor>) -> Tensor {
        let past = self.recall(x, conv.reach());
        let [output, next] = conv.forward_unfolding(&Unfolding { x, past: past.as_ref(), snake, starts });
        self.next.push(next);
        output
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
        let dim = queries.size()[3];
        let [keys, values] = [keys, values].map(|x| self.extend(&x.flatten(2, 3), window).unflatten(2, [-1, dim]));
        nearby::attend([queries, &keys, &values], Some(&Window { before, slopes }))
    }

    /// `[batch, size]`: each request's past for its next step.
    pub fn finish(self) -> Tensor {
        Tensor::cat(&self.next, 1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{assert_close, noise};

    #[test]
    fn chunks_of_any_size_join_into_the_whole() {
        let (conv, slopes, x) = (Conv::new(&noise(&[8, 5, 3]), None, 2), noise(&[2]).abs(), noise(&[3, 20, 5]));
        let stream = |size: i64| {
            let mut past = None;
            let step = |(index, x): (i64, Tensor)| {
                let mut history = History::new(past.as_ref());
                let heads = history.convolve(&conv, &x, None, None).unflatten(2, [2, 4]);
                let mixed = history.attend([&heads; 3], 4, &Tensor::from_slice(&[index * size; 3]), Some(&slopes));
                past = Some(history.finish());
                mixed
            };
            Tensor::cat(&(0..).zip(x.split(size, 1)).map(step).collect::<Vec<_>>(), 1)
        };
        [1, 3, 7].into_iter().for_each(|size| assert_close(&stream(size), &stream(20), 1e-5));
    }
}
