"""Times every feature through each interface, on small and large inputs, alone and under load.

Speech and text are on real weights. Video is on a tiny random model, so it times all but a real model's arithmetic.
"""

import argparse
import base64
import json
import random
import statistics
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from serving import PROGRAM, ROOT, Server, serve
from websockets.sync.client import connect

NOUNS = "harbour orchard bridge kitchen library market river station garden mountain letter window".split()
VERBS = "passed reached found left crossed painted watched remembered".split()
TINY_WAN = [str(ROOT / "tests/wan/tiny"), "--random-weights"]
# Yields whenever output comes.
Case = Callable[[Server, int], Iterator[object]]
draw = random.Random()


def prose(sentences: int) -> str:
    """New each time, so that no cache holds it. A sentence is about 3 s of speech."""
    words = ((draw.choice(VERBS), *draw.sample(NOUNS, 2)) for _ in range(sentences))
    return " ".join("They {} the {} beside the old {}.".format(*choice) for choice in words)


def recording(server: Server, sentences: int) -> bytes:
    body = {"input": prose(sentences), "response_format": "wav", "sample_rate": 16000}
    return bytes(server.open("/v1/audio/speech", body).read())


def speech(fields: dict[str, object], server: Server, sentences: int) -> Iterator[object]:
    with server.open("/v1/audio/speech", {"input": prose(sentences)} | fields) as response:
        # A header alone is no audio.
        yield response.read(400)
        yield response.read()


def chat(fields: dict[str, object], server: Server, sentences: int, content: object = None) -> Iterator[object]:
    message = {"role": "user", "content": content or prose(sentences) + " Go on with the story."}
    body = {"messages": [message], "max_tokens": 32, "ignore_eos": True} | fields
    wanted = b'"data"' if "modalities" in fields else b'"content"'
    with server.open("/v1/chat/completions", body) as response:
        yield from (line for line in response if wanted in line)


def spoken_question(server: Server, sentences: int) -> Iterator[object]:
    part = {"type": "input_audio", "input_audio": {"data": base64.b64encode(recordings[sentences].pop()).decode()}}
    return chat({"modalities": ["text", "audio"], "stream": True}, server, sentences, [part])


def transcription(stream: bool, server: Server, sentences: int) -> Iterator[object]:
    field = '--border\r\ncontent-disposition: form-data; name="{}"{}\r\n\r\n'.format
    head = field("stream", "") + f"{json.dumps(stream)}\r\n" + field("file", '; filename="clip.wav"')
    body = head.encode() + recordings[sentences].pop() + b"\r\n--border--\r\n"
    headers = {"content-type": "multipart/form-data; boundary=border"}
    with urllib.request.urlopen(
        urllib.request.Request(server.url + "/v1/audio/transcriptions", body, headers)
    ) as reply:
        yield from reply


def converse(server: Server, path: str, messages: list[dict[str, object]], audio: str, end: str) -> Iterator[object]:
    with connect(server.url.replace("http", "ws", 1) + path, max_queue=None) as socket:
        for message in messages:
            socket.send(json.dumps(message))
        for frame in socket:
            kind = audio if isinstance(frame, bytes) else json.loads(frame)["type"]
            assert kind != "error", frame
            if kind in (audio, end):
                yield frame
            if kind == end:
                return


def speech_socket(server: Server, sentences: int) -> Iterator[object]:
    text: list[dict[str, object]] = [{"type": "input.text", "text": word + " "} for word in prose(sentences).split()]
    messages = [{"type": "session.config", "stream_audio": True}, *text, {"type": "input.done"}]
    return converse(server, "/v1/audio/speech/stream", messages, "audio", "session.done")  # type: ignore[arg-type]


def realtime(server: Server, sentences: int) -> Iterator[object]:
    listening = {"format": {"rate": 16000}, "turn_detection": None}
    messages: list[dict[str, object]] = [
        {
            "type": "session.update",
            "session": {"audio": {"input": listening}, "max_output_tokens": 32, "ignore_eos": True},
        },
        {"type": "input_audio_buffer.append", "audio": base64.b64encode(recordings[sentences].pop()[44:]).decode()},
        {"type": "input_audio_buffer.commit"},
        {"type": "response.create"},
    ]
    return converse(server, "/v1/realtime", messages, "response.output_audio.delta", "response.done")


