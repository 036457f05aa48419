//! Closed-loop clients, which time what they read as a listener would.

use std::io::{BufRead, BufReader};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use base64::prelude::*;
use media::PCM_RATE;
use reqwest::StatusCode;
use reqwest::blocking::Client;
use serde_json::{Map, Value, json};

use super::report::{Summary, Timing};
use super::{Arguments, Workload, prompts};
use crate::cli::Server;

pub struct Load<'a> {
    pub server: &'a Server,
    pub client: Client,
    pub workload: Workload,
    pub max_tokens: u32,
    /// Further request fields.
    pub extra: Map<String, Value>,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let mut prompts = Vec::new();
    if let Some(path) = &arguments.prompts {
        let text = compute::read_text(path)?;
        prompts.extend(text.split(['\r', '\n']).map(str::trim).filter(|line| !line.is_empty()).map(String::from));
        ensure!(!prompts.is_empty(), "{} has no prompt", path.display());
    }
    let extra =
        serde_json::from_str(arguments.extra.as_deref().unwrap_or("{}")).context("--extra must be a JSON object")?;
    let Arguments { ref server, workload, max_tokens, .. } = *arguments;
    let load = Load { server, client: server.client()?, workload, max_tokens, extra };
    let prompt = |index: usize| match index.checked_rem(prompts.len()) {
        Some(line) => prompts[line].as_str().into(),
        None => prompts::made_up(workload).into(),
    };
    // An untimed request tells at once if the server will not take this workload.
    load.time(prompts::made_up(workload).into())?;

    let mut summaries = Vec::new();
    for clients in &arguments.clients {
        let requests = arguments.requests.map_or((4 * clients.get()).max(8), Into::into);
        let summary = load.measure(clients.get(), requests, &prompt);
        if !arguments.json {
            println!("{summary}");
        }
        summaries.push(summary);
    }
    if arguments.json {
        println!("{}", serde_json::to_string_pretty(&summaries)?);
    }
    summaries
        .iter()
        .flat_map(|summary| &summary.errors)
        .next()
        .map_or(Ok(()), |error| bail!("a request failed: {error}"))
}

impl Load<'_> {
    /// `prompt` gives the content of the request with an index.
    pub fn measure(&self, clients: usize, requests: usize, prompt: &(dyn Fn(usize) -> Value + Sync)) -> Summary {
        let (next, start) = (AtomicUsize::new(0), Instant::now());
        let client = || -> Vec<_> {
            let turns = std::iter::repeat_with(|| next.fetch_add(1, Relaxed)).take_while(|&index| index < requests);
            turns.map(|index| self.time(prompt(index))).collect()
        };
        let outcomes = std::thread::scope(|scope| {
            let threads: Vec<_> = (0..clients).map(|_| scope.spawn(client)).collect();
            threads.into_iter().flat_map(|thread| thread.join().expect("a client does not panic")).collect()
        });
        Summary::new(self.workload, clients, start.elapsed().as_secs_f64(), outcomes)
    }

    fn request(&self, prompt: Value) -> (&str, Value) {
        let mut chat = json!({
            "messages": [{"role": "user", "content": prompt}],
            "max_tokens": self.max_tokens,
            "stream": true,
            "stream_options": {"include_usage": true},
        });
        let (path, mut body) = match self.workload {
            Workload::Speech => {
                ("/v1/audio/speech", json!({"input": prompt, "response_format": "pcm", "stream_format": "sse"}))
            }
            Workload::Text => {
                chat["ignore_eos"] = true.into();
                ("/v1/chat/completions", chat)
            }
            Workload::Voice => {
                (chat["modalities"], chat["audio"]) = (json!(["text", "audio"]), json!({"format": "pcm16"}));
                ("/v1/chat/completions", chat)
            }
        };
        self.extra.iter().for_each(|(name, value)| body[name] = value.clone());
        (path, body)
    }

    /// None if the server was too busy to take it.
    fn time(&self, prompt: Value) -> Result<Option<Timing>> {
        let ((path, body), server) = (self.request(prompt), self.server);
        let start = Instant::now();
        let response = server.send(self.client.post(server.at(path)).json(&body))?;
        match response.status() {
            StatusCode::OK => {}
            StatusCode::TOO_MANY_REQUESTS => return Ok(None),
            status => bail!("{status}: {}", response.text()?),
        }
        let (mut timing, mut done) = (Timing::default(), false);
        for line in BufReader::with_capacity(1 << 16, response).lines() {
            let (line, now) = (line?, start.elapsed().as_secs_f64());
            let Some(data) = line.strip_prefix("data: ") else { continue };
            let event: Value = if data == "[DONE]" { Value::Null } else { serde_json::from_str(data)? };
            ensure!(event["error"].is_null(), "{}", event["error"]["message"]);
            done |= event.is_null() || event["type"] == "speech.audio.done";
            let delta = &event["choices"][0]["delta"];
            if delta["content"].as_str().is_some_and(|text| !text.is_empty()) {
                timing.read_text(now);
            }
            if let Some(audio) = event["audio"].as_str().or(delta["audio"]["data"].as_str()) {
                timing.hear(now, BASE64_STANDARD.decode(audio)?.len() as f64 / f64::from(2 * PCM_RATE));
            }
            timing.tokens = event["usage"]["completion_tokens"].as_u64().unwrap_or(timing.tokens);
            timing.total = now;
        }
        ensure!(done, "the stream was cut");
        Ok(Some(timing))
    }
}
