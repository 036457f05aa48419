//! Drives a [`Node`] over ZeroMQ, on the thread of the actor that owns it.
//!
//! A thread of its own would cost two more wake-ups a hop, which is most of what a small message takes.

use std::collections::HashMap;
use std::ffi::c_void;
use std::os::fd::RawFd;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use anyhow::Result;
use bytes::Bytes;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::time::{Interval, MissedTickBehavior};

use crate::network::{link_of, routing_id, widen_ipc};
use crate::wire::MAX_FRAME_BYTES;
use crate::{Effect, LinkId, Network, Node, Packet, TICK};

/// Below this, a copy is cheaper than lending the buffer to libzmq.
const COPY_LIMIT: usize = 16 << 10;
/// A peer that is turned away dials again many times a second.
const WARN_EVERY: Duration = Duration::from_secs(1);

struct Watched {
    /// Declared first, so that it leaves the reactor before the socket closes.
    signal: AsyncFd<RawFd>,
    socket: zmq::Socket,
    /// libzmq's descriptor signals only edges, and any call on the socket may swallow one.
    touched: bool,
    has_heard: bool,
}

pub struct Sockets {
    network: Network,
    listener: Watched,
    /// Declared after the listener, which must not outlive it.
    monitor: zmq::Socket,
    last_warning: Option<Instant>,
    address: String,
    dialled: HashMap<LinkId, Watched>,
    ticks: Interval,
}

impl Sockets {
    /// Call on a tokio runtime. Peers are told `advertised_host` in place of the bound one.
    pub fn listen(network: &Network, endpoint: &str, advertised_host: Option<&str>) -> Result<Self> {
        let (listener, address) = network.listen(endpoint, advertised_host)?;
        let mut ticks = tokio::time::interval(TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        Ok(Self {
            network: network.clone(),
            monitor: network.monitor(&listener, &address)?,
            last_warning: None,
            listener: Watched::new(listener)?,
            address,
            dialled: HashMap::new(),
            ticks,
        })
    }

    pub fn address(&self) -> &str {
        &self.address
    }

    /// Does all the I/O that can be done now, and has `cx` woken when there is more. Returns whether a tick passed.
    pub fn drive(&mut self, cx: &mut Context<'_>, node: &mut impl Node) -> bool {
        self.exchange(cx, node);
        // Reading comes first, so that a delay on this side does not look like the peers' silence.
        let mut ticked = false;
        while self.ticks.poll_tick(cx).is_ready() {
            let now = Instant::now();
            node.links().tick(now);
            node.tick(now);
            self.exchange(cx, node);
            self.log_lost_peers(now);
            ticked = true;
        }
        ticked
    }

    fn log_lost_peers(&mut self, now: Instant) {
        let mut strangers = 0;
        while let Ok(event) = self.monitor.recv_multipart(zmq::DONTWAIT) {
            if event[0].starts_with(&zmq::SocketEvent::DISCONNECTED.to_raw().to_ne_bytes()) {
                // libzmq does not say which, and peers leave all the time.
                tracing::debug!("a peer of {} has left, or sent a frame of over {MAX_FRAME_BYTES} bytes", self.address);
            } else {
                strangers += 1;
            }
        }
        if strangers > 0 && self.last_warning.is_none_or(|last| now - last >= WARN_EVERY) {
            tracing::warn!("turned away a peer of {}: it offered no secret, or does not speak ZeroMQ", self.address);
            self.last_warning = Some(now);
        }
    }

    fn exchange(&mut self, cx: &mut Context<'_>, node: &mut impl Node) {
        loop {
            while let Some(effect) = node.poll() {
                if let Err((link, error)) = self.apply(effect) {
                    node.links().sever(link, error);
                }
            }
            let mut received = false;
            let dialled = self.dialled.iter_mut().map(|(&link, watched)| (Some(link), watched));
            for (link, watched) in dialled.chain([(None, &mut self.listener)]) {
                while let Some(mut frames) = watched.receive(cx) {
                    received = true;
                    // A producer dials its consumer, so a dialled socket is the one that sends tensors.
                    if link.is_some() && !std::mem::replace(&mut watched.has_heard, true) {
                        widen_ipc(&mut frames[0]);
                    }
                    match packet(link, frames) {
                        Some((link, packet)) => node.links().receive(Instant::now(), link, packet),
                        None => tracing::warn!("dropped a message whose frames are not those of a packet"),
                    }
                }
            }
            if !received {
                return;
            }
        }
    }

    fn apply(&mut self, effect: Effect) -> Result<(), (LinkId, String)> {
        match effect {
            Effect::Dial { link, address } => {
                let watched = self.network.dial(link, &address).and_then(Watched::new);
                self.dialled.insert(link, watched.map_err(|error| (link, format!("{error:#}")))?);
            }
            Effect::Transmit { link, packet } => {
                let (watched, envelope) = match self.dialled.get_mut(&link) {
                    Some(watched) => (watched, None),
                    None => (&mut self.listener, Some(routing_id(link).into())),
                };
                watched.send(envelope.into_iter().chain([packet.header]).chain(packet.data)).map_err(|error| {
                    match error {
                        zmq::Error::EHOSTUNREACH | zmq::Error::EAGAIN => (link, "the connection closed".into()),
                        error => (link, error.to_string()),
                    }
                })?;
            }
            Effect::Close { link } => drop(self.dialled.remove(&link)),
        }
        Ok(())
    }
}

/// The listener's messages start with their link's id.
fn packet(link: Option<LinkId>, frames: Vec<zmq::Message>) -> Option<(LinkId, Packet)> {
    let mut frames = frames.into_iter();
    let link = link.or_else(|| link_of(&frames.next()?))?;
    let mut frames = frames.map(|frame| Bytes::from_owner(Frame(frame)));
    let packet = Packet { header: frames.next()?, data: frames.next() };
    frames.next().is_none().then_some((link, packet))
}

struct Frame(zmq::Message);

impl AsRef<[u8]> for Frame {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl Watched {
    fn new(socket: zmq::Socket) -> Result<Self> {
        // SAFETY: the descriptor lives as long as the socket, which is dropped after `signal`.
        let signal = unsafe { AsyncFd::register_with_interest(socket.get_fd()?, Interest::READABLE) };
        Ok(Self { signal: signal.map_err(std::io::Error::from)?, socket, touched: true, has_heard: false })
    }

