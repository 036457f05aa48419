//! Bounds the connections, and what their replies hold. Idle ones make room for new ones, so a probe always gets in.

use std::any::Any;
use std::collections::BTreeMap;
use std::os::fd::{AsFd, OwnedFd};
use std::pin::Pin;
use std::rc::Rc;
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::{Context, Poll, ready};

use actix_web::HttpMessage;
use actix_web::body::{BodySize, BoxBody, MessageBody};
use actix_web::dev::{Extensions, ServiceRequest, ServiceResponse};
use actix_web::http::{ConnectionType, StatusCode};
use actix_web::middleware::Next;
use actix_web::web::Data;
use bytes::Bytes;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::ApiError;
use super::memory::Share;
use crate::gateway::Gateway;

/// A connection takes two descriptors. As many again are left for uploads, ffmpeg and the stages.
const DESCRIPTORS_EACH: u64 = 4;
/// The server copies what it is given, so it gets a whole reply in slices.
const SLICE_BYTES: usize = 64 << 10;

pub struct Connections {
    pub most: usize,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The one that has waited longest for a request comes first.
    idle: BTreeMap<u64, OwnedFd>,
    busy: usize,
    turns: u64,
}

impl Connections {
    /// Raises the process's limit of descriptors as far as it may, and keeps within that.
    pub fn new(wanted: u32) -> Arc<Self> {
        let Rlimit { maximum, .. } = getrlimit(Resource::Nofile);
        let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
        let descriptors = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        let most = (descriptors / DESCRIPTORS_EACH).min(wanted.into());
        if most < wanted.into() {
            tracing::warn!("a limit of {descriptors} open files allows {most} of the {wanted} `max_connections`");
        }
        Arc::new(Self { most: most as usize, state: Mutex::default() })
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("no holder panics")
    }

    /// The rest are for probes, and for those who are told to come back.
    fn most_busy(&self) -> usize {
        self.most - self.most / 8
    }

    pub fn accept(self: &Arc<Self>, stream: &dyn Any, data: &mut Extensions) {
        // The server's own descriptor could be closed, and its number given out again, at any time.
        let own = stream.downcast_ref::<tokio::net::TcpStream>().map(|stream| stream.as_fd().try_clone_to_owned());
        let (Some(Ok(socket)), mut state) = (own, self.state()) else { return };
        if state.idle.len() + state.busy >= self.most
            && let Some((_, oldest)) = state.idle.pop_first()
        {
            let _ = rustix::net::shutdown(oldest, rustix::net::Shutdown::Both);
        }
        data.insert(Rc::new(Connection { all: self.clone(), turn: state.rest(socket).into() }));
    }
}

impl State {
    fn rest(&mut self, socket: OwnedFd) -> u64 {
        self.turns += 1;
        self.idle.insert(self.turns, socket);
        self.turns
    }
}

struct Connection {
    all: Arc<Connections>,
    /// Its key among the idle.
    turn: std::cell::Cell<u64>,
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.all.state().idle.remove(&self.turn.get());
    }
}

/// A connection that has a request.
struct Busy(Rc<Connection>, Option<OwnedFd>);

impl Busy {
    fn begin(connection: &Rc<Connection>, is_probe: bool) -> Result<Self, ApiError> {
        let (mut state, most) = (connection.all.state(), connection.all.most_busy());
        if state.busy >= most && !is_probe {
            let message = format!("the server is at its limit of {most} open requests; try again shortly");
            return Err(ApiError::new(StatusCode::TOO_MANY_REQUESTS, "too_many_connections", message));
        }
        state.busy += 1;
        Ok(Self(connection.clone(), state.idle.remove(&connection.turn.get())))
    }
}

impl Drop for Busy {
    fn drop(&mut self) {
        let mut state = self.0.all.state();
        state.busy -= 1;
        if let Some(socket) = self.1.take() {
            self.0.turn.set(state.rest(socket));
        }
    }
}

/// A reply's body, which keeps its connection and its memory counted until the client has taken it.
pub struct Outgoing {
    body: BoxBody,
    unsent: Bytes,
    _held: Option<(Option<Busy>, Share)>,
}

impl MessageBody for Outgoing {
    type Error = <BoxBody as MessageBody>::Error;

    fn size(&self) -> BodySize {
        self.body.size()
    }

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Result<Bytes, Self::Error>>> {
        if self.unsent.is_empty() {
            match ready!(Pin::new(&mut self.body).poll_next(context)) {
                Some(Ok(bytes)) => self.unsent = bytes,
                end => return Poll::Ready(end),
            }
        }
        let length = self.unsent.len().min(SLICE_BYTES);
        Poll::Ready(Some(Ok(self.unsent.split_to(length))))
    }
}

pub async fn admit(
    gateway: Data<Gateway>,
    request: ServiceRequest,
    next: Next<impl MessageBody + 'static>,
) -> actix_web::Result<ServiceResponse<Outgoing>> {
    let count = |response: ServiceResponse, held| {
        Ok(response.map_body(|_, body| Outgoing { body, unsent: Bytes::new(), _held: held }))
    };
    let is_probe = matches!(request.path(), "/health" | "/ready" | "/metrics");
    let busy = match request.conn_data().map(|connection| Busy::begin(connection, is_probe)).transpose() {
        Ok(busy) => busy,
        Err(refusal) => {
            let mut response = request.error_response(refusal);
            response.response_mut().head_mut().set_connection_type(ConnectionType::Close);
            return count(response, None);
        }
    };
    let (request, response) = next.call(request).await?.into_parts();
    // The request's own body has been dealt with.
    request.extensions_mut().remove::<Share>();
    let ((head, body), mut share) = (response.into_parts(), Share::new(&gateway.pipeline.config));
    let body = match body.try_into_bytes() {
        Err(stream) => stream.boxed(),
        Ok(whole) => match share.grow(if is_probe { 0 } else { whole.len() }) {
            Ok(()) => whole.boxed(),
            Err(full) => return count(ServiceResponse::from_err(ApiError::from(full), request), None),
        },
    };
    count(ServiceResponse::new(request, head.set_body(body)), Some((busy, share)))
}
