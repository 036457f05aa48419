//! The models without their actors, on a tiny config with random weights.

use std::collections::BTreeMap;

use compute::{BLOCK, History, Noise, Placement, Span};
use plane::{Ending, Finish, Input, Job, Need, Payload, Sampling, Speech, Work};
use tch::{Device, Kind, Tensor};

use super::codec::Codec;
use super::network::{END_AUDIO, Network};
use super::speaking::Speaking;
use super::talker::Talker;
use super::*;
use crate::codec_decoder::Codec as _;
use crate::files::{read_json, reference};
use crate::wire::Outgoing;
use crate::{Autoregressive, Model, Sequence, Streaming};

fn tiny<T>(placement: Placement, load: impl Fn(&Spec) -> Result<T>) -> T {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join(PARAMS), include_str!("tiny_params.json")).unwrap();
    load(&Spec { path: folder.path().into(), placement, random_weights: true, cache_tokens: 512 }).unwrap()
}

fn request(talker: &Talker, input: Input, voice: &str, sampling: Sampling) -> Speaking {
    let speech = Some(Speech { voice: Some(voice.into()), ..Speech::default() });
    talker.intake()(Job { input, sampling, speech, ..Job::default() }).unwrap()
}

/// Four frames for each voice, all in one batch, with prompts run `chunk` rows at a time.
fn codes(talker: &mut Talker, voices: &[&str], chunk: usize) -> Vec<Vec<Vec<i64>>> {
    let sampling = Sampling { ignore_eos: Some(true), ..Sampling::default() };
    let begin = |voice: &&str| request(talker, Input::Text("The same words.".into()), voice, sampling.clone());
    let mut states: Vec<_> = voices.iter().map(begin).collect();
    let (mut computed, mut frames) = (0, vec![Vec::new(); voices.len()]);
    while frames[0].len() < 4 {
        let known = states[0].keys().len();
        let end = known.min(computed + chunk);
        let span = |index: u32| Span {
            positions: computed..end,
            blocks: (16 * index..).take(end.div_ceil(BLOCK)).collect(),
            completes: end == known,
        };
        let drawn = talker.run(&states.iter().collect::<Vec<_>>(), (0..voices.len() as u32).map(span).collect());
        for ((state, frames), frame) in states.iter_mut().zip(&mut frames).zip(drawn.unwrap()).filter(|_| end == known)
        {
            talker.commit(state, frame.clone()).unwrap();
            frames.push(frame);
        }
        computed = end;
    }
    frames
}

fn check_codes(placement: Placement) {
    let mut talker = tiny(placement, Talker::load);
    talker.warm_up().unwrap();
    let alone = ["low", "high"].map(|voice| codes(&mut talker, &[voice], 1000).remove(0));
    assert_ne!(alone[0], alone[1]);
    (1..=160).for_each(|chunk| assert_eq!(codes(&mut talker, &["low", "high"], chunk), alone, "chunks of {chunk}"));
}

#[test]
fn two_voices_in_one_batch_get_their_own_codes_for_every_prefill_chunk() {
    check_codes(Placement::CPU);
}

/// Plays the engine for a model that says two frames for each part. Gives the parts' keys, and the ending.
fn parts(mut state: Speaking, fragments: &[&str]) -> (Vec<Vec<u64>>, Ending) {
    let tokens = fragments.iter().map(|&text| Payload::Token { id: 0, text: text.into(), marks: Vec::new() });
    let (mut input, mut prompts, mut turn) = (tokens.chain([Payload::End(Ending::default())]), Vec::new(), 0);
    loop {
        while state.need() == Need::Input {
            state.feed(input.next().unwrap()).unwrap();
        }
        assert_ne!(std::mem::replace(&mut turn, state.turn()), state.turn());
        prompts.push(state.keys().to_vec());
        for token in [1, 2, END_AUDIO] {
            if let Some(&Payload::End(ending)) = state.commit(vec![token; 7]).unwrap().last() {
                return (prompts, ending);
            }
        }
    }
}

#[test]
fn long_and_streamed_text_is_spoken_whole_and_in_order() {
    let talker = tiny(Placement::CPU, Talker::load);
    let begin = |input, max_tokens| request(&talker, input, "low", Sampling { max_tokens, ..Sampling::default() });
    let sentences = ["first", "second", "third"]
        .map(|nth| format!("Here comes the {nth} one, which fills the context on its own."));
    let prompts: Vec<_> = sentences.iter().map(|text| begin(Input::Text(text.clone()), None).keys().to_vec()).collect();
    let input_tokens = prompts.iter().map(|prompt| prompt.len() as u64).sum();
    let expected = (prompts, Ending { finish: Finish::Stop, input_tokens, output_tokens: 6 });
    let text = sentences.join("  \n\n ");
    assert_eq!(parts(begin(Input::Text(text.clone()), None), &[]), expected);
    assert_eq!(parts(begin(Input::Upstream, None), &text.split_inclusive('e').collect::<Vec<_>>()), expected);
    let (_, cut) = parts(begin(Input::Upstream, Some(3)), &[&text]);
    assert_eq!((cut.finish, cut.output_tokens), (Finish::Length, 3));
    assert_eq!(parts(begin(Input::Upstream, None), &[" "]).1, Ending::default());
}

