//! The fuzz targets. A parser that is private to its crate is compiled here again, beside its properties.
#![no_main]
#![allow(dead_code, unused_imports)]

use std::sync::LazyLock;

mod fuzzing;

#[path = "../../crates/models/src/breaks.rs"]
mod breaks;
#[path = "../../crates/models/src/chat/calls.rs"]
mod calls;
#[path = "../../crates/models/src/chat/calls_properties.rs"]
mod calls_properties;
#[path = "../../crates/plane/tests/simulation/damage.rs"]
mod damage;
#[path = "../../crates/models/src/piper/onnx.rs"]
mod onnx;
#[path = "../../crates/models/src/piper/onnx_properties.rs"]
mod onnx_properties;
#[path = "../../crates/media/src/decode/pcm16.rs"]
mod pcm16;
#[path = "../../crates/media/src/decode/pcm16_properties.rs"]
mod pcm16_properties;
#[path = "../../crates/compute/src/pickle.rs"]
mod pickle;
#[path = "../../crates/compute/src/pickle_properties.rs"]
mod pickle_properties;
#[path = "../../crates/media/src/resampler.rs"]
mod resampler;
#[path = "../../crates/models/src/chat/schema.rs"]
mod schema;
#[path = "../../crates/plane/tests/simulation/stages.rs"]
mod stages;
#[path = "../../crates/models/src/piper/text/mod.rs"]
mod text;
#[path = "../../crates/models/src/piper/text/properties.rs"]
mod text_properties;
#[path = "../../crates/plane/tests/simulation/world.rs"]
mod world;

use text::{Phonemizer, Phrase, Splitter};
type Output = plane::Payload<tch::Tensor>;

static TARGET: LazyLock<fuzzing::Target> = LazyLock::new(|| match &*variable("FUZZ_TARGET") {
    "frames" => damage::FRAMES,
    "protocol" => damage::PROTOCOL,
    "pickle" => pickle_properties::TARGET,
    "onnx" => onnx_properties::TARGET,
    "text" => text_properties::TARGET,
    "calls" => calls_properties::TARGET,
    "wav" => pcm16_properties::TARGET,
    _ => panic!("the targets are frames, protocol, pickle, onnx, text, calls and wav"),
});

fn variable(name: &str) -> String {
    std::env::var(name).expect("fuzz/run sets it")
}

fn write_seeds() {
    let (seeds, corpus) = ((TARGET.seeds)(), variable("FUZZ_CORPUS"));
    std::fs::create_dir_all(&corpus).unwrap();
    (0..).zip(seeds).for_each(|(index, seed)| std::fs::write(format!("{corpus}/seed-{index}"), seed).unwrap());
}

libfuzzer_sys::fuzz_target!(init: write_seeds(), |input: &[u8]| (TARGET.check)(input));
