//! Against diffusers' answers for tiny checkpoints, and against the published configs and indexes.

use std::collections::{BTreeSet, HashMap};

use compute::{Checkpoint, Placement, Precision};
use serde_json::Value;
use tch::{Device, Kind, Tensor};

use super::testing::{Pipeline, distance};
use super::transformer::Transformer;
use super::{Config, Denoiser, Options, Size, TextEncoder, Vae};
use crate::Spec;
use crate::files::{read_json, reference};
use crate::video::Consumers;

fn matches_diffusers(set: &str, placement: Placement) {
    let Some(folder) = reference(&format!("fixtures/{set}")) else { return };
    let pipeline = Pipeline::load(&folder.join("model"), false, placement);
    let cases: Vec<Value> = read_json(&folder.join("cases.json")).unwrap();
    let (mut worst_level, mut worst_velocity) = (0f64, None::<f64>);
    for case in &cases {
        let (name, request) = (&case["name"], &case["request"]);
        let file = folder.join(case["expect"]["tensors"].as_str().unwrap());
        let expected: HashMap<_, _> = Tensor::read_safetensors(file).unwrap().into_iter().collect();
        let options: Options = serde_json::from_value(request.clone()).unwrap();
        let prompts = ["prompt", "negative_prompt"].map(|field| request[field].as_str().unwrap());
        let mut denoising = pipeline.begin(&options, prompts);
        // Only a freshly generated set has the first step's predictions.
        if expected.contains_key("noise_pred") {
            let velocities = pipeline.denoiser.predict(&mut [&mut denoising]).remove(0);
            for (velocity, key) in velocities.iter().zip(["noise_pred", "negative_noise_pred"]) {
                let error = distance(velocity, &expected[key]);
                assert!(error <= 8e-5, "{name}: `{key}` is off by {error:e}");
                worst_velocity = Some(worst_velocity.unwrap_or(0.0).max(error));
            }
        }
        let error = distance(&Tensor::cat(&pipeline.decode(&pipeline.finish(denoising)), 0), &expected["frames"]);
        assert!(error <= 1.0, "{name}: the frames are off by {error}");
        worst_level = worst_level.max(error);
    }
    assert!(!cases.is_empty());
    println!("{set}: {} cases, frames within {worst_level}, first predictions within {worst_velocity:?}", cases.len());
}

#[test]
fn a_model_like_2_1_matches_diffusers() {
    matches_diffusers("wan-a", Placement::CPU);
}

#[test]
fn a_model_like_5b_matches_diffusers() {
    matches_diffusers("wan-b", Placement::CPU);
}

#[test]
fn a_model_like_a14b_matches_diffusers() {
    matches_diffusers("wan-c", Placement::CPU);
}

#[test]
#[ignore = "needs a GPU"]
fn cuda_in_f32_matches_diffusers() {
    let placement = Placement::new(Device::Cuda(0), Some(false)).unwrap();
    placement.claim_thread(1).unwrap();
    ["wan-a", "wan-b", "wan-c"].into_iter().for_each(|set| matches_diffusers(set, placement));
}

/// `benches/wan_reference.py` writes the set.
#[test]
#[ignore = "needs a GPU"]
fn at_the_published_size_bf16_is_as_close_to_f32_as_in_diffusers() {
    let placement = Placement::new(Device::Cuda(0), Some(true)).unwrap();
    placement.claim_thread(1).unwrap();
    let Some(path) = reference("fixtures/wan-published") else { return };
    let cases: HashMap<_, _> = Tensor::read_safetensors(path.join("cases.safetensors")).unwrap().into_iter().collect();
    let (config, spec) =
        (Config::read(&path).unwrap(), Spec { path, placement, random_weights: false, cache_tokens: 0 });
    let error = |part: &str, result: &Tensor| {
        let exact = &cases[&format!("{part} f32")];
        ((result.to(Device::Cpu) - exact).norm() / exact.norm()).double_value(&[])
    };

    let transformer = Denoiser::load(&spec, &config).unwrap().transformers.remove(0);
    let (latents, text) =
        (cases["latents"].to(placement.device), transformer.read(&placement.activation(&cases["text"])));
    let timestep = Tensor::from_slice(&[500f32]).to(placement.device);
    let [velocity, in_fp8] = [Precision::Full, Precision::Fp8]
        .map(|precision| transformer.forward(&latents, &timestep, &[&text], precision));
    println!("transformer in fp8: off by {:.2e}", error("transformer", &in_fp8));

    let vae = Vae::load(&spec, &config).unwrap();
    let mut decoding = vae.begin(&latents.get(0).narrow(1, 0, 3)).unwrap();
    let frames = [(); 3].map(|()| vae.step(&mut decoding).unwrap().prepare(false, Consumers::default(), || ()));
    let frames = Tensor::cat(&frames.map(|prepared| prepared.unwrap().0.into_parts().1), 2);

    for (part, result) in [("transformer", velocity), ("vae", frames)] {
        let (ours, theirs) = (error(part, &result), error(part, &cases[&format!("{part} bf16")]));
        println!("{part} in bf16: off by {ours:.2e}, and in diffusers by {theirs:.2e}");
        assert!(ours <= theirs);
    }
}

#[test]
fn at_the_published_sizes_the_names_are_those_of_the_indexes() {
    let Some(folder) = reference("reference/wan") else { return };
    let config = |model: &str| Config::read(&folder.join(format!("published/{model}-Diffusers"))).unwrap();
    // The text encoder of 5B is stored in bf16, and the rest in f32.
    for (model, short, text_bytes) in [("Wan2.1-T2V-1.3B", "1.3B", 4), ("Wan2.2-TI2V-5B", "5B", 2)] {
        let (config, [text, transformer]) = (config(model), [(); 2].map(|()| Checkpoint::hollow()));
        TextEncoder::new(&config.text, &text.root()).unwrap();
        Transformer::new(&config.transformers[0], &transformer.root()).unwrap();
        Vae::new(&config.vae, &Checkpoint::hollow().root()).unwrap();
        for (part, asked, bytes) in
            [("text_encoder", text.asked(), text_bytes), ("transformer", transformer.asked(), 4)]
        {
            let index: Value = read_json(&folder.join(format!("indexes/{short}.{part}.json"))).unwrap();
            let listed: BTreeSet<_> = index["weight_map"].as_object().unwrap().keys().collect();
            assert_eq!(asked.keys().collect::<BTreeSet<_>>(), listed);
            let values: i64 = asked.values().map(|shape| shape.iter().product::<i64>()).sum();
            assert_eq!(index["metadata"]["total_size"], values * bytes, "{short} {part}");
        }
    }
    assert_eq!(config("Wan2.2-T2V-A14B").transformers.len(), 2);
}

#[test]
fn at_the_published_sizes_the_decoders_state_is_as_large_as_in_diffusers() {
    let Some(folder) = reference("reference/wan/published") else { return };
    for (model, size, gigabytes) in [
        ("Wan2.1-T2V-1.3B", Size { width: 832, height: 480, frames: 81 }, "3.8"),
        ("Wan2.2-TI2V-5B", Size { width: 1280, height: 704, frames: 121 }, "6.4"),
    ] {
        let config = Config::read(&folder.join(format!("{model}-Diffusers"))).unwrap();
        let [_, _, height, width] = config.latent_shape(size);
        assert_eq!(format!("{:.1}", (4 * config.vae.footprint().0 * height * width) as f64 / 1e9), gigabytes);
        println!("{model}: {} bytes to decode in bf16", config.decode_bytes(size, Kind::BFloat16));
    }
}
