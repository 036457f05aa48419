"""The HTTP API, as the stock OpenAI client and careless clients use it."""

import base64
import json
import re
import subprocess

import numpy as np
import openai
import pytest
from harness import CHAT, SPEECH, events, run, samples, user

QUESTION, LINE = "What is the capital of Japan?", "Good morning, and welcome aboard."


@pytest.fixture
def client(voice):
    return openai.OpenAI(base_url=voice.url + "/v1", api_key="unused", max_retries=0)


def test_chat_gives_the_same_text_and_audio_whole_and_streamed(client):
    request = user(QUESTION, model="voice", modalities=["text", "audio"], seed=5)
    whole = client.chat.completions.create(**request, audio={"voice": "alloy", "format": "pcm16"})
    usage = {"stream_options": {"include_usage": True}}
    *chunks, last = client.chat.completions.create(
        **request, audio={"voice": "nova", "format": "pcm16"}, stream=True, **usage
    )
    deltas, message = [chunk.choices[0].delta.model_dump() for chunk in chunks], whole.choices[0].message
    audio = [base64.b64decode(delta["audio"].get("data") or "") for delta in deltas]
    assert "".join(delta["content"] or "" for delta in deltas) == message.content == message.audio.transcript
    assert b"".join(audio) == base64.b64decode(message.audio.data) and sum(map(bool, audio)) > 1
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["stop"]
    assert deltas[0]["role"] == "assistant" and last.usage == whole.usage
    with client.chat.completions.stream(**request, audio={"voice": "alloy", "format": "pcm16"}) as stream:
        assert stream.get_final_completion().choices[0].message.audio.data == message.audio.data

    history = [*request["messages"], message, {"role": "user", "content": [{"type": "text", "text": "And of Italy?"}]}]
    assert "Rome" in client.chat.completions.create(model="voice", messages=history).choices[0].message.content


def test_speech_starts_while_the_thinker_still_writes(voice):
    request = user(QUESTION, modalities=["text", "audio"], stream=True, max_tokens=2000, ignore_eos=True)
    with voice.open(CHAT, request) as response:
        next(line for line in response if b'"data"' in line)
        assert voice.stages("thinker")[0]["running"] == 1
    voice.wait_until_idle()


def test_every_format_holds_the_same_speech(voice, client):
    wav, pcm = (voice.speak(LINE, seed=2, response_format=name) for name in ("wav", "pcm"))
    assert wav[4:8] == wav[40:44] == b"\xff" * 4 and wav.count(b"RIFF") == 1
    seconds = len(samples(wav)[0]) / 22050
    assert len(pcm) / 2 == pytest.approx(seconds * 24000, abs=1)

    default = client.audio.speech.create(model="tts-1", voice="alloy", input=LINE, extra_body={"seed": 2})
    assert default.response.headers["content-type"] == "audio/mpeg"
    command = ["ffmpeg", "-v", "error", "-i", "-", "-f", "s16le", "-ar", "24000", "-"]
    decoded = subprocess.run(command, input=default.content, capture_output=True, check=True).stdout
    assert 0 <= len(decoded) / 48000 - seconds < 0.12
    assert np.frombuffer(decoded, "<i2").std() == pytest.approx(np.frombuffer(pcm, "<i2").std(), rel=0.15)

    *deltas, done = events(voice.speak(LINE, seed=2, stream_format="sse"))
    assert b"".join(base64.b64decode(delta["audio"]) for delta in deltas) == wav
    assert done["type"] == "speech.audio.done" and done["usage"]["output_tokens"] > 100


def test_the_peers_fields_reach_their_stages(voice):
    spoken = {"modalities": ["text", "audio"], "seed": 1}
    ours = voice.chat(QUESTION, max_tokens=5, stages={"talker": {"max_tokens": 30}}, **spoken)
    for fields in [
        {"max_completion_tokens": 5, "talker_max_new_tokens": 30, "voice": "LJSpeech"},
        {"sampling_params_list": [{"max_tokens": 5, "detokenize": True}, {"max_tokens": 30}]},
        {"stage_sampling": {"thinker": {"max_new_tokens": 5}, "talker": {"max_tokens": 30}}, "n": 1, "tools": None},
    ]:
        theirs = voice.chat(QUESTION, **spoken | fields)
        assert theirs["choices"][0]["message"]["audio"]["data"] == ours["choices"][0]["message"]["audio"]["data"]
        assert theirs["usage"]["completion_tokens"] == 5


def test_what_stock_clients_add_changes_nothing(voice):
    plain = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": ""}, *user(QUESTION)["messages"]]
    padded = [
        {"role": "user", "name": "ada", "content": [{"type": "text", "text": "Hi", "cache_control": {}}]},
        {"role": "assistant", "content": None, "refusal": None, "tool_calls": [], "reasoning_content": "Hm."},
        plain[2],
    ]
    fields = {"store": True, "service_tier": "priority", "stream_options": {"include_obfuscation": True}}
    fields |= {"tools": [{"type": "function", "function": {"name": "f", "strict": True}}], "tool_choice": "none"}
    ours, theirs = voice.json(CHAT, {"messages": plain}), voice.json(CHAT, {"messages": padded} | fields)
    assert (theirs["choices"], theirs["usage"]) == (ours["choices"], ours["usage"])


