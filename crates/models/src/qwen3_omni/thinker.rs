//! The thinker: it writes the reply, and briefs the talker.

use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use compute::{BLOCK, Draws, KvCache, Layout, Linear, Placement, Sampler, Span, Steps, Weights};
use plane::{Fault, Intake, Job, Need, Payload, Profile, Work};
use tch::Tensor;

use super::backbone::{Backbone, MediaRows, Position, Rows, Step, drawing, joined};
use super::briefing::{Briefing, CLOSING, signal};
use super::config::Config;
use super::prompt::{self, Positions, Row};
use crate::chat::{ChatFormat, Conversation};
use crate::{Actor, Autoregressive, Model, Output, Sequence, Spec, Visits, wire};

pub struct Network {
    embeddings: Tensor,
    backbone: Backbone,
    pub head: Linear,
    talkers_layer: usize,
    placement: Placement,
}

pub struct Memory {
    pub cache: KvCache,
    /// The talker's hidden state for each slot of the cache that holds a media row. Kept beside the keys and values,
    /// it is there when a prefix is reused, and through any number of prefill chunks.
    hidden: Tensor,
}

impl Network {
    pub fn load(config: &Config, weights: &Weights) -> Result<Self> {
        let (text, weights) = (&config.thinker_config.text_config, weights.at("thinker"));
        Ok(Self {
            embeddings: weights.embeddings("model.embed_tokens.weight", text.vocab_size, text.hidden_size)?,
            head: Linear::load(&weights, &[("lm_head", text.vocab_size)], text.hidden_size, false)?,
            backbone: Backbone::load(text, &weights.at("model"))?,
            talkers_layer: config.talker_config.accept_hidden_layer - 1,
            placement: weights.placement(),
        })
    }

    /// The normed hidden states of the step's outputs.
    pub fn forward(&self, layout: &Layout, step: &Step, Memory { cache, hidden }: &Memory) -> Tensor {
        let x = self.placement.activation(&self.embeddings.index_select(0, &step.ids.view(-1)));
        let Some(media) = &step.media else {
            return self.backbone.forward(x, (layout, step), cache, |_, x| x);
        };
        // A media row has its embedding, and then what is added to it after each of the first layers.
        let levels = self.placement.activation(&media.values).unbind(1);
        let after = |layer: usize, x: Tensor| {
            if layer == self.talkers_layer {
                let _ = hidden.shallow_clone().index_copy_(0, &media.slots, &x.index_select(0, &media.rows));
            }
            levels.get(layer + 1).into_iter().fold(x, |x, level| x.index_add(0, &media.rows, level))
        };
        self.backbone.forward(x.index_copy(0, &media.rows, &levels[0]), (layout, step), cache, after)
    }
}

pub struct Thinker {
    config: Arc<Config>,
    format: Arc<ChatFormat>,
    pub(super) network: Network,
    pub(super) memory: Memory,
    steps: Steps,
}

pub struct Thinking {
    conversation: Conversation,
    prompt: Vec<Row>,
    positions: Positions,
    /// The encoder's tensors so far, until its stream ends.
    arriving: Option<Vec<Tensor>>,
    /// The levels of a media row, and their width.
    media_shape: [i64; 2],
    media: Option<MediaRows>,
    spoken: bool,
    /// Until it is sent.
    briefing: Option<Briefing>,
}

impl Thinker {
    pub fn load(spec: &Spec) -> Result<Self> {
        let config = Config::read(&spec.path)?;
        let text = &config.thinker_config.text_config;
        let context = spec.cache_tokens.min(text.max_position_embeddings);
        let format = prompt::load_format(&config, &spec.path, context, spec.random_weights)?;
        let (_, network) = super::load_network(spec, Actor::Thinker, Network::load)?;
        let cache = network.backbone.transformer.new_cache(spec.cache_tokens, spec.placement)?;
        let hidden = Tensor::f_empty([(cache.blocks() * BLOCK) as i64, text.hidden_size], spec.placement.options())?;
        let (memory, steps) = (Memory { cache, hidden }, Steps::new(spec.placement.device));
        Ok(Self { config: config.into(), format: format.into(), network, memory, steps })
    }

    fn draw<'a>(&mut self, step: (Layout, Step), samplers: impl IntoIterator<Item = &'a Sampler>) -> Result<Vec<i64>> {
        let (network, draws) = (&self.network, Draws::new(samplers, step.0.outputs()));
        let forward = |layout: &_, step: &_| network.forward(layout, step, &self.memory);
        self.steps.run(step, forward, draws, |hidden, draws| draws.sample(&network.head.forward(hidden)))
    }
}