#[test]
fn a_break_that_is_split_across_tokens_is_a_pause_between_two_parts() {
    let talker = tiny(Placement::CPU, Talker::load);
    let begin = |input| request(&talker, input, "low", Sampling::default());
    let [one, two] = ["One", "two"].map(|text| begin(Input::Text(text.into())).keys().to_vec());
    let (mut state, mut steps) = (begin(Input::Upstream), Vec::new());
    let tokens = ["One <", "bre", "ak time='1.", "5s'/", "> two"];
    let tokens = tokens.map(|text| Payload::Token { id: 0, text: text.into(), marks: Vec::new() });
    for input in tokens.into_iter().chain([Payload::End(Ending::default())]) {
        state.feed(input).unwrap();
        while state.need() != Need::Input && steps.len() < 3 {
            let (keys, outputs) = (state.keys().to_vec(), state.commit(vec![END_AUDIO; 7]).unwrap());
            steps.push((keys, if let Payload::Frames { pause_ms, .. } = outputs[0] { pause_ms } else { 0 }));
        }
    }
    assert_eq!(steps, [(one, 0), (vec![0], 1500), (two, 0)]);
}

fn check_waveform(placement: Placement) {
    let mut decoder = tiny(placement, load_decoder);
    let codec =
        tiny(placement, |spec| open(spec).and_then(|(config, all)| Codec::load(&config, &all.root().at(CODEC))));
    let codes = (Noise::new(1).normal(&[3, 60, 7]).abs() * 100).to_kind(Kind::Int64).remainder(9);
    let chunked = |size: i64| {
        let mut past = None;
        let step = |(index, codes): (i64, Tensor)| {
            let (mut history, before) = (History::new(past.as_ref()), Tensor::from_slice(&[index * size; 3]));
            let samples = codec.forward(&codes, &before.to(placement.device), &mut history);
            past = Some(history.finish());
            samples
        };
        Tensor::cat(&(0..).zip(codes.to(placement.device).split(size, 1)).map(step).collect::<Vec<_>>(), 1)
    };
    let whole = chunked(60);
    (1..60).for_each(|size| assert!(chunked(size).allclose(&whole, 0.0, 2e-5, false), "chunks of {size}"));

    // Three streams in one decoder, which pause at different frames and so fall out of step.
    let mut streams: Vec<_> = (0..3).map(|_| (decoder.intake()(Job::default()).unwrap(), 0, Vec::new())).collect();
    let mut ended = 0;
    while ended < 3 {
        for (row, (state, fed, _)) in (0..).zip(&mut streams) {
            while state.need() == Need::Input {
                let frames = Outgoing::start(codes.get(row).narrow(0, *fed % 60, 1)).unwrap().finish().unwrap();
                let frame = Payload::Frames { frames, pause_ms: 0, closes: *fed == 21 * row };
                state.feed(if *fed < 60 { frame } else { Payload::End(Ending::default()) }).unwrap();
                *fed += 1;
            }
        }
        let outputs = decoder.step(&mut streams.iter_mut().map(|(state, ..)| state).collect::<Vec<_>>());
        ended = 0;
        for ((.., chunks), outputs) in streams.iter_mut().zip(outputs) {
            match outputs.unwrap().pop() {
                Some(Payload::Samples { samples, .. }) => chunks.push(samples),
                other => ended += usize::from(other.is_some()),
            }
        }
    }
    let sizes: Vec<_> = streams[0].2.iter().map(|chunk| chunk.numel() / 640).collect();
    assert_eq!(sizes, [&[1; 8][..], &[4; 6], &[16], &[4; 3]].concat());
    for (row, (.., chunks)) in (0..).zip(streams) {
        assert!(Tensor::cat(&chunks, 0).allclose(&whole.get(row), 0.0, 2e-5, false));
    }
}

#[test]
fn any_chunking_gives_the_one_shot_waveform() {
    check_waveform(Placement::CPU);
}

#[test]
#[ignore = "needs a GPU"]
fn on_cuda_graphs_keep_the_codes_and_the_waveform() {
    let placement = Placement::new(Device::Cuda(0), Some(false)).unwrap();
    placement.claim_thread(1).unwrap();
    check_codes(placement);
    check_waveform(placement);
}

#[test]
fn at_the_published_size_the_loader_asks_for_the_published_tensors() {
    let Some(published) = reference("reference/voxtral_tts/published") else { return };
    let (config, checkpoint) = (Config::read(&published.join(PARAMS)).unwrap(), Checkpoint::hollow());
    Network::load(&config, &checkpoint.root(), &Noise::new(0).normal(&[1, config.backbone.dim])).unwrap();
    Codec::load(&config, &checkpoint.root().at(CODEC)).unwrap();
    assert_eq!(checkpoint.asked(), read_json::<BTreeMap<String, Vec<i64>>>(&published.join("tensors.json")).unwrap());
}

#[test]
fn the_published_talkers_footprint_is_its_weights_and_its_cache() {
    let Some(published) = reference("reference/voxtral_tts/published") else { return };
    let placement = compute::Placement { device: tch::Device::Cuda(0), bf16: true };
    let [talker, decoder] = [crate::Actor::Talker, crate::Actor::Decoder]
        .map(|actor| super::footprint(actor, &published, placement).unwrap());
    let shapes: BTreeMap<String, Vec<i64>> = read_json(&published.join("tensors.json")).unwrap();
    let values: i64 = shapes.values().map(|shape| shape.iter().product::<i64>()).sum();
    assert_eq!(talker.weights + decoder.weights, 2 * values as u64);
    assert_eq!((talker.per_cache_token, decoder.per_cache_token), (26 * 2 * 8 * 128 * 2, 0));
}
