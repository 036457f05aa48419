"""Runs the project's own Compose files, on an image that takes its program, libtorch and models from this machine."""

import contextlib
import ipaddress
import json
import os
import subprocess
import uuid
from pathlib import Path

from harness import PROGRAM, ROOT, Server, wait_for
from huggingface_hub.constants import HF_HUB_CACHE

CACHE = Path(
    os.environ.get("OMNISTAGE_CACHE") or Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "omnistage")
)
# What scripts/setup-cluster.sh leaves.
TOOLS, BASE_IMAGE, RUNTIME_IMAGE = CACHE / "cluster", "omnistage-test-base", "omnistage-test-runtime"
STAGES = ["encoder", "thinker", "talker", "decoder", "materializer"]


def command(*arguments, env=None, fails=False, input=None, both=False):
    """The output of a command that must succeed, or with `fails`, the complaint of one that must not."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("OMNISTAGE_", "COMPOSE_"))}
    options = {"cwd": ROOT, "env": inherited | (env or {}), "input": input, "timeout": 300}
    result = subprocess.run(list(map(str, arguments)), capture_output=True, text=True, **options)
    assert bool(result.returncode) == fails, result.stdout + result.stderr
    return result.stdout + result.stderr if fails or both else result.stdout


def docker(*arguments, **options):
    return command("docker", *arguments, **options)


def from_the_host():
    """The keys of a service that stand in for the Dockerfile's last stage, and for the downloads."""
    [torch] = [line.split()[2] for line in command("ldd", PROGRAM).splitlines() if "libtorch_cpu" in line]
    mounts = {PROGRAM: "/usr/local/bin/omnistage", Path(torch).parents[2]: "/opt/torch", HF_HUB_CACHE: "/models/hub"}
    return {
        "volumes": [f"{source}:{target}:ro" for source, target in mounts.items()],
        "environment": {"LD_LIBRARY_PATH": "/opt/torch/torch/lib", "HF_HUB_OFFLINE": "1"},
    }


def answers(server, path):
    with contextlib.suppress(OSError), server.open(path) as response:
        return response.status == 200


class Remote(Server):
    """A server that something else runs."""

    def __init__(self, address, key=None):
        self.url, self.headers = f"http://{address}", {"authorization": f"Bearer {key}"} if key else {}

    def open(self, path, body=None, headers=None):
        return super().open(path, body, self.headers | (headers or {}))


class Project:
    """A Compose project with a name of its own. Leaving the `with` block removes all that it made."""

    def __init__(self, folder, *overrides):
        self.name, self.folder = f"omnistage-test-{uuid.uuid4().hex[:8]}", folder
        self.files = [ROOT / "docker-compose.yml", *overrides]
        self.env = dict.fromkeys(["OMNISTAGE_PORT", "PROMETHEUS_PORT", "JAEGER_PORT", "GRAFANA_PORT"], "0")
        # The classic builder has the set-up's layers.
        self.env |= {"OMNISTAGE_IMAGE": self.name, "DOCKER_BUILDKIT": "0"}

    def __enter__(self):
        services = dict.fromkeys(self.config()["services"], from_the_host())
        services["secret"] = {"build": {"target": "runtime", "args": {"RUNTIME_IMAGE": BASE_IMAGE}}}
        self.override(json.dumps({"services": services}))
        return self

    def __exit__(self, *_):
        print(self.compose("logs", "--no-color", "--tail=60"))
        self.compose("down", "--volumes", "--remove-orphans", "--timeout=0")
        docker("image", "rm", "--force", self.name)

    def override(self, text):
        self.files.append(self.folder / f"override-{len(self.files)}.yml")
        self.files[-1].write_text(text)

    def compose(self, *arguments, env=None, fails=False):
        flags = [f"--file={file}" for file in self.files] + [f"--project-name={self.name}", "--env-file=/dev/null"]
        return command(TOOLS / "bin/docker-compose", *flags, *arguments, env=self.env | (env or {}), fails=fails)

    def config(self, **env):
        return json.loads(self.compose("config", "--format=json", env=env))

    def up(self, **replicas):
        """Returns once every gateway lists the workers that run, and no others."""
        self.compose("up", "--detach", *(f"--scale={service}={count}" for service, count in replicas.items()))
        workers = {host(each) for each in self.containers() if "worker" in (each["Config"]["Entrypoint"] or [])}
        for gateway in self.servers():
            wait_for(lambda gateway=gateway: answers(gateway, "/ready") and hosts(gateway.stages()) == workers, 180)

    def containers(self, *services):
        return json.loads(docker("inspect", *self.compose("ps", "--quiet", *services).split()))

    def servers(self, service="gateway"):
        """Each of a service's containers, at the port that it publishes."""
        bindings = [binding for each in self.containers(service) for binding in published(each)]
        key = self.env.get("OMNISTAGE_API_KEY") if service == "gateway" else None
        return [Remote(f"{binding['HostIp']}:{binding['HostPort']}", key) for binding in bindings]


def published(container):
    return [binding for bindings in container["NetworkSettings"]["Ports"].values() for binding in bindings or []]


def address(container):
    [network] = container["NetworkSettings"]["Networks"].values()
    return ipaddress.ip_address(network["IPAddress"])


def host(container):
    return container["Config"]["Hostname"]


def hosts(rows):
    """The containers of these rows of /v1/stages. A replica's name is its host's and its pid."""
    return {row["replica"].rpartition("-")[0] for row in rows}
