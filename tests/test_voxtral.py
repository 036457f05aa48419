"""Voxtral TTS through the HTTP API: the reference sets, and a tiny config with random weights."""

import base64
import http.client
import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from harness import ROOT, SPEECH, Server, check_conformance, events, reference_set, run, samples, wait_for
from scipy.signal import resample, welch

PARAMS = ROOT / "crates/models/src/voxtral/tiny_params.json"
SAMPLES_PER_FRAME = 640
# The made-up voice, and the markers around it and the text.
PROMPT_OVERHEAD = 150 + 5
FIXED = {"seed": 5, "ignore_eos": True, "max_tokens": 40}
TEXT = "The same words, in each voice."


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("voxtral")
    shutil.copy(PARAMS, folder / "params.json")
    return folder


@pytest.fixture(scope="module")
def server(model):
    with Server(model, "--random-weights") as server:
        yield server
        server.wait_until_idle()


def speak(server, text, **fields):
    """The samples as bytes, and the last event."""
    body = {"input": text, "response_format": "wav", "stream_format": "sse"} | fields
    *deltas, done = events(server.fetch(SPEECH, body))
    assert done["type"] == "speech.audio.done"
    return b"".join(base64.b64decode(delta["audio"]) for delta in deltas).partition(b"data")[2][4:], done


@pytest.mark.parametrize("prefill_chunk", [7, 2048])
@pytest.mark.parametrize("name", ["voxtral_tts-a", "voxtral_tts-b"])
def test_conformance(name, prefill_chunk):
    check_conformance(reference_set(name), "--set", f"talker.prefill_chunk={prefill_chunk}")


def test_max_tokens_counts_frames_and_replaces_the_cap(server):
    for limit, frames in [(None, 70), (1, 1), (100, 100)]:
        audio, done = speak(server, "Hi there", ignore_eos=True, max_tokens=limit)
        assert len(audio) == 2 * frames * SAMPLES_PER_FRAME
        assert done["finish_reason"] == "length"
        assert (done["usage"]["input_tokens"], done["usage"]["output_tokens"]) == (PROMPT_OVERHEAD + 2, frames)


def test_raw_audio_that_is_cut_at_the_cap_does_not_end_cleanly(server):
    with server.open(SPEECH, {"input": "Hi there", "ignore_eos": True, "response_format": "wav"}) as response:
        with pytest.raises(http.client.IncompleteRead) as cut:
            response.read()
    assert len(cut.value.partial) == 44 + 2 * 70 * SAMPLES_PER_FRAME


def test_end_audio_stops_and_gives_no_frame(server):
    audio, done = speak(server, TEXT, seed=1, temperature=2, max_tokens=1000)
    assert done["finish_reason"] == "stop"
    assert len(audio) == 2 * done["usage"]["output_tokens"] * SAMPLES_PER_FRAME


def test_a_voice_is_computed_once_and_a_warm_cache_changes_nothing(model):
    with Server(model, "--random-weights") as server:

        def cached():
            return server.metric("omnistage_prefix_cache_tokens_total")

        cold = [speak(server, TEXT, voice=voice, **FIXED) for voice in ["low", "high"]]
        assert cold[0] != cold[1]
        speak(server, "Other words.", voice="low", **FIXED)
        wait_for(cached)
        assert cached() == 144, "the whole blocks of one voice, and nothing across voices"
        assert [speak(server, TEXT, voice=voice, **FIXED) for voice in ["low", "high"]] == cold


def test_a_seed_gives_the_same_bytes_under_load_and_preemption(server, model):
    requests = [FIXED | {"voice": ["low", "high"][seed % 2], "seed": seed, "temperature": 1} for seed in range(8)]
    alone = [speak(server, TEXT, **request)[0] for request in requests]
    assert len(set(alone)) == len(alone)
    cramped = Server(model, "--random-weights", "--set", "talker.cache_tokens=400", "--set", "talker.prefill_chunk=9")
    with cramped, ThreadPoolExecutor(8) as pool:
        for target in [server, cramped]:
            assert list(pool.map(lambda request, target=target: speak(target, TEXT, **request)[0], requests)) == alone


