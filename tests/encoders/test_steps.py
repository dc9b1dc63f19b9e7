"""An encoder's steps hold whole prompts, on a cache that lasts one step. And what is refused at start-up."""

import random
import shutil

import pytest

from jumar import LLM, ConfigError, ModelError, RequestError
from jumar.cli.main import main
from jumar.engine.messages import SequenceRequest
from jumar.engine.scheduler import Scheduler
from jumar.steps import SamplingSpec, StepResult
from tests.support.encoders import SIZES, save_encoder
from tests.support.pooling import PROMPTS, change_json, pooled


@pytest.mark.parametrize("in_flight", [1, 2])
@pytest.mark.parametrize("served", [False, True])
def test_no_prompt_is_ever_cut(reranker, served, in_flight):
    """Not by the step's rows, nor by its time, nor by long_prefill_token_threshold."""
    capacity, draw = reranker.llm_engine.capacity, random.Random(0)
    scheduler = Scheduler(capacity, False, longest_chunk=8)
    lengths = [draw.choice([1, 16, 17, draw.randint(1, 162), 162]) for _ in range(300)]
    for seq_id, length in enumerate(lengths):
        group = seq_id // 40 if served else None
        scheduler.add(SequenceRequest(seq_id, [5] * length, SamplingSpec(), 0, group=group))
    plans, finished = [], set()
    while scheduler.has_work():
        while len(plans) < in_flight and ((plan := scheduler.schedule()).chunks or plan.released):
            assert all((chunk.start, chunk.count) == (0, lengths[chunk.seq_id]) for chunk in plan.chunks)
            plans.append(plan)
        plan = plans.pop(0)
        scheduler.record_time(plan, 1.0)
        finished |= {update.seq_id for update in scheduler.update(plan, StepResult([[]] * len(plan.chunks)))}
    assert len(finished) == len(lengths)


def test_the_layers_share_one_cache_of_one_steps_size(reranker):
    capacity = reranker.llm_engine.capacity
    assert capacity.num_blocks * capacity.block_size == capacity.max_num_batched_tokens == 256
    assert capacity.kv_bytes_per_token <= 4 * 4 * (
        16 + 32
    )  # one layer's heads, with values padded to a panel


def test_check_tries_the_graphs_of_heads_that_no_smaller_model_has(tmp_path, capsys):
    save_encoder(tmp_path, "bert", hidden_size=264, num_attention_heads=12)
    assert not main(["check", str(tmp_path)])
    assert "FULL" in capsys.readouterr().out


def test_no_prefix_is_cached(bert):
    with LLM(bert, pooler_config={"pooling_type": "LAST"}, **SIZES) as llm:
        assert [llm.encode(PROMPTS[0], use_tqdm=False)[0].num_cached_tokens for _ in "12"] == [0, 0]


def test_the_context_is_what_has_positions_and_fits_a_step(tmp_path):
    folder = save_encoder(tmp_path, "roberta")
    for options, context in ({}, 160), ({"max_num_batched_tokens": 60}, 64):
        with LLM(folder, enforce_eager=True, **options) as llm:
            assert len(pooled(llm, [5] * context)) == 1
            with pytest.raises(RequestError, match=f"length is {context} tokens.*truncate_prompt_tokens"):
                pooled(llm, [5] * (context + 1))


@pytest.mark.parametrize(
    ("config", "options", "error", "message"),
    [
        ({}, {"task": "generate"}, ConfigError, "cannot generate"),
        ({}, {"max_model_len": 163}, ModelError, "162 positions"),
        ({}, {"max_model_len": 100, "max_num_batched_tokens": 64}, ConfigError, "a whole prompt"),
        ({}, {"pipeline_parallel_size": 2}, ConfigError, "cuts prompts"),
        ({}, {"model_impl": "transformers"}, ModelError, "only on its own classes"),
        ({"position_embedding_type": "alibi"}, {}, ModelError, "position_embedding_type.*'absolute'"),
        ({"hidden_act": "relu"}, {}, ModelError, "hidden_act.*gelu"),
        ({"model_type": "nomic_bert", "moe_every_n_layers": 2}, {}, ModelError, "moe_every_n_layers"),
        ({"model_type": "deberta-v2"}, {}, ModelError, "encoder of a kind.*modernbert"),
    ],
)
def test_refusals(bert, tmp_path, config, options, error, message):
    shutil.copytree(bert, tmp_path, dirs_exist_ok=True)
    change_json(tmp_path / "config.json", **config)
    with pytest.raises(error, match=message):
        LLM(tmp_path, **options)
