"""Whisper on real weights and real speech, through the stock `openai` package."""

import base64
import io
import itertools
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import time
import wave
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import openai
import pytest
from harness import CHAT, ROOT, Server, samples, user, wait_for
from huggingface_hub import hf_hub_download
from openai.types.audio import Transcription, TranscriptionVerbose
from scipy.signal import resample_poly

RATE = 16000
# Debian's pocketsphinx-testdata has these readings from LibriVox.
READINGS = sorted(Path("/usr/share/pocketsphinx/test/data/librivox").glob("*.wav"))
QUESTION = "What is the capital of France?"
PEOPLE = ["doctor", "farmer", "teacher", "captain"]
DEEDS = ["painted a yellow door", "found a silver key", "carried a heavy box", "opened a small window"]
SENTENCES = [f"The {who} {deed} in the morning." for deed, who in itertools.product(DEEDS, PEOPLE)]
ALONE = ["--config", ROOT / "configs/transcription.toml"]


def wav(sound, rate=RATE):
    file = io.BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setparams((1, 2, rate, 0, "NONE", ""))
        writer.writeframes((np.clip(sound, -1, 1) * 32767).round().astype("<i2").tobytes())
    return file.getvalue()


def say(server, text):
    sound, rate = samples(server.speak(text, seed=1))
    return resample_poly(sound, RATE, rate)


def words(text):
    return re.findall(r"\w+", text.lower())


def client(server):
    return openai.OpenAI(base_url=server.url + "/v1", api_key="none", max_retries=0)


def hear(server, file, **options):
    file = wav(file) if isinstance(file, np.ndarray) else file
    return client(server).audio.transcriptions.create(file=("sound.wav", file), **{"model": "whisper-1"} | options)


def refusal(server, file, status=400, **options):
    with pytest.raises(openai.APIStatusError) as caught:
        hear(server, file, **options)
    assert caught.value.status_code == status
    return caught.value.body


def ffmpeg(file, *arguments):
    command = ["ffmpeg", "-v", "error", "-i", "pipe:0", *arguments, "pipe:1"]
    return subprocess.run(command, input=file, capture_output=True, check=True).stdout


def part(sound):
    return {"type": "input_audio", "input_audio": {"data": base64.b64encode(wav(sound)).decode(), "format": "wav"}}


def settled_steps(server):
    """Workers send their metrics every half second."""
    server.wait_until_idle()
    time.sleep(1.5)
    return server.metric("omnistage_step_seconds_count", stage="encoder")


@pytest.fixture(scope="module")
def question(voice):
    return say(voice, QUESTION)


@pytest.fixture(scope="module")
def sentences(voice):
    return [say(voice, sentence) for sentence in SENTENCES]


@pytest.fixture(scope="module")
def tiny():
    with Server("openai/whisper-tiny.en", *ALONE, "--replicas", "encoder=2") as server:
        wait_for(lambda: len(server.stages()) == 2)
        yield server


def reference(model, sounds, **options):
    """The text and the tokens of transformers' greedy decoding in f32."""
    import torch
    from transformers import WhisperForConditionalGeneration, WhisperProcessor

    torch.set_num_threads(1)
    processor = WhisperProcessor.from_pretrained(model)
    network = WhisperForConditionalGeneration.from_pretrained(model, dtype=torch.float32)
    if "prompt" in options:
        options["prompt_ids"] = processor.get_prompt_ids(options.pop("prompt"), return_tensors="pt")
    features = processor([samples(wav(sound))[0] for sound in sounds], sampling_rate=RATE, return_tensors="pt")
    rows = network.generate(features.input_features, **options).tolist()
    rows = [[token for token in row if token != processor.tokenizer.eos_token_id] for row in rows]
    return [(processor.decode(row, skip_special_tokens=True).strip(), row) for row in rows]


def tokens(transcript):
    return [token for segment in transcript.segments for token in segment.tokens]


def test_greedy_tokens_equal_those_of_transformers_alone_and_in_a_batch(voice, question):
    assert READINGS, "install Debian's pocketsphinx-testdata"
    sounds = [question] + [samples(file.read_bytes())[0] for file in READINGS[1:2]]
    # Replies show tokens only with timestamps; without, the text stands for them.
    plain = [text for text, _ in reference("openai/whisper-base", sounds)]
    timed = [row for _, row in reference("openai/whisper-base", sounds, return_timestamps=True)]
    assert words(plain[0]) == words(QUESTION)

    def both(each):
        texts, verbose = (each(lambda sound, f=f: hear(voice, sound, response_format=f), sounds) for f in formats)
        return [reply.text for reply in texts], [tokens(reply) for reply in verbose]

    formats = ["json", "verbose_json"]
    assert both(map) == (plain, timed)
    with ThreadPoolExecutor(6) as pool:
        assert both(pool.map) == (plain, timed)


