"""Piper, against onnxruntime and as Whisper hears it."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import transformers
from harness import SPEECH, Server, run, samples
from huggingface_hub import hf_hub_download
from scipy.signal import resample_poly

VOICES = [
    "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx",
    "en/en_US/john/medium/en_US-john-medium.onnx",
    "en/en_GB/cori/high/en_GB-cori-high.onnx",
]
PHONEMES = {
    "Hi.": "hˈaɪ.",
    "Seven green boats sail past tall white cliffs while small birds fly north.": (
        "sˈɛvən ɡɹˈiːn bˈəʊts sˈeɪl pˈast tˈɔːl wˈaɪt klˈɪfs wˌaɪl smˈɔːl bˈɜːdz flˈaɪ nˈɔːθ."
    ),
}
SENTENCES = [
    "The library opens early on weekdays and closes at noon on Sunday.",
    "Could you lend me your umbrella until the storm has passed?",
    "Nobody expected the youngest runner to win the race.",
    "Heat the oil, add the onions, and stir until they turn golden.",
    "We haven't decided where to spend the summer, but it's likely to be near the sea.",
    "The concert tickets cost $45 each.",
    "Dr. Brown has 3 cats and 12 chickens.",
    "Prices rose by 8% in 2019.",
    "## Packing list\n\n- a **warm** coat\n- two pairs of _dry_ socks 🧦",
    "Mountains form slowly as the plates of the earth push against each other.",
]


@pytest.fixture(scope="module")
def word_errors():
    """The share of a text's words that whisper-base gets wrong."""
    processor = transformers.WhisperProcessor.from_pretrained("openai/whisper-base")
    model = transformers.WhisperForConditionalGeneration.from_pretrained("openai/whisper-base")

    def words(text):
        return processor.tokenizer.normalize(re.sub(r"[#*_()🧦]", "", text)).split()

    def transcribe(wav):
        sound, rate = samples(wav)
        assert len(sound) < 29 * rate
        features = processor(np.pad(resample_poly(sound, 16000, rate), 4000), sampling_rate=16000, return_tensors="pt")
        return processor.batch_decode(model.generate(features.input_features, language="en"), skip_special_tokens=True)[
            0
        ]

    def measure(texts, wavs):
        said, heard = words(" ".join(texts)), words(" ".join(map(transcribe, wavs)))
        distances = list(range(len(heard) + 1))
        for row, word in enumerate(said, 1):
            above, distances = distances, [row]
            for column, other in enumerate(heard):
                distances.append(min(above[column] + (word != other), above[column + 1] + 1, distances[-1] + 1))
        print(f"{distances[-1]} errors in {len(said)} words:", *heard)
        return distances[-1] / len(said)

    measure.transcribe = transcribe
    return measure


def test_whisper_understands_the_default_voice(voice, word_errors):
    pairs = [" ".join(SENTENCES[index : index + 2]) for index in range(0, len(SENTENCES), 2)]
    assert word_errors(pairs, [voice.speak(text, seed=1) for text in pairs]) < 0.1


def test_whisper_understands_it_at_twice_the_speed(voice, word_errors):
    text = " ".join(SENTENCES[:5])
    assert word_errors([text], [voice.speak(text, seed=1, speed=2)]) < 0.1


def test_run_prints_a_reply_and_writes_the_same_words_as_speech(tmp_path, word_errors):
    prompt = re.search(r"PROMPT \?= (.*)", (Path(__file__).parent.parent / "Makefile").read_text())[1]
    result = run("run", prompt, "-o", "reply.wav", "--set", "talker.sampling.seed=1", cwd=tmp_path)
    assert result.returncode == 0 and len(result.stdout.split()) > 10, result.stderr
    wav = (tmp_path / "reply.wav").read_bytes()
    assert int.from_bytes(wav[40:44], "little") == len(wav) - 44 and len(list(tmp_path.iterdir())) == 1
    assert word_errors([result.stdout], [wav]) < 0.1


