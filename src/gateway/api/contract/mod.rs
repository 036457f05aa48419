//! The API as data: one table that both routes and describes it, and the shapes of what it takes and gives.

mod document;
mod replies;
pub mod requests;
mod shape;

use actix_web::http::Method;
use actix_web::{FromRequest, Handler, Responder, Route, web};
use serde_json::Value;

use super::{chat, images, operations, sockets, speech, traces, transcriptions, videos};
use crate::gateway::console;
use shape::{any, binary, map, text};

const JSON: &str = "application/json";
const FORM: &str = "multipart/form-data";
const EVENTS: &str = "text/event-stream";

pub struct Endpoint {
    pub path: &'static str,
    pub route: Route,
    method: Method,
    /// The operation's id, and what it does.
    name: &'static str,
    summary: &'static str,
    query: Option<&'static Value>,
    body: Option<(&'static [&'static str], &'static Value)>,
    /// By content type. A WebSocket has none.
    replies: Vec<(&'static str, Value)>,
}

fn on<F, Arguments>(line: &'static str, handler: F, name: &'static str, summary: &'static str) -> Endpoint
where
    F: Handler<Arguments, Output: Responder + 'static>,
    Arguments: FromRequest + 'static,
{
    let (method, path) = line.split_once(' ').expect("a method and a path");
    let method: Method = method.parse().expect("a method");
    let route = web::method(method.clone()).to(handler);
    Endpoint { path, route, method, name, summary, query: None, body: None, replies: Vec::new() }
}

impl Endpoint {
    fn asks(self, query: &'static Value) -> Self {
        Self { query: Some(query), ..self }
    }

    fn takes(self, content_types: &'static [&'static str], body: &'static Value) -> Self {
        Self { body: Some((content_types, body)), ..self }
    }

    fn gives(mut self, content_types: &[&'static str], reply: Value) -> Self {
        self.replies.extend(content_types.iter().map(|&content_type| (content_type, reply.clone())));
        self
    }

    fn json(self, reply: Value) -> Self {
        self.gives(&[JSON], reply)
    }
}

/// Of two paths that match, the earlier is taken.
pub fn endpoints() -> Vec<Endpoint> {
    let listen = |line, translate: bool, name, summary| {
        let handler =
            move |gateway, origin, request, body| transcriptions::handle(gateway, origin, request, body, translate);
        on(line, handler, name, summary)
            .takes(&[FORM], &requests::TRANSCRIPTION)
            .json(replies::transcript())
            .gives(&["text/plain", "text/vtt"], text())
            .gives(&[EVENTS], replies::transcript_event())
    };
    vec![
        on("POST /v1/chat/completions", chat::handle, "chat", "Answers a conversation in text, speech or video")
            .takes(&[JSON], &requests::CHAT)
            .json(replies::chat())
            .gives(&[EVENTS], replies::chat_event()),
        on("POST /v1/audio/speech", speech::handle, "speak", "Speaks a text")
            .takes(&[JSON], &requests::SPEECH)
            .gives(&["audio/mpeg", "audio/opus", "audio/aac", "audio/flac", "audio/wav", "audio/pcm"], binary())
            .gives(&[EVENTS], replies::speech_event()),
        on("GET /v1/audio/speech/stream", sockets::speech::handle, "speakStream", "Speaks a text as it is written"),
        on("GET /v1/audio/voices", operations::voices, "listVoices", "Lists the voices").json(replies::voices()),
        listen("POST /v1/audio/transcriptions", false, "transcribe", "Writes down a recording"),
        listen("POST /v1/audio/translations", true, "translate", "Writes down a recording in English"),
        on(
            "GET /v1/realtime",
            sockets::realtime::handle,
            "realtime",
            "Holds a conversation in OpenAI's Realtime events",
        )
        .asks(&requests::REALTIME),
        on("POST /v1/images/generations", images::handle, "makeImages", "Makes images")
            .takes(&[JSON], &requests::IMAGE)
            .json(replies::images())
            .gives(&["image/png", "image/jpeg", "image/webp"], binary()),
        on("POST /v1/videos", videos::create, "startVideo", "Starts a video job")
            .takes(&[JSON, FORM], &requests::VIDEO_JOB)
            .json(replies::job()),
        on("GET /v1/videos", videos::list, "listVideos", "Lists the jobs")
            .asks(&requests::VIDEO_LIST)
            .json(replies::jobs()),
        on("POST /v1/videos/sync", videos::sync, "makeVideo", "Makes a video, which the header `x-video` describes")
            .takes(&[JSON, FORM], &requests::VIDEO)
            .gives(&["video/mp4", "application/x-npy"], binary()),
        on("GET /v1/videos/{id}", videos::retrieve, "getVideo", "Describes a job").json(replies::job()),
        on("DELETE /v1/videos/{id}", videos::delete, "deleteVideo", "Stops a job, and deletes its file")
            .json(replies::deleted()),
        on("GET /v1/videos/{id}/content", videos::content, "getVideoContent", "Gives a finished job's file")
            .asks(&requests::VIDEO_CONTENT)
            .gives(&["video/mp4"], binary()),
        on("GET /v1/models", operations::models, "listModels", "Lists the pipeline and its models")
            .json(replies::listing(replies::model())),
        on("GET /v1/models/{model:.+}", operations::model, "getModel", "Describes a model").json(replies::model()),
        on("GET /v1/stages", operations::stages, "listStages", "Lists the replicas and their load")
            .json(replies::stages()),
        on("PUT /v1/stages/{stage}", operations::scale, "scale", "Starts or stops replicas, and waits for them")
            .takes(&[JSON], &requests::SCALE)
            .json(replies::scaled()),
        on("GET /v1/traces", traces::list, "listTraces", "Lists the recent requests, newest first")
            .json(replies::listing(replies::trace_summary())),
        on("GET /v1/traces/{id}", traces::retrieve, "getTrace", "Gives the Chrome trace of an `x-request-id`")
            .json(replies::trace()),
        on("GET /health", operations::health, "health", "Says that the gateway lives").json(replies::status("healthy")),
        on("GET /ready", operations::ready, "ready", "Says that every stage has a warm replica")
            .json(replies::status("ready")),
        on("GET /metrics", operations::metrics, "metrics", "Gives Prometheus text").gives(&["text/plain"], text()),
        on("GET /openapi.json", document::handle, "openapi", "Gives this document").json(map(any())),
        on("GET /", console::handle, "console", "Gives the web console").gives(&["text/html"], text()),
        on("GET /console/{file}", console::handle, "consoleFile", "Gives a file of the web console")
            .gives(&["text/javascript", "text/css", "image/svg+xml"], text()),
    ]
}
