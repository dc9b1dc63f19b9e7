"""A request's tokens and logprobs are the same bits, however the engine came to compute them."""

import random
from dataclasses import replace
from functools import cache

import pytest
import torch

from jumar import LLM, SamplingParams
from jumar.backends.cpu.native import runnable_builds
from jumar.engine.core import EngineCore
from tests.support.batch_invariance import PARAMS, PENALTIES, PROMPTS, answers, answers_alone
from tests.support.checkpoints import SMOLLM, save_tiny
from tests.support.engine import stats_of


def stats(llm):
    return stats_of(llm)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Odd widths, and one layer with a window."""
    shape = {"hidden_size": 75, "intermediate_size": 131, "head_dim": 18, "num_attention_heads": 6}
    window = {"use_sliding_window": True, "sliding_window": 270, "max_window_layers": 1}
    return save_tiny(tmp_path_factory.mktemp("odd"), "qwen3", torch.bfloat16, **shape, **window)


@cache
def answers_on(build, model):
    with LLM(model, enforce_eager=True, enable_prefix_caching=False) as llm:
        alone = answers_alone(llm)
        assert llm.graph_report()["steps"]["replayed"] == 0
    return alone


@pytest.fixture(params=runnable_builds())
def expected(request, model, monkeypatch):
    """Each request by itself and eagerly, on the instruction set that the test then uses too."""
    monkeypatch.setenv("JUMAR_CPU_ISA", request.param)
    return answers_on(request.param, model)


def test_replayed(model, expected):
    with LLM(model) as llm:
        assert answers_alone(llm) == expected
        assert llm.graph_report()["steps"]["eager"] == 0


def test_batched(model, expected):
    with LLM(model, enable_prefix_caching=False) as llm:
        assert answers(llm) == expected
        assert answers(llm, PROMPTS[::-1] * 3, PARAMS[::-1] * 3) == expected[::-1] * 3


@pytest.mark.parametrize(
    "options",
    [
        {"enforce_eager": True},
        {"max_num_batched_tokens": 1},
        {"max_num_batched_tokens": 7},
        {"max_num_batched_tokens": 100},
        {"max_num_batched_tokens": 4096},
        {"max_num_seqs": 2},
        {"block_size": 1},
        {"block_size": 5},
        {"block_size": 128},
        {"compilation_config": {"cudagraph_mode": "PIECEWISE"}},
        {"compilation_config": {"cudagraph_mode": "FULL_DECODE_ONLY"}},
        {"compilation_config": {"cudagraph_capture_sizes": [1, 4, 64]}},
    ],
    ids=str,
)
def test_with_other_options(model, expected, options):
    with LLM(model, **options) as llm:
        assert answers(llm) == expected


@pytest.mark.parametrize("threads", ["1", "3", "5"])
def test_with_other_thread_counts(model, expected, monkeypatch, threads):
    monkeypatch.setenv("JUMAR_NUM_THREADS", threads)
    with LLM(model) as llm:
        assert answers_alone(llm) == expected


@pytest.mark.parametrize("caching", [False, True])
def test_preempted(model, expected, caching):
    options = {"block_size": 4, "num_gpu_blocks_override": 175, "max_num_batched_tokens": 200}
    with LLM(model, enable_prefix_caching=caching, **options) as llm:
        order = [5, 4, 3, 1, 2, 4, 3, 5, 0, 4, 3]
        assert answers(llm, [PROMPTS[i] for i in order], [PARAMS[i] for i in order]) == [
            expected[i] for i in order
        ]
        assert stats(llm).preemptions


@pytest.mark.parametrize("block_size", [5, 16])
def test_from_the_prefix_cache(model, expected, block_size):
    with LLM(model, block_size=block_size) as llm:
        llm.generate([[*prompt[:200], 1, 2, 3] for prompt in PROMPTS], use_tqdm=False)
        assert answers(llm) == expected
        partly = stats(llm).prefix_hits
        assert partly >= 2 * (200 - block_size)
        assert answers(llm) == expected
        assert stats(llm).prefix_hits - partly >= 505 + 250 - 2 * block_size


def test_decoded_and_prefilled_positions_agree(model, expected):
    answer = expected[1][1][0]
    with LLM(model) as llm:
        ((scored, _),) = answers(llm, [PROMPTS[1] + answer.token_ids], SamplingParams(prompt_logprobs=3))
    assert scored[len(PROMPTS[1]) :] == answer.logprobs


def test_seeds_and_choices_matter(model, expected):
    first, second = expected[3][1]
    with LLM(model) as llm:
        ((_, reseeded),) = answers(llm, [PROMPTS[3]], replace(PARAMS[3], seed=4))
    assert len({tuple(choice.token_ids) for choice in (first, second, *reseeded)}) == 4


GUESSES = {
    "right": lambda ahead, rng: ahead,
    "partly right": lambda ahead, rng: [
        token if rng.random() < 0.7 else rng.randrange(272) for token in ahead
    ],
    "outside the vocabulary": lambda ahead, rng: [*ahead[:1], 272 + rng.randrange(272), -1, *ahead[3:]],
}


@pytest.mark.parametrize("guess", GUESSES)
def test_with_draft_tokens(model, expected, monkeypatch, guess):
    remaining = dict(enumerate(list(choice.token_ids) for _, choices in expected for choice in choices))
    rng, step, lengths = random.Random(0), EngineCore.step, []

    def step_and_propose(core, *arguments):
        updates = step(core, *arguments)
        for update in updates:
            del remaining[update.seq_id][: len(update.tokens)]
            core.scheduler.propose(update.seq_id, GUESSES[guess](remaining[update.seq_id][:4], rng))
            lengths.append(len(update.tokens))
        return updates

    monkeypatch.setattr(EngineCore, "step", step_and_propose)
    with LLM(model, block_size=5) as llm:
        assert answers(llm) == expected
        assert max(lengths) == (2 if guess == "outside the vocabulary" else 5)
        # What was cached on the way holds nothing of a rejected draft.
        monkeypatch.setattr(EngineCore, "step", step)
        prompt, params = PROMPTS[2] + expected[2][1][0].token_ids, SamplingParams(temperature=0, logprobs=3)
        hits = stats(llm).prefix_hits
        cached = answers(llm, [prompt], params)
        assert stats(llm).prefix_hits - hits == 275
        assert cached == answers_alone(llm, [prompt], [params])


def test_smollm(smollm):
    story = " ".join(f"On day {day} we carried {7 * day % 23} loads to the high camp." for day in range(34))
    prompts = ["The capital of France is", "Write a poem about rope.", story, story + " Then"]
    settings = [
        {"temperature": 0, "prompt_logprobs": 1},
        {"seed": 1, **PENALTIES},
        {"seed": 2},
        {"temperature": 0},
    ]
    params = [SamplingParams(max_tokens=10, ignore_eos=True, logprobs=3, **own) for own in settings]
    length = len(smollm.get_tokenizer().encode(story))
    assert length > 512
    alone = answers_alone(smollm, prompts, params)
    options = {"max_num_batched_tokens": 77, "block_size": 1, "num_gpu_blocks_override": length + 25}
    with LLM(SMOLLM, enforce_eager=True, **options) as llm:
        order = [2, 3, 0, 1]
        assert answers(llm, [prompts[i] for i in order], [params[i] for i in order]) == [
            alone[i] for i in order
        ]
        assert stats(llm).preemptions and stats(llm).prefix_hits
