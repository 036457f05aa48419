//! `config.json` and the two files beside it, under their own field names.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use compute::Heads;
use serde::{Deserialize, Deserializer, de};

use crate::files::{read_json, read_optional_json};

/// Refuses a size that could only end in a panic or an overflow.
fn size<'de, D: Deserializer<'de>>(deserializer: D) -> Result<i64, D::Error> {
    let size = i64::deserialize(deserializer)?;
    (1..1 << 20).contains(&size).then_some(size).ok_or_else(|| de::Error::custom("must be positive and under 2^20"))
}

#[derive(Clone, Deserialize)]
pub struct Config {
    pub thinker_config: ThinkerConfig,
    pub talker_config: TalkerConfig,
    pub code2wav_config: Code2WavConfig,
    pub im_start_token_id: u32,
    pub im_end_token_id: u32,
    pub user_token_id: u32,
    pub assistant_token_id: u32,
    pub tts_bos_token_id: u32,
    pub tts_eos_token_id: u32,
    pub tts_pad_token_id: u32,
    quantization_config: Option<serde_json::Value>,
    #[serde(skip)]
    pub preprocessor: Preprocessor,
    #[serde(skip)]
    pub generation: Generation,
}

#[derive(Clone, Deserialize)]
pub struct ThinkerConfig {
    pub text_config: Stack,
    pub audio_config: AudioConfig,
    pub vision_config: VisionConfig,
    pub audio_token_id: u32,
    pub audio_start_token_id: u32,
    pub audio_end_token_id: u32,
    pub image_token_id: u32,
    pub video_token_id: u32,
    pub vision_start_token_id: u32,
    pub vision_end_token_id: u32,
    pub position_id_per_seconds: f32,
}

#[derive(Clone, Deserialize)]
pub struct TalkerConfig {
    pub text_config: Stack,
    pub code_predictor_config: Stack,
    pub accept_hidden_layer: usize,
    #[serde(deserialize_with = "size")]
    pub num_code_groups: i64,
    pub codec_bos_id: i64,
    pub codec_eos_token_id: i64,
    pub codec_pad_id: i64,
    pub codec_nothink_id: i64,
    pub codec_think_bos_id: i64,
    pub codec_think_eos_id: i64,
    pub speaker_id: BTreeMap<String, i64>,
}

/// Any of the model's four causal transformers.
#[derive(Clone, Deserialize)]
pub struct Stack {
    #[serde(alias = "codebook_size", deserialize_with = "size")]
    pub vocab_size: i64,
    #[serde(deserialize_with = "size")]
    pub hidden_size: i64,
    #[serde(deserialize_with = "size")]
    pub intermediate_size: i64,
    #[serde(deserialize_with = "size")]
    pub num_hidden_layers: i64,
    #[serde(deserialize_with = "size")]
    num_attention_heads: i64,
    #[serde(deserialize_with = "size")]
    num_key_value_heads: i64,
    head_dim: Option<u16>,
    pub max_position_embeddings: usize,
    pub rms_norm_eps: f64,
    pub sliding_window: Option<u16>,
    hidden_act: String,
    #[serde(default)]
    pub attention_bias: bool,
    #[serde(default, alias = "num_local_experts")]
    pub num_experts: u16,
    #[serde(default)]
    pub num_experts_per_tok: u16,
    #[serde(default)]
    pub moe_intermediate_size: u16,
    #[serde(default)]
    pub shared_expert_intermediate_size: u16,
    #[serde(default)]
    pub norm_topk_prob: bool,
    rope_theta: Option<f64>,
    #[serde(alias = "rope_parameters")]
    rope_scaling: Option<Rope>,
}

#[derive(Clone, Deserialize)]
struct Rope {
    rope_type: Option<String>,
    rope_theta: Option<f64>,
    mrope_section: Option<[i64; 3]>,
}

#[derive(Clone, Deserialize)]
pub struct Code2WavConfig {
    #[serde(flatten)]
    pub stack: Stack,
    #[serde(deserialize_with = "size")]
    pub decoder_dim: i64,
    pub num_quantizers: i64,
    pub upsample_rates: Vec<i64>,
    pub upsampling_ratios: Vec<i64>,
}

