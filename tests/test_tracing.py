"""Traces, their export, and the metrics of stages and edges."""

import collections
import http.server
import json
import threading

from harness import CHAT, SPEECH, SPEECH_ONLY, Server, run, slow_client, user, wait_for

PHASES = ["credit_us", "compute_us", "wire_us", "queue_us"]
LONG = {"input": "The road winds on through fields of barley and into the hills. " * 20, "response_format": "wav"}


def messages_by_edge(server, request_id):
    edges = collections.defaultdict(list)
    for event in server.json(f"/v1/traces/{request_id}")["traceEvents"]:
        if "from" in event["args"]:
            edges[event["args"]["from"], event["args"]["to"]].append(event)
    return edges


def whole_trace(server, request_id):
    def ended():
        edges = messages_by_edge(server, request_id)
        return all(any(event["args"]["kind"] == "end" for event in events) for events in edges.values()) and edges

    server.wait_until_idle()
    return wait_for(ended)


def test_a_trace_has_every_message_of_every_edge_and_no_prompt(voice):
    voice.wait_until_idle()
    before = voice.metric("omnistage_messages_total")
    with voice.open(CHAT, user("Say something of zebras.", modalities=["audio"], max_tokens=20)) as response:
        request_id, reply = response.headers["x-request-id"], json.load(response)
    edges = whole_trace(voice, request_id)
    route = ["thinker", "talker", "decoder", "materializer", "gateway"]
    assert set(edges) == {("thinker", "gateway"), *zip(route, route[1:], strict=False)}
    for events in edges.values():
        assert sorted(event["args"]["seq"] for event in events) == list(range(len(events)))
        assert all(event["dur"] == sum(event["args"][phase] for phase in PHASES) for event in events)
        assert sum(event["args"]["compute_us"] for event in events) > 0
    assert len(edges["thinker", "talker"]) == reply["usage"]["completion_tokens"] + 1
    wait_for(lambda: voice.metric("omnistage_messages_total") - before == sum(map(len, edges.values())))

    # Each worker's clock starts when it does, so times in order show that they were all brought to the gateway's.
    def first_made(edge):
        return min(event["ts"] + event["args"]["credit_us"] + event["args"]["compute_us"] for event in edges[edge])

    made = [first_made(edge) for edge in zip(route, route[1:], strict=False)]
    assert all(earlier - 5000 < later for earlier, later in zip([0, *made], made, strict=False))
    listed = voice.json("/v1/traces")["data"][0]
    assert (listed["id"], listed["outcome"]) == (request_id, "completed") and made[-1] < listed["seconds"] * 1e6
    assert b"zebra" not in voice.fetch(f"/v1/traces/{reply['id']}") and "zebra" not in voice.log()

    drawn = run("trace", request_id, "--url", voice.url).stdout
    assert all(text in drawn for text in ["decoder → materializer", "first audio after", "in thinker", "in decoder"])
    assert "there is no trace" in run("trace", "0123", "--url", voice.url).stderr


def test_a_slow_client_shows_as_credit_stalls(voice):
    before = voice.metric("omnistage_credit_stalls_total", stage="decoder")
    with slow_client(voice, SPEECH, LONG) as response:
        wait_for(lambda: voice.stages("decoder")[0]["paused"] == 1 and voice.stages("materializer")[0]["queued_bytes"])
        response.read()
    edges = whole_trace(voice, response.headers["x-request-id"])
    assert sum(event["args"]["credit_us"] for event in edges["decoder", "materializer"]) > 0
    assert voice.metric("omnistage_credit_stalls_total", stage="decoder") > before


def test_status_names_the_bottleneck(voice):
    wait_for(lambda: voice.json("/v1/stages")["bottleneck"] is None)
    with voice.open(CHAT, user("Tell me a story.", stream=True, max_tokens=4000, ignore_eos=True)):
        wait_for(lambda: "bottleneck: thinker" in run("status", "--url", voice.url).stdout)
        assert (
            voice.metric("omnistage_stage_load", stage="thinker")
            == voice.metric("omnistage_replicas", stage="thinker")
            == 1
        )


def test_sampled_traces_are_exported_under_the_callers_id_and_old_ones_are_forgotten():
    bodies = []

    class Collector(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            bodies.append(self.rfile.read(int(self.headers["content-length"])))
            self.send_response(200)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Collector) as collector:
        threading.Thread(target=collector.serve_forever, daemon=True).start()
        variables = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{collector.server_port}"}
        with Server(*SPEECH_ONLY, "--set", "keep_traces=1", env=variables) as server:

            def speak(trace_id, flags):
                headers = {"traceparent": f"00-{trace_id}-{'5e' * 8}-{flags}"}
                with server.open(SPEECH, {"input": "Zebras."}, headers) as response:
                    return response.read() and response.headers["x-request-id"]

            first, _ = speak("a1" * 16, "00"), speak("b2" * 16, "00")
            wait_for(lambda: server.open(f"/v1/traces/{first}").status == 404)
            speak("c3" * 16, "01")
        collector.shutdown()
    sent = b"".join(bodies)
    assert all(f"omnistage-{name}".encode() in sent for name in ["gateway", "talker", "decoder", "materializer"])
    assert b"\xc3" * 16 in sent and b"\x5e" * 8 in sent and b"\xa1" * 16 not in sent and b"Zebra" not in sent
