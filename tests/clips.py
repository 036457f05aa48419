"""Requests for the tiny video model, and a look at what they give."""

import subprocess

from harness import ROOT

JOBS, SYNC, IMAGES = "/v1/videos", "/v1/videos/sync", "/v1/images/generations"
SMALL = {"size": "64x32", "num_inference_steps": 3}
IMAGE = SMALL | {"prompt": "a heron lands", "seed": 3}
CLIP = IMAGE | {"num_frames": 9}
OMNI = ["--config", ROOT / "configs/omni.toml", "--random-weights"]


def probe(file, entries="codec_name,width,height,r_frame_rate,nb_frames"):
    command = f"ffprobe -v error -of csv=p=0 -show_entries stream={entries} pipe:0".split()
    return subprocess.run(command, input=file, capture_output=True, check=True).stdout.decode().split()
