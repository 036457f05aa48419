//! `omnistage bench hop`: a stage in a child process streams tensors to an actor in this one, by the real protocol.
//!
//! Each tensor starts with the time at which its sender let go of it, on the clock that both processes share.
//! The window holds one tensor, so none queues behind another.

use std::pin::Pin;
use std::task::Context as TaskContext;
use std::time::{Duration, Instant};

use actix::{Actor, AsyncContext, Context};
use actors::{Linked, Pump};
use anyhow::{Context as _, Result, bail};
use bytes::{Bytes, BytesMut};
use clap::Args;
use plane::{
    CHUNK_OVERHEAD, Desk, Dispatcher, Hello, Job, Leg, Links, Need, Network, Payload, Policy, Profile, Sockets,
    Station, Trace, Work,
};
use rustix::time::{ClockId, clock_gettime};
use tokio::sync::oneshot;

use super::report::Percentiles;
use crate::cli::SECRET_VARIABLE;
use crate::rendezvous::Rendezvous;

/// Bytes, and how many tensors of that size.
const SIZES: [(usize, usize); 5] = [(4 << 10, 500), (64 << 10, 300), (1 << 20, 200), (4 << 20, 100), (16 << 20, 30)];
const GAP: Duration = Duration::from_millis(1);
const STAGE: &str = "sender";

#[derive(Args)]
pub struct Arguments {
    /// Use TCP on loopback, as between hosts, rather than ipc
    #[arg(long)]
    tcp: bool,
    #[arg(long, hide = true, requires = "bytes")]
    send_to: Option<String>,
    #[arg(long, hide = true)]
    bytes: Option<usize>,
}

pub fn run(arguments: Arguments) -> Result<()> {
    actix::System::with_tokio_rt(plane::runtime).block_on(async {
        if let Some((address, bytes)) = arguments.send_to.zip(arguments.bytes) {
            Sender::new(address, bytes)?.start();
            return std::future::pending().await;
        }
        for (bytes, count) in SIZES {
            let micros = Percentiles::of(measure(arguments.tcp, bytes, count).await?).context("nothing was timed")?;
            println!("{bytes} bytes: {:.0} us", micros.p50);
        }
        Ok(())
    })
}

async fn measure(tcp: bool, bytes: usize, count: usize) -> Result<Vec<f64>> {
    let rendezvous = Rendezvous::new()?;
    let endpoint = if tcp { "tcp://127.0.0.1:0".into() } else { rendezvous.endpoint() };
    let sockets = Sockets::listen(&Network::new(&rendezvous.secret)?, &endpoint, None)?;
    let arguments = ["bench", "hop", "--send-to", sockets.address(), "--bytes", &bytes.to_string()].map(String::from);
    let mut child = rendezvous.child()?.args(arguments).spawn()?;
    let (dispatcher, (sender, finished)) =
        (Dispatcher::new(links(), Policy { traces: 1, ..Policy::default() }), oneshot::channel());
    Receiver { dispatcher, sockets, bytes, count, micros: Vec::new(), finished: Some(sender) }.start();
    tokio::select! {
        micros = finished => micros?,
        status = child.wait() => bail!("the sender ended ({})", status?),
    }
}

fn links() -> Links {
    Links::new(rand::random(), Instant::now())
}

fn now_micros() -> f64 {
    let time = clock_gettime(ClockId::Monotonic);
    time.tv_sec as f64 * 1e6 + time.tv_nsec as f64 / 1e3
}

struct Receiver {
    dispatcher: Dispatcher,
    sockets: Sockets,
    bytes: usize,
    count: usize,
    micros: Vec<f64>,
    finished: Option<oneshot::Sender<Result<Vec<f64>>>>,
}

impl Receiver {
    /// Returns whether there is now something to send: the request, or credit.
    fn advance(&mut self) -> Result<bool> {
        if self.dispatcher.open_requests() == 0 && self.dispatcher.replicas().next().is_some() {
            let leg = Leg::alone(STAGE, Job::default());
            self.dispatcher.open(0, Trace::default(), Instant::now(), vec![leg]);
            return Ok(true);
        }
        let Some(ticket) = self.dispatcher.poll_readable() else { return Ok(false) };
        for (_, payload) in self.dispatcher.take(ticket)? {
            let data = payload.tensor().map(|tensor| &tensor.data).filter(|data| data.len() == self.bytes);
            let sent = data.and_then(|data| data.first_chunk()).context("a tensor came cut")?;
            self.micros.push(now_micros() - f64::from_le_bytes(*sent));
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
                Ok(true) if self.micros.len() < self.count => {}
                outcome => {
                    drop(self.finished.take().map(|finished| finished.send(outcome.map(|_| self.micros.clone()))))
                }
            }
        }
    }
}

/// A stream of tensors that each cost this much.
struct Endless(u64);

impl Work for Endless {
    fn need(&self) -> Need {
        Need::Credit(self.0)
    }

    fn feed(&mut self, _: Payload) -> Result<()> {
        bail!("the sender takes no input")
    }
}

struct Sender {
    station: Station<Endless>,
    sockets: Sockets,
    desk: Desk<Endless>,
    tensor: Bytes,
    timer: Option<Pin<Box<tokio::time::Sleep>>>,
}

impl Sender {
    fn new(receiver: String, bytes: usize) -> Result<Self> {
        let endpoint =
            if receiver.starts_with("ipc") { format!("{receiver}-sender") } else { "tcp://127.0.0.1:0".into() };
        let sockets = Sockets::listen(&Network::new(&std::env::var(SECRET_VARIABLE)?)?, &endpoint, None)?;
        let (tensor, window) = (Bytes::from(vec![7; bytes.max(8)]), CHUNK_OVERHEAD + bytes as u64);
        let hello = Hello {
            stage: STAGE.into(),
            capacity: 1,
            profile: Profile { window, ..Profile::default() },
            ..Hello::default()
        };
        let mut station = Station::new(links(), hello, Box::new(move |_| Ok(Endless(window))));
        station.join(&[receiver]);
        Ok(Self { station, sockets, desk: Desk::new(None), tensor, timer: None })
    }

    fn send(&mut self) {
        for id in self.desk.ready(Instant::now()) {
            let mut tensor = BytesMut::from(std::mem::take(&mut self.tensor));
            tensor[..8].copy_from_slice(&now_micros().to_le_bytes());
            self.tensor = tensor.freeze();
            self.desk.emit(Instant::now(), id, Payload::Bytes(self.tensor.clone().into()));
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
