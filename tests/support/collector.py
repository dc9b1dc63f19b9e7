"""An OTLP collector on a free loopback port, which decodes what it is sent."""

import gzip
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status

from tests.support.server import eventually

PROTOCOLS = "grpc", "http/protobuf"
AT_ONCE = {"OTEL_BSP_SCHEDULE_DELAY": "10"}
ONLY_AT_THE_END = {"OTEL_BSP_SCHEDULE_DELAY": "3600000"}


def _value(value):
    kind = value.WhichOneof("value")
    return (
        [_value(item) for item in value.array_value.values] if kind == "array_value" else getattr(value, kind)
    )


def _table(attributes):
    return {attribute.key: _value(attribute.value) for attribute in attributes}


def _decoded(span, resource):
    return SimpleNamespace(
        name=span.name,
        kind=Span.SpanKind.Name(span.kind),
        trace=span.trace_id.hex(),
        parent=span.parent_span_id.hex(),
        state=span.trace_state,
        start=span.start_time_unix_nano / 1e9,
        end=span.end_time_unix_nano / 1e9,
        failed=span.status.code == Status.STATUS_CODE_ERROR,
        attributes=_table(span.attributes),
        events=[(event.name, event.time_unix_nano / 1e9, _table(event.attributes)) for event in span.events],
        resource=_table(resource.attributes),
    )


class Collector:
    """While `answering` is clear, it takes calls and leaves them hanging."""

    def __init__(self, protocol):
        self.env = {"OTEL_EXPORTER_OTLP_TRACES_PROTOCOL": protocol, "no_proxy": "127.0.0.1"}
        self.spans, self.headers, self.received = [], {}, b""
        self.called, self.answering = threading.Event(), threading.Event()
        self.answering.set()
        self._taken = 0
        self._listen = self._listen_for_grpc if protocol == "grpc" else self._listen_for_http

    def __enter__(self):
        self._listen()
        return self

    def __exit__(self, *_):
        self.answering.set()
        self._stop()

    def take(self, count=1):
        """The next spans, which must be all that have come."""
        eventually(lambda: len(self.spans) >= self._taken + count)
        spans, self._taken = self.spans[self._taken :], len(self.spans)
        assert len(spans) == count
        return spans

    def _export(self, request, headers):
        self.called.set()
        self.answering.wait()
        self.headers = {name.lower(): value for name, value in headers}
        self.received += request.SerializeToString()
        self.spans += [
            _decoded(span, group.resource)
            for group in request.resource_spans
            for scope in group.scope_spans
            for span in scope.spans
        ]
        return trace_service_pb2.ExportTraceServiceResponse()

    def _listen_for_grpc(self):
        server = grpc.server(ThreadPoolExecutor(4))
        service = SimpleNamespace(
            Export=lambda request, call: self._export(request, call.invocation_metadata())
        )
        trace_service_pb2_grpc.add_TraceServiceServicer_to_server(service, server)
        self.endpoint = f"grpc://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
        server.start()
        self._stop = lambda: server.stop(0).wait()

    def _listen_for_http(self):
        export = self._export

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["Content-Length"]))
                if (self.path, self.headers["Content-Type"]) != ("/v1/traces", "application/x-protobuf"):
                    return self.send_error(404)
                body = gzip.decompress(body) if self.headers["Content-Encoding"] == "gzip" else body
                export(trace_service_pb2.ExportTraceServiceRequest.FromString(body), self.headers.items())
                self.send_response(200)
                return self.end_headers()

            def log_message(self, *_):
                pass

        server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        server.handle_error = lambda *_: None  # a sender that has given up
        self.endpoint = f"http://127.0.0.1:{server.server_port}/v1/traces"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        self._stop = lambda: (server.shutdown(), server.server_close())


@contextmanager
def dead_endpoint():
    """A port that is ours, and refuses connections."""
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{bound.getsockname()[1]}"
