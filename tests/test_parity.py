"""Logprobs against transformers, which computes in fp32 from the same files."""

import json
from dataclasses import replace

import pytest
import torch

from jumar import SamplingParams
from jumar.backends.cpu.native import runnable_builds
from tests.support.checkpoints import SMOLLM, save_tiny
from tests.support.parity import (
    CHECKPOINTS,
    MEAN_ERROR,
    MEAN_ERROR_IN_FP32,
    ODD,
    PROMPTS,
    SCORED,
    assert_parity,
    generate,
    in_fp32,
    load_oracle,
    logits_of,
    mean_error,
)

pytestmark = pytest.mark.usefixtures("serial_oracle")


@pytest.fixture(params=runnable_builds())
def build(request, monkeypatch):
    monkeypatch.setenv("JUMAR_CPU_ISA", request.param)


@pytest.fixture(scope="module", params=CHECKPOINTS)
def checkpoint(request, tmp_path_factory):
    model_type, changes = CHECKPOINTS[request.param]
    folder = save_tiny(tmp_path_factory.mktemp(model_type), model_type, **changes)
    return folder, load_oracle(folder)


def test_tiny_checkpoints(checkpoint, build):
    folder, oracle = checkpoint
    assert_parity(oracle, generate(folder))


@pytest.mark.parametrize(
    ("dtype", "bound", "fault"), [("float32", MEAN_ERROR_IN_FP32, 1e-3), ("bfloat16", MEAN_ERROR, 0.5)]
)
def test_one_wrong_logprob_passes_the_mean_but_not_the_largest_error(tiny_model, dtype, bound, fault):
    oracle, outputs = load_oracle(tiny_model), generate(tiny_model, kv_cache_dtype=dtype)
    assert_parity(oracle, outputs, bound)
    table = outputs[-1].outputs[0].logprobs[-1]
    token, entry = next(iter(table.items()))
    table[token] = replace(entry, logprob=entry.logprob - fault)
    assert mean_error(oracle, outputs) < bound
    with pytest.raises(AssertionError):
        assert_parity(oracle, outputs, bound)


@pytest.mark.parametrize("name", ["qwen3 yarn", "qwen2 window", "llama 3 tied", "llama linear"])
def test_configs_as_transformers_4_writes_them(tmp_path, name):
    model_type, changes = CHECKPOINTS[name]
    oracle = load_oracle(save_tiny(tmp_path, model_type, **changes))
    config = json.loads((tmp_path / "config.json").read_text())
    rope = config.pop("rope_parameters")
    config.pop("layer_types", None)
    config |= {"torch_dtype": config.pop("dtype"), "rope_theta": rope.pop("rope_theta")}
    rope["type"] = rope.pop("rope_type")
    config["rope_scaling"] = None if rope["type"] == "default" else rope
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert_parity(oracle, generate(tmp_path))


