//! A pipeline file, as written.

use std::collections::BTreeMap;
use std::num::{NonZeroU16, NonZeroU32, NonZeroU64, NonZeroUsize};

use anyhow::{Context, Result, bail};
use models::{Actor, Options};
use plane::Sampling;
use serde::de::IntoDeserializer;
use serde::{Deserialize, Serialize};
use toml::{Table, Value};

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub name: String,
    pub edges: Vec<(String, String)>,
    pub device: Device,
    pub dtype: Option<Dtype>,
    pub random_weights: bool,
    pub drain_seconds: u32,
    pub stall_seconds: NonZeroU32,
    pub failover_seconds: u32,
    pub keep_traces: u32,
    pub max_connections: NonZeroU32,
    /// How long a client may take over its headers, pause in its body, or keep a connection with no request.
    pub idle_seconds: NonZeroU32,
    /// What large bodies, decoded media and whole replies may take together at the gateway.
    pub request_memory_bytes: NonZeroUsize,
    /// The WebSockets that may be open at once, and how long one may do nothing.
    pub max_sockets: NonZeroU32,
    pub socket_idle_seconds: NonZeroU32,
    /// The hosts from which a request may have media fetched, each `HOST` or `HOST:PORT`.
    pub media_hosts: Vec<String>,
    /// How long a finished video job is kept, and the most bytes that all their files may take.
    pub video_keep_seconds: NonZeroU32,
    pub video_keep_bytes: NonZeroU64,
    pub stages: BTreeMap<String, Stage>,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct Stage {
    pub actor: Option<ActorName>,
    pub model: Option<String>,
    pub device: Option<Device>,
    pub dtype: Option<Dtype>,
    pub worker: Option<String>,
    pub replicas: NonZeroU16,
    pub threads: Option<NonZeroU16>,
    pub max_requests: NonZeroU32,
    pub cache_tokens: Option<NonZeroU32>,
    pub prefill_chunk: Option<NonZeroU32>,
    pub sampling: Sampling,
    pub options: Options,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            name: "omnistage".into(),
            edges: Vec::new(),
            device: Device(tch::Device::Cpu),
            dtype: None,
            random_weights: false,
            drain_seconds: 30,
            stall_seconds: const { NonZeroU32::new(120).unwrap() },
            failover_seconds: 4,
            keep_traces: 1024,
            max_connections: const { NonZeroU32::new(4096).unwrap() },
            idle_seconds: const { NonZeroU32::new(30).unwrap() },
            request_memory_bytes: const { NonZeroUsize::new(2 << 30).unwrap() },
            max_sockets: const { NonZeroU32::new(256).unwrap() },
            socket_idle_seconds: const { NonZeroU32::new(600).unwrap() },
            media_hosts: Vec::new(),
            video_keep_seconds: const { NonZeroU32::new(3600).unwrap() },
            video_keep_bytes: const { NonZeroU64::new(4 << 30).unwrap() },
            stages: BTreeMap::new(),
        }
    }
}

impl Default for Stage {
    fn default() -> Self {
        let (actor, model, device, dtype, worker, threads, cache_tokens, prefill_chunk, sampling) = Default::default();
        let (replicas, max_requests) = (NonZeroU16::MIN, const { NonZeroU32::new(32).unwrap() });
        Self {
            actor,
            model,
            device,
            dtype,
            worker,
            replicas,
            threads,
            max_requests,
            cache_tokens,
            prefill_chunk,
            sampling,
            options: Options::new(),
        }
    }
}

impl Config {
    /// Applies `KEY=VALUE`. A key may start with a stage's name, and a value that is not TOML is a string.
    pub fn set(&mut self, assignment: &str) -> Result<()> {
        let (key, value) = assignment.split_once('=').context("it should have the form KEY=VALUE")?;
        let mut path: Vec<_> = key.split('.').map(str::trim).collect();
        if path.len() > 1 && path[0] != "stages" {
            path.insert(0, "stages");
        }
        if let ["stages", stage, ..] = path[..]
            && !self.stages.contains_key(stage)
        {
            bail!("there is no stage `{stage}`; the pipeline has {}", self.stage_names());
        }
        let mut root = Value::try_from(&*self)?;
        let mut slot = &mut root;
        for part in path {
            slot = slot
                .as_table_mut()
                .with_context(|| format!("there is no key `{part}`"))?
                .entry(part)
                .or_insert(Table::new().into());
        }
        *slot = value.trim().parse().unwrap_or_else(|_| value.trim().into());
        *self = serde_path_to_error::deserialize(root)
            .map_err(|error| anyhow::anyhow!("`{}`: {}", error.path(), error.inner().message()))?;
        Ok(())
    }

    pub fn stage_names(&self) -> String {
        self.stages.keys().map(String::as_str).collect::<Vec<_>>().join(", ")
    }
}

#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
#[serde(try_from = "String")]
pub struct ActorName(pub Actor);

impl TryFrom<String> for ActorName {
    type Error = serde::de::value::Error;

    fn try_from(name: String) -> Result<Self, Self::Error> {
        Actor::deserialize(name.to_lowercase().into_deserializer()).map(Self)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
#[serde(try_from = "String", rename_all = "lowercase")]
pub enum Dtype {
    F32,
    Bf16,
}

impl TryFrom<String> for Dtype {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        match name.to_lowercase().as_str() {
            "f32" => Ok(Self::F32),
            "bf16" => Ok(Self::Bf16),
            _ => Err(format!("must be f32 or bf16, got {name:?}")),
        }
    }
}

#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
#[serde(try_from = "String", into = "String")]
pub struct Device(pub tch::Device);

impl TryFrom<String> for Device {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        let device = match name.to_lowercase().as_str() {
            "cpu" => Some(tch::Device::Cpu),
            "cuda" => Some(tch::Device::Cuda(0)),
            other => other.strip_prefix("cuda:").and_then(|index| index.parse().ok()).map(tch::Device::Cuda),
        };
        device.map(Self).ok_or_else(|| format!("must be cpu, cuda or cuda:N, got {name:?}"))
    }
}

impl From<Device> for String {
    fn from(Device(device): Device) -> Self {
        if let tch::Device::Cuda(index) = device { format!("cuda:{index}") } else { "cpu".into() }
    }
}
