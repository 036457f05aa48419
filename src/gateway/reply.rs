//! A request's output, as its handler reads it. Dropping it cancels the request in every stage.

use actix::Addr;
use bytes::Bytes;
use metrics::{counter, histogram};
use plane::{Ending, Fault, FaultKind, Finish, Itinerary, Payload};
use tokio::sync::oneshot;

use super::Origin;
use super::actor::{Delivery, Next, Open, Switchboard};

pub enum Event {
    Text(String),
    Audio(Bytes),
    /// Every output has ended. The counts are those of the first stage.
    Done(Ending),
}

pub struct Reply {
    switchboard: Addr<Switchboard>,
    origin: Origin,
    _here: oneshot::Sender<()>,
    unread: Vec<Event>,
    /// For each leg that faces the client, its ending once that has come.
    endings: Vec<(usize, Option<Ending>)>,
    has_text: bool,
    has_audio: bool,
    outcome: &'static str,
}

impl Reply {
    pub(super) async fn open(
        switchboard: Addr<Switchboard>,
        origin: Origin,
        itinerary: Itinerary,
    ) -> Result<Self, Fault> {
        let endings =
            itinerary.iter().enumerate().filter(|(_, leg)| leg.to_client).map(|(index, _)| (index, None)).collect();
        let ((here, gone), (first, delivery)) = (oneshot::channel(), oneshot::channel());
        let mut reply = Self {
            switchboard,
            origin,
            _here: here,
            unread: Vec::new(),
            endings,
            has_text: false,
            has_audio: false,
            outcome: "cancelled",
        };
        reply.switchboard.send(Open { origin, itinerary, gone, first }).await.map_err(Fault::internal)?;
        reply.unread = reply.interpret(delivery.await.map_err(Fault::internal)?)?;
        Ok(reply)
    }

    /// Whatever has come since the last call, which is at least one event. Do not call it after [`Event::Done`].
    pub async fn next(&mut self) -> Result<Vec<Event>, Fault> {
        while self.unread.is_empty() {
            let (sender, delivery) = oneshot::channel();
            self.switchboard.send(Next(self.origin.ticket, sender)).await.map_err(Fault::internal)?;
            self.unread = self.interpret(delivery.await.map_err(Fault::internal)?)?;
        }
        Ok(std::mem::take(&mut self.unread))
    }

    /// Reads the text and the audio to their end, and shows each piece of text as it comes.
    pub async fn collect(
        &mut self,
        mut show: impl FnMut(&str) -> std::io::Result<()>,
    ) -> Result<(String, Vec<u8>, Ending), Fault> {
        let (mut text, mut audio) = (String::new(), Vec::new());
        loop {
            for event in self.next().await? {
                match event {
                    Event::Text(piece) => show(&piece).map(|()| text.push_str(&piece)).map_err(Fault::internal)?,
                    Event::Audio(bytes) => audio.extend_from_slice(&bytes),
                    Event::Done(ending) => return Ok((text, audio, ending)),
                }
            }
        }
    }

    fn interpret(&mut self, delivery: Delivery) -> Result<Vec<Event>, Fault> {
        let outputs = delivery.inspect_err(|fault| {
            self.outcome = match fault.kind {
                FaultKind::Invalid { .. } => "invalid",
                FaultKind::Busy { .. } => "refused",
                _ => "failed",
            }
        })?;
        let (mut events, elapsed) = (Vec::new(), self.origin.arrived.elapsed());
        for (leg, payload) in outputs {
            match payload {
                Payload::Token { text, .. } => {
                    if !std::mem::replace(&mut self.has_text, true) {
                        histogram!("omnistage_first_token_seconds").record(elapsed);
                    }
                    events.extend((!text.is_empty()).then_some(Event::Text(text)));
                }
                Payload::Bytes(bytes) => {
                    if !std::mem::replace(&mut self.has_audio, true) {
                        histogram!("omnistage_first_audio_seconds").record(elapsed);
                    }
                    events.push(Event::Audio(bytes.data));
                }
                Payload::End(ending) => self
                    .endings
                    .iter_mut()
                    .filter(|(index, _)| *index == leg)
                    .for_each(|(_, slot)| *slot = Some(ending)),
                _ => return Err(Fault::internal("an output came unencoded")),
            }
        }
        if let Some(endings) = self.endings.iter().map(|(_, ending)| *ending).collect::<Option<Vec<_>>>() {
            let cut = endings.iter().any(|ending| ending.finish == Finish::Length);
            let ending = Ending {
                finish: if cut { Finish::Length } else { Finish::Stop },
                ..endings.first().copied().unwrap_or_default()
            };
            self.outcome = "completed";
            histogram!("omnistage_request_seconds").record(elapsed);
            events.push(Event::Done(ending));
        }
        Ok(events)
    }
}

impl Drop for Reply {
    fn drop(&mut self) {
        counter!("omnistage_requests_total", "outcome" => self.outcome).increment(1);
    }
}
