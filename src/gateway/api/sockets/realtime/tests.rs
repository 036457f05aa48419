//! Sessions on a made-up clock, with the test in the place of the client and of the pipeline.

use std::sync::Weak;
use std::time::{Duration, Instant};

use actix_ws::Message;
use plane::{Ending, Fault};
use serde_json::{Value, json};

use super::listener::Cue;
use super::*;
use crate::gateway::Event;
use crate::gateway::api::sockets::Machine;

struct Bench {
    session: Session,
    now: Instant,
}

/// A request that the session has made.
struct Asked(Weak<Origin>, Request);

impl Asked {
    fn is_open(&self) -> bool {
        self.0.strong_count() > 0
    }

    fn body(&self) -> &Value {
        let Request::Chat { body, .. } = &self.1 else { panic!("it is a transcription") };
        body
    }

    fn contents(&self) -> Vec<&str> {
        self.body()["messages"].as_array().unwrap().iter().map(|turn| turn["content"].as_str().unwrap()).collect()
    }
}

impl Bench {
    fn new() -> Self {
        let (abilities, now) = (Abilities { ears: Ears::Words, speaks: true, max_tokens: 1024 }, Instant::now());
        Self { session: Session::new(now, Origin::new(None), abilities, Settings::new("voice".into(), abilities)), now }
    }

    fn send(&mut self, event: Value) {
        if !self.session.receive(self.now, &event.to_string()).is_empty() {
            self.session.checked(self.now, Ok(()));
        }
    }

    fn write(&mut self, role: &str, text: &str) {
        let item = json!({"type": "message", "role": role, "content": [{"type": "input_text", "text": text}]});
        self.send(json!({"type": "conversation.item.create", "item": item}));
    }

    fn respond(&mut self) -> Asked {
        self.send(json!({"type": "response.create"}));
        self.asked()
    }

    fn cue(&mut self, cue: Cue) {
        self.session.follow(self.now, cue);
    }

    fn asked(&mut self) -> Asked {
        assert_eq!(self.session.outbox.asks.len(), 1);
        self.session.outbox.asks.pop().map(|(ticket, request)| Asked(ticket, request)).unwrap()
    }

    fn give(&mut self, asked: &Asked, output: Result<Vec<Event>, Fault>) {
        self.session.output(self.now, &asked.0.upgrade().unwrap(), output.map_err(ApiError::from));
    }

    /// The events of one type since the last call.
    fn events(&mut self, kind: &str) -> Vec<Value> {
        let parse = |message| if let Message::Text(text) = message { serde_json::from_str(&text).ok() } else { None };
        let events = std::iter::from_fn(|| self.session.outbox.pop()).filter_map(parse);
        events.filter(|event: &Value| event["type"] == kind).collect()
    }
}

fn text(text: &str) -> Event {
    Event::Text(text.into())
}

fn audio(seconds: usize) -> Event {
    Event::File(vec![0; 48_000 * seconds].into())
}

fn done() -> Event {
    Event::Done(Ending::default())
}

fn sound(level: f32) -> Sound {
    [level; 3200].into()
}

#[test]
fn a_reply_that_was_begun_in_the_silence_is_held_back_and_then_sent_at_once() {
    let mut bench = Bench::new();
    bench.cue(Cue::Started { ms: 0 });
    bench.cue(Cue::Paused(sound(0.1)));
    let transcription = bench.asked();
    bench.give(&transcription, Ok(vec![text("Hi"), done()]));
    let reply = bench.asked();
    bench.give(&reply, Ok(vec![text("Hello"), audio(1)]));
    assert_eq!((reply.contents(), bench.events("response.created").len()), (vec!["Hi"], 0));
    bench.cue(Cue::Stopped { ms: 900, sound: sound(0.1) });
    assert!(reply.is_open() && bench.session.outbox.asks.is_empty());
    assert_eq!(
        bench.events("response.output_audio.delta")[4]["response_id"],
        format!("resp_{}", reply.0.upgrade().unwrap().id())
    );
}

#[test]
fn a_guess_is_thrown_away_if_the_voice_comes_back_or_the_conversation_changes() {
    let mut bench = Bench::new();
    bench.cue(Cue::Started { ms: 0 });
    bench.cue(Cue::Paused(sound(0.1)));
    let early = bench.asked();
    bench.cue(Cue::Resumed);
    bench.cue(Cue::Paused(sound(0.2)));
    let transcription = bench.asked();
    bench.give(&transcription, Ok(vec![text("Hi"), done()]));
    let stale = bench.asked();
    bench.give(&stale, Ok(vec![text("Hello"), audio(1)]));
    bench.write("system", "Speak French.");
    bench.cue(Cue::Stopped { ms: 900, sound: sound(0.2) });
    assert_eq!(bench.asked().contents(), ["Speak French.", "Hi"]);
    assert!(!early.is_open() && !stale.is_open() && bench.events("response.output_audio.delta").is_empty());
}

