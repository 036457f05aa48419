//! `GET /openapi.json`. It is the same for every deployment.

use std::sync::LazyLock;

use actix_web::HttpResponse;
use serde_json::{Map, Value, json};

use super::{EVENTS, Endpoint, JSON, endpoints, replies};
use crate::gateway::access::is_public;

const ABOUT: &str = "OpenAI's API, for omni-modal models. In a request, a field that is null counts as left out. \
    A pipeline that cannot give a field its effect answers 400, and names the field.";

pub async fn handle() -> HttpResponse {
    static DOCUMENT: LazyLock<String> = LazyLock::new(|| document().to_string());
    HttpResponse::Ok().content_type(JSON).body(DOCUMENT.as_str())
}

fn document() -> Value {
    let (mut paths, mut schemas) = (json!({}), Map::new());
    for endpoint in endpoints() {
        let path = endpoint.path.replace(":.+", "");
        paths[&path][endpoint.method.as_str().to_lowercase()] = operation(&path, &endpoint);
    }
    refer(&mut paths, &mut schemas);
    let key = json!({"type": "http", "scheme": "bearer", "description": "Needed if the server has an API key."});
    json!({
        "openapi": "3.1.0",
        "info": {"title": "omnistage", "version": env!("CARGO_PKG_VERSION"), "description": ABOUT},
        "paths": paths,
        "components": {"schemas": schemas, "securitySchemes": {"key": key}},
    })
}

fn operation(path: &str, Endpoint { name, summary, query, body, replies, .. }: &Endpoint) -> Value {
    let in_path = path.split('/').filter_map(|step| step.strip_prefix('{')?.strip_suffix('}'));
    let in_path =
        in_path.map(|name| json!({"name": name, "in": "path", "required": true, "schema": {"type": "string"}}));
    let in_query = query.and_then(|query| query["properties"].as_object()).into_iter().flatten();
    let in_query = in_query.map(|(name, shape)| json!({"name": name, "in": "query", "schema": shape}));
    let content = |(content_type, shape): (&'static str, &Value)| match content_type {
        // OpenAPI 3.1 has no word for the shape of each event's data.
        EVENTS => (content_type, json!({"schema": {"type": "string"}, "x-itemSchema": shape})),
        _ => (content_type, json!({"schema": shape})),
    };
    let response = |description: &str, replies: &[(&'static str, Value)]| {
        let content: Value = replies.iter().map(|(content_type, shape)| content((content_type, shape))).collect();
        let id = json!({"description": "Names the request's trace.", "schema": {"type": "string"}});
        json!({"description": description, "headers": {"x-request-id": id}, "content": content})
    };
    let (status, outcome) = if replies.is_empty() { ("101", "A WebSocket") } else { ("200", "Success") };
    let refusal = response("A refusal or a fault. 429 and 503 have `Retry-After`.", &[(JSON, replies::error())]);
    let mut operation = json!({
        "operationId": name,
        "summary": summary,
        "security": if is_public(path) { json!([]) } else { json!([{"key": []}, {}]) },
        "parameters": in_path.chain(in_query).collect::<Value>(),
        "responses": {status: response(outcome, replies), "default": refusal},
    });
    if let Some((content_types, shape)) = body {
        let content: Value = content_types.iter().map(|content_type| content((content_type, shape))).collect();
        operation["requestBody"] = json!({"required": true, "content": content});
    }
    operation
}

/// Moves each named shape into `schemas`.
fn refer(value: &mut Value, schemas: &mut Map<String, Value>) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(|item| refer(item, schemas)),
        Value::Object(fields) => fields.values_mut().for_each(|field| refer(field, schemas)),
        _ => {}
    }
    if let Some(name) = value["title"].as_str().map(String::from) {
        let reference = json!({"$ref": format!("#/components/schemas/{name}")});
        schemas.insert(name, std::mem::replace(value, reference));
    }
}
