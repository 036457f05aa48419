//! The actors, and the one runtime that hosts them.
//!
//! What sets a thinker, a talker and a decoder apart is their model. An autoregressive one runs on the engine, a
//! diffusion model on the step scheduler, and any other as a stream.
//! The materializer is a stream whose model is a codec.

pub mod diffusion;
mod engine;
mod frames;
mod materializer;
mod runtime;
mod streamer;

pub use runtime::{Linked, Pump, StageSettings, WorkerSettings, run_worker};
