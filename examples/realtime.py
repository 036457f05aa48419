"""Asks a spoken question over the Realtime API, and saves the spoken answer: python realtime.py question.wav answer.wav

The question is mono, in 16 bits. It stands in for a microphone, so the server finds where it ends.
"""

import base64
import os
import sys
import wave
from typing import Any

from openai import OpenAI

with wave.open(sys.argv[1]) as question:
    rate = question.getframerate()
    second_of_silence = bytes(2 * rate)
    pcm = question.readframes(question.getnframes()) + second_of_silence

client = OpenAI(
    websocket_base_url=os.environ.get("OPENAI_BASE_URL", "http://127.0.0.1:8000/v1").replace("http", "ws", 1),
    api_key=os.environ.get("OPENAI_API_KEY", "none"),
)
with client.realtime.connect(model="gpt-realtime") as connection, wave.open(sys.argv[2], "wb") as answer:
    answer.setparams((1, 2, 24000, 0, "NONE", ""))
    listening: Any = {"format": {"type": "audio/pcm", "rate": rate}, "transcription": {"model": "whisper-1"}}
    connection.session.update(session={"type": "realtime", "max_output_tokens": 60, "audio": {"input": listening}})
    connection.input_audio_buffer.append(audio=base64.b64encode(pcm).decode())
    for event in connection:
        if event.type == "conversation.item.input_audio_transcription.completed":
            print("You:", event.transcript)
        elif event.type == "response.output_audio.delta":
            answer.writeframes(base64.b64decode(event.delta))
        elif event.type == "response.output_audio_transcript.done":
            print("Assistant:", event.transcript)
        elif event.type == "error" or event.type == "response.done" and event.response.status == "failed":
            sys.exit(event.to_json())
        elif event.type == "response.done":
            break
