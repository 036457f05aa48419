"""docker-compose.yml, with real weights: what it exposes, and how it bears scaling and the loss of a container."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from containers import STAGES, Remote, address, answers, docker, host, hosts, published
from harness import SPEECH, samples, slow_client, wait_for

# More than the buffers and windows between the talker and a client hold.
STORY = {
    "input": "The road winds on through fields of barley and into the hills. " * 10,
    "response_format": "wav",
    "seed": 1,
}


@pytest.fixture(scope="module")
def gateway(cluster):
    return cluster.servers()[0]


@pytest.fixture(scope="module")
def undisturbed(gateway):
    return gateway.fetch(SPEECH, STORY)


@contextlib.contextmanager
def held_story(cluster):
    """The story's first second, and its open response. Docker's port proxy would buffer the rest, so this avoids it."""
    with slow_client(Remote(f"{address(cluster.containers('gateway')[0])}:8000"), SPEECH, STORY) as response:
        yield response.read(44_100), response


def holders(gateway, stage):
    return hosts(row for row in gateway.stages(stage) if row["paused"])


def test_a_reply_is_spoken_and_sounds_as_it_does_without_containers(gateway, alone):
    message = gateway.chat("Say hello.", modalities=["text", "audio"], max_tokens=16, seed=1)["choices"][0]["message"]
    sound, rate = samples(message["audio"]["data"])
    assert message["audio"]["transcript"] and len(sound) > rate / 2 and np.abs(sound).max() > 0.1
    assert gateway.speak(alone[0], seed=1) == alone[1]


def test_each_stage_has_a_healthy_container_without_root_and_only_the_gateway_is_published(cluster, gateway):
    assert sorted(row["stage"] for row in gateway.stages()) == sorted(STAGES) and len(hosts(gateway.stages())) == 5
    wait_for(lambda: [each["State"]["Health"]["Status"] for each in cluster.containers()] == ["healthy"] * 6)
    for each in cluster.containers():
        assert {line.split()[1] for line in docker("top", each["Id"], "-o", "pid,uid").splitlines()[1:]} == {"10001"}
    [binding] = [binding for each in cluster.containers() for binding in published(each)]
    assert f"http://{binding['HostIp']}:{binding['HostPort']}" == gateway.url and binding["HostIp"] == "127.0.0.1"


def test_the_secret_is_made_once_and_kept_from_the_containers_settings(cluster):
    def secret():
        return cluster.compose("exec", "-T", "talker", "cat", "/run/omnistage/secret").strip()

    first = secret()
    cluster.up()
    assert len(first) == 44 and secret() == first and first not in str(cluster.containers())


def test_another_address_takes_a_key_or_the_explicit_flag(cluster):
    # `run` publishes nothing.
    refusal = cluster.compose("run", "--rm", "--no-deps", "gateway", env={"OMNISTAGE_HOST": "0.0.0.0"}, fails=True)
    assert "--api-key" in refusal and "--no-api-key" in refusal
    env = {"OMNISTAGE_HOST": "0.0.0.0", "OMNISTAGE_NO_API_KEY": "1"}
    admitted = cluster.compose("run", "--detach", "--no-deps", "gateway", env=env).strip()
    wait_for(lambda: "listening on" in docker("logs", admitted, both=True))
    docker("rm", "--force", admitted)


def test_a_stage_scales_up_and_down_under_load_with_no_failed_request(cluster, gateway, alone, undisturbed):
    def client():
        replies = []
        while not done.wait(0.2) and len(replies) < 500:
            replies.append(gateway.speak(alone[0], seed=1))
        return replies

    done = threading.Event()
    with ThreadPoolExecutor() as pool, contextlib.ExitStack() as stack:
        stack.callback(done.set)
        clients = [pool.submit(client) for _ in range(2)]
        cluster.up(talker=3)
        # Routing follows load, so open streams spread over the replicas, and those that leave must hand theirs over.
        stories = []
        while len(holders(gateway, "talker")) < 3:
            assert len(stories) < 8, "a new replica takes no work"
            stories.append(stack.enter_context(held_story(cluster)))
            wait_for(lambda: sum(row["paused"] for row in gateway.stages("talker")) >= len(stories))
        cluster.up(talker=1)
        assert len(gateway.stages("talker")) == 1
        assert all(start + rest.read() == undisturbed for start, rest in stories)
    assert all(set(each.result()) == {alone[1]} for each in clients)
    gateway.wait_until_idle()


@pytest.mark.parametrize(("stage", "blow"), [("talker", "kill"), ("decoder", "cut off")])
def test_a_stream_that_loses_a_container_goes_on_to_the_same_audio(cluster, gateway, undisturbed, stage, blow):
    cluster.up(**{stage: 2})
    network, before = f"{cluster.name}_default", gateway.metric("omnistage_failovers_total")
    with held_story(cluster) as (start, rest):
        [victim] = wait_for(lambda: holders(gateway, stage))
        docker(*(["kill"] if blow == "kill" else ["network", "disconnect", network]), victim)
        assert start + rest.read() == undisturbed
    assert gateway.metric("omnistage_failovers_total") == before + 1 and victim not in hosts(gateway.stages())
    docker(*(["start"] if blow == "kill" else ["network", "connect", network]), victim)
    wait_for(lambda: victim in hosts(gateway.stages(stage)))
    gateway.wait_until_idle()


def test_a_worker_that_comes_back_with_another_address_serves_again(cluster, gateway, alone):
    cluster.up(materializer=2)
    network, (first, second) = f"{cluster.name}_default", sorted(cluster.containers("materializer"), key=address)
    # Docker gives out the lowest free address.
    docker("kill", host(first))
    docker("network", "disconnect", network, host(second))
    wait_for(lambda: not gateway.stages("materializer"))
    docker("network", "connect", network, host(second))
    wait_for(lambda: [each["RestartCount"] for each in cluster.containers("materializer")] == [1])
    wait_for(lambda: answers(gateway, "/ready"))
    assert gateway.speak(alone[0], seed=1) == alone[1]


def test_two_gateways_share_the_workers_and_one_outlives_the_other(cluster, alone):
    cluster.up(gateway=2)
    gateways = cluster.servers()
    with ThreadPoolExecutor() as pool:
        assert list(pool.map(lambda gateway: gateway.speak(alone[0], seed=1), gateways * 2)) == [alone[1]] * 4
    docker("kill", host(cluster.containers("gateway")[0]))
    [survivor] = cluster.servers()
    assert survivor.speak(alone[0], seed=1) == alone[1]
