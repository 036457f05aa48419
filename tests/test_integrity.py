"""Each reply is its own, is whole however it ends, and is accounted for."""

import base64
import json
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from harness import CHAT, QWEN3_OMNI, Server, samples, user, wait_for

# All that a client may name its request by.
ALIKE = {"x-request-id": "0" * 16, "traceparent": f"00-{'a' * 32}-{'b' * 16}-01"}


@pytest.fixture(scope="module")
def server():
    with Server(*QWEN3_OMNI) as server:
        yield server


def request(text, voice="ada", seed=1, **talker):
    body = user(text, modalities=["text", "audio"], audio={"voice": voice}, user="one", request_id="one", seed=seed)
    talker = {"max_tokens": 30, "ignore_eos": True} | talker
    return body | {"max_tokens": 12, "ignore_eos": True, "temperature": 1, "stages": {"talker": talker}}


def hear(server, body):
    with server.open(CHAT, body, ALIKE) as response:
        message = json.load(response)["choices"][0]["message"]
    return message["content"], samples(message["audio"]["data"])[0], response.headers["x-request-id"]


def test_eight_texts_in_two_voices_under_one_name_match_their_solo_runs(server):
    bodies = [request(f"A shared opening, and then question {n}", ["ada", "bo"][n % 2], n) for n in range(8)]
    alone = [hear(server, body) for body in bodies]
    with server.open(CHAT, bodies[0] | {"stream": True, "max_tokens": 500}, ALIKE) as abandoned:
        abandoned.readline()
    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(lambda body: hear(server, body), bodies))
    backwards = [hear(server, body) for body in bodies[::-1]][::-1]
    for (text, sound, _), (solo_text, solo_sound, _) in zip(together + backwards, alone * 2, strict=True):
        assert text == solo_text and sound.shape == solo_sound.shape
        assert np.abs(sound - solo_sound).max() < 1e-3 < solo_sound.std()
    assert len({sound.tobytes() for _, sound, _ in alone}) == 8
    assert len({request_id for *_, request_id in alone + together + backwards}) == 24


def test_the_seed_governs_the_thinker_and_the_talker_each(server):
    first, again, other = (hear(server, request("Hello", seed=seed, temperature=1)) for seed in (1, 1, 2))
    assert first[0] == again[0] != other[0] and np.array_equal(first[1], again[1])
    greedy = [hear(server, request("Hello", seed=seed, temperature=1) | {"temperature": 0}) for seed in (1, 2)]
    assert greedy[0][0] == greedy[1][0] and not np.array_equal(greedy[0][1], greedy[1][1])


def test_unusual_sounds_are_served_or_refused_alike_alone_and_together(server):
    def outcome(recipe):
        wav = subprocess.check_output(f"ffmpeg -v error -f lavfi -i {recipe} -f wav -".split())
        sound = {"type": "input_audio", "input_audio": {"data": base64.b64encode(wav).decode(), "format": "wav"}}
        with server.open(CHAT, user([sound], max_tokens=8, temperature=0)) as response:
            reply = json.load(response)
        return response.status, reply.get("choices") or reply["error"]["message"]

    served = ["sine=r=192000:d=1 -c:a pcm_s24le", "sine=d=1 -ac 8", "sine=r=4000:d=1 -c:a pcm_u8", "anullsrc=d=1"]
    served += ["sine=d=1 -af volume=1000 -c:a pcm_f64le", "sine=d=0.03"]
    refused = {"sine=d=0.01": "at least 400 samples", "anullsrc=r=10:d=1300": "1200 s"}
    alone = [outcome(recipe) for recipe in [*served, *refused]]
    assert [status for status, _ in alone] == [200] * len(served) + [400] * len(refused)
    assert all(limit in message for limit, (_, message) in zip(refused.values(), alone[len(served) :], strict=True))
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(outcome, [*served, *refused])) == alone


@pytest.mark.parametrize(("ending", "reason"), [({}, "stop"), ({"max_tokens": 4}, "length"), ({"stop": " is"}, "stop")])
def test_the_speech_has_all_of_the_text_however_the_text_ends(voice, ending, reason):
    [choice] = voice.chat("What is the capital of Japan?", modalities=["text", "audio"], seed=3, **ending)["choices"]
    text, sound = choice["message"]["content"], samples(choice["message"]["audio"]["data"])[0]
    assert choice["finish_reason"] == reason and ("Tokyo" in text) == (not ending)
    assert np.array_equal(sound, samples(voice.speak(text, seed=3))[0])


def test_five_requests_move_every_stages_metrics_and_leave_five_whole_traces(voice):
    def counts():
        names = ["chunks_sent_total", "messages_total", "step_seconds_count", "batch_size_count"]
        of_stages = [voice.metric(f"omnistage_{name}", stage=stage) for stage in stages for name in names]
        names = ["requests_total", "first_token_seconds_count", "first_audio_seconds_count", "request_seconds_count"]
        return np.array(of_stages + [voice.metric(f"omnistage_{name}") for name in names])

    def senders(request_id):
        return {event["args"].get("from") for event in voice.json(f"/v1/traces/{request_id}")["traceEvents"]}

    stages = {row["stage"] for row in voice.stages()}
    sound = {"data": base64.b64encode(voice.speak("Count to five.")).decode(), "format": "wav"}
    body = user([{"type": "input_audio", "input_audio": sound}], modalities=["text", "audio"], max_tokens=4)
    voice.wait_until_idle()
    before, ids = counts(), [hear(voice, body)[2] for _ in range(5)]
    voice.wait_until_idle()
    wait_for(lambda: (counts() >= before + 5).all())
    assert [trace["id"] for trace in voice.json("/v1/traces")["data"][:5]] == ids[::-1]
    wait_for(lambda: all(senders(request_id) > stages for request_id in ids))
