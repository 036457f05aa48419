"""Real processes under slow clients, overload and deaths."""

import base64
import contextlib
import http.client
import json
import os
import signal
import socket
import time
from pathlib import Path

import pytest
import zmq
from harness import CHAT, SPEECH, SPEECH_ONLY, Process, Server, events, run, slow_client, user, wait_for

LONG = {
    "input": "The road winds on through fields of barley and into the hills. " * 64,
    "response_format": "wav",
    "seed": 1,
}
ENDLESS = user("Tell me a story.", modalities=["text", "audio"], stream=True, max_tokens=4000, ignore_eos=True)
SPOKEN = ["thinker", "talker", "decoder", "materializer"]
SECRET = {"OMNISTAGE_SECRET": "a secret for the tests"}


def wait_until_paused(server, count=1):
    wait_for(
        lambda: all(server.metric("omnistage_paused_requests", stage=stage) == count for stage in ("talker", "decoder"))
    )


def running(server):
    return [row["stage"] for row in server.stages() if row["running"]]


def pids(server):
    return [row["pid"] for row in server.stages()]


def is_alive(pid):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    return False


def test_a_client_that_stops_reading_pauses_only_its_own_request_in_bounded_memory(voice):
    body = LONG | {"input": LONG["input"][:1260]}
    whole = voice.fetch(SPEECH, body)
    voice.wait_until_idle()
    before = voice.metric("omnistage_tensor_bytes_sent_total", stage="materializer")
    with slow_client(voice, SPEECH, body) as response:
        wait_until_paused(voice)
        assert voice.metric("omnistage_tensor_bytes_sent_total", stage="materializer") - before < 1e6 < len(whole) / 3
        assert voice.metric("omnistage_inbox_bytes") + voice.metric("omnistage_unread_bytes") < 1.2e6
        assert running(voice) == SPOKEN[1:]
        assert len(voice.speak("Another listener is served meanwhile.")) > 50_000
        assert response.read() == whole
    voice.wait_until_idle()


def test_clients_that_leave_free_every_stage(voice):
    def descriptors():
        return len(os.listdir(f"/proc/{voice.process.pid}/fd"))

    voice.chat("Hi", modalities=["audio"], max_tokens=4)
    before = descriptors()
    for _ in range(20):
        with voice.open(CHAT, ENDLESS) as response:
            response.readline()
    # A reply that is not streamed has nothing to write that could fail.
    connection = http.client.HTTPConnection(voice.url.removeprefix("http://"))
    connection.request("POST", CHAT, json.dumps(ENDLESS | {"stream": False}))
    wait_for(lambda: running(voice) == SPOKEN)
    connection.close()
    voice.wait_until_idle()
    wait_for(lambda: descriptors() <= before)


def test_an_idle_pipeline_does_not_spin(voice):
    def ticks():
        stats = (Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].split() for pid in processes)
        return sum(int(stat[11]) + int(stat[12]) for stat in stats)

    voice.wait_until_idle()
    processes = [voice.process.pid, *pids(voice)]
    before = ticks()
    time.sleep(2)
    assert ticks() - before < 0.2 * os.sysconf("SC_CLK_TCK")


def test_ten_times_the_capacity_is_refused_while_the_admitted_go_on_and_a_stalled_one_times_out():
    with Server(*SPEECH_ONLY, "--set", "talker.max_requests=2", "--set", "stall_seconds=6") as server:
        with slow_client(server, SPEECH, LONG) as first, slow_client(server, SPEECH, LONG) as second:
            # Both places stay taken, so these answers cannot have waited for one.
            refusals = [server.open(SPEECH, LONG) for _ in range(18)]
            assert {(refusal.status, refusal.headers["retry-after"]) for refusal in refusals} == {(429, "1")}
            assert "talker" in json.load(refusals[0])["error"]["message"]
            assert len(first.read(1_000_000)) == 1_000_000
            wait_for(lambda: not any(row["running"] for row in server.stages()))
            server.wait_until_idle()
            with pytest.raises((http.client.IncompleteRead, ConnectionResetError)):
                second.read()
        assert server.speak("There is room again.")


def test_a_dead_or_frozen_worker_fails_its_requests_by_name_and_is_replaced():
    with Server("--set", "failover_seconds=0") as server:
        for stage, blow in [(stage, signal.SIGKILL) for stage in SPOKEN] + [("talker", signal.SIGSTOP)]:
            pid = server.stages(stage)[0]["pid"]
            others = set(pids(server)) - {pid}
            with server.open(CHAT, ENDLESS) as response:
                response.readline()
                os.kill(pid, blow)
                struck, last = time.monotonic(), events(response.read())[-1]
                assert f"the {stage} stage was lost" in last["error"]["message"]
                # The promised deadline, which timers set and speed does not.
                assert time.monotonic() - struck < 5
            wait_for(lambda stage=stage: not server.stages(stage))
            assert stage in server.error("/ready", status=503)["message"]
            assert stage in server.error(CHAT, ENDLESS, 503)["message"]
            server.wait_until_idle()
            if blow == signal.SIGSTOP:
                os.kill(pid, signal.SIGCONT)
            wait_for(lambda: server.open("/ready").status == 200)
            assert server.chat("Hi", modalities=["audio"], max_tokens=4)["choices"][0]["message"]["audio"]["data"]
            assert others < set(pids(server)), "nothing else restarts"


