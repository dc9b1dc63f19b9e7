"""Recurrent and sliding-window models answer with the same bits under caching, chunking, preemption and drafts.

Each comparison is with an engine that runs one request at a time, in one chunk, and caches nothing.
"""

import random
from dataclasses import replace

import psutil
import pytest
from jumar.sampling_params import StructuredOutputsParams

from jumar import LLM, ConfigError, SamplingParams
from jumar.errors import GraphError
from jumar.ops.batch import StateSlots
from jumar.worker.buffers import InputBuffers
from jumar.worker.model_runner import ModelRunner
from tests.support import gemma, recurrent
from tests.support.batch_invariance import answers
from tests.support.engine import core_of, pool_of, stats_of
from tests.support.parity import MEAN_ERROR_IN_FP32, assert_small, logprob_errors
from tests.support.replicas import bar_that, slowed
from tests.support.speculation import FEW_TOKENS, draft_model, ngram, whimsical_drafts

LONG = {"max_position_embeddings": 2048}
SCORED = SamplingParams(seed=1, max_tokens=24, ignore_eos=True, logprobs=2, **FEW_TOKENS)
NOISY = replace(SCORED, logit_bias=None, temperature=3)  # a draft shares the noise, so it is often right


def text(length, seed):
    return random.Random(seed).choices(range(65, 69), k=length)


SYSTEM = text(150, 0)
PROMPTS = [SYSTEM + text(7 * index, index) for index in range(6)] + [[7], text(16, 9), text(33, 10)]


class Model:
    def __init__(self, folder):
        self.folder = folder
        # A cache size in blocks keeps every layer's blocks, so this engine frees none.
        self.plain = LLM(
            folder, enable_prefix_caching=False, max_num_batched_tokens=2048, num_gpu_blocks_override=128
        )

    def start(self, **options):
        llm = LLM(self.folder, **{"max_num_batched_tokens": 64} | options)
        assert core_of(llm).capacity.is_hybrid
        return llm

    def run(self, llm, prompts, params=SCORED, bar=False):
        """Returns the outputs, once they have been compared."""
        outputs = llm.generate(prompts, params, use_tqdm=bar)
        expected = [answers(self.plain, [prompt], params)[0] for prompt in prompts]
        assert [(output.prompt_logprobs, output.outputs) for output in outputs] == expected
        return outputs


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    model = Model(recurrent.save_with_head(tmp_path_factory.mktemp("qwen"), **LONG))
    with model.plain:
        yield model


@pytest.fixture(scope="module", params=["qwen3.5", "gemma 3", pytest.param("lfm2", marks=pytest.mark.heavy)])
def model(request, tmp_path_factory):
    save = gemma.save if request.param == "gemma 3" else recurrent.save
    model = Model(save(tmp_path_factory.mktemp("hybrid"), request.param, **LONG))
    with model.plain:
        yield model


@pytest.fixture(scope="module")
def started(model):
    with model.start() as llm:
        yield llm


@pytest.fixture
def llm(started):
    started.reset_prefix_cache()
    return started


def cached(outputs):
    return [output.num_cached_tokens for output in outputs]


def test_graphs_are_verified(llm):
    report = llm.graph_report()
    assert (report["mode"], report["verified"], report["hazards"]) == ("FULL", True, [])


def test_the_third_request_behind_a_system_prompt_reuses_it(model, llm):
    """The snapshots at the ends of the earlier prompts lie in their own tails, so neither would do."""
    reused = [cached(model.run(llm, [text(1500, 0) + text(60, seed)]))[0] for seed in (1, 2, 3)]
    assert reused[2] >= 0.99 * 1500


