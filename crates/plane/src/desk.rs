//! A stage's requests as its device thread sees them: their input, their credit, and whose turn it is.
//!
//! The [`Station`](crate::Station) sends [`Order`]s here, and gets [`Report`]s back.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use crate::message::LegIndex;
use crate::{Chunk, Codes, Fault, Making, Measured, Micros, Payload, RawTensor, RequestId, guarded, micros};

/// A stream with less audio buffered than this is about to starve.
const LOW_BUFFER: Duration = Duration::from_millis(400);
/// A listener hears a gap of this length.
const AUDIBLE_GAP: Duration = Duration::from_millis(100);

/// One request's state in a model. Dropping it is the whole reset.
pub trait Work {
    fn need(&self) -> Need;
    /// Called only while the need is [`Need::Input`], so unread input holds back its producer.
    /// An error that is a [`Fault`] reaches the client as it is.
    fn feed(&mut self, payload: Payload) -> anyhow::Result<()>;

    /// The time that other threads have worked on it since the last call.
    fn worked_aside(&mut self) -> Duration {
        Duration::ZERO
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Need {
    Input,
    /// It can take no input and no step. Whoever ends the wait sees to it that the device thread looks again.
    Wait,
    /// The next step can run, and its outputs cost at most this much.
    Credit(u64),
}

#[derive(Debug)]
pub enum Order<W> {
    Open(W),
    /// How many times faster than it is made its audio will be played.
    Pace(f32),
    /// What an earlier attempt drew.
    Recall(Vec<Codes>),
    Input(LegIndex, Payload),
    /// The total cost that the request's outputs may reach.
    Limit(u64),
    Close,
}

#[derive(Debug)]
pub enum Report<T = RawTensor> {
    Output(RequestId, Chunk<T>),
    /// The oldest input from this leg was taken, at this time.
    Consumed(RequestId, LegIndex, Micros),
    Drew(RequestId, Codes),
    Failed(RequestId, Fault),
    /// How many requests wait for room in the model.
    Waiting(u32),
}

/// The orders that a busy device thread has yet to read. Admission and credit bound them.
pub struct Orders<W>(VecDeque<(RequestId, Order<W>)>);

impl<W> Default for Orders<W> {
    fn default() -> Self {
        Self(VecDeque::new())
    }
}

impl<W> Orders<W> {
    pub fn push(&mut self, id: RequestId, order: Order<W>) {
        if matches!(order, Order::Close) {
            // Requests that come and go during one long step must not pile up.
            let unseen = self.0.iter().any(|(owner, order)| *owner == id && matches!(order, Order::Open(_)));
            self.0.retain(|(owner, _)| *owner != id);
            if unseen {
                return;
            }
        }
        self.0.push_back((id, order));
    }

    pub fn append(&mut self, later: &mut Self) {
        later.0.drain(..).for_each(|(id, order)| self.push(id, order));
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

struct Seat<W> {
    work: W,
    inbox: VecDeque<(LegIndex, Payload)>,
    recalled: VecDeque<Codes>,
    /// None until the whole route is reserved.
    limit: Option<u64>,
    spent: u64,
    seq: u64,
    offset: u64,
    /// When the request came or, once there is output, when a listener could start to play it.
    epoch: Instant,
    pace: f64,
    /// The gaps that such a listener has sat through.
    gaps: Duration,
    stalled_since: Option<Instant>,
    /// Of the next chunk.
    making: Making,
}

impl<W> Seat<W> {
    /// When a listener with no gaps comes to the end of the output so far.
    fn due(&self, units_per_second: Option<f64>) -> Option<Instant> {
        let rate = units_per_second.filter(|_| self.seq > 0)?;
        Some(self.epoch + Duration::from_secs_f64(self.offset as f64 / (rate * self.pace)))
    }
}

pub struct Desk<W, T = RawTensor> {
    seats: BTreeMap<RequestId, Seat<W>>,
    units_per_second: Option<f64>,
    waiting: u32,
    reports: Vec<Report<T>>,
    /// How often a request has had to wait for credit, and how often its output came too late for a listener.
    pub stalls: u64,
    pub underruns: u64,
    /// For the device thread to take.
    pub worked_aside: Duration,
}

impl<W: Work, T: Measured> Desk<W, T> {
    pub fn new(units_per_second: Option<f64>) -> Self {
        Self {
            seats: BTreeMap::new(),
            units_per_second,
            waiting: 0,
            reports: Vec::new(),
            stalls: 0,
            underruns: 0,
            worked_aside: Duration::ZERO,
        }
    }

    pub fn obey(&mut self, now: Instant, orders: Orders<W>) {
        for (id, order) in orders.0 {
            match (order, self.seats.get_mut(&id)) {
                (Order::Open(work), _) => {
                    let (inbox, recalled, limit, spent, seq, offset, gaps, stalled_since, making) = Default::default();
                    let seat = Seat {
                        work,
                        inbox,
                        recalled,
                        limit,
                        spent,
                        seq,
                        offset,
                        epoch: now,
                        pace: 1.0,
                        gaps,
                        stalled_since,
                        making,
                    };
                    self.seats.insert(id, seat);
                }
                (Order::Input(from, payload), Some(seat)) => seat.inbox.push_back((from, payload)),
                (Order::Pace(pace), Some(seat)) => seat.pace = pace.max(0.01).into(),
                (Order::Recall(codes), Some(seat)) => seat.recalled = codes.into(),
                (Order::Limit(limit), Some(seat)) => seat.limit = Some(limit),
                (Order::Close, _) => drop(self.seats.remove(&id)),
                (_, None) => {}
            }
        }
    }

    /// Feeds each request the input that it needs, and returns those that can step, the most urgent first.
    ///
    /// Streams that are about to starve lead. Requests with no audio yet follow, oldest first, and then the other
    /// streams, emptiest first.
    pub fn ready(&mut self, now: Instant) -> Vec<RequestId> {
        let (mut ready, mut failed) = (Vec::new(), Vec::new());
        for (&id, seat) in &mut self.seats {
            let Some(limit) = seat.limit else { continue };
            let aside = seat.work.worked_aside();
            seat.making.compute += aside.as_micros() as Micros;
            self.worked_aside += aside;
            let need = loop {
                let need = seat.work.need();
                let Some((from, payload)) = seat.inbox.pop_front_if(|_| need == Need::Input) else { break Ok(need) };
                self.reports.push(Report::Consumed(id, from, micros(now)));
                if let Err(error) = guarded(|| seat.work.feed(payload)) {
                    break Err(error);
                }
            };
            match need {
                Ok(Need::Credit(cost)) if seat.spent + cost <= limit => {
                    seat.making.credit += seat.stalled_since.take().map_or(0, |since| micros(now) - micros(since));
                    ready.push((seat.due(self.units_per_second).unwrap_or(now + LOW_BUFFER), seat.epoch, id));
                }
                Ok(Need::Credit(_)) if seat.stalled_since.is_none() => {
                    seat.stalled_since = Some(now);
                    self.stalls += 1;
                }
                Ok(_) => {}
                Err(error) => failed.push((id, error)),
            }
        }
        failed.into_iter().for_each(|(id, error)| self.fail(id, error.downcast().unwrap_or_else(Fault::internal)));
        ready.sort_unstable();
        ready.into_iter().map(|(.., id)| id).collect()
    }

    /// When a reader who takes `pace` units a second from the request's start comes to the end of its output so far.
    pub fn runs_out(&self, id: RequestId, pace: f64) -> Option<Instant> {
        self.seats.get(&id).map(|seat| seat.due(Some(pace)).unwrap_or(seat.epoch))
    }

    /// The states of the given requests, in that order.
    pub fn works(&mut self, ids: &[RequestId]) -> Vec<&mut W> {
        let mut seats: BTreeMap<_, _> = self.seats.iter_mut().collect();
        ids.iter().filter_map(|id| Some(&mut seats.remove(id)?.work)).collect()
    }

    /// The request's next draw, while an earlier attempt has made it already.
    pub fn recall(&mut self, id: RequestId) -> Option<Codes> {
        self.seats.get_mut(&id)?.recalled.pop_front()
    }

    pub fn journal(&mut self, id: RequestId, codes: Codes) {
        self.reports.push(Report::Drew(id, codes));
    }

    /// Counts a step that the request took part in toward its next chunk.
    pub fn charge(&mut self, id: RequestId, step: Duration) {
        self.seats.entry(id).and_modify(|seat| seat.making.compute += step.as_micros() as Micros);
    }

    /// Spends credit on an output. The end of the stream also drops the request's state.
    pub fn emit(&mut self, now: Instant, id: RequestId, payload: Payload<T>) {
        let Some(seat) = self.seats.get_mut(&id) else { return };
        seat.spent += payload.cost();
        if Some(seat.spent) > seat.limit {
            return self.fail(id, Fault::internal("a step gave more output than it reserved credit for"));
        }
        if seat.seq == 0 && self.units_per_second.is_some() {
            seat.epoch = now;
        }
        let gap = seat.due(self.units_per_second).map_or(Duration::ZERO, |due| now.duration_since(due + seat.gaps));
        seat.gaps += gap;
        // A wait for credit is the listener's own doing.
        self.underruns += u64::from(gap > AUDIBLE_GAP && seat.making.credit == 0 && payload.units() > 0);
        let making = Making { made: micros(now), ..std::mem::take(&mut seat.making) };
        let chunk = Chunk { seq: seat.seq, offset: seat.offset, making, payload };
        seat.seq += 1;
        seat.offset += chunk.payload.units();
        if chunk.payload.is_end() {
            self.seats.remove(&id);
        }
        self.reports.push(Report::Output(id, chunk));
    }

    /// Also for a request whose last outputs could not be published.
    pub fn fail(&mut self, id: RequestId, fault: Fault) {
        self.seats.remove(&id);
        self.reports.push(Report::Failed(id, fault));
    }

    pub fn set_waiting(&mut self, waiting: u32) {
        if std::mem::replace(&mut self.waiting, waiting) != waiting {
            self.reports.push(Report::Waiting(waiting));
        }
    }

    pub fn take_reports(&mut self) -> Vec<Report<T>> {
        std::mem::take(&mut self.reports)
    }

    pub fn contains(&self, id: RequestId) -> bool {
        self.seats.contains_key(&id)
    }

    pub fn is_empty(&self) -> bool {
        self.seats.is_empty()
    }

    /// The requests that could step if they had credit.
    pub fn paused(&self) -> usize {
        self.seats.values().filter(|seat| seat.stalled_since.is_some()).count()
    }
}

#[cfg(test)]
mod tests {
    use bytes::Bytes;

    use super::*;

    struct Eager;

    impl Work for Eager {
        fn need(&self) -> Need {
            Need::Credit(200)
        }

        fn feed(&mut self, _: Payload) -> anyhow::Result<()> {
            Ok(())
        }
    }

    fn id(number: u64) -> RequestId {
        RequestId { number, attempt: 0 }
    }

    fn open(desk: &mut Desk<Eager>, now: Instant, number: u64, limit: u64) {
        let mut orders = Orders::default();
        orders.push(id(number), Order::Open(Eager));
        orders.push(id(number), Order::Limit(limit));
        desk.obey(now, orders);
    }

    fn audio(units: usize) -> Payload {
        Payload::Bytes(Bytes::from(vec![0; units]).into())
    }

    #[test]
    fn starving_streams_go_first_then_first_audio_then_the_emptiest_listener() {
        let (mut desk, start) = (Desk::new(Some(10.0)), Instant::now());
        for (number, tenths) in [(1, 90), (2, 30), (4, 12)] {
            open(&mut desk, start, number, 10_000);
            desk.emit(start, id(number), audio(tenths));
        }
        open(&mut desk, start + Duration::from_secs(1), 3, 10_000);
        assert_eq!(desk.ready(start + Duration::from_secs(1)), [4, 3, 2, 1].map(id));
    }

    #[test]
    fn a_request_without_credit_sits_out_alone_and_cannot_overdraw() {
        let (mut desk, now) = (Desk::new(None), Instant::now());
        open(&mut desk, now, 1, 199);
        open(&mut desk, now, 2, 200);
        assert_eq!((desk.ready(now), desk.paused()), (vec![id(2)], 1));
        desk.emit(now, id(2), audio(200));
        assert!(matches!(desk.take_reports()[..], [Report::Failed(failed, _)] if failed == id(2)));
    }

    #[test]
    fn a_chunk_says_how_long_it_waited_for_credit_and_a_late_one_is_an_underrun() {
        let (mut desk, start) = (Desk::new(Some(10.0)), Instant::now());
        let at = |milliseconds| start + Duration::from_millis(milliseconds);
        open(&mut desk, start, 1, 250);
        desk.emit(start, id(1), audio(10));
        assert!(desk.ready(at(100)).is_empty() && desk.ready(at(200)).is_empty());
        let mut orders = Orders::default();
        orders.push(id(1), Order::Limit(10_000));
        desk.obey(at(3000), orders);
        desk.ready(at(3000));
        desk.charge(id(1), Duration::from_millis(7));
        desk.emit(at(3007), id(1), audio(10));
        let Some(Report::Output(_, Chunk { making, .. })) = desk.take_reports().pop() else { panic!("no output") };
        assert_eq!((making.credit, making.compute, desk.stalls, desk.underruns), (2_900_000, 7000, 1, 0));
        [4050, 5500, 6400].into_iter().for_each(|time| desk.emit(at(time), id(1), audio(10)));
        assert_eq!(desk.underruns, 1);
    }

    #[test]
    fn a_request_that_closes_unseen_leaves_no_order() {
        let mut orders = Orders::default();
        orders.push(id(1), Order::Open(Eager));
        orders.push(id(1), Order::Input(0, audio(5)));
        orders.push(id(1), Order::Close);
        assert!(orders.is_empty());
    }
}
