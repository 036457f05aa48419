"""Stock clients, unchanged: the `openai` package, LiveKit's OpenAI services, and the programs in examples/."""

import asyncio
import io
import os
import subprocess
import sys

import openai
import pytest
import soundfile
from clips import probe
from harness import ROOT, Server, samples
from livekit.agents import APIConnectOptions
from livekit.plugins import openai as livekit

LINE = "The library opens early on weekdays."


@pytest.fixture(scope="module")
def voice():
    """These clients send no seed, and now and then a draw of Piper's is misheard."""
    with Server("--set=talker.sampling.seed=1") as server:
        yield server


@pytest.fixture
def client(voice):
    return openai.OpenAI(base_url=voice.url + "/v1", api_key="unused", max_retries=0)


def example(server, name, *arguments):
    command = [sys.executable, ROOT / "examples" / name, *arguments]
    env = os.environ | {"OPENAI_BASE_URL": server.url + "/v1"}
    result = subprocess.run(command, env=env, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_speech_is_mp3_by_default_and_is_transcribed_back(client):
    speech = client.audio.speech.create(model="tts-1", voice="alloy", input=LINE, extra_body={"seed": 1})
    assert speech.response.headers["content-type"] == "audio/mpeg"
    assert soundfile.info(io.BytesIO(speech.content)).format == "MP3"
    heard = client.audio.transcriptions.create(model="whisper-1", file=("line.mp3", speech.content))
    assert "library opens early" in heard.text


def test_speech_streams_with_no_private_flag(voice, client):
    speech = client.audio.speech.with_streaming_response
    with speech.create(model="gpt-4o-mini-tts", voice="coral", input=f"{LINE} " * 110) as response:
        assert next(response.iter_bytes()) and voice.stages("talker")[0]["running"] == 1
    voice.wait_until_idle()


def test_chat_has_text_and_audio_in_one_choice_for_a_listed_model_and_voice(voice, client):
    [choice] = client.chat.completions.create(
        model=client.models.list().data[0].id,
        messages=[{"role": "user", "content": "What is the capital of Japan?"}],
        modalities=["text", "audio"],
        audio={"voice": voice.json("/v1/audio/voices")["voices"][0], "format": "wav"},
    ).choices
    assert "Tokyo" in choice.message.content == choice.message.audio.transcript
    assert len(samples(choice.message.audio.data)[0]) > 22050


def test_a_refusal_is_the_packages_own_error(client):
    with pytest.raises(openai.BadRequestError) as refusal:
        client.audio.speech.create(model="tts-1", voice="nobody", input=LINE)
    assert refusal.value.param == "voice"


@pytest.mark.parametrize(
    ("speech", "listening"),
    [
        ({}, {}),
        ({"model": "tts-1", "response_format": "opus"}, {"model": "whisper-1"}),
        ({"response_format": "pcm", "speed": 1.1}, {"detect_language": True}),
    ],
    ids=["defaults", "opus-whisper-1", "pcm-any-language"],
)
def test_livekit_hears_what_it_says(voice, speech, listening):
    async def say_and_hear():
        server, once = {"base_url": voice.url + "/v1", "api_key": "unused"}, APIConnectOptions(max_retry=0)
        async with livekit.TTS(**server, **speech) as tts, livekit.STT(**server, **listening) as stt:
            sound = await tts.synthesize(LINE, conn_options=once).collect()
            assert sound.sample_rate == 24000 and 1.5 < sound.duration < 4
            return (await stt.recognize(sound, conn_options=once)).alternatives[0].text

    assert "library opens early" in asyncio.run(say_and_hear())


def test_the_speech_and_transcription_examples(voice, tmp_path):
    example(voice, "speech.py", LINE, tmp_path / "line.opus")
    assert "library opens early" in example(voice, "transcription.py", tmp_path / "line.opus")


def test_the_voice_chat_example(voice, tmp_path):
    assert "Tokyo" in example(voice, "voice_chat.py", "What is the capital of Japan?", tmp_path / "reply.wav")
    assert soundfile.info(tmp_path / "reply.wav").duration > 1


def test_the_video_example(wan, tmp_path):
    assert "completed 100%" in example(wan, "video.py", "a heron lands", tmp_path / "clip.mp4", "64x32")
    assert probe((tmp_path / "clip.mp4").read_bytes()) == ["h264,64,32,16/1,17"]
