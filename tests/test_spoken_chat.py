"""Spoken input to a text thinker: Whisper's words stand in for each sound."""

import base64
import io
import os
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from harness import CHAT, Server, events, samples, user, wait_for


def convert(*arguments, given=None):
    return subprocess.run(
        ["ffmpeg", "-v", "error", *arguments, "-"], input=given, capture_output=True, check=True
    ).stdout


def sound(data, prefix=""):
    return {"type": "input_audio", "input_audio": {"data": prefix + base64.b64encode(data).decode(), "format": "wav"}}


def outcome(server, messages, **fields):
    reply = server.json(CHAT, {"messages": messages, "max_tokens": 16} | fields)
    return reply["choices"], reply["usage"]


@pytest.fixture(scope="module")
def client(voice):
    return openai.OpenAI(base_url=voice.url + "/v1", api_key="unused", max_retries=0)


@pytest.fixture(scope="module")
def questions(voice, client):
    """Each as a WAV file, and as the words that are heard in it."""
    files = [voice.speak(text, seed=1) for text in ("What is the capital of Japan?", "And what about Italy?")]
    return [(wav, client.audio.transcriptions.create(model="whisper-1", file=io.BytesIO(wav)).text) for wav in files]


@pytest.fixture(scope="module")
def silence():
    return sound(convert("-f", "lavfi", "-i", "anullsrc=d=1", "-f", "wav"))


def test_a_spoken_question_gets_the_spoken_answer_of_its_transcript(client, questions):
    (wav, words), _ = questions
    options = {"model": "voice", "modalities": ["text", "audio"], "audio": {"voice": "alloy", "format": "wav"}}
    typed = client.chat.completions.create(**user(words, seed=3, max_tokens=16, **options))
    expected = typed.choices[0].message
    assert "Tokyo" in expected.content and len(samples(expected.audio.data)[0]) > 22050
    stereo = convert("-i", "-", "-ac", "2", "-ar", "48000", "-f", "wav", given=wav)
    for part in sound(wav), sound(stereo, "data:audio/wav;base64,"):
        spoken = client.chat.completions.create(**user([part], seed=3, max_tokens=16, **options))
        message = spoken.choices[0].message
        assert (message.content, message.audio.data, spoken.usage) == (
            expected.content,
            expected.audio.data,
            typed.usage,
        )


def test_each_sound_of_a_conversation_gets_its_own_words(voice, questions, silence):
    def conversation(first, second):
        turns = [("system", "Be brief."), ("user", first), ("assistant", "Tokyo."), ("user", second)]
        return [{"role": role, "content": content} for role, content in turns]

    (first, first_words), (second, second_words) = questions
    spoken = conversation([sound(first), silence], [{"type": "text", "text": "Thanks."}, sound(second)])
    assert outcome(voice, spoken) == outcome(voice, conversation(first_words, f"Thanks.\n{second_words}"))
    assert outcome(voice, user([silence])["messages"]) == outcome(voice, user("...")["messages"])
    voice.wait_until_idle()


def test_what_does_not_fit_is_a_400_before_or_after_the_words(voice, questions):
    png = base64.b64encode(convert("-f", "lavfi", "-i", "testsrc", "-frames:v", "1", "-c", "png", "-f", "image2pipe"))
    error = voice.error(CHAT, user([{"type": "image_url", "image_url": {"url": "data:;base64," + png.decode()}}]))
    assert error["param"] == "messages[0].content[0].image_url" and "sound" in error["message"]
    room = 8192 - voice.chat("Hi", max_tokens=1)["usage"]["prompt_tokens"]
    # The second fits until its words are known.
    for max_tokens in room + 1, room:
        parts = [{"type": "text", "text": "Hi"}, sound(questions[0][0])]
        error = voice.error(CHAT, user(parts, max_tokens=max_tokens, stream=True))
        assert error["param"] == "max_tokens" and (f"at most {room}," in error["message"]) == (max_tokens > room)
    voice.wait_until_idle()


def test_the_reply_is_the_same_after_the_loss_of_the_encoder_and_of_the_thinker(questions, tmp_path):
    config = tmp_path / "listening.toml"
    config.write_text(
        'name = "listening"\nedges = [["encoder", "thinker"]]\n'
        'stages.encoder = { model = "openai/whisper-base", replicas = 2 }\n'
        'stages.thinker = { model = "HuggingFaceTB/SmolLM2-135M-Instruct", replicas = 2 }\n'
    )
    options = {"max_tokens": 80, "ignore_eos": True, "temperature": 1, "seed": 1}
    request = user([sound(wav) for wav, _ in questions * 2], **options)

    def kill(stage):
        os.kill(wait_for(lambda: [row["pid"] for row in server.stages(stage) if row["running"]], 10)[0], signal.SIGKILL)

    with Server("--config", config) as server, ThreadPoolExecutor(1) as pool:
        wait_for(lambda: len(server.stages()) == 4)
        whole = pool.submit(server.json, CHAT, request)
        kill("encoder")
        expected = server.text("\n".join(words for _, words in questions * 2), **options)
        assert whole.result()["choices"][0]["message"]["content"] == expected
        server.wait_until_idle()
        with server.open(CHAT, request | {"stream": True}) as response:
            stream = b"".join(response.readline() for _ in range(6))
            kill("thinker")
            chunks = events(stream + response.read())[:-1]
        assert "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks) == expected


def test_a_chats_options_for_the_encoder_reach_it(voice, questions):
    request = user([sound(questions[0][0])], stages={"encoder": {"top_k": 3}})
    assert "encoder" in voice.error(CHAT, request)["message"]
