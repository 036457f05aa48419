//! `omnistage bench gpu`: a speech model's whole table on one device, with random weights, beside the hardware's floor.

use std::io::{BufRead, BufReader};
use std::num::NonZeroUsize;
use std::process::{Child, Stdio};
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use base64::prelude::*;
use clap::Args;
use compute::Placement;
use media::ImageFormat;
use models::{Actor, Ceilings, Floor};
use rand::prelude::*;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};
use tch::{Device, Tensor};

use super::load::Load;
use super::report::{Percentiles, Summary};
use super::{Workload, prompts};
use crate::cli::Server;
use crate::client::print_table;
use crate::pipeline;
use crate::rendezvous::Rendezvous;

const REPLY_TOKENS: u32 = 100;
/// What a chat template adds, about.
const TEMPLATE_TOKENS: usize = 10;

#[derive(Args)]
pub struct Arguments {
    /// Qwen3-Omni or Voxtral TTS, as a hub id or a folder. Only its config is read
    model: String,
    /// cuda or cuda:N; cpu serves to try the command
    #[arg(long, default_value = "cuda")]
    device: String,
    /// Closed-loop clients; a list runs each in turn
    #[arg(long, value_delimiter = ',', default_value = "1,32,64,128")]
    clients: Vec<NonZeroUsize>,
    /// The frames of each reply
    #[arg(long, default_value = "375")]
    frames: NonZeroUsize,
}

struct Row {
    input: &'static str,
    clients: usize,
    /// Under random weights a token is a character for Qwen3-Omni, and four for Voxtral.
    characters: usize,
    tokens: usize,
    attachment: Option<Value>,
}

/// This program again, as a server.
struct Serving(Child);

impl Drop for Serving {
    fn drop(&mut self) {
        // It may have ended already.
        let _ = kill_process(Pid::from_child(&self.0), Signal::TERM);
        let _ = self.0.wait();
    }
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let device = pipeline::Device::try_from(arguments.device.clone()).map_err(anyhow::Error::msg)?.0;
    let placement = Placement::new(device, None)?;
    let (family, path) = crate::hub::gather(&arguments.model, true)?;
    let floor = family.floor(&path)?.context("the model must be Qwen3-Omni or Voxtral TTS")?;
    let (rendezvous, chats) = (Rendezvous::new()?, family.actors().contains(&Actor::Thinker));
    // In a process of its own, so that the server has all of the device's memory.
    ensure!(rendezvous.child()?.into_std().arg("doctor").status()?.success(), "the checks failed");

    let (serving, server) = serve(&rendezvous, arguments)?;
    let rows = rows(arguments, chats)?;
    let measured =
        rows.iter().map(|row| measure(row, &server, chats, arguments.frames.get())).collect::<Result<Vec<_>>>()?;
    let metrics = server.send(server.client()?.get(server.at("/metrics")))?.text()?;
    drop(serving);

    let ceilings = ceilings(placement)?;
    println!(
        "\nRandom weights. The floors are for {:.2} TB/s and {:.0} TFLOP/s, as measured here.",
        ceilings.bytes_per_second / 1e12,
        ceilings.operations_per_second / 1e12
    );
    let columns = [
        "input",
        "clients",
        "first audio, ms",
        "over floor",
        "p90",
        "real-time factor",
        "audio s/s",
        "over floor",
        "underruns",
    ];
    let lines = rows.iter().zip(&measured).map(|(row, summary)| line(row, summary, &floor, ceilings, arguments));
    print_table(&[columns.map(String::from)].into_iter().chain(lines).collect::<Vec<_>>());
    print_experts(&metrics);
    Ok(())
}

fn serve(rendezvous: &Rendezvous, Arguments { model, device, .. }: &Arguments) -> Result<(Serving, Server)> {
    let (mut command, start) = (rendezvous.child()?.into_std(), Instant::now());
    command.args(["serve", "--device", device, "--random-weights", "--port", "0", "--log", "info", "--", model]);
    let mut serving = Serving(command.stderr(Stdio::piped()).spawn()?);
    let (mut log, mut url) = (BufReader::new(serving.0.stderr.take().context("it has a pipe")?).lines(), None);
    loop {
        let line = log.next().context("the server did not start")??;
        eprintln!("{line}");
        url = url.or(line.split_once("listening on ").map(|(_, url)| url.to_owned()));
        if let Some(url) = url.take_if(|_| line.contains("ready in")) {
            println!("cold start: {:.1} s", start.elapsed().as_secs_f64());
            std::thread::spawn(|| log.map_while(Result::ok).for_each(|line| eprintln!("{line}")));
            return Ok((serving, Server { url, key: Default::default() }));
        }
    }
}

