"""Many adapters in one engine: each request's bits are those that it gets alone."""

import asyncio
import gc
import itertools
import shutil
import weakref

import pytest

from jumar import LLM, AsyncLLM, LoRARequest, RequestError, SamplingParams
from tests.support import deepseek, recurrent
from tests.support.batch_invariance import PARAMS, PROMPTS
from tests.support.cli import modules_after
from tests.support.engine import executor_of, model_of, stats_of
from tests.support.lora import LORA, linear_layers, save_adapter
from tests.support.parity import load_oracle
from tests.support.speculation import draft_model, ngram, whimsical_drafts

PROMPT = list(range(70))
GREEDY = SamplingParams(temperature=0, max_tokens=4, logprobs=0, ignore_eos=True)


@pytest.fixture(scope="module")
def llm(tiny_model):
    with LLM(tiny_model, **LORA, max_loras=2) as llm:
        yield llm


@pytest.fixture(scope="module")
def cases(adapters):
    choices = [None, *(request for request, _ in adapters)]
    return [
        (p, own, lora) for (p, own), lora in itertools.product(zip(PROMPTS, PARAMS, strict=True), choices)
    ]


def answers(llm, cases):
    prompts, params, loras = map(list, zip(*cases, strict=True))
    outputs = llm.generate(prompts, params, lora_request=loras, use_tqdm=False)
    assert [output.lora_request for output in outputs] == loras
    return [(output.prompt_logprobs, output.outputs) for output in outputs]


@pytest.fixture(scope="module")
def alone(llm, cases):
    return [llm.reset_prefix_cache() and answers(llm, [case])[0] for case in cases]


def ask(llm, lora):
    (output,) = llm.generate(PROMPT, GREEDY, lora_request=lora, use_tqdm=False)
    return output


def test_more_adapters_than_slots(llm, cases, alone):
    assert answers(llm, cases) == alone
    assert len({answer.cumulative_logprob for _, (answer, *_) in alone[:4]}) == 4
    assert llm.graph_report()["steps"]["eager"] == 0


def test_the_base_has_the_bits_of_an_engine_without_adapters(tiny_model, cases, alone):
    with LLM(tiny_model) as plain:
        assert answers(plain, cases[::4]) == alone[::4]
        with pytest.raises(RequestError, match="enable_lora=True"):
            answers(plain, cases[1:2])


def test_an_engine_without_adapters_imports_none_of_their_code(tiny_model):
    loaded = modules_after(f"from jumar import LLM\nLLM({str(tiny_model)!r}).generate('a', use_tqdm=False)")
    assert [name for name in loaded if name.startswith("jumar.") and name.endswith(".adapters")] == []


def test_closing_frees_the_weights_without_a_collection(tiny_model):
    with LLM(tiny_model, **LORA) as llm:
        layer = weakref.ref(model_of(llm).model.layers[0].mlp.down_proj)
        gc.collect()
        gc.disable()
    try:
        assert layer() is None
    finally:
        gc.enable()


