"""The way to the collector, with no model."""

import logging
import subprocess
import sys
import time

import pytest
from opentelemetry import trace

from jumar import LLM, ConfigError
from jumar.config.options import EngineOptions
from jumar.config.traces import find_collector
from jumar.frontend.tracing import export, open_tracer
from tests.support.cli import verdict
from tests.support.collector import AT_ONCE, ONLY_AT_THE_END, PROTOCOLS, Collector, dead_endpoint
from tests.support.server import eventually

pytestmark = pytest.mark.usefixtures("environment")

HTTP = {"OTEL_EXPORTER_OTLP_TRACES_PROTOCOL": "http/protobuf"}


def tracer_for(endpoint):
    return open_tracer(EngineOptions("unused", otlp_traces_endpoint=endpoint))


def record(tracer, count=1):
    for _ in range(count):
        tracer.record(time.monotonic(), (), {})


@pytest.mark.parametrize(
    ("endpoint", "variables", "protocol", "url"),
    [
        ("localhost:4317", {}, "grpc", "http://localhost:4317"),
        ("grpc://[::1]:4317", {"OTEL_EXPORTER_OTLP_TRACES_INSECURE": "true"}, "grpc", "http://[::1]:4317"),
        ("grpc://otel_1:4317", {"OTEL_EXPORTER_OTLP_INSECURE": "false"}, "grpc", "https://otel_1:4317"),
        ("otel:4317", {"OTEL_EXPORTER_OTLP_CERTIFICATE": "ca.pem"}, "grpc", "https://otel:4317"),
        ("https://otel", {"OTEL_EXPORTER_OTLP_INSECURE": "true"}, "grpc", "https://otel"),
        ("http://otel:4318/", HTTP, "http/protobuf", "http://otel:4318/v1/traces"),
        ("https://otel/in?k=1", {"OTEL_EXPORTER_OTLP_PROTOCOL": "http/protobuf"}, "http/protobuf", None),
        (
            "http://otel",
            HTTP | {"OTEL_EXPORTER_OTLP_PROTOCOL": "grpc"},
            "http/protobuf",
            "http://otel/v1/traces",
        ),
    ],
)
def test_endpoints(environment, endpoint, variables, protocol, url):
    environment(variables)
    collector = find_collector(endpoint)
    assert (collector.protocol, collector.url) == (protocol, url or endpoint)


@pytest.mark.parametrize(
    "endpoint",
    ["", "otel", "http://", ":4317", "otel:0", "otel:65536", "otel:x", "ftp://otel", "[::1:4317", "a\n:1"],
)
def test_a_malformed_endpoint_is_refused_before_the_model_is_looked_at(tmp_path, endpoint):
    with pytest.raises(ConfigError, match="otlp_traces_endpoint must be an address such as grpc://"):
        LLM(tmp_path / "absent", otlp_traces_endpoint=endpoint)


@pytest.mark.parametrize(
    ("endpoint", "variables", "message"),
    [
        ("127.0.0.1:{}", HTTP, "such as http://localhost:4318/v1/traces"),
        (
            "127.0.0.1:{}",
            {"OTEL_EXPORTER_OTLP_PROTOCOL": "http/json"},
            "grpc or http/protobuf, got 'http/json'",
        ),
        ("http://me:secret@127.0.0.1:{}", {}, "must not hold credentials"),
        ("127.0.0.1:{}", {"OTEL_EXPORTER_OTLP_COMPRESSION": "zip"}, "check the OTEL_ variables.*zip"),
    ],
)
def test_other_slips(environment, endpoint, variables, message):
    environment(variables)
    with dead_endpoint() as ours, pytest.raises(ConfigError, match=message) as raised:
        tracer_for(endpoint.format(ours.rpartition(":")[2]))
    assert "secret" not in str(raised.value)


