"""The spans of a real server."""

import signal
import time

import openai
import pytest

from tests.support.collector import AT_ONCE, ONLY_AT_THE_END, PROTOCOLS, Collector
from tests.support.pooling import save_as
from tests.support.server import HELLO, PATIENCE, Server, events_of, eventually, reply_to

TRACE, PARENT = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
HEADERS = {"Content-Type": "application/json", "Authorization": "Bearer key"}
BODY = {"prompt": "a", "max_tokens": 3, "ignore_eos": True}
PHASES = ("time_in_queue", "time_in_model_prefill", "time_in_model_decode", "time_in_model_inference")


def traced(model, collector, *flags, env=AT_ONCE):
    flags = "--otlp-traces-endpoint", collector.endpoint, "--enforce-eager", "--api-key", "key", *flags
    flags += "--disable-uvicorn-access-log", "--disable-log-stats"
    return Server(model, *flags, "--served-model-name", "tiny", key="key", env=collector.env | env)


@pytest.fixture(scope="module")
def collector():
    with Collector("grpc") as collector:
        yield collector


@pytest.fixture(scope="module")
def server(tiny_model, collector):
    with traced(tiny_model, collector) as server:
        yield server


def without_times(span):
    return {name: value for name, value in span.attributes.items() if ".latency." not in name}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", ["/v1/completions", "/v1/chat/completions"])
def test_a_request_is_one_span_with_vllms_names(server, collector, route, stream):
    body = {"messages": HELLO} if "chat" in route else {"prompt": ["Hello", "Good morning"]}
    body |= {"n": 2, "max_tokens": 5, "ignore_eos": True, "temperature": 0.5, "top_p": 0.75, "stream": stream}
    before = time.time()
    reply = server.request(route, body | {"stream_options": {"include_usage": True} if stream else None})
    answer = events_of(reply)[-1] if stream else reply.json()
    (span,) = collector.take()
    assert (span.name, span.kind, span.parent, span.failed) == ("llm_request", "SPAN_KIND_SERVER", "", False)
    assert without_times(span) == {
        "gen_ai.request.id": answer["id"],
        "gen_ai.request.max_tokens": 5,
        "gen_ai.request.n": 2,
        "gen_ai.request.temperature": 0.5,
        "gen_ai.request.top_p": 0.75,
        "gen_ai.response.model": "tiny",
        "gen_ai.response.finish_reasons": ["length"],
        "gen_ai.usage.prompt_tokens": answer["usage"]["prompt_tokens"],
        "gen_ai.usage.completion_tokens": answer["usage"]["completion_tokens"],
        "http.route": route,
        "http.response.status_code": 200,
    }
    queue, prefill, decode, inference, first, whole = (
        span.attributes[f"gen_ai.latency.{name}"] for name in (*PHASES, "time_to_first_token", "e2e")
    )
    assert min(queue, prefill, decode) > 0
    assert prefill + decode == pytest.approx(inference)
    assert queue + prefill < first < first + decode < whole == pytest.approx(span.end - span.start, abs=1e-5)
    assert before < span.start < span.end < time.time()


@pytest.mark.parametrize(("route", "field"), [("/v1/responses", "input"), ("/v1/messages", "messages")])
def test_the_routes_of_agents_have_spans_and_metrics_too(server, collector, route, field):
    before = server.metric("vllm:generation_tokens_total")
    answer = server.request(route, {field: HELLO, "max_tokens": 5, "ignore_eos": True}).json()
    (span,) = collector.take()
    names = "http.route", "gen_ai.request.id", "gen_ai.usage.completion_tokens"
    assert [span.attributes[name] for name in names] == [route, answer["id"], 5]
    assert server.metric("vllm:generation_tokens_total") == before + 5


def test_the_callers_trace_is_continued_if_it_is_sampled(server, collector):
    for flags in ("00", "01"):
        headers = {"TraceParent": f"00-{TRACE}-{PARENT}-{flags}", "tracestate": "a=1,b=2"}
        reply = server.request("/v1/completions", BODY, HEADERS | headers)
    (span,) = collector.take()
    assert (span.trace, span.parent, span.state) == (TRACE, PARENT, "a=1,b=2")
    assert span.attributes["gen_ai.request.id"] == reply.json()["id"]


@pytest.mark.parametrize(
    "parent",
    [
        "",
        "junk",
        "\xff\xfe",
        f"00-{'0' * 32}-{PARENT}-01",
        f"ff-{TRACE}-{PARENT}-01",
        f"00-{TRACE}-01",
        "0" * 9000,
    ],
    ids=lambda parent: ascii(parent[:8]),
)
def test_a_malformed_parent_starts_a_new_trace(server, collector, parent):
    log = server.log
    assert server.request("/v1/completions", BODY, HEADERS | {"traceparent": parent}).status == 200
    (span,) = collector.take()
    assert span.trace not in (TRACE, "0" * 32)
    assert (span.parent, span.failed, server.log) == ("", False, log)


