"""Replicas that come and go under `serve`."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from harness import CHAT, SPEECH, SPEECH_ONLY, Server, events, run, slow_client, user, wait_for

STORY = {"input": "The road winds on through fields of barley. " * 12, "response_format": "wav", "seed": 1}


@pytest.fixture(scope="module")
def server():
    # A worker may be slow to load on a busy machine.
    with Server(*SPEECH_ONLY, "--set", "failover_seconds=60") as server:
        yield server


def scale(server, *counts):
    return run("scale", *counts, "--url", server.url)


def holder(server, stage):
    return wait_for(lambda: [row["pid"] for row in server.stages(stage) if row["running"]])[0]


def test_a_stage_scales_up_and_down_under_load_and_no_request_fails(server):
    whole, done = server.fetch(SPEECH, STORY | {"input": "Good morning."}), False

    def client():
        while not done:
            assert server.fetch(SPEECH, STORY | {"input": "Good morning."}) == whole

    with ThreadPoolExecutor() as pool:
        clients = [pool.submit(client) for _ in range(2)]
        try:
            assert scale(server, "talker=3").stdout == "talker: 3 ready\n"
            replicas = [row["replica"] for row in server.stages("talker")]
            assert len(replicas) == 3
            wait_for(lambda: all(server.metric("omnistage_messages_total", replica=name) for name in replicas))
            assert scale(server, "talker=1").returncode == 0
        finally:
            done = True
        [client.result() for client in clients]
    wait_for(lambda: len(server.stages("talker")) == 1)


def test_a_leaving_replica_hands_its_requests_over_without_waiting_for_them(server):
    whole = server.fetch(SPEECH, STORY)
    assert scale(server, "decoder=2").returncode == 0
    with slow_client(server, SPEECH, STORY) as response:
        # More than the losses that a request survives.
        for _ in range(2):
            wait_for(lambda: [row["state"] for row in server.stages("decoder")] == ["ready"] * 2)
            leaver = holder(server, "decoder")
            os.kill(leaver, signal.SIGTERM)
            wait_for(lambda leaver=leaver: leaver not in [row["pid"] for row in server.stages()], 20)
        assert response.read() == whole
    assert server.metric("omnistage_failovers_total", stage="decoder") == 2
    assert "was shutting down" in run("trace", "--url", server.url).stdout
    assert scale(server, "decoder=1").returncode == 0


def test_a_request_waits_for_a_restart_but_only_twice_at_a_stage(server):
    def kill(stage):
        victim = holder(server, stage)
        os.kill(victim, signal.SIGKILL)
        wait_for(lambda: victim not in [row["pid"] for row in server.stages()])

    whole = server.fetch(SPEECH, STORY)
    server.wait_until_idle()
    with slow_client(server, SPEECH, STORY) as response:
        kill("materializer"), kill("decoder"), kill("decoder")
        assert response.read() == whole
    with slow_client(server, SPEECH, STORY | {"stream_format": "sse"}) as response:
        kill("materializer"), kill("materializer"), kill("materializer")
        assert "3 times under this request" in events(response.read())[-1]["error"]["message"]
    wait_for(lambda: server.stages("materializer"))
    server.wait_until_idle()


def test_a_frozen_replica_with_no_other_fails_its_requests_within_the_deadline():
    with Server(*SPEECH_ONLY) as server, slow_client(server, SPEECH, STORY | {"stream_format": "sse"}) as response:
        os.kill(frozen := holder(server, "decoder"), signal.SIGSTOP)
        assert "the decoder stage was lost" in events(response.read())[-1]["error"]["message"]
        os.kill(frozen, signal.SIGCONT)
        # The promised deadline, which timers set and speed does not.
        assert server.json("/v1/traces")["data"][0]["seconds"] < 5


def test_a_wrong_count_is_refused_by_name(server):
    for count, problem in [("talker=0", "between 1 and 64"), ("singer=2", "no stage"), ("talker", "STAGE=N")]:
        refusal = scale(server, count)
        assert refusal.returncode == 1 and problem in refusal.stderr


def test_a_conversation_returns_to_the_replica_that_has_its_prefix():
    with Server("--config", SPEECH_ONLY[1].with_name("chat.toml"), "--replicas", "thinker=3") as server:
        wait_for(lambda: len(server.stages()) == 3)
        request, homes = user("Name a fruit.", max_tokens=2), set()
        for _ in range(6):
            with server.open(CHAT, request) as response:
                response.read()
            trace = server.json(f"/v1/traces/{response.headers['x-request-id']}")["traceEvents"]
            homes |= {event["args"]["replicas"][0] for event in trace if event["name"] == "admitted"}
            request["messages"] += [{"role": "assistant", "content": "A pear."}, {"role": "user", "content": "More."}]
        assert len(homes) == 1


@pytest.mark.parametrize(
    "fields",
    [
        {"response_format": "pcm"},
        {"response_format": "wav", "sample_rate": 8000},
        {"response_format": "flac"},
        {"speed": 1.5},
    ],
)
def test_a_long_reply_resumes_to_the_same_bytes_in_any_format(server, fields):
    body = STORY | {"input": 'On we go. <break time="2s"/> The road winds on through fields of barley. ' * 14} | fields
    whole = server.fetch(SPEECH, body)
    assert scale(server, "decoder=2").returncode == 0
    with slow_client(server, SPEECH, body) as response:
        start = response.read(len(whole) // 5)
        os.kill(holder(server, "decoder"), signal.SIGKILL)
        assert start + response.read() == whole
    assert "resumed at" in run("trace", "--url", server.url).stdout
    assert scale(server, "decoder=1").returncode == 0


def test_scaling_down_keeps_the_replica_that_lives(server):
    assert scale(server, "talker=2").returncode == 0
    oldest, newest = sorted(
        (row["pid"] for row in server.stages("talker")), key=lambda pid: psutil.Process(pid).create_time()
    )
    os.kill(oldest, signal.SIGKILL)
    wait_for(lambda: not psutil.pid_exists(oldest))
    assert scale(server, "talker=1").returncode == 0
    wait_for(lambda: [row["pid"] for row in server.stages("talker")] == [newest])
