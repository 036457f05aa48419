//! The command line.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::builder::FalseyValueParser;
use clap::{Args, Parser, Subcommand};
use tracing_subscriber::filter::LevelFilter;

use crate::bench;

pub const SECRET_VARIABLE: &str = "OMNISTAGE_SECRET";

#[derive(Parser)]
#[command(version, about, args_override_self = true)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
    /// error, warn, info or debug
    #[arg(long, global = true, env = "OMNISTAGE_LOG", default_value = "info", value_name = "LEVEL")]
    pub log: LevelFilter,
}

#[derive(Subcommand)]
pub enum Command {
    /// Start a pipeline on this machine, and serve its HTTP API
    Serve(Serve),
    /// Answer one prompt: print the text, and write the speech, clip or image to a file
    Run(Run),
    /// Serve the HTTP API alone, for workers to join
    Gateway(Gateway),
    /// Host stages, and join a gateway
    Worker(Worker),
    /// List a running server's replicas and their load, and name its bottleneck
    Status(Server),
    /// Change how many replicas a stage has, on a server that `serve` started
    Scale(Scale),
    /// Draw a request's messages as a waterfall, and say where the time to its first output went
    Trace(Trace),
    /// Measure a running server, or the hop between two workers
    Bench(bench::Arguments),
    /// Report the devices, and check every CUDA kernel on them
    Doctor,
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
}

#[derive(Args)]
pub struct Serve {
    /// A hub id or a folder. It selects its family's pipeline [default: the `voice` pipeline]
    pub model: Option<String>,
    #[command(flatten)]
    pub http: Http,
    #[command(flatten)]
    pub pipeline: PipelineOptions,
}

#[derive(Args)]
pub struct Run {
    pub prompt: String,
    /// A .wav, .mp3, .opus, .flac, .aac or .pcm file for the speech, .mp4 for a clip, .png, .jpg or .webp for an image, or .txt for the text
    #[arg(short, long, value_name = "FILE")]
    pub output: Option<PathBuf>,
    /// A field of the clip or image, as in size=832x480
    #[arg(long = "field", value_name = "KEY=VALUE")]
    pub fields: Vec<String>,
    /// A hub id or a folder
    #[arg(long)]
    pub model: Option<String>,
    #[command(flatten)]
    pub pipeline: PipelineOptions,
}

#[derive(Args)]
pub struct Gateway {
    #[command(flatten)]
    pub serve: Serve,
    /// Where workers join
    #[arg(long, default_value = "127.0.0.1:7000", value_name = "HOST:PORT")]
    pub listen: String,
    #[command(flatten)]
    pub secret: Secret,
}

#[derive(Args)]
pub struct Worker {
    /// A hub id or a folder
    pub model: Option<String>,
    /// A stage of the pipeline; repeat it to host several
    #[arg(long = "stage", required = true, value_name = "NAME", num_args = 1..)]
    pub stages: Vec<String>,
    /// The gateway. Every address that the name resolves to is joined
    #[arg(long, value_name = "HOST:PORT")]
    pub join: String,
    /// Where other workers connect; further stages take the next ports [default: a free port, on the interface that reaches the gateway]
    #[arg(long, value_name = "HOST:PORT")]
    pub bind: Option<std::net::SocketAddr>,
    /// The host that other workers should dial, if not the bound one
    #[arg(long, value_name = "HOST")]
    pub advertise: Option<String>,
    /// For health checks: it exists, and is written twice a second, while every stage takes work
    #[arg(long, value_name = "FILE")]
    pub ready_file: Option<PathBuf>,
    #[command(flatten)]
    pub secret: Secret,
    #[command(flatten)]
    pub pipeline: PipelineOptions,
}

#[derive(Args)]
pub struct Server {
    #[arg(long, default_value = "http://127.0.0.1:8000", env = "OMNISTAGE_URL")]
    pub url: String,
    #[command(flatten)]
    pub key: ApiKey,
}

#[derive(Args)]
pub struct Scale {
    #[arg(required = true, value_name = "STAGE=N")]
    pub counts: Vec<String>,
    #[command(flatten)]
    pub server: Server,
}

#[derive(Args)]
pub struct Trace {
    /// A reply's x-request-id [default: the latest request]
    pub request_id: Option<String>,
    #[command(flatten)]
    pub server: Server,
}

#[derive(Args)]
pub struct Http {
    #[arg(long, default_value = "127.0.0.1")]
    pub host: String,
    /// 0 takes a free port
    #[arg(long, default_value_t = 8000)]
    pub port: u16,
    #[command(flatten)]
    pub key: ApiKey,
    /// Listen beyond loopback with no API key
    #[arg(long, env = "OMNISTAGE_NO_API_KEY", value_parser = FalseyValueParser::new())]
    pub no_api_key: bool,
    /// An origin whose pages may call the API, as in https://app.example.com, or * for any
    #[arg(long, env = "OMNISTAGE_ALLOW_ORIGIN", value_name = "ORIGIN", value_delimiter = ',')]
    pub allow_origin: Vec<String>,
}

#[derive(Args, Default)]
pub struct ApiKey {
    /// The API's key, which other users of this machine can read here [default: the variable OMNISTAGE_API_KEY]
    #[arg(long, value_name = "KEY")]
    api_key: Option<String>,
    /// A file that holds the API's key
    #[arg(long, value_name = "FILE", conflicts_with = "api_key")]
    api_key_file: Option<PathBuf>,
}

impl ApiKey {
    pub fn read(&self) -> Result<Option<String>> {
        let key = self.api_key_file.as_deref().map(read_secret).transpose()?.or_else(|| self.api_key.clone());
        // A compose file passes a variable that is not set as an empty one.
        let key = key.or_else(|| std::env::var("OMNISTAGE_API_KEY").ok().filter(|key| !key.is_empty()));
        let is_usable = |key: &String| !key.is_empty() && key.bytes().all(|byte| byte.is_ascii_graphic());
        ensure!(key.as_ref().is_none_or(is_usable), "the API key must be one word of printable ASCII");
        Ok(key)
    }
}

#[derive(Args, Default)]
pub struct PipelineOptions {
    /// A pipeline's TOML file
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// cpu, cuda or cuda:N, for every stage that has a model
    #[arg(long)]
    pub device: Option<String>,
    /// f32 or bf16 [default: f32 on the CPU, bf16 on CUDA]
    #[arg(long)]
    pub dtype: Option<String>,
    #[arg(long, value_name = "STAGE=N")]
    pub replicas: Vec<String>,
    /// Override a key of the pipeline, as in thinker.max_requests=8
    #[arg(long, value_name = "KEY=VALUE")]
    pub set: Vec<String>,
    /// Make up the weights, so that only config files are needed
    #[arg(long)]
    pub random_weights: bool,
}

#[derive(Args)]
pub struct Secret {
    /// A file that holds the deployment's secret [default: the variable OMNISTAGE_SECRET]
    #[arg(long, value_name = "FILE")]
    secret_file: Option<PathBuf>,
}

impl Secret {
    /// Never an argument, which every user of the machine could read.
    pub fn read(&self) -> Result<String> {
        match &self.secret_file {
            Some(path) => read_secret(path),
            None => std::env::var(SECRET_VARIABLE).ok().map(|secret| secret.trim().into()).with_context(|| {
                format!("links need the deployment's secret: set {SECRET_VARIABLE}, or pass --secret-file")
            }),
        }
    }
}

fn read_secret(path: &Path) -> Result<String> {
    Ok(compute::read_text(path)?.trim().into())
}
