//! `omnistage bench hop`: a stage in a child process sends tensors to an actor in this one, by the real protocol.
//!
//! Each tensor starts with the time at which its sender let go of it, on the clock that both processes share.

use std::task::Context as TaskContext;
use std::time::{Duration, Instant};

use actix::{Actor, AsyncContext, Context};
use actors::{Linked, Pump};
use anyhow::{Context as _, Result, bail};
use bytes::{Bytes, BytesMut};
use clap::Args;
use plane::{
    Desk, Dispatcher, Ending, Hello, Input, Job, Leg, Links, Need, Network, Payload, Profile, Sockets, Station, Trace,
    Work,
};
use rustix::time::{ClockId, clock_gettime};
use tokio::sync::oneshot;

use super::report::Percentiles;
use crate::cli::SECRET_VARIABLE;
use crate::launcher::Rendezvous;

/// Bytes, and how many tensors of that size.
const SIZES: [(usize, u32); 5] = [(4 << 10, 1000), (64 << 10, 500), (1 << 20, 200), (4 << 20, 100), (16 << 20, 30)];
const GAP: Duration = Duration::from_millis(1);

#[derive(Args)]
pub struct Arguments {
    /// Use TCP on loopback, as between hosts, rather than ipc
    #[arg(long)]
    tcp: bool,
    #[arg(long, hide = true)]
    send_to: Option<String>,
}

pub fn run(arguments: Arguments) -> Result<()> {
    actix::System::new().block_on(async {
        if let Some(address) = arguments.send_to {
            Sender::new(address)?.start();
            return std::future::pending().await;
        }
        let rendezvous = Rendezvous::new()?;
        let endpoint = if arguments.tcp { "tcp://127.0.0.1:0".into() } else { rendezvous.endpoint() };
        let sockets = Sockets::listen(&Network::new(&rendezvous.secret)?, &endpoint, None)?;
        let mut child = rendezvous.child()?.args(["bench", "hop", "--send-to", sockets.address()]).spawn()?;
        let (dispatcher, (sender, finished)) = (Dispatcher::new(links(), Duration::MAX), oneshot::channel());
        Receiver { dispatcher, sockets, size: 0, micros: Vec::new(), finished: Some(sender) }.start();
        tokio::select! {
            outcome = finished => outcome?,
            status = child.wait() => bail!("the sender ended ({})", status?),
        }
    })
}

fn links() -> Links {
    Links::new(rand::random(), Instant::now())
}

fn now_micros() -> f64 {
    let time = clock_gettime(ClockId::Monotonic);
    time.tv_sec as f64 * 1e6 + time.tv_nsec as f64 / 1e3
}

/// Asks for one tensor at a time, so that none queues behind another.
struct Receiver {
    dispatcher: Dispatcher,
    sockets: Sockets,
    /// The place in [`SIZES`].
    size: usize,
    micros: Vec<f64>,
    finished: Option<oneshot::Sender<Result<()>>>,
}

impl Receiver {
    /// Returns whether a tensor or a request was dealt with.
    fn advance(&mut self) -> Result<bool> {
        let (ticket, (bytes, count)) = (self.micros.len() as u64 * 8 + self.size as u64, SIZES[self.size]);
        if self.dispatcher.open_requests() == 0 && self.dispatcher.replicas().next().is_some() {
            let job = Job { input: Input::Text(bytes.to_string()), ..Job::default() };
            self.dispatcher.open(
                ticket,
                Trace::default(),
                vec![Leg { stage: "sender".into(), job, feeds: Vec::new(), to_client: true }],
            );
            return Ok(true);
        }
        let Some(ticket) = self.dispatcher.poll_readable() else { return Ok(false) };
        if let Some((_, Payload::Bytes(tensor))) = self.dispatcher.take(ticket)?.first() {
            let sent = tensor.data.first_chunk().filter(|_| tensor.data.len() == bytes).context("a tensor came cut")?;
            self.micros.push(now_micros() - f64::from_le_bytes(*sent));
            self.dispatcher.close(ticket);
        }
        if self.micros.len() == count as usize {
            println!(
                "{bytes} bytes: {:.0} us",
                Percentiles::of(self.micros.drain(..)).context("nothing was timed")?.p50
            );
            self.size += 1;
        }
        Ok(true)
    }
}

