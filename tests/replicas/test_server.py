"""Real processes under `jumar serve` are killed and frozen, while the `openai` client reads its streams."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import openai
import psutil
import pytest

from tests.support import fragile
from tests.support.replicas import slowed
from tests.support.server import PATIENCE, Server, eventually, is_gone

pytestmark = pytest.mark.filterwarnings("ignore:deprecated$")

LONG = {"max_tokens": 600, "ignore_eos": True, "logit_bias": {fragile.FATAL: -100}}
LETTERS = {"type": "string", "pattern": "^[a-z]{150}$"}
SCHEMA = {"type": "array", "items": LETTERS, "minItems": 4, "maxItems": 4}
ASKED = [
    LONG | {"seed": 1, "temperature": 1.3, "top_p": 0.9, "logprobs": 2},
    LONG | {"seed": 2, "presence_penalty": 0.5, "frequency_penalty": 0.1, "repetition_penalty": 1.2, "n": 2},
    LONG | {"seed": 3, "stop": ["ab", "ba"], "min_tokens": 500, "allowed_token_ids": [*range(64, 68)]},
    LONG | {"seed": 4, "min_tokens": 550, "ignore_eos": False, "logit_bias": {258: 50, fragile.FATAL: -100}},
    {"seed": 5, "max_tokens": 900, "structured_outputs": {"json": SCHEMA}},
    LONG | {"temperature": 0, "echo": True, "logprobs": 1},
]


def open_streams(server, asked=ASKED):
    return [
        server.complete(f"Prompt {number}", stream=True, return_token_ids=True, **fields)
        for number, fields in enumerate(asked)
    ]


def read(stream):
    """By choice: the text, the tokens, their logprobs, and the reasons why it finished."""
    choices = {}
    for choice in (choice for chunk in stream for choice in chunk.choices):
        text, tokens, logprobs, reasons = choices.setdefault(choice.index, ([], [], [], []))
        text += choice.text
        tokens += choice.token_ids or []
        logprobs += choice.logprobs.token_logprobs if choice.logprobs else []
        reasons += filter(None, [choice.finish_reason])
    return choices


@contextmanager
def reading(streams):
    with ThreadPoolExecutor(len(streams)) as threads:
        futures = [threads.submit(read, stream) for stream in streams]
        yield lambda: [future.result() for future in futures]


def undisturbed(server, asked=ASKED):
    with reading(open_streams(server, asked)) as answers:
        return answers()


def wait_for_tokens(server, count):
    target = server.metric("vllm:generation_tokens_total") + count
    eventually(lambda: server.metric("vllm:generation_tokens_total") >= target)


def wait_for_restarts(server, count):
    eventually(lambda: server.metric("jumar:replica_restarts_total") == count)


def counters(server):
    return {(s.name, str(s.labels)): s.value for s in server.samples() if s.name.endswith("_total")}


@pytest.fixture(scope="module")
def pair(tiny_model):
    with Server(tiny_model, "-dp", 2) as server:
        yield server
        assert "Traceback" not in server.log


def steps_by_replica(server):
    return [own["steps"]["replayed"] for own in server.request("/v1/graphs").json()["replicas"]]


def test_replicas_share_the_work_and_a_prefix_finds_its_cache(pair):
    before = steps_by_replica(pair)
    for _ in range(2):
        replies = [pair.complete(letter * 100, max_tokens=5, ignore_eos=True) for letter in "abc"]
    assert [reply.usage.prompt_tokens_details.cached_tokens for reply in replies] == [96] * 3
    after = steps_by_replica(pair)
    assert sorted(now - then for now, then in zip(after, before, strict=True)) == [10, 20]
    report = pair.request("/v1/graphs").json()
    assert (report["mode"], report["verified"], report["steps"]["replayed"]) == ("FULL", True, sum(after))
    assert pair.metric("jumar:graph_steps_total", path="replayed") == sum(after)
    assert pair.metric("vllm:prefix_cache_hits_total") == 3 * 96


def test_streams_go_on_from_a_killed_replica_with_all_their_state(pair):
    expected = undisturbed(pair)
    assert [answer[0][3] for answer in expected[:5]] == [["length"]] * 2 + [["stop"]] * 3
    victim = pair.engines()[0]
    with slowed(*pair.engines()), reading(open_streams(pair)) as answers:
        wait_for_tokens(pair, 50)
        before = counters(pair)
        victim.kill()
        assert pair.request("/health").status == 200
        assert answers() == expected
    assert pair.metric("jumar:resumed_requests_total") >= 3
    wait_for_restarts(pair, 1)
    assert pair.metric("jumar:replicas_up") == 2
    after = counters(pair)
    assert all(after[name] >= value for name, value in before.items())
    details = pair.request("/v1/graphs").json()["replicas"]
    assert [(own["up"], own["restarts"]) for own in details] == [(True, 1), (True, 0)]


@pytest.mark.heavy
def test_a_lone_engine_is_killed_three_times_and_nobody_is_blamed(tiny_model):
    with Server(tiny_model) as server:
        expected = undisturbed(server)
        with slowed(server.engine), reading(open_streams(server)) as answers:
            for restarts in (1, 2, 3):
                (engine,) = server.engines()
                with slowed(engine):
                    wait_for_tokens(server, 10)
                    engine.kill()
                wait_for_restarts(server, restarts)
            assert answers() == expected
        assert server.metric("jumar:resumed_requests_total") == 3 * 7


@pytest.mark.heavy
@pytest.mark.parametrize("layout", ["-tp", "-pp"])
def test_a_worker_is_killed_and_another_frozen(tiny_model, layout):
    with Server(tiny_model, "-dp", 2, layout, 2, env={"VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS": "5"}) as server:
        expected = undisturbed(server)
        for restarts, fault in enumerate([psutil.Process.kill, psutil.Process.suspend], 1):
            engine = server.engines()[0]
            workers = engine.children()
            with slowed(*server.engines()), reading(open_streams(server)) as answers:
                wait_for_tokens(server, 10)
                fault(workers[-1])
                assert answers() == expected
            wait_for_restarts(server, restarts)
            assert all(map(is_gone, [engine, *workers]))
        assert server.metric("jumar:resumed_requests_total") >= 6


@pytest.mark.heavy
def test_idle_workers_are_watched_too(tiny_model):
    flags = "-dp", 2, "--distributed-executor-backend", "mp"
    with Server(tiny_model, *flags, env={"VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS": "5"}) as server:
        (first,), (second,) = (engine.children() for engine in server.engines())
        first.suspend()
        assert server.request("/health").status == 200
        second.kill()
        wait_for_restarts(server, 2)
        assert is_gone(first) and server.metric("jumar:resumed_requests_total") == 0


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("layout", "killer"),
    [
        ((), {"prompt": [1, 2, 3], "logit_bias": {fragile.FATAL: 100}}),
        (("-dp", 2), {"prompt": [1, fragile.FATAL, 3]}),
        (("-pp", 2), {"prompt": [1, 2, 3], "logit_bias": {fragile.FATAL: 100}}),
    ],
    ids=["in its answer", "in its prompt", "in a pipeline"],
)
def test_a_request_that_kills_twice_gets_an_error_and_harms_no_other(tiny_model, tmp_path, layout, killer):
    asked = [fields | {"max_tokens": 300} for fields in ASKED[:2]]
    with Server(tiny_model, *layout, *fragile.FLAGS, env=fragile.install(tmp_path)) as server:
        expected = undisturbed(server, asked)
        with reading(open_streams(server, asked)) as answers:
            retrying = server.client.with_options(max_retries=2)
            with pytest.raises(
                openai.InternalServerError, match=r"killed a replica twice.*status 7"
            ) as caught:
                retrying.completions.create(model=server.model, **killer)
            assert answers() == expected
        assert caught.value.code == "fatal_request"
        assert server.log.count("has stopped") == 2
        assert server.metric("jumar:resumed_requests_total") > 1


@pytest.mark.heavy
def test_a_hopeless_server_says_so_and_goes_on_trying(tiny_model, tmp_path):
    env = fragile.install(tmp_path) | {"JUMAR_RESTART_TIMEOUT_SECONDS": "5"}
    with Server(tiny_model, *fragile.FLAGS, env=env) as server:
        (tmp_path / "obstacle").touch()
        server.engine.kill()
        eventually(lambda: server.metric("jumar:replicas_up") == 0)
        assert server.request("/health").status == 200
        waited = server.request("/v1/completions", {"prompt": "a"})
        assert (waited.status, server.request("/health").status) == (503, 503)
        assert "not back within 5 s (JUMAR_RESTART_TIMEOUT_SECONDS)" in waited.error["message"]
        eventually(lambda: "There is an obstacle" in server.request("/health").error["message"])
        (tmp_path / "obstacle").unlink()
        eventually(lambda: server.request("/health").status == 200)
        assert server.complete([1], max_tokens=1).usage.completion_tokens == 1


@pytest.mark.heavy
def test_sigterm_during_a_restart_leaves_no_process(tiny_model):
    with Server(tiny_model, "-dp", 2, "--distributed-executor-backend", "mp") as server:
        top = psutil.Process(server.process.pid)
        old = top.children(recursive=True)
        server.engine.kill()
        eventually(lambda: len(set(top.children(recursive=True)) - set(old)) == 2)
        everyone = old + top.children(recursive=True)
        server.process.terminate()
        assert server.process.wait(PATIENCE) == 0
        eventually(lambda: all(map(is_gone, everyone)))
        assert "Traceback" not in server.log