def clip(seconds: int) -> dict[str, object]:
    return {"prompt": prose(1), "size": "64x64", "num_frames": 16 * seconds + 1, "num_inference_steps": 4}


def video(fields: dict[str, object], server: Server, seconds: int) -> Iterator[object]:
    with server.open("/v1/videos/sync", clip(seconds) | fields) as response:
        yield response.read(400)
        yield response.read()


def video_job(server: Server, seconds: int) -> Iterator[object]:
    job = json.load(server.open("/v1/videos", clip(seconds)))
    while job["status"] != "completed":
        assert job["status"] != "failed", job
        time.sleep(0.02)
        job = json.load(server.open(f"/v1/videos/{job['id']}"))
    yield server.open(f"/v1/videos/{job['id']}/content").read()


def image(server: Server, size: int) -> Iterator[object]:
    body = {"prompt": prose(1), "size": f"{64 * size}x64", "num_inference_steps": 4}
    yield server.open("/v1/images/generations", body).read()


recordings: dict[int, list[bytes]] = {}
CASES: dict[str, Case] = {
    "Chat, whole": partial(chat, {}),
    "Chat, streamed": partial(chat, {"stream": True}),
    "Spoken reply, whole": partial(chat, {"modalities": ["text", "audio"]}),
    "Spoken reply, streamed": partial(chat, {"modalities": ["text", "audio"], "stream": True}),
    **{f"Speech, {name}": partial(speech, {"response_format": name}) for name in "pcm wav mp3 opus flac aac".split()},
    "Speech, events": partial(speech, {"response_format": "pcm", "stream_format": "sse"}),
    "Speech, speed 1.5": partial(speech, {"response_format": "pcm", "speed": 1.5}),
    "Speech socket": speech_socket,
}
LISTENING_CASES: dict[str, Case] = {
    "Transcription, whole": partial(transcription, False),
    "Transcription, streamed": partial(transcription, True),
    "Spoken question and reply": spoken_question,
    "Realtime": realtime,
}
VIDEO_CASES: dict[str, Case] = {
    "Video, MP4": partial(video, {}),
    "Video, frames": partial(video, {"response_format": "npy"}),
    "Video job": video_job,
    "Image": image,
}


def measure(server: Server, case: Case, sentences: int, clients: int) -> str:
    def once(_: int) -> tuple[float, float]:
        start = time.perf_counter()
        times = [time.perf_counter() - start for _ in case(server, sentences)]
        return times[0], times[-1]

    count = max(clients, 3)
    if case in LISTENING_CASES.values():
        recordings[sentences] = [recording(server, sentences) for _ in range(count)]
    with ThreadPoolExecutor(clients) as pool:
        first, last = map(statistics.median, zip(*pool.map(once, range(count)), strict=True))
    return f"{1e3 * first:.0f} / {1e3 * last:.0f}"


def command_line() -> None:
    def ready() -> float:
        with serve() as server:
            return server.seconds_to_ready

    def run() -> float:
        with tempfile.TemporaryDirectory() as folder:
            start, limit = time.perf_counter(), "--set=thinker.sampling.max_tokens=32"
            subprocess.run(
                [PROGRAM, "run", prose(1), "-o", f"{folder}/reply.wav", limit], check=True, capture_output=True
            )
            return time.perf_counter() - start

    for name, seconds in [("`serve` is ready", ready), ("`run` ends", run)]:
        print(f"{name} in {statistics.median(seconds() for _ in range(3)):.2f} s", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a part of the rows' names")
    only = parser.parse_args().only
    if not only:
        command_line()
    loads = [(1, 1), (1, 8), (1, 32), (15, 1), (15, 8)]
    print(
        "| First / last output, ms |",
        *(f"{'Long' if size > 1 else 'Short'}, {clients} at once |" for size, clients in loads),
    )
    print("|---" * (1 + len(loads)) + "|")
    for arguments, cases, note in [
        (["--set=talker.max_requests=32"], CASES | LISTENING_CASES, ""),
        (TINY_WAN, VIDEO_CASES, ", **tiny random model**"),
    ]:
        if names := [name for name in cases if only in name]:
            with serve(*arguments) as server:
                for name in names:
                    cells = (f"{measure(server, cases[name], *load)} |" for load in loads)
                    print(f"| {name}{note} |", *cells, flush=True)


if __name__ == "__main__":
    main()
