//! Calls to a running server: `omnistage status` and `omnistage scale`.

use anyhow::{Context, Result, bail};
use reqwest::blocking::{Client, RequestBuilder, Response};
use reqwest::header::{AUTHORIZATION, HeaderMap};
use serde_json::{Value, json};

use crate::cli::{Scale, Server};

impl Server {
    pub fn client(&self) -> Result<Client> {
        let key = self.key.read()?.map(|key| format!("Bearer {key}").parse()).transpose()?;
        let headers = HeaderMap::from_iter(key.map(|key| (AUTHORIZATION, key)));
        Ok(Client::builder().default_headers(headers).timeout(std::time::Duration::from_secs(600)).build()?)
    }

    pub fn at(&self, path: &str) -> String {
        let scheme = if self.url.contains("://") { "" } else { "http://" };
        format!("{scheme}{}{path}", self.url.trim_end_matches('/').trim_end_matches("/v1"))
    }

    pub fn send(&self, request: RequestBuilder) -> Result<Response> {
        request.send().with_context(|| format!("cannot reach the server at {}", self.url))
    }

    /// The answer, or the server's own words for its refusal.
    pub fn ask(&self, request: RequestBuilder) -> Result<Value> {
        let answer: Value =
            self.send(request)?.json().with_context(|| format!("{} is no omnistage server", self.url))?;
        match answer["error"]["message"].as_str() {
            Some(problem) => bail!("{problem}"),
            None => Ok(answer),
        }
    }
}

pub fn print_table<const COLUMNS: usize>(rows: &[[String; COLUMNS]]) {
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    for row in rows {
        let line: String = row.iter().enumerate().map(|(column, text)| format!("{text:0$}  ", width(column))).collect();
        println!("{}", line.trim_end());
    }
}

pub fn status(server: &Server) -> Result<()> {
    let client = server.client()?;
    let stages = server.ask(client.get(server.at("/v1/stages")))?;
    let columns = ["stage", "replica", "pid", "state", "running", "waiting", "paused", "busy"];
    let cell = |row: &Value, name| match &row[name] {
        Value::String(text) => text.clone(),
        share if name == "busy" => format!("{:.0}%", 100.0 * share.as_f64().unwrap_or(0.0)),
        count => count.to_string(),
    };
    let replicas = stages["data"].as_array().context("the server's answer lists no stages")?;
    let rows = replicas.iter().map(|row| columns.map(|name| cell(row, name)));
    print_table(&[columns.map(str::to_uppercase)].into_iter().chain(rows).collect::<Vec<_>>());
    println!("\nbottleneck: {}", stages["bottleneck"].as_str().unwrap_or("none, as every stage is nearly idle"));
    server.ask(client.get(server.at("/ready"))).map(drop).context("not ready")
}

pub fn scale(Scale { counts, server }: &Scale) -> Result<()> {
    fn parse(given: &str) -> Option<(&str, u32)> {
        let (stage, count) = given.split_once('=')?;
        let is_name =
            !stage.is_empty() && stage.chars().all(|symbol| symbol.is_alphanumeric() || "-_".contains(symbol));
        is_name.then_some((stage, count.parse().ok()?))
    }
    let counts = counts.iter().map(|given| parse(given).with_context(|| format!("scale takes STAGE=N, got {given:?}")));
    for (stage, replicas) in counts.collect::<Result<Vec<_>>>()? {
        let request =
            server.client()?.put(server.at(&format!("/v1/stages/{stage}"))).json(&json!({"replicas": replicas}));
        server.ask(request).with_context(|| format!("cannot scale {stage} to {replicas}"))?;
        println!("{stage}: {replicas} ready");
    }
    Ok(())
}
