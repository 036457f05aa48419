"""Prints a reply as it is written, and saves it as it is spoken: python voice_chat.py "Tell me a joke." reply.wav"""

import base64
import os
import sys
import wave

from openai import OpenAI

question, path = sys.argv[1:]
client = OpenAI(
    base_url=os.environ.get("OPENAI_BASE_URL", "http://127.0.0.1:8000/v1"),
    api_key=os.environ.get("OPENAI_API_KEY", "none"),
)
chunks = client.chat.completions.create(
    model="gpt-audio",
    messages=[{"role": "user", "content": question}],
    modalities=["text", "audio"],
    audio={"voice": "alloy", "format": "pcm16"},
    stream=True,
)
with wave.open(path, "wb") as file:
    file.setparams((1, 2, 24000, 0, "NONE", ""))
    for chunk in chunks:
        delta = chunk.choices[0].delta.model_dump()
        print(delta["content"] or "", end="", flush=True)
        file.writeframes(base64.b64decode((delta.get("audio") or {}).get("data") or ""))
print()