def test_an_english_model_and_a_prompt_equal_transformers_and_no_cache_mixes_sounds(tiny, question, sentences):
    # The prompt fills blocks of the prefix cache, whose rows depend on the sound.
    sounds, prompt = [question, sentences[0], question], "we spoke of towns and of rivers and of colours " * 5
    expected = [text for text, _ in reference("openai/whisper-tiny.en", sounds[:2], prompt=prompt)]
    assert [hear(tiny, sound, prompt=prompt).text for sound in sounds] == expected + expected[:1]
    assert hear(tiny, question, prompt="<|endoftext|> word " * 2000).usage
    assert "knows no other" in refusal(tiny, question, language="de")["message"]
    assert "thinker" in tiny.error(CHAT, user("Hello"))["message"]


def test_every_format_is_valid_and_a_stream_joins_into_the_text(voice, question):
    def raw(**options):
        create = client(voice).audio.transcriptions.with_raw_response.create
        return create(file=wav(np.r_[np.zeros(5 * RATE), question]), model="gpt-4o-transcribe", **options).text

    assert Transcription.model_validate_json(raw()).text == QUESTION
    assert raw(response_format="text", language="en-US") == QUESTION + "\n"
    verbose = raw(response_format="verbose_json", timestamp_granularities=["segment"])
    verbose = TranscriptionVerbose.model_validate_json(verbose)
    (segment,) = verbose.segments
    assert (verbose.language, verbose.text, segment.text) == ("english", QUESTION, QUESTION)
    assert verbose.duration == pytest.approx(5 + len(question) / RATE)
    assert 4.5 <= segment.start <= 5.2 and verbose.duration - 0.6 < segment.end <= verbose.duration
    times = f"00:00:{segment.start:06.3f} --> 00:00:{segment.end:06.3f}"
    assert raw(response_format="vtt") == f"WEBVTT\n\n{times}\n{QUESTION}\n\n"
    assert raw(response_format="srt") == f"1\n{times.replace('.', ',')}\n{QUESTION}\n\n"
    *deltas, done = hear(voice, np.r_[np.zeros(5 * RATE), question], stream=True)
    assert len(deltas) > 1 and "".join(event.delta for event in deltas) == done.text == QUESTION


def test_a_language_is_detected_given_or_translated(voice):
    command = ["espeak-ng", "-v", "es", "-s", "140", "--stdout", "Buenos días. Muchas gracias por su ayuda, amigo."]
    spanish = subprocess.check_output(command)
    heard = hear(voice, spanish, response_format="verbose_json")
    assert heard.language == "spanish" and "gracias" in words(heard.text)
    assert hear(voice, spanish, response_format="verbose_json", language="it").language == "italian"
    assert "thank" in words(client(voice).audio.translations.create(file=spanish, model="whisper-1").text)


def test_a_temperature_samples_by_its_seed(tiny, sentences):
    def sample(seed):
        return hear(tiny, np.concatenate(sentences[:4]), temperature=1, extra_body={"seed": seed}).text

    first = sample(1)
    assert first == sample(1) and any(sample(seed) != first for seed in range(2, 8))


def test_silence_and_noise_give_no_words_and_quiet_speech_does(voice, question):
    hiss, clock = np.random.default_rng(0).normal(0, 1, 3 * RATE), np.arange(3 * RATE) / RATE
    beeps = 0.2 * np.sin(6000 * clock) * (clock % 1 < 0.3)
    for sound in [np.zeros(1), np.zeros(70 * RATE), hiss / 100, np.sin(377 * clock) / 20, beeps]:
        assert hear(voice, sound).text == ""
    assert hear(voice, hiss / 1000, response_format="verbose_json").segments == []
    assert words(hear(voice, question / 200).text) == words(QUESTION)


