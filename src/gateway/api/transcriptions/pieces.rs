//! Sends a recording to its stage a few windows at a time, so that no process holds more of it than that.

use actix_web::web::Data;
use media::decode::Recording;
use models::whisper::{WINDOW, window_length};
use plane::{Fault, Heard, Input, Job, Leg, Mark, Media};
use tokio::sync::{Semaphore, SemaphorePermit};

use super::input;
use super::transcript::Transcript;
use super::upload::Upload;
use crate::gateway::api::attachments::on_decoder;
use crate::gateway::{Event, Gateway, Origin, Pass, Reply};

const MAX_SECONDS: f64 = 4.0 * 3600.0;
const PIECE: usize = 4 * WINDOW;

/// The recordings that have pieces left, each of which may keep an ffmpeg waiting.
static UNFINISHED: Semaphore = Semaphore::const_new(MAX_UNFINISHED);
const MAX_UNFINISHED: usize = 64;

/// With its samples, and whether more follow.
type Piece = (Input, usize, bool);

struct Reader {
    recording: Recording,
    unsent: Vec<f32>,
    _disk: SemaphorePermit<'static>,
    _place: Option<SemaphorePermit<'static>>,
}

pub struct Pieces {
    pass: Pass,
    origin: Origin,
    leg: Leg,
    /// It is gone once the last piece has been read.
    reader: Option<Reader>,
    reply: Option<Reply>,
    /// When the current piece starts.
    offset: f64,
    pub transcript: Transcript,
}

impl Reader {
    /// A piece ends where the stage would end a window.
    fn read(&mut self) -> anyhow::Result<Piece> {
        self.recording.fill(&mut self.unsent, PIECE + 1)?;
        let mut length = if self.unsent.len() > PIECE { 0 } else { self.unsent.len() };
        while length < self.unsent.len() && length + WINDOW <= PIECE {
            length += window_length(&self.unsent[length..]);
        }
        let input = input(self.unsent.drain(..length).as_slice());
        Ok((input, length, !self.unsent.is_empty()))
    }
}

impl Pieces {
    /// Resolves once the first piece is admitted, so that a refusal can still be a status.
    pub async fn open(gateway: Data<Gateway>, origin: Origin, leg: Leg, upload: Upload) -> Result<Self, Fault> {
        // In one turn, so that no ffmpeg waits for another.
        let begin = || {
            let recording = Recording::open(upload.file, Media::SAMPLE_RATE, MAX_SECONDS)?;
            let mut reader = Reader { recording, unsent: Vec::new(), _disk: upload.disk, _place: None };
            Ok((reader.read()?, reader))
        };
        let (piece @ (.., goes_on), mut reader) = on_decoder("file", begin).await?;
        let full = |_| Fault::full(format_args!("{MAX_UNFINISHED} long recordings are being transcribed"));
        reader._place = goes_on.then(|| UNFINISHED.try_acquire()).transpose().map_err(full)?;
        let (reply, offset, transcript) = (None, 0.0, Transcript::default());
        let mut pieces = Self { pass: gateway.admit()?, origin, leg, reader: None, reply, offset, transcript };
        pieces.send(piece, reader).await.map(|()| pieces)
    }

    async fn send(&mut self, (input, samples, goes_on): Piece, reader: Reader) -> Result<(), Fault> {
        (self.reader, self.offset) = (goes_on.then_some(reader), self.transcript.duration);
        self.transcript.duration += samples as f64 / f64::from(Media::SAMPLE_RATE);
        if let Some(transcription) = &mut self.leg.job.transcription {
            transcription.language = self.transcript.language.clone().or(transcription.language.take());
            transcription.continues = !self.transcript.text.is_empty();
        }
        let leg = Leg { job: Job { input, ..self.leg.job.clone() }, ..self.leg.clone() };
        let origin = if self.offset == 0.0 { self.origin } else { self.origin.sequel() };
        self.reply = Some(self.pass.open(origin, vec![leg]).await?);
        Ok(())
    }

    /// The text that has come since the last call, token by token. None once the transcript is whole.
    pub async fn next(&mut self) -> Result<Option<Vec<String>>, Fault> {
        let mut texts = Vec::new();
        while texts.is_empty() {
            if let Some(mut reader) = self.reader.take_if(|_| self.reply.is_none()) {
                let (piece, reader) = on_decoder("file", move || Ok((reader.read()?, reader))).await?;
                self.send(piece, reader).await?;
            }
            let Some(reply) = &mut self.reply else { return Ok(None) };
            for event in reply.next().await? {
                match event {
                    Event::Text(text) => {
                        self.transcript.text.push_str(&text);
                        texts.push(text);
                    }
                    Event::Mark(Mark::Heard(Heard::Language(code))) => self.transcript.language = Some(code),
                    Event::Mark(Mark::Heard(Heard::Segment(segment))) => self.transcript.close(segment, self.offset),
                    Event::Done(_) => self.reply = None,
                    _ => {}
                }
            }
        }
        Ok(Some(texts))
    }
}
