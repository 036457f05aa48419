"""Runs the built program on loopback, and talks to it as a client does."""

import base64
import contextlib
import http.client
import io
import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
import wave
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parent.parent
PROGRAM = os.environ.get("OMNISTAGE", str(ROOT / "target/release/omnistage"))
# Reference checkpoints and answers that are not part of the project.
REFERENCE = Path(os.environ.get("OMNISTAGE_REFERENCE", ROOT.parent / "shared"))
# As in "--device cuda --dtype f32".
SERVE_FLAGS = os.environ.get("OMNISTAGE_TEST_FLAGS", "").split()
CHAT, SPEECH = "/v1/chat/completions", "/v1/audio/speech"
SPEECH_ONLY = ["--config", ROOT / "configs/speech.toml"]
QWEN3_OMNI = [ROOT / "tests/qwen3_omni/tiny", "--random-weights"]


class Failed(Exception):
    """The server said that the request failed."""


def wait_for(condition, seconds=60):
    """Returns the condition's first true value. The limit only keeps a broken build from hanging."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(0.02)
    return value


def run(*arguments, **options):
    return subprocess.run([PROGRAM, *map(str, arguments)], capture_output=True, text=True, timeout=600, **options)


class Process:
    """The program, with its log in a file. Leaving the `with` block ends it."""

    def __init__(self, *arguments, env=None):
        self.output = tempfile.NamedTemporaryFile("a")
        command = [PROGRAM, *map(str, arguments)]
        self.process = subprocess.Popen(command, stderr=self.output, env=os.environ | (env or {}))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.send_signal(signal.SIGTERM)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(5)
        self.process.kill()
        self.process.wait()
        print(self.log(), file=sys.stderr)

    def log(self):
        return Path(self.output.name).read_text()

    def logged(self, pattern):
        """Waits for a line, with time for a first download."""
        wait_for(lambda: re.search(pattern, self.log()) or self.process.poll() is not None, 600)
        found = re.search(pattern, self.log())
        assert found, self.log()
        return found


class Server(Process):
    def __init__(self, *arguments, command="serve", env=None):
        super().__init__(command, "--port", 0, *arguments, *SERVE_FLAGS, env=env)
        self.url = self.logged(r"listening on (\S+)\n")[1]
        if command == "serve":
            self.logged("ready in")

    def open(self, path, body=None, headers=None, method=None):
        """The response, whatever its status, with its body still unread."""
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        headers = {"content-type": "application/json"} | (headers or {})
        request = urllib.request.Request(self.url + path, data, headers, method=method)
        try:
            return urllib.request.urlopen(request, timeout=300)
        except urllib.error.HTTPError as error:
            return error

    def fetch(self, path, body=None):
        with self.open(path, body) as response:
            content = response.read()
            assert response.status == 200, content
            return content

    def json(self, path, body=None):
        return json.loads(self.fetch(path, body))

    def error(self, path, body=None, status=400):
        with self.open(path, body) as response:
            content = response.read()
            assert response.status == status, content[:300]
            return json.loads(content)["error"]

    def chat(self, prompt, **fields):
        return self.json(CHAT, user(prompt, **fields))

    def text(self, prompt, **fields):
        return self.chat(prompt, **fields)["choices"][0]["message"]["content"]

    def speak(self, text, **fields):
        return self.fetch(SPEECH, {"input": text, "response_format": "wav"} | fields)

    def stages(self, name=None):
        return [row for row in self.json("/v1/stages")["data"] if name in (None, row["stage"])]

    def metric(self, name, **labels):
        """The sum of a metric's series that have these labels."""
        lines = [line for line in self.fetch("/metrics").decode().splitlines() if re.match(name + "[{ ]", line)]
        wanted = [f'{label}="{value}"' for label, value in labels.items()]
        return sum(float(line.split()[-1]) for line in lines if all(label in line for label in wanted))

    def wait_until_idle(self):
        gauges = ["open_requests", "unread_bytes", "running_requests", "waiting_requests", "paused_requests"]
        gauges += ["inbox_bytes", "link_queue_bytes", "output_queue_steps", "cache_blocks_used", "stage_load"]
        wait_for(lambda: not any(row["running"] or row["waiting"] for row in self.stages()), 20)
        wait_for(lambda: not any(self.metric(f"omnistage_{gauge}") for gauge in gauges), 20)


@contextlib.contextmanager
def slow_client(server, path, body):
    """A response on a connection with a small buffer, so that the server soon feels a client that stops reading."""
    connection = http.client.HTTPConnection(server.url.removeprefix("http://"))
    connection.sock = socket.socket()
    connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 16384)
    connection.sock.settimeout(120)
    connection.sock.connect((connection.host, connection.port))
    connection.request("POST", path, json.dumps(body))
    with contextlib.closing(connection), connection.getresponse() as response:
        yield response


def user(prompt, **fields):
    return {"messages": [{"role": "user", "content": prompt}]} | fields


def events(stream):
    """The data of each server-sent event: JSON, or the string [DONE]."""
    data = [line[6:] for line in stream.decode().splitlines() if line.startswith("data: ")]
    return [item if item == "[DONE]" else json.loads(item) for item in data]


def samples(wav):
    """A WAV file, or its base64, as samples in -1..1 and their rate."""
    with wave.open(io.BytesIO(base64.b64decode(wav) if isinstance(wav, str) else wav)) as file:
        return np.frombuffer(file.readframes(2**30), "<i2") / 32768, file.getframerate()


def reference_set(name):
    """A folder of reference answers. The test is skipped where there is none."""
    folder = REFERENCE / "fixtures" / name
    if not folder.exists():
        pytest.skip(f"there is no reference set at {folder}")
    return folder


def check_conformance(folder, *arguments):
    with Server(folder / "model", "--dtype", "f32", *arguments) as server:
        command = [sys.executable, REFERENCE / "conformance.py", folder, "--url", server.url]
        result = subprocess.run(command, capture_output=True, text=True, timeout=900)
        assert result.returncode == 0, result.stdout + result.stderr
        server.wait_until_idle()
