//! A sum that is put off until the norm after it, which then makes both in one pass over memory.

use tch::{Kind, Tensor};

use crate::cuda;

/// `base + bias + gate * update`. Sequences lie along the first axis, and channels along the last.
///
/// A bias is f32 `[width]`. A gate, a scale or a shift may also be `[sequences, 1, width]`.
pub struct Sum {
    pub(crate) base: Tensor,
    pub(crate) bias: Option<Tensor>,
    pub(crate) update: Option<(Tensor, Option<Tensor>)>,
}

/// A layer norm if it has a shift, and else an RMS norm. It is computed in f32.
#[derive(Clone, Copy)]
pub struct RowNorm<'a> {
    pub scale: &'a Tensor,
    pub shift: Option<&'a Tensor>,
    pub epsilon: f64,
    pub then: Then<'a>,
}

#[derive(Clone, Copy)]
pub enum Then<'a> {
    Nothing,
    Silu,
    /// Turns each head's neighbouring channels, by the cosines and sines in f32 `[tokens, 1, pairs, 2]`.
    Rotate(&'a Tensor),
}

impl From<Tensor> for Sum {
    fn from(base: Tensor) -> Self {
        Self { base, bias: None, update: None }
    }
}

impl Sum {
    pub fn biased(base: Tensor, bias: &Tensor) -> Self {
        Self { base, bias: Some(bias.shallow_clone()), update: None }
    }

    pub fn add(&mut self, update: Tensor, gate: Option<&Tensor>) {
        if self.update.is_some() {
            self.value();
        }
        self.update = Some((update, gate.map(Tensor::shallow_clone)));
    }

    /// It costs a pass of its own, unless a norm has added the update.
    pub fn value(&mut self) -> &Tensor {
        let kind = self.base.kind();
        if let Some(bias) = self.bias.take() {
            self.base = &self.base + bias.to_kind(kind);
        }
        match self.update.take() {
            Some((update, Some(gate))) => self.base = self.base.addcmul(&update, &gate).to_kind(kind),
            Some((update, None)) => self.base = &self.base + update,
            None => {}
        }
        &self.base
    }

    pub fn size(&self) -> Vec<i64> {
        self.base.size()
    }

    pub fn norm(&mut self, norm: RowNorm) -> Tensor {
        let mut out = Tensor::empty(self.size(), (self.base.kind(), self.base.device()));
        self.norm_into(norm, &mut out);
        out
    }

    /// `out` is contiguous.
    pub fn norm_into(&mut self, norm: RowNorm, out: &mut Tensor) {
        let turns_whole_runs = !matches!(norm.then, Then::Rotate(turns) if turns.size()[2] % 4 != 0);
        if !(cuda::rows::takes(&self.base) && turns_whole_runs) {
            out.copy_(&self.plain_norm(norm));
        } else if let Some(total) = cuda::rows::add_and_norm(self, &norm, out) {
            *self = total.into();
        }
    }

    /// The result is f32.
    pub(crate) fn plain_norm(&mut self, RowNorm { scale, shift, epsilon, then }: RowNorm) -> Tensor {
        let x = self.value().to_kind(Kind::Float);
        let (width, none) = ([x.size()[x.dim() - 1]], None::<Tensor>);
        let mut normed = match shift {
            Some(shift) => shift.addcmul(&x.layer_norm(width, none.as_ref(), None, epsilon, false), scale),
            None => x.rms_norm(width, none, epsilon) * scale,
        };
        match then {
            Then::Nothing => normed,
            Then::Silu => normed.silu_(),
            Then::Rotate(turns) => {
                let pairs = normed.unflatten(-1, [-1, turns.size()[2], 2]).view_as_complex();
                (pairs * turns.view_as_complex()).view_as_real().flatten(-3, -1)
            }
        }
    }
}