def test_a_request_begins_again_from_its_journal_on_another_replica():
    def text_and_audio(stream):
        deltas = [chunk["choices"][0]["delta"] for chunk in events(stream)[:-1]]
        audio = b"".join(base64.b64decode(delta.get("audio", {}).get("data", "")) for delta in deltas)
        return "".join(delta.get("content", "") for delta in deltas), audio, events(stream)[-1]

    request = ENDLESS | {"max_tokens": 120, "temperature": 0.8, "frequency_penalty": 0.5, "seed": 4}
    with Server("--replicas", "thinker=2", "--replicas", "decoder=2") as server:
        wait_for(lambda: len(server.stages("thinker") + server.stages("decoder")) == 4)
        undisturbed = text_and_audio(server.fetch(CHAT, request))
        for stage in ("thinker", "decoder"):
            server.wait_until_idle()
            with server.open(CHAT, request) as response:
                stream = b""
                while b'"data"' not in stream:
                    stream += response.readline()
                os.kill(next(row["pid"] for row in server.stages(stage) if row["running"]), signal.SIGKILL)
                assert text_and_audio(stream + response.read()) == undisturbed


def test_a_killed_launcher_leaves_no_process_and_its_port_serves_again():
    with Server(*SPEECH_ONLY) as server:
        workers = pids(server)
        os.kill(workers[0], signal.SIGSTOP)
        server.process.kill()
        wait_for(lambda: not any(map(is_alive, workers)), 10)
    with Process("serve", "--port", server.url.rpartition(":")[2], *SPEECH_ONLY) as again:
        again.logged("ready in")
        assert server.speak("Back again.")


def test_sigterm_refuses_new_work_and_lets_open_work_end():
    body = LONG | {"input": LONG["input"][:630]}
    with Server(*SPEECH_ONLY) as server:
        whole, workers = server.fetch(SPEECH, body), pids(server)
        with slow_client(server, SPEECH, body) as response:
            for pid in [server.process.pid, *workers]:
                os.kill(pid, signal.SIGTERM)
            wait_for(lambda: {row["state"] for row in server.stages()} == {"draining"})
            assert (
                server.error(SPEECH, body, 503)["code"] == server.error("/ready", status=503)["code"] == "shutting_down"
            )
            assert response.read() == whole
        assert server.process.wait(30) == 0 and not any(map(is_alive, workers))


def test_workers_join_over_tcp_in_any_order_and_only_with_the_secret():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"

    def worker(*stages, env=SECRET):
        return Process("worker", "--stage", *stages, "--join", address, *SPEECH_ONLY, env=env)

    assert "OMNISTAGE_SECRET" in run("gateway").stderr
    with worker("talker", "decoder") as early:
        early.logged(f"no link to the gateway at tcp://{address}")
        with Server("--listen", address, *SPEECH_ONLY, "--log=debug", command="gateway", env=SECRET) as gateway:
            with worker("materializer", env={"OMNISTAGE_SECRET": "not the right secret"}):
                gateway.logged("its secret is wrong")
                wait_for(lambda: [row["stage"] for row in gateway.stages()] == ["talker", "decoder"])
            with worker("materializer"), zmq.Context() as context, context.socket(zmq.DEALER) as peer:
                wait_for(lambda: gateway.open("/ready").status == 200)
                expected = gateway.speak("Across the wire.", seed=1)
                peer.linger, peer.identity = 0, b"L12345678"
                peer.plain_username, peer.plain_password = b"omnistage", SECRET["OMNISTAGE_SECRET"].encode()
                peer.connect(f"tcp://{address}")
                for frames, line in [
                    ([b"\x09\x00"], "protocol version 9"),
                    ([b"\x03\x00" + b"\xff" * 20], "malformed"),
                    ([b"a", b"b", b"c"], "not those of a packet"),
                ]:
                    peer.send_multipart(frames)
                    gateway.logged(line)
                dropped = gateway.log().count("a frame of over 4194304 bytes")
                peer.send(bytes((4 << 20) + 1))
                wait_for(lambda: gateway.log().count("a frame of over 4194304 bytes") > dropped)
                with context.socket(zmq.DEALER) as stranger:
                    stranger.linger = 0
                    stranger.connect(f"tcp://{address}")
                    gateway.logged("it offered no secret")
                assert gateway.speak("Across the wire.", seed=1) == expected
