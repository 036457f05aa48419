//! On tiny models with random weights.

use compute::{Noise, Placement, Precision};
use serde_json::{Value, json};
use tch::{Device, Kind, Tensor};
use tempfile::TempDir;

use super::testing::{Disk, Pipeline, distance};
use super::{Config, Options, Plan, Size, TEXT_ROWS, gather};

const PROMPTS: [&str; 2] = ["a heron lands", "blur"];

/// Config files alone. `newer` gives two transformers and the 2.2 decoder.
fn files(newer: bool) -> TempDir {
    let transformer = json!({
        "num_attention_heads": 2, "attention_head_dim": 16, "ffn_dim": 24, "freq_dim": 8, "text_dim": 16,
        "in_channels": 4, "num_layers": 2, "rope_max_seq_len": 16, "eps": 1e-6,
    });
    let text = json!({
        "vocab_size": 100, "eos_token_id": 1, "d_model": 16, "d_kv": 8, "d_ff": 24, "num_heads": 2, "num_layers": 1,
        "relative_attention_num_buckets": 8, "relative_attention_max_distance": 20, "layer_norm_epsilon": 1e-6,
    });
    let vae = json!({
        "z_dim": 4, "base_dim": 4, "dim_mult": [1, 2, 4, 4], "num_res_blocks": 1, "is_residual": newer,
        "temperal_downsample": [false, true, true], "latents_mean": [0, 1, 0, -1], "latents_std": [1, 2, 1, 0.5],
        "patch_size": newer.then_some(2),
    });
    let folder = TempDir::new().unwrap();
    for (name, file) in [
        ("model_index.json", &json!({"boundary_ratio": newer.then_some(0.8)})),
        ("scheduler/scheduler_config.json", &json!({"flow_shift": 3.0})),
        ("text_encoder/config.json", &text),
        ("transformer/config.json", &transformer),
        ("transformer_2/config.json", &transformer),
        ("vae/config.json", &vae),
    ] {
        let path = folder.path().join(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, file.to_string()).unwrap();
    }
    folder
}

fn tiny(newer: bool) -> Pipeline {
    Pipeline::load(files(newer).path(), true, Placement::CPU)
}

fn options(changes: Value) -> Options {
    let mut all = json!({"width": 64, "height": 32, "num_frames": 9, "num_inference_steps": 6, "seed": 3});
    all.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    serde_json::from_value(all).unwrap()
}

fn plan(newer: bool, changes: Value) -> Result<Plan, plane::Fault> {
    Config::read(files(newer).path()).unwrap().plan(&options(changes))
}

/// Every step that may be skipped is.
fn eager(steps: u32) -> Value {
    json!({"preset": "fast", "cache_threshold": 1000, "num_inference_steps": steps})
}

#[test]
fn a_request_resumed_at_any_step_ends_with_the_same_bits() {
    let pipeline = tiny(true);
    for options in [json!({"guidance_scale_2": 2.0}), eager(10)].map(options) {
        let (whole, mut request) =
            (pipeline.finish(pipeline.begin(&options, PROMPTS)), pipeline.begin(&options, PROMPTS));
        assert_eq!([0, 5].map(|step| request.plan().transformer_at(step)), [0, 1]);
        while !request.is_done() {
            let (plan, step, saved) = (request.plan().clone(), request.step_index(), request.save());
            let skipped = request.skipped_steps();
            pipeline.denoiser.step(&mut [&mut request]).unwrap();
            let sent = crate::wire::Outgoing::start(saved).unwrap().finish().unwrap();
            let saved = crate::wire::receive(&sent, Kind::Float, &plan.latent_shape).unwrap();
            let resumed = pipeline.denoiser.resume(plan, &pipeline.embed(&PROMPTS), step, &saved).unwrap();
            assert_eq!(resumed.skipped_steps(), skipped);
            assert!(pipeline.finish(resumed).equal(&whole), "from step {step}");
        }
    }
}

/// The steps that the cache serves, and the latents.
fn skips(pipeline: &Pipeline, changes: Value) -> (Vec<usize>, Tensor) {
    let (mut request, mut skipped) = (pipeline.begin(&options(changes), PROMPTS), Vec::new());
    while !request.is_done() {
        skipped.extend(request.skips().then_some(request.step_index()));
        pipeline.denoiser.step(&mut [&mut request]).unwrap();
    }
    assert_eq!(request.skipped_steps() as usize, skipped.len());
    (skipped, request.latents().unwrap())
}