impl Actor for Receiver {
    type Context = Context<Self>;

    fn started(&mut self, context: &mut Context<Self>) {
        context.spawn(Pump);
    }
}

impl Linked for Receiver {
    fn pump(&mut self, task: &mut TaskContext<'_>) {
        while self.finished.is_some() {
            self.sockets.drive(task, &mut self.dispatcher);
            match self.advance() {
                Ok(false) => return,
                Ok(true) if self.size < SIZES.len() => {}
                outcome => drop(self.finished.take().map(|finished| finished.send(outcome.map(drop)))),
            }
        }
    }
}

/// A request for one tensor of this many bytes.
struct Wanted(usize);

impl Work for Wanted {
    fn need(&self) -> Need {
        Need::Credit(plane::CHUNK_OVERHEAD + self.0 as u64)
    }

    fn feed(&mut self, _: Payload) -> Result<()> {
        bail!("the sender takes no input")
    }
}

struct Sender {
    station: Station<Wanted>,
    sockets: Sockets,
    desk: Desk<Wanted>,
    /// The last tensor, whose memory serves again.
    spare: Bytes,
    timer: Option<std::pin::Pin<Box<tokio::time::Sleep>>>,
}

impl Sender {
    fn new(receiver: String) -> Result<Self> {
        let endpoint =
            if receiver.starts_with("ipc") { format!("{receiver}-sender") } else { "tcp://127.0.0.1:0".into() };
        let sockets = Sockets::listen(&Network::new(&std::env::var(SECRET_VARIABLE)?)?, &endpoint, None)?;
        let profile = Profile { window: 64 << 20, ..Profile::default() };
        let hello = Hello { stage: "sender".into(), capacity: 2, profile, ..Hello::default() };
        let intake =
            |job: Job| Ok(Wanted(if let Input::Text(bytes) = job.input { bytes.parse().unwrap_or(8) } else { 8 }));
        let mut station = Station::new(links(), hello, Box::new(intake));
        station.join(&[receiver]);
        Ok(Self { station, sockets, desk: Desk::new(None), spare: Bytes::new(), timer: None })
    }

    fn send(&mut self) {
        for id in self.desk.ready(Instant::now()) {
            let mut buffer = std::mem::take(&mut self.spare).try_into_mut().unwrap_or_else(|_| BytesMut::new());
            buffer.resize(self.desk.works(&[id])[0].0, 7);
            buffer[..8].copy_from_slice(&now_micros().to_le_bytes());
            self.spare = buffer.freeze();
            self.desk.emit(Instant::now(), id, Payload::Bytes(self.spare.clone().into()));
            self.desk.emit(Instant::now(), id, Payload::End(Ending::default()));
        }
        self.desk.take_reports().into_iter().for_each(|report| self.station.report(report));
    }
}

impl Actor for Sender {
    type Context = Context<Self>;

    fn started(&mut self, context: &mut Context<Self>) {
        context.spawn(Pump);
    }
}

impl Linked for Sender {
    fn pump(&mut self, task: &mut TaskContext<'_>) {
        if self.timer.take_if(|timer| timer.as_mut().poll(task).is_ready()).is_some() {
            self.send();
        }
        self.sockets.drive(task, &mut self.station);
        self.desk.obey(Instant::now(), std::mem::take(&mut self.station.orders));
        if self.timer.is_none() && !self.desk.ready(Instant::now()).is_empty() {
            self.timer = Some(Box::pin(tokio::time::sleep(GAP)));
            task.waker().wake_by_ref();
        }
    }
}
