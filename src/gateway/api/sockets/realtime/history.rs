//! The conversation so far, within its limits. The client is told of every change.

use std::time::{Duration, Instant};

use serde_json::json;

use super::item::{Item, Part};
use super::{Ears, Outbox};

const MAX_ITEMS: usize = 1024;
const MAX_TEXT_BYTES: usize = 1 << 20;
const MAX_MEDIA_BYTES: usize = 32 << 20;
/// As many as a chat request takes.
const MAX_MEDIA_PARTS: usize = 32;

#[derive(Default)]
pub struct History {
    pub items: Vec<Item>,
}

impl History {
    pub fn position(&self, id: &str) -> Option<usize> {
        self.items.iter().position(|item| item.id == id)
    }

    pub fn last_id(&self) -> Option<&str> {
        self.items.last().map(|item| item.id.as_str())
    }

    pub fn insert(&mut self, at: usize, item: Item, outbox: &mut Outbox) {
        self.items.insert(at, item);
        self.show("conversation.item.added", at, outbox);
    }

    pub fn show(&self, kind: &str, at: usize, outbox: &mut Outbox) {
        let previous = self.items[..at].last().map(|item| &item.id);
        outbox.event(kind, json!({"previous_item_id": previous, "item": self.items[at].to_json()}));
    }

    pub fn delete(&mut self, id: &str, outbox: &mut Outbox) {
        if let Some(at) = self.position(id) {
            self.items.remove(at);
            outbox.event("conversation.item.deleted", json!({"item_id": id}));
        }
    }

    /// Drops the oldest turns of a history that is over a limit.
    pub fn trim(&mut self, ears: Ears, outbox: &mut Outbox) {
        while !fits(&self.items, ears) {
            let oldest = older_turns(self.items.iter()).unwrap_or_else(|| vec![self.items[0].id.clone()]);
            oldest.iter().for_each(|id| self.delete(id, outbox));
        }
    }

    /// Cuts what the client is still playing, or has yet to play, to what it has played by now.
    pub fn stop_playback(&mut self, now: Instant, outbox: &mut Outbox) {
        for at in 0..self.items.len() {
            let Some(speech) = self.items[at].speech().filter(|speech| speech.heard.is_none()) else { continue };
            if speech.ends_at > now || !speech.is_whole {
                let heard = speech.length.saturating_sub(speech.ends_at.saturating_duration_since(now));
                self.truncate(at, heard, outbox);
            }
        }
    }

    pub fn truncate(&mut self, at: usize, heard: Duration, outbox: &mut Outbox) {
        let item = &mut self.items[at];
        item.speech().into_iter().for_each(|speech| speech.heard = Some(heard));
        let event = json!({"item_id": item.id, "content_index": 0, "audio_end_ms": heard.as_millis() as u64});
        outbox.event("conversation.item.truncated", event);
    }
}

pub fn media_bytes(items: &[Item]) -> usize {
    items.iter().flat_map(Item::parts).map(Part::media_bytes).sum()
}

pub fn fits(items: &[Item], ears: Ears) -> bool {
    let media = items.iter().flat_map(Item::parts).filter(|part| part.is_media());
    items.len() <= MAX_ITEMS
        && items.iter().map(Item::text_bytes).sum::<usize>() <= MAX_TEXT_BYTES
        && media_bytes(items) <= MAX_MEDIA_BYTES
        && (ears != Ears::Sound || media.count() <= MAX_MEDIA_PARTS)
}

/// The ids of the older half of the turns, less the system's messages. A conversation that loses its start misses the
/// prefix cache, so it loses much at once, and seldom.
pub fn older_turns<'a>(items: impl Iterator<Item = &'a Item>) -> Option<Vec<String>> {
    let items: Vec<_> = items.filter(|item| !item.has_role("system")).collect();
    let starts: Vec<_> = (1..items.len()).filter(|&at| items[at].has_role("user") && !items[at].is_blank()).collect();
    Some(items[..*starts.get(starts.len() / 2)?].iter().map(|item| item.id.clone()).collect())
}
