"""Prints what a recording says, with the time of each part: python transcription.py talk.mp3"""

import os
import sys
from pathlib import Path

from openai import OpenAI

client = OpenAI(
    base_url=os.environ.get("OPENAI_BASE_URL", "http://127.0.0.1:8000/v1"),
    api_key=os.environ.get("OPENAI_API_KEY", "none"),
)
result = client.audio.transcriptions.create(model="whisper-1", file=Path(sys.argv[1]), response_format="verbose_json")
for segment in result.segments or []:
    print(f"{segment.start:7.2f} {segment.text.strip()}")
