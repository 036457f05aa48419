"""Audio formats, sample rates and pauses, as ffmpeg and libsndfile decode them."""

import base64
import http.client
import io
import os
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest
import soundfile
from clips import SMALL
from harness import CHAT, SPEECH, Server, events, run, samples, user, wait_for
from scipy.signal import correlate, resample_poly

LINE = "Good morning, and welcome aboard."
LONG = "The river runs past the old mill and under the stone bridge. " * 60
VOICE = "rhasspy/piper-voices/en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
# Each format's content type, default rate, and the most samples that its codec adds.
FORMATS = {
    "mp3": ("audio/mpeg", 22050, 1105 + 2 * 1152),
    "opus": ("audio/opus", 24000, 0),
    "aac": ("audio/aac", 24000, 2 * 1024),
    "flac": ("audio/flac", 22050, 0),
    "wav": ("audio/wav", 22050, 0),
    "pcm": ("audio/pcm", 24000, 0),
}


def decode(file, name, rate):
    """The samples, which must have this rate. Only Opus is always decoded at 48 kHz."""
    if name == "pcm":
        return np.frombuffer(file, "<i2") / 32768
    command = ["ffmpeg", "-v", "error", "-i", "-", *["-ar", str(rate)] * (name == "opus"), "-f", "wav", "-"]
    result = subprocess.run(command, input=file, capture_output=True)
    assert (result.returncode, result.stderr) == (0, b"")
    sound, actual = samples(result.stdout)
    assert actual == rate
    return sound