impl Thinking {
    fn new(config: &Config, format: &ChatFormat, job: Job) -> Result<Self, Fault> {
        let (prompt, spoken) = (prompt::rows(config, format, &job)?, job.speech.is_some());
        let mut conversation = format.converse(job, &prompt.iter().map(|row| row.id).collect::<Vec<_>>())?;
        conversation.keys.iter_mut().zip(&prompt).for_each(|(key, row)| *key = row.key);
        let levels = 1 + config.thinker_config.vision_config.deepstack_visual_indexes.len() as i64;
        Ok(Self {
            positions: Positions::of(&prompt),
            arriving: prompt.iter().any(|row| row.media.is_some()).then(Vec::new),
            media_shape: [levels, config.thinker_config.text_config.hidden_size],
            media: None,
            spoken,
            briefing: spoken.then(|| Briefing::new(config, &prompt, conversation.reply.may_withhold())),
            conversation,
            prompt,
        })
    }
}

impl Work for Thinking {
    fn need(&self) -> Need {
        if self.arriving.is_some() { Need::Input } else { Need::Credit(0) }
    }

    fn feed(&mut self, payload: Payload) -> Result<()> {
        let [levels, width] = self.media_shape;
        match (payload, &mut self.arriving) {
            // A sound has only its embedding.
            (Payload::Conditioning { tensor, .. }, Some(tracks)) => {
                let given = if tensor.shape.get(1) == Some(&1) { 1 } else { levels };
                let track = wire::receive_activations(&tensor, &[given, width])?;
                tracks.push(if given == levels { track } else { track.constant_pad_nd([0, 0, 0, levels - given]) });
            }
            (Payload::End(_), Some(tracks)) => {
                let media = self.prompt.iter().enumerate().filter_map(|(index, row)| Some((index, row.media?.source)));
                let ((rows, sources), values): ((Vec<_>, Vec<_>), _) = (media.unzip(), joined(tracks)?);
                ensure!(values.size()[0] == rows.len() as i64, "the encoder is not this model's");
                // Only a video's sound is woven out of order.
                let values =
                    if sources.is_sorted() { values } else { values.index_select(0, &Tensor::from_slice(&sources)) };
                self.media = Some(MediaRows { rows, values });
                self.arriving = None;
            }
            _ => bail!("this thinker takes only its own encoder's output"),
        }
        Ok(())
    }
}

impl Sequence for Thinking {
    fn keys(&self) -> &[u64] {
        &self.conversation.keys
    }
}

impl Rows for Thinking {
    fn ids(&self, row: usize, ids: &mut Vec<i64>) {
        ids.push(self.prompt.get(row).map_or(self.keys()[row] as i64, |row| row.id.into()));
    }

    fn position(&self, row: usize) -> Position {
        self.positions.at(row)
    }

    fn media(&self) -> Option<&MediaRows> {
        self.media.as_ref()
    }
}

impl Model for Thinker {
    type State = Thinking;

    /// The window covers the whole reply, and the briefing.
    fn profile(&self) -> Profile {
        Profile { window: self.format.window() + 4 * self.memory.hidden.numel() as u64, ..Profile::default() }
    }

    fn intake(&self) -> Intake<Thinking> {
        let (config, format) = (self.config.clone(), self.format.clone());
        Box::new(move |job| Thinking::new(&config, &format, job))
    }

    fn warm_up(&mut self) -> Result<()> {
        let mut steps = self.memory.cache.warm_up_steps().into_iter();
        steps.try_for_each(|spans| self.draw(Step::blank(spans, 1, &self.memory.cache), []).map(drop))
    }
}

impl Autoregressive for Thinker {
    /// A token, and the hidden states of a briefing that is due.
    type Drawn = (i64, Option<Tensor>);

    fn cache_blocks(&self) -> usize {
        self.memory.cache.blocks()
    }

    fn experts_visited(&self) -> Option<Visits> {
        self.config.thinker_config.text_config.visits(&self.steps)
    }

    fn run(&mut self, states: &[&Thinking], spans: Vec<Span>) -> Result<Vec<Self::Drawn>> {
        let (drawing, step) = (drawing(states, &spans), Step::new(states, spans, &self.memory.cache));
        let tokens = self.draw(step, drawing.iter().map(|(state, _)| &state.conversation.reply.sampler))?;
        let hidden = |(state, span): &(&Thinking, Span)| {
            let slots: Vec<_> = state.briefing.as_ref()?.media_rows.iter().map(|&row| span.slot(row)).collect();
            let hidden = &self.memory.hidden;
            (!slots.is_empty()).then(|| hidden.index_select(0, &Tensor::from_slice(&slots).to(hidden.device())))
        };
        Ok(tokens.into_iter().zip(drawing.iter().map(hidden)).collect())
    }

    fn commit(&self, state: &mut Thinking, (token, hidden): Self::Drawn) -> Result<Vec<Output>> {
        let mut outputs = state.briefing.take().map_or_else(Vec::new, |briefing| briefing.into_outputs(hidden));
        outputs.extend(state.conversation.commit(token)?);
        if state.spoken && outputs.last().is_some_and(Payload::is_end) {
            outputs.insert(outputs.len() - 2, signal(CLOSING));
        }
        Ok(outputs)
    }
}