def test_preemption_and_speculation(tiny_model, cases, alone):
    blocks = -(-(max(map(len, PROMPTS)) + 30) // 4)
    cramped = {"block_size": 4, "num_gpu_blocks_override": blocks, "speculative_config": ngram()}
    with whimsical_drafts(), LLM(tiny_model, **LORA | cramped, max_loras=2) as llm:
        assert answers(llm, cases) == alone
        assert stats_of(llm).preemptions and stats_of(llm).drafts.tokens


def test_a_draft_model_without_the_adapter(tiny_model, cases, alone):
    with whimsical_drafts(), LLM(tiny_model, **LORA, speculative_config=draft_model(tiny_model)) as llm:
        assert answers(llm, cases) == alone
        assert stats_of(llm).drafts.tokens


@pytest.mark.parametrize("family", ["deepseek", pytest.param("qwen3.5", marks=pytest.mark.heavy)])
def test_an_mtp_head_without_the_adapter(tmp_path, family):
    if family == "deepseek":  # PEFT takes its MLPs' names for those of routed experts
        folder = deepseek.rewrite(deepseek.save(tmp_path / "base", "v3 yarn"), deepseek.add_good_head)
        but = ["kv_b_proj", "mlp"]
    else:
        folder, but = recurrent.save_with_head(tmp_path / "base", family), []
    base = load_oracle(folder)
    request, _ = save_adapter(tmp_path / "lora", base, target_modules=linear_layers(base, but))
    params = SamplingParams(temperature=0, max_tokens=12, logprobs=0, ignore_eos=True)
    pair = [(PROMPT, params, lora) for lora in (request, None)]
    with LLM(folder, **LORA) as llm:
        expected = answers(llm, pair)
    assert expected[0] != expected[1]
    mtp = {"method": "mtp", "num_speculative_tokens": 3}
    with whimsical_drafts(), LLM(folder, **LORA, speculative_config=mtp) as llm:
        assert answers(llm, pair) == expected
        assert stats_of(llm).drafts.tokens


def test_slots_are_refilled_behind_the_plans_in_a_pipeline(tiny_model, cases, alone, forked_ranks):
    with LLM(tiny_model, **LORA, max_loras=1, pipeline_parallel_size=2) as llm:
        assert answers(llm, cases) == alone


def test_an_interrupt_in_the_middle_of_filling_a_slot(llm, cases, alone, monkeypatch):
    workers = executor_of(llm).workers
    receive = workers.receive

    def interrupted(*args):
        if (result := receive(*args)) == [None]:
            raise KeyboardInterrupt
        return result

    answers(llm, cases[1:3])
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(workers, "receive", interrupted)
        answers(llm, cases[3:4])
    assert answers(llm, cases[1:3]) == alone[1:3]


def test_prefixes_are_cached_by_an_adapters_contents(llm, adapters, tmp_path):
    (first, _), (second, _), _ = adapters
    llm.reset_prefix_cache()
    assert [ask(llm, lora).num_cached_tokens for lora in (None, first)] == [0, 0]
    expected = ask(llm, first)

    copy = LoRARequest("copy", 9, shutil.copytree(first.path, tmp_path / "copy"))
    assert ask(llm, copy).num_cached_tokens == expected.num_cached_tokens > 0

    shutil.copytree(second.path, copy.path, dirs_exist_ok=True)  # saved again, under the same name and id
    replaced = ask(llm, copy)
    assert replaced.num_cached_tokens == 0
    assert replaced.outputs == ask(llm, second).outputs != expected.outputs

    shutil.rmtree(copy.path)
    assert ask(llm, copy).outputs == replaced.outputs


def test_only_the_latest_adapters_stay_in_memory(tiny_model, adapters, tmp_path):
    gone = LoRARequest("gone", 1, shutil.copytree(adapters[0][0].path, tmp_path / "gone"))
    with LLM(tiny_model, **LORA, max_cpu_loras=1) as llm:
        ask(llm, gone)
        shutil.rmtree(gone.path)
        ask(llm, adapters[1][0])
        with pytest.raises(RequestError, match="There is no adapter"):
            ask(llm, gone)


def test_async_replicas_with_fewer_adapters_in_memory_than_in_use(tiny_model, cases, alone):
    async def answer(llm, prompt, params, lora):
        *_, last = [output async for output in llm.generate(prompt, params, "id", lora_request=lora)]
        assert last.lora_request is lora
        return last.outputs[0].logprobs

    async def answer_all(llm):
        return await asyncio.gather(*(answer(llm, *case) for case in cases))

    with AsyncLLM(tiny_model, **LORA, max_cpu_loras=2, data_parallel_size=2) as llm:
        assert asyncio.run(answer_all(llm)) == [outputs[0].logprobs for _, outputs in alone]
