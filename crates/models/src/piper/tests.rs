//! Chunking, on random weights. The tests in `tests/` compare real voices with onnxruntime.

use bytes::Bytes;
use compute::{Checkpoint, Noise, Placement};
use plane::{Dtype, Ending, Job, Need, Payload, RawTensor, Work};
use serde_json::json;
use tch::Tensor;

use super::flow::Flow;
use super::signal::Signal;
use super::{CHANNELS, Decoder};
use crate::{Model, Spec, Streaming};

const FRAMES: i64 = 70;

#[test]
fn the_flow_gives_the_same_latents_for_any_chunking() {
    let flow = Flow::load(&Checkpoint::random(Placement::CPU).root()).unwrap();
    let prior = Signal::whole(Noise::new(0).normal(&[FRAMES, CHANNELS]));
    let whole = flow.forward(&prior, &(0..FRAMES));
    for size in [1, 9, 33] {
        let chunks =
            (0..FRAMES).step_by(size as usize).map(|start| flow.forward(&prior, &(start..FRAMES.min(start + size))));
        assert!(Tensor::cat(&chunks.collect::<Vec<_>>(), 0).equal(&whole), "chunks of {size}");
    }
}

fn frames(latents: &Tensor, closes: bool) -> Payload {
    let data = Bytes::from(bytemuck::pod_collect_to_vec(&Vec::<f32>::try_from(latents.view(-1)).unwrap()));
    let frames = RawTensor { dtype: Dtype::F32, shape: vec![latents.size()[0] as u32, CHANNELS as u32], data };
    Payload::Frames { frames, pause_ms: 0, closes }
}

#[test]
fn the_decoder_gives_the_one_shot_waveform_for_any_chunking() {
    let folder = tempfile::tempdir().unwrap();
    for quality in ["medium", "high"] {
        let settings = json!({
            "audio": {"sample_rate": 22_050, "quality": quality},
            "inference": {"noise_scale": 0.6, "length_scale": 1, "noise_w": 0.8},
            "espeak": {"voice": "en"},
            "num_speakers": 1,
            "phoneme_id_map": {"_": [0], "^": [1], "$": [2]},
        });
        std::fs::write(folder.path().join("voice.onnx.json"), settings.to_string()).unwrap();
        let spec = Spec {
            path: folder.path().join("voice.onnx"),
            placement: Placement::CPU,
            random_weights: true,
            cache_tokens: 0,
        };
        let mut decoder = Decoder::load(&spec).unwrap();
        // A second, short phrase shows that nothing carries over from the first.
        let phrases = [FRAMES / 2, 2].map(|length| Noise::new(0).normal(&[length, CHANNELS]) * 0.1);
        let one_shot = phrases
            .each_ref()
            .map(|latents| decoder.vocoder.forward(&Signal::whole(latents.copy()), &(0..latents.size()[0])));

        for size in [1, 6, FRAMES] {
            let chunks = phrases.iter().flat_map(|latents| {
                let chunks = latents.split(size, 0);
                (0..chunks.len()).map(move |index| frames(&chunks[index], index + 1 == chunks.len()))
            });
            let (mut state, mut waveform) = (decoder.intake()(Job::default()).unwrap(), Vec::new());
            for chunk in chunks.chain([Payload::End(Ending::default())]) {
                let is_end = chunk.is_end();
                state.feed(chunk).unwrap();
                while !is_end && state.need() != Need::Input {
                    waveform.extend(decoder.step(&mut [&mut state]).remove(0).unwrap()[0].tensor().map(Tensor::copy));
                }
            }
            assert!(Tensor::cat(&waveform, 0).equal(&Tensor::cat(&one_shot, 0)), "{quality}, chunks of {size}");
        }
    }
}
