"""faster-whisper on whisper-base in f32, greedy, called in this process with no server around it."""

import io
import json
import os
import statistics
import tempfile
import time
import urllib.request
import wave
from typing import Any

import numpy as np
from ctranslate2.converters import TransformersConverter
from faster_whisper import WhisperModel

MODEL = "openai/whisper-base"
# About 5 s each.
SENTENCES = [
    "Could you tell me how long it takes to get from the station to the old harbour?",
    "My sister planted three apple trees behind the house early last spring.",
    "Please remind me to call the dentist tomorrow, just after the morning meeting.",
    "What is the best way to keep bread fresh for more than a couple of days?",
    "The concert was moved to Friday because of the storm along the coast.",
]


def load_model() -> Any:
    with tempfile.TemporaryDirectory() as folder:
        TransformersConverter(MODEL, copy_files=["tokenizer.json"]).convert(folder, force=True)
        return WhisperModel(folder, device="cpu", compute_type="float32", cpu_threads=os.cpu_count() or 1)


def transcribe(model: Any, wav: bytes) -> str:
    """At its fastest: it is told the language, which spares it a run of the encoder, and gives no timestamps."""
    with wave.open(io.BytesIO(wav)) as file:
        assert file.getframerate() == 16000
        samples = np.frombuffer(file.readframes(2**30), "<i2").astype(np.float32) / 32768
    segments, _ = model.transcribe(samples, language="en", beam_size=1, temperature=0, without_timestamps=True)
    return "".join(segment.text for segment in segments).strip()


def post(url: str, body: bytes, kind: str) -> bytes:
    with urllib.request.urlopen(urllib.request.Request(url, body, {"content-type": kind})) as response:
        return bytes(response.read())


def speak(url: str, text: str) -> bytes:
    """A WAV file at 16 kHz."""
    body = {"input": text, "response_format": "wav", "sample_rate": 16000, "seed": 1}
    return post(f"{url}/v1/audio/speech", json.dumps(body).encode(), "application/json")


def transcribe_over_http(url: str, wav: bytes) -> str:
    border = os.urandom(16).hex()
    head = f'--{border}\r\ncontent-disposition: form-data; name="file"; filename="clip.wav"\r\n\r\n'
    body = head.encode() + wav + f"\r\n--{border}--\r\n".encode()
    reply = post(f"{url}/v1/audio/transcriptions", body, f"multipart/form-data; boundary={border}")
    return str(json.loads(reply)["text"])


def compare(model: Any, url: str) -> dict[str, tuple[float, float]]:
    """The peer's median and ours. They take turns on each clip, and must hear the same words."""
    theirs, ours = [], []
    for wav in [speak(url, sentence) for sentence in SENTENCES]:
        start = time.perf_counter()
        expected = transcribe(model, wav)
        theirs.append(time.perf_counter() - start)
        # The peer's threads spin for a while after their work.
        time.sleep(0.25)
        start = time.perf_counter()
        heard = transcribe_over_http(url, wav)
        ours.append(time.perf_counter() - start)
        assert heard == expected, (heard, expected)
    return {"Transcribing a 5 s clip, ms": (statistics.median(theirs) * 1e3, statistics.median(ours) * 1e3)}
