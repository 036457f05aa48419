"""Speaks a text into a file, whose name gives the format: python speech.py "Hello there." hello.opus"""

import os
import sys
from pathlib import Path
from typing import Any

from openai import OpenAI

text, path = sys.argv[1], Path(sys.argv[2])
client = OpenAI(
    base_url=os.environ.get("OPENAI_BASE_URL", "http://127.0.0.1:8000/v1"),
    api_key=os.environ.get("OPENAI_API_KEY", "none"),
)
kind: Any = path.suffix[1:]
speech = client.audio.speech.with_streaming_response
with speech.create(model="tts-1", voice="alloy", input=text, response_format=kind) as response:
    # The first bytes come while the rest is still being made.
    response.stream_to_file(path)
