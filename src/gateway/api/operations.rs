//! The endpoints that describe the deployment.

use std::sync::LazyLock;

use actix_web::http::StatusCode;
use actix_web::web::{Data, Json, Path, Payload};
use actix_web::{HttpRequest, HttpResponse};
use plane::{Fault, Replica};
use serde_json::{Value, json};
use tokio::sync::oneshot;

use super::contract::requests;
use super::plan::{STOCK_VOICES, check_model};
use super::{ApiError, body, unix_time};
use crate::gateway::Gateway;
use crate::launcher::Rescale;
use crate::pipeline::{Pipeline, Stage};

pub const MAX_REPLICAS: usize = 64;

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
    check_model(&gateway.pipeline, &id).map(|()| Json(describe_model(&id)))
}

pub async fn voices(gateway: Data<Gateway>) -> Json<Value> {
    let replicas = gateway.replicas().await;
    let voices = distinct(replicas.iter().flat_map(|replica| &replica.hello.profile.voices).map(String::as_str));
    let aliases = if voices.is_empty() { &[][..] } else { &STOCK_VOICES };
    Json(json!({"voices": voices, "aliases": aliases, "uploaded_voices": []}))
}

/// The stage whose replicas have the least time to spare. A stage that waits for its input or for credit has plenty.
fn bottleneck<'a>(pipeline: &'a Pipeline, replicas: &[Replica]) -> Option<&'a str> {
    let mean_busy = |stage: &'a Stage| {
        let own: Vec<_> = replicas.iter().filter(|replica| replica.hello.stage == stage.name).collect();
        (stage.name.as_str(), own.iter().map(|replica| replica.vitals.busy).sum::<f64>() / own.len().max(1) as f64)
    };
    let busiest = pipeline.stages.iter().map(mean_busy).max_by(|(_, one), (_, other)| one.total_cmp(other));
    busiest.filter(|&(_, busy)| busy >= 0.1).map(|(stage, _)| stage)
}

pub async fn stages(gateway: Data<Gateway>) -> Json<Value> {
    let row = |Replica { hello, load, vitals, .. }: &Replica| {
        json!({
            "stage": hello.stage,
            "replica": hello.replica,
            "pid": hello.pid,
            "state": if load.draining { "draining" } else { "ready" },
            "running": load.running,
            "waiting": load.waiting,
            "capacity": hello.capacity,
            "paused": vitals.paused,
            "queued_bytes": vitals.queued_bytes,
            "stalls": vitals.stalls,
            "busy": vitals.busy,
            "replies_only": hello.profile.replies_only,
        })
    };
    let (pipeline, replicas) = (&gateway.pipeline, gateway.replicas().await);
    let describe = |Stage { name, actor, model, .. }: &Stage| json!({"name": name, "actor": actor, "model": model});
    Json(json!({
        "object": "list",
        "data": replicas.iter().map(row).collect::<Value>(),
        "stages": pipeline.stages.iter().map(describe).collect::<Value>(),
        "edges": pipeline.config.edges,
        "bottleneck": bottleneck(pipeline, &replicas),
    }))
}

/// Answers once the new replicas are warm, or the leaving ones gone.
pub async fn scale(
    gateway: Data<Gateway>,
    stage: Path<String>,
    http: HttpRequest,
    body: Payload,
) -> Result<Json<Value>, ApiError> {
    let mut fields = body::json(&http, body, &requests::SCALE).await?;
    let replicas =
        fields.within("replicas", 1..=MAX_REPLICAS)?.ok_or_else(|| fields.invalid("replicas", "is required"))?;
    fields.finish()?;
    if gateway.pipeline.stage(&stage).is_none() {
        let message =
            format!("there is no stage {:?}; the pipeline has {}", *stage, gateway.pipeline.config.stage_names());
        return Err(ApiError::new(StatusCode::NOT_FOUND, "stage_not_found", message));
    }
    let scaler = gateway.scaler.as_ref().ok_or_else(|| {
        let message = "this gateway does not start its workers; scale them where they were started";
        ApiError::new(StatusCode::CONFLICT, "not_scalable", message.into())
    })?;
    let (done, outcome) = oneshot::channel();
    scaler.send(Rescale { stage: stage.clone(), replicas, done }).await.map_err(|_| Fault::shutting_down())?;
    outcome.await.map_err(|_| Fault::shutting_down())??;
    Ok(Json(json!({"stage": *stage, "replicas": replicas})))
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
