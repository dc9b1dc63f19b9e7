"""`AsyncLLM` against `LLM`, and every way in which a caller can leave."""

import asyncio
import gc
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import psutil
import pytest
import torch
from jumar.sampling_params import RequestOutputKind as Kind
from safetensors.torch import load_file, save_file

from jumar import (
    LLM,
    AsyncEngineArgs,
    AsyncLLM,
    AsyncLLMEngine,
    EngineError,
    ModelError,
    PoolingParams,
    RequestError,
    SamplingParams,
)
from tests.support.collector import ONLY_AT_THE_END, Collector
from tests.support.engine import async_engine_of
from tests.support.server import eventually

POISON = 271
OPTIONS = {"hf_overrides": {"max_position_embeddings": 2**17}, "enable_prefix_caching": False}
SCORED = SamplingParams(n=2, seed=1, max_tokens=40, logprobs=2, prompt_logprobs=1, logit_bias={POISON: -100})
ENDLESS = SamplingParams(seed=1, max_tokens=None, ignore_eos=True, logit_bias={POISON: -100})


@pytest.fixture(scope="module")
def model(tiny_model, tmp_path_factory):
    """One token's embedding is NaN."""
    folder = shutil.copytree(tiny_model, tmp_path_factory.mktemp("async") / "model")
    weights = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    weights["model.embed_tokens.weight"][POISON] = torch.nan
    save_file(weights, folder / "model.safetensors")
    return folder


@pytest.fixture(scope="module")
def engine(model):
    """Made outside any event loop. Each test runs a loop of its own."""
    with AsyncLLMEngine.from_engine_args(AsyncEngineArgs(model=model, **OPTIONS)) as engine:
        yield engine


@pytest.fixture(scope="module")
def expected(model):
    with LLM(model, **OPTIONS) as llm:
        return replace(llm.generate("Hello", SCORED, use_tqdm=False)[0], request_id="a")


async def collect(outputs):
    return [output async for output in outputs]


def run(engine, prompt="Hello", params=SCORED, **changes):
    return asyncio.run(collect(engine.generate(prompt, replace(params, **changes), "a")))


def wait_until_idle(engine):
    """As the engine's own process reports it."""
    pool = async_engine_of(engine).pool
    eventually(lambda: not (engine.get_num_unfinished_requests() or pool.replicas[0].stepping))


def test_cumulative_outputs_grow_into_the_offline_one(engine, expected):
    *earlier, last = run(engine)
    assert last == expected
    for output in earlier:
        assert not output.finished and output.prompt_logprobs == last.prompt_logprobs
        for choice in output.outputs:
            whole, count = last.outputs[choice.index], len(choice.token_ids)
            assert (choice.token_ids, choice.logprobs) == (whole.token_ids[:count], whole.logprobs[:count])
            assert whole.text.startswith(choice.text)


def test_deltas_add_up_to_it(engine, expected):
    first, *later = outputs = run(engine, output_kind=Kind.DELTA)
    assert first.prompt_logprobs == expected.prompt_logprobs
    assert all(output.prompt_logprobs is None for output in later)
    assert [output.finished for output in outputs] == [False] * len(later) + [True]
    for whole in expected.outputs:
        parts = [choice for output in outputs for choice in output.outputs if choice.index == whole.index]
        assert "".join(part.text for part in parts) == whole.text
        assert [scores for part in parts for scores in part.logprobs] == whole.logprobs
        assert [part.finish_reason for part in parts if part.finished()] == [whole.finish_reason]


def test_threads_with_their_own_loops_get_only_the_final_output(engine, expected):
    with ThreadPoolExecutor(4) as threads:
        results = threads.map(lambda _: run(engine, output_kind=Kind.FINAL_ONLY), range(8))
        assert list(results) == [[expected]] * 8


def test_stops_truncation_and_grammars_apply(engine):
    settings = {"structured_outputs": {"regex": "abc+d"}, "stop": "c", "truncate_prompt_tokens": 2}
    last = run(engine, **settings)[-1]
    assert (last.prompt, [choice.text for choice in last.outputs]) == ("lo", ["ab", "ab"])


@pytest.mark.parametrize("kind", [Kind.CUMULATIVE, Kind.DELTA])
def test_an_aborted_request_ends_with_that_reason_and_spares_the_others(engine, kind):
    async def main():
        stream = engine.generate("Hello", replace(ENDLESS, n=2, output_kind=kind), "gone")
        other = engine.generate("Hello", ENDLESS, "kept")
        first, kept = await anext(stream), await anext(other)
        tokens = list(first.outputs[0].token_ids)
        await engine.abort(["gone", "unknown"])
        (last,) = await collect(stream)
        assert last.finished and [choice.finish_reason for choice in last.outputs] == ["abort"] * 2
        assert not first.finished and first.outputs[0].token_ids == tokens
        later = await anext(other)
        assert not later.finished and len(later.outputs[0].token_ids) > len(kept.outputs[0].token_ids)

    asyncio.run(main())
    wait_until_idle(engine)


