//! The shapes of replies. The tests hold real ones to them.

use serde_json::Value;

use super::shape::*;

fn problem() -> Value {
    record([("message", text()), ("type", text()), ("param", or_null(text())), ("code", text())]).named("Problem")
}

pub fn error() -> Value {
    record([("error", problem())]).named("Error")
}

fn counts<const N: usize>(names: [&str; N]) -> Vec<(&str, Value)> {
    names.map(|name| (name, integer())).into()
}

fn texts<const N: usize>(names: [&str; N]) -> Vec<(&str, Value)> {
    names.map(|name| (name, text())).into()
}

/// With the groups of fields that are all of one kind.
fn mixed<'a, const N: usize, const M: usize>(
    fields: [(&'a str, Value); N],
    groups: [Vec<(&'a str, Value)>; M],
) -> Value {
    record(groups.concat().into_iter().chain(fields))
}

pub fn listing(item: Value) -> Value {
    page(item, Vec::new())
}

fn page(item: Value, others: Vec<(&str, Value)>) -> Value {
    mixed([("object", one_of(["list"])), ("data", list(item))], [others])
}

pub fn status(word: &str) -> Value {
    record([("status", one_of([word]))])
}

fn shortcuts() -> Vec<(&'static str, Value)> {
    vec![("prompt_truncated", flag()), ("preset", one_of(["default", "fast"])), ("skipped_steps", integer())]
}

fn clip() -> Vec<(&'static str, Value)> {
    let adjustment = mixed([("param", text())], [counts(["requested", "used"])]);
    [texts(["size", "seconds"]), counts(["num_frames", "fps"]), vec![("adjustments", list(adjustment))], shortcuts()]
        .concat()
}

fn completion(object: &str, choice: Vec<(&str, Value)>) -> Value {
    let finish = ("finish_reason", or_null(one_of(["stop", "length", "tool_calls"])));
    let choices = list(mixed([("index", integer()), finish], [choice]));
    let usage = or_null(record(counts(["prompt_tokens", "completion_tokens", "total_tokens"])));
    let fields = [("object", one_of([object])), ("created", integer()), ("choices", choices), ("usage", usage)];
    mixed(fields, [texts(["id", "model"])])
}

fn calls() -> Vec<(&'static str, Value)> {
    let function = ("function", record(texts(["name", "arguments"])));
    let call = record([("id", text()), ("type", one_of(["function"])), function, ("index?", integer())]);
    vec![("tool_calls?", list(call.named("ToolCall"))), ("discarded_tool_call?", text())]
}

pub fn chat() -> Value {
    let audio = mixed([("data", base64()), ("expires_at", integer())], [texts(["id", "transcript"])]);
    let message = [
        ("role", one_of(["assistant"])),
        ("content", or_null(text())),
        ("refusal", or_null(text())),
        ("audio?", audio),
        ("video?", mixed([("data", base64())], [clip()])),
    ];
    completion("chat.completion", vec![("message", mixed(message, [calls()])), ("logprobs", any())]).named("Completion")
}

pub fn chat_event() -> Value {
    let audio = mixed([("data?", base64()), ("expires_at?", integer())], [texts(["id?", "transcript?"])]);
    let video = either([mixed([("progress", integer())], [clip()]), record([("data", base64())])]);
    let delta = mixed([("audio?", audio), ("video?", video)], [texts(["role?", "content?"]), calls()]);
    either([completion("chat.completion.chunk", vec![("delta", delta)]).named("Chunk"), one_of(["[DONE]"]), error()])
}

fn event<const N: usize>(kind: &str, fields: [(&str, Value); N]) -> Value {
    mixed(fields, [vec![("type", one_of([kind]))]])
}

pub fn speech_event() -> Value {
    let usage = record(counts(["input_tokens", "output_tokens", "total_tokens"]));
    either([
        event("speech.audio.delta", [("audio", base64())]),
        event("speech.audio.done", [("usage", usage), ("finish_reason", one_of(["stop", "length"]))]),
        event("speech.audio.error", [("error", problem())]),
    ])
}

pub fn transcript() -> Value {
    let measures = ["start", "end", "temperature", "avg_logprob", "no_speech_prob", "compression_ratio"];
    let groups = [counts(["id", "seek"]), measures.map(|name| (name, number())).into()];
    let segment = mixed([("text", text()), ("tokens", list(integer()))], groups);
    let usage = event("duration", [("seconds", integer())]);
    let fields = [("usage", usage), ("duration?", number()), ("segments?", list(segment))];
    mixed(fields, [texts(["text", "task?", "language?"])]).named("Transcript")
}

pub fn transcript_event() -> Value {
    let delta = event("transcript.text.delta", [("delta", text())]);
    either([delta, event("transcript.text.done", [("text", text())]), error()])
}

pub fn images() -> Value {
    let data = list(record([("b64_json", base64())]));
    let fields = [("created", integer()), ("data", data)];
    mixed(fields, [texts(["output_format", "size"]), shortcuts()]).named("Images")
}

pub fn job() -> Value {
    let fields = [
        ("object", one_of(["video"])),
        ("status", one_of(["queued", "in_progress", "completed", "failed"])),
        ("error", or_null(problem())),
        ("completed_at", or_null(integer())),
        ("expires_at", or_null(integer())),
    ];
    mixed(fields, [texts(["id", "model", "prompt"]), counts(["progress", "created_at"]), clip()]).named("Video")
}

pub fn jobs() -> Value {
    page(job(), vec![("first_id", or_null(text())), ("last_id", or_null(text())), ("has_more", flag())])
}

pub fn deleted() -> Value {
    record([("id", text()), ("object", one_of(["video.deleted"])), ("deleted", flag())])
}

pub fn model() -> Value {
    mixed([("object", one_of(["model"])), ("created", integer())], [texts(["id", "owned_by"])]).named("Model")
}

pub fn voices() -> Value {
    record([("voices", list(text())), ("aliases", list(text())), ("uploaded_voices", list(any()))])
}

pub fn stages() -> Value {
    let load = counts(["pid", "running", "waiting", "capacity", "paused", "queued_bytes", "stalls"]);
    let fields = [("state", one_of(["ready", "draining"])), ("busy", number()), ("replies_only", flag())];
    let stage = mixed([("model", or_null(text()))], [texts(["name", "actor"])]);
    let graph = vec![("stages", list(stage)), ("edges", list(list(text()))), ("bottleneck", or_null(text()))];
    page(mixed(fields, [texts(["stage", "replica"]), load]).named("Replica"), graph)
}

pub fn scaled() -> Value {
    record([("stage", text()), ("replicas", integer())])
}

pub fn trace_summary() -> Value {
    let fields =
        [("started_at", number()), ("seconds", number()), ("stages", list(text())), ("messages_left_out", integer())];
    mixed(fields, [texts(["id", "trace_id", "outcome"])])
}

pub fn trace() -> Value {
    record([("traceEvents", list(map(any()))), ("displayTimeUnit", text())])
}
