"""The spans of `LLM`."""

import os
import subprocess
import sys

import psutil
import pytest
from opentelemetry.sdk.trace import TracerProvider

from jumar import LLM, SamplingParams
from tests.support.collector import AT_ONCE, ONLY_AT_THE_END, PROTOCOLS, Collector
from tests.support.server import PATIENCE

TWO = SamplingParams(n=2, max_tokens=4, ignore_eos=True)


@pytest.fixture
def collector(environment):
    with Collector("http/protobuf") as collector:
        environment(collector.env | AT_ONCE)
        yield collector


class Bar:
    """A progress bar that calls `act` at the first token."""

    def __init__(self, act):
        self._acts = [act]

    def __call__(self, **_):
        return self

    __enter__ = __call__

    def __exit__(self, *_):
        pass

    def set_postfix_str(self, *_, **__):
        pass

    def update(self, _):
        if self._acts:
            self._acts.pop()()


def test_each_prompt_has_a_span_under_the_callers(tiny_model, collector):
    def press_ctrl_c():
        raise KeyboardInterrupt

    with LLM(tiny_model, otlp_traces_endpoint=collector.endpoint, enforce_eager=True) as llm:
        with TracerProvider().get_tracer("caller").start_as_current_span("job") as job:
            outputs = llm.generate(["Hello", "a"], TWO, use_tqdm=False)
        caller = job.get_span_context()
        for span, output in zip(collector.take(2), outputs, strict=True):
            assert (span.trace, span.parent) == (f"{caller.trace_id:032x}", f"{caller.span_id:016x}")
            assert not span.failed
            assert span.attributes["gen_ai.request.id"] == output.request_id
            assert span.attributes["gen_ai.usage.prompt_tokens"] == len(output.prompt_token_ids)
            assert span.attributes["gen_ai.usage.completion_tokens"] == 8
            assert 0 < span.attributes["gen_ai.latency.time_in_queue"] < span.attributes["gen_ai.latency.e2e"]

        with pytest.raises(KeyboardInterrupt):
            llm.generate(["Hello", "a"], TWO, use_tqdm=Bar(press_ctrl_c))
    assert [(span.parent, span.attributes["error.type"]) for span in collector.take(2)] == [("", "abort")] * 2


@pytest.mark.heavy
def test_a_prompt_that_changes_replica_stays_one_span(tiny_model, collector):
    others = set(psutil.Process().children())
    with LLM(tiny_model, otlp_traces_endpoint=collector.endpoint, data_parallel_size=2) as llm:
        replica, _ = set(psutil.Process().children()) - others
        replica.suspend()
        llm.generate(
            ["Hello", "a"], SamplingParams(max_tokens=4, ignore_eos=True), use_tqdm=Bar(replica.kill)
        )
    spans = collector.take(2)
    assert sorted([name for name, *_ in span.events] for span in spans) == [[], ["replica_lost"]]
    assert [span.attributes["gen_ai.usage.completion_tokens"] for span in spans] == [4, 4]
    assert all(span.attributes["gen_ai.latency.time_in_queue"] > 0 for span in spans)


@pytest.mark.heavy
@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_script_that_never_closes_its_llm_loses_no_span(tiny_model, protocol):
    script = (
        "import jumar, sys; llm = jumar.LLM(sys.argv[1], otlp_traces_endpoint=sys.argv[2]); llm.generate('a')"
    )
    with Collector(protocol) as collector:
        command = [sys.executable, "-c", script, tiny_model, collector.endpoint]
        subprocess.run(
            command, env=os.environ | collector.env | ONLY_AT_THE_END, check=True, timeout=PATIENCE
        )
    assert len(collector.spans) == 1
