"""Time Wan on the first GPU beside diffusers, with random weights, from a prompt to a finished file.

The models need only their config files.
"""

import argparse
import contextlib
import json
import subprocess
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from serving import Server, serve
from wan_peer import Peer

DEVICE = "cuda"
PROMPTS = {
    "prompt": "A heron lands on a still lake at dawn, and the ripples spread through the mist.",
    "negative_prompt": "blurred, static, overexposed",
}
CLIP = {"width": 832, "height": 480, "num_frames": 81, "num_inference_steps": 50, "guidance_scale": 5}
# Under random weights the cache's own choice means nothing, so it is told how many steps to skip.
FAST = {"preset": "fast", "cache_threshold": 1000, "max_skipped_steps": 25}
# For each model: a row's name, its request, and the fields that only omnistage takes.
ROWS: list[list[tuple[str, dict[str, Any], dict[str, Any]]]] = [
    [
        ("1.3B, one image, 50 guided steps", CLIP | {"num_frames": 1}, {}),
        ("1.3B, 832x480x81, 50 guided steps", CLIP, {}),
        ("The same, `fast`, 25 steps skipped", CLIP, FAST),
        ("The same, 4 unguided steps", CLIP | {"num_inference_steps": 4, "guidance_scale": 1}, {}),
    ],
    [
        (
            "5B, 1280x704x121, 10 guided steps",
            CLIP | {"width": 1280, "height": 704, "num_frames": 121, "num_inference_steps": 10},
            {},
        )
    ],
]


@dataclass
class Timing:
    seconds: float
    tail: float
    peak_gib: float


def ask_gpu(field: str) -> list[str]:
    return ["nvidia-smi", "--id=0", f"--query-gpu={field}", "--format=csv,noheader,nounits"]


@contextlib.contextmanager
def memory_samples() -> Iterator[list[float]]:
    """The card's used GiB, five times a second. The list fills when the block ends."""
    samples: list[float] = []
    with subprocess.Popen([*ask_gpu("memory.used"), "--loop-ms=200"], stdout=subprocess.PIPE) as watcher:
        try:
            yield samples
        finally:
            watcher.terminate()
        samples += [int(mib) / 1024 for mib in watcher.communicate()[0].split()]


def generate(server: Server, request: dict[str, Any]) -> tuple[float, float]:
    """The seconds until the client has the file, and until the last step ended."""
    start = time.perf_counter()
    if request["num_frames"] == 1:
        still = {name: value for name, value in request.items() if name != "num_frames"}
        response = server.open("/v1/images/generations", still | {"response_format": "file"})
    else:
        response = server.open("/v1/videos/sync", request)
        assert json.loads(response.headers["x-video"])["skipped_steps"] == request.get("max_skipped_steps", 0)
    response.read()
    seconds = time.perf_counter() - start
    # A stage sends its part of a trace four times a second.
    time.sleep(0.5)
    events = json.load(server.open(f"/v1/traces/{response.headers['x-request-id']}"))["traceEvents"]
    latents = next(event for event in events if event["name"] == "diffusion → decoder")
    return seconds, (latents["ts"] + latents["args"]["credit_us"] + latents["args"]["compute_us"]) / 1e6


def measure(run: Callable[[dict[str, Any]], tuple[float, float]], request: dict[str, Any]) -> Timing:
    warm_up = {"num_frames": min(request["num_frames"], 9), "num_inference_steps": 1}
    run({name: value for name, value in request.items() if name != "max_skipped_steps"} | PROMPTS | warm_up)
    with memory_samples() as samples:
        seconds, denoised = run(request | PROMPTS)
    timing = Timing(seconds, seconds - denoised, max(samples))
    print(request, timing, flush=True)
    return timing


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("small", type=Path, help="a folder of Wan2.1-T2V-1.3B-Diffusers")
    parser.add_argument("large", type=Path, help="a folder of Wan2.2-TI2V-5B-Diffusers")
    models, start = list(zip(vars(parser.parse_args()).values(), ROWS, strict=True)), time.perf_counter()
    ours: dict[str, Timing] = {}
    theirs: dict[str, Timing] = {}
    # Ours come first, while this process holds none of the card's memory.
    for model, rows in models:
        with serve(model, "--device", DEVICE, "--random-weights") as server:
            ours |= {name: measure(partial(generate, server), request | own) for name, request, own in rows}
    for model, rows in models:
        with contextlib.closing(Peer(model, DEVICE)) as peer:
            theirs |= {str(request): measure(peer.generate, request) for _, request, own in rows if not own}
    print(f"\n{subprocess.check_output(ask_gpu('name'), text=True).strip()}, in {time.perf_counter() - start:.0f} s\n")
    print("| Request | diffusers, s | omnistage, s | Times faster | Steps alone | Tails, s | Peak memory, GiB |")
    print("|---" * 7 + "|")
    for name, request, _ in (row for rows in ROWS for row in rows):
        other, own = theirs[str(request)], ours[name]
        steps = (other.seconds - other.tail) / (own.seconds - own.tail)
        print(
            f"| {name} | {other.seconds:.1f} | {own.seconds:.1f} | {other.seconds / own.seconds:.2f} | {steps:.2f} "
            f"| {other.tail:.2f} and {own.tail:.2f} | {other.peak_gib:.1f} and {own.peak_gib:.1f} |"
        )


if __name__ == "__main__":
    main()