def test_text_longer_than_the_context_is_spoken_sentence_by_sentence(model):
    sentences = ["This one fills the context up.", "And so does the next of them.", "Here is the last one at last!"]
    with Server(model, "--random-weights", "--set", "talker.cache_tokens=320") as server:
        alone = [speak(server, sentence, seed=1, ignore_eos=True) for sentence in sentences]
        audio, done = speak(server, " ".join(sentences), seed=1, ignore_eos=True)
        assert audio.startswith(alone[0][0])
        assert len(audio) == sum(len(part) for part, _ in alone)
        assert done["usage"]["input_tokens"] == sum(part["usage"]["input_tokens"] for _, part in alone)
        server.wait_until_idle()


def test_a_chat_thinker_feeds_the_talker(model, tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    thinker = {"model_type": "llama", "vocab_size": 95, "max_position_embeddings": 512, "rms_norm_eps": 1e-5}
    (tmp_path / "config.json").write_text(json.dumps(thinker | sizes))
    config = ["--config", ROOT / "configs/voxtral-chat.toml", "--set", f"thinker.model={tmp_path}"]
    with Server(model, "--random-weights", *config) as server:

        def chat(max_tokens, talker):
            fields = {"modalities": ["text", "audio"], "audio": {"format": "wav"}, "stages": {"talker": talker}}
            reply = server.chat("Hello", seed=3, temperature=1, max_tokens=max_tokens, **fields)
            message = reply["choices"][0]["message"]
            return message["content"], samples(message["audio"]["data"])[0].tolist()

        text, audio = chat(2, FIXED)
        assert audio == samples(server.speak(text.strip(), **FIXED))[0].tolist()
        # Each sentence runs to its cap, which is 10 frames a token and 50 more.
        text, audio = chat(150, {"ignore_eos": True})
        assert len(audio) / SAMPLES_PER_FRAME >= 10 * len(text.replace(" ", "")) / 4 + 2 * 50
        assert chat(150, {"ignore_eos": True}) == (text, audio)
        server.wait_until_idle()


@pytest.mark.parametrize("speed", [0.25, 1.5, 4])
def test_speed_changes_the_length_and_keeps_the_pitch(server, speed):
    def spectrum(sound):
        return np.sqrt(welch(sound, nperseg=128)[1])

    (plain, rate), (changed, same_rate) = (samples(server.speak(TEXT, speed=pace, **FIXED)) for pace in (1, speed))
    assert (len(changed), same_rate) == (round(len(plain) / speed), rate)
    # Played faster or slower as it is, the same sound has another spectrum.
    shifted = resample(plain, len(changed))
    kept, moved = (np.linalg.norm(spectrum(sound) - spectrum(plain)) for sound in (changed, shifted))
    assert kept < moved / 2


def test_a_break_is_silence_of_its_length_at_any_speed(server):
    text, fields = "One. <break time='1.2s'/> Two <break time='50ms'/>.", {"seed": 1, "ignore_eos": True}
    (first, one), (second, two) = (speak(server, part, **fields) for part in ("One.", "Two"))
    audio, done = speak(server, text, **fields)
    rate = samples(server.speak("One.", **FIXED))[1]
    assert audio.startswith(first + bytes(2 * rate * 12 // 10)) and audio.endswith(bytes(2 * rate // 20))
    assert len(audio) == len(first + second) + 2 * rate * 1.25
    assert done["usage"]["total_tokens"] == one["usage"]["total_tokens"] + two["usage"]["total_tokens"]
    assert len(speak(server, text, speed=2, **fields)[0]) == len(first + second) / 2 + 2 * rate * 1.25
    assert server.error(SPEECH, {"input": "One <break/>"})["param"] == "input"


@pytest.mark.parametrize("field, value", [("voice", "nobody"), ("stop", "x"), ("presence_penalty", 1)])
def test_an_option_that_cannot_take_effect_is_refused(server, field, value):
    assert server.error(SPEECH, {"input": TEXT, field: value})["param"] == field


def test_an_unusable_config_names_its_key(tmp_path):
    (tmp_path / "params.json").write_text(PARAMS.read_text().replace('"semantic_dim": 4', '"semantic_dim": 0'))
    result = run("serve", tmp_path, "--random-weights", "--port", 0)
    assert result.returncode != 0 and "audio_tokenizer_args.semantic_dim" in result.stderr


def test_a_wrong_voice_file_is_named(tmp_path):
    model = shutil.copytree(reference_set("voxtral_tts-a") / "model", tmp_path / "model", copy_function=shutil.copyfile)
    shutil.copyfile(model / "voice_embedding/ar_male.pt", model / "voice_embedding/casual_male.pt")
    result = run("serve", model, "--port", 0)
    assert result.returncode != 0 and "casual_male.pt must hold one tensor of shape [29, 96]" in result.stderr
