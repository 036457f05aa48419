"""Every stage of every family is killed, frozen and restarted under load, in an order drawn from a seed."""

import base64
import contextlib
import io
import os
import random
import shutil
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from harness import CHAT, QWEN3_OMNI, ROOT, SPEECH, Failed, Server, user, wait_for
from traffic import events_of, fetch, joined

SEED = int(os.environ.get("OMNISTAGE_CHAOS_SEED", 0))
CLIENTS = 2


def stream(server, path, body):
    return events_of(fetch(server, path, body))


def pcm(pieces):
    return np.frombuffer(joined(pieces), "<i2") / 32768


def chat(server, content, seed, **fields):
    body = user(content, modalities=["text", "audio"], audio={"format": "pcm16"}, stream=True, seed=seed, **fields)
    chunks, last = stream(server, CHAT, body | {"temperature": 0.8, "ignore_eos": True})
    assert last == "[DONE]"
    deltas = [chunk["choices"][0]["delta"] for chunk in chunks]
    return "".join(delta.get("content", "") for delta in deltas), pcm(
        delta.get("audio", {}).get("data", "") for delta in deltas
    )


def sound(wav):
    return [{"type": "input_audio", "input_audio": {"data": base64.b64encode(wav).decode(), "format": "wav"}}]


def voice(folder):
    def ask(server, seed):
        return chat(server, sound(server.speak("Why is the sky blue?", seed=1)), seed, max_tokens=30)

    return [], ["encoder", "thinker", "talker", "decoder", "materializer"], ask, 0


def qwen3_omni(folder):
    def ask(server, seed):
        header = b"RIFF\0\0\0\0WAVEfmt \x10\0\0\0\x01\0\x01\0\x80\x3e\0\0\0\x7d\0\0\x02\0\x10\0data\0\0\0\0"
        talker = {"max_tokens": 60, "ignore_eos": True}
        noise = header + random.Random(seed).randbytes(320_000)
        return chat(server, sound(noise), seed, max_tokens=40, stages={"talker": talker})

    stages = ["encoder", "thinker", "talker", "decoder", "materializer"]
    return QWEN3_OMNI, stages, ask, 1e-3


def voxtral(folder):
    def ask(server, seed):
        body = {"input": "Some words.", "response_format": "pcm", "stream_format": "sse", "ignore_eos": True}
        deltas, done = stream(server, SPEECH, body | {"seed": seed, "max_tokens": 100})
        return done["type"], pcm(delta["audio"] for delta in deltas)

    shutil.copy(ROOT / "crates/models/src/voxtral/tiny_params.json", folder / "params.json")
    return [folder, "--random-weights"], ["talker", "decoder", "materializer"], ask, 1e-3


def wan(folder):
    def ask(server, seed):
        body = {"prompt": "a heron lands", "size": "64x64", "num_frames": 17, "num_inference_steps": 20, "seed": seed}
        return "", np.load(io.BytesIO(fetch(server, "/v1/videos/sync", body | {"response_format": "npy_f32"})))

    return [folder, "--random-weights"], ["encoder", "diffusion", "decoder", "materializer"], ask, 1e-4


@contextlib.contextmanager
def clients(work):
    """Runs `work` again and again on each of a few threads, until the block ends."""
    done = threading.Event()

    def loop(client):
        while not done.is_set():
            work(client)

    with ThreadPoolExecutor(CLIENTS) as pool:
        loops = [pool.submit(loop, client) for client in range(CLIENTS)]
        try:
            yield
        finally:
            done.set()
            [loop.result() for loop in loops]


def heal(server, frozen, count):
    wait_for(lambda: not set(frozen) & {row["pid"] for row in server.stages()})
    for pid in frozen:
        os.kill(pid, signal.SIGCONT)
    wait_for(lambda: len(server.stages()) == count, 120)
    server.wait_until_idle()


@pytest.mark.parametrize("family", [voice, qwen3_omni, voxtral, wan])
def test_every_request_is_whole_and_right_while_a_replica_is_left_and_fails_by_name_after(family, request):
    arguments, stages, ask, tolerance = family(request.getfixturevalue("tiny_wan" if family is wan else "tmp_path"))
    draw = random.Random(f"{SEED} {family.__name__}")
    settings = [f"--set={stage}.{setting}" for stage in stages for setting in ("replicas=2", f"worker={stage}")]
    with Server(*arguments, *settings) as server:
        heal(server, [], 2 * len(stages))
        undisturbed = [ask(server, client) for client in range(CLIENTS)]

        def check(client):
            (text, values), (right_text, right_values) = ask(server, client), undisturbed[client]
            assert text == right_text and values.shape == right_values.shape
            assert np.abs(values - right_values).max() <= tolerance < right_values.std()

        blows = {stage: draw.sample([signal.SIGKILL, signal.SIGSTOP], 2) for stage in stages}
        for turn in range(2):
            frozen = []
            with clients(check):
                for stage in draw.sample(stages, len(stages)):
                    time.sleep(draw.uniform(0, 0.3))
                    victim = max(server.stages(stage), key=lambda row: row["running"] + row["waiting"])["pid"]
                    os.kill(victim, blows[stage][turn])
                    frozen += [victim] * (blows[stage][turn] == signal.SIGSTOP)
            heal(server, frozen, 2 * len(stages))
        assert server.metric("omnistage_failovers_total") > 0

        stage = draw.choice(stages)
        frozen = [row["pid"] for row in server.stages(stage)]
        [os.kill(pid, signal.SIGSTOP) for pid in frozen]
        with pytest.raises((Failed, AssertionError), match=f"the {stage} stage"):
            ask(server, 0)
        heal(server, frozen, 2 * len(stages))
        check(0)
