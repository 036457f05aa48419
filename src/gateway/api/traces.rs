//! `GET /v1/traces`: the recent requests, and each one's trace in Chrome's format, which Perfetto opens.

use std::collections::BTreeMap;
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use actix_web::http::StatusCode;
use actix_web::web::{self, Data, Json, Path};
use plane::{Fault, Kind, Micros, Record, Span, micros};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::ApiError;
use crate::gateway::Gateway;

const MAX_LISTED: usize = 200;

/// What a trace says of a message, wherever it is shown.
#[derive(Serialize, Deserialize)]
pub struct Details {
    pub from: String,
    pub to: String,
    seq: u64,
    pub bytes: u64,
    pub kind: Kind,
    attempt: u16,
    credit_us: Micros,
    compute_us: Micros,
    wire_us: Micros,
    queue_us: Micros,
}

impl Details {
    /// `to` is the consumer's leg, unless that is the gateway.
    pub fn of(record: &Record, attempt: u16, to: Option<u8>, span: &Span) -> Self {
        let name = |leg: Option<u8>| leg.map_or("gateway", |leg| &record.stages[usize::from(leg)]).into();
        let (&Span { from, seq, bytes, kind, .. }, [credit_us, compute_us, wire_us, queue_us]) = (span, span.phases());
        let (from, to) = (name(Some(from)), name(to));
        Self { from, to, seq, bytes, kind, attempt, credit_us, compute_us, wire_us, queue_us }
    }

    pub fn phases(&self) -> [Micros; 4] {
        [self.credit_us, self.compute_us, self.wire_us, self.queue_us]
    }

    pub fn edge(&self) -> String {
        format!("{} → {}", self.from, self.to)
    }
}

/// What the wall clock said at a time of the gateway's.
pub fn wall_time(at: Micros) -> SystemTime {
    static ANCHOR: std::sync::LazyLock<(Micros, SystemTime)> =
        std::sync::LazyLock::new(|| (micros(Instant::now()), SystemTime::now()));
    let since_epoch = ANCHOR.1.duration_since(UNIX_EPOCH).unwrap_or_default().as_micros() as Micros;
    UNIX_EPOCH + Duration::from_micros(since_epoch.saturating_add(at.saturating_sub(ANCHOR.0)).max(0) as u64)
}

fn summary(record: &Record) -> Value {
    let (ended, outcome) = record.ended.unwrap_or((micros(Instant::now()), "running"));
    json!({
        "id": format!("{:016x}", record.ticket),
        "trace_id": format!("{:032x}", record.trace.trace_id),
        "started_at": wall_time(record.began).duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64(),
        "seconds": (ended - record.began) as f64 / 1e6,
        "outcome": outcome,
        "stages": record.stages,
        "messages_left_out": record.left_out,
    })
}

pub async fn list(gateway: Data<Gateway>) -> Json<Value> {
    let data = gateway.inspect(|dispatcher| {
        let mut records: Vec<_> = dispatcher.traces.iter().collect();
        records.sort_unstable_by_key(|record| -record.began);
        records.into_iter().take(MAX_LISTED).map(summary).collect::<Value>()
    });
    Json(json!({"object": "list", "data": data.await}))
}

/// The id may have the prefix of a completion's, a response's or a video's.
pub async fn retrieve(gateway: Data<Gateway>, id: Path<String>) -> Result<Json<Value>, ApiError> {
    let ticket = id.rsplit(['-', '_']).next().and_then(|digits| u64::from_str_radix(digits, 16).ok());
    let record = gateway.inspect(move |dispatcher| dispatcher.traces.get(ticket?).cloned()).await.ok_or_else(|| {
        let kept = gateway.pipeline.config.keep_traces;
        let message =
            format!("there is no trace {:?}; a gateway keeps the last {kept} requests that it sent on to stages", *id);
        ApiError::new(StatusCode::NOT_FOUND, "trace_not_found", message)
    })?;
    Ok(Json(web::block(move || chrome(&record)).await.map_err(Fault::internal)?))
}

/// A process for each edge. Its messages overlap, and a thread's events may not, so each takes the first free thread.
fn chrome(record: &Record) -> Value {
    let (summary, since) = (summary(record), |at: Micros| at.saturating_sub(record.began).max(0));
    let process =
        |pid: usize, name: &str| json!({"ph": "M", "name": "process_name", "pid": pid, "args": {"name": name}});
    let end = record.ended.map_or(micros(Instant::now()), |(ended, _)| ended);
    let mut events = vec![
        process(1, "request"),
        json!({"ph": "X", "name": "request", "cat": "request", "pid": 1, "tid": 1, "ts": 0, "dur": since(end), "args": summary}),
    ];
    let mut edges = BTreeMap::new();
    for attempt in &record.attempts {
        let name = if attempt.cause.is_some() { "failover" } else { "admitted" };
        let args = json!({"cause": attempt.cause, "replicas": attempt.replicas, "attempt": attempt.number});
        events.push(
            json!({"ph": "i", "s": "g", "name": name, "pid": 1, "tid": 1, "ts": since(attempt.started), "args": args}),
        );
        for (to, span) in &attempt.spans {
            let message = (since(span.began()), Details::of(record, attempt.number, *to, span));
            edges.entry((span.from, to.unwrap_or(u8::MAX))).or_insert_with(Vec::new).push(message);
        }
    }
    for (pid, mut messages) in (2..).zip(edges.into_values()) {
        let (name, mut free_at) = (messages[0].1.edge(), Vec::new());
        events.push(process(pid, &name));
        messages.sort_by_key(|&(ts, _)| ts);
        for (ts, args) in messages {
            let dur = args.phases().into_iter().fold(0, Micros::saturating_add);
            let lane = free_at.iter().position(|&free| free <= ts).unwrap_or_else(|| {
                free_at.push(0);
                free_at.len() - 1
            });
            free_at[lane] = ts.saturating_add(dur);
            let tid = (pid << 16) + lane;
            events.push(json!({"ph": "X", "name": name, "cat": "message", "pid": pid, "tid": tid, "ts": ts, "dur": dur, "args": args}));
        }
    }
    json!({"traceEvents": events, "displayTimeUnit": "ms"})
}