def test_a_long_recording_keeps_every_word_and_its_time_in_bounded_memory(tiny, sentences):
    def peaks():
        pids = [tiny.process.pid] + [row["pid"] for row in tiny.stages()]
        return np.array([int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{p}/status").read_text())[1]) for p in pids])

    # Speech with no long pause runs over the first piece's end, and there is more at the end of the hour.
    sound, starts, said = np.zeros(3600 * RATE, np.float32), [], []
    for place, count in [(70, 32), (3570, 4)]:
        for index in range(count):
            clip, at = sentences[index % 16], round(place * RATE)
            sound[at : at + len(clip)] = clip
            starts += [(place, place + len(clip) / RATE)] * len(words(SENTENCES[index % 16]))
            said += words(SENTENCES[index % 16].replace(" a ", " the "))
            place += len(clip) / RATE
    before = peaks()
    heard = hear(tiny, sound, response_format="verbose_json")
    # The smallest model may take a slurred "the" for "a", which loses no word.
    assert ["the" if word == "a" else word for word in words(heard.text)] == said
    assert heard.duration == pytest.approx(3600)
    assert "".join(segment.text for segment in heard.segments) == heard.text
    for segment, (start, end) in zip([s for s in heard.segments for _ in words(s.text)], starts, strict=True):
        assert segment.start < end and start < segment.end and segment.end - segment.start < 30
    assert all(a.start <= a.end <= b.start for a, b in itertools.pairwise(heard.segments))
    # In KiB. The file has 110 MiB, and its samples twice that.
    assert all(peaks() - before < 80 << 10), peaks() - before


def test_a_transcript_goes_on_where_a_killed_replica_stopped(tiny, sentences):
    stream = hear(tiny, np.concatenate(sentences * 2), stream=True)
    first = next(stream)
    os.kill(wait_for(lambda: [row["pid"] for row in tiny.stages() if row["running"]], 5)[0], signal.SIGKILL)
    *deltas, done = first, *stream
    assert "".join(event.delta for event in deltas) == done.text
    assert words(done.text) == words(" ".join(SENTENCES * 2))


@pytest.mark.parametrize(
    "arguments",
    [
        "-ac 2 -ar 48000 -f wav",
        "-c:a pcm_f32le -ar 8000 -f wav",
        "-ac 2 -c:a libopus -f webm",
        "-c:a aac -ar 44100 -movflags empty_moov -f ipod",
        "-f mp3",
    ],
)
def test_what_recorders_stream_is_read_to_its_end_whatever_its_name(tiny, arguments):
    heard = hear(tiny, ffmpeg(READINGS[1].read_bytes(), *arguments.split())).text
    assert heard.startswith("He was not") and heard.endswith("young man.")


def test_bad_audio_and_bad_fields_are_named(voice, question):
    good = wav(question)
    film = ["ffmpeg", "-v", "error", "-f", "lavfi", "-i", "color=d=0.1:s=16x16", "-f", "matroska", "pipe:1"]
    files = [
        (b"", "is empty"),
        (wav(np.zeros(0)), "no samples"),
        (good[:30], "damaged"),
        (b"#EXTM3U\nother.wav\n", "is no WAV"),
        (subprocess.check_output(film), "has no sound"),
        (wav(np.zeros(20_000), rate=1), "over the limit of 14400 s"),
    ]
    for file, problem in files:
        error = refusal(voice, file)
        assert error["param"] == "file" and problem in error["message"], error
    fields = [
        {"language": "klingon"},
        {"temperature": 1.5},
        {"response_format": "diarized_json"},
        {"timestamp_granularities": ["word"], "response_format": "verbose_json"},
        {"timestamp_granularities": ["segment"]},
        {"stream": True, "response_format": "srt"},
        {"include": ["logprobs"]},
    ]
    for options in fields:
        assert refusal(voice, good, **options)["param"] == next(iter(options))
    assert refusal(voice, good, 404, model="other")["param"] == "model"
    assert refusal(voice, good, 413, prompt="x" * 70_000)["param"] == "prompt"
    assert "multipart" in voice.error("/v1/audio/transcriptions", {"file": "x"})["message"]
    with socket.create_connection(voice.url.removeprefix("http://").split(":")) as connection:
        connection.sendall(b"POST /v1/audio/transcriptions HTTP/1.1\r\nhost: localhost\r\n")
        connection.sendall(b"content-length: 3000000000\r\n\r\n")
        assert b" 413 " in connection.recv(100)
    voice.wait_until_idle()


def test_chat_hears_long_sounds_and_pays_for_each_once(voice, question, sentences):
    story = np.concatenate(sentences)
    assert len(story) > 30 * RATE
    replies = [voice.chat([part(story), part(question)], max_tokens=12)]
    # Hearing takes a step for each token, and remembering one for each window.
    before = settled_steps(voice)
    replies.append(voice.chat([part(story), part(question)], max_tokens=12))
    assert 0 < settled_steps(voice) - before < 10
    texts = [{"type": "text", "text": hear(voice, sound).text} for sound in (story, question)]
    typed = voice.chat(texts, max_tokens=12)
    assert all((reply["choices"], reply["usage"]) == (typed["choices"], typed["usage"]) for reply in replies)


def test_large_v3s_layout_loads_with_random_weights_from_its_config_alone(tmp_path, question):
    shutil.copy(hf_hub_download("openai/whisper-tiny.en", "config.json"), file := tmp_path / "config.json")
    sizes = {"vocab_size": 51866, "num_mel_bins": 128, "eos_token_id": 50257, "decoder_start_token_id": 50258}
    sizes |= {"d_model": 96, "encoder_layers": 1, "decoder_layers": 1, "max_target_positions": 32}
    file.write_text(json.dumps(json.loads(file.read_text()) | sizes))
    with Server(tmp_path, *ALONE, "--random-weights") as server:
        assert hear(server, question, language="yue", response_format="verbose_json").language == "cantonese"
