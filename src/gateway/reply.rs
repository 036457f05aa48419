//! A request's output, as its handler reads it. Dropping it cancels the request in every stage.

use actix::Addr;
use bytes::Bytes;
use metrics::{counter, histogram};
use plane::{Ending, Fault, Finish, Itinerary, Mark, Notice, Payload};
use tokio::sync::oneshot;

use super::Origin;
use super::actor::{Delivery, Next, Open, Switchboard};

pub enum Event {
    Text(String),
    Mark(Mark),
    /// Part of the speech, the clip or the image.
    File(Bytes),
    Progress(Progress),
    /// Every output has ended. The counts are those of the first stage.
    Done(Ending),
}

/// How far a clip has come. It never goes back, even when steps are done again on another replica.
#[derive(Clone, Copy, Default)]
pub struct Progress {
    pub has_begun: bool,
    /// Denoising takes it to 90 and the frames to 99. The rest is the file.
    pub percent: u32,
    pub prompt_cut: bool,
    pub skipped_steps: u32,
}

impl Progress {
    fn note(&mut self, notice: Notice) {
        let percent = match notice {
            Notice::Admitted => return,
            Notice::PromptCut => return self.prompt_cut = true,
            Notice::Steps { done, total, skipped } => {
                self.skipped_steps = self.skipped_steps.max(skipped);
                90 * done / total.max(1)
            }
            Notice::Frames { done, total } => 90 + 9 * done / total.max(1),
        };
        (self.has_begun, self.percent) = (true, self.percent.max(percent));
    }
}

pub struct Reply {
    pub progress: Progress,
    switchboard: Addr<Switchboard>,
    origin: Origin,
    _here: oneshot::Sender<()>,
    unread: Vec<Event>,
    /// What takes the place of an ending that is cut.
    on_cut: Option<Fault>,
    /// For each leg that faces the client, its ending once that has come.
    endings: Vec<(usize, Option<Ending>)>,
    has_text: bool,
    awaits_audio: bool,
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
            on_cut: None,
            endings,
            has_text: false,
            awaits_audio: itinerary.iter().all(|leg| leg.job.clip.is_none()),
            progress: Progress::default(),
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
        let is_cut = |event: &Event| matches!(event, Event::Done(Ending { finish: Finish::Length, .. }));
        match (self.unread.iter().position(is_cut), &self.on_cut) {
            (Some(0), Some(fault)) => {
                self.outcome = "failed";
                Err(fault.clone())
            }
            (Some(end), Some(_)) => Ok(self.unread.drain(..end).collect()),
            _ => Ok(std::mem::take(&mut self.unread)),
        }
    }

    /// For a body that has no place for a finish reason: a reply that is cut gives its output, and then fails.
    pub fn fail_if_cut(&mut self, fault: Fault) {
        self.on_cut = Some(fault);
    }

    /// Skips to the file's first bytes, so that a fault before them can still be a status.
    pub async fn await_file(&mut self) -> Result<(), Fault> {
        loop {
            let events = self.next().await?;
            if !events.iter().all(|event| matches!(event, Event::Progress(_))) {
                self.unread = events;
                return Ok(());
            }
        }
    }

    /// Reads the text and the file to their end, and shows each event as it comes.
    pub async fn collect(
        &mut self,
        mut show: impl FnMut(&Event) -> std::io::Result<()>,
    ) -> Result<(String, Vec<u8>, Ending), Fault> {
        let (mut text, mut file) = (String::new(), Vec::new());
        loop {
            for event in self.next().await? {
                show(&event).map_err(Fault::internal)?;
                match event {
                    Event::Text(piece) => text.push_str(&piece),
                    Event::File(bytes) => file.extend_from_slice(&bytes),
                    Event::Mark(_) | Event::Progress(_) => {}
                    Event::Done(ending) => return Ok((text, file, ending)),
                }
            }
        }
    }

    fn interpret(&mut self, delivery: Delivery) -> Result<Vec<Event>, Fault> {
        let outputs = delivery.inspect_err(|fault| self.outcome = fault.outcome())?;
        let (mut events, elapsed) = (Vec::new(), self.origin.arrived.elapsed());
        for (leg, payload) in outputs {
            match payload {
                Payload::Token { text, marks, .. } => {
                    if !std::mem::replace(&mut self.has_text, true) {
                        histogram!("omnistage_first_token_seconds").record(elapsed);
                    }
                    events.extend((!text.is_empty()).then_some(Event::Text(text)));
                    events.extend(marks.into_iter().map(Event::Mark));
                }
                Payload::Bytes(bytes) => {
                    if std::mem::take(&mut self.awaits_audio) {
                        histogram!("omnistage_first_audio_seconds").record(elapsed);
                    }
                    events.push(Event::File(bytes.data));
                }
                Payload::Notice(notice) => {
                    self.progress.note(notice);
                    events.push(Event::Progress(self.progress));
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