@pytest.mark.parametrize("model_type", ["qwen3", "qwen2", "llama"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
def test_16_bit_checkpoints_lose_precision_only_in_the_cache_and_in_bf16_products(
    tmp_path, build, model_type, dtype
):
    oracle = load_oracle(save_tiny(tmp_path, model_type, dtype, **ODD))
    assert assert_parity(oracle, generate(tmp_path), MEAN_ERROR) > MEAN_ERROR_IN_FP32
    assert_parity(oracle, generate(tmp_path, **in_fp32(dtype)))


@pytest.mark.parametrize("option", ["dtype", "kv_cache_dtype"])
def test_an_fp32_checkpoint_stored_in_16_bits(tiny_model, option):
    oracle = load_oracle(tiny_model)
    half, brain = (
        assert_parity(oracle, generate(tiny_model, **{option: name}), MEAN_ERROR)
        for name in ("float16", "bfloat16")
    )
    assert MEAN_ERROR_IN_FP32 < half < brain


def test_smollm(smollm, record_property):
    prompts = [
        "The three primary colours are",
        "def fibonacci(n):\n    '''Return the n-th Fibonacci number.'''\n",
        "Le refuge se trouve à 3 167 mètres, au pied de l'arête. 我们明天早上出发。",
        " ".join(f"On day {day} the climbers carried {7 * day % 23} loads to the camp." for day in range(17)),
    ]
    oracle = load_oracle(SMOLLM)
    error = assert_parity(oracle, smollm.generate(prompts, SCORED, use_tqdm=False), MEAN_ERROR)
    error_in_fp32 = assert_parity(oracle, generate(SMOLLM, prompts[:3], **in_fp32()))
    record_property("mean logprob errors", (error, error_in_fp32))


def edited_logits(logits, prompt, answer, params, stop_tokens):
    """vLLM's rules, token by token."""
    logits = logits.tolist()
    for token, bias in (params.logit_bias or {}).items():
        logits[token] += bias
    for token in {*prompt, *answer}:
        logits[token] *= params.repetition_penalty ** (-1 if logits[token] > 0 else 1)
    for token in set(answer):
        logits[token] -= params.presence_penalty + params.frequency_penalty * answer.count(token)
    for token in stop_tokens if len(answer) < params.min_tokens else ():
        logits[token] = -torch.inf
    return torch.tensor(logits)


FAVOURED = {7: 9, 8: 8, 9: 7}
EDITS = [
    {"repetition_penalty": 1.6},
    {"repetition_penalty": 0.6},
    {"presence_penalty": 1.5},
    {"presence_penalty": -1.0, "frequency_penalty": 0.4},
    {"frequency_penalty": 0.7, "logit_bias": FAVOURED},
    {"logit_bias": dict.fromkeys(range(0, 272, 2), -100)},
    {"repetition_penalty": 1.3, "logit_bias": dict.fromkeys(range(272), -20)},
    {"repetition_penalty": 1.3, "presence_penalty": 0.5, "frequency_penalty": 0.3, "logit_bias": FAVOURED},
    {"min_tokens": 9, "logit_bias": {258: 50}},
    {"min_tokens": 5, "logit_bias": {258: 50, 11: 60}, "stop_token_ids": [11]},
]


@pytest.fixture(scope="module")
def edited_outputs(tiny_model):
    """All in one batch, where each row has other edits."""
    params = [SamplingParams(temperature=0, max_tokens=40, logprobs=2, prompt_logprobs=0, **e) for e in EDITS]
    return list(zip(params, generate(tiny_model, [PROMPTS[1]] * len(params), params), strict=True))


@pytest.mark.parametrize("index", range(len(EDITS)))
def test_penalties_biases_and_min_tokens(tiny_model, edited_outputs, index):
    oracle, (params, output) = load_oracle(tiny_model), edited_outputs[index]
    prompt, answer = output.prompt_token_ids, output.outputs[0].token_ids
    rows = logits_of(oracle, prompt + answer)[len(prompt) - 1 : -1]
    stop_tokens = [258, *params.stop_token_ids]
    expected = [
        edited_logits(row, prompt, answer[:i], params, stop_tokens).argmax() for i, row in enumerate(rows)
    ]
    assert answer == expected
    assert answer != rows.argmax(-1).tolist()
    if params.min_tokens:
        assert len(answer) == params.min_tokens + 1
    # Logprobs and ranks stay the model's own.
    assert_parity(oracle, [output])
    ranks = [table[token].rank for token, table in zip(answer, output.outputs[0].logprobs, strict=True)]
    assert ranks == [(row > row[token]).sum() + 1 for row, token in zip(rows, answer, strict=True)]


@pytest.mark.parametrize(
    "edits", [{}, {"repetition_penalty": 2.0, "logit_bias": {7: 2.5}}], ids=["plain", "edited"]
)
def test_choices_follow_the_models_distribution(tiny_model, edits):
    params, prompt = (
        SamplingParams(n=2000, seed=1, temperature=0.7, top_k=6, max_tokens=1, **edits),
        [5, 6, 7],
    )
    (output,) = generate(tiny_model, [prompt], params)
    best = edited_logits(logits_of(load_oracle(tiny_model), prompt)[-1], prompt, [], params, []).topk(6)
    counts = torch.tensor([choice.token_ids[0] for choice in output.outputs]).bincount()[best.indices]
    expected = 2000 * (best.values / 0.7).softmax(0)
    assert counts.sum() == 2000
    assert ((counts - expected) ** 2 / expected).sum() < 36  # chance passes it once in a million
