"""Compares logprobs with those of transformers, which computes in fp32 from the same files."""

import random
from statistics import fmean
from unittest.mock import patch

import pytest
import torch

from jumar import LLM, SamplingParams
from jumar.backends.cpu.backend import CpuBackend
from jumar.backends.cpu.native import Kernels
from jumar.backends.cpu.self_check import choose_build

MEAN_ERROR = 0.02
# With an fp32 cache only the order of sums differs: some tens of roundings, on logits of up to about 20.
MEAN_ERROR_IN_FP32 = 2e-5
# The largest error may be this many times the mean's bound. Rounding has reached 3.5 times, and the rest is room for
# other instruction sets. One wrong position among hundreds passes any bound on the mean, but not this one.
LARGEST_OVER_MEAN = 10

ODD = {"vocab_size": 277, "hidden_size": 51, "intermediate_size": 77, "head_dim": 10}
ODD |= {"num_attention_heads": 3, "num_key_value_heads": 1}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 512}
LLAMA3 = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "original_max_position_embeddings": 64}
LLAMA3 |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
LINEAR = {"rope_type": "linear", "rope_theta": 500.0, "factor": 2.5}
WINDOW = {"use_sliding_window": True, "sliding_window": 21, "max_window_layers": 1}

CHECKPOINTS = {
    "qwen3": ("qwen3", {}),
    "qwen3 tied": ("qwen3", {"tie_word_embeddings": True}),
    "qwen3 biases": ("qwen3", {"attention_bias": True, "rms_norm_eps": 1e-2}),
    "qwen3 odd": ("qwen3", ODD),
    "qwen3 wide heads": ("qwen3", {"head_dim": 128}),
    "qwen3 window": ("qwen3", WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}),
    "qwen3 yarn": ("qwen3", {"rope_parameters": YARN}),
    "qwen2": ("qwen2", {"head_dim": None}),
    "qwen2 odd tied": ("qwen2", ODD | {"tie_word_embeddings": True}),
    "qwen2 window": ("qwen2", WINDOW),
    "qwen2 unused window": ("qwen2", WINDOW | {"use_sliding_window": False}),
    "qwen2 yarn ramp": (
        "qwen2",
        {"rope_parameters": YARN | {"beta_fast": 8, "beta_slow": 2, "truncate": False}},
    ),
    "qwen2 yarn gain": ("qwen2", {"rope_parameters": YARN | {"attention_factor": 0.8}}),
    "qwen2 yarn mscale": ("qwen2", {"rope_parameters": YARN | {"mscale": 1.5, "mscale_all_dim": 0.7}}),
    "llama": ("llama", {"head_dim": None, "num_key_value_heads": None}),
    "llama odd biases": ("llama", ODD | {"attention_bias": True, "mlp_bias": True}),
    "llama 3 tied": ("llama", {"rope_parameters": LLAMA3, "tie_word_embeddings": True}),
    "llama linear": ("llama", {"rope_parameters": LINEAR}),
    "llama sharded": ("llama", {"shard_size": "30KB"}),
}

PROMPTS = [random.Random(length).choices(range(256), k=length) for length in (1, 37, 300)]
SCORED = SamplingParams(seed=0, max_tokens=12, ignore_eos=True, logprobs=3, prompt_logprobs=3)


def rounds_bfloat16():
    return Kernels(choose_build(), 1).bfloat16_depths > 1


def in_fp32(stored=torch.bfloat16):
    """The options that run a 16-bit checkpoint in fp32. Its weights stay narrow unless the build would round inputs."""
    rounds = stored == torch.bfloat16 and rounds_bfloat16()
    return {"kv_cache_dtype": "float32", "dtype": "float32" if rounds else "auto"}


def load_oracle(model):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)


@torch.no_grad()
def logits_of(oracle, tokens):
    return oracle(torch.tensor([tokens])).logits[0].double()


