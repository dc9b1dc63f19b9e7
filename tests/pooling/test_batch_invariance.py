"""On a CPU a result has the same bits whatever the chunks, the batch and the cache."""

import pytest
import torch

from jumar import LLM
from jumar.worker.pooler import Pooler
from tests.support.checkpoints import DATA
from tests.support.engine import core_of
from tests.support.pooling import PROMPTS, QUICK, pooled


def same_bits(first, second):
    return all(torch.equal(*pair) for pair in zip(first, second, strict=True))


@pytest.fixture(params=["mean and dense", "classes", "rewards in W8A8"])
def model(request, sentence_model, classifier):
    return {
        "mean and dense": {"model": sentence_model[0]},
        "classes": {"model": classifier, "quantization": "int8"},
        "rewards in W8A8": {"model": DATA / "tiny-qwen3-moe-w8a8", "task": "reward"},
    }[request.param]


def test_chunks_batches_and_a_crowded_cache_change_no_bit(model):
    with LLM(**model, enforce_eager=True, enable_prefix_caching=False) as llm:
        alone = [pooled(llm, prompt)[0] for prompt in PROMPTS]
    assert all(values.isfinite().all() and values.std() > 0 for values in alone)
    for rows, blocks in ((7, 200), (100, 40)):
        sizes = {"max_num_batched_tokens": rows, "block_size": 4, "num_gpu_blocks_override": blocks}
        with LLM(**model, **sizes, compilation_config={"cudagraph_capture_sizes": [rows]}) as llm:
            assert same_bits(pooled(llm, PROMPTS * 2), alone * 2)
            assert llm.graph_report()["steps"]["eager"] == 0


def test_only_the_last_token_is_pooled_from_a_cached_prefix(embedder):
    embedder.reset_prefix_cache()
    first, again = (embedder.encode(PROMPTS[0], use_tqdm=False)[0] for _ in range(2))
    assert first.num_cached_tokens == 0 < again.num_cached_tokens and first.outputs == again.outputs
    (each,) = embedder.encode(PROMPTS[0], pooling_task="token_embed", use_tqdm=False)
    assert each.num_cached_tokens == 0 and len(each.outputs.data) == len(PROMPTS[0])


@pytest.mark.parametrize("method", ["MEAN", "ALL"])
def test_a_sequence_that_loses_its_place_in_mid_prompt_starts_afresh(tiny_model, monkeypatch, method):
    options = {"task": "embed", "pooler_config": {"pooling_type": method}, "max_num_batched_tokens": 32}
    with LLM(tiny_model, **options, **QUICK) as llm:
        expected, core, admitted = pooled(llm), core_of(llm), []
        step, follow, steps = core.step, Pooler.follow, iter(range(1000))

        def step_and_evict(*arguments):
            if next(steps) in (2, 9):
                core.scheduler.recover()
            return step(*arguments)

        monkeypatch.setattr(core, "step", step_and_evict)
        monkeypatch.setattr(
            Pooler, "follow", lambda *call: admitted.extend(call[1].admitted) or follow(*call)
        )
        assert same_bits(pooled(llm), expected)
        assert len(admitted) >= len(PROMPTS) + 2
        assert not core.executor.workers.worker._runner._pooler._pools
