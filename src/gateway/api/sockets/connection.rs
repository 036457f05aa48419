//! A socket's I/O and its limits. Output is pulled from the stages only as fast as the client takes it.

use std::future::poll_fn;
use std::sync::Weak;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::task::Poll;
use std::time::{Duration, Instant};

use actix_web::http::StatusCode;
use actix_web::web::{self, Data};
use actix_web::{HttpRequest, HttpResponse};
use actix_ws::{AggregatedMessage, AggregatedMessageStream, CloseCode, Message, ProtocolError, Session};
use futures_util::StreamExt;
use futures_util::stream::{self, LocalBoxStream};
use metrics::gauge;
use plane::Fault;

use super::{Ask, Machine, Output, Ticket, refusal};
use crate::gateway::api::ApiError;
use crate::gateway::api::body::LIGHT_BYTES;
use crate::gateway::{Event, Gateway, Origin};

const TICK: Duration = Duration::from_millis(100);
/// While this much waits for a client, its own messages are not read either.
const MAX_UNSENT_BYTES: usize = 8 << 20;

static OPEN: AtomicU32 = AtomicU32::new(0);

/// One of the `max_sockets`.
struct Place;

impl Place {
    fn take(most: u32) -> Result<Self, ApiError> {
        OPEN.fetch_update(Relaxed, Relaxed, |open| (open < most).then_some(open + 1)).map_err(|_| {
            let message = format!("the server is at its limit of {most} sockets; try again shortly");
            ApiError::new(StatusCode::TOO_MANY_REQUESTS, "too_many_sockets", message)
        })?;
        gauge!("omnistage_open_sockets").increment(1);
        Ok(Self)
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        OPEN.fetch_sub(1, Relaxed);
        gauge!("omnistage_open_sockets").decrement(1);
    }
}

pub fn accept<M: Machine>(
    gateway: Data<Gateway>,
    request: &HttpRequest,
    body: web::Payload,
    machine: M,
) -> Result<HttpResponse, ApiError> {
    if gateway.is_draining() {
        return Err(Fault::shutting_down().into());
    }
    let (response, session, messages) = actix_ws::handle_with_protocols(request, body, &["realtime"])
        .map_err(|error| refusal("not_a_socket", format!("this path takes a WebSocket: {error}")))?;
    let place = Place::take(gateway.pipeline.config.max_sockets.get())?;
    let limit = M::MAX_MESSAGE_BYTES;
    let messages = messages.max_frame_size(limit).aggregate_continuations().max_continuation_size(limit);
    actix::spawn(async move {
        let _place = place;
        serve(gateway, session, messages, Box::new(machine)).await
    });
    Ok(response)
}

/// Returning drops the requests, which frees every stage.
async fn serve<M: Machine>(
    gateway: Data<Gateway>,
    mut session: Session,
    mut messages: AggregatedMessageStream,
    mut machine: Box<M>,
) -> Option<()> {
    let idle_limit = Duration::from_secs(gateway.pipeline.config.socket_idle_seconds.get().into());
    let (mut requests, mut ticks) = (Requests::default(), tokio::time::interval(TICK));
    let (mut active, mut closing, mut overflowed) = (Instant::now(), false, false);
    loop {
        let (is_behind, outbox) = (machine.is_behind(), machine.outbox());
        requests.0.extend(outbox.asks.drain(..).filter_map(|(ticket, ask)| open(&gateway, ticket, ask)));
        requests.0.retain(|(ticket, _)| ticket.strong_count() > 0 && !closing);
        let mut farewell = None;
        tokio::select! {
            biased;
            is_open = send(&mut session, outbox.front()), if outbox.front().is_some() => {
                is_open.then(|| outbox.pop())?;
            }
            message = messages.recv(), if !closing && !is_behind && outbox.bytes() < MAX_UNSENT_BYTES => {
                active = Instant::now();
                // The rest of a long frame is skipped, but a length that cannot be would fail for ever.
                let again = std::mem::replace(&mut overflowed, matches!(message, Some(Err(_))));
                match message? {
                    Ok(AggregatedMessage::Text(text)) => machine = receive(&gateway, machine, text).await?,
                    Ok(AggregatedMessage::Binary(_)) => {
                        machine.complain(refusal("invalid_json", "a message must be JSON text, not binary".into()));
                    }
                    Ok(AggregatedMessage::Ping(bytes)) => outbox.push(Message::Pong(bytes)),
                    Ok(AggregatedMessage::Pong(_)) => {}
                    Ok(AggregatedMessage::Close(reason)) => {
                        drop(requests);
                        return session.close(reason).await.ok();
                    }
                    Err(ProtocolError::Overflow) if !again => {
                        let message = format!("a message is over the limit of {} bytes", M::MAX_MESSAGE_BYTES);
                        machine.complain(refusal("message_too_large", message));
                    }
                    Err(error) => farewell = Some((refusal("invalid_frame", error.to_string()), CloseCode::Protocol)),
                }
            }
            _ = ticks.tick(), if !closing => {
                machine.tick(Instant::now());
                if !requests.0.is_empty() {
                    active = Instant::now();
                } else if gateway.is_draining() {
                    farewell = Some((Fault::shutting_down().into(), CloseCode::Away));
                } else if active.elapsed() > idle_limit {
                    let message = format!("the socket was idle for {} s", idle_limit.as_secs());
                    farewell = Some((refusal("session_expired", message), CloseCode::Normal));
                }
            }
            (ticket, output) = requests.next(), if outbox.front().is_none() => {
                machine.output(Instant::now(), &ticket, output);
            }
        }
        if let Some((error, code)) = farewell {
            machine.complain(error);
            machine.outbox().push(Message::Close(Some(code.into())));
            closing = true;
        }
    }
}

