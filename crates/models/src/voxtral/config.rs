//! What `params.json` says. Keys that do not shape the model are ignored.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use compute::Heads;
use serde_json::{Value, json};

use crate::files::read_json;

const AUDIO: &str = "multimodal.audio_model_args.";
const FLOW: &str = "multimodal.audio_model_args.acoustic_transformer_args.";
const CODEC: &str = "multimodal.audio_tokenizer_args.";
const MAX_SIZE: i64 = 1 << 20;

pub struct Config {
    pub backbone: Shape,
    pub n_layers: i64,
    pub rope_theta: f64,
    pub vocab_size: i64,
    pub max_seq_len: usize,
    pub codebooks: Codebooks,
    pub flow: Shape,
    pub flow_layers: i64,
    pub flow_steps: i64,
    pub codec: CodecConfig,
    pub voices: Vec<String>,
}

/// The sizes of a transformer's layer.
#[derive(Clone, Copy)]
pub struct Shape {
    pub dim: i64,
    pub hidden_dim: i64,
    pub heads: Heads,
    pub norm_eps: f64,
}

#[derive(Clone, Copy)]
pub struct Codebooks {
    pub semantic_size: i64,
    pub acoustic_count: i64,
    pub acoustic_size: i64,
}

pub struct CodecConfig {
    pub shape: Shape,
    pub qk_norm_eps: f64,
    pub semantic_dim: i64,
    pub stages: Vec<Stage>,
    pub patch_size: i64,
    pub patch_kernel: i64,
    pub sampling_rate: u32,
}

/// A convolution, and the layers after it.
pub struct Stage {
    pub kernel: i64,
    pub stride: i64,
    pub layers: i64,
    pub window: i64,
}

impl Codebooks {
    /// The codes in a frame.
    pub fn count(self) -> usize {
        1 + self.acoustic_count as usize
    }

    pub fn sizes(self) -> impl Iterator<Item = i64> {
        [self.semantic_size].into_iter().chain((0..self.acoustic_count).map(move |_| self.acoustic_size))
    }
}

impl CodecConfig {
    fn upsampling(&self) -> i64 {
        self.stages.iter().map(|stage| stage.stride).product()
    }

    pub fn samples_per_frame(&self) -> i64 {
        self.patch_size * self.upsampling()
    }

    pub fn frame_rate(&self) -> f64 {
        f64::from(self.sampling_rate) / self.samples_per_frame() as f64
    }

    fn new(section: Section) -> Result<Self> {
        let kernels = section.list("decoder_convs_kernels_str", None)?;
        let strides = section.list("decoder_convs_strides_str", None)?;
        let lengths = section.list("decoder_transformer_lengths_str", None)?;
        let upsamples = strides[0] == 1 && strides[1..].iter().all(|&stride| stride > 1);
        ensure!(
            upsamples && kernels.len() == strides.len() && lengths.len() == strides.len(),
            "`{CODEC}decoder_convs_strides_str` must be 1 and then larger numbers, one for each kernel and length"
        );
        // The window was halved at each downsampling of the encoder, and doubles at each upsampling here.
        let halvings = section.list("encoder_convs_strides_str", Some("2,2,2,1"))?.into_iter().filter(|&by| by > 1);
        let first_window = halvings.fold(section.size("attn_sliding_window_size")?, |window, _| window / 2);
        let stage = |at: usize| Stage {
            kernel: kernels[at],
            stride: strides[at],
            layers: lengths[at],
            window: first_window << at,
        };
        let codec = Self {
            shape: section.shape(section.number("norm_eps")?)?,
            qk_norm_eps: section.number("qk_norm_eps")?,
            semantic_dim: section.size("semantic_dim")?,
            stages: (0..strides.len()).map(stage).collect(),
            patch_size: section.size("pretransform_patch_size")?,
            patch_kernel: section.size("patch_proj_kernel_size")?,
            sampling_rate: section.size("sampling_rate")? as u32,
        };
        // The start of a stream is a reflection, which must lie within the first frame.
        let most = codec.upsampling();
        ensure!(codec.patch_kernel <= most, "`{CODEC}patch_proj_kernel_size` must be at most {most}");
        Ok(codec)
    }
}

impl Config {
    pub fn read(path: &Path) -> Result<Self> {
        Self::new(&read_json(path)?).with_context(|| format!("cannot use {}", path.display()))
    }