@pytest.mark.parametrize("missing", ["opentelemetry.sdk.trace", "opentelemetry.exporter.otlp.proto.grpc"])
def test_missing_packages_name_the_extra(tmp_path, monkeypatch, missing):
    for name in ("tracer", "export"):
        monkeypatch.delitem(sys.modules, f"jumar.frontend.tracing.{name}", raising=False)
    monkeypatch.setattr("jumar.frontend.tracing.export", export)  # to be put back after another import
    monkeypatch.setitem(sys.modules, missing, None)
    with dead_endpoint() as endpoint, pytest.raises(ConfigError, match=r"pip install '\.\[otel\]'"):
        LLM(tmp_path / "absent", otlp_traces_endpoint=endpoint)


def test_check_finds_a_malformed_endpoint(capsys, tiny_model):
    assert (
        "otlp_traces_endpoint" in verdict(capsys, tiny_model, "--otlp-traces-endpoint", "otel")["problems"][0]
    )


def test_nothing_is_imported_without_an_endpoint():
    script = """
import sys
import jumar.llm
from jumar.config.options import EngineOptions
from jumar.frontend.tracing import open_tracer
with open_tracer(EngineOptions("unused")) as tracer:
    assert tracer is None and "opentelemetry" not in sys.modules
import jumar.cli.serve, jumar.server.lifecycle  # FastAPI may bring the API
assert not {"opentelemetry.sdk", "grpc", "jumar.frontend.tracing.tracer"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_the_standard_variables_apply_and_closing_flushes(environment, protocol):
    before = trace.get_tracer_provider()
    with Collector(protocol) as collector:
        environment(collector.env | ONLY_AT_THE_END)
        with tracer_for(collector.endpoint) as tracer:
            record(tracer, 3)
            assert trace.get_tracer_provider() is before
        assert [span.resource["service.name"] for span in collector.spans] == ["jumar"] * 3

        environment({"OTEL_SERVICE_NAME": "chat", "OTEL_RESOURCE_ATTRIBUTES": "zone=b"})
        environment({"OTEL_EXPORTER_OTLP_HEADERS": "x-team=7", "OTEL_EXPORTER_OTLP_COMPRESSION": "gzip"})
        with tracer_for(collector.endpoint) as tracer:
            record(tracer)
        assert collector.spans[3].resource.items() >= {"service.name": "chat", "zone": "b"}.items()
        assert collector.headers["x-team"] == "7"

        for switch in ({"OTEL_TRACES_SAMPLER": "always_off"}, {"OTEL_SDK_DISABLED": "true"}):
            environment({"OTEL_TRACES_SAMPLER": "always_on"} | switch)
            with tracer_for(collector.endpoint) as tracer:
                record(tracer)
        assert len(collector.spans) == 4


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_dead_collector_gets_one_line_in_the_log(environment, caplog, protocol):
    environment({"OTEL_EXPORTER_OTLP_PROTOCOL": protocol, "OTEL_EXPORTER_OTLP_TIMEOUT": "0.5"})
    environment(AT_ONCE | {"OTEL_BSP_MAX_EXPORT_BATCH_SIZE": "1"})
    with dead_endpoint() as endpoint, tracer_for(endpoint) as tracer:
        record(tracer, 10)
        eventually(lambda: caplog.records)
    (line,) = caplog.records
    assert line.name == "jumar"
    assert f"collector at {endpoint.removeprefix('http://')} are being lost" in line.message

    logging.getLogger("opentelemetry.sdk.trace").warning("the application's own")
    assert caplog.messages[1:] == ["the application's own"]


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_collector_that_never_answers_holds_up_nothing(environment, monkeypatch, caplog, protocol):
    monkeypatch.setattr(export, "FLUSH_SECONDS", 0.05)
    with Collector(protocol) as collector:
        collector.answering.clear()
        environment(collector.env | AT_ONCE | {"OTEL_EXPORTER_OTLP_TIMEOUT": "3600"})
        environment({"OTEL_BSP_MAX_QUEUE_SIZE": "8", "OTEL_BSP_MAX_EXPORT_BATCH_SIZE": "4"})
        with tracer_for(collector.endpoint) as tracer:
            record(tracer)
            eventually(collector.called.is_set)
            record(tracer, 100)
        assert not collector.spans
        (line,) = caplog.messages
    assert "are being lost" in line
