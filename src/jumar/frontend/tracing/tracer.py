"""A request's span, written once the request is over, so that tracing adds nothing to a step."""

import time
from collections.abc import Mapping, Sequence
from multiprocessing.util import Finalize

from opentelemetry.context import Context
from opentelemetry.trace import SpanKind, Status, StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from jumar.config.traces import Collector
from jumar.forks import after_fork
from jumar.frontend.observer import Progress
from jumar.frontend.tracing.attributes import Attributes, describe
from jumar.frontend.tracing.export import Export, muffled
from jumar.logs import log


class Tracer:
    def __init__(self, collector: Collector) -> None:
        self._collector = collector
        self._export: Export | None = Export(collector)
        self._inherited: list[Export] = []
        after_fork(self, Tracer._disown)

    def close(self) -> None:
        if self._export and self._export not in self._inherited:
            self._export.close()

    def _disown(self) -> None:
        """The export's connection is the parent's, so a forked child neither uses nor frees it."""
        if self._export:
            self._inherited.append(self._export)

    def _own_export(self) -> Export | None:
        if self._export not in self._inherited:
            return self._export
        if self._collector.protocol == "grpc":
            log.warning(
                "a forked process sends no spans, as gRPC does not survive a fork; "
                "set OTEL_EXPORTER_OTLP_TRACES_PROTOCOL to http/protobuf"
            )
            self._export = None
        else:
            self._export = Export(self._collector)
            Finalize(None, self._export.close, exitpriority=0)  # multiprocessing's children skip `atexit`
        return self._export

    def record(
        self,
        arrived: float,
        choices: Sequence[Progress],
        attributes: Attributes,
        error: str | None = None,
        headers: Mapping[str, Sequence[str]] | None = None,
    ) -> None:
        """The span ends now. Its parent is named by `headers`, or without them is the thread's current span.

        `error` names a kind of failure. Its message stays out, as that may quote the request.
        """
        if (export := self._own_export()) is None:
            return
        now, epoch = time.monotonic(), time.time_ns()

        def stamp(moment: float) -> int:
            return epoch + round((moment - now) * 1e9)

        with muffled():  # any client could fill the log with bad headers
            parent = None if headers is None else TraceContextTextMapPropagator().extract(headers, Context())
        span = export.tracer.start_span("llm_request", parent, SpanKind.SERVER, start_time=stamp(arrived))
        if not span.is_recording():
            return
        with muffled():  # nor need limits that the variables set be reported for each span
            span.set_attributes(
                describe(choices, arrived) | attributes | {"gen_ai.latency.e2e": now - arrived}
            )
            for moment in sorted(moment for choice in choices for moment in choice.moves):
                span.add_event("replica_lost", timestamp=stamp(moment))
            if error:
                span.set_attribute("error.type", error)
                span.set_status(Status(StatusCode.ERROR, error))
        with muffled() as complaints:
            span.end(epoch)
        if complaints:
            export.warn(complaints[0])
