//! `POST /v1/audio/transcriptions` and `/v1/audio/translations`

mod pieces;
mod transcript;
mod upload;

use actix_web::web::{Data, Payload, ReqData};
use actix_web::{HttpRequest, HttpResponse};
use bytes::Bytes;
use futures_util::stream::unfold;
use plane::{Fault, Input, Itinerary, Job, Leg, Media, Sampling, Transcription};
use serde_json::json;

use super::attachments::{digest, sound_track};
use super::plan::{check_model, names_stage};
use super::streaming::{event_stream, server_sent_event};
use super::{ApiError, Fields};
use crate::gateway::{Gateway, Origin};
use crate::pipeline::Stage;
use pieces::Pieces;
use transcript::{Format, Transcript};

/// The stage that transcribes: the one that `model` names, or else the first.
pub async fn listener<'a>(gateway: &'a Gateway, model: &str) -> Result<&'a Stage, Fault> {
    let replicas = gateway.replicas().await;
    // With no replica there to ask, admission will refuse the request.
    let may_transcribe = |stage: &&Stage| {
        replicas.iter().all(|replica| replica.hello.stage != stage.name || replica.hello.profile.transcribes)
    };
    let listener = gateway.pipeline.listeners().filter(may_transcribe).min_by_key(|stage| !names_stage(stage, model));
    listener.ok_or_else(|| Fault::invalid("model", "needs Whisper as an encoder stage, and this pipeline has none"))
}

/// Transcribes mono samples at [`Media::SAMPLE_RATE`].
pub async fn itinerary(gateway: &Gateway, samples: &[f32], transcription: Transcription) -> Result<Itinerary, Fault> {
    let stage = listener(gateway, "").await?;
    let (input, sampling) = (input(samples), stage.settings.sampling.clone());
    Ok(vec![Leg::alone(&stage.name, Job { input, sampling, transcription: Some(transcription), ..Job::default() })])
}

fn input(samples: &[f32]) -> Input {
    let (tracks, samples) = (vec![sound_track(samples)], Some(samples.len() as u32));
    Input::Media {
        parts: vec![Media { param: "file".into(), digest: digest(&tracks), picture: None, samples }],
        tracks,
    }
}

struct Request {
    /// It has no input yet.
    leg: Leg,
    format: Format,
    stream: bool,
}

impl Request {
    async fn read(gateway: &Gateway, mut fields: Fields, translate: bool) -> Result<Self, ApiError> {
        let (pipeline, model) = (&gateway.pipeline, fields.take::<String>("model")?.unwrap_or_default());
        check_model(pipeline, &model)?;
        let stage = listener(gateway, &model).await?;
        let format = fields.take("response_format")?.unwrap_or(Format::Json);
        let timestamps = !matches!(format, Format::Json | Format::Text);
        // Python's clients may spell it `True`.
        let stream = fields.take::<String>("stream")?.map(|flag| flag.to_lowercase().parse()).transpose();
        let stream = stream.map_err(|_| fields.invalid("stream", "must be true or false"))?.unwrap_or(false);
        if stream && timestamps {
            Err(fields.invalid("stream", "needs the `response_format` json or text"))?;
        }
        if fields.names().iter().any(|name| name == "timestamp_granularities") && !timestamps {
            Err(fields.invalid("timestamp_granularities", "needs the `response_format` verbose_json"))?;
        }
        fields.allow("timestamp_granularities", &[json!(["segment"]), json!("segment")])?;
        fields.allow("chunking_strategy", &[json!("auto")])?;
        fields.skip(&["user", "metadata", "request_id"]);
        let sampling = Sampling {
            temperature: fields.within("temperature", 0.0..=1.0)?,
            seed: fields.take::<i128>("seed")?.map(|seed| seed as i64),
            ..Sampling::default()
        };
        let mut sampling = sampling.or(&stage.settings.sampling);
        // Without a temperature, one file has one transcript, even if a window needs a second attempt.
        sampling.seed = sampling.seed.or((sampling.temperature > Some(0.0)).then(rand::random));
        let language = fields.take::<String>("language")?.filter(|language| !matches!(language.as_str(), "" | "auto"));
        let transcription =
            Transcription { language, prompt: fields.take("prompt")?, translate, timestamps, continues: false };
        fields.finish()?;
        let job = Job { sampling, transcription: Some(transcription), ..Job::default() };
        Ok(Self { leg: Leg::alone(&stage.name, job), format, stream })
    }
}

pub async fn handle(
    gateway: Data<Gateway>,
    origin: ReqData<Origin>,
    request: HttpRequest,
    body: Payload,
    translate: bool,
) -> Result<HttpResponse, ApiError> {
    let (fields, upload) = upload::receive(&request, body, &gateway.pipeline.config).await?;
    let Request { leg, format, stream } = Request::read(&gateway, fields, translate).await?;
    let mut pieces = Pieces::open(gateway, *origin, leg, upload).await?;
    if !stream {
        while pieces.next().await?.is_some() {}
        return Ok(pieces.transcript.respond(format, translate));
    }
    let events = unfold(Some(pieces), async |pieces| {
        let mut pieces = pieces?;
        let (last, goes_on) = match pieces.next().await {
            Ok(Some(texts)) => (deltas(texts), true),
            Ok(None) => (done(&pieces.transcript), false),
            Err(fault) => (server_sent_event(json!({"error": ApiError::from(fault).to_json()})), false),
        };
        Some((Ok::<_, ApiError>(last), goes_on.then_some(pieces)))
    });
    Ok(event_stream().insert_header(("x-accel-buffering", "no")).streaming(events))
}

fn deltas(texts: Vec<String>) -> Bytes {
    texts
        .into_iter()
        .flat_map(|text| server_sent_event(json!({"type": "transcript.text.delta", "delta": text})))
        .collect()
}

fn done(transcript: &Transcript) -> Bytes {
    server_sent_event(json!({"type": "transcript.text.done", "text": transcript.text}))
}
