use std::collections::BTreeMap;
use std::path::PathBuf;

use compute::Span;
use plane::{Content, Input, Job, Media, Need, Part, Payload, Picture, RawTensor, Sampling, Speech, Tools, Turn, Work};
use tch::{Device, Kind, Tensor};

use super::backbone::Step;
use super::*;
use crate::codec_decoder::Codec;
use crate::files::reference;
use crate::wire::Outgoing;
use crate::{Autoregressive, Model, Options, Output, Sequence, Streaming};

type Tensors = BTreeMap<String, Tensor>;

fn own(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/qwen3_omni").join(name)
}

fn spec(path: PathBuf, placement: Placement) -> Spec {
    placement.claim_thread(1).unwrap();
    Spec { random_weights: path == own("tiny"), path, placement, cache_tokens: 256 }
}

fn read(path: PathBuf) -> Tensors {
    Tensor::read_safetensors(path).unwrap().into_iter().collect()
}

fn carried(output: Output) -> Payload {
    output.try_map(|tensor| Outgoing::start(tensor)?.finish()).unwrap()
}

fn chat(parts: Vec<Part>) -> Job {
    let turns = vec![Turn { role: "user".into(), content: Content::Parts(parts), ..Turn::default() }];
    Job { input: Input::Chat(turns), speech: Some(Speech::default()), ..Job::default() }
}

#[track_caller]
fn assert_close(actual: &Tensor, expected: &Tensor) {
    assert_eq!(actual.size(), expected.size());
    let error = (actual - expected).abs().max().double_value(&[]);
    assert!(error < 1e-3, "off by {error}");
}

fn whole(state: &impl Sequence) -> Vec<Span> {
    vec![Span::first(state.keys().len())]
}

fn step<M: Autoregressive>(model: &mut M, state: &mut M::State) -> Vec<Payload> {
    let drawn = model.run(&[state], whole(state)).unwrap().remove(0);
    model.commit(state, drawn).unwrap().into_iter().map(carried).collect()
}

#[test]
fn the_stages_ask_for_the_published_tensors() {
    fn expand(pattern: &str) -> Vec<String> {
        let Some((before, rest)) = pattern.split_once('{') else { return vec![pattern.into()] };
        let ((first, last), after) =
            rest.split_once('}').map(|(range, after)| (range.split_once("..").unwrap(), after)).unwrap();
        (first.parse::<u32>().unwrap()..=last.parse().unwrap())
            .flat_map(|index| expand(&format!("{before}{index}{after}")))
            .collect()
    }
    let Some(folder) = reference("reference/qwen3_omni/published") else { return };
    let (config, list) = (Config::read(&folder).unwrap(), std::fs::read_to_string(folder.join("tensors.txt")).unwrap());
    let lines = list.lines().filter(|line| !line.starts_with('#')).map(|line| line.split_once(' ').unwrap());
    let published = lines.flat_map(|(names, shape)| {
        expand(names).into_iter().map(move |name| (name, serde_json::from_str(shape).unwrap()))
    });
    let published: BTreeMap<_, Vec<i64>> = published.collect();
    assert_eq!(published.len(), 28_010);
    for actor in [Actor::Encoder, Actor::Thinker, Actor::Talker, Actor::Decoder] {
        let borrowed = |name: &str| actor == Actor::Talker && name == "thinker.model.embed_tokens.weight";
        let expected = published.iter().filter(|(name, _)| owner(name) == actor || borrowed(name));
        assert!(hollow(&config, actor).unwrap().asked().iter().eq(expected), "the {actor} asks for other tensors");
    }
}

