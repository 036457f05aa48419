"""The rows of docs/limits.md: the last value that is taken, the first that is not, and /health throughout."""

import contextlib
import functools
import http.client
import http.server
import io
import json
import os
import random
import re
import select
import socket
import struct
import subprocess
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor

import harness
import psutil
import pytest
from clips import CLIP, IMAGE, IMAGES, JOBS, SYNC
from forms import form
from harness import CHAT, SPEECH, Server, user, wait_for
from PIL import Image
from test_access import SECRET
from test_qwen3_omni import part
from websockets.sync.client import connect

LISTEN, MIB = "/v1/audio/transcriptions", 1 << 20
HEALTH = b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"
MEMORY = "omnistage_request_memory_bytes"


def gateway(*settings, **variables):
    """It has no stages, so a request that passes every limit gets a 503."""
    arguments = ["--listen", "127.0.0.1:0", *(f"--set={setting}" for setting in settings)]
    return Server(*arguments, command="gateway", env=SECRET | variables)


@pytest.fixture(scope="module")
def bare():
    with gateway() as server:
        yield server


@pytest.fixture
def dial():
    """Opens a connection, and sends it some bytes."""
    with contextlib.ExitStack() as connections:

        def dial(server, sent=b""):
            connection = socket.create_connection(("127.0.0.1", int(server.url.rsplit(":")[-1])), timeout=60)
            connections.enter_context(connection).sendall(sent)
            return connection

        yield dial


def head(length, path=CHAT, kind="application/json"):
    return (
        f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Type: {kind}\r\nContent-Length: {length}\r\n\r\n".encode()
    )


def answer(connection):
    response = http.client.HTTPResponse(connection)
    response.begin()
    return response.status, response.read()


def is_closed(connection):
    with contextlib.suppress(BlockingIOError):
        connection.setblocking(False)
        return connection.recv(1) == b""


def status(server, *request):
    with server.open(*request) as response:
        return response.status


def peak_mib(server):
    with open(f"/proc/{server.process.pid}/status") as lines:
        return next(int(line.split()[1]) >> 10 for line in lines if line.startswith("VmHWM"))


def padded(body, length):
    return json.dumps(body).encode().ljust(length)


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


def tools(count, description=""):
    return [{"function": {"name": f"f{index}", "description": description}} for index in range(count)]


def wav(seconds, rate=8000):
    header = struct.pack("<4sI8sIHHIIHH4sI", b"RIFF", 0, b"WAVEfmt ", 16, 1, 1, rate, 2 * rate, 2, 16, b"data", 0)
    return header + bytes(2 * round(seconds * rate))


def png(width, height):
    Image.new("1", (width, height)).save(file := io.BytesIO(), "png")
    return file.getvalue()


def made(folder, name, source, *options):
    subprocess.run(["ffmpeg", "-v", "error", "-f", "lavfi", "-i", source, *options, folder / name], check=True)
    return (folder / name).read_bytes()


def programs(folder, **scripts):
    """A PATH that has these stand-ins first."""
    for name, script in scripts.items():
        (folder / name).write_text(f"#!/bin/sh\n{script}")
        (folder / name).chmod(0o700)
    return f"{folder}:{os.environ['PATH']}"


