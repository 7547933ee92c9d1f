"""Traces from a real fleet, received by a small OTLP/HTTP collector."""

import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.support.engine import MODEL, Engine
from tests.support.fleet import Fleet, wait_until
from tests.support.state_clients import config_for

TRACE, PARENT = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"


class Export(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"]))
        if self.path == "/v1/traces":
            self.server.received.append(body)
        self.send_response(200)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def collector():
    with ThreadingHTTPServer(("127.0.0.1", 0), Export) as server:
        server.received = []
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def engine():
    with Engine() as engine:
        yield engine


@pytest.fixture(scope="module")
def fleet(tmp_path_factory, collector, engine):
    tracing = {"endpoint": f"http://127.0.0.1:{collector.server_port}"}
    config = config_for(None, upstreams=[engine.url], tracing=tracing)
    with Fleet(tmp_path_factory.mktemp("fleet"), config=config, env={"OTEL_BSP_SCHEDULE_DELAY": "50"}) as fleet:
        yield fleet


def ask(fleet, **headers):
    body = {"model": MODEL, "prompt": "a private prompt", "max_tokens": 3, "stream": True}
    return fleet.http.post("/v1/completions", json=body, headers={"authorization": "Bearer key-of-alice", **headers})


def spans(collector):
    """Each span and its attributes, by request id."""
    found = {}
    for body in list(collector.received):
        for source in ExportTraceServiceRequest.FromString(body).resource_spans:
            for span in source.scope_spans[0].spans:
                pairs = [*source.resource.attributes, *span.attributes]
                values = {pair.key: getattr(pair.value, pair.value.WhichOneof("value")) for pair in pairs}
                found[values["fleet.request_id"]] = span, values
    return found


def span_of(reply, collector):
    return wait_until(lambda: spans(collector).get(reply.headers["x-fleet-request-id"]), "the span")


def test_a_span_joins_the_clients_trace_and_is_the_engines_parent(fleet, engine, collector):
    reply = ask(fleet, traceparent=f"00-{TRACE}-{PARENT}-01", tracestate="vendor=1")
    span, values = span_of(reply, collector)
    assert (span.name, span.trace_id.hex(), span.parent_span_id.hex()) == ("/v1/completions", TRACE, PARENT)
    assert engine.seen[-1].headers.get_all("traceparent") == [f"00-{TRACE}-{span.span_id.hex()}-01"]
    assert engine.seen[-1].headers.get_all("tracestate") == ["vendor=1"]
    expected = {
        "service.name": "fleet",
        "gen_ai.request.model": MODEL,
        "gen_ai.usage.output_tokens": 3,
        "http.response.status_code": 200,
        "fleet.worker": reply.headers["x-fleet-worker"],
    }
    assert expected.items() <= values.items()
    assert not any(secret in body for body in collector.received for secret in (b"private", b"key-of-alice"))


def test_a_malformed_traceparent_starts_a_new_trace_and_a_failure_marks_the_span(fleet, engine, collector):
    engine.scripts.append(lambda visit: visit.send_json({"error": {"message": "no"}}, 500))
    span, _ = span_of(ask(fleet, traceparent="nonsense"), collector)
    assert (span.parent_span_id, span.status.code) == (b"", span.status.STATUS_CODE_ERROR)


def test_a_trace_that_the_client_does_not_sample_is_passed_on_but_not_exported(fleet, engine, collector):
    unsampled = ask(fleet, traceparent=f"00-{TRACE}-{PARENT}-00")
    assert engine.seen[-1].headers["traceparent"].endswith("-00")
    span_of(ask(fleet), collector)  # It shares the connection, so it is exported by the same frontend, later.
    assert unsampled.headers["x-fleet-request-id"] not in spans(collector)


def test_a_frontend_imports_neither_tracing_nor_a_database_until_it_needs_them():
    script = "import sys, frontends.process; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert not {"opentelemetry", "psycopg", "sqlite3"} & set(modules)