#[test]
fn a_video_gives_the_references_tensors() {
    for folder in ["fixtures/qwen3_omni-a", "fixtures/qwen3_omni-b"].into_iter().filter_map(reference) {
        let (expected, spec) = (read(folder.join("video.safetensors")), spec(folder.join("model"), Placement::CPU));
        let cases: Vec<serde_json::Value> = crate::files::read_json(&folder.join("cases.json")).unwrap();
        let request = &cases.iter().find(|case| case["name"] == "video").unwrap()["request"];
        let track: RawTensor = Outgoing::start(expected["video_frames"].copy()).unwrap().finish().unwrap();
        let (frames, height, width) = (track.shape[0], track.shape[1], track.shape[2]);
        let picture =
            Picture { frames, height, width, frames_per_second: Some(4.0), min_pixels: Some(1), max_pixels: None };
        let media = Media { picture: Some(picture), ..Media::default() };

        let (mut encoder, input) =
            (Encoder::load(&spec).unwrap(), Input::Media { parts: vec![media.clone()], tracks: vec![track] });
        let encoded =
            encoder.step(&mut [&mut encoder.intake()(Job { input, ..Job::default() }).unwrap()]).remove(0).unwrap();
        let levels = Tensor::cat(&[&expected["vision_embeds"].unsqueeze(0), &expected["deepstack_embeds"]], 0);
        assert_close(encoded[0].tensor().unwrap(), &levels.transpose(0, 1));

        let (mut thinker, mut talker) = (Thinker::load(&spec).unwrap(), Talker::load(&spec, &Options::new()).unwrap());
        let text = Part::Text(request["messages"][0]["content"][1]["text"].as_str().unwrap().into());
        let mut thinking = thinker.intake()(chat(vec![Part::Media(media), text])).unwrap();
        encoded.into_iter().for_each(|output| thinking.feed(carried(output)).unwrap());
        let (layout, prompt) = Step::new(&[&thinking], whole(&thinking), &thinker.memory.cache);
        let hidden = thinker.network.forward(&layout, &prompt, &thinker.memory);
        assert_close(&thinker.network.head.forward(&hidden).get(0), &expected["thinker_logits"]);

        let sampling = Sampling { temperature: Some(0.0), ..Sampling::default() };
        let (mut script, mut codes) = (talker.intake()(Job { sampling, ..Job::default() }).unwrap(), Vec::new());
        for _ in 0..expected["codes"].size()[1] {
            if script.need() == Need::Input {
                let chunks = step(&mut thinker, &mut thinking);
                chunks.into_iter().for_each(|chunk| {
                    if script.need() == Need::Input {
                        script.feed(chunk).unwrap()
                    }
                });
            }
            codes.push(
                crate::wire::receive(
                    step(&mut talker, &mut script)[0].tensor().unwrap(),
                    Kind::Int64,
                    &expected["codes"].size()[..1],
                )
                .unwrap(),
            );
        }
        assert!(Tensor::cat(&codes, 0).equal(&expected["codes"].tr()));
    }
}

#[test]
fn a_starved_request_sits_out_untouched_while_its_batch_runs() {
    let spec = spec(own("tiny"), Placement::CPU);
    let options = Options::from_iter([("partial_start_min_chunks".into(), 2.into())]);
    let (mut thinker, mut talker) = (Thinker::load(&spec).unwrap(), Talker::load(&spec, &options).unwrap());
    let sampling = Sampling { ignore_eos: Some(true), max_tokens: Some(6), ..Sampling::default() };
    let mut thinking =
        thinker.intake()(Job { sampling: sampling.clone(), ..chat(vec![Part::Text("Hi".into())]) }).unwrap();
    let chunks: Vec<_> = (0..6).map(|_| step(&mut thinker, &mut thinking)).collect();

    let (mut desk, now) = (plane::Desk::<_, RawTensor>::new(None), std::time::Instant::now());
    let [fed, starved] = [0, 1].map(|number| plane::RequestId { number, attempt: 0 });
    let order = |desk: &mut plane::Desk<_>, id, given: Vec<plane::Order<_>>| {
        let mut orders = plane::Orders::default();
        given.into_iter().for_each(|order| orders.push(id, order));
        desk.obey(now, orders);
    };
    let input =
        |chunks: &[Vec<Payload>]| chunks.concat().into_iter().map(|chunk| plane::Order::Input(0, chunk)).collect();
    for id in [fed, starved] {
        let script = talker.intake()(Job { sampling: sampling.clone(), ..Job::default() }).unwrap();
        order(&mut desk, id, vec![plane::Order::Open(script), plane::Order::Limit(u64::MAX)]);
    }
    order(&mut desk, fed, input(&chunks));
    let mut frames = [Vec::new(), Vec::new()];
    let mut turn = |desk: &mut plane::Desk<_>| {
        let ready: Vec<_> = desk.ready(now).into_iter().filter(|id| frames[id.number as usize].len() < 5).collect();
        ready.iter().for_each(|&id| frames[id.number as usize].extend(step(&mut talker, desk.works(&[id]).remove(0))));
        ready
    };
    for (arrived, expected) in
        [(0..1, &[fed][..]), (1..2, &[fed, starved]), (2..2, &[fed, starved]), (2..2, &[fed]), (2..2, &[fed])]
    {
        order(&mut desk, starved, input(&chunks[arrived]));
        assert_eq!(turn(&mut desk), expected);
    }
    order(&mut desk, starved, input(&chunks[2..]));
    (0..3).for_each(|_| assert_eq!(turn(&mut desk), [starved]));
    assert_eq!(frames[0], frames[1]);
}

