"""Packed formats on the stand-in, where they are expanded as they load."""

import json
from statistics import fmean

from jumar import SamplingParams
from tests.support.ascend import run_engine
from tests.support.checkpoints import DATA


def test_w4a8_experts_are_expanded(npu_host):
    folder = DATA / "quantized" / "modelslim-w4a8"
    expected = json.loads((folder / "expected.json").read_text())
    tokens, params = expected["prompt_token_ids"], SamplingParams(max_tokens=1, prompt_logprobs=0)
    outcome = npu_host.call(run_engine, folder, [tokens], params, skip_tokenizer_init=True, dtype="float16")
    found = zip(tokens[1:], outcome.outputs[0].prompt_logprobs[1:], expected["logprobs"], strict=True)
    assert fmean(abs(table[token].logprob - value) for token, table, value in found) < 0.03
    assert "expanded to float16" in outcome.log