    fn receive(&mut self, cx: &mut Context<'_>) -> Option<Vec<zmq::Message>> {
        while let Poll::Ready(Ok(mut signal)) = self.signal.poll_read_ready(cx) {
            signal.clear_ready();
            self.touched = true;
        }
        let mut frames: Vec<zmq::Message> = Vec::new();
        while self.touched && frames.last().is_none_or(zmq::Message::get_more) {
            match self.socket.recv_msg(zmq::DONTWAIT) {
                Ok(frame) => frames.push(frame),
                Err(zmq::Error::EINTR) => {}
                Err(_) => self.touched = false,
            }
        }
        self.touched.then_some(frames)
    }

    fn send(&mut self, frames: impl Iterator<Item = Bytes>) -> zmq::Result<()> {
        self.touched = true;
        let mut frames = frames.peekable();
        while let Some(frame) = frames.next() {
            let flags = zmq::DONTWAIT | if frames.peek().is_some() { zmq::SNDMORE } else { 0 };
            while let Err(error) = self.send_frame(&frame, flags) {
                if error != zmq::Error::EINTR {
                    return Err(error);
                }
            }
        }
        Ok(())
    }

    /// The `zmq` crate copies every buffer but a `Vec` that it owns, and a fragment is a slice of a shared one.
    fn send_frame(&mut self, frame: &Bytes, flags: i32) -> zmq::Result<()> {
        unsafe extern "C" fn give_back(_data: *mut c_void, owner: *mut c_void) {
            // SAFETY: `owner` is the box made below, and libzmq calls this once.
            drop(unsafe { Box::from_raw(owner.cast::<Bytes>()) });
        }
        if frame.len() < COPY_LIMIT {
            return self.socket.send(&frame[..], flags);
        }
        let mut message = zmq_sys::zmq_msg_t::default();
        let owner = Box::into_raw(Box::new(frame.clone())).cast();
        // SAFETY: `owner` keeps the bytes alive until libzmq, which only reads them, calls `give_back`.
        // A message that was not sent is still ours, and closing it makes that call.
        unsafe {
            zmq_sys::zmq_msg_init_data(
                &mut message,
                frame.as_ptr().cast_mut().cast(),
                frame.len(),
                Some(give_back),
                owner,
            );
            if zmq_sys::zmq_msg_send(&mut message, self.socket.as_mut_ptr(), flags) < 0 {
                let error = zmq::Error::from_raw(zmq_sys::zmq_errno());
                zmq_sys::zmq_msg_close(&mut message);
                return Err(error);
            }
        }
        Ok(())
    }
}
