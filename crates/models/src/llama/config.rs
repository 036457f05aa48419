//! `config.json`, as transformers 4 and 5 write it.

use std::f64::consts::TAU;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use compute::{Heads, Rotary};
use serde::Deserialize;
use tch::Device;

use crate::chat::TokenIds;
use crate::files::read_json;

#[derive(Deserialize)]
pub struct Config {
    pub model_type: String,
    pub vocab_size: i64,
    pub hidden_size: i64,
    pub intermediate_size: i64,
    pub num_hidden_layers: i64,
    num_attention_heads: i64,
    num_key_value_heads: Option<i64>,
    head_dim: Option<i64>,
    pub max_position_embeddings: i64,
    pub rms_norm_eps: f64,
    hidden_act: Option<String>,
    pub eos_token_id: Option<TokenIds>,
    #[serde(default)]
    pub tie_word_embeddings: bool,
    #[serde(default)]
    pub attention_bias: bool,
    #[serde(default)]
    pub mlp_bias: bool,
    #[serde(default)]
    use_sliding_window: bool,
    quantization_config: Option<serde_json::Value>,
    rope_theta: Option<f64>,
    rope_scaling: Option<Rope>,
    rope_parameters: Option<Rope>,
}

#[derive(Clone, Default, Deserialize)]
struct Rope {
    rope_type: Option<String>,
    r#type: Option<String>,
    rope_theta: Option<f64>,
    factor: Option<f64>,
    low_freq_factor: Option<f64>,
    high_freq_factor: Option<f64>,
    original_max_position_embeddings: Option<f64>,
}

impl Config {
    pub fn read(path: &Path) -> Result<Self> {
        let config: Self = read_json(path)?;
        config.check().with_context(|| format!("cannot use {}", path.display()))?;
        Ok(config)
    }

    fn check(&self) -> Result<()> {
        let sizes = [
            ("vocab_size", Some(self.vocab_size)),
            ("hidden_size", Some(self.hidden_size)),
            ("intermediate_size", Some(self.intermediate_size)),
            ("num_hidden_layers", Some(self.num_hidden_layers)),
            ("num_attention_heads", Some(self.num_attention_heads)),
            ("num_key_value_heads", self.num_key_value_heads),
            ("head_dim", self.head_dim),
            ("max_position_embeddings", Some(self.max_position_embeddings)),
        ];
        for (name, size) in sizes {
            ensure!(size.is_none_or(|size| (1..1 << 24).contains(&size)), "`{name}` must be positive and under 2^24");
        }
        let Heads { query, kv, dim } = self.heads();
        ensure!(query % kv == 0, "`num_attention_heads` must be a multiple of `num_key_value_heads`");
        ensure!(dim > 0 && dim % 2 == 0, "`head_dim` must be even, got {dim}");
        ensure!(self.hidden_act.as_deref().is_none_or(|name| name == "silu"), "only silu is supported as `hidden_act`");
        ensure!(!self.use_sliding_window, "`use_sliding_window` is not supported");
        ensure!(self.quantization_config.is_none(), "`quantization_config` is not supported");
        self.rotary(Device::Cpu).map(drop)
    }

    pub fn heads(&self) -> Heads {
        let query = self.num_attention_heads;
        Heads {
            query,
            kv: self.num_key_value_heads.unwrap_or(query),
            dim: self.head_dim.unwrap_or(self.hidden_size / query),
        }
    }

    pub fn rotary(&self, device: Device) -> Result<Rotary> {
        let rope = self.rope_scaling.clone().or(self.rope_parameters.clone()).unwrap_or_default();
        let Rotary { frequencies } =
            Rotary::new(self.heads().dim, rope.rope_theta.or(self.rope_theta).unwrap_or(1e4), device);
        let field = |value: Option<f64>, name| value.with_context(|| format!("the rope scaling lacks `{name}`"));
        let frequencies = match rope.rope_type.or(rope.r#type).as_deref() {
            None | Some("default") => frequencies,
            Some("linear") => frequencies / field(rope.factor, "factor")?,
            Some("llama3") => {
                // Slow dimensions are stretched, fast ones kept, and those between blended.
                let (low, high) = (
                    field(rope.low_freq_factor, "low_freq_factor")?,
                    field(rope.high_freq_factor, "high_freq_factor")?,
                );
                let turns = &frequencies
                    * (field(rope.original_max_position_embeddings, "original_max_position_embeddings")? / TAU);
                let kept = ((turns - low) / (high - low)).clamp(0.0, 1.0);
                (&frequencies / field(rope.factor, "factor")?).lerp_tensor(&frequencies, &kept)
            }
            Some(other) => bail!("the `rope_type` {other:?} is not supported; default, linear and llama3 are"),
        };
        Ok(Rotary { frequencies })
    }
}
