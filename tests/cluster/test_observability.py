"""docker-compose.observability.yml under an API key, with the real programs in place of their images."""

import base64
import json
import math
import secrets
import urllib.parse

import pytest
from containers import RUNTIME_IMAGE, STAGES, TOOLS, Project, answers, published
from harness import CHAT, ROOT, user, wait_for

PROGRAMS = f"""
services:
  prometheus:
    image: {RUNTIME_IMAGE}
    entrypoint: /prometheus --config.file=/etc/prometheus/prometheus.yml --storage.tsdb.path=/tmp/data
    volumes: ["{TOOLS}/bin/prometheus:/prometheus:ro"]
  jaeger:
    image: {RUNTIME_IMAGE}
    entrypoint: sh -c "/tools/bin/python /relay.py & exec /tools/bin/jaeger-all-in-one"
    environment: {{COLLECTOR_ZIPKIN_HOST_PORT: ":9411"}}
    volumes: ["{TOOLS}:/tools:ro", "{ROOT}/tests/cluster/otlp_relay.py:/relay.py:ro"]
  grafana: !reset
"""


@pytest.fixture(scope="module")
def observed(alone, tmp_path_factory):
    with Project(tmp_path_factory.mktemp("observed")) as project:
        project.files.append(ROOT / "docker-compose.observability.yml")
        project.env["OMNISTAGE_API_KEY"] = secrets.token_hex(16)
        project.override(PROGRAMS)
        project.up()
        wait_for(lambda: answers(project.servers("jaeger")[0], "/api/services"))
        yield project


def through_every_stage(wav):
    sound = {"type": "input_audio", "input_audio": {"data": base64.b64encode(wav).decode(), "format": "wav"}}
    return user([sound], modalities=["text", "audio"], max_tokens=12, seed=1)


def test_the_key_is_asked_for_even_on_loopback_and_every_port_stays_there(observed):
    assert observed.servers()[0].open("/metrics", headers={"authorization": ""}).status == 401
    assert [binding["HostIp"] for each in observed.containers() for binding in published(each)] == ["127.0.0.1"] * 3


def test_jaeger_shows_one_trace_across_all_the_containers(observed, alone):
    def services():
        trace = answers(jaeger, path) and jaeger.json(path)["data"][0]
        return trace and {process["serviceName"] for process in trace["processes"].values()}

    [gateway], [jaeger], trace_id = observed.servers(), observed.servers("jaeger"), "f" + secrets.token_hex(16)[1:]
    path, parent = f"/api/traces/{trace_id}", "a" * 16
    with gateway.open(CHAT, through_every_stage(alone[1]), {"traceparent": f"00-{trace_id}-{parent}-01"}) as response:
        assert json.load(response)["choices"][0]["message"]["audio"]["data"]
    wait_for(lambda: services() == {f"omnistage-{name}" for name in [*STAGES, "gateway"]})
    spans = jaeger.json(path)["data"][0]["spans"]
    # One tree, which hangs from the client's span.
    assert {span["references"][0]["spanID"] for span in spans} - {span["spanID"] for span in spans} == {parent}


def test_prometheus_answers_every_query_of_the_dashboard(observed, alone):
    def has_numbers(expression):
        query = urllib.parse.urlencode({"query": expression.replace("$__rate_interval", "1m")})
        series = prometheus.json(f"/api/v1/query?{query}")["data"]["result"]
        return any(math.isfinite(float(each["value"][1])) for each in series)

    [gateway], [prometheus] = observed.servers(), observed.servers("prometheus")
    panels = json.loads((ROOT / "deploy/observability/dashboard.json").read_text())["panels"]
    # A rate needs a request between two scrapes of its series.
    gateway.fetch(CHAT, through_every_stage(alone[1]))
    wait_for(lambda: answers(prometheus, "/-/ready") and has_numbers("omnistage_first_audio_seconds_count"))
    gateway.fetch(CHAT, through_every_stage(alone[1]))
    for expression in [target["expr"] for panel in panels for target in panel["targets"]]:
        print(expression)
        wait_for(lambda expression=expression: has_numbers(expression), 30)
