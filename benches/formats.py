"""Times each audio format on a server that runs on this machine: python benches/formats.py [URL]"""

import json
import os
import statistics
import sys
import time
import urllib.request
from pathlib import Path
from typing import Any

URL = sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:8000"
SHORT = "Good morning, and welcome aboard."
LONG = "The river runs past the old mill, and under the stone bridge at the edge of the town. " * 12


def speak(text: str, **fields: Any) -> tuple[float, int]:
    """The seconds until more than a header has come, and the file's size."""
    body, start = json.dumps({"input": text, "seed": 1} | fields).encode(), time.perf_counter()
    with urllib.request.urlopen(f"{URL}/v1/audio/speech", body) as response:
        first = response.read(200)
        return time.perf_counter() - start, len(first + response.read())


def cpu_seconds() -> float:
    """Of the materializer, and of the ffmpeg processes that it has waited for."""
    with urllib.request.urlopen(f"{URL}/v1/stages") as response:
        [pid] = [row["pid"] for row in json.load(response)["data"] if row["stage"] == "materializer"]
    ticks = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:15]
    return sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")


seconds = speak(LONG, response_format="pcm")[1] / 48000
print(f"| Format | First audio | CPU for a second of {seconds:.0f} | kbit/s |\n|---|---|---|---|")
for name in ("wav", "pcm", "mp3", "opus", "flac", "aac"):
    firsts = []
    for _ in range(9):
        firsts.append(speak(SHORT, response_format=name)[0])
        # The ffmpeg that a reply leaves for the next needs time to load.
        time.sleep(0.3)
    first = statistics.median(firsts)
    before = cpu_seconds()
    size = speak(LONG, response_format=name)[1]
    cost = (cpu_seconds() - before) / seconds
    print(f"| `{name}` | {1000 * first:.0f} ms | {1000 * cost:.1f} ms | {size / seconds / 125:.0f} |", flush=True)
