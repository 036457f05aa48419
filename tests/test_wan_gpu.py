"""Video on a GPU. One of these tests fills the card's memory, so nothing else should be using it."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from clips import CLIP, SYNC
from harness import REFERENCE, Server, check_conformance, reference_set, wait_for

SMALL = CLIP | {"response_format": "npy"}
LARGE = SMALL | {"size": "832x480", "num_frames": 45, "num_inference_steps": 2}

pytestmark = pytest.mark.skipif("OMNISTAGE_TEST_GPU" not in os.environ, reason="`make test-gpu` runs it")


def serve(*settings):
    model = REFERENCE / "reference/wan/published/Wan2.1-T2V-1.3B-Diffusers"
    if not model.exists():
        pytest.skip(f"there are no config files at {model}")
    return Server(model, "--random-weights", "--device=cuda", *(f"--set={setting}" for setting in settings))


@pytest.mark.parametrize("name", ["wan-a", "wan-b", "wan-c"])
def test_conformance(name):
    check_conformance(reference_set(name), "--device=cuda")


def test_two_replicas_share_a_request_and_give_the_same_frames():
    settings = ["diffusion.worker=alone", "diffusion.replicas=2", "diffusion.options.split_guidance=true"]
    with serve(*settings) as server:
        wait_for(lambda: len(server.stages("diffusion")) == 2)
        shared = server.fetch(SYNC, LARGE)
        wait_for(lambda: server.metric("omnistage_messages_total", stage="diffusion", to="diffusion") >= 4)
    with serve() as server:
        assert server.fetch(SYNC, LARGE) == shared


def test_a_step_that_runs_out_of_memory_fails_only_its_request():
    torch = pytest.importorskip("torch")
    with serve() as server, ThreadPoolExecutor() as pool:
        long = SMALL | {"num_inference_steps": 60}
        expected, workers = server.fetch(SYNC, long), {row["pid"] for row in server.stages()}
        ballast = torch.empty(torch.cuda.mem_get_info()[0] - (200 << 20), dtype=torch.uint8, device="cuda")
        beside = pool.submit(server.fetch, SYNC, long)
        message = server.error(SYNC, LARGE | {"num_frames": 81}, status=500)["message"]
        assert "diffusion stage" in message and "out of memory" in message
        assert beside.result() == expected
        del ballast
        torch.cuda.empty_cache()
        assert server.fetch(SYNC, LARGE) and {row["pid"] for row in server.stages()} == workers
