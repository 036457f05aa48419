//! `omnistage bench`: a load generator, a speech model's table on a GPU, and the time of one hop.

mod gpu;
mod hop;
mod load;
mod prompts;
mod report;

use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::Result;
use clap::{Args, Subcommand, ValueEnum};

use crate::cli::Server;

#[derive(Args)]
pub struct Arguments {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    server: Server,
    #[arg(long, value_enum, default_value_t = Workload::Voice)]
    workload: Workload,
    /// Closed-loop clients; a list runs each in turn
    #[arg(long, value_delimiter = ',', default_value = "1")]
    clients: Vec<NonZeroUsize>,
    /// Requests in all [default: 4 a client, and 8 at least]
    #[arg(long)]
    requests: Option<NonZeroUsize>,
    /// A file with a prompt on each line [default: made-up prompts, all different]
    #[arg(long, value_name = "FILE")]
    prompts: Option<PathBuf>,
    /// The length of a chat reply; for `text`, exactly this
    #[arg(long, default_value_t = 64)]
    max_tokens: u32,
    /// A JSON object of further request fields
    #[arg(long, value_name = "JSON")]
    extra: Option<String>,
    /// Print the results as JSON
    #[arg(long)]
    json: bool,
}

#[derive(Subcommand)]
enum Command {
    /// Time a tensor's trip from an actor in one process to an actor in another
    Hop(hop::Arguments),
    /// Check the kernels, and time a speech model on a GPU, with random weights
    Gpu(gpu::Arguments),
}

#[derive(Clone, Copy, PartialEq, ValueEnum, serde::Serialize)]
#[serde(rename_all = "lowercase")]
enum Workload {
    /// Chat, answered in text
    Text,
    /// Text to speech
    Speech,
    /// Chat, answered in text and speech
    Voice,
}

pub fn run(mut arguments: Arguments) -> Result<()> {
    match arguments.command.take() {
        Some(Command::Hop(hop)) => hop::run(hop),
        Some(Command::Gpu(gpu)) => gpu::run(&gpu),
        None => load::run(&arguments),
    }
}
