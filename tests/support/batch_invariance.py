"""Requests with every kind of setting, whose answers must not depend on how they are batched."""

import random

from jumar import SamplingParams

PENALTIES = {"repetition_penalty": 1.3, "presence_penalty": 0.4, "frequency_penalty": 0.2}
SETTINGS = {  # by prompt length
    600: {"temperature": 0, "prompt_logprobs": 2},
    505: {"seed": 1, "top_p": 0.9},
    250: {"seed": 2, "temperature": 0.8, "top_k": 30, **PENALTIES},
    33: {"seed": 3, "min_p": 0.05, "n": 2, "prompt_logprobs": 0},
    16: {"temperature": 0, "logit_bias": {5: 2}, **PENALTIES},
    1: {"seed": 4, "min_tokens": 20, "stop_token_ids": list(range(30))},
}
PROMPTS = [random.Random(length).choices(range(256), k=length) for length in SETTINGS]
PARAMS = [SamplingParams(max_tokens=30, ignore_eos=True, logprobs=3, **own) for own in SETTINGS.values()]


def answers(llm, prompts=PROMPTS, params=PARAMS):
    """Python floats hold fp32 values exactly, so equal answers have equal bits."""
    return [
        (output.prompt_logprobs, output.outputs) for output in llm.generate(prompts, params, use_tqdm=False)
    ]


def answers_alone(llm, prompts=PROMPTS, params=PARAMS):
    llm.reset_prefix_cache()
    return [answers(llm, [prompt], own)[0] for prompt, own in zip(prompts, params, strict=True)]
