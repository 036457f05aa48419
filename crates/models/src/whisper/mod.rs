//! Whisper, as an encoder stage that gives words: to the client, or to a thinker that reads only text.

mod languages;
mod listening;
mod loudness;
mod network;
mod vocabulary;
mod window;

use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use compute::{Checkpoint, Encoded, Inputs, KvCache, Layout, Placement, Span};
use plane::{Intake, Media, Profile};
use tch::{Device, Kind, Tensor};

use crate::files::{gather_weights, read_json};
use crate::{Autoregressive, Fetch, Footprint, Model, Output, Spec};
pub use languages::{find_language, language_name};
use listening::{Listening, Recent};
pub use loudness::window_length;
use network::{Config, Decoder, Encoder};
use vocabulary::Vocabulary;
use window::Drawn;

const SECOND: usize = Media::SAMPLE_RATE as usize;
/// The samples that the model hears at once.
pub const WINDOW: usize = 30 * SECOND;

pub(crate) fn gather(source: &dyn Fetch, folder: &Path, random_weights: bool) -> Result<()> {
    // The optional file comes first, so a cache that has the rest is whole.
    source.find(&folder.join("generation_config.json"))?;
    if random_weights {
        return Ok(());
    }
    source.require(&folder.join("tokenizer.json"))?;
    gather_weights(source, folder, "model")
}

pub(crate) fn footprint(folder: &Path, placement: Placement) -> Result<Footprint> {
    let (config, hollow): (Config, _) = (read_json(&folder.join("config.json"))?, Checkpoint::hollow());
    Encoder::load(&config, &hollow.root().at("encoder"))?;
    Decoder::load(&config, &hollow.root().at("decoder"))?;
    // A window has at most 448 tokens.
    Ok(Footprint { most_cache_tokens: 1 << 14, ..Footprint::of(&hollow, config.cache_values(), 1024, placement) })
}

pub struct Whisper {
    encoder: Encoder,
    decoder: Decoder,
    cache: KvCache,
    vocabulary: Arc<Vocabulary>,
    device: Device,
}

impl Whisper {
    pub fn load(spec: &Spec) -> Result<Self> {
        let config: Config = read_json(&spec.path.join("config.json"))?;
        let vocabulary = Arc::new(Vocabulary::load(&config, spec)?);
        let checkpoint = spec.checkpoint(&spec.path, "model")?;
        let encoder = Encoder::load(&config, &checkpoint.root().at("model.encoder"))?;
        let decoder = Decoder::load(&config, &checkpoint.root().at("model.decoder"))?;
        // Some checkpoints also store the tied head.
        checkpoint.check_all_used(|name| name != "proj_out.weight")?;
        let cache = decoder.new_cache(spec.cache_tokens)?;
        Ok(Self { encoder, decoder, cache, vocabulary, device: spec.placement.device })
    }

    /// The logits of each span that completes, on the host, where the rules for timestamps are applied.
    fn logits(&self, tokens: Vec<i64>, spans: Vec<Span>, heard: Vec<&Encoded>) -> Tensor {
        let mut runs: Vec<_> = spans.iter().map(|span| span.positions.len() as i64).zip(heard).collect();
        let mut layout = Layout::new(spans, &self.cache);
        // Padding rows follow the last span's.
        let padding = (layout.rows() - tokens.len()) as i64;
        runs.last_mut().into_iter().for_each(|(rows, _)| *rows += padding);
        layout.tensors().into_iter().for_each(|tensor| *tensor = tensor.to(self.device));
        let logits = self.decoder.forward(&layout.pad_rows(tokens).to(self.device), &runs, &layout, &self.cache);
        logits.to_device_(Device::Cpu, Kind::Float, false, false)
    }
}

impl Model for Whisper {
    type State = Listening;

    fn profile(&self) -> Profile {
        Profile { window: 64 * self.vocabulary.window_cost(), transcribes: true, ..Profile::default() }
    }

    fn intake(&self) -> Intake<Listening> {
        let (vocabulary, recent) = (self.vocabulary.clone(), Recent::default());
        Box::new(move |job| Listening::new(vocabulary.clone(), recent.clone(), job))
    }

    fn warm_up(&mut self) -> Result<()> {
        let _ = self.logits(vec![0], vec![Span::first(1)], vec![&self.encoder.forward(&[0.0; SECOND])]);
        Ok(())
    }
}

impl Autoregressive for Whisper {
    /// A window whose words are known, or that is silent, draws nothing.
    type Drawn = Option<Drawn>;

    fn cache_blocks(&self) -> usize {
        self.cache.blocks()
    }

    /// On the CPU the encoder takes most of the time and gains nothing from a batch, in which all would wait for the last.
    /// With two, a short sound can pass a long one.
    fn batch_limit(&self) -> usize {
        if self.device == Device::Cpu { 2 } else { usize::MAX }
    }

    fn run(&mut self, states: &[&Listening], spans: Vec<Span>) -> Result<Vec<Option<Drawn>>> {
        let (mut tokens, mut computed, mut heard) = (Vec::new(), Vec::new(), Vec::new());
        for (state, span) in states.iter().zip(&spans) {
            let Some(window) = state.open_window() else { continue };
            tokens.extend(window.tokens[span.positions.clone()].iter().map(|&token| i64::from(token)));
            computed.push(span.clone());
            heard.push(window.encoded.get_or_init(|| self.encoder.forward(&window.samples)));
        }
        let logits = (!heard.is_empty()).then(|| self.logits(tokens, computed, heard).unbind(0));
        let mut logits = logits.into_iter().flatten();
        let drawing = states.iter().zip(&spans).filter(|(_, span)| span.completes);
        drawing
            .map(|(state, _)| state.open_window().and_then(|window| Some(window.draw(&logits.next()?))).transpose())
            .collect()
    }

    fn commit(&self, state: &mut Listening, drawn: Option<Drawn>) -> Result<Vec<Output>> {
        state.commit(drawn)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn on_a_gpu_the_plan_counts_the_weights_and_the_cache() {
        let folder = tempfile::tempdir().unwrap();
        let base = serde_json::json!({
            "vocab_size": 51865, "decoder_start_token_id": 50258, "eos_token_id": 50257, "max_target_positions": 448,
            "d_model": 512, "num_mel_bins": 80, "encoder_layers": 6, "encoder_attention_heads": 8,
            "encoder_ffn_dim": 2048, "decoder_layers": 6, "decoder_attention_heads": 8, "decoder_ffn_dim": 2048,
        });
        std::fs::write(folder.path().join("config.json"), base.to_string()).unwrap();
        let footprint = footprint(folder.path(), Placement { device: Device::Cuda(0), bf16: true }).unwrap();
        assert_eq!((footprint.weights / 2_000_000, footprint.per_cache_token), (72, 6 * 2 * 512 * 2));
    }
}