    fn new(file: &Value) -> Result<Self> {
        let [root, audio, flow, codec] = ["", AUDIO, FLOW, CODEC].map(|prefix| Section { file, prefix });
        root.fixed(&["model_type"], json!("voxtral_tts"))?;
        audio.fixed(&["input_embedding_concat_type"], json!("sum"))?;
        codec.fixed(&["channels"], json!(1))?;
        codec.fixed(
            &["conv_weight_norm", "half_attn_window_upon_downsampling", "qk_norm", "layer_scale"],
            json!(true),
        )?;
        for section in [root, flow, codec] {
            section.fixed(&["use_biases"], json!(false))?;
            section.fixed(&["causal"], json!(true))?;
        }
        flow.fixed(&["dim", "input_dim"], json!(root.size("dim")?))?;
        let codebooks = Codebooks {
            semantic_size: audio.size("semantic_codebook_size")?,
            acoustic_count: audio.size("n_acoustic_codebook")?,
            acoustic_size: audio.size("acoustic_codebook_size")?,
        };
        codec.fixed(&["acoustic_codebook_size"], json!(codebooks.acoustic_size))?;
        let voices = codec.read("voice", "must map at least one plain name to a number", |voices| {
            let names: Vec<_> = voices.as_object()?.keys().cloned().collect();
            (!names.is_empty() && names.iter().all(|name| !name.contains('/'))).then_some(names)
        })?;
        Ok(Self {
            backbone: root.shape(root.number("norm_eps")?)?,
            n_layers: root.size("n_layers")?,
            rope_theta: root.number("rope_theta")?,
            vocab_size: root.size("vocab_size")?,
            max_seq_len: root.size("max_seq_len")? as usize,
            codebooks,
            flow: flow.shape(1e-5)?,
            flow_layers: flow.size("n_layers")?,
            flow_steps: if flow.get("n_decoding_steps").is_null() { 7 } else { flow.size("n_decoding_steps")? },
            codec: CodecConfig::new(codec)?,
            voices,
        })
    }
}

/// The keys under one prefix. Errors give a key's whole path.
#[derive(Clone, Copy)]
struct Section<'a> {
    file: &'a Value,
    prefix: &'a str,
}

impl Section<'_> {
    fn get(&self, key: &str) -> &Value {
        self.prefix.split_terminator('.').chain([key]).fold(self.file, |value, part| &value[part])
    }

    fn read<T>(&self, key: &str, rule: &str, parse: impl Fn(&Value) -> Option<T>) -> Result<T> {
        parse(self.get(key)).with_context(|| format!("`{}{key}` {rule}, got {}", self.prefix, self.get(key)))
    }

    /// Keys that may be absent, and otherwise have the one value that is supported.
    fn fixed(&self, keys: &[&str], only: Value) -> Result<()> {
        let check = |value: &Value| (value.is_null() || *value == only).then_some(());
        keys.iter().try_for_each(|key| self.read(key, &format!("must be {only}"), check))
    }

    fn size(&self, key: &str) -> Result<i64> {
        let rule = format!("must be between 1 and {MAX_SIZE}");
        self.read(key, &rule, |value| value.as_i64().filter(|size| (1..=MAX_SIZE).contains(size)))
    }

    fn number(&self, key: &str) -> Result<f64> {
        self.read(key, "must be a positive number", |value| value.as_f64().filter(|&number| number > 0.0))
    }

    fn list(&self, key: &str, default: Option<&str>) -> Result<Vec<i64>> {
        self.read(key, "must be a string of up to 8 numbers between 1 and 64, with commas", |value| {
            let items = value.as_str().or(default)?.split(',');
            let sizes = items.map(|item| item.trim().parse().ok().filter(|size| (1..=64).contains(size)));
            sizes.collect::<Option<Vec<_>>>().filter(|sizes| sizes.len() <= 8)
        })
    }

    fn shape(&self, norm_eps: f64) -> Result<Shape> {
        let heads = Heads { query: self.size("n_heads")?, kv: self.size("n_kv_heads")?, dim: self.size("head_dim")? };
        ensure!(heads.query % heads.kv == 0, "`{}n_heads` must be a multiple of `n_kv_heads`", self.prefix);
        ensure!(heads.dim % 2 == 0, "`{}head_dim` must be even", self.prefix);
        Ok(Shape { dim: self.size("dim")?, hidden_dim: self.size("hidden_dim")?, heads, norm_eps })
    }
}
