"""Sends spans to the collector. A failure loses spans, never delays a request, and is logged once a minute."""

import logging
import math
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExportResult

from jumar.config.traces import Collector
from jumar.logs import log

FLUSH_SECONDS = 2.0
_WARNING_INTERVAL = 60.0

_complaints: ContextVar[list[str] | None] = ContextVar("complaints", default=None)


@contextmanager
def muffled() -> Iterator[list[str]]:
    """Collects what OpenTelemetry would log meanwhile. The application's own use of it is left alone."""
    complaints: list[str] = []
    token = _complaints.set(complaints)
    try:
        yield complaints
    finally:
        _complaints.reset(token)


def _divert(record: logging.LogRecord) -> bool:
    complaints = _complaints.get()
    if complaints is not None and record.levelno >= logging.WARNING:
        complaints.append(record.getMessage())
    return complaints is None


class Export:
    """A tracer provider of its own, whose thread sends batches from a bounded queue."""

    def __init__(self, collector: Collector) -> None:
        self._sender = _Sender(collector)
        self._provider = TracerProvider(resource=_resource(), shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(self._sender))
        self.tracer = self._provider.get_tracer("jumar")
        self.warn = self._sender.warn
        # A filter, unlike a handler, does not reach a logger's children.
        for name in list(logging.root.manager.loggerDict):
            if name.startswith("opentelemetry."):
                logging.getLogger(name).addFilter(_divert)
        # The SDK's shutdown takes no deadline, hence a thread. Python starts none once it is exiting.
        self._closing = threading.Event()
        self._flusher = threading.Thread(target=self._flush, name="jumar-traces", daemon=True)
        self._flusher.start()

    def close(self) -> None:
        if self._closing.is_set():
            return
        self._closing.set()
        self._flusher.join(FLUSH_SECONDS)
        if self._flusher.is_alive():
            self.warn(f"the last were not taken within {FLUSH_SECONDS:g} s")
            self._sender.shutdown()

    def _flush(self) -> None:
        self._closing.wait()
        self._provider.shutdown()


class _Sender:
    """Stands between the SDK's queue and its exporter, which would log every attempt."""

    def __init__(self, collector: Collector) -> None:
        self._host = collector.host
        self._exporter = _exporter(collector)
        self._quiet_until = -math.inf

    def export(self, spans: Sequence[Any]) -> Any:
        with muffled() as complaints:
            try:
                result = self._exporter.export(spans)
            except Exception as error:
                complaints.append(f"{type(error).__name__}: {error}")
                result = SpanExportResult.FAILURE
        if result is not SpanExportResult.SUCCESS:
            self.warn(complaints[0] if complaints else "it did not take them")
        return result

    def shutdown(self) -> None:
        """Also ends a call that is under way."""
        self._quiet_until = math.inf
        with muffled():
            self._exporter.shutdown()

    def warn(self, cause: str) -> None:
        if (now := time.monotonic()) >= self._quiet_until:
            self._quiet_until = now + _WARNING_INTERVAL
            log.warning(
                "spans for the collector at %s are being lost: %s", self._host, " ".join(cause.split())
            )


def _exporter(collector: Collector) -> Any:
    if collector.protocol == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

        return over_grpc.OTLPSpanExporter(collector.url, insecure=collector.url.startswith("http:"))
    from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

    return over_http.OTLPSpanExporter(collector.url)


def _resource() -> Any:
    resource = Resource.create()
    if resource.attributes["service.name"].startswith("unknown_service"):
        return resource.merge(Resource({"service.name": "jumar"}))
    return resource