#[derive(Clone, Deserialize)]
pub struct AudioConfig {
    #[serde(deserialize_with = "size")]
    pub d_model: i64,
    pub encoder_layers: usize,
    #[serde(deserialize_with = "size")]
    pub encoder_attention_heads: i64,
    #[serde(deserialize_with = "size")]
    pub encoder_ffn_dim: i64,
    #[serde(deserialize_with = "size")]
    pub downsample_hidden_size: i64,
    #[serde(deserialize_with = "size")]
    pub num_mel_bins: i64,
    #[serde(deserialize_with = "size")]
    pub n_window: i64,
    pub n_window_infer: i64,
    activation_function: String,
}

#[derive(Clone, Deserialize)]
pub struct VisionConfig {
    #[serde(deserialize_with = "size")]
    pub hidden_size: i64,
    pub depth: usize,
    #[serde(deserialize_with = "size")]
    pub num_heads: i64,
    #[serde(deserialize_with = "size")]
    pub intermediate_size: i64,
    #[serde(deserialize_with = "size")]
    pub patch_size: i64,
    #[serde(deserialize_with = "size")]
    pub spatial_merge_size: i64,
    #[serde(deserialize_with = "size")]
    pub temporal_patch_size: i64,
    pub deepstack_visual_indexes: Vec<usize>,
    pub num_position_embeddings: Option<u32>,
    hidden_act: String,
}

#[derive(Clone, Deserialize)]
#[serde(default)]
pub struct Preprocessor {
    pub n_fft: u16,
    pub hop_length: u16,
    sampling_rate: u32,
    pub image_mean: [f32; 3],
    pub image_std: [f32; 3],
    pub min_pixels: u32,
    pub max_pixels: u32,
}

impl Default for Preprocessor {
    fn default() -> Self {
        let (image_mean, image_std, sampling_rate) = ([0.5; 3], [0.5; 3], plane::Media::SAMPLE_RATE);
        Self {
            n_fft: 400,
            hop_length: 160,
            sampling_rate,
            image_mean,
            image_std,
            min_pixels: 3136,
            max_pixels: 12_845_056,
        }
    }
}

#[derive(Clone, Deserialize)]
#[serde(default)]
pub struct Generation {
    pub talker_temperature: f32,
    pub talker_top_k: i32,
    pub talker_top_p: f32,
    pub talker_repetition_penalty: f32,
}

impl Default for Generation {
    fn default() -> Self {
        Self { talker_temperature: 0.9, talker_top_k: 50, talker_top_p: 1.0, talker_repetition_penalty: 1.05 }
    }
}

impl Config {
    pub fn read(folder: &Path) -> Result<Self> {
        let config = Self {
            preprocessor: read_optional_json(&folder.join("preprocessor_config.json"))?,
            generation: read_optional_json(&folder.join("generation_config.json"))?,
            ..read_json(&folder.join("config.json"))?
        };
        config.check().with_context(|| format!("cannot use the config in {}", folder.display()))?;
        Ok(config)
    }

