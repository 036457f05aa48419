//! The talker on the engine: a step gives each sequence its next frame, which is also its next input.

use std::sync::Arc;

use anyhow::Result;
use compute::{BLOCK, Draws, Graphs, KvCache, Layout, Span};
use plane::{Codes, Intake, Profile};
use tch::{Device, Tensor};

use super::config::Codebooks;
use super::network::{Network, Step};
use super::prompt::Prompter;
use super::speaking::{Speaking, step_cost};
use super::{CODEC, WARM_BATCH};
use crate::{Autoregressive, Model, Output, Spec};

const WINDOW_SECONDS: f64 = 4.0;

pub struct Talker {
    network: Network,
    prompter: Arc<Prompter>,
    codebooks: Codebooks,
    cache: KvCache,
    graphs: Graphs,
}

impl Talker {
    pub fn load(spec: &Spec) -> Result<Self> {
        let (config, checkpoint) = super::open(spec)?;
        let (prompter, voices) = Prompter::load(&config, spec)?;
        let network = Network::load(&config, &checkpoint.root(), &voices)?;
        checkpoint.check_all_used(|name| !name.starts_with(CODEC))?;
        let cache = network.transformer.new_cache(spec.cache_tokens, spec.placement)?;
        let graphs = Graphs::new(spec.placement.device);
        Ok(Self { network, prompter: Arc::new(prompter), codebooks: config.codebooks, cache, graphs })
    }

    /// Runs the spans' `inputs`, and gives a frame for each of the states that are `drawing`, and for their padding.
    fn step(&mut self, inputs: Vec<&[i64]>, spans: Vec<Span>, drawing: &[&Speaking]) -> Result<Vec<Vec<i64>>> {
        let completing = spans.iter().filter(|span| span.completes).count();
        let layout = Layout::new(spans, &self.cache);
        // Draws have a bucket of their own, or a prompt's padding would multiply the flow's work.
        let draws = completing.next_power_of_two().min(layout.outputs());
        let width = self.codebooks.acoustic_count as usize;
        let (mut noise, mut end_bias) = (vec![0f32; draws * width], vec![0f32; draws]);
        for ((state, noise), end_bias) in drawing.iter().zip(noise.chunks_mut(width)).zip(&mut end_bias) {
            state.noise.f_copy_data(noise, width)?;
            *end_bias = if state.ignore_eos { f32::NEG_INFINITY } else { 0.0 };
        }
        let step = Step {
            terms: self.network.terms(inputs.into_iter(), layout.rows()),
            layout,
            draws: Draws::new(drawing.iter().map(|state| &state.sampler), draws),
            noise: Tensor::from_slice(&noise).view([draws as i64, width as i64]),
            end_bias: Tensor::from_slice(&end_bias),
        };
        let frames = self.graphs.run(step, |step| self.network.forward(step, &self.cache).into_iter().collect())?;
        Ok(frames.first().map_or(Ok(Vec::new()), |frames| Vec::try_from(frames.to(Device::Cpu)))?)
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
        let sizes = self.cache.warm_up_sizes();
        for &rows in &sizes {
            for &draws in sizes.iter().filter(|&&draws| draws <= rows.min(WARM_BATCH)) {
                // The spans share their blocks, since nothing reads what they give.
                let span = |rows: usize| Span {
                    positions: 0..rows,
                    blocks: (0..rows.div_ceil(BLOCK) as u32).collect(),
                    completes: true,
                };
                self.step(Vec::new(), (1..draws).map(|_| 1).chain([rows + 1 - draws]).map(span).collect(), &[])?;
            }
        }
        Ok(())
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
