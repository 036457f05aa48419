//! Dense Llama, Qwen2 and Qwen3 checkpoints, as thinkers.

mod config;
mod network;

use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use compute::{Checkpoint, Draws, KvCache, Layout, Placement, Sampler, Span, Steps};
use plane::{Intake, Profile};

use crate::chat::{ChatFormat, Dialogue, TOOL_TEMPLATE};
use crate::files::gather_weights;
use crate::{Autoregressive, Fetch, Footprint, Model, Output, Sequence, Spec};
use config::Config;
pub(crate) use network::LayerShape;
use network::Network;

pub(crate) fn gather(source: &dyn Fetch, folder: &Path, random_weights: bool) -> Result<()> {
    // Optional files come first, so a cache that has the rest is whole.
    for name in ["generation_config.json", "chat_template.jinja", TOOL_TEMPLATE] {
        source.find(&folder.join(name))?;
    }
    for name in ["tokenizer_config.json", "tokenizer.json"].map(|name| folder.join(name)) {
        if random_weights { source.find(&name).map(drop) } else { source.require(&name).map(drop) }?;
    }
    if random_weights { Ok(()) } else { gather_weights(source, folder, "model") }
}

pub(crate) fn footprint(folder: &Path, placement: Placement) -> Result<Footprint> {
    let (config, hollow) = (Config::read(&folder.join("config.json"))?, Checkpoint::hollow());
    let network = Network::load(&config, &hollow.root())?;
    Ok(Footprint::of(&hollow, network.transformer.cache_values(), 1024, placement))
}

pub struct Llama {
    network: Network,
    format: Arc<ChatFormat>,
    cache: KvCache,
    steps: Steps,
}

impl Llama {
    pub fn load(spec: &Spec) -> Result<Self> {
        let config = Config::read(&spec.path.join("config.json"))?;
        let context = spec.cache_tokens.min(config.max_position_embeddings as usize);
        let eos = config.eos_token_id.clone();
        let format = ChatFormat::load(&spec.path, eos, config.vocab_size as usize, context, spec.random_weights)?;
        let checkpoint = spec.checkpoint(&spec.path, "model")?;
        let network = Network::load(&config, &checkpoint.root())?;
        // Some checkpoints also store a tied head, or the rotary frequencies.
        checkpoint.check_all_used(|name| name != "lm_head.weight" && !name.ends_with("inv_freq"))?;
        let cache = network.transformer.new_cache(spec.cache_tokens, spec.placement)?;
        Ok(Self { network, format: Arc::new(format), cache, steps: Steps::new(spec.placement.device) })
    }

    fn draw<'a>(
        &mut self,
        tokens: Vec<i64>,
        spans: Vec<Span>,
        samplers: impl IntoIterator<Item = &'a Sampler>,
    ) -> Result<Vec<i64>> {
        let layout = Layout::new(spans, &self.cache);
        let (tokens, draws) = (layout.pad_rows(tokens), Draws::new(samplers, layout.outputs()));
        let forward = |layout: &_, tokens: &_| self.network.forward(tokens, layout, &self.cache);
        self.steps
            .run((layout, tokens), forward, draws, |hidden, draws| draws.sample(&self.network.head.forward(hidden)))
    }
}

impl Model for Llama {
    type State = Dialogue;

    fn profile(&self) -> Profile {
        Profile { window: self.format.window(), ..Profile::default() }
    }

    fn intake(&self) -> Intake<Dialogue> {
        let format = self.format.clone();
        Box::new(move |job| Dialogue::new(&format, job))
    }

    fn warm_up(&mut self) -> Result<()> {
        self.cache.warm_up_steps().into_iter().try_for_each(|spans| self.draw(Vec::new(), spans, []).map(drop))
    }
}

impl Autoregressive for Llama {
    type Drawn = i64;

    fn cache_blocks(&self) -> usize {
        self.cache.blocks()
    }

    fn run(&mut self, states: &[&Dialogue], spans: Vec<Span>) -> Result<Vec<i64>> {
        let rows = states.iter().zip(&spans).flat_map(|(state, span)| &state.keys()[span.positions.clone()]);
        let tokens = rows.map(|&token| token as i64).collect();
        let drawing = states.iter().zip(&spans).filter(|(_, span)| span.completes);
        let samplers: Vec<_> = drawing.map(|(state, _)| &state.conversation.reply.sampler).collect();
        self.draw(tokens, spans, samplers)
    }

    fn commit(&self, state: &mut Dialogue, drawn: i64) -> Result<Vec<Output>> {
        state.commit(drawn)
    }
}