#[test]
fn the_cache_never_skips_the_first_fifth_the_last_step_or_a_transformers_first() {
    assert_eq!(skips(&tiny(false), eager(15)).0, Vec::from_iter(3..14));
    assert_eq!(skips(&tiny(true), eager(10)).0, [2, 3, 4, 6, 7, 8]);
    assert_eq!(skips(&tiny(false), eager(4)).0, [2]);
    let mut capped = eager(15);
    capped["max_skipped_steps"] = json!(2);
    assert_eq!(skips(&tiny(false), capped).0, [3, 4]);
}

#[test]
fn a_higher_threshold_skips_more_and_strays_further() {
    let pipeline = tiny(false);
    let exact = skips(&pipeline, json!({"num_inference_steps": 40})).1;
    let [none, some, many] = [0.0, 0.5, 5.0].map(|threshold| {
        let changes = json!({"preset": "fast", "cache_threshold": threshold, "num_inference_steps": 40});
        let (skipped, latents) = skips(&pipeline, changes);
        (skipped.len(), distance(&latents, &exact))
    });
    assert!(none == (0, 0.0) && 0 < some.0 && some.0 < many.0 && some.1 < many.1, "{some:?} {many:?}");
}

#[test]
fn requests_batch_at_different_steps_and_match_their_solo_runs() {
    let pipeline = tiny(true);
    let requests = [
        (options(json!({})), PROMPTS),
        (options(json!({"seed": 4, "guidance_scale": 1.0})), ["rain on a tin roof at night", ""]),
        (options(eager(5)), PROMPTS),
        (options(json!({"seed": 5, "sigmas": [0.9, 0.5, 0.2]})), ["fog", ""]),
    ];
    let mut states: Vec<_> = requests.iter().map(|(options, prompts)| pipeline.begin(options, *prompts)).collect();
    for turn in 0..9 {
        let mut batch: Vec<_> = states.iter_mut().take(1 + turn / 2).filter(|state| !state.is_done()).collect();
        pipeline.denoiser.step(&mut batch).unwrap();
    }
    for (state, (options, prompts)) in states.iter().zip(&requests) {
        let error = distance(&state.latents().unwrap(), &pipeline.finish(pipeline.begin(options, *prompts)));
        assert!(error < 1e-4, "off by {error:e}");
    }
}

#[test]
fn what_does_not_fit_is_refused_and_advances_nobody() {
    let pipeline = tiny(false);
    let [mut wide, mut narrow] = [64, 32].map(|width| pipeline.begin(&options(json!({"width": width})), PROMPTS));
    assert!(pipeline.denoiser.step(&mut [&mut wide, &mut narrow]).is_err());
    assert!(wide.step_index() == 0 && wide.latents().is_err());
    let embeddings = pipeline.embed(&PROMPTS);
    let resume =
        |prompts, step, saved| pipeline.denoiser.resume(wide.plan().clone(), &embeddings[..prompts], step, &saved);
    assert!(
        resume(2, 6, wide.save()).is_err()
            && resume(2, 1, narrow.save()).is_err()
            && resume(1, 1, wide.save()).is_err()
    );
    let mut broken = resume(2, 5, wide.save() * f64::NAN).unwrap();
    pipeline.denoiser.step(&mut [&mut broken]).unwrap();
    assert!(broken.latents().unwrap_err().to_string().contains("not finite"));
    assert!(pipeline.encoder.encode(&[100]).is_err() && pipeline.vae.begin(&wide.save()).is_err());
}

#[test]
fn folded_padding_is_the_same_as_padding() {
    let (pipeline, latents) = (tiny(false), Noise::new(0).normal(&[1, 4, 2, 4, 4]));
    let (transformer, text) = (&pipeline.denoiser.transformers[0], pipeline.embed(&PROMPTS).remove(0));
    let padded = text.constant_pad_nd([0, 0, 0, TEXT_ROWS - text.size()[0]]);
    let [folded, whole] = [text, padded].map(|text| {
        transformer.forward(&latents, &Tensor::from_slice(&[500f32]), &[&transformer.read(&text)], Precision::Full)
    });
    assert!(distance(&folded, &whole) < 1e-5);
}

#[test]
fn a_long_prompt_is_cut_and_says_so() {
    let prompter = tiny(false).prompter;
    for (length, truncated) in [(511, false), (512, true)] {
        let prompt = prompter.tokenize(&"a".repeat(length)).unwrap();
        assert_eq!((prompt.tokens.len(), prompt.tokens[511], prompt.truncated), (512, 1, truncated));
    }
}

