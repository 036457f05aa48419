//! The endpoints that describe the deployment.

use std::sync::LazyLock;

use actix_web::HttpResponse;
use actix_web::web::{Data, Json, Path};
use plane::{Fault, Replica};
use serde_json::{Value, json};

use super::plan::{STOCK_VOICES, names_pipeline, names_stage, unknown_model};
use super::{ApiError, unix_time};
use crate::gateway::Gateway;

fn describe_model(id: &str) -> Value {
    static CREATED: LazyLock<u64> = LazyLock::new(unix_time);
    json!({"id": id, "object": "model", "created": *CREATED, "owned_by": "omnistage"})
}

/// Keeps the first of each.
fn distinct<'a>(names: impl Iterator<Item = &'a str>) -> Vec<&'a str> {
    let mut seen = std::collections::HashSet::new();
    names.filter(|name| seen.insert(*name)).collect()
}

pub async fn models(gateway: Data<Gateway>) -> Json<Value> {
    let models = gateway.pipeline.stages.iter().filter_map(|stage| stage.model.as_deref());
    let ids = distinct([gateway.pipeline.config.name.as_str()].into_iter().chain(models));
    Json(json!({"object": "list", "data": ids.into_iter().map(describe_model).collect::<Vec<_>>()}))
}

pub async fn model(gateway: Data<Gateway>, id: Path<String>) -> Result<Json<Value>, ApiError> {
    let pipeline = &gateway.pipeline;
    let served = names_pipeline(pipeline, &id) || pipeline.stages.iter().any(|stage| names_stage(stage, &id));
    served.then(|| Json(describe_model(&id))).ok_or_else(|| unknown_model(pipeline, &id))
}

pub async fn voices(gateway: Data<Gateway>) -> Json<Value> {
    let replicas = gateway.replicas().await;
    let voices = distinct(replicas.iter().flat_map(|replica| &replica.hello.profile.voices).map(String::as_str));
    let aliases = if voices.is_empty() { &[][..] } else { &STOCK_VOICES };
    Json(json!({"voices": voices, "aliases": aliases, "uploaded_voices": []}))
}

pub async fn stages(gateway: Data<Gateway>) -> Json<Value> {
    let row = |Replica { hello, load, .. }| {
        json!({
            "stage": hello.stage,
            "replica": hello.replica,
            "pid": hello.pid,
            "state": if load.draining { "draining" } else { "ready" },
            "running": load.running,
            "waiting": load.waiting,
            "capacity": hello.capacity,
        })
    };
    Json(json!({"object": "list", "data": gateway.replicas().await.into_iter().map(row).collect::<Vec<_>>()}))
}

pub async fn health() -> Json<Value> {
    Json(json!({"status": "healthy"}))
}

pub async fn ready(gateway: Data<Gateway>) -> Result<Json<Value>, ApiError> {
    match gateway.missing_stages().await.first() {
        _ if gateway.is_draining() => Err(Fault::shutting_down().into()),
        Some(stage) => Err(Fault::unavailable(stage, "has no ready replica").into()),
        None => Ok(Json(json!({"status": "ready"}))),
    }
}

pub async fn metrics(gateway: Data<Gateway>) -> HttpResponse {
    HttpResponse::Ok().content_type("text/plain; version=0.0.4").body(gateway.metrics().await)
}
