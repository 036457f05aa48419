"""Busy stages, crowds and clients that leave. Where time matters, the model is a stand-in that sleeps."""

import contextlib
import http.client
import json
import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor, wait

import psutil
import pytest
from harness import CHAT, QWEN3_OMNI, ROOT, SPEECH, Server, events, run, slow_client, user, wait_for

# The stand-in gives a chunk of 80 ms for each character.
CHUNK_BYTES = 3840
CHUNKS = "omnistage_chunks_sent_total"


def stand_in(*settings):
    return Server(ROOT / "benches/stand-in", *(f"--set={setting}" for setting in settings))


def speech(chunks, **fields):
    return {"input": "x" * chunks, "response_format": "pcm"} | fields


@contextlib.contextmanager
def posted(server, body):
    """A request whose client leaves at the end of the block, having read nothing."""
    with contextlib.closing(http.client.HTTPConnection(server.url.removeprefix("http://"))) as connection:
        connection.request("POST", SPEECH, json.dumps(body))
        yield


@pytest.fixture(scope="module")
def quick():
    with stand_in(*(f"{stage}.max_requests=64" for stage in ("talker", "decoder", "materializer"))) as server:
        yield server


def test_a_step_longer_than_the_deadline_is_no_death_and_who_leaves_its_queue_costs_no_step():
    with stand_in("decoder.options.step_ms=4500") as server, ThreadPoolExecutor() as pool:
        replicas = [row["replica"] for row in server.stages()]
        reply = pool.submit(server.fetch, SPEECH, speech(1))
        wait_for(lambda: server.stages("decoder")[0]["busy"] > 0)
        with posted(server, speech(100)):
            wait_for(lambda: server.metric("omnistage_open_requests") == 2)
        while wait([reply], 0.1).not_done:
            assert server.json("/ready")
        assert len(reply.result()) == CHUNK_BYTES
        server.wait_until_idle()
        assert [row["replica"] for row in server.stages()] == replicas and "lost" not in server.log()
        # One chunk, and its end.
        wait_for(lambda: server.metric(CHUNKS, stage="decoder") == 2)


def test_leaving_in_mid_upload_or_with_chunks_on_their_way_touches_no_other_request(quick):
    address, decoder = quick.url.removeprefix("http://").split(":"), quick.stages("decoder")[0]["pid"]
    with slow_client(quick, SPEECH, speech(2000)) as neighbour:
        with socket.create_connection(address) as torn:
            torn.sendall(f"POST {SPEECH} HTTP/1.1\r\nhost: {address[0]}\r\ncontent-length: 999\r\n\r\n{{".encode())
        for _ in range(5):
            with quick.open(SPEECH, speech(4000)) as response:
                response.read(CHUNK_BYTES)
                # What was sent to it meanwhile comes after the request is over.
                os.kill(decoder, signal.SIGSTOP)
            os.kill(decoder, signal.SIGCONT)
        wait_for(lambda: [row["running"] + row["waiting"] for row in quick.stages()] == [1, 1, 1])
        assert neighbour.read() == bytes(2000 * CHUNK_BYTES)
    quick.wait_until_idle()
    assert quick.metric(CHUNKS, stage="talker") < 2000 + 5 * 2000 and "WARN" not in quick.log()


def test_the_refused_take_no_step_from_the_admitted():
    """The replies are too long for the kernel's buffers, so they keep their places."""
    with stand_in("talker.max_requests=2") as server:
        with slow_client(server, SPEECH, speech(4000)) as first, slow_client(server, SPEECH, speech(4000)) as second:
            with ThreadPoolExecutor(18) as pool:
                list(pool.map(lambda _: server.error(SPEECH, speech(1000), 429), range(18)))
            assert len(first.read()) == len(second.read()) == 4000 * CHUNK_BYTES
        server.wait_until_idle()
        wait_for(lambda: server.metric(CHUNKS, stage="talker") == server.metric(CHUNKS, stage="decoder") == 2 * 4001)


def test_bench_reports_underruns_beside_the_first_audio_for_1_8_and_32_players(quick, tmp_path):
    (tmp_path / "prompts").write_text("xxxxxx\n")
    flags = ["--workload", "speech", "--prompts", tmp_path / "prompts", "--json", "--requests", 32]
    summaries = json.loads(run("bench", "--url", quick.url, "--clients", "1,8,32", *flags).stdout)
    assert [(summary["clients"], summary["completed"]) for summary in summaries] == [(1, 32), (8, 32), (32, 32)]
    for summary in summaries:
        assert summary["first_audio_ms"]["p50"] > 0 and bool(summary["underruns"]) == bool(
            summary["longest_underrun_ms"]
        )


def test_a_stream_that_outlasts_the_grace_period_is_broken_and_every_process_exits():
    with stand_in("decoder.options.step_ms=100", "drain_seconds=1") as server:
        workers = [psutil.Process(row["pid"]) for row in server.stages()]
        with server.open(SPEECH, speech(4000)) as response:
            server.process.terminate()
            with pytest.raises((http.client.IncompleteRead, ConnectionResetError)):
                response.read()
        assert server.process.wait(30) == 0 and not any(worker.is_running() for worker in workers)


def test_a_thousand_dropped_streams_leave_no_slot_block_descriptor_or_memory():
    def drop(number):
        body = user(f"Question {number}", modalities=["text", "audio"], stream=True, max_tokens=500, ignore_eos=True)
        with server.open(CHAT, body) as response:
            assert response.status == 200 and events(next(line for line in response if b'"data"' in line))

    def after(numbers):
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(drop, numbers))
        server.wait_until_idle()
        return sum(process.memory_info().rss for process in processes)

    def shared():
        return {area.path for process in processes for area in process.memory_maps() if "/shm" in area.path}

    with Server(*QWEN3_OMNI, "--set=keep_traces=16") as server:
        processes = [psutil.Process(server.process.pid), *psutil.Process(server.process.pid).children()]
        after(range(4))
        descriptors = sum(process.num_fds() for process in processes)
        half, whole = after(range(500)), after(range(500, 1000))
        wait_for(lambda: sum(process.num_fds() for process in processes) <= descriptors)
        assert whole - half < 8e6 and not shared()
