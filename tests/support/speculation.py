"""Requests with every kind of setting, and drafts whose lengths do not depend on a clock."""

import random
from contextlib import contextmanager

import pytest

from jumar import SamplingParams
from jumar.engine.speculation import DraftLengthPolicy
from tests.support.engine import stats_of

PENALTIES = {"repetition_penalty": 1.3, "presence_penalty": 0.4, "frequency_penalty": 0.2}
FEW_TOKENS = {"logit_bias": {65: 30, 66: 30, 67: 30}}  # so that n-grams recur, and are often right
SHARED = random.Random(0).choices(range(65, 69), k=43)
PROMPTS = [SHARED + [index] * index for index in range(6)] + [[7]]
PLAIN = [
    SamplingParams(logprobs=2, ignore_eos=True, **own)
    for own in (
        {"temperature": 0, "max_tokens": 40, "prompt_logprobs": 1},
        {"seed": 1, "top_p": 0.9, "max_tokens": 33},
        {"seed": 2, "temperature": 0.7, "top_k": 3, "max_tokens": 25, "n": 2},
        {"temperature": 0, "max_tokens": 2},
        {"seed": 3, "min_p": 0.2, "max_tokens": 30},
        {"temperature": 0, "max_tokens": 1},
        {"temperature": 0, "max_tokens": 40},
    )
]
EDITED = [
    SamplingParams(logprobs=2, max_tokens=30, **own)
    for own in (
        {"temperature": 0, **PENALTIES},
        {"seed": 1, **FEW_TOKENS, **PENALTIES},
        {"seed": 2, "min_tokens": 11, "stop_token_ids": [66], **FEW_TOKENS, "n": 3},
        {"seed": 3, "stop": ["bc", "cd", "db"], "min_tokens": 9, **FEW_TOKENS},
        {"temperature": 0, **FEW_TOKENS},
        {"seed": 5, "temperature": 0.3, **FEW_TOKENS},
        {"temperature": 0, "min_tokens": 9, "stop_token_ids": list(range(200))},
    )
]
CRAMPED = {"block_size": 4, "num_gpu_blocks_override": 26, "max_num_batched_tokens": 17}
"""Prompts come in chunks, share blocks, and are preempted."""


def ngram(**keys):
    return {
        "method": "ngram",
        "num_speculative_tokens": 4,
        "prompt_lookup_min": 1,
        "prompt_lookup_max": 3,
    } | keys


def draft_model(folder, **keys):
    return {"model": str(folder), "num_speculative_tokens": 3} | keys


def answers(llm, params):
    return [(out.prompt_logprobs, out.outputs) for out in llm.generate(PROMPTS, params, use_tqdm=False)]


def stats(llm):
    return stats_of(llm)


@contextmanager
def whimsical_drafts():
    """Spells of drafts of any length, and spells of none."""
    rng, calls = random.Random(0), []

    def choose(economy, sequences, offers, unmade):
        calls.append(None)
        return [rng.choice([most, most, rng.randint(0, most)]) * (len(calls) % 16 < 11) for _, most in offers]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(DraftLengthPolicy, "choose", choose)
        yield
