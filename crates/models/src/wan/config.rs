//! The config files of a checkpoint, under their own field names.

use std::path::Path;

use anyhow::{Result, ensure};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{INDEX, SCHEDULER};
use crate::files::read_json;

/// Latent pixels along one side of a transformer's token.
pub(super) const PATCH: i64 = 2;

/// All that is known of a model without its weights.
#[derive(Clone, Debug)]
pub struct Config {
    pub(super) index: Index,
    pub(super) text: TextConfig,
    /// One, or the high-noise one and then the low-noise one.
    pub(super) transformers: Vec<TransformerConfig>,
    pub(super) vae: VaeConfig,
    pub(super) flow_shift: f64,
}

#[derive(Clone, Debug, Deserialize)]
pub(super) struct Index {
    pub boundary_ratio: Option<f64>,
}

#[derive(Clone, Debug, Deserialize)]
pub(super) struct TextConfig {
    pub vocab_size: i64,
    pub eos_token_id: u32,
    pub d_model: i64,
    pub d_kv: i64,
    pub d_ff: i64,
    pub num_heads: i64,
    pub num_layers: usize,
    pub relative_attention_num_buckets: i64,
    pub relative_attention_max_distance: i64,
    pub layer_norm_epsilon: f64,
}

#[derive(Clone, Debug, Deserialize)]
pub(super) struct TransformerConfig {
    pub num_attention_heads: i64,
    pub attention_head_dim: i64,
    pub ffn_dim: i64,
    pub freq_dim: i64,
    pub text_dim: i64,
    pub in_channels: i64,
    pub num_layers: usize,
    pub rope_max_seq_len: u32,
    pub eps: f64,
}

#[derive(Clone, Debug, Deserialize)]
pub(super) struct VaeConfig {
    pub z_dim: i64,
    pub base_dim: i64,
    pub decoder_base_dim: Option<i64>,
    pub dim_mult: Vec<i64>,
    pub num_res_blocks: usize,
    /// In the encoder's order.
    #[serde(rename = "temperal_downsample")]
    pub temporal_downsample: Vec<bool>,
    pub latents_mean: Vec<f32>,
    pub latents_std: Vec<f32>,
    #[serde(default)]
    pub is_residual: bool,
    pub patch_size: Option<i64>,
}

#[derive(Deserialize)]
struct SchedulerConfig {
    flow_shift: f64,
}

/// Reads a file whose fields, where it has them, must have the `supported` values.
fn read_supported<T: serde::de::DeserializeOwned>(path: &Path, supported: Value) -> Result<T> {
    let file: Value = read_json(path)?;
    for (field, only) in supported.as_object().into_iter().flatten() {
        let found = file.get(field).unwrap_or(only);
        ensure!(found == only, "{} has `{field}` = {found}; only {only} is supported", path.display());
    }
    read_json(path)
}

impl Index {
    pub fn read(path: &Path) -> Result<Self> {
        read_supported(path, json!({"_class_name": "WanPipeline"}))
    }

    pub fn transformers(&self) -> &'static [&'static str] {
        if self.boundary_ratio.is_some() { &["transformer", "transformer_2"] } else { &["transformer"] }
    }
}

impl Config {
    pub fn read(folder: &Path) -> Result<Self> {
        let path = |part: &str| folder.join(part).join("config.json");
        let index = Index::read(&folder.join(INDEX))?;
        let solver = json!({
            "_class_name": "UniPCMultistepScheduler", "solver_order": 2, "solver_type": "bh2", "predict_x0": true,
            "prediction_type": "flow_prediction", "use_flow_sigmas": true, "num_train_timesteps": 1000,
            "final_sigmas_type": "zero", "lower_order_final": true, "disable_corrector": [], "thresholding": false,
            "use_dynamic_shifting": false, "shift_terminal": null, "use_karras_sigmas": false,
            "use_beta_sigmas": false, "use_exponential_sigmas": false,
        });
        let SchedulerConfig { flow_shift } = read_supported(&folder.join(SCHEDULER), solver)?;
        let text: TextConfig =
            read_supported(&path("text_encoder"), json!({"model_type": "umt5", "feed_forward_proj": "gated-gelu"}))?;
        let vae: VaeConfig = read_json(&path("vae"))?;
        ensure!(
            vae.temporal_downsample.len() + 1 == vae.dim_mult.len()
                && [&vae.latents_mean, &vae.latents_std].iter().all(|values| values.len() as i64 == vae.z_dim),
            "in {}, `temperal_downsample` must be one shorter than `dim_mult`, and `latents_mean` and `latents_std` \
             must have `z_dim` values",
            path("vae").display()
        );
        let transformer = json!({
            "patch_size": [1, PATCH, PATCH], "cross_attn_norm": true, "qk_norm": "rms_norm_across_heads",
            "image_dim": null, "added_kv_proj_dim": null,
            "in_channels": vae.z_dim, "out_channels": vae.z_dim, "text_dim": text.d_model,
        });
        let transformers = index.transformers().iter().map(|part| read_supported(&path(part), transformer.clone()));
        Ok(Self { transformers: transformers.collect::<Result<_>>()?, index, text, vae, flow_shift })
    }

    /// The width of a prompt's embeddings.
    pub fn text_width(&self) -> i64 {
        self.text.d_model
    }

    /// The frame rate that the model was trained at.
    pub fn fps(&self) -> u32 {
        if self.vae.is_residual { 24 } else { 16 }
    }
}

impl VaeConfig {
    /// Pixels along one side of a position in the decoder's last layer.
    pub fn patch(&self) -> i64 {
        self.patch_size.unwrap_or(1)
    }

    /// Pixels along one side of a latent.
    pub fn space_stride(&self) -> i64 {
        self.patch() << self.temporal_downsample.len()
    }

    /// Frames for each latent frame after the first.
    pub fn time_stride(&self) -> i64 {
        1 << self.temporal_downsample.iter().filter(|&&halves| halves).count()
    }
}
