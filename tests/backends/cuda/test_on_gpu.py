"""Whole engines on a real GPU: in 16 bits against transformers, and in fp32 against the CPU back end."""

import json
from dataclasses import replace

import pytest
import torch

from jumar import LLM, SamplingParams, StructuredOutputsParams
from tests.support import images
from tests.support.checkpoints import DATA, save_tiny
from tests.support.deepseek import V3, add_head, rewrite
from tests.support.parity import (
    CHECKPOINTS,
    PROMPTS,
    SCORED,
    assert_parity,
    load_oracle,
    logits_of,
)

pytestmark = pytest.mark.skipif(not torch.cuda.device_count(), reason="needs a GPU; run `make test-gpu`")

SMALL = {"kv_cache_memory_bytes": 1 << 26, "max_model_len": 512, "max_num_seqs": 8, "graph_fallback": "error"}
SMALL |= {"max_num_batched_tokens": 128, "compilation_config": {"cudagraph_capture_sizes": [2, 128]}}
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 40}
MODELS = {name: CHECKPOINTS[name] for name in ("qwen3 wide heads", "qwen2 window", "llama odd biases")}
MODELS |= {"experts": ("qwen3_moe", EXPERTS), "deepseek": ("deepseek_v3", V3 | {"moe_intermediate_size": 24})}
MODELS |= {"through transformers": ("olmo2", {"pad_token_id": 257})}
PLAIN = SamplingParams(seed=1, max_tokens=24, ignore_eos=True)
DRAWS = [
    replace(PLAIN, temperature=0),
    replace(PLAIN, top_k=7, top_p=0.8, min_p=0.05, n=2),
    replace(PLAIN, presence_penalty=1.0, repetition_penalty=1.3, logit_bias={5: 3.0}),
]


def tokens(outputs):
    return [[list(choice.token_ids) for choice in output.outputs] for output in outputs]


def on_gpu(folder, use, **options):
    with LLM(folder, device="cuda", **SMALL | options) as llm:
        result, report = use(llm), llm.graph_report()
    assert report["verified"] and report["steps"]["replayed"]
    return result


def on_both(folder, use, **gpu_options):
    with LLM(folder, device="cpu", dtype="float32", **SMALL) as llm:
        return on_gpu(folder, use, dtype="float32", **gpu_options), use(llm)


def error_of_transformers(folder, dtype, outputs):
    wide, narrow, errors = load_oracle(folder), load_oracle(folder).to(dtype), []
    for output in outputs:
        answer = output.outputs[0]
        right, rounded = (
            logits_of(model, output.prompt_token_ids + answer.token_ids).log_softmax(-1)
            for model in (wide, narrow)
        )
        for row, table in enumerate(output.prompt_logprobs[1:] + answer.logprobs):
            errors += (right[row] - rounded[row])[list(table)].abs().tolist()
    return sum(errors) / len(errors)


@pytest.mark.parametrize(
    ("name", "dtype"), [*((name, torch.bfloat16) for name in MODELS), ("qwen3 wide heads", torch.float16)]
)
def test_16_bits_are_within_twice_the_error_of_transformers(tmp_path, name, dtype):
    if name == "through transformers":
        pytest.importorskip("transformers", "5.27")
    model_type, changes = MODELS[name]
    folder = save_tiny(tmp_path, model_type, dtype, **changes)
    outputs = on_gpu(folder, lambda llm: llm.generate(PROMPTS, SCORED, use_tqdm=False), dtype=dtype)
    assert_parity(load_oracle(folder), outputs, 2 * error_of_transformers(folder, dtype, outputs))


def test_the_w8a8_mixture_gives_the_recorded_answers():
    folder = DATA / "tiny-qwen3-moe-w8a8"
    cases = [json.loads(line) for line in (folder / "expected.jsonl").read_text().splitlines()]
    prompts, params = (
        [case["prompt_token_ids"] for case in cases],
        SamplingParams(temperature=0, max_tokens=24),
    )
    outputs = on_gpu(folder, lambda llm: llm.generate(prompts, params, use_tqdm=False), max_model_len=128)
    assert [output.outputs[0].text for output in outputs] == [case["text"][:24] for case in cases]


@pytest.mark.parametrize("feature", ["plain", "preemption", "ngram", "draft model", "mtp"])
def test_draws_are_the_cpus(tmp_path, feature):
    with_head = feature == "mtp"
    folder = rewrite(save_tiny(tmp_path, "deepseek_v3", **V3), add_head) if with_head else save_tiny(tmp_path)
    options = {
        "preemption": {"num_gpu_blocks_override": 22, "kv_cache_memory_bytes": None, "max_model_len": 340},
        "ngram": {"speculative_config": {"method": "ngram", "num_speculative_tokens": 3}},
        "draft model": {"speculative_config": {"model": str(folder), "num_speculative_tokens": 3}},
        "mtp": {"speculative_config": {"method": "mtp", "num_speculative_tokens": 1}},
    }.get(feature, {})
    ours, theirs = on_both(
        folder, lambda llm: tokens(llm.generate(PROMPTS, DRAWS, use_tqdm=False)), **options
    )
    assert ours == theirs


def test_constrained_answers_are_the_cpus(tiny_model):
    pytest.importorskip("llguidance")
    params = SamplingParams(
        seed=0, max_tokens=30, structured_outputs=StructuredOutputsParams(regex="[a-f]{9}-\\d+")
    )
    ours, theirs = on_both(tiny_model, lambda llm: tokens(llm.generate(PROMPTS, params, use_tqdm=False)))
    assert ours == theirs


def test_answers_about_images_are_the_cpus(tmp_path):
    folder = images.save_vl(tmp_path, "qwen2_5_vl")
    ours, theirs = on_both(folder, lambda llm: tokens(llm.generate(images.PROMPTS, PLAIN, use_tqdm=False)))
    assert ours == theirs


def test_embeddings_are_the_cpus(tiny_model):
    def embed(llm):
        return torch.tensor([output.outputs.embedding for output in llm.embed(PROMPTS, use_tqdm=False)])

    with LLM(tiny_model, device="cpu", task="embed", **SMALL) as llm:
        torch.testing.assert_close(on_gpu(tiny_model, embed, task="embed", dtype="float32"), embed(llm))
