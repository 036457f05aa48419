//! The talker: each step turns a row of text and the frame before into the next frame's codes.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;

use anyhow::Result;
use compute::{Draws, KvCache, Layout, Linear, Placement, Span, Steps, Strategy, Weights};
use plane::{Codes, Intake, Profile};
use tch::Tensor;

use super::backbone::{Backbone, Step, drawing};
use super::config::{Code2WavConfig, Config};
use super::predictor::{Predictor, Scratch};
use super::script::{Policy, Script};
use super::tower::Mlp;
use crate::{Actor, Autoregressive, Model, Options, Output, Spec, Visits};

/// Five seconds, at the published rate.
const WINDOW_FRAMES: u64 = 64;

pub struct Network {
    /// The thinker's.
    embeddings: Tensor,
    text_projection: Mlp,
    hidden_projection: Mlp,
    backbone: Backbone,
    pub head: Linear,
    /// Added to the logits, to leave the codebook and the end. The second row leaves out the end too.
    masks: Tensor,
    pub predictor: Predictor,
    placement: Placement,
}

impl Network {
    pub fn load(config: &Config, root: &Weights) -> Result<Self> {
        let (talker, thinker, weights) = (&config.talker_config, &config.thinker_config.text_config, root.at("talker"));
        let (text, placement) = (&talker.text_config, root.placement());
        let sizes = [thinker.hidden_size, text.intermediate_size, text.hidden_size];
        let projection = |name| Mlp::load(&weights.at(name), ["linear_fc1", "linear_fc2"], sizes, Tensor::silu);
        let masks = Tensor::full([2, text.vocab_size], f64::NEG_INFINITY, placement.options());
        let _ = masks.narrow(1, 0, talker.code_predictor_config.vocab_size).fill_(0);
        let _ = masks.get(0).get(talker.codec_eos_token_id).fill_(0);
        Ok(Self {
            embeddings: root.embeddings(
                "thinker.model.embed_tokens.weight",
                thinker.vocab_size,
                thinker.hidden_size,
            )?,
            text_projection: projection("text_projection")?,
            hidden_projection: projection("hidden_projection")?,
            backbone: Backbone::load(text, &weights.at("model"))?,
            head: Linear::load(&weights, &[("codec_head", text.vocab_size)], text.hidden_size, false)?,
            masks,
            predictor: Predictor::load(talker, &weights)?,
            placement,
        })
    }

    /// The normed hidden states of the step's outputs.
    pub fn forward(&self, layout: &Layout, step: &Step, cache: &KvCache) -> Tensor {
        let text = self.placement.activation(&self.embeddings.index_select(0, &step.ids.select(1, 0)));
        let mut x = self.text_projection.forward(&text) + self.predictor.feedback(&step.ids.slice(1, 1, None, 1));
        if let Some(media) = &step.media {
            x = x.index_copy(
                0,
                &media.rows,
                &self.hidden_projection.forward(&self.placement.activation(&media.values)),
            );
        }
        self.backbone.forward(x, (layout, step), cache, |_, x| x)
    }
}

pub struct Talker {
    policy: Arc<Policy>,
    pub(super) network: Network,
    pub(super) cache: KvCache,
    scratches: HashMap<usize, Scratch>,
    steps: Steps,
}

impl Talker {
    pub fn load(spec: &Spec, options: &Options) -> Result<Self> {
        let policy = Policy::new(Config::read(&spec.path)?, spec.cache_tokens, options)?.into();
        let (_, network) = super::load_network(spec, Actor::Talker, Network::load)?;
        let cache = network.backbone.transformer.new_cache(spec.cache_tokens, spec.placement)?;
        Ok(Self { policy, network, cache, scratches: HashMap::new(), steps: Steps::new(spec.placement.device) })
    }

    /// The codes of a frame for each of `scripts`, which are those that the step completes.
    fn frames(&mut self, step: (Layout, Step), scripts: &[&Script]) -> Result<Vec<Vec<i64>>> {
        let (network, groups, batch) = (&self.network, self.policy.groups(), step.0.outputs());
        let scratch = match self.scratches.entry(batch) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => entry.insert(network.predictor.scratch(batch.max(1))?),
        };
        let rows = || (0..batch).map(|row| scripts.get(row));
        let masks: Vec<_> = rows().map(|script| i64::from(script.is_some_and(|script| script.ignore_eos))).collect();
        let draws =
            |group| rows().map(move |script| script.map_or((Strategy::GREEDY, 0, 0), |script| script.draw(group)));
        let draws = (
            Draws::new(scripts.iter().map(|script| &script.sampler), batch),
            Draws::fresh((1..groups).flat_map(draws)),
        );
        let forward = |layout: &_, step: &_| network.forward(layout, step, &self.cache);
        let codes =
            self.steps.run(step, forward, (Tensor::from_slice(&masks), draws), |hidden, (masks, (first, rest))| {
                let first = first.sample(&(network.head.forward(hidden) + network.masks.index_select(0, masks)));
                let choose = |step, logits| rest.part(step, batch as i64).sample(&logits);
                network.predictor.complete(hidden, first, scratch, choose)
            })?;
        Ok(codes.chunks(groups).take(scripts.len()).map(Vec::from).collect())
    }
}

impl Model for Talker {
    type State = Script;

    fn profile(&self) -> Profile {
        let config = &self.policy.config;
        Profile {
            window: WINDOW_FRAMES * self.policy.frame_cost(),
            units_per_second: Some(
                f64::from(Code2WavConfig::SAMPLE_RATE) / config.code2wav_config.samples_per_frame() as f64,
            ),
            voices: config.talker_config.speaker_id.keys().cloned().collect(),
            replies_only: true,
            ..Profile::default()
        }
    }

    fn intake(&self) -> Intake<Script> {
        let policy = self.policy.clone();
        Box::new(move |job| Script::new(policy.clone(), job))
    }

    fn warm_up(&mut self) -> Result<()> {
        let (steps, ids) = (self.cache.warm_up_steps(), 1 + self.policy.groups());
        steps.into_iter().try_for_each(|spans| self.frames(Step::blank(spans, ids, &self.cache), &[]).map(drop))
    }
}

impl Autoregressive for Talker {
    type Drawn = Codes;

    fn cache_blocks(&self) -> usize {
        self.cache.blocks()
    }

    fn experts_visited(&self) -> Option<Visits> {
        self.policy.config.talker_config.text_config.visits(&self.steps)
    }

    fn run(&mut self, states: &[&Script], spans: Vec<Span>) -> Result<Vec<Vec<i64>>> {
        let scripts: Vec<_> = drawing(states, &spans).into_iter().map(|(script, _)| script).collect();
        self.frames(Step::new(states, spans, &self.cache), &scripts)
    }

    fn commit(&self, script: &mut Script, codes: Vec<i64>) -> Result<Vec<Output>> {
        script.commit(codes)
    }

    fn to_codes(drawn: &Codes) -> Option<Codes> {
        Some(drawn.clone())
    }

    fn from_codes(codes: Codes) -> Option<Codes> {
        Some(codes)
    }
}
