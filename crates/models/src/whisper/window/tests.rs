use compute::Placement;
use serde_json::json;

use super::*;
use crate::Spec;

const END: u32 = 100;
const LANGUAGE: u32 = 102;
const AT_ZERO: u32 = 110;
const AT_ONE: u32 = AT_ZERO + 50;

/// Two seconds, whose loudness changes as that of speech does.
fn window(timed: bool) -> Window {
    let config = json!({
        "vocab_size": AT_ZERO + 1501, "decoder_start_token_id": END + 1, "eos_token_id": END, "d_model": 1,
        "max_target_positions": 448, "num_mel_bins": 1, "encoder_layers": 1, "encoder_attention_heads": 1,
        "encoder_ffn_dim": 1, "decoder_layers": 1, "decoder_attention_heads": 1, "decoder_ffn_dim": 1,
    });
    let spec = Spec { path: "none".into(), placement: Placement::CPU, random_weights: true, cache_tokens: 448 };
    let vocabulary = Vocabulary::load(&serde_json::from_value(config).unwrap(), &spec).unwrap().into();
    let task = Task { vocabulary, prompt: Vec::new(), translate: false, temperature: 0.0, seed: 0 };
    let samples = (0..2 * SECOND).map(|at| (at as f32).sin() * (at as f32 / 3000.0).sin()).collect();
    Window::new(task.into(), samples, 0, None, timed)
}

/// Plays a model that says these words, until the attempt ends.
fn attempt(window: &mut Window, words: impl IntoIterator<Item = u32>) -> Option<Vec<u32>> {
    let restarts = window.restarts;
    for token in [LANGUAGE].into_iter().chain(words) {
        let outcome = window.advance(Drawn { token, score: 0.0 });
        if outcome.is_some() || window.restarts != restarts {
            return outcome;
        }
    }
    panic!("the attempt did not end")
}

fn looping() -> impl Iterator<Item = u32> {
    [7].into_iter().chain([1, 2, 3].into_iter().cycle().take(60))
}

#[test]
fn a_loop_is_tried_again_and_at_last_kept_once() {
    let mut window = window(false);
    for temperature in [0.0, 0.4, 0.8] {
        assert_eq!(attempt(&mut window, looping()), None);
        assert!(window.timed && window.temperature() == temperature);
    }
    assert_eq!(attempt(&mut window, looping()).unwrap(), [LANGUAGE, 7, 1, 2, 3]);
}

#[test]
fn what_a_speaker_has_time_to_repeat_is_no_loop() {
    assert_eq!(attempt(&mut window(false), [5; 18].into_iter().chain([END])).unwrap()[1..], [5; 18]);
}

#[test]
fn a_segment_that_is_left_open_goes_to_the_next_window() {
    let mut window = window(true);
    let kept = attempt(&mut window, [AT_ZERO, 1, AT_ONE, AT_ONE, 2, END]).unwrap();
    assert_eq!(kept, [LANGUAGE, AT_ZERO, 1, AT_ONE, AT_ONE]);
    assert!(window.covered(&kept).abs_diff(SECOND) <= SECOND * 2 / 5);
}

#[test]
fn a_resumed_window_draws_what_was_sent() {
    let mut window = window(false);
    window.resume(&[LANGUAGE + 1, 9]);
    let mut next = |likeliest: i64| {
        let logits = Tensor::from(likeliest).one_hot(i64::from(AT_ZERO) + 1501) * 10.0;
        window.advance(window.draw(&logits).unwrap())
    };
    assert_eq!([LANGUAGE, 4, 4, END].map(|token| next(token.into()))[3], Some(vec![LANGUAGE + 1, 9, 4]));
}
