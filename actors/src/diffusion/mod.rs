//! The diffusion actor.

pub mod scheduler;