#[test]
fn the_decoder_streams_in_the_memory_that_was_estimated() {
    for pipeline in [tiny(false), tiny(true)] {
        let size = Size { width: 64, height: 32, frames: 9 };
        let shape = pipeline.config.latent_shape(size);
        let latents = Noise::new(0).normal(&shape);
        let chunks: Vec<_> = pipeline.decode(&latents).iter().map(Tensor::size).collect();
        assert_eq!(chunks, [1, 4, 4].map(|frames| [frames, 32, 64, 3]));
        let mut decoding = pipeline.vae.begin(&latents).unwrap();
        let tails = (pipeline.config.vae.footprint().0 * shape[2] * shape[3]) as usize;
        for expected in [tails, tails, 0] {
            pipeline.vae.step(&mut decoding).unwrap();
            assert_eq!(decoding.tail_values(), expected);
        }
        assert!(pipeline.config.decode_bytes(size, Kind::Float) > 4 * tails as u64);
    }
}

#[test]
fn the_step_count_comes_from_timesteps_then_sigmas_then_the_count() {
    let steps = |changes| plan(false, changes).unwrap().steps();
    assert_eq!(steps(json!({"timesteps": [900, 500], "sigmas": [0.9, 0.5, 0.1]})), 2);
    assert_eq!(steps(json!({"sigmas": [0.9, 0.5, 0.1]})), 3);
    assert_eq!((steps(json!({})), steps(json!({"num_inference_steps": 1000}))), (6, 1000));
}

#[test]
fn timesteps_are_not_shifted() {
    let all: Vec<f32> = (1..1000u16).rev().map(f32::from).collect();
    assert_eq!(plan(false, json!({"timesteps": all})).unwrap().schedule.timesteps, all);
}

#[test]
fn a_bad_or_idle_option_is_refused_by_name() {
    for (newer, param, changes) in [
        (false, "num_inference_steps", json!({"num_inference_steps": 0})),
        (false, "num_inference_steps", json!({"num_inference_steps": u32::MAX})),
        (false, "sigmas", json!({"sigmas": []})),
        (false, "sigmas", json!({"sigmas": [0.5, 0.5]})),
        (false, "sigmas", json!({"sigmas": [1.5, 0.5]})),
        (false, "timesteps", json!({"timesteps": [500, 0]})),
        (false, "flow_shift", json!({"flow_shift": 0})),
        (false, "flow_shift", json!({"flow_shift": 2, "timesteps": [500]})),
        (false, "guidance_scale", json!({"guidance_scale": -1})),
        (false, "guidance_scale_2", json!({"guidance_scale_2": 2})),
        (false, "boundary_ratio", json!({"boundary_ratio": 0.5})),
        (true, "guidance_scale_2", json!({"guidance_scale": 1, "guidance_scale_2": 2})),
        (false, "cache_threshold", json!({"cache_threshold": 0.1})),
        (false, "cache_threshold", json!({"preset": "fast", "cache_threshold": -1})),
        (false, "max_skipped_steps", json!({"max_skipped_steps": 1})),
        (true, "width", json!({"width": 48})),
    ] {
        assert_eq!(plan(newer, changes).unwrap_err().kind, plane::FaultKind::Invalid { param: param.into() });
    }
}

#[test]
fn a_missing_file_or_another_solver_is_named() {
    let folder = files(false);
    assert!(gather(&Disk, folder.path(), false).unwrap_err().to_string().contains("tokenizer.json is missing"));
    std::fs::write(folder.path().join(super::SCHEDULER), r#"{"flow_shift": 3, "solver_order": 3}"#).unwrap();
    assert!(gather(&Disk, folder.path(), true).unwrap_err().to_string().contains("`solver_order` = 3"));
}

#[test]
#[ignore = "needs a GPU"]
fn cuda_in_bf16_stays_near_f32() {
    let placements = [false, true].map(|bf16| Placement::new(Device::Cuda(0), Some(bf16)).unwrap());
    placements[0].claim_thread(1).unwrap();
    let [exact, rounded] = placements.map(|placement| {
        let pipeline = Pipeline::load(files(true).path(), true, placement);
        let latents = pipeline.finish(pipeline.begin(&options(json!({"guidance_scale": 1.5})), PROMPTS));
        Tensor::cat(&pipeline.decode(&latents), 0).to_kind(Kind::Float)
    });
    let levels = (exact - rounded).abs().mean(None).double_value(&[]);
    assert!(levels < 8.0, "off by {levels} levels on average");
}

#[test]
fn the_plan_counts_four_bytes_a_weight_in_f32_on_any_device() {
    let config = Config::read(files(true).path()).unwrap();
    for device in [Device::Cpu, Device::Cuda(0)] {
        let weights = |bf16| config.footprint(crate::Actor::Diffusion, Placement { device, bf16 }).unwrap().weights;
        assert!(weights(true) > 0 && weights(false) == 2 * weights(true));
    }
}
