"""Times a spoken turn over /v1/realtime beside faster-whisper, llama.cpp and Piper chained, and times interruptions.

Both sides get the same recordings, which the server makes, and are told the language.
"""

import base64
import contextlib
import json
import statistics
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import whisper_peer
from websockets.sync.client import ClientConnection, connect

RATE = 16000
WAV_HEADER_BYTES = 44
# The detector's default. The chain is taken to wait as long, and to pay nothing else for its detector.
SILENCE_MS = 500
PACKET_SECONDS = 0.02
AUDIO = "response.output_audio.delta"
# Takes a WAV file, and gives the seconds until it has the first audio of its answer.
Chain = Callable[[bytes], float]


def send(socket: ClientConnection, kind: str, **fields: Any) -> None:
    socket.send(json.dumps({"type": kind} | fields))


def until(socket: ClientConnection, kind: str) -> Any:
    while (event := json.loads(socket.recv(60)))["type"] != kind:
        assert event["type"] not in ("error", "response.done"), event
    return event


@contextlib.contextmanager
def session(url: str, detects: bool) -> Iterator[ClientConnection]:
    detection = {"type": "server_vad", "silence_duration_ms": SILENCE_MS} if detects else None
    listening = {"format": {"rate": RATE}, "transcription": {"language": "en"}, "turn_detection": detection}
    with connect(url.replace("http", "ws", 1) + "/v1/realtime", max_queue=None) as socket:
        send(socket, "session.update", session={"audio": {"input": listening}})
        until(socket, "session.updated")
        yield socket


def speech_of(wav: bytes) -> bytes:
    """From its first audible sample to its last."""
    samples = np.frombuffer(wav[WAV_HEADER_BYTES:], "<i2")
    audible = np.flatnonzero(np.abs(samples / 32768) > 0.02)
    return bytes(samples[audible[0] : audible[-1] + 1].tobytes())


@contextlib.contextmanager
def microphone(socket: ClientConnection, speech: bytes, lead: float) -> Iterator[float]:
    """Sends `lead` seconds of silence, the speech and more silence, each packet when its last sample is due.

    Gives the time at which the speech begins.
    """
    pcm, size = bytes(2 * int(lead * RATE)) + speech + bytes(20 * RATE), 2 * int(PACKET_SECONDS * RATE)
    start, stop = time.perf_counter(), threading.Event()

    def run() -> None:
        for end in range(size, len(pcm), size):
            if stop.wait(max(0, start + end / 2 / RATE - time.perf_counter())):
                return
            send(socket, "input_audio_buffer.append", audio=base64.b64encode(pcm[end - size : end]).decode())

    (thread := threading.Thread(target=run)).start()
    try:
        yield start + lead
    finally:
        stop.set()
        thread.join()


def answer_after_commit(url: str, wav: bytes) -> float:
    with session(url, detects=False) as socket:
        send(socket, "input_audio_buffer.append", audio=base64.b64encode(wav[WAV_HEADER_BYTES:]).decode())
        start = time.perf_counter()
        send(socket, "input_audio_buffer.commit")
        send(socket, "response.create")
        until(socket, AUDIO)
        return time.perf_counter() - start


def answer_after_silence(url: str, wav: bytes) -> float:
    speech = speech_of(wav)
    with session(url, detects=True) as socket, microphone(socket, speech, 0.5) as onset:
        until(socket, AUDIO)
        return time.perf_counter() - onset - len(speech) / 2 / RATE


def interrupt(url: str, wav: bytes | None) -> float:
    """From the onset of this speech, or else from a `response.cancel`, to the event after which no audio comes."""
    with session(url, detects=True) as socket, contextlib.ExitStack() as stack:
        story = [{"type": "input_text", "text": "Tell me a long story."}]
        send(socket, "conversation.item.create", item={"type": "message", "role": "user", "content": story})
        send(socket, "response.create", response={"ignore_eos": True})
        until(socket, AUDIO)
        start = stack.enter_context(microphone(socket, speech_of(wav), 0.5)) if wav else time.perf_counter()
        if not wav:
            send(socket, "response.cancel")
        assert until(socket, "response.done")["response"]["status"] == "cancelled"
        return time.perf_counter() - start


def settled(measure: Callable[..., float], *arguments: Any) -> float:
    """In ms. The threads of whichever side ran last spin for a while."""
    time.sleep(0.25)
    return 1e3 * measure(*arguments)


def first_audio(url: str, chain: Chain, committed: list[str], detected: list[str]) -> dict[str, tuple[float, float]]:
    """The chain's median and ours. No question may have been asked before, or a prefix cache would hold it."""
    results = {}
    for name, measure, questions, wait in [
        ("on a commit", answer_after_commit, committed, 0),
        (f"with {SILENCE_MS} ms of silence", answer_after_silence, detected, SILENCE_MS),
    ]:
        wavs = [whisper_peer.speak(url, question) for question in questions]
        pairs = [(wait + settled(chain, wav), settled(measure, url, wav)) for wav in wavs]
        theirs, ours = map(statistics.median, zip(*pairs, strict=True))
        results[f"End of speech to first audio, {name}, ms"] = (theirs, ours)
    return results


def interruptions(url: str) -> dict[str, list[float]]:
    wavs = [whisper_peer.speak(url, sentence) for sentence in whisper_peer.SENTENCES]
    return {
        "Speech onset to last audio, ms": [settled(interrupt, url, wav) for wav in wavs],
        "response.cancel to last audio, ms": [settled(interrupt, url, None) for _ in wavs],
    }