@pytest.mark.parametrize("file", VOICES)
def test_the_waveform_at_zero_noise_equals_onnxruntimes(file):
    session = onnxruntime.InferenceSession(hf_hub_download("rhasspy/piper-voices", file))
    settings = json.loads(Path(hf_hub_download("rhasspy/piper-voices", file + ".json")).read_text())
    with Server(f"rhasspy/piper-voices/{file}") as server:
        for text, phonemes in PHONEMES.items():
            ids = [id for symbol in f"^{phonemes}$" for id in [*settings["phoneme_id_map"][symbol], 0]][:-1]
            scales = np.array([0, settings["inference"]["length_scale"], 0], np.float32)
            inputs = {"input": np.array([ids]), "input_lengths": np.array([len(ids)]), "scales": scales}
            expected = session.run(None, inputs)[0].ravel()
            actual, rate = samples(server.speak(text, stages={"talker": {"temperature": 0}}))
            assert (len(actual), rate) == (len(expected), 22050)
            assert np.abs(actual - expected).max() < 1e-4


def test_a_damaged_voice_is_a_prompt_exit_that_names_the_file(tmp_path):
    for suffix, size in [("", 1 << 20), (".json", None)]:
        content = Path(hf_hub_download("rhasspy/piper-voices", VOICES[0] + suffix)).read_bytes()
        (tmp_path / f"cut.onnx{suffix}").write_bytes(content[:size])
    result = run("run", "Hello.", "--model", tmp_path, "-o", tmp_path / "hello.wav")
    assert result.returncode == 1 and "cut.onnx: the file is damaged" in result.stderr
    assert not (tmp_path / "hello.wav").exists()


def test_a_seed_gives_the_same_audio_alone_and_among_others(voice):
    def speak(index):
        return voice.speak(SENTENCES[index], seed=index)

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(speak, range(8))) == [speak(index) for index in range(8)]
    assert voice.speak(SENTENCES[0], seed=1) != speak(0)


def test_a_spoken_reply_is_the_speech_of_its_whole_text(voice):
    message = voice.chat("Name three fruits.", modalities=["text", "audio"], max_tokens=40, seed=3)["choices"][0][
        "message"
    ]
    assert np.array_equal(samples(message["audio"]["data"])[0], samples(voice.speak(message["content"], seed=3))[0])


@pytest.mark.parametrize("mark", [".", ""])
def test_the_longest_input_is_spoken_whole_and_in_order(voice, word_errors, mark):
    first, last = "The library opens early on weekdays", "nobody expected the youngest runner to win the race"
    line = f" the river runs past the old mill and under the stone bridge{mark}"
    wav = voice.speak(f"{first}{mark}{line * 65} {last}".ljust(4096), seed=0)
    ends, lines = (len(voice.speak(text, seed=0)) for text in (f"{first}{mark} {last}", line * 8))
    assert len(wav) == pytest.approx(ends + lines * 65 / 8, rel=0.03)
    heard = word_errors.transcribe(wav[: 44 + 6 * 22050] + wav[-8 * 22050 :]).lower()
    assert heard.index("library opens early") < heard.index("win the race")


def test_markdown_marks_are_silent_and_items_are_set_apart(voice):
    def speak(text):
        return samples(voice.speak(text, temperature=0))[0]

    parts, pause = [speak(text) for text in ("Packing list.", "A warm coat.", "Dry socks.")], np.zeros(7717)
    marked = speak("## Packing list\n\n- A **warm** coat\n* _Dry_ socks")
    assert np.array_equal(marked, np.concatenate([parts[0], pause, parts[1], pause, parts[2]]))


def test_a_talkers_max_tokens_counts_frames_and_ends_cleanly(voice):
    stages = {"talker": {"max_tokens": 50}}
    assert len(samples(voice.speak(SENTENCES[0], stages=stages))[0]) == 50 * 256
    choice = voice.chat("What is the capital of Japan?", modalities=["text", "audio"], stages=stages)["choices"][0]
    assert choice["finish_reason"] == "length" and choice["message"]["content"] == voice.text(
        "What is the capital of Japan?"
    )
    assert voice.error(SPEECH, {"input": "Hello.", "stages": {"talker": {"top_k": 5}}})["param"] == "top_k"


def test_a_default_that_the_talker_cannot_use_is_a_prompt_exit():
    result = run("run", "Hello.", "--set", "talker.sampling.top_k=5")
    assert result.returncode == 1 and "in `sampling`, `top_k` has no effect" in result.stderr
