//! A process's ZeroMQ context, which opens a link only for a peer that has the deployment's secret.

use std::collections::HashSet;
use std::os::fd::BorrowedFd;
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, ensure};
use rustix::net::AddressFamily;
use rustix::net::sockopt::{set_socket_send_buffer_size, socket_domain};
use subtle::ConstantTimeEq;

use crate::LinkId;
use crate::home::at_home;
use crate::wire::MAX_FRAME_BYTES;

/// PLAIN carries a password's length in one byte.
const SECRET_BYTES: std::ops::RangeInclusive<usize> = 16..=255;
const IPC_BUFFER_BYTES: usize = 512 << 10;

#[derive(Clone)]
pub struct Network {
    context: zmq::Context,
    secret: Arc<str>,
    /// The addresses of this process's own nodes, which it reaches without the kernel.
    local: Arc<Mutex<HashSet<String>>>,
}

impl Network {
    pub fn new(secret: &str) -> Result<Self> {
        let (least, most) = SECRET_BYTES.into_inner();
        ensure!(
            SECRET_BYTES.contains(&secret.len()),
            "the secret must have {least} to {most} bytes, and has {}",
            secret.len()
        );
        let network = Self { context: zmq::Context::new(), secret: secret.into(), local: Arc::default() };
        // The first socket starts libzmq's threads.
        let requests = at_home(|| network.context.socket(zmq::REP))?;
        requests.bind("inproc://zeromq.zap.01")?;
        let secret = network.secret.clone();
        std::thread::Builder::new().name("authenticator".into()).spawn(move || authenticate(&requests, &secret))?;
        Ok(network)
    }

    fn socket(&self, kind: zmq::SocketType) -> Result<zmq::Socket> {
        let socket = self.context.socket(kind)?;
        socket.set_linger(0)?;
        socket.set_maxmsgsize(MAX_FRAME_BYTES as i64)?;
        // Marks count messages. Link credit bounds the bytes, so a send never has to wait.
        socket.set_sndhwm(0)?;
        socket.set_rcvhwm(0)?;
        Ok(socket)
    }

    /// Binds `endpoint`, and returns the address for peers: the bound one, or the same port on `advertised_host`.
    pub(crate) fn listen(&self, endpoint: &str, advertised_host: Option<&str>) -> Result<(zmq::Socket, String)> {
        let socket = self.socket(zmq::ROUTER)?;
        socket.set_ipv6(endpoint.contains('['))?;
        socket.set_plain_server(true)?;
        socket.set_zap_domain("omnistage")?;
        socket.set_router_mandatory(true)?;
        socket.set_router_handover(true)?;
        socket.bind(endpoint).with_context(|| format!("cannot listen on {endpoint}"))?;
        let bound = socket.get_last_endpoint()?.ok().context("the bound address is not UTF-8")?;
        let address = match (advertised_host, bound.rsplit_once(':')) {
            (Some(host), Some((_, port))) => format!("tcp://{host}:{port}"),
            _ => bound,
        };
        socket.bind(&format!("inproc://{address}"))?;
        self.local.lock().expect("no holder panics").insert(address.clone());
        Ok((socket, address))
    }

    /// libzmq drops a peer that offers no secret, or too large a frame, by itself, and tells only a monitor.
    pub(crate) fn monitor(&self, listener: &zmq::Socket, address: &str) -> Result<zmq::Socket> {
        use zmq::SocketEvent::{DISCONNECTED, HANDSHAKE_FAILED_NO_DETAIL, HANDSHAKE_FAILED_PROTOCOL};
        let (monitor, endpoint) = (self.socket(zmq::PAIR)?, format!("inproc://monitor-{address}"));
        listener.monitor(
            &endpoint,
            DISCONNECTED as i32 | HANDSHAKE_FAILED_NO_DETAIL as i32 | HANDSHAKE_FAILED_PROTOCOL as i32,
        )?;
        monitor.connect(&endpoint)?;
        Ok(monitor)
    }

    pub(crate) fn dial(&self, link: LinkId, address: &str) -> Result<zmq::Socket> {
        let socket = self.socket(zmq::DEALER)?;
        socket.set_ipv6(address.contains('['))?;
        socket.set_identity(&routing_id(link))?;
        socket.set_plain_username(Some("omnistage"))?;
        socket.set_plain_password(Some(&self.secret))?;
        socket.set_reconnect_ivl(25)?;
        let local = self.local.lock().expect("no holder panics").contains(address);
        let endpoint = if local { format!("inproc://{address}") } else { address.into() };
        socket.connect(&endpoint).with_context(|| format!("cannot dial {address}"))?;
        Ok(socket)
    }
}

/// With the default buffer, the two ends of an ipc link take turns copying a large tensor. libzmq sizes only TCP's,
/// but a message tells which descriptor it came through.
pub(crate) fn widen_ipc(received: &mut zmq::Message) {
    let Some(descriptor) = received.gets("__fd").and_then(|number| number.parse().ok()) else { return };
    // SAFETY: libzmq may have closed it since. Then these calls fail, or enlarge another local socket's buffer.
    let socket = unsafe { BorrowedFd::borrow_raw(descriptor) };
    if socket_domain(socket) == Ok(AddressFamily::UNIX) {
        let _ = set_socket_send_buffer_size(socket, IPC_BUFFER_BYTES);
    }
}

/// libzmq keeps the ids that start with a zero byte for itself.
pub(crate) fn routing_id(link: LinkId) -> Vec<u8> {
    [b"L".as_slice(), &link.0.to_le_bytes()].concat()
}

pub(crate) fn link_of(routing_id: &[u8]) -> Option<LinkId> {
    Some(LinkId(u64::from_le_bytes(routing_id.strip_prefix(b"L")?.try_into().ok()?)))
}

/// Answers libzmq's authentication requests (ZAP, RFC 27).
fn authenticate(requests: &zmq::Socket, secret: &str) {
    loop {
        let request = match requests.recv_multipart(0) {
            Ok(request) => request,
            Err(zmq::Error::EINTR) => continue,
            Err(_) => return,
        };
        let field = |index: usize| request.get(index).map_or(&[][..], Vec::as_slice);
        let (version, id, address, password) = (field(0), field(1), field(3), field(7));
        let admitted = bool::from(password.ct_eq(secret.as_bytes()));
        if !admitted {
            tracing::warn!("turned away a peer at {:?}: its secret is wrong", String::from_utf8_lossy(address));
        }
        let status: &[u8] = if admitted { b"200" } else { b"400" };
        if requests.send_multipart([version, id, status, b"", b"", b""], 0).is_err() {
            return;
        }
    }
}