ROWS = {
    "body": (2 * MIB, lambda n: (SPEECH, padded({"input": "Hi"}, n))),
    "body with media": (64 * MIB, lambda n: (CHAT, padded(user("Hi"), n))),
    "depth": (127, lambda n: (CHAT, user("Hi", metadata=nested(n - 1))), "recursion limit"),
    "values": (250_000, lambda n: (CHAT, user('",[{' * 99, metadata=[0] * (n - 5)))),
    "messages": (4096, lambda n: (CHAT, {"messages": user("Hi")["messages"] * n})),
    "parts": (256, lambda n: (CHAT, user([{"type": "text", "text": "a"}] * n))),
    "text": (2 * MIB, lambda n: (CHAT, user("a" * n))),
    "tools": (128, lambda n: (CHAT, user("Hi", tools=tools(n)))),
    "tool bytes": (MIB, lambda n: (CHAT, user("Hi", tools=tools(1, "a" * (n - 43))))),
    "stops": (16, lambda n: (CHAT, user("Hi", stop=["a"] * n))),
    "stop bytes": (256, lambda n: (CHAT, user("Hi", stop="a" * n))),
    "stop ids": (16, lambda n: (CHAT, user("Hi", stop_token_ids=[1] * n))),
    "speech": (4096, lambda n: (SPEECH, {"input": "é" * n})),
    "media parts": (32, lambda n: (CHAT, user([part("audio", wav(0.1))] * n))),
    "sound": (1200, lambda n: (CHAT, user([part("audio", wav(n, 16000))]))),
    "pixels": (50_000_000, lambda n: (CHAT, user([part("image", png(10_000, -(-n // 10_000)))]))),
    "frames": (256, lambda n: (CHAT, user("Hi", video_max_frames=n))),
}


@pytest.mark.parametrize("row", ROWS)
def test_a_request_at_a_limit_passes_and_one_past_it_is_told_the_limit(bare, row):
    limit, request, *words = ROWS[row]
    assert status(bare, *request(limit)) == 503
    error = bare.error(*request(limit + 1), status=413 if row.startswith("body") else 400)
    assert (*words, str(limit))[0] in error["message"]
    wait_for(lambda: bare.metric(MEMORY) == 0)


def test_a_body_is_refused_by_its_declared_length_or_as_it_comes(bare, dial):
    for request in (head(1 << 40), head(2049 * MIB, LISTEN, "multipart/form-data; boundary=b")):
        assert answer(dial(bare, request))[0] == 413
    chunked = head(0, SPEECH).replace(b"Content-Length: 0", b"Transfer-Encoding: chunked")
    assert answer(dial(bare, chunked + (b"100000\r\n" + b" " * MIB + b"\r\n") * 3))[0] == 413
    assert status(bare, LISTEN, *form({"file": wav(1), "prompt": "a" * 65536})) == 413


def test_headers_are_limited_in_size_and_number(bare, dial):
    for extra, expected in [(b"a: b\r\n" * 95, 200), (b"a: b\r\n" * 96, 431), (b"a: " + b"b" * 120_000 + b"\r\n", 200)]:
        assert answer(dial(bare, HEALTH[:-2] + extra + b"\r\n"))[0] == expected
    assert answer(dial(bare, HEALTH[:-2] + b"a: " + b"b" * (128 << 10)))[0] == 431


def test_slow_headers_slow_bodies_and_idle_connections_are_ended(dial):
    with gateway("idle_seconds=2") as server:
        kept, again = (dial(server, HEALTH) for _ in range(2))
        assert answer(kept)[0] == answer(again)[0] == 200
        again.sendall(HEALTH[:-2])
        upload = head(MIB, LISTEN, "multipart/form-data; boundary=edge0") + form({"file": "a"})[0][:-13]
        slow = [again, *(dial(server, sent) for sent in (b"", HEALTH[:-2], head(MIB), upload))]
        trickling, steady = dial(server, head(MIB)), dial(server, head(MIB))

        def is_refused():
            assert server.json("/health")
            steady.sendall(b" " * 4096)
            trickling.sendall(b" ")
            return select.select([trickling], [], [], 0.1)[0]

        wait_for(is_refused)
        assert not select.select([steady], [], [], 0)[0]
        assert [answer(connection)[0] for connection in (trickling, *slow)] == [408] * 6
        wait_for(lambda: is_closed(kept))


def test_idle_connections_make_room_and_busy_ones_get_a_429_within_the_descriptor_limit(dial, tmp_path, monkeypatch):
    programs(tmp_path, limited=f'ulimit -n 256; exec "{harness.PROGRAM}" "$@"')
    monkeypatch.setattr(harness, "PROGRAM", tmp_path / "limited")
    with gateway("idle_seconds=600") as server:
        assert "allows 64 of the 4096" in server.log()
        first, idle = dial(server, head(2)), []
        assert server.json("/health")
        for _ in range(20):
            idle += [dial(server, HEALTH[:-2]) for _ in range(20)]
            assert server.json("/health")
        wait_for(lambda: sum(not is_closed(connection) for connection in idle) < 64)

        busy = [dial(server, head(2)) for _ in range(59)]
        wait_for(lambda: status(server, "/v1/models") == 429)
        assert "56 open requests" in server.error("/v1/models", status=429)["message"] and server.json("/health")
        first.sendall(b"{}")
        assert answer(first)[0] == 400
        for connection in (first, *busy, *idle):
            connection.close()
        wait_for(lambda: {one.status for one in psutil.Process(server.process.pid).net_connections()} == {"LISTEN"}, 20)
        assert server.json("/v1/models")


def test_large_bodies_and_media_share_one_budget_and_small_requests_pass(dial):
    with gateway(f"request_memory_bytes={64 * MIB}") as server:
        at_rest, large, picture = peak_mib(server), padded(user("Hi"), 24 * MIB), user([part("image", png(3000, 3000))])
        holder = dial(server, head(len(large)) + large[:-1])
        wait_for(lambda: server.metric(MEMORY) > 47 * MIB)
        with ThreadPoolExecutor(16) as pool:
            assert set(pool.map(lambda _: status(server, CHAT, large), range(16))) == {429}
        assert peak_mib(server) < at_rest + 128
        for body in (picture, user("Hi", metadata=[0] * 200_000)):
            assert f"{64 * MIB} bytes of memory" in server.error(CHAT, body, 429)["message"]
        assert status(server, CHAT, user("Hi")) == 503 and server.json("/health")
        holder.sendall(b" ")
        assert answer(holder)[0] == status(server, CHAT, picture) == 503
        wait_for(lambda: server.metric(MEMORY) == 0)


def test_a_whole_reply_is_counted_until_its_client_has_taken_it():
    pauses = {"input": "Hi" + '<break time="10s"/>' * 10, "response_format": "wav", "stream": False, "seed": 1}
    with Server(*harness.SPEECH_ONLY, f"--set=request_memory_bytes={6 * MIB}") as server:
        with harness.slow_client(server, SPEECH, pauses) as unread:
            assert server.metric(MEMORY) > 3 * MIB and server.error(SPEECH, pauses, 429)
            assert len(server.fetch(SPEECH, pauses | {"stream": True})) == len(unread.read())
        wait_for(lambda: server.metric(MEMORY) == 0)


def test_files_that_would_decode_to_gigabytes_are_refused_in_little_memory(tmp_path):
    image = bytearray(png(8, 8))
    image[16:24] = struct.pack(">II", 60_000, 60_000)
    image[29:33] = struct.pack(">I", zlib.crc32(image[12:29]))
    # Each of its samples becomes 16,000.
    hours = wav(100_000, rate=1)
    days = made(tmp_path, "still.mp4", "color=s=16x16:r=0.001", "-frames:v", "300")
    with gateway() as server:
        at_rest = peak_mib(server)
        for kind, file, words in [("image", image, "50000000"), ("audio", hours, "1200 s"), ("video", days, "1200 s")]:
            assert words in server.error(CHAT, user([part(kind, file)]))["message"]
        with server.open(LISTEN, *form({"file": hours})) as response:
            assert response.status == 400 and b"14400 s" in response.read()
        assert "250000 JSON values" in server.error(CHAT, b"[" + b"0," * (8 * MIB) + b"0]")["message"]
        assert peak_mib(server) < at_rest + 100
        many = user([part("image", png(7000, 7000))] * 32)
        assert f"{512 * MIB} decoded bytes" in server.error(CHAT, many)["message"] and peak_mib(server) < 1200


def test_eight_files_are_decoded_at_once_and_the_queues_behind_them_are_bounded(tmp_path, dial):
    (tmp_path / "hold").touch()
    path = programs(tmp_path, ffmpeg=f"while [ -e {tmp_path}/hold ]; do sleep 0.2; done; exit 1", ffprobe="exit 1")
    chat, (upload, headers) = json.dumps(user([part("audio", b"ID3")])).encode(), form({"file": b"ID3"})
    with gateway(PATH=path) as server:
        try:
            for most, request in [
                (256, head(len(chat)) + chat),
                (128, head(len(upload), LISTEN, *headers.values()) + upload),
            ]:
                waiting = [dial(server, request) for _ in range(most + 1)]
                (refused,), *_ = select.select(waiting, [], [], 60)
                assert answer(refused)[0] == 429 and server.json("/health")
                wait_for(lambda: len(psutil.Process(server.process.pid).children()) == 8)
        finally:
            (tmp_path / "hold").unlink()


def test_long_recordings_are_limited_in_number(dial, tmp_path):
    endless = {"PATH": programs(tmp_path, ffmpeg="exec cat /dev/zero", ffprobe="""echo '{"streams": []}'""")}
    upload, headers = form({"file": b"ID3"})
    alone = ["--config", harness.ROOT / "configs/transcription.toml", "--set=encoder.max_requests=100"]
    with Server(*alone, env=endless) as server:
        waiting = [dial(server, head(len(upload), LISTEN, *headers.values()) + upload) for _ in range(65)]
        assert answer(select.select(waiting, [], [], 60)[0][0])[0] == 429
        assert len([child for child in psutil.Process(server.process.pid).children() if child.name() == "cat"]) == 64
        for connection in waiting:
            connection.close()


def test_uploads_are_limited_in_total_size(bare, dial):
    """Each takes 32 MiB of the 4 GiB at a time."""
    start = head(1024 * MIB, LISTEN, "multipart/form-data; boundary=edge0") + form({"file": "a"})[0][:-13]
    small, large = (form({"file": wav(1).ljust(size, b"\0")}) for size in (MIB, 33 * MIB))
    held = [dial(bare, start) for _ in range(129)]
    [refused] = select.select(held, [], [], 60)[0]
    held.remove(refused)
    assert b" 429 " in refused.recv(20) and status(bare, LISTEN, *small) == 429
    held.pop().close()
    wait_for(lambda: status(bare, LISTEN, *small) == 503)
    with bare.open(LISTEN, *large) as response:
        assert response.status == 429 and str(4096 * MIB).encode() in response.read()
    for connection in held:
        connection.close()
    wait_for(lambda: status(bare, LISTEN, *large) == 503)


def test_ffmpeg_is_limited_in_cpu_time_and_memory(tmp_path):
    path = programs(tmp_path, ffmpeg="while :; do :; done", ffprobe="""echo '{"streams": [{"codec_type": "audio"}]}'""")
    with gateway(PATH=path) as server, ThreadPoolExecutor() as pool:
        error = pool.submit(server.error, CHAT, user([part("audio", b"ID3")]))
        (child,) = wait_for(psutil.Process(server.process.pid).children)
        try:
            limits = {psutil.RLIMIT_CPU: 120, psutil.RLIMIT_DATA: 2048 * MIB}
            wait_for(lambda: all(child.rlimit(kind) == (most, most) for kind, most in limits.items()))
        finally:
            child.rlimit(psutil.RLIMIT_CPU, (1, 1))
        assert "120 s of CPU time or 2 GiB" in error.result()["message"]


@pytest.mark.parametrize("name", ["a.mp3", "a.aac", "a.flac", "a.opus", "a.m4a", "a.webm"])
def test_a_damaged_sound_is_refused_unless_little_of_it_is_lost(bare, tmp_path, name):
    options = ["-cluster_time_limit", "500", "-movflags", "+faststart"]
    file = made(tmp_path, name, "anoisesrc=d=15:r=16000:a=0.2:seed=1", *options)
    third, junk = len(file) // 3, random.Random(0).randbytes
    harmless = [file[:third] + junk(40) + file[third + 40 :], file[:-100], file + b"APETAGEX" + junk(third)]
    harmful = [file[:third] + hole + file[2 * third :] for hole in (junk(third), bytes(third))]
    if name == "a.mp3":
        harmless.append(file + b"ID3\4\0\0\0\4\0\0" + junk(1 << 16) + file)
    if name in ("a.flac", "a.m4a", "a.webm"):
        harmful.append(file[: 2 * third])
    assert [status(bare, LISTEN, *form({"file": file})) for file in harmless] == [503] * len(harmless)
    for file in harmful:
        assert re.search(r"is damaged: about [4-6]\.\d s", bare.error(CHAT, user([part("audio", file)]))["message"])


def test_bare_aac_is_not_refused_for_a_length_that_is_guessed_from_its_quiet_start(bare, tmp_path):
    file = made(tmp_path, "a.aac", "anoisesrc=d=80:r=16000,adelay=10s", "-aac_coder", "fast", "-b:a", "90k")
    assert status(bare, CHAT, user([part("audio", file)])) == 503


def test_a_sound_is_not_refused_for_a_length_that_its_header_gives_wrongly(bare, tmp_path):
    guessed = made(tmp_path, "a.mp3", "anoisesrc=d=350:r=44100,adelay=10s", "-q:a", "0", "-write_xing", "0")
    late = made(tmp_path, "a.ogg", "sine=d=70:r=16000", "-output_ts_offset", "3000")
    assert [status(bare, CHAT, user([part("audio", file)])) for file in (guessed, late)] == [503, 503]


def test_a_fetch_is_limited_in_size(tmp_path):
    (tmp_path / "large").write_bytes(bytes(64 * MIB + 1))
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as host:
        threading.Thread(target=host.handle_request, daemon=True).start()
        address = f"127.0.0.1:{host.server_port}"
        with gateway(f'media_hosts=["{address}"]') as server:
            assert str(64 * MIB) in server.error(CHAT, user("Hi", images=[f"http://{address}/large"]))["message"]


def test_clips_are_limited_in_prompt_steps_rate_and_number(wan):
    for name, limit in [("prompt", 32 << 10), ("negative_prompt", 32 << 10), ("fps", 120), ("n", 10)]:
        path, body = (IMAGES, IMAGE) if name == "n" else (SYNC, CLIP)
        at, past = (body | {name: "a" * n if "prompt" in name else n} for n in (limit, limit + 1))
        assert wan.fetch(path, at) and str(limit) in wan.error(path, past)["message"]
    job = wan.json(JOBS, CLIP | {"num_inference_steps": 1000})
    assert status(wan, f"{JOBS}/{job['id']}", None, None, "DELETE") == 200
    assert "1 to 1000" in wan.error(JOBS, CLIP | {"num_inference_steps": 1001})["message"]


def test_a_clips_limit_is_named_inside_a_chats_video(omni):
    for name, value in [("num_inference_steps", 1001), ("width", 33), ("fps", 121)]:
        error = omni.error(CHAT, user("Hi", modalities=["video"], video={name: value}))
        assert error["param"] == f"video.{name}" and error["message"].startswith(f"`video.{name}`")


def test_prompts_of_2_mib_are_refused_by_their_start_and_the_stage_goes_on(voice):
    before, texts = voice.stages("thinker")[0]["replica"], ["a" * 2 * MIB, "é1" * (MIB // 2), "to be " * (MIB // 3)]
    with ThreadPoolExecutor(3) as pool:
        errors = pool.map(lambda text: voice.error(CHAT, user(text)), texts)
        assert voice.json("/health") and voice.text("Hi", max_tokens=2)
        assert all("8192 tokens; its first" in error["message"] for error in errors)
    assert voice.stages("thinker")[0]["replica"] == before and voice.json("/ready")


def test_a_sockets_message_is_limited_in_values_too(voice):
    with connect(voice.url.replace("http", "ws") + SPEECH + "/stream") as stream:
        stream.send(json.dumps({"type": "session.config", "metadata": [0] * 250_000}))
        assert "250000 JSON values" in stream.recv(60)
