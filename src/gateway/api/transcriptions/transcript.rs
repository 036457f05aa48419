//! A transcript as it grows, and its formats.

use std::io::Read;
use std::ops::Range;

use actix_web::HttpResponse;
use flate2::Compression;
use flate2::read::ZlibEncoder;
use models::whisper::language_name;
use plane::Segment;
use serde::Deserialize;
use serde_json::{Value, json};

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Format {
    Json,
    Text,
    VerboseJson,
    Srt,
    Vtt,
}

#[derive(Default)]
pub struct Transcript {
    pub text: String,
    /// There is none until there are words.
    pub language: Option<String>,
    pub duration: f64,
    /// Each with its part of the text.
    segments: Vec<(Segment, Range<usize>)>,
}

impl Transcript {
    /// Takes a segment of the piece that starts `offset` seconds in.
    pub fn close(&mut self, segment: Segment, offset: f64) {
        let (earliest, first_byte) = self.segments.last().map_or((0.0, 0), |(last, text)| (last.end, text.end));
        let [start, end] =
            [segment.start, segment.end].map(|time| (((time + offset) * 1e3).floor() / 1e3).max(earliest));
        let seek = segment.seek + (offset * 100.0) as u64;
        self.segments.push((Segment { seek, start, end, ..segment }, first_byte..self.text.len()));
    }

    pub fn respond(&self, format: Format, translated: bool) -> HttpResponse {
        let plain = |kind: &str, body| HttpResponse::Ok().content_type(format!("{kind}; charset=utf-8")).body(body);
        let usage = json!({"type": "duration", "seconds": self.duration.ceil() as u64});
        match format {
            Format::Json => HttpResponse::Ok().json(json!({"text": self.text, "usage": usage})),
            Format::Text => plain("text/plain", format!("{}\n", self.text)),
            Format::Srt => plain("text/plain", self.cues(format)),
            Format::Vtt => plain("text/vtt", format!("WEBVTT\n\n{}", self.cues(format))),
            Format::VerboseJson => HttpResponse::Ok().json(json!({
                "task": if translated { "translate" } else { "transcribe" },
                "language": self.language.as_deref().and_then(language_name).unwrap_or("unknown"),
                "duration": self.duration,
                "text": self.text,
                "segments": self.segments.iter().enumerate().map(|(id, part)| self.describe(id, part)).collect::<Value>(),
                "usage": usage,
            })),
        }
    }

    fn describe(&self, id: usize, (segment, text): &(Segment, Range<usize>)) -> Value {
        let (text, mut value) = (&self.text[text.clone()], json!(segment));
        let compressed = ZlibEncoder::new(text.as_bytes(), Compression::default()).read_to_end(&mut Vec::new());
        value["compression_ratio"] = (text.len() as f64 / compressed.unwrap_or(1) as f64).into();
        (value["id"], value["text"]) = (id.into(), text.into());
        value
    }

    fn cues(&self, format: Format) -> String {
        let clock = |seconds: f64| {
            let (ms, point) = ((seconds * 1e3).round() as u64, if format == Format::Srt { ',' } else { '.' });
            format!("{:02}:{:02}:{:02}{point}{:03}", ms / 3_600_000, ms / 60_000 % 60, ms / 1000 % 60, ms % 1000)
        };
        let cue = |(number, (segment, text)): (u32, &(Segment, Range<usize>))| {
            // A blank line would end the cue, and an arrow begin another.
            let text = self.text[text.clone()].split_whitespace().collect::<Vec<_>>().join(" ");
            let times = format!("{} --> {}", clock(segment.start), clock(segment.end));
            match format {
                Format::Srt => format!("{number}\n{times}\n{}\n\n", text.replace("-->", "->")),
                _ => format!("{times}\n{}\n\n", text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")),
            }
        };
        (1..).zip(&self.segments).map(cue).collect()
    }
}