def test_a_request_can_be_aborted_before_it_has_reached_the_engine(engine):
    async def main():
        tasks = [asyncio.create_task(collect(engine.generate("Hello", ENDLESS, "a"))) for _ in range(2)]
        await asyncio.sleep(0)
        await engine.abort("a")
        return await asyncio.wait_for(asyncio.gather(*tasks), 60)

    assert [outputs[-1].outputs[0].finish_reason for outputs in asyncio.run(main())] == ["abort"] * 2
    wait_until_idle(engine)


@pytest.mark.parametrize("way", ["cancel", "cancel early", "close", "drop"])
def test_a_caller_who_leaves_ends_the_request(engine, way):
    async def main():
        stream = engine.generate("Hello", ENDLESS, "a")
        if way != "cancel early":
            await anext(stream)
            assert engine.get_num_unfinished_requests() == 1
        if way.startswith("cancel"):
            task = asyncio.create_task(collect(stream))
            await asyncio.sleep(0)
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task
        elif way == "close":
            await stream.aclose()
        else:
            del stream
        await asyncio.to_thread(wait_until_idle, engine)

    asyncio.run(main())


def test_a_bad_request_raises_and_harms_nothing(engine, expected):
    for prompt, params, keywords, error, message in [
        ("", SCORED, {}, RequestError, "empty"),
        ("a", None, {}, RequestError, "expected SamplingParams"),
        ("a", SCORED, {"priority": "high"}, RequestError, "priority"),
        ("a", SCORED, {"data_parallel_rank": 0}, RequestError, "data_parallel_rank"),
        ("a", replace(SCORED, structured_outputs={"regex": "("}), {}, RequestError, "constraint"),
        ("a", replace(ENDLESS, n=2, logit_bias={POISON: 100}), {}, EngineError, "not finite"),
    ]:
        with pytest.raises(error, match=message):
            asyncio.run(collect(engine.generate(prompt, params, "a", **keywords)))
    with pytest.raises(RequestError, match="task"):
        asyncio.run(collect(engine.encode("a", PoolingParams(), "a")))
    asyncio.run(engine.check_health())
    assert asyncio.run(engine.reset_prefix_cache()) and asyncio.run(engine.graph_report())["verified"]
    assert run(engine)[-1] == expected


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_is_refused_and_leaves_the_engine_alone(engine, expected):
    if (child := os.fork()) == 0:
        try:
            run(engine)
        except EngineError as error:
            engine.shutdown()
            os._exit("fork" not in str(error))
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    assert run(engine)[-1] == expected


def test_shutting_down_fails_what_runs_and_leaves_no_process(tiny_model):
    before = set(psutil.Process().children())

    async def main():
        engine = AsyncLLM(tiny_model, **OPTIONS)
        stream = engine.generate("Hello", ENDLESS, "a")
        await anext(stream)
        waiting = engine.generate("Hello", replace(ENDLESS, output_kind=Kind.FINAL_ONLY), "b")
        task = asyncio.create_task(collect(waiting))
        await asyncio.to_thread(eventually, lambda: engine.get_num_unfinished_requests() == 2)
        assert engine.is_running
        engine.shutdown()
        assert set(psutil.Process().children()) <= before
        for call in (
            task,
            collect(stream),
            collect(engine.generate("a", SCORED, "c")),
            engine.check_health(),
        ):
            with pytest.raises(EngineError, match="shut down"):
                await call
        assert engine.is_stopped and engine.errored
        await engine.abort("a")
        engine.shutdown()

    asyncio.run(main())


@pytest.mark.heavy
def test_pooling_is_traced_and_a_dropped_engine_shuts_down(tiny_model, monkeypatch):
    with LLM(tiny_model, task="embed") as llm:
        (offline,) = llm.encode("Hello", pooling_task="token_embed", use_tqdm=False)
    before = set(psutil.Process().children())
    with Collector("http/protobuf") as collector:
        for name, value in (collector.env | ONLY_AT_THE_END).items():
            monkeypatch.setenv(name, value)
        engine = AsyncLLM(tiny_model, task="embed", otlp_traces_endpoint=collector.endpoint)
        outputs = asyncio.run(collect(engine.encode("Hello", PoolingParams(task="token_embed"), "a")))
        assert outputs == [replace(offline, request_id="a")]
        del engine
        gc.collect()
        assert collector.take()[0].attributes["gen_ai.usage.prompt_tokens"] == 5
    eventually(lambda: set(psutil.Process().children()) <= before)


@pytest.mark.heavy
def test_a_model_that_cannot_load_leaves_no_process(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    (folder / "model.safetensors").write_bytes(b"broken")
    before = set(psutil.Process().children())
    with pytest.raises(ModelError, match=r"model\.safetensors"):
        AsyncLLM(folder)
    assert set(psutil.Process().children()) <= before
