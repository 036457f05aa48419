//! The talker's architecture: one step takes input rows to the next frame of each sequence.

use anyhow::Result;
use compute::{Draws, Inputs, KvCache, Layout, Linear, Placement, RmsNorm, Rotary, Transformer, Weights};
use tch::{Kind, Tensor};

use super::config::{Codebooks, Config};
use super::flow::Flow;
use super::layer;

/// The checkpoint starts each codebook with an empty code and `end_audio`.
const SPECIAL_CODES: i64 = 2;
/// The semantic token that ends the audio. Each other token is one more than its code.
pub const END_AUDIO: i64 = 0;

pub struct Network {
    /// Every input is a sum of rows of this: the text's, the voices', the codebooks', and last a row of zeros.
    table: Tensor,
    /// The row of each codebook's code zero.
    codebook_rows: Vec<i64>,
    zero_row: i64,
    codebooks: Codebooks,
    rotary: Rotary,
    pub transformer: Transformer,
    head: Linear,
    flow: Flow,
    placement: Placement,
}

/// What decides a frame, besides its hidden state. Each has a row for each of a step's outputs.
pub struct Chance {
    pub draws: Draws,
    pub noise: Tensor,
    /// Added to the logit of [`END_AUDIO`].
    pub end_bias: Tensor,
}

impl Inputs for Chance {
    fn tensors(&mut self) -> Vec<&mut Tensor> {
        [&mut self.noise, &mut self.end_bias].into_iter().chain(self.draws.tensors()).collect()
    }
}

impl Network {
    /// `voices` is `[rows, dim]`. Its rows follow the vocabulary's, so a voice is a run of token ids.
    pub fn load(config: &Config, weights: &Weights, voices: &Tensor) -> Result<Self> {
        let (shape, codebooks, placement) = (config.backbone, config.codebooks, weights.placement());
        let (semantic_rows, acoustic_rows) =
            (SPECIAL_CODES + codebooks.semantic_size, SPECIAL_CODES + codebooks.acoustic_size);
        let padded = |rows: i64| (rows as u64).next_multiple_of(128) as i64;
        let code_rows = padded(semantic_rows + codebooks.acoustic_count * acoustic_rows);
        let embeddings = weights.at("mm_audio_embeddings");
        let text = embeddings.matrix("tok_embeddings.weight", &[config.vocab_size, shape.dim])?;
        let codes = embeddings.matrix("audio_codebook_embeddings.embeddings.weight", &[code_rows, shape.dim])?;
        let table = Tensor::f_cat(&[&text, &voices.type_as(&text), &codes, &text.narrow(0, 0, 1).zeros_like()], 0)?;
        let first_code = config.vocab_size + voices.size()[0] + SPECIAL_CODES;
        let acoustic_starts = (0..codebooks.acoustic_count).map(|index| semantic_rows + index * acoustic_rows);

        // The checkpoint's rotation pairs neighbours, and ours pairs the halves of a head.
        let to_halves =
            |matrix: Tensor| matrix.unflatten(0, [-1, shape.heads.dim / 2, 2]).transpose(1, 2).flatten(0, 2);
        let layers = (0..config.n_layers).map(|index| layer::load(&weights.at("layers").at(index), shape, to_halves));
        let acoustic = weights.at("acoustic_transformer");
        Ok(Self {
            codebook_rows: [0].into_iter().chain(acoustic_starts).map(|start| first_code + start).collect(),
            zero_row: table.size()[0] - 1,
            table,
            codebooks,
            rotary: Rotary::new(shape.heads.dim, config.rope_theta, placement.device),
            transformer: Transformer {
                layers: layers.collect::<Result<_>>()?,
                norm: RmsNorm::load(&weights.at("norm"), shape.dim, shape.norm_eps)?,
            },
            head: Linear::load(&acoustic, &[("semantic_codebook_output", padded(semantic_rows))], shape.dim, false)?,
            flow: Flow::load(config, &acoustic)?,
            placement,
        })
    }

    /// i64, `[rows, codebooks]`: the rows of the table that add up to each input, which is one token or one frame.
    pub fn terms<'a>(&self, inputs: impl Iterator<Item = &'a [i64]>, rows: usize) -> Tensor {
        let width = self.codebooks.count();
        let mut terms = vec![self.zero_row; rows * width];
        for (terms, input) in terms.chunks_mut(width).zip(inputs) {
            match input {
                &[token] => terms[0] = token,
                frame => (0..width).for_each(|book| terms[book] = self.codebook_rows[book] + frame[book]),
            }
        }
        Tensor::from_slice(&terms).view([rows as i64, width as i64])
    }

    fn embed(&self, terms: &Tensor) -> Tensor {
        let rows = Tensor::embedding(&self.table, terms, -1, false, false);
        self.placement.activation(&rows.sum_dim_intlist(1, false, Kind::Float))
    }

    /// The normed hidden states of the layout's outputs.
    pub fn forward(&self, terms: &Tensor, layout: &Layout, cache: &KvCache) -> Tensor {
        self.transformer.forward(self.embed(terms), &self.rotary.at(&layout.positions()), layout, cache)
    }

    /// i64, `[rows, codebooks]`: each row's semantic token and acoustic codes.
    pub fn frames(&self, hidden: &Tensor, Chance { draws, noise, end_bias }: &Chance) -> Tensor {
        let logits = self.head.forward(hidden).narrow(1, SPECIAL_CODES - 1, 1 + self.codebooks.semantic_size);
        let _ = logits.select(1, END_AUDIO).g_add_(end_bias);
        Tensor::cat(&[draws.sample(&logits).unsqueeze(1), self.flow.codes(hidden, noise)], 1)
    }
}
