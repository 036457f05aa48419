//! Sends whole traces to an OpenTelemetry collector, on a thread of its own. A slow collector loses traces, and
//! holds up nothing.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result};
use metrics::counter;
use opentelemetry::trace::{SpanContext, SpanKind, Status, TraceFlags};
use opentelemetry::{InstrumentationScope, KeyValue};
use opentelemetry_otlp::SpanExporter;
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::trace::{SpanData, SpanExporter as _};
use plane::{Micros, Record, TICK};
use tokio::sync::mpsc;

use super::api::traces::{Details, wall_time};

const QUEUE_TRACES: usize = 256;
/// Collectors refuse a body of more than a few megabytes.
const BATCH_SPANS: usize = 4096;
const FLUSH_TIMEOUT: Duration = Duration::from_secs(3);

/// By stage and replica.
type Batches = BTreeMap<(String, String), Vec<SpanData>>;

#[derive(Clone)]
pub struct Exporter(mpsc::Sender<Option<Record>>);

impl Exporter {
    pub fn from_environment() -> Result<Option<Self>> {
        let is_set = |name| std::env::var_os(name).is_some_and(|value| !value.is_empty());
        if !["OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"].into_iter().any(is_set) {
            return Ok(None);
        }
        let exporter =
            SpanExporter::builder().with_http().build().context("cannot use the OTEL_EXPORTER_OTLP_* variables")?;
        let (sender, records) = mpsc::channel(QUEUE_TRACES);
        std::thread::Builder::new().name("otlp".into()).spawn(move || send_all(exporter, records))?;
        Ok(Some(Self(sender)))
    }

    pub fn export(&self, record: &Record) {
        if record.trace.sampled {
            match self.0.try_reserve() {
                Ok(place) => place.send(Some(record.clone())),
                Err(_) => counter!("omnistage_trace_export_failures_total").increment(1),
            }
        }
    }

    /// The thread takes the empty entry only when it has sent those before it.
    pub async fn flush(&self) {
        tokio::time::sleep(4 * TICK).await;
        let emptied = async { self.0.send(None).await.is_ok() && self.0.reserve_many(QUEUE_TRACES).await.is_ok() };
        let _ = tokio::time::timeout(FLUSH_TIMEOUT, emptied).await;
    }
}

fn send_all(mut exporter: SpanExporter, mut queue: mpsc::Receiver<Option<Record>>) {
    let mut is_failing = false;
    while let Some(record) = queue.blocking_recv() {
        for ((stage, replica), spans) in record.as_ref().map(spans).unwrap_or_default() {
            let resource = Resource::builder().with_service_name(format!("omnistage-{stage}"));
            exporter.set_resource(&resource.with_attribute(KeyValue::new("service.instance.id", replica)).build());
            let mut batches = spans.chunks(BATCH_SPANS);
            let sent = batches.try_for_each(|batch| futures_executor::block_on(exporter.export(batch.into())));
            let was_failing = std::mem::replace(&mut is_failing, sent.is_err());
            if let Err(error) = sent {
                if !was_failing {
                    tracing::warn!("cannot export traces: {error}");
                }
                counter!("omnistage_trace_export_failures_total").increment(1);
                break;
            }
        }
    }
}

/// The request's span holds one for each stage of each attempt, and that holds the messages which the stage sent.
fn spans(record: &Record) -> Batches {
    let (trace, (ended, outcome)) = (record.trace, record.ended.unwrap_or((record.began, "running")));
    let span = |name: String, id: u64, parent: u64, (start, end): (Micros, Micros), attributes| SpanData {
        span_context: SpanContext::new(
            trace.trace_id.into(),
            id.into(),
            TraceFlags::SAMPLED,
            false,
            Default::default(),
        ),
        parent_span_id: parent.into(),
        parent_span_is_remote: parent == trace.parent_span && parent != 0,
        span_kind: if id == record.ticket { SpanKind::Server } else { SpanKind::Internal },
        name: name.into(),
        start_time: wall_time(start),
        end_time: wall_time(end.max(start)),
        attributes,
        dropped_attributes_count: 0,
        events: Default::default(),
        links: Default::default(),
        status: if id == record.ticket && outcome == "failed" { Status::error(outcome) } else { Status::Unset },
        instrumentation_scope: InstrumentationScope::builder("omnistage").build(),
    };
    let labels =
        vec![KeyValue::new("request_id", format!("{:016x}", record.ticket)), KeyValue::new("outcome", outcome)];
    let request = span("request".into(), record.ticket, trace.parent_span, (record.began, ended), labels);
    let host = rustix::system::uname().nodename().to_string_lossy().into();
    let mut batches = Batches::from([(("gateway".into(), host), vec![request])]);
    for attempt in &record.attempts {
        for (leg, (stage, replica)) in (0..).zip(record.stages.iter().zip(&attempt.replicas)) {
            let (batch, visit) = (batches.entry((stage.clone(), replica.clone())).or_default(), rand::random());
            let mut last = attempt.started;
            for (to, message) in attempt.spans.iter().filter(|(_, message)| message.from == leg) {
                let details = Details::of(record, attempt.number, *to, message);
                batch.push(span(
                    details.edge(),
                    rand::random(),
                    visit,
                    (message.began(), message.taken),
                    labels_of(&details),
                ));
                last = last.max(message.taken);
            }
            let cause = attempt.cause.clone().map(|cause| KeyValue::new("failover", cause));
            batch.push(span(stage.clone(), visit, record.ticket, (attempt.started, last), cause.into_iter().collect()));
        }
    }
    batches
}

fn labels_of(details: &Details) -> Vec<KeyValue> {
    let label = |(key, value): (&String, &serde_json::Value)| match value.as_i64() {
        Some(number) => KeyValue::new(key.clone(), number),
        None => KeyValue::new(key.clone(), value.as_str().unwrap_or_default().to_owned()),
    };
    serde_json::json!(details).as_object().into_iter().flatten().map(label).collect()
}
