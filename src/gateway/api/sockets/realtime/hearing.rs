//! How a session puts the user's words in the place of each sound, oldest first.

use plane::Media;
use serde_json::{Value, json};

use super::guesses::text_of;
use super::item::Part;
use super::request::Request;
use super::response::Outcome;
use super::session::Session;
use super::{Sound, joined};
use crate::gateway::Event;
use crate::gateway::api::sockets::{Output, Ticket};

/// The transcription of one part of an item.
pub struct Hearing {
    pub ticket: Ticket,
    pub item_id: String,
    index: usize,
    seconds: f64,
    words: String,
}

impl Session {
    pub fn transcription_of(&self, sound: Sound) -> Request {
        Request::Transcribe(sound, self.settings.transcription.clone().unwrap_or_default())
    }

    pub fn hear_next(&mut self) -> Option<Hearing> {
        let mut parts =
            self.history.items.iter().flat_map(|item| (0..).zip(item.parts()).map(move |part| (item, part)));
        let (item_id, index, sound) = parts.find_map(|(item, (index, part))| match part {
            Part::Sound(sound) => Some((item.id.clone(), index, sound.clone())),
            _ => None,
        })?;
        let seconds = sound.len() as f64 / f64::from(Media::SAMPLE_RATE);
        let ticket = self.guesses.ask(self.origin.sibling(), self.transcription_of(sound), &mut self.outbox);
        Some(Hearing { ticket, item_id, index, seconds, words: String::new() })
    }

    pub fn hear(&mut self, mut hearing: Hearing, output: Output) {
        if let Ok(events) = &output {
            hearing.words += &text_of(events);
            if !matches!(events.last(), Some(Event::Done(_))) {
                return self.hearing = Some(hearing);
            }
        }
        let (Hearing { item_id, index, seconds, .. }, words) =
            (&hearing, if output.is_ok() { hearing.words.trim() } else { "" });
        match output {
            Ok(_) => {
                if self.settings.transcription.is_some() {
                    self.tell_of_hearing("delta", item_id, *index, json!({"delta": words}));
                    let usage = json!({"type": "duration", "seconds": seconds});
                    self.tell_of_hearing("completed", item_id, *index, json!({"transcript": words, "usage": usage}));
                }
            }
            Err(error) => {
                self.tell_of_hearing("failed", item_id, *index, json!({"error": error.to_json()}));
                if self.response.as_ref().is_some_and(|response| response.ticket.is_none()) {
                    self.finish(Outcome::Failed(error));
                }
            }
        }
        if let Some(at) = self.history.position(item_id) {
            self.history.items[at].parts_mut()[*index] = Part::Transcript(words.into());
        }
    }

    pub fn tell_of_hearing(&mut self, what: &str, item_id: &str, index: usize, fields: Value) {
        let fields = joined([json!({"item_id": item_id, "content_index": index}), fields]);
        self.outbox.event(&format!("conversation.item.input_audio_transcription.{what}"), fields);
    }
}
