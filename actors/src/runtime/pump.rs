//! Lets an actor drive its own sockets.

use std::pin::Pin;
use std::task::{Context as TaskContext, Poll};

use actix::{Actor, ActorFuture, Context};

pub trait Linked: Actor<Context = Context<Self>> {
    /// Called whenever the actor wakes, after its mailbox is handled.
    fn pump(&mut self, task: &mut TaskContext<'_>);
}

/// Spawn it when the actor starts.
pub struct Pump;

impl<A: Linked> ActorFuture<A> for Pump {
    type Output = ();

    fn poll(self: Pin<&mut Self>, actor: &mut A, _: &mut A::Context, task: &mut TaskContext<'_>) -> Poll<()> {
        actor.pump(task);
        Poll::Pending
    }
}
