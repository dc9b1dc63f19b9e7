"""Requests that show whether a step was built on a result that had not yet arrived."""

from jumar import SamplingParams

LATE = {"asynchronous": True, "queues_operators": True}
SMALL = {
    "skip_tokenizer_init": True,
    "compilation_config": {"cudagraph_capture_sizes": [8]},
    "dtype": "float32",
}
PROMPTS = [list(range(40, 57)), [7], [9, 200, 31], [5, 6], [8, 8, 8], [2]]
SETTINGS = [
    {"temperature": 0, "max_tokens": 6, "prompt_logprobs": 1},
    {"seed": 1, "max_tokens": 9, "logprobs": 2},
    {"temperature": 0, "max_tokens": 9, "logit_bias": {4: 20.0, 5: 20.0}, "frequency_penalty": 2},
    {"temperature": 0, "max_tokens": 9, "logit_bias": {3: 50.0}, "stop_token_ids": [3], "min_tokens": 3},
    {"seed": 2, "max_tokens": 4, "top_k": 5, "repetition_penalty": 1.5, "logprobs": 0},
    {"seed": 3, "max_tokens": 5, "allowed_token_ids": [3, 60, 61], "stop_token_ids": [3], "min_tokens": 4},
]


def answers(llm):
    outputs = llm.generate(PROMPTS, [SamplingParams(**settings) for settings in SETTINGS], use_tqdm=False)
    scores = [step for o in outputs for step in [*(o.prompt_logprobs or []), *(o.outputs[0].logprobs or [])]]
    tokens = [list(output.outputs[0].token_ids) for output in outputs]
    return tokens, [entry.logprob for step in scores for entry in (step or {}).values()]
