//! A timed stand-in for a device, for benchmarks of everything else. It sleeps through each step, and speaks silence.

use std::time::Duration;

use anyhow::{Context, Result};
use plane::{CHUNK_OVERHEAD, Ending, Input, Intake, Need, Payload, Profile, Work};
use serde::Deserialize;
use tch::{Device, Kind, Tensor};

use crate::{Actor, Model, Options, Output, Streaming};

const RATE: u32 = 24_000;
/// 80 ms, as for Qwen3-Omni and Voxtral.
const FRAME_SAMPLES: i64 = 1920;
const STEP_COST: u64 = CHUNK_OVERHEAD + 4 * FRAME_SAMPLES as u64;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Timing {
    step_ms: u64,
}

/// A talker gives a frame for each character, and a decoder a chunk for each frame. A step that takes time serves one
/// request.
pub struct StandIn {
    actor: Actor,
    step: Duration,
}

#[derive(Default)]
pub struct Owed {
    steps: usize,
    ended: bool,
}

impl StandIn {
    pub fn new(actor: Actor, options: &Options) -> Result<Self> {
        let Timing { step_ms } = serde_path_to_error::deserialize(options).context("its `options` are wrong")?;
        Ok(Self { actor, step: Duration::from_millis(step_ms) })
    }
}

impl Work for Owed {
    fn need(&self) -> Need {
        if self.steps > 0 || self.ended { Need::Credit(STEP_COST) } else { Need::Input }
    }

    fn feed(&mut self, payload: Payload) -> Result<()> {
        (self.steps, self.ended) = (payload.units() as usize, payload.is_end());
        Ok(())
    }
}

impl Model for StandIn {
    type State = Owed;

    fn profile(&self) -> Profile {
        Profile { window: 50 * STEP_COST, ..Profile::default() }
    }

    fn intake(&self) -> Intake<Owed> {
        Box::new(|job| match job.input {
            Input::Text(text) => Ok(Owed { steps: text.chars().count(), ended: true }),
            _ => Ok(Owed::default()),
        })
    }

    fn warm_up(&mut self) -> Result<()> {
        Ok(())
    }
}

impl Streaming for StandIn {
    fn batch_limit(&self) -> usize {
        if self.step.is_zero() { usize::MAX } else { 1 }
    }

    fn step(&mut self, states: &mut [&mut Owed]) -> Vec<Result<Vec<Output>>> {
        let zeros = |size: &[i64]| Tensor::zeros(size, (Kind::Float, Device::Cpu));
        let next = |owed: &mut &mut Owed| {
            let Some(left) = owed.steps.checked_sub(1) else { return Payload::End(Ending::default()) };
            std::thread::sleep(self.step);
            owed.steps = left;
            match self.actor {
                Actor::Talker => Payload::Frames { frames: zeros(&[1, 16]), pause_ms: 0, closes: false },
                _ => Payload::Samples { samples: zeros(&[FRAME_SAMPLES]), rate: RATE },
            }
        };
        states.iter_mut().map(next).map(|output| Ok(vec![output])).collect()
    }
}
