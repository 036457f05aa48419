"""The override files for other models."""

import base64
import json
import shlex
import tomllib

import pytest
from clips import SMALL, probe
from containers import Project
from harness import CHAT, ROOT, user


@pytest.mark.parametrize("override", sorted(ROOT.glob("docker-compose.*.yml")), ids=lambda file: file.name)
def test_an_override_hosts_each_stage_of_one_pipeline_once_and_shares_no_gpu(override, tmp_path):
    services = Project(tmp_path, override).config()["services"]
    workers = [service for service in services.values() if "worker" in (service.get("entrypoint") or [])]
    mounts = [mount for service in [services["gateway"], *workers] for mount in service["volumes"]]
    [pipeline] = {mount["source"] for mount in mounts if mount["target"] == "/pipeline.toml"}
    hosted = [word for worker in workers for word in worker["command"] if not word.startswith("--")]
    assert sorted(hosted) == sorted(tomllib.loads((ROOT / pipeline).read_text())["stages"])
    assert all(("gpus" in worker) == ("--device=cuda" in worker["command"]) for worker in workers)
    gpus = [gpu for worker in workers for request in worker.get("gpus", []) for gpu in request["device_ids"]]
    assert len(gpus) == len(set(gpus))
    assert {port["host_ip"] for service in services.values() for port in service.get("ports", [])} == {"127.0.0.1"}


def test_the_image_gets_the_libtorch_that_the_set_up_does():
    def pins(file):
        [line] = [line for line in (ROOT / file).read_text().splitlines() if "torch==" in line]
        return [word for word in shlex.split(line) if "==" in word]

    assert pins("Dockerfile") == pins("scripts/setup.sh")


def test_the_omni_pipeline_speaks_and_films_a_reply_with_random_weights(alone, tiny_wan, tmp_path):
    tiny_wan.chmod(0o755)
    pipeline = (ROOT / "configs/omni.toml").read_text().replace("Wan-AI/Wan2.1-T2V-1.3B-Diffusers", "/tiny")
    (tmp_path / "omni.toml").write_text("random_weights = true\n" + pipeline)
    (tmp_path / "omni.toml").chmod(0o644)
    with Project(tmp_path, ROOT / "docker-compose.omni.yml") as project:
        services = project.config()["services"]
        mounts = {"volumes": [f"{tmp_path}/omni.toml:/pipeline.toml:ro", f"{tiny_wan}:/tiny:ro"]}
        project.override(json.dumps({"services": dict.fromkeys(services, mounts)}))
        on_the_cpu = json.dumps([word.replace("cuda", "cpu") for word in services["diffusion"]["command"]])
        project.override(f"services: {{diffusion: {{command: {on_the_cpu}, gpus: !reset []}}}}")
        project.up()
        request = user("Hi", modalities=["text", "audio", "video"], video=SMALL | {"num_frames": 9}, max_tokens=8)
        message = project.servers()[0].json(CHAT, request | {"seed": 1})["choices"][0]["message"]
        assert probe(base64.b64decode(message["video"]["data"]), "codec_name") == ["h264", "aac"]
