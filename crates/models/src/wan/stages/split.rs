//! A request's two guidance branches on two replicas. The leader has the solver, and runs the prompt. At each step
//! it sends the latents to the helper, which answers with the negative prompt's velocity.

use anyhow::{Context, Result, ensure};
use plane::{Payload, RawTensor, Role};
use tch::{Kind, Tensor};

use crate::wan::{Denoiser, Denoising};
use crate::{Output, wire};

/// A step takes the leader three turns, since what a turn sends leaves only when it ends.
#[derive(Default)]
pub struct Split {
    has_asked: bool,
    /// The leader's velocity, while it waits for the helper's.
    own: Option<Tensor>,
    /// A step's index, and its latents or its velocity.
    received: Option<(usize, RawTensor)>,
}

impl Split {
    pub fn awaits(&self, role: Role) -> bool {
        self.received.is_none() && (role == Role::Helper || self.own.is_some())
    }

    pub fn receive(&mut self, step: u32, tensor: RawTensor) -> Result<()> {
        ensure!(self.received.replace((step as usize, tensor)).is_none(), "the other replica sent two steps at once");
        Ok(())
    }

    /// Gives what is to be sent, or None if the turn has completed a step.
    pub fn turn(&mut self, role: Role, denoiser: &Denoiser, request: &mut Denoising) -> Result<Option<Vec<Output>>> {
        let send = |step: usize, tensor| Some(vec![Payload::Branch { step: step as u32, tensor }]);
        let index = request.step_index();
        if role == Role::Helper {
            let (step, latents) = self.take(request)?;
            return Ok(send(step, denoiser.predict_branch(request, 1, step, &latents)));
        }
        if let Some(own) = self.own.take() {
            let (step, other) = self.take(request)?;
            ensure!(step == index, "the other replica answered step {step} in place of {index}");
            let other = other.to(own.device());
            request.advance(&[own, other]);
        } else if std::mem::take(&mut self.has_asked) {
            self.own = Some(denoiser.predict_branch(request, 0, index, &request.current()));
            return Ok(Some(Vec::new()));
        } else if request.skips() {
            request.advance(&[]);
        } else {
            self.has_asked = true;
            return Ok(send(index, request.current()));
        }
        Ok(None)
    }

    fn take(&mut self, request: &Denoising) -> Result<(usize, Tensor)> {
        let (step, raw) = self.received.take().context("the other replica has sent nothing")?;
        let (tensor, plan) = (wire::receive(&raw, Kind::Float, &request.plan().latent_shape[1..])?, request.plan());
        ensure!(step < plan.steps() && tensor.size() == plan.latent_shape, "the other replica has another plan");
        Ok((step, tensor))
    }
}
