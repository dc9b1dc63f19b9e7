"""A request's span, written once the request is over, so that tracing adds nothing to a step."""

import time
from collections.abc import Mapping, Sequence
from multiprocessing.util import Finalize

from opentelemetry.context import Context
from opentelemetry.trace import SpanKind, Status, StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from jumar.config.traces import Collector
from jumar.forks import after_fork
from jumar.frontend.outputs import Observer, OutputAssembler, Progress, phase_seconds
from jumar.frontend.tracing.export import Export, muffled
from jumar.logs import log

Attributes = dict[str, str | int | float | list[str]]

_LATENCIES = {
    "queue": "time_in_queue",
    "first_token": "time_to_first_token",
    "prefill": "time_in_model_prefill",
    "decode": "time_in_model_decode",
    "inference": "time_in_model_inference",
}


class Tracer:
    def __init__(self, collector: Collector) -> None:
        self._collector = collector
        self._export: Export | None = Export(collector)
        self._inherited: list[Export] = []
        after_fork(self, Tracer._disown)

    def close(self) -> None:
        if self._export and self._export not in self._inherited:
            self._export.close()

    def observer(self, model_name: str) -> Observer:
        """Gives each prompt of an output processor a span, under the thread's current span."""
        return _PromptSpans(self, model_name)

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
            span.set_attributes(_describe(choices) | attributes | {"gen_ai.latency.e2e": now - arrived})
            for moment in sorted(moment for choice in choices for moment in choice.moves):
                span.add_event("replica_lost", timestamp=stamp(moment))
            if error:
                span.set_attribute("error.type", error)
                span.set_status(Status(StatusCode.ERROR, error))
        with muffled() as complaints:
            span.end(epoch)
        if complaints:
            export.warn(complaints[0])


class _PromptSpans(Observer):
    def __init__(self, tracer: Tracer, model_name: str) -> None:
        self._tracer = tracer
        self._model_name = model_name
        self._ended: dict[OutputAssembler, list[tuple[Progress, str]]] = {}

    def ended(self, progress: Progress, reason: str) -> None:
        request, ended = progress.answers.request, self._ended.setdefault(progress.answers, [])
        ended.append((progress, reason))
        if len(ended) == len(request.sequences):
            choices, reasons = zip(*self._ended.pop(progress.answers), strict=True)
            error = next((kind for kind in ("abort", "error") if kind in reasons), None)
            names: Attributes = {
                "gen_ai.request.id": request.request_id,
                "gen_ai.response.model": self._model_name,
            }
            self._tracer.record(progress.arrived, choices, names, error)


def _describe(choices: Sequence[Progress]) -> Attributes:
    """A span's attributes, under vLLM's names: numbers and fixed words, never a user's text."""
    if not choices:
        return {}
    prompts = list(dict.fromkeys(choice.answers for choice in choices))
    seconds = phase_seconds(choices)
    attributes: Attributes = {
        f"gen_ai.latency.{name}": seconds[phase] for phase, name in _LATENCIES.items() if phase in seconds
    }
    attributes["gen_ai.usage.prompt_tokens"] = sum(len(each.request.prompt.token_ids) for each in prompts)
    request = prompts[0].request
    if request.sequences[0].sampling.pooling:
        return attributes
    reasons = {answer.finish_reason for prompt in prompts for answer in prompt.output().outputs}
    if finished := sorted(filter(None, reasons)):
        attributes["gen_ai.response.finish_reasons"] = finished
    return attributes | {
        "gen_ai.usage.completion_tokens": sum(choice.tokens for choice in choices),
        "gen_ai.request.max_tokens": max(prompt.request.params.max_tokens or 0 for prompt in prompts),
        "gen_ai.request.temperature": float(request.params.temperature),
        "gen_ai.request.top_p": float(request.params.top_p),
        "gen_ai.request.n": request.params.n,
    }
