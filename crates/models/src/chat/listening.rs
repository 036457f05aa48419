//! One request's state in a thinker that reads only text. A listening encoder sends it the words of any sounds.

use std::sync::Arc;

use anyhow::{Result, bail};
use plane::{Content, Fault, Heard, Job, Mark, Need, Part, Payload, Turn, Work};

use super::{ChatFormat, Conversation, turns};
use crate::{Output, Sequence};

/// It stands for a turn of silence. A small model only echoes a description such as "(silence)".
const NO_WORDS: &str = "...";

pub struct Dialogue {
    /// Until all the words have come, its keys are only what comes before the next sound.
    pub conversation: Conversation,
    listening: Option<Listening>,
    turn: u64,
}

struct Listening {
    format: Arc<ChatFormat>,
    job: Job,
    sounds: usize,
    heard: Vec<String>,
    words: String,
    /// The rows before the sound are computed while the encoder listens.
    prefilling: bool,
}

impl Dialogue {
    /// Refuses now whatever would be refused if every sound were silent.
    pub fn new(format: &Arc<ChatFormat>, job: Job) -> Result<Self, Fault> {
        let media: Vec<_> = turns(&job)?.iter().flat_map(Turn::media).collect();
        if let Some(seen) = media.iter().find(|media| media.picture.is_some()) {
            return Err(Fault::invalid(&seen.param, "must be a sound, as this model takes only text and speech"));
        }
        let (sounds, prompt) = (media.len(), prompt(format, &job, &[], "")?);
        let mut listening = (sounds > 0).then(|| Listening {
            format: format.clone(),
            job: job.clone(),
            sounds,
            heard: Vec::new(),
            words: String::new(),
            prefilling: false,
        });
        let mut conversation = format.converse(job, &prompt)?;
        if let Some(listening) = &mut listening {
            conversation.keys = listening.known_keys(&prompt)?;
            listening.prefilling = !conversation.keys.is_empty();
        }
        Ok(Self { conversation, listening, turn: 0 })
    }

    pub fn commit(&mut self, drawn: i64) -> Result<Vec<Output>> {
        let Some(listening) = &mut self.listening else { return self.conversation.commit(drawn) };
        listening.prefilling = false;
        Ok(Vec::new())
    }

    fn end_sound(&mut self) -> Result<(), Fault> {
        let Some(listening) = &mut self.listening else { return Ok(()) };
        listening.heard.push(std::mem::take(&mut listening.words).trim().into());
        // The earlier sounds are history, and only the last is worth another step.
        let left = listening.sounds - listening.heard.len();
        if left > 1 {
            return Ok(());
        }
        let prompt = prompt(&listening.format, &listening.job, &listening.heard, "")?;
        let mut next = listening.format.converse(listening.job.clone(), &prompt)?;
        if left == 1 {
            next.keys = listening.known_keys(&prompt)?;
            listening.prefilling = !next.keys.is_empty();
        } else {
            self.listening = None;
        }
        // The words may merge with a token before them.
        let grows = next.keys.strip_prefix(&self.conversation.keys[..]).is_some_and(|new| !new.is_empty());
        (self.conversation, self.turn) = (next, self.turn + u64::from(!grows));
        Ok(())
    }
}

impl Listening {
    /// The start of `silent`, the prompt so far, that the words to come are not likely to change.
    fn known_keys(&self, silent: &[u32]) -> Result<Vec<u64>, Fault> {
        let worded = prompt(&self.format, &self.job, &self.heard, "A")?;
        Ok(silent.iter().zip(worded).take_while(|(own, other)| *own == other).map(|(&id, _)| id.into()).collect())
    }
}

/// The sounds have the words of `heard`, and then those of `unheard`.
fn prompt(format: &ChatFormat, job: &Job, heard: &[String], unheard: &str) -> Result<Vec<u32>, Fault> {
    let mut heard = heard.iter().map(String::as_str);
    format.encode(job, |turn| match &turn.content {
        Content::Text(text) => text.as_str().into(),
        Content::Parts(parts) => {
            let texts = parts.iter().filter_map(|part| match part {
                Part::Text(text) => Some(text.as_str()),
                Part::Media(_) => Some(heard.next().unwrap_or(unheard)).filter(|words| !words.is_empty()),
            });
            let has_sound = turn.media().next().is_some();
            let text = texts.filter(|text| !has_sound || !text.is_empty()).collect::<Vec<_>>().join("\n");
            if has_sound && text.trim().is_empty() { NO_WORDS.into() } else { text.into() }
        }
    })
}

impl Work for Dialogue {
    fn need(&self) -> Need {
        match self.listening {
            Some(Listening { prefilling: false, .. }) => Need::Input,
            // The window covers the whole reply.
            _ => Need::Credit(0),
        }
    }

    fn feed(&mut self, payload: Payload) -> Result<()> {
        let (Payload::Token { text, marks, .. }, Some(listening)) = (payload, &mut self.listening) else {
            bail!("this thinker takes only words, from an encoder such as Whisper")
        };
        listening.words.push_str(&text);
        let mut ends = marks.iter().filter(|mark| matches!(mark, Mark::Heard(Heard::EndOfSound)));
        Ok(ends.try_for_each(|_| self.end_sound())?)
    }
}

impl Sequence for Dialogue {
    fn keys(&self) -> &[u64] {
        &self.conversation.keys
    }

    fn turn(&self) -> u64 {
        self.turn
    }
}
