//! Calls to a running server, and `omnistage status`.

use anyhow::{Context, Result};
use reqwest::blocking::{Client, RequestBuilder, Response};
use serde_json::Value;

use crate::cli::Server;

impl Server {
    pub fn client(&self) -> Result<Client> {
        Ok(Client::builder().timeout(std::time::Duration::from_secs(600)).build()?)
    }

    pub fn at(&self, path: &str) -> String {
        let scheme = if self.url.contains("://") { "" } else { "http://" };
        format!("{scheme}{}{path}", self.url.trim_end_matches('/').trim_end_matches("/v1"))
    }

    pub fn send(&self, request: RequestBuilder) -> Result<Response> {
        request.send().with_context(|| format!("cannot reach the server at {}", self.url))
    }
}

pub fn status(server: &Server) -> Result<()> {
    let client = server.client()?;
    let stages: Value = server.send(client.get(server.at("/v1/stages")))?.error_for_status()?.json()?;
    let columns = ["stage", "replica", "pid", "state", "running", "waiting"];
    let cell = |value: &Value| value.as_str().map_or_else(|| value.to_string(), String::from);
    let replicas = stages["data"].as_array().context("the server's answer lists no stages")?;
    let rows: Vec<_> = [columns.map(str::to_uppercase)]
        .into_iter()
        .chain(replicas.iter().map(|row| columns.map(|name| cell(&row[name]))))
        .collect();
    for row in &rows {
        let width = |column: usize| rows.iter().map(|row| row[column].len()).max().unwrap_or(0);
        println!(
            "{}",
            row.iter()
                .enumerate()
                .map(|(column, text)| format!("{text:0$}  ", width(column)))
                .collect::<String>()
                .trim_end()
        );
    }
    let ready: Value = server.send(client.get(server.at("/ready")))?.json()?;
    match ready["error"]["message"].as_str() {
        Some(problem) => anyhow::bail!("not ready: {problem}"),
        None => Ok(()),
    }
}