    fn check(&self) -> Result<()> {
        let (ThinkerConfig { text_config: text, audio_config: audio, vision_config: vision, .. }, talker, codec) =
            (&self.thinker_config, &self.talker_config, &self.code2wav_config);
        let (predictor, Preprocessor { n_fft, hop_length, sampling_rate, .. }) =
            (&talker.code_predictor_config, &self.preprocessor);
        text.check(true).context("in `thinker_config.text_config`")?;
        talker.text_config.check(true).context("in `talker_config.text_config`")?;
        predictor.check(false).context("in `talker_config.code_predictor_config`")?;
        codec.stack.check(false).context("in `code2wav_config`")?;
        ensure!(self.quantization_config.is_none(), "`quantization_config` is not supported");
        ensure!(
            (1..=text.num_hidden_layers as usize).contains(&talker.accept_hidden_layer),
            "`accept_hidden_layer` must be one of the thinker's layers"
        );
        ensure!(
            talker.num_code_groups > 1 && talker.num_code_groups == codec.num_quantizers,
            "`num_code_groups` must equal `num_quantizers`, and be over 1"
        );
        ensure!(
            predictor.vocab_size == codec.stack.vocab_size,
            "the code predictor's `vocab_size` must be `codebook_size`"
        );
        ensure!(
            predictor.hidden_size == talker.text_config.hidden_size,
            "the code predictor must have the talker's `hidden_size`"
        );
        ensure!(codec.stack.sliding_window > Some(1), "code2wav's `sliding_window` must be over 1");
        let mut strides = codec.upsample_rates.iter().chain(&codec.upsampling_ratios);
        ensure!(
            strides.all(|stride| (1..64).contains(stride)),
            "`upsample_rates` and `upsampling_ratios` must be 1 to 63"
        );
        ensure!(!talker.speaker_id.is_empty(), "`speaker_id` is empty");
        let mut codes = talker
            .speaker_id
            .values()
            .flat_map(|&speaker| talker.opening_codes(speaker))
            .chain([talker.codec_eos_token_id]);
        ensure!(
            codes.all(|code| (predictor.vocab_size..talker.text_config.vocab_size).contains(&code)),
            "each `codec_` id and `speaker_id` must lie between `codebook_size` and the talker's `vocab_size`"
        );
        let tts = [self.tts_bos_token_id, self.tts_eos_token_id, self.tts_pad_token_id];
        ensure!(tts.iter().all(|&id| i64::from(id) < text.vocab_size), "each `tts_` id must be under `vocab_size`");
        ensure!(audio.activation_function == "gelu", "only gelu is supported as `activation_function`");
        ensure!(audio.n_window_infer >= 2 * audio.n_window, "`n_window_infer` must be at least twice `n_window`");
        ensure!(audio.d_model % audio.encoder_attention_heads == 0, "`encoder_attention_heads` must divide `d_model`");
        ensure!(vision.hidden_act == "gelu_pytorch_tanh", "the vision `hidden_act` must be gelu_pytorch_tanh");
        ensure!(vision.hidden_size % (4 * vision.num_heads) == 0, "a vision head's width must be a multiple of 4");
        let taps = &vision.deepstack_visual_indexes;
        ensure!(
            taps.is_sorted_by(|a, b| a < b) && taps.last() < Some(&vision.depth),
            "`deepstack_visual_indexes` must rise, and stay under `depth`"
        );
        ensure!(*sampling_rate == plane::Media::SAMPLE_RATE, "`sampling_rate` must be {}", plane::Media::SAMPLE_RATE);
        ensure!((1..=*n_fft).contains(hop_length), "`hop_length` must be 1 to `n_fft`");
        Ok(())
    }
}

impl TalkerConfig {
    /// The codes of the rows that end the talker's prompt.
    pub fn opening_codes(&self, speaker: i64) -> [i64; 6] {
        [
            self.codec_nothink_id,
            self.codec_think_bos_id,
            self.codec_think_eos_id,
            speaker,
            self.codec_pad_id,
            self.codec_bos_id,
        ]
    }
}

impl Code2WavConfig {
    /// The rate is in no file of the model's.
    pub const SAMPLE_RATE: u32 = 24_000;

    pub fn samples_per_frame(&self) -> i64 {
        self.upsample_rates.iter().chain(&self.upsampling_ratios).product()
    }
}

impl Stack {
    fn check(&self, has_experts: bool) -> Result<()> {
        let Heads { query, kv, dim } = self.heads();
        ensure!(query % kv == 0, "`num_attention_heads` must be a multiple of `num_key_value_heads`");
        ensure!(dim > 0 && dim % 2 == 0, "`head_dim` must be even, got {dim}");
        ensure!(self.hidden_act == "silu", "only silu is supported as `hidden_act`");
        let rope_type = self.rope_scaling.as_ref().and_then(|rope| rope.rope_type.as_deref());
        ensure!(rope_type.is_none_or(|name| name == "default"), "only the default `rope_type` is supported");
        ensure!(self.rope_base() > 0.0, "`rope_theta` must be given, and positive");
        let routes = (1..=self.num_experts).contains(&self.num_experts_per_tok) && self.moe_intermediate_size > 0;
        ensure!(
            routes || !has_experts,
            "`num_experts_per_tok` must be 1 to `num_experts`, and `moe_intermediate_size` positive"
        );
        Ok(())
    }

    pub fn heads(&self) -> Heads {
        let query = self.num_attention_heads;
        Heads { query, kv: self.num_key_value_heads, dim: self.head_dim.map_or(self.hidden_size / query, i64::from) }
    }

    /// The values that a token takes in the cache.
    pub fn cache_values(&self) -> i64 {
        2 * self.num_hidden_layers * self.heads().kv * self.heads().dim
    }

    pub fn rope_base(&self) -> f64 {
        self.rope_scaling.as_ref().and_then(|rope| rope.rope_theta).or(self.rope_theta).unwrap_or(0.0)
    }

    /// How many frequencies follow time, height and width.
    pub fn rope_sections(&self) -> [i64; 3] {
        self.rope_scaling.as_ref().and_then(|rope| rope.mrope_section).unwrap_or([24, 20, 20])
    }
}
