//! The talker on the engine: a step gives each sequence its next frame, which is also its next input.

use std::sync::Arc;

use anyhow::Result;
use compute::{Draws, KvCache, Layout, Span, Steps};
use plane::{Codes, Intake, Profile};
use tch::Tensor;

use super::CODEC;
use super::config::Codebooks;
use super::network::{Chance, Network};
use super::prompt::Prompter;
use super::speaking::{Speaking, step_cost};
use crate::{Autoregressive, Model, Output, Spec};

const WINDOW_SECONDS: f64 = 4.0;

pub struct Talker {
    network: Network,
    prompter: Arc<Prompter>,
    codebooks: Codebooks,
    cache: KvCache,
    steps: Steps,
}

impl Talker {
    pub fn load(spec: &Spec) -> Result<Self> {
        let (config, checkpoint) = super::open(spec)?;
        let (prompter, voices) = Prompter::load(&config, spec)?;
        let network = Network::load(&config, &checkpoint.root(), &voices)?;
        checkpoint.check_all_used(|name| !name.starts_with(CODEC))?;
        let cache = network.transformer.new_cache(spec.cache_tokens, spec.placement)?;
        let steps = Steps::new(spec.placement.device);
        Ok(Self { network, prompter: Arc::new(prompter), codebooks: config.codebooks, cache, steps })
    }

    /// Runs the spans' `inputs`, and gives a frame for each of the states that are `drawing`, and for their padding.
    fn step(&mut self, inputs: Vec<&[i64]>, spans: Vec<Span>, drawing: &[&Speaking]) -> Result<Vec<Vec<i64>>> {
        let layout = Layout::new(spans, &self.cache);
        let (draws, width) = (layout.outputs(), self.codebooks.acoustic_count as usize);
        let (mut noise, mut end_bias) = (vec![0f32; draws * width], vec![0f32; draws]);
        for ((state, noise), end_bias) in drawing.iter().zip(noise.chunks_mut(width)).zip(&mut end_bias) {
            state.noise.f_copy_data(noise, width)?;
            *end_bias = if state.ignore_eos { f32::NEG_INFINITY } else { 0.0 };
        }
        let chance = Chance {
            draws: Draws::new(drawing.iter().map(|state| &state.sampler), draws),
            noise: Tensor::from_slice(&noise).view([draws as i64, width as i64]),
            end_bias: Tensor::from_slice(&end_bias),
        };
        let (network, terms) = (&self.network, self.network.terms(inputs.into_iter(), layout.rows()));
        let forward = |layout: &_, terms: &_| network.forward(terms, layout, &self.cache);
        let codes =
            self.steps.run((layout, terms), forward, chance, |hidden, chance| network.frames(hidden, chance))?;
        Ok(codes.chunks(self.codebooks.count()).map(Vec::from).collect())
    }
}

impl Model for Talker {
    type State = Speaking;

    fn profile(&self) -> Profile {
        let rate = self.prompter.frame_rate;
        let window = step_cost(self.codebooks) * (WINDOW_SECONDS * rate).max(2.0) as u64;
        Profile { window, units_per_second: Some(rate), voices: self.prompter.voice_names(), ..Profile::default() }
    }

    fn intake(&self) -> Intake<Speaking> {
        let (prompter, codebooks) = (self.prompter.clone(), self.codebooks);
        Box::new(move |job| Speaking::new(job, prompter.clone(), codebooks))
    }

    fn warm_up(&mut self) -> Result<()> {
        self.cache.warm_up_steps().into_iter().try_for_each(|spans| self.step(Vec::new(), spans, &[]).map(drop))
    }
}

impl Autoregressive for Talker {
    type Drawn = Codes;

    fn cache_blocks(&self) -> usize {
        self.cache.blocks()
    }

    fn run(&mut self, states: &[&Speaking], spans: Vec<Span>) -> Result<Vec<Vec<i64>>> {
        let (mut inputs, mut drawing) = (Vec::new(), Vec::new());
        for (&state, span) in states.iter().zip(&spans) {
            inputs.extend(span.positions.clone().map(|position| state.input(position)));
            drawing.extend(span.completes.then_some(state));
        }
        self.step(inputs, spans, &drawing)
    }

    fn commit(&self, state: &mut Speaking, drawn: Vec<i64>) -> Result<Vec<Output>> {
        state.commit(drawn)
    }

    fn to_codes(drawn: &Codes) -> Option<Codes> {
        Some(drawn.clone())
    }

    fn from_codes(codes: Codes) -> Option<Codes> {
        Some(codes)
    }
}