fn rows(arguments: &Arguments, chats: bool) -> Result<Vec<Row>> {
    let [(input, tokens), long] = match chats {
        true => [("100 tokens", 100), ("2,500 tokens", 2500)],
        false => [("500 characters", 125), ("4,000 characters", 1000)],
    };
    let row = |input, clients, tokens: usize, attachment| {
        let characters = if chats { tokens - TEMPLATE_TOKENS } else { 4 * tokens };
        Row { input, clients, characters, tokens, attachment }
    };
    let mut rows = vec![row("the first request", 0, tokens, None)];
    rows.extend(arguments.clients.iter().map(|clients| row(input, clients.get(), tokens, None)));
    let samples: Vec<f32> = rand::rng().random_iter().take(10 * 16_000).map(|sample: f32| sample - 0.5).collect();
    let sound = json!({"data": BASE64_STANDARD.encode(media::wav::encode(&samples, 16_000)), "format": "wav"});
    let pixels: Vec<u8> = (0..768).flat_map(|y| (0..3 * 1024).map(move |x| ((x * y) >> 10) as u8)).collect();
    let image = BASE64_STANDARD.encode(ImageFormat::Jpeg { quality: 90 }.encode(1024, 768, &pixels)?);
    let image = json!({"type": "image_url", "image_url": {"url": format!("data:image/jpeg;base64,{image}")}});
    let most = arguments.clients.iter().map(|clients| clients.get()).max().unwrap_or(1);
    for clients in [1, most.clamp(2, 8)] {
        rows.push(row(long.0, clients, long.1, None));
        if chats {
            rows.push(row(
                "10 s of sound",
                clients,
                tokens,
                Some(json!({"type": "input_audio", "input_audio": sound})),
            ));
            rows.push(row("1024x768 image", clients, tokens, Some(image.clone())));
        }
    }
    Ok(rows)
}

/// Each client sends three requests, and a lone one five. With no clients, there is just one request.
fn measure(row: &Row, server: &Server, chats: bool, frames: usize) -> Result<Summary> {
    let mut extra = json!({"stages": {"talker": {"max_tokens": frames, "ignore_eos": true}}});
    if chats {
        extra["ignore_eos"] = true.into();
    }
    let prompt = |_| match (prompts::of_length(row.characters), &row.attachment) {
        (text, None) => text.into(),
        (text, Some(attachment)) => json!([{"type": "text", "text": text}, attachment]),
    };
    let workload = if chats { Workload::Voice } else { Workload::Speech };
    let load = Load {
        server,
        client: server.client()?,
        workload,
        max_tokens: REPLY_TOKENS,
        extra: serde_json::from_value(extra)?,
    };
    let summary =
        load.measure(row.clients.max(1), if row.clients == 0 { 1 } else { (3 * row.clients).max(5) }, &prompt);
    eprintln!("{}, {summary}", row.input);
    match summary.errors.first() {
        Some(error) => bail!("a request failed: {error}"),
        None if summary.refused > 0 => bail!("the server refused {} requests", summary.refused),
        None => Ok(summary),
    }
}

/// Rows with media have no floor, since the encoder's work is not counted.
fn line(row: &Row, summary: &Summary, floor: &Floor, ceilings: Ceilings, arguments: &Arguments) -> [String; 9] {
    let at = |spread: &Option<Percentiles>| spread.as_ref().map_or([f64::NAN; 2], |spread| [spread.p50, spread.p90]);
    let ([first_audio, late], clients) = (at(&summary.first_audio_ms), row.clients.max(1) as f64);
    let prompt = row.tokens as f64;
    let reply = floor.reply(clients, [prompt, REPLY_TOKENS.into(), arguments.frames.get() as f64], ceilings);
    let over =
        |seconds: f64, floor: f64| row.attachment.as_ref().map_or(format!("{:.1}x", seconds / floor), |_| "-".into());
    [
        row.input.into(),
        clients.to_string(),
        format!("{first_audio:.1}"),
        over(first_audio / 1e3, floor.first_audio(prompt, ceilings)),
        format!("{late:.0}"),
        format!("{:.3}", at(&summary.real_time_factor)[0]),
        format!("{:.0}", summary.audio_seconds_per_second),
        over(summary.seconds * clients / summary.completed as f64, reply),
        summary.underruns.to_string(),
    ]
}

fn print_experts(metrics: &str) {
    for stage in ["thinker", "talker"] {
        let value = |name: &str| {
            let mut lines = metrics.lines().filter(|line| line.contains(&format!("stage=\"{stage}\"")));
            lines.find(|line| line.starts_with(name))?.rsplit(' ').next()?.parse::<f64>().ok()
        };
        let names =
            ["omnistage_distinct_experts_sum", "omnistage_uniform_experts_sum", "omnistage_distinct_experts_count"];
        if let [Some(distinct), Some(uniform), Some(steps @ 1.0..)] = names.map(value) {
            let [distinct, uniform] = [distinct / steps, uniform / steps];
            println!(
                "{stage}: {distinct:.1} distinct experts a layer and step, where uniform routing gives {uniform:.1}"
            );
        }
    }
}

/// A large copy and a large product.
fn ceilings(placement: Placement) -> Result<Ceilings> {
    placement.claim_thread(1)?;
    let side = if placement.device == Device::Cpu { 256 } else { 8192 };
    let (matrix, mut copy) =
        (Tensor::randn([side, side], placement.options()), Tensor::randn([4, side, side], placement.options()));
    let source = copy.copy();
    let seconds = |work: &mut dyn FnMut()| {
        let mut time = |runs| {
            let start = Instant::now();
            (0..runs).for_each(|_| work());
            // Reading a value waits for the device.
            matrix.double_value(&[0, 0]);
            start.elapsed().as_secs_f64() / f64::from(runs)
        };
        time(3).min(time(20))
    };
    let bytes = 2 * source.numel() * source.kind().elt_size_in_bytes();
    Ok(Ceilings {
        bytes_per_second: bytes as f64 / seconds(&mut || copy.copy_(&source)),
        operations_per_second: 2.0 * (side as f64).powi(3) / seconds(&mut || drop(matrix.matmul(&matrix))),
    })
}
