"""Each kind of client of the voice pipeline. Given a seed, it returns the whole reply, or raises `Failed`."""

import base64
import contextlib
import http.client
import json
import time
from functools import partial

from harness import CHAT, SPEECH, Failed, events, slow_client, user, wait_for
from websockets.sync.client import connect

TOPICS = ["rivers", "bread", "the moon", "old maps", "winter", "trains", "bees"]
SPOKEN = {"modalities": ["text", "audio"], "audio": {"format": "pcm16"}}
# The one kind that must fail.
DROPPED = "stalls past the limit"


def question(seed):
    return f"Tell me {seed + 2} things about {TOPICS[seed % len(TOPICS)]}."


def content_of(response):
    try:
        content = response.read()
    except (http.client.IncompleteRead, ConnectionResetError):
        raise Failed("a broken transfer") from None
    if response.status != 200:
        assert response.status in (429, 500, 503), content
        raise Failed(json.loads(content)["error"]["message"])
    return content


def fetch(server, path, body, headers=None):
    with server.open(path, body, headers) as response:
        return content_of(response)


def events_of(content):
    *items, last = events(content)
    if "error" in last:
        raise Failed(last["error"]["message"])
    return items, last


def joined(pieces):
    return b"".join(map(base64.b64decode, pieces))


def chat(server, seed, recording, hears=False, **fields):
    sound = {"type": "input_audio", "input_audio": {"data": base64.b64encode(recording).decode(), "format": "wav"}}
    body = user([sound] if hears else question(seed), seed=seed, temperature=0.8, max_tokens=16, **fields)
    content = fetch(server, CHAT, body)
    if not body.get("stream"):
        [choice] = json.loads(content)["choices"]
        return choice["message"]["content"], (choice["message"].get("audio") or {}).get("data"), choice["finish_reason"]
    chunks, last = events_of(content)
    deltas = [chunk["choices"][0]["delta"] for chunk in chunks]
    audio = joined(delta.get("audio", {}).get("data", "") for delta in deltas)
    return "".join(delta.get("content", "") for delta in deltas), audio, last


def speech(server, seed, _, **fields):
    content = fetch(server, SPEECH, {"input": f"{question(seed)} Then stop.", "seed": seed} | fields)
    if "stream_format" not in fields:
        return content
    deltas, done = events_of(content)
    return joined(delta["audio"] for delta in deltas), done


def transcription(server, _, recording, **fields):
    parts = [f'name="{name}"\r\n\r\n{value}'.encode() for name, value in fields.items()]
    parts.append(b'name="file"; filename="a.wav"\r\n\r\n' + recording)
    form = b"".join(b"--the-border\r\ncontent-disposition: form-data; " + part + b"\r\n" for part in parts)
    headers = {"content-type": "multipart/form-data; boundary=the-border"}
    content = fetch(server, "/v1/audio/transcriptions", form + b"--the-border--\r\n", headers)
    if "stream" not in fields:
        return content
    deltas, done = events_of(content)
    return "".join(delta["delta"] for delta in deltas), done


def converse(server, path, messages, last, leaves):
    """The events and the binary frames of a socket, up to the event `last`. One that `leaves` just hangs up there."""
    with connect(server.url.replace("http", "ws") + path, max_size=None, ping_interval=None) as socket:
        for message in messages:
            socket.send(json.dumps(message))
        seen, frames = [], b""
        while not seen or seen[-1]["type"] != last:
            if isinstance(message := socket.recv(300), bytes):
                frames += message
                continue
            seen.append(event := json.loads(message))
            if event["type"] == "error":
                raise Failed(event.get("error", event)["message"])
            if event.get("response", {}).get("status") == "failed":
                raise Failed(event["response"]["status_details"]["error"]["message"])
        if leaves:
            socket.close_socket()
        return seen, frames


