//! `omnistage trace`: a request's messages as a waterfall, and the chain of them that led to its first output.

use anyhow::{Context, Result, ensure};
use plane::Kind;
use serde::Deserialize;
use serde_json::Value;

use crate::cli::Trace;
use crate::client::print_table;
use crate::gateway::api::traces::Details;

const WIDTH: usize = 60;
/// In the order of a message's phases. Where several fall in one column, the one that takes the most time shows.
const PHASES: [(&str, char); 4] = [("credit", '·'), ("compute", '█'), ("wire", '═'), ("queue", '░')];

#[derive(Deserialize)]
struct Message {
    ts: f64,
    args: Details,
}

impl Message {
    fn phases(&self) -> [f64; 4] {
        self.args.phases().map(|micros| micros as f64)
    }

    /// When this many of its phases were over.
    fn after(&self, phases: usize) -> f64 {
        self.ts + self.phases()[..phases].iter().sum::<f64>()
    }

    fn made(&self) -> f64 {
        self.after(2)
    }

    fn taken(&self) -> f64 {
        self.after(4)
    }
}

fn milliseconds(micros: f64) -> String {
    format!("{:7.1} ms", micros / 1e3)
}

pub fn run(Trace { request_id, server }: &Trace) -> Result<()> {
    let client = server.client()?;
    let id = match request_id {
        Some(id) => id.trim().to_owned(),
        None => {
            let recent = server.ask(client.get(server.at("/v1/traces")))?;
            recent["data"][0]["id"].as_str().context("the server has no trace yet")?.into()
        }
    };
    let is_plain = id.chars().all(|symbol| symbol.is_alphanumeric() || "-_".contains(symbol));
    ensure!(is_plain && !id.is_empty(), "{id:?} is no request id");
    let trace = server.ask(client.get(server.at(&format!("/v1/traces/{id}"))))?;
    let events = trace["traceEvents"].as_array().context("the server's answer has no events")?;
    let named = |name: &'static str| events.iter().filter(move |event| event["name"] == name);
    let request = named("request").next().context("the trace has no request")?;
    let (text, time) =
        (|value: &Value| value.as_str().unwrap_or("").to_owned(), |value: &Value| value.as_f64().unwrap_or(0.0));
    println!(
        "request {id}: {} after {}",
        text(&request["args"]["outcome"]),
        milliseconds(time(&request["dur"])).trim()
    );
    for failover in named("failover") {
        println!("resumed at {}: {}", milliseconds(time(&failover["ts"])).trim(), text(&failover["args"]["cause"]));
    }
    let messages: Vec<_> = events.iter().filter_map(|event| Message::deserialize(event).ok()).collect();
    if !messages.is_empty() {
        draw(&messages);
        explain(&messages, named("admitted").next().map_or(0.0, |admitted| time(&admitted["ts"])));
    }
    Ok(())
}

fn draw(messages: &[Message]) {
    let end = messages.iter().map(Message::taken).fold(1.0, f64::max);
    let (column, scale) = (end / WIDTH as f64, format!("0{:>1$}", milliseconds(end), WIDTH - 1));
    let mut rows = vec![["EDGE".into(), "MESSAGES".into(), "BYTES".into(), scale]];
    for edge in messages.chunk_by(|one, other| one.args.edge() == other.args.edge()) {
        let symbol = |at: usize| {
            let (left, right) = (at as f64 * column, (at + 1) as f64 * column);
            let overlap =
                |message: &Message, phase| message.after(phase + 1).min(right) - message.after(phase).max(left);
            // Messages queue side by side, but are computed one after another.
            let share = |phase| {
                let overlaps = edge.iter().map(|message| overlap(message, phase).max(0.0));
                if phase == 1 { 2.0 * overlaps.sum::<f64>() } else { overlaps.fold(0.0, f64::max) }
            };
            let most =
                (0..4).map(|phase| (share(phase), PHASES[phase].1)).max_by(|one, other| one.0.total_cmp(&other.0));
            most.filter(|&(share, _)| share > 0.0).map_or(' ', |(_, symbol)| symbol)
        };
        let bytes = indicatif::HumanBytes(edge.iter().map(|message| message.args.bytes).sum());
        rows.push([edge[0].args.edge(), edge.len().to_string(), bytes.to_string(), (0..WIDTH).map(symbol).collect()]);
    }
    println!();
    print_table(&rows);
    println!("{}", PHASES.map(|(name, symbol)| format!("{symbol} {name}")).join("   "));
}

/// Goes back from the first output, at each stage to the last input that it took before it made that.
fn explain(messages: &[Message], admitted: f64) {
    let first = |kind| {
        let outputs = messages.iter().filter(|message| message.args.to == "gateway" && message.args.kind == kind);
        outputs.min_by(|one, other| one.taken().total_cmp(&other.taken()))
    };
    let Some(output) = first(Kind::Bytes).or_else(|| first(Kind::Token)) else { return };
    let cause = |effect: &&Message| {
        // Replicas that share a request also send to each other, and that is time in their stage.
        let feeds = |input: &&Message| input.args.to == effect.args.from && input.args.from != input.args.to;
        let inputs = messages.iter().filter(feeds).filter(|input| input.taken() <= effect.made());
        inputs.max_by(|one, other| one.taken().total_cmp(&other.taken()))
    };
    let chain: Vec<_> = std::iter::successors(Some(output), cause).collect();
    let (mut parts, mut since) = (vec![("admission".to_owned(), admitted)], admitted);
    for message in chain.into_iter().rev() {
        let [.., wire, queue] = message.phases();
        parts.push((format!("in {}", message.args.from), message.made() - since));
        parts.push((format!("wire, {}", message.args.edge()), wire));
        parts.push((format!("queue at {}", message.args.to), queue));
        since = message.taken();
    }
    let what = match output.args.kind {
        Kind::Token => "token",
        _ if messages.iter().any(|message| message.args.kind == Kind::Video) => "bytes of the file",
        _ => "audio",
    };
    println!("\nfirst {what} after {}", milliseconds(since).trim());
    let row = |(name, time): (String, f64)| [milliseconds(time), format!("{:3.0}%", 100.0 * time / since), name];
    print_table(&parts.into_iter().map(row).collect::<Vec<_>>());
}