def check(sound, name, rate, wav):
    """All of the speech is there, and no more than the codec's padding."""
    expected = resample_poly(samples(wav)[0], rate, 22050)
    assert -1 <= len(sound) - len(expected) <= FORMATS[name][2] + 1
    delay = correlate(sound, expected).argmax() - len(expected) + 1
    assert abs(delay - {"mp3": 1105, "aac": 1024}.get(name, 0)) <= 1
    aligned = np.pad(sound, 2)[delay + 2 :][: len(expected)]
    for part in (slice(None), slice(-rate // 50, None)):
        assert np.corrcoef(aligned[part], expected[part])[0, 1] > 0.9


@pytest.fixture(scope="module")
def cut(voice):
    """Fields that end the speech at a loud frame, so that a lost tail shows."""
    frames = samples(voice.speak(LINE, seed=2))[0].reshape(-1, 256)
    return {"seed": 2, "max_tokens": 81 + int(frames[80:].std(1).argmax())}


@pytest.fixture(scope="module")
def wav(voice, cut):
    return voice.speak(LINE, **cut)


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_holds_the_speech_to_its_last_sample(voice, cut, wav, name):
    content_type, rate, _ = FORMATS[name]
    with voice.open(SPEECH, {"input": LINE, "response_format": name} | cut) as response:
        assert (response.headers["content-type"], response.headers["transfer-encoding"]) == (content_type, "chunked")
        streamed = response.read()
    check(decode(streamed, name, rate), name, rate, wav)

    *deltas, done = events(voice.speak(LINE, response_format=name, stream_format="sse", **cut))
    assert {delta["type"] for delta in deltas} == {"speech.audio.delta"} and done["type"] == "speech.audio.done"
    assert b"".join(base64.b64decode(delta["audio"]) for delta in deltas) == streamed

    whole = voice.speak(LINE, response_format=name, stream=False, **cut)
    assert len(whole) == len(streamed) and whole[44:] == streamed[44:]
    if name not in ("aac", "pcm"):
        sound, actual = soundfile.read(io.BytesIO(whole))
        assert actual == rate
        check(sound, name, rate, wav)


def test_a_streamed_wav_has_one_open_header_and_a_whole_one_true_sizes(voice, cut, wav):
    assert wav[4:8] == wav[40:44] == b"\xff" * 4 and len(wav) == 44 + 2 * 256 * cut["max_tokens"]
    whole = voice.speak(LINE, stream=False, **cut)
    assert [int.from_bytes(whole[at : at + 4], "little") for at in (4, 40)] == [len(wav) - 8, len(wav) - 44]


@pytest.mark.parametrize("name", FORMATS)
def test_sample_rate_takes_effect(voice, cut, wav, name):
    for rate in (8000, 48000 if name == "opus" else 44100):
        check(decode(voice.speak(LINE, response_format=name, sample_rate=rate, **cut), name, rate), name, rate, wav)


@pytest.mark.parametrize("name", FORMATS)
def test_chat_has_every_format_and_option_whole_and_streamed(voice, name):
    options = {"sample_rate": 16000, "speed": 1.5}
    request = user("Say hello.", modalities=["audio"], audio={"format": name} | options, seed=4, max_tokens=6)
    message = voice.json(CHAT, request)["choices"][0]["message"]
    spoken = {"response_format": name, "seed": 4} | options
    assert base64.b64decode(message["audio"]["data"]) == voice.speak(message["content"], stream=False, **spoken)
    deltas = [chunk["choices"][0]["delta"] for chunk in events(voice.fetch(CHAT, request | {"stream": True}))[:-1]]
    streamed = b"".join(base64.b64decode(delta.get("audio", {}).get("data", "")) for delta in deltas)
    assert streamed == voice.speak(message["content"], **spoken)


@pytest.mark.parametrize("name", FORMATS)
def test_a_reply_with_nothing_to_say_is_a_valid_file(voice, name):
    stop = voice.text("Say hello.", max_tokens=1)
    message = voice.chat("Say hello.", modalities=["audio"], audio={"format": name}, stop=stop)["choices"][0]["message"]
    file = base64.b64decode(message["audio"]["data"])
    sound = decode(file, name, 24000)
    assert message["content"] == "" and len(sound) < 9000 and np.all(np.abs(sound) < 1e-3)
    if name not in ("aac", "pcm"):
        assert len(soundfile.read(io.BytesIO(file))[0]) < 9000


def test_run_writes_the_format_of_its_files_name(tmp_path):
    result = run("run", LINE, "--model", VOICE, "-o", tmp_path / "line.flac")
    assert result.returncode == 0, result.stderr
    assert 1.5 < soundfile.info(tmp_path / "line.flac").duration < 4


def test_a_narration_takes_speed_and_sample_rate(omni):
    def narration(**audio):
        video = SMALL | {"num_frames": 5}
        request = user("Hi", modalities=["audio", "video"], audio=audio, video=video, max_tokens=20, seed=1)
        file = base64.b64decode(omni.json(CHAT, request)["choices"][0]["message"]["video"]["data"])
        return len(decode(file, "mp4", audio["sample_rate"])) / audio["sample_rate"]

    assert narration(sample_rate=16000, speed=0.5) == pytest.approx(2 * narration(sample_rate=48000), abs=0.13)


def ffmpeg_processes(server):
    tasks = Path(f"/proc/{server.stages('materializer')[0]['pid']}/task")
    found = subprocess.run(f"cat {tasks}/*/children", shell=True, capture_output=True, text=True)
    return [int(pid) for pid in found.stdout.split()]


def test_a_frozen_encoder_holds_up_only_its_request_and_a_dead_one_breaks_it(voice):
    with voice.open(SPEECH, {"input": LONG, "response_format": "aac"}) as response:
        [pid] = ffmpeg_processes(voice)
        os.kill(pid, signal.SIGSTOP)
        try:
            wait_for(lambda: voice.metric("omnistage_paused_requests", stage="decoder"))
            assert all(voice.speak(LINE, response_format=name) for name in ("aac", "mp3"))
        finally:
            os.kill(pid, signal.SIGKILL)
        with pytest.raises(http.client.IncompleteRead):
            response.read()
    with voice.open(SPEECH, {"input": LONG, "response_format": "aac"}):
        assert ffmpeg_processes(voice)
    wait_for(lambda: not ffmpeg_processes(voice))
    voice.wait_until_idle()


def test_without_ffmpeg_only_aac_fails_and_says_why(tmp_path):
    with Server(VOICE, env={"PATH": str(tmp_path)}) as server:
        assert "cannot run ffmpeg" in server.error(SPEECH, {"input": LINE, "response_format": "aac"}, 500)["message"]
        assert all(server.speak(LINE, response_format=name) for name in ("mp3", "opus", "flac"))


def test_a_break_is_silence_of_its_length_and_is_not_said(voice):
    def speak(text, **fields):
        return samples(voice.speak(text, temperature=0, **fields))[0]

    first, second = speak("Hold on,"), speak("thank you.")
    expected = np.concatenate([np.zeros(2205), first, np.zeros(33075), second, np.zeros(220500)])
    text = """<break time="100ms"/>Hold on <break time = '1.5s' /> thank you.<break time="10s"/>"""
    assert np.array_equal(speak(text), expected)
    for speed in (0.5, 1, 3):
        assert np.array_equal(speak('<break time="1s"/>', speed=speed), np.zeros(22050))


@pytest.mark.parametrize("speed", [0.25, 0.8, 2, 4])
def test_speed_changes_the_length_and_keeps_the_pitch(voice, speed):
    def period(sound, at):
        """The one between 100 and 400 Hz that fits best."""
        part = sound[int(at) - 300 :][:600]
        return 55 + np.correlate(part, part, "full")[599:][55:220].argmax()

    plain, changed = (samples(voice.speak(LONG[:180], seed=1, speed=pace))[0] for pace in (1, speed))
    assert len(changed) == pytest.approx(len(plain) / speed, abs=1)
    loud = [at for at in range(2000, len(plain) - 2000, 2000) if plain[at - 300 :][:600].std() > plain.std()]
    assert np.median([period(changed, at / speed) / period(plain, at) for at in loud]) == pytest.approx(1, rel=0.02)


@pytest.mark.parametrize(
    ("fields", "param", "limit"),
    [
        ({"sample_rate": 22050, "response_format": "opus"}, "sample_rate", "[8000, 12000, 16000, 24000, 48000]"),
        ({"sample_rate": 96000}, "sample_rate", "44100, 48000]"),
        ({"sample_rate": "high"}, "sample_rate", "[8000"),
        ({"speed": 0.2}, "speed", "0.25"),
        ({"voice": "nobody"}, "voice", "ljspeech"),
        ({"input": 'Wait <break time="long"/>'}, "input", "500ms"),
        ({"input": 'Wait <break time="1s"'}, "input", "500ms"),
        ({"input": f'Wait <break {" " * 50} time="1s"/>'}, "input", "64 characters"),
        ({"input": 'Wait <break time="10.001s"/>'}, "input", "10 s"),
        ({"input": 'Wait <break time="9s"/>' * 34}, "input", "300 s"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_wrong_option_or_tag_is_a_400_with_its_limit(voice, fields, param, limit):
    error = voice.error(SPEECH, {"input": LINE} | fields)
    assert error["param"] == param and limit in error["message"]