#[test]
fn the_talker_gets_no_token_of_a_call() {
    let spec = spec(own("tiny"), Placement::CPU);
    let (thinker, talker) = (Thinker::load(&spec).unwrap(), Talker::load(&spec, &Options::new()).unwrap());
    let config = Config::read(&spec.path).unwrap();
    let format = prompt::load_format(&config, &spec.path, 256, true).unwrap();
    let tools = Tools { definitions: vec!["{}".into()], ..Tools::default() };
    // The talker's rows for twelve frames, after a reply that ends or is cut.
    let rows = |reply: &str, tools: &Tools, ends: bool| {
        let mut tokens = format.tokenize(reply).unwrap();
        tokens.extend(ends.then_some(config.im_end_token_id));
        let sampling = Sampling { max_tokens: Some(tokens.len() as u32), ..Sampling::default() };
        let job = Job { sampling, tools: tools.clone(), ..chat(vec![Part::Text("Hi".into())]) };
        let (mut thinking, mut script) = (thinker.intake()(job).unwrap(), talker.intake()(Job::default()).unwrap());
        let outputs = tokens.into_iter().flat_map(|token| thinker.commit(&mut thinking, (token.into(), None)).unwrap());
        let mut chunks = outputs.map(carried);
        for _ in 0..12 {
            while script.need() == Need::Input {
                script.feed(chunks.next().unwrap()).unwrap();
            }
            if script.commit(vec![0; config.talker_config.num_code_groups as usize]).unwrap()[0].is_end() {
                return None;
            }
        }
        Some(script.keys().to_vec())
    };
    let (call, plain) = (r#"<tool_call>{"name": "f"}</tool_call>"#, |reply| rows(reply, &Tools::default(), true));
    assert_ne!(plain("A < b. Ok"), plain("A < b. No"));
    assert_eq!(rows(&format!("A < b.\n{call}\n{call} Ok"), &tools, true), plain("A < b. Ok"));
    assert_eq!(rows(&format!("Hm. {}", &call[..20]), &tools, false), plain("Hm."));
    assert_eq!(rows(&format!("{call}\n"), &tools, true), None);
}

/// Each head's RMS distance from transformers' f32 logits when fed its tokens and codes, and that of its own bf16.
fn forced_errors(placement: Placement) -> Vec<(f64, f64)> {
    let Some(model) = reference("fixtures/qwen3_omni-b/model") else { return Vec::new() };
    let (spec, expected) = (spec(model, placement), read(own("cases-b/forced.safetensors")));
    let (thinker, talker) = (Thinker::load(&spec).unwrap(), Talker::load(&spec, &Options::new()).unwrap());
    let job = chat(vec![Part::Text(String::from_utf8(Vec::try_from(&expected["prompt"]).unwrap()).unwrap())]);
    let tokens = Vec::<i64>::try_from(&expected["thinker_tokens"]).unwrap();
    let sampling = Sampling { max_tokens: Some(tokens.len() as u32), ..Sampling::default() };
    let (mut thinking, mut script) =
        (thinker.intake()(Job { sampling, ..job }).unwrap(), talker.intake()(Job::default()).unwrap());
    let on_device = |mut step: (compute::Layout, Step)| {
        compute::Inputs::tensors(&mut step).into_iter().for_each(|tensor| *tensor = tensor.to(placement.device));
        step
    };
    let (mut logits, mut chunks) = ([Vec::new(), Vec::new(), Vec::new()], std::collections::VecDeque::new());
    for token in tokens {
        let (layout, step) = on_device(Step::new(&[&thinking], whole(&thinking), &thinker.memory.cache));
        let hidden = thinker.network.forward(&layout, &step, &thinker.memory).narrow(0, 0, 1);
        logits[0].push(thinker.network.head.forward(&hidden).get(0));
        chunks.extend(thinker.commit(&mut thinking, (token, None)).unwrap().into_iter().map(carried));
    }
    let (network, scratch) = (&talker.network, talker.network.predictor.scratch(1).unwrap());
    for codes in expected["codes"].to(placement.device).unbind(1) {
        while script.need() == Need::Input {
            script.feed(chunks.pop_front().unwrap()).unwrap();
        }
        let (layout, step) = on_device(Step::new(&[&script], whole(&script), &talker.cache));
        let hidden = network.forward(&layout, &step, &talker.cache).narrow(0, 0, 1);
        logits[1].push(network.head.forward(&hidden).get(0));
        let _ = network.predictor.complete(&hidden, codes.narrow(0, 0, 1), &scratch, |step, scores| {
            logits[2].push(scores.get(0));
            codes.narrow(0, step + 1, 1)
        });
        script.commit(Vec::try_from(codes.contiguous()).unwrap()).unwrap();
    }
    let error = |(head, logits): (&str, Vec<Tensor>)| {
        let exact =
            if head == "predictor" { expected[head].transpose(0, 1).flatten(0, 1) } else { expected[head].copy() };
        let error = (Tensor::stack(&logits, 0).to(Device::Cpu) - exact).square().mean(None).sqrt();
        (error.double_value(&[]), expected[&format!("{head}_bf16_error")].double_value(&[]))
    };
    ["thinker", "talker", "predictor"].into_iter().zip(logits).map(error).collect()
}

/// There only the weights are bf16, as they are in the checkpoint.
#[test]
fn on_the_cpu_bf16_gives_the_f32_logits() {
    let errors = forced_errors(Placement { bf16: true, ..Placement::CPU });
    assert!(errors.iter().all(|(ours, _)| *ours < 1e-4), "{errors:?}");
}

#[test]
#[ignore = "needs a GPU"]
fn on_cuda_bf16_stays_as_close_to_f32_as_the_references_bf16() {
    let errors = forced_errors(Placement::new(Device::Cuda(0), Some(true)).unwrap());
    assert!(errors.iter().all(|(ours, theirs)| ours <= theirs), "ours and the reference's: {errors:?}");
}

#[test]
fn any_chunking_gives_the_one_shot_waveform() {
    let spec = spec(own("tiny"), Placement::CPU);
    let (_, network) = load_network(&spec, Actor::Decoder, code2wav::Code2Wav::load).unwrap();
    let codes = (compute::Noise::new(1).normal(&[1, 60, 3]).abs() * 1000).to_kind(Kind::Int64).remainder(64);
    let chunked = |size: i64| {
        let mut past = None;
        let step = |(index, codes): (i64, Tensor)| {
            let mut history = compute::History::new(past.as_ref());
            let samples = network.forward(&codes, &Tensor::from_slice(&[index * size]), &mut history);
            past = Some(history.finish());
            samples
        };
        Tensor::cat(&(0..).zip(codes.split(size, 1)).map(step).collect::<Vec<_>>(), 1)
    };
    let whole = chunked(60);
    assert!(whole.std(true).double_value(&[]) > 1e-2);
    [1, 10, 25].into_iter().for_each(|size| assert_close(&chunked(size), &whole));
}