def realtime(server, seed, recording, leaves=False):
    audio = {"input": {"turn_detection": None, "format": {"type": "audio/pcm", "rate": 22050}}}
    session = {"type": "realtime", "seed": seed, "max_output_tokens": 16, "audio": audio}
    messages = [
        {"type": "session.update", "session": session},
        {"type": "input_audio_buffer.append", "audio": base64.b64encode(recording[44:]).decode()},
        {"type": "input_audio_buffer.commit"},
        {"type": "response.create"},
    ]
    seen, _ = converse(server, "/v1/realtime", messages, "response.created" if leaves else "response.done", leaves)
    if not leaves:
        audio = joined(event["delta"] for event in seen if event["type"] == "response.output_audio.delta")
        return seen[-1]["response"]["output"][0]["content"], audio, seen[-1]["response"]["status"]


def speech_socket(server, seed, _, leaves=False):
    messages = [{"type": "session.config", "seed": seed, "stream_audio": True}]
    messages += [{"type": "input.text", "text": f"{word} "} for word in f"{question(seed)} Then stop.".split()]
    last = "audio.start" if leaves else "session.done"
    seen, frames = converse(server, "/v1/audio/speech/stream", [*messages, {"type": "input.done"}], last, leaves)
    if not leaves:
        return frames, seen[-1]


def bad_requests(server, seed, recording):
    torn = {"type": "input_audio", "input_audio": {"data": base64.b64encode(recording[:20]).decode(), "format": "wav"}}
    requests = [(CHAT, b'{"messages": ['), (CHAT, user([torn])), (CHAT, user(question(seed), max_tokens=10**6))]
    requests += [(SPEECH, {"input": " "}), (SPEECH, {"input": "a" * 5000}), (SPEECH, {"input": "Hi", "voice": "no"})]
    return [server.error(path, body)["param"] for path, body in requests]


def leaver(server, seed, _, stream):
    connection = http.client.HTTPConnection(server.url.removeprefix("http://"), timeout=300)
    with contextlib.closing(connection):
        body = user(question(seed), max_tokens=500, ignore_eos=True, stream=stream, **SPOKEN)
        connection.request("POST", CHAT, json.dumps(body))
        if not stream:
            return time.sleep(0.2)
        with connection.getresponse() as response:
            next((line for line in response if b'"data"' in line), None)


def staller(server, seed, _, until_dropped=False):
    """The pauses make more audio than all the buffers hold, at little cost."""

    def has_ended():
        traces = server.json("/v1/traces")["data"]
        return all(trace["outcome"] != "running" for trace in traces if trace["id"] == response.headers["x-request-id"])

    text = question(seed) + ' <break time="3s"/> Yes.' * 12
    body = {"input": text, "seed": seed, "response_format": "wav", "sample_rate": 48000}
    with slow_client(server, SPEECH, body) as response:
        time.sleep(1)
        wait_for(lambda: not until_dropped or has_ended(), 120)
        return content_of(response)


KINDS = {
    "chat": chat,
    "chat, streamed": partial(chat, stream=True),
    "chat with speech": partial(chat, **SPOKEN),
    "chat with speech, streamed": partial(chat, stream=True, **SPOKEN),
    "spoken chat": partial(chat, hears=True),
    "spoken chat with speech, streamed": partial(chat, hears=True, stream=True, **SPOKEN),
    **{f"speech, {name}": partial(speech, response_format=name) for name in "mp3 opus aac flac wav pcm".split()},
    "speech, whole": partial(speech, response_format="wav", stream=False, speed=1.3),
    "speech, events": partial(speech, stream_format="sse"),
    "transcription": partial(transcription, response_format="srt"),
    "transcription, streamed": partial(transcription, stream="true"),
    "realtime": realtime,
    "speech socket": speech_socket,
    "bad requests": bad_requests,
    "leaves a stream": partial(leaver, stream=True),
    "leaves a whole reply": partial(leaver, stream=False),
    "leaves realtime": partial(realtime, leaves=True),
    "leaves the speech socket": partial(speech_socket, leaves=True),
    "stalls": staller,
    DROPPED: partial(staller, until_dropped=True),
}