def test_a_malformed_state_is_dropped_without_a_word(server, collector):
    log, headers = server.log, {"traceparent": f"00-{TRACE}-{PARENT}-01", "tracestate": "a=1,not a member"}
    assert server.request("/v1/completions", BODY, HEADERS | headers).status == 200
    (span,) = collector.take()
    assert (span.trace, span.state, server.log) == (TRACE, "", log)


def test_refusals_have_their_status_and_no_span_has_a_users_text(server, collector):
    server.request("/v1/completions", BODY, {"Authorization": "Bearer wrong"})
    server.request("/tokenize", {"prompt": "zebra"})
    server.request("/health")
    assert b"zebra" in server.request("/v1/completions", BODY | {"model": "zebra"}).content
    assert b"zebra" in server.request("/v1/completions", BODY | {"temperature": "zebra"}).content
    server.request("/v1/completions", b"zebra")
    answer = server.complete("zebra", stop="zebra", user="zebra", guided_choice=["okapi"])
    assert answer.choices[0].text == "okapi"
    spans = collector.take(4)
    assert [span.attributes.get("error.type") for span in spans] == ["404", "400", "400", None]
    assert [span.attributes["http.response.status_code"] for span in spans] == [404, 400, 400, 200]
    assert [span.failed for span in spans] == [True, True, True, False]
    assert b"zebra" not in collector.received
    assert b"okapi" not in collector.received


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves(server, collector, stream):
    with server.engine_frozen():
        connection = server.send("/v1/completions", BODY | {"stream": stream})
        if stream:
            connection.getresponse().close()
        else:
            eventually(lambda: server.metric("vllm:num_requests_waiting") == 1)
        connection.close()
        (span,) = collector.take()
    assert (span.failed, span.attributes["error.type"]) == (True, "abort")
    assert span.attributes["gen_ai.usage.completion_tokens"] == 0
    assert span.attributes.get("http.response.status_code") == (200 if stream else None)
    assert "gen_ai.latency.time_to_first_token" not in span.attributes


def test_a_stream_that_the_drain_cuts_short(server, collector):
    """This ends the shared server."""
    with server.engine_frozen():
        stream = server.complete(**BODY, stream=True)
        server.process.send_signal(signal.SIGTERM)
        eventually(lambda: "shutting down" in server.log)
        server.process.send_signal(signal.SIGTERM)
        with pytest.raises(openai.APIError, match="shut down"):
            list(stream)
    assert server.process.wait(PATIENCE) == 0
    (span,) = collector.take()
    assert span.failed
    assert (span.attributes["error.type"], span.attributes["http.response.status_code"]) == ("503", 200)
    assert "Traceback" not in server.log


@pytest.mark.heavy
def test_pooling_over_http_is_flushed_on_sigterm(tiny_model, tmp_path):
    model = save_as(tiny_model, tmp_path, "")
    with Collector("http/protobuf") as collector, traced(model, collector, env=ONLY_AT_THE_END) as server:
        routes = "/v1/embeddings", "/pooling"
        answers = [server.request(route, {"input": ["Hello", "a"]}).json() for route in routes]
        assert not collector.called.is_set()
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(PATIENCE) == 0
    for span, route, answer in zip(collector.spans, routes, answers, strict=True):
        assert without_times(span) == {
            "gen_ai.request.id": answer["id"],
            "gen_ai.response.model": "tiny",
            "gen_ai.usage.prompt_tokens": answer["usage"]["prompt_tokens"],
            "http.route": route,
            "http.response.status_code": 200,
        }
        assert span.attributes["gen_ai.latency.time_in_model_inference"] > 0


@pytest.mark.heavy
@pytest.mark.parametrize("replicas", [1, 2])
def test_a_request_that_outlives_its_replica_stays_one_span(tiny_model, replicas):
    with Collector("grpc") as collector, traced(tiny_model, collector, "-dp", replicas) as server:
        server.engine.suspend()
        streams = [server.complete(**BODY, stream=True) for _ in range(replicas)]
        killed = time.time()
        server.engine.kill()
        for stream in streams:
            list(stream)
        spans = collector.take(replicas)
        assert all(line.startswith("jumar: ") for line in server.log.splitlines())
    assert {(span.failed, span.attributes["gen_ai.usage.completion_tokens"]) for span in spans} == {
        (False, 3)
    }
    (moved,) = (span for span in spans if span.events)
    ((name, when, _),) = moved.events
    assert name == "replica_lost"
    assert moved.start < killed < when < moved.end


@pytest.mark.heavy
@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_collector_that_never_answers_keeps_no_server_alive(tiny_model, protocol):
    patient = AT_ONCE | {"OTEL_EXPORTER_OTLP_TIMEOUT": "3600"}
    with Collector(protocol) as collector, traced(tiny_model, collector, env=patient) as server:
        collector.answering.clear()
        server.complete(**BODY)
        eventually(collector.called.is_set)
        replies = [server.send("/v1/completions", BODY) for _ in range(20)]
        assert {reply_to(reply).status for reply in replies} == {200}
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(PATIENCE) == 0
        assert server.log.count("are being lost") == 1
        assert "Traceback" not in server.log