@pytest.mark.parametrize(
    ("path", "body", "param", "limit"),
    [
        (CHAT, {}, "messages", "required"),
        (CHAT, {"messages": []}, "messages", "1 to 4096"),
        (CHAT, user(" \n"), "messages", "blank"),
        (CHAT, user(7), "messages[0].content", "string"),
        (CHAT, {"messages": [{"role": "robot", "content": "Hi"}]}, "messages[0].role", "assistant"),
        (CHAT, user("word " * 9000), "messages", "8192"),
        (CHAT, user("a" * 1_500_000), "messages", "8192"),
        (CHAT, user("Hi", max_tokens=9000), "max_tokens", "8192"),
        (CHAT, user("Hi", max_completion_tokens=0), "max_completion_tokens", "at least 1"),
        (CHAT, user("Hi", temperature=2.5), "temperature", "between 0 and 2"),
        (CHAT, user("Hi", top_p="high"), "top_p", "wrong"),
        (CHAT, user("Hi", stop=[""]), "stop", "1 to 256"),
        (CHAT, user("Hi", sampling_params_list=[{}] * 6), "sampling_params_list", "5 stages"),
        (CHAT, user([{"type": "text", "text": "Hi", "bold": True}]), "messages[0].content[0].bold", "not a supported"),
        (CHAT, user("Hi", images=["data:,"]), "messages[0].content[0].image_url", "base64"),
        (CHAT, user("Hi", n=2), "n", "except as 1"),
        (CHAT, user("Hi", colour="red"), "colour", "not a supported field"),
        (CHAT, user("Hi", modalities=["smell"]), "modalities", "audio"),
        (CHAT, user("Hi", audio={"format": "wav"}), "audio", "modalities"),
        (CHAT, user("Hi", modalities=["audio"], audio={"voice": "nobody"}), "audio.voice", "ljspeech"),
        (CHAT, user("Hi", stages={"singer": {}}), "stages.singer", "thinker"),
        (CHAT, user("Hi", stages={"talker": {"top_p": 7}}), "stages.talker.top_p", "between 0 and 1"),
        (SPEECH, {"input": " "}, "input", "blank"),
        (SPEECH, {"input": "🙂 ..."}, "input", "nothing"),
        (SPEECH, {"input": "é" * 4097}, "input", "4096"),
        (SPEECH, {"input": "Hi", "voice": ""}, "voice", "ljspeech"),
        (SPEECH, {"input": "Hi", "speed": 9}, "speed", "between 0.25 and 4.0"),
        (SPEECH, {"input": "Hi", "response_format": "midi"}, "response_format", "wav"),
        (SPEECH, {"input": "Hi", "instructions": "Whisper."}, "instructions", "not supported"),
        (SPEECH, b"[]", "body", "object"),
        (SPEECH, b'{"input": "\xff"}', None, "not JSON"),
        (SPEECH, b"[" * 100_000, None, "not JSON"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_bad_request_gets_a_400_that_names_the_field_and_its_limit(voice, path, body, param, limit):
    error = voice.error(path, body)
    assert (error["param"], error["type"]) == (param, "invalid_request_error") and limit in error["message"]


def test_other_errors_have_the_same_shape_and_every_reply_an_id(voice):
    assert voice.error(CHAT, user("Hi", model="another"), 404)["code"] == "model_not_found"
    assert voice.error(CHAT, status=405)["code"] == voice.error("/v1/nothing", status=404)["code"] == "unknown_route"
    assert voice.error(SPEECH, {"input": "x" * (2 << 20)}, 413)["code"] == "body_too_large"
    ids = [
        voice.open(*call).headers["x-request-id"]
        for call in [("/health",), ("/nothing",), (SPEECH, {}), (SPEECH, {"input": "Hi"})]
    ]
    assert len(set(ids)) == 4 and all(re.fullmatch("[0-9a-f]{16}", id) for id in ids)


def test_the_deployment_describes_itself(voice, client):
    assert [model.id for model in client.models.list()][:3] == [
        "voice",
        "openai/whisper-base",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
    ]
    assert voice.json("/v1/audio/voices")["voices"][0] == "ljspeech"
    assert (voice.json("/health"), voice.json("/ready")) == ({"status": "healthy"}, {"status": "ready"})
    rows = voice.stages()
    assert [(row["stage"], row["state"]) for row in rows] == [
        (name, "ready") for name in ("encoder", "thinker", "talker", "decoder", "materializer")
    ]
    assert len({row["pid"] for row in rows}) == 5
    status = run("status", "--url", voice.url)
    assert status.returncode == 0 and all(str(row["pid"]) in status.stdout for row in rows)


def test_bench_measures_a_spoken_reply_and_every_stages_metrics_move(voice):
    def steps():
        return np.array(
            [voice.metric("omnistage_step_seconds_count", stage=row["stage"]) for row in voice.stages()[1:]]
        )

    before = steps()
    result = run("bench", "--url", voice.url, "--clients", "1,2", "--requests", 2, "--max-tokens", 12, "--json")
    for summary in json.loads(result.stdout):
        assert (summary["completed"], summary["errors"]) == (2, [])
        assert 0 < summary["first_token_ms"]["p50"] < summary["first_audio_ms"]["p50"] <= summary["latency_ms"]["p99"]
    voice.wait_until_idle()
    assert (steps() > before).all()


def test_bench_hop_prints_a_line_for_each_size():
    sizes = re.findall(r"^(\d+) bytes: \d+ us$", run("bench", "hop").stdout, re.MULTILINE)
    assert {"4096", "4194304"} < set(sizes)