/// Whether the socket is still open. Dropped before it resolves, it has sent nothing.
async fn send(session: &mut Session, message: Option<&Message>) -> bool {
    match message {
        Some(Message::Text(text)) => session.text(text.clone()).await.is_ok(),
        Some(Message::Binary(bytes)) => session.binary(bytes.clone()).await.is_ok(),
        Some(Message::Pong(bytes)) => session.pong(bytes).await.is_ok(),
        Some(Message::Close(reason)) => session.clone().close(reason.clone()).await.is_ok_and(|()| false),
        _ => true,
    }
}

async fn receive<M: Machine>(
    gateway: &Data<Gateway>,
    mut machine: Box<M>,
    text: impl AsRef<str> + Send + 'static,
) -> Option<Box<M>> {
    let is_light = text.as_ref().len() <= LIGHT_BYTES;
    let work = move || (machine.receive(Instant::now(), text.as_ref()), machine);
    let (trials, mut machine) = if is_light { work() } else { web::block(work).await.ok()? };
    if !trials.is_empty() {
        let verdict = check(gateway, trials).await;
        machine.checked(Instant::now(), verdict);
    }
    Some(machine)
}

pub async fn check(gateway: &Data<Gateway>, trials: Vec<impl Ask>) -> Result<(), ApiError> {
    for trial in trials {
        trial.itinerary(gateway).await?;
    }
    Ok(())
}

type Request = (Weak<Origin>, LocalBoxStream<'static, Output>);

/// A stream keeps its place while the socket does other things, which a call of `Reply::next` would not.
fn open(gateway: &Data<Gateway>, ticket: Weak<Origin>, ask: impl Ask) -> Option<Request> {
    let (gateway, origin) = (gateway.clone(), *ticket.upgrade()?);
    let opening = async move { Ok::<_, ApiError>(gateway.open(origin, ask.itinerary(&gateway).await?).await?) };
    let outputs = stream::once(opening).flat_map(|opened| {
        stream::unfold(Some(opened), async |state| match state? {
            Err(error) => Some((Err(error), None)),
            Ok(mut reply) => {
                let output = reply.next().await.map_err(ApiError::from);
                let goes_on = output.as_ref().is_ok_and(|events| !matches!(events.last(), Some(Event::Done(_))));
                Some((output, goes_on.then_some(Ok(reply))))
            }
        })
    });
    Some((ticket, outputs.boxed_local()))
}

#[derive(Default)]
struct Requests(Vec<Request>);

impl Requests {
    async fn next(&mut self) -> (Ticket, Output) {
        poll_fn(|context| {
            let mut ready = None;
            // A request that has ended must not keep its socket from being idle.
            self.0.retain_mut(|(ticket, outputs)| match ready.is_none().then(|| outputs.poll_next_unpin(context)) {
                Some(Poll::Ready(None)) => false,
                Some(Poll::Ready(output)) => {
                    ready = ticket.upgrade().zip(output);
                    true
                }
                _ => true,
            });
            ready.map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }
}
