"""deploy/stack.yml, on a swarm of one node."""

import json
import os
import secrets

import pytest
import yaml
from containers import RUNTIME_IMAGE, STAGES, Project, Remote, answers, docker, from_the_host
from harness import wait_for

STACK = "omnistage-test"


def stack():
    return yaml.safe_load(docker("stack", "config", "-c", "deploy/stack.yml", env={"OMNISTAGE_IMAGE": RUNTIME_IMAGE}))


@pytest.fixture
def swarm():
    if not os.environ.get("OMNISTAGE_TEST_SWARM"):
        pytest.skip("set OMNISTAGE_TEST_SWARM=1 to let this make the engine a swarm for a minute")
    had_bridge = "docker_gwbridge" in docker("network", "ls")
    # It fails, and so leaves nothing, on an engine that is in a swarm already.
    docker("swarm", "init", "--advertise-addr=127.0.0.1", "--listen-addr=127.0.0.1")
    yield
    print(docker("stack", "ps", "--no-trunc", STACK))
    docker("stack", "rm", STACK)
    wait_for(lambda: not docker("ps", "--all", "--quiet", f"--filter=label=com.docker.stack.namespace={STACK}"))
    docker("swarm", "leave", "--force")
    docker("volume", "rm", "--force", f"{STACK}_models")
    if not had_bridge:
        docker("network", "rm", "docker_gwbridge")


def test_the_stack_has_the_services_of_the_compose_file_which_a_swarm_refuses(tmp_path):
    assert set(stack()["services"]) == set(Project(tmp_path).config()["services"]) - {"secret"}
    # A swarm would ignore its loopback address, and publish a gateway that has no key.
    assert "depends_on" in docker("stack", "config", "-c", "docker-compose.yml", fails=True)


def test_a_swarm_speaks_and_scales(alone, swarm):
    key, file, extra = secrets.token_hex(16), stack(), from_the_host()
    docker("secret", "create", "omnistage-secret", "-", input=secrets.token_hex(16))
    docker("secret", "create", "omnistage-api-key", "-", input=key)
    for service in file["services"].values():
        service |= extra | {"volumes": service.get("volumes", []) + extra["volumes"]}
    # A swarm cannot publish on loopback alone.
    del file["services"]["gateway"]["ports"]
    docker("stack", "deploy", "--resolve-image=never", "-c", "-", STACK, input=json.dumps(file))

    running = wait_for(lambda: docker("ps", "--quiet", "--no-trunc", f"--filter=name={STACK}_gateway").strip())
    [bridge] = json.loads(docker("network", "inspect", "docker_gwbridge"))
    gateway = Remote(bridge["Containers"][running]["IPv4Address"].partition("/")[0] + ":8000", key)
    wait_for(lambda: answers(gateway, "/ready"), 180)
    assert gateway.speak(alone[0], seed=1) == alone[1]
    docker("service", "scale", f"{STACK}_talker=2")
    wait_for(lambda: sorted(row["stage"] for row in gateway.stages()) == sorted([*STAGES, "talker"]))
