//! The command line.

use std::path::PathBuf;

use anyhow::{Context, Result};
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
    /// List a running server's replicas and their load
    Status(Server),
    /// Measure a running server, or the hop between two workers
    Bench(bench::Arguments),
    /// Report the devices, and check every CUDA kernel on them
    Doctor,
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
    /// A .wav, .mp3 or .pcm file for the speech, .mp4 for a clip, .png, .jpg or .webp for an image, or .txt for the text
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
    #[command(flatten)]
    pub secret: Secret,
    #[command(flatten)]
    pub pipeline: PipelineOptions,
}

#[derive(Args)]
pub struct Server {
    #[arg(long, default_value = "http://127.0.0.1:8000", env = "OMNISTAGE_URL")]
    pub url: String,
}

#[derive(Args)]
pub struct Http {
    #[arg(long, default_value = "127.0.0.1")]
    pub host: String,
    /// 0 takes a free port
    #[arg(long, default_value_t = 8000)]
    pub port: u16,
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
        let secret = match &self.secret_file {
            Some(path) => std::fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?,
            None => std::env::var(SECRET_VARIABLE).ok().with_context(|| {
                format!("links need the deployment's secret: set {SECRET_VARIABLE}, or pass --secret-file")
            })?,
        };
        Ok(secret.trim_start_matches('\u{feff}').trim().into())
    }
}