def logprob_errors(oracle, outputs, prompts=True):
    """Of every logprob reported, for the answers and, if `prompts`, for the prompts too."""
    errors = []
    for output in outputs:
        answer = output.outputs[0]
        tables = (output.prompt_logprobs[1:] if prompts else []) + answer.logprobs
        expected = logits_of(oracle, output.prompt_token_ids + answer.token_ids)[:-1].log_softmax(-1)
        first = 0 if prompts else len(output.prompt_token_ids) - 1
        for row, table in zip(expected[first:], tables, strict=True):
            errors += [abs(entry.logprob - row[token].item()) for token, entry in table.items()]
    return errors


def mean_error(oracle, outputs):
    return fmean(logprob_errors(oracle, outputs))


def error_of_transformers(model, oracle, outputs):
    """Its mean error in bfloat16, on the logprobs that the outputs report."""
    narrow, errors = type(oracle).from_pretrained(model, dtype=torch.bfloat16), []
    for output in outputs:
        tokens = output.prompt_token_ids + output.outputs[0].token_ids
        exact, rounded = (logits_of(each, tokens)[:-1].log_softmax(-1) for each in (oracle, narrow))
        tables = output.prompt_logprobs[1:] + output.outputs[0].logprobs
        errors += [
            row[token].item()
            for row, table in zip((exact - rounded).abs(), tables, strict=True)
            for token in table
        ]
    return fmean(errors)


def assert_small(errors, bound, exempt=0.0):
    """Holds the mean to `bound`, and the largest error, but for the share `exempt`, to a multiple of it."""
    assert fmean(errors) < bound
    assert sorted(errors, reverse=True)[int(exempt * len(errors))] < LARGEST_OVER_MEAN * bound


def assert_parity(oracle, outputs, bound=MEAN_ERROR_IN_FP32):
    """Returns the mean error."""
    errors = logprob_errors(oracle, outputs)
    # Rounding to 16 or 8 bits can tip a router's near tie, and that position then goes through another expert.
    may_reroute = bound > MEAN_ERROR_IN_FP32 and any("experts" in name for name, _ in oracle.named_modules())
    assert_small(errors, bound, exempt=0.01 if may_reroute else 0.0)
    return fmean(errors)


def generate(model, prompts=PROMPTS, params=SCORED, **options):
    with LLM(model, **options) as llm:
        assert llm.graph_report()["mode"] == "FULL"
        return llm.generate(prompts, params, use_tqdm=False)


def assert_parity_in_triton(folder, load=load_oracle):
    """A prompt and two decodes on the CUDA kernels, in Triton's interpreter."""
    pytest.importorskip("triton")
    from tests.support.triton_interpreter import interpreted_operators

    params = SamplingParams(temperature=0, max_tokens=3, logprobs=3, prompt_logprobs=3)
    with (
        patch.object(CpuBackend, "operators", lambda self, dtype: interpreted_operators(dtype)),
        LLM(folder, enforce_eager=True, max_model_len=64, max_num_seqs=4) as llm,
    ):
        outputs = llm.generate(PROMPTS[1:2], params, use_tqdm=False)
    assert_parity(load(folder), outputs)


def assert_as_close_as_transformers(folder, outputs, dtype, load=load_oracle):
    """Twice its own mean error in that type, over the same positions."""
    oracle, narrow, own_errors = load(folder), load(folder).to(dtype), []
    for output in outputs:
        tokens = output.prompt_token_ids + output.outputs[0].token_ids
        exact, rounded = (logits_of(model, tokens).log_softmax(-1) for model in (oracle, narrow))
        own_errors.append((exact - rounded).abs().flatten())
    bound = 2 * torch.cat(own_errors).mean()
    assert_parity(oracle, outputs, bound)
    for output in outputs:  # the answers alone, which are what the decode graphs compute
        assert_small(logprob_errors(oracle, [output], prompts=False), bound)