@pytest.mark.parametrize("kept", [slice(None), slice(0)], ids=["with the answer", "without its thinking"])
def test_each_turn_reuses_the_one_before(model, llm, kept):
    prompt = text(401, 1)
    (output,) = model.run(llm, [prompt])
    for turn in range(3):
        answer = list(output.outputs[0].token_ids)[kept]
        history = prompt + answer if answer else prompt[:-3]
        prompt = [*history, 70, *text(21, turn)]
        (output,) = model.run(llm, [prompt])
        assert output.num_cached_tokens > len(history) - 32


def test_a_hit_ends_on_a_block_and_never_amid_one(model, llm):
    for length in (161, 167, 175, 176, 177, 163):
        (output,) = model.run(llm, [text(200, 1)[:length]])
    assert output.num_cached_tokens == 160


def test_every_request_of_a_batch_leaves_its_own_snapshot(model):
    prompts = [text(20 + 9 * seed, seed) for seed in range(8)]
    with model.start(max_num_batched_tokens=256) as llm:
        model.run(llm, prompts)
        assert cached(model.run(llm, prompts)) == [(len(prompt) - 1) // 16 * 16 for prompt in prompts]


def test_a_prompt_that_shares_its_steps_with_decodes_leaves_a_snapshot(model, llm):
    model.run(llm, [[7], text(500, 1)])
    assert cached(model.run(llm, [text(500, 1)])) == [496]


def test_choices_and_prompt_logprobs(model, llm):
    model.run(llm, PROMPTS[:3], replace(SCORED, n=3))
    model.run(llm, PROMPTS[:3], replace(SCORED, prompt_logprobs=1))


def test_preemption_in_mid_prompt_and_later(model):
    capacity = core_of(model.plain).capacity
    block_bytes = 16 * capacity.kv_bytes_per_token
    size = (
        {"num_gpu_blocks_override": 14}
        if capacity.num_states
        else {"kv_cache_memory_bytes": 12 * block_bytes}
    )
    with model.start(max_num_batched_tokens=17, max_model_len=220, **size) as llm:
        for _ in range(2):
            model.run(llm, PROMPTS, replace(SCORED, max_tokens=33))
        model.run(llm, PROMPTS[-3:], replace(SCORED, max_tokens=100))
        assert stats_of(llm).preemptions and stats_of(llm).prefix_hits


def test_an_abort_in_mid_prompt_leaves_the_snapshot_that_it_started_from(model, llm, monkeypatch):
    model.run(llm, [SYSTEM])
    core, step = core_of(llm), core_of(llm).step

    def step_and_interrupt(*arguments):
        step(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(core, "step", step_and_interrupt)
        llm.generate([SYSTEM + text(300, 1)], SCORED, use_tqdm=False)
    model.run(llm, PROMPTS[-3:])  # which would overwrite what was wrongly freed
    assert cached(model.run(llm, [SYSTEM + text(20, 2)])) == [144]


def test_a_token_whose_mask_is_late_is_sampled_again_from_the_same_state(model, llm, monkeypatch):
    params = replace(SCORED, structured_outputs=StructuredOutputsParams(regex="[A-C]{40}"))
    expected = answers(model.plain, PROMPTS, params)
    finish, calls = core_of(llm).executor.collect, []

    def lose_some_tokens():
        result = finish()
        calls.append(None)
        return replace(result, tokens=[[] for _ in result.tokens]) if len(calls) % 3 == 0 else result

    monkeypatch.setattr(core_of(llm).executor, "collect", lose_some_tokens)
    assert answers(llm, PROMPTS, params) == expected


def speculate(model, config, params=NOISY):
    with whimsical_drafts(), model.start(speculative_config=config) as llm:
        outputs = model.run(llm, PROMPTS, params)
        turns = [
            prompt + list(own.outputs[0].token_ids) + [70]
            for prompt, own in zip(PROMPTS, outputs, strict=True)
        ]
        assert cached(model.run(llm, turns)) == [(len(turn) - 2) // 16 * 16 for turn in turns]
        drafts = stats_of(llm).drafts
        assert 0 < sum(drafts.accepted) < drafts.tokens


def test_ngram_drafts_roll_back_and_leave_hits(model):
    speculate(model, ngram(), SCORED)


def test_the_prediction_head_beside_prefix_hits(qwen):
    speculate(qwen, {"method": "mtp", "num_speculative_tokens": 3})


def test_a_draft_model_with_attention(qwen, tiny_model):
    speculate(qwen, draft_model(tiny_model))


@pytest.mark.heavy
def test_a_draft_model_with_windows(model, tmp_path):
    """Its window layers keep every block, on the target's full tables."""
    speculate(model, draft_model(gemma.save(tmp_path, "gemma 2", **LONG)))


def test_a_recurrent_draft_model_is_refused(qwen):
    with pytest.raises(ConfigError, match="has recurrent layers, so it cannot be the draft model"):
        qwen.start(speculative_config=draft_model(qwen.folder))


def test_verification_sees_a_state_written_to_the_wrong_slot(qwen, monkeypatch):
    add_to = InputBuffers._with_hybrid_slots

    def with_one_slot(self, batch):
        reads, writes = add_to(self, batch).states
        return replace(batch, states=StateSlots(reads, writes * 0))

    monkeypatch.setattr(InputBuffers, "_with_hybrid_slots", with_one_slot)
    with pytest.raises(GraphError, match="wrote to a slot of recurrent state"):
        qwen.start(graph_fallback="error")


def test_verification_sees_a_replay_that_leaves_another_state(qwen, monkeypatch):
    replay = ModelRunner.replay

    def with_a_wrong_state(self, *arguments):
        outputs = replay(self, *arguments)
        *_, layer = self.step.recurrent.values()
        layer.state[self.buffers.cut_padded(1, True).batch.states.writes[0]] += 1
        return outputs

    monkeypatch.setattr(ModelRunner, "replay", with_a_wrong_state)
    with pytest.raises(GraphError, match=r"a replay's state \d of model.layers.2"):
        qwen.start(graph_fallback="error")


@pytest.mark.heavy
def test_a_replica_that_is_killed(model):
    before = psutil.Process().children()
    with LLM(model.folder, data_parallel_size=2, max_num_batched_tokens=64) as llm:
        engines = [child for child in psutil.Process().children() if child not in before]
        with slowed(*engines):
            model.run(llm, PROMPTS, replace(SCORED, max_tokens=300), bar_that(engines[0].kill, 20))
        assert pool_of(llm).resumed


@pytest.mark.heavy
def test_a_pipeline_with_a_stage_that_has_no_attention(model):
    with model.start(pipeline_parallel_size=3) as llm:
        model.run(llm, PROMPTS)
        assert all(cached(model.run(llm, PROMPTS[:6])))


def two_rounds(folder):
    sizes = {"cudagraph_capture_sizes": [4, 48]}
    options = {"max_num_batched_tokens": 48, "max_num_seqs": 4, "block_size": 16, "max_model_len": 512}
    with LLM(folder, dtype="float32", compilation_config=sizes, **options) as llm:
        capacity, report = core_of(llm).capacity, llm.graph_report()
        assert capacity.is_hybrid and capacity.steps_in_flight == 2
        assert (report["verified"], report["hazards"], report["fallbacks"]) == (True, [], [])
        params = SamplingParams(seed=1, max_tokens=20, ignore_eos=True, logprobs=2)
        return [llm.generate(PROMPTS[3:], params, use_tqdm=False) for _ in range(2)]


@pytest.mark.heavy
def test_overlapped_steps_on_the_simulated_accelerator(model, device_process):
    """A slot or a block that is freed too early would be overwritten while a step still reads it."""
    first, second = device_process.call(two_rounds, model.folder)
    assert any(cached(second))  # the slots are so few that some snapshots are evicted
    assert_small(
        logprob_errors(gemma.load_eager(model.folder), first + second, prompts=False), MEAN_ERROR_IN_FP32
    )
