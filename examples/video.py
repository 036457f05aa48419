"""Makes a clip of a second, on a server that has Wan: python video.py "A heron lands on a lake" heron.mp4 832x480"""

import os
import sys
import time
from typing import Any

from openai import OpenAI

prompt, path = sys.argv[1:3]
# The package's types have only the sizes and lengths of OpenAI's own model.
options: dict[str, Any] = {"seconds": "1", "size": sys.argv[3]}
client = OpenAI(
    base_url=os.environ.get("OPENAI_BASE_URL", "http://127.0.0.1:8000/v1"),
    api_key=os.environ.get("OPENAI_API_KEY", "none"),
)
job = client.videos.create(prompt=prompt, **options)
while job.status in ("queued", "in_progress"):
    time.sleep(0.5)
    job = client.videos.retrieve(job.id)
    print(f"{job.status} {job.progress}%")
if job.error:
    sys.exit(job.error.message)
client.videos.download_content(job.id).write_to_file(path)
