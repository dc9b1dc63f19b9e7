"""A span for each request, through OpenTelemetry. Nothing of that is imported until an endpoint is given."""

from contextlib import AbstractContextManager, closing, nullcontext
from typing import TYPE_CHECKING

from jumar.config.options import EngineOptions
from jumar.config.traces import find_collector
from jumar.errors import ConfigError

if TYPE_CHECKING:
    from jumar.frontend.tracing.tracer import Tracer


def open_tracer(options: EngineOptions) -> AbstractContextManager["Tracer | None"]:
    """The tracer, if one is asked for. It connects only to send, and sends the last spans on leaving."""
    if options.otlp_traces_endpoint is None:
        return nullcontext()
    collector = find_collector(options.otlp_traces_endpoint)
    try:
        from jumar.frontend.tracing.tracer import Tracer

        return closing(Tracer(collector))
    except ImportError as error:
        raise ConfigError(
            f"otlp_traces_endpoint needs OpenTelemetry's SDK and exporters: pip install '.[otel]' ({error})"
        ) from None
    except Exception as error:  # the SDK has no class of its own for a variable that it cannot use
        raise ConfigError(f"OpenTelemetry cannot start; check the OTEL_ variables: {error}") from None
