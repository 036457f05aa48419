//! The `omnistage` command.

mod bench;
mod cli;
mod client;
mod deployment;
mod doctor;
mod gateway;
mod hub;
mod launcher;
mod pipeline;
mod rendezvous;
mod run;
mod signals;
mod waterfall;
mod worker;

use std::io::{IsTerminal, stderr};
use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, Parser};
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::prelude::*;

use cli::{Cli, Command};

fn main() -> ExitCode {
    let cli = Cli::parse();
    keep_freed_memory();
    let targets = Targets::new().with_targets(["omnistage", "actors", "plane"].map(|target| (target, cli.log)));
    let format =
        tracing_subscriber::fmt::layer().with_writer(stderr).with_target(false).with_ansi(stderr().is_terminal());
    tracing_subscriber::registry().with(format).with(targets.with_default(LevelFilter::OFF)).init();
    let outcome = doctor::check_libtorch().and_then(|()| execute(cli.command));
    if let Err(error) = &outcome {
        eprintln!("error: {error:#}");
    }
    if outcome.is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

/// By default glibc hands a large tensor's memory back at once, and the next one pays a page fault for every 4 KiB.
fn keep_freed_memory() {
    // SAFETY: these are two plain settings, made before any other thread of ours exists.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 32 << 20);
        libc::mallopt(libc::M_TRIM_THRESHOLD, 64 << 20);
    }
}

fn execute(command: Command) -> Result<()> {
    use Command::{Bench, Completions, Doctor, Status, Trace};
    if matches!(command, Status(_) | Trace(_) | Completions { .. } | Doctor | Bench(_)) {
        // These only print, and must end quietly when `head` has read enough.
        // SAFETY: it sets no handler.
        unsafe { libc::signal(libc::SIGPIPE, libc::SIG_DFL) };
    }
    match command {
        Command::Serve(arguments) => deployment::serve(arguments),
        Command::Run(arguments) => run::run(arguments),
        Command::Gateway(arguments) => deployment::gateway(arguments),
        Command::Worker(arguments) => worker::run(arguments),
        Command::Status(server) => client::status(&server),
        Command::Scale(arguments) => client::scale(&arguments),
        Command::Trace(arguments) => waterfall::run(&arguments),
        Command::Completions { shell } => {
            clap_complete::generate(shell, &mut Cli::command(), "omnistage", &mut std::io::stdout());
            Ok(())
        }
        Command::Doctor => doctor::run(),
        Command::Bench(arguments) => bench::run(arguments),
    }
}