#[test]
fn a_turn_without_words_gets_no_answer_and_one_that_cannot_be_heard_fails_its_response() {
    let mut bench = Bench::new();
    bench.cue(Cue::Stopped { ms: 900, sound: sound(0.1) });
    let transcription = bench.asked();
    bench.give(&transcription, Ok(vec![done()]));
    assert!(bench.session.outbox.asks.is_empty());
    bench.cue(Cue::Stopped { ms: 1900, sound: sound(0.1) });
    let transcription = bench.respond();
    bench.give(&transcription, Err(Fault::busy("encoder")));
    assert_eq!(bench.events("response.done")[0]["response"]["status"], "failed");
}

#[test]
fn an_interruption_keeps_what_the_clock_says_was_heard_until_the_client_says_otherwise() {
    let mut bench = Bench::new();
    let reply = bench.respond();
    bench.give(&reply, Ok(vec![text("one two six ten"), audio(4), done()]));
    bench.now += Duration::from_secs(2);
    bench.cue(Cue::Started { ms: 0 });
    let truncated = bench.events("conversation.item.truncated").remove(0);
    let reply = bench.respond();
    assert_eq!((&truncated["audio_end_ms"], reply.contents()), (&json!(2000), vec!["one two"]));

    bench.give(&reply, Ok(vec![text("None of this is heard.")]));
    bench.send(json!({"type": "response.cancel"}));
    bench.send(json!({"type": "conversation.item.truncate", "item_id": truncated["item_id"], "audio_end_ms": 3000}));
    assert!(!reply.is_open());
    assert_eq!(bench.respond().contents(), ["one two six"]);
}

#[test]
fn a_reply_that_was_played_to_its_end_is_kept_whole() {
    let mut bench = Bench::new();
    let reply = bench.respond();
    bench.give(&reply, Ok(vec![text("one two"), audio(1), done()]));
    bench.now += Duration::from_secs(1);
    bench.cue(Cue::Started { ms: 0 });
    assert!(bench.events("conversation.item.truncated").is_empty());
}

#[test]
fn old_turns_are_deleted_only_once_the_rest_is_known_to_fit() {
    let mut bench = Bench::new();
    for (role, text) in [("system", "s"), ("user", "a"), ("assistant", "b"), ("user", "c")] {
        bench.write(role, text);
    }
    let overflow = |param| Err(Fault::invalid(param, "takes too much of a context of 900"));
    let mut reply = bench.respond();
    for _ in 0..2 {
        bench.give(&reply, overflow("messages"));
        reply = bench.session.outbox.asks.pop().map_or(reply, |(ticket, request)| Asked(ticket, request));
    }
    assert!(!reply.is_open() && bench.events("conversation.item.deleted").is_empty());

    reply = bench.respond();
    for room in [1024, 512, 256] {
        assert_eq!((&reply.body()["max_tokens"], reply.contents().len()), (&json!(room), 4));
        bench.give(&reply, overflow("max_tokens"));
        reply = bench.asked();
    }
    assert_eq!(reply.contents(), ["s", "c"]);
    bench.give(&reply, Ok(vec![text("d"), done()]));
    assert_eq!(bench.events("conversation.item.deleted").len(), 2);
}

#[test]
fn a_history_past_its_limit_loses_its_older_half() {
    let mut bench = Bench::new();
    bench.write("system", "s");
    (0..1024).for_each(|turn| bench.write("user", &turn.to_string()));
    assert_eq!(bench.respond().contents()[..3], ["s", "512", "513"]);
}

#[test]
fn a_session_with_minutes_of_unheard_sound_takes_no_message_until_it_catches_up() {
    let mut bench = Bench::new();
    for _ in 0..3 {
        assert!(!bench.session.is_behind());
        bench.cue(Cue::Stopped { ms: 0, sound: vec![0.1; 60 * 16_000].into() });
    }
    assert!(bench.session.is_behind());
    let transcription = bench.asked();
    bench.give(&transcription, Ok(vec![text("Hi"), done()]));
    assert!(!bench.session.is_behind());
}

#[test]
fn a_system_message_that_comes_while_a_turn_is_heard_does_not_cancel_its_answer() {
    let mut bench = Bench::new();
    bench.cue(Cue::Stopped { ms: 900, sound: sound(0.1) });
    let transcription = bench.asked();
    bench.write("system", "Speak French.");
    bench.give(&transcription, Ok(vec![text("Hi"), done()]));
    assert_eq!(bench.asked().contents(), ["Hi", "Speak French."]);
}

#[test]
fn references_cannot_make_an_input_larger_than_a_history() {
    let mut bench = Bench::new();
    bench.write("user", &"a".repeat(200 << 10));
    let reference = json!({"type": "item_reference", "id": bench.session.history.last_id()});
    bench.send(json!({"type": "response.create", "response": {"input": vec![reference; 6]}}));
    assert_eq!(bench.events("error")[0]["error"]["param"], "response.input");
}
