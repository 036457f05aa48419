"""Takes OTLP/HTTP on port 4318, and gives the same spans to Jaeger's Zipkin port.

conda-forge's Jaeger is 1.31, and Jaeger reads OTLP itself only from 1.35. The decoder here is OpenTelemetry's own.
"""

import json
import urllib.request
from http.server import BaseHTTPRequestHandler, HTTPServer

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest


def tags(attributes):
    return {each.key: str(getattr(each.value, each.value.WhichOneof("value"))) for each in attributes}


def zipkin_span(service, span):
    return {
        "traceId": span.trace_id.hex(),
        "id": span.span_id.hex(),
        "name": span.name,
        "timestamp": span.start_time_unix_nano // 1000,
        "duration": (span.end_time_unix_nano - span.start_time_unix_nano) // 1000,
        "localEndpoint": {"serviceName": service},
        "tags": tags(span.attributes),
    } | ({"parentId": span.parent_span_id.hex()} if span.parent_span_id else {})


class Relay(BaseHTTPRequestHandler):
    def do_POST(self):
        assert (self.path, self.headers["content-type"]) == ("/v1/traces", "application/x-protobuf")
        request = ExportTraceServiceRequest.FromString(self.rfile.read(int(self.headers["content-length"])))
        spans = [
            zipkin_span(tags(batch.resource.attributes)["service.name"], span)
            for batch in request.resource_spans
            for scope in batch.scope_spans
            for span in scope.spans
        ]
        url, headers = "http://127.0.0.1:9411/api/v2/spans", {"content-type": "application/json"}
        urllib.request.urlopen(urllib.request.Request(url, json.dumps(spans).encode(), headers)).close()
        self.send_response(200)
        self.end_headers()


HTTPServer(("", 4318), Relay).serve_forever()
