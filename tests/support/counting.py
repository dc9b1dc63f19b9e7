"""The tiny W8A8 mixture, which was trained to count on from a number."""

import json

from jumar import SamplingParams
from tests.support.ascend import run_engine
from tests.support.checkpoints import DATA

W8A8 = DATA / "tiny-qwen3-moe-w8a8"
CASES = [json.loads(line) for line in (W8A8 / "expected.jsonl").read_text().splitlines()]


def count(npu_host, npu, model=W8A8, run=run_engine, cases=1, tokens=5, **options):
    """Starts an engine, and requires the right answers as far as they go."""
    prompts = [case["prompt_token_ids"] for case in CASES[:cases]]
    params = SamplingParams(temperature=0, max_tokens=tokens, logprobs=10)
    outcome = npu_host.call(run, model, prompts, params, npu=npu, **options)
    # Each character is a token.
    assert [output.outputs[0].text for output in outcome.outputs] == [
        c["text"][:tokens] for c in CASES[:cases]
    ]
    return outcome


def first_token_error(outputs):
    errors = [
        abs(output.outputs[0].logprobs[0][int(token)].logprob - value)
        for output, case in zip(outputs, CASES, strict=False)
        for token, value in case["first_token_top5"].items()
    ]
    return sum(errors) / len(errors)


WHOLE_ANSWERS = {"cases": 3, "tokens": 24}
