"""A tiny model with random weights, started and captured as a real one would be, against the reference."""

import json
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from jumar.cli.self_test.problems import INT8_BOUND, batch_of, ints
from jumar.cli.self_test.report import CheckResult
from jumar.config.options import EngineOptions
from jumar.config.sampling import SamplingParams
from jumar.executor.spec import make_spec
from jumar.executor.startup import model_source
from jumar.graph_reports import Fallback
from jumar.layers import PagedAttention
from jumar.llm import LLM
from jumar.loading.model_config import load_model_config
from jumar.loading.model_loader import load_weights
from jumar.loading.weights import DummyWeights
from jumar.ops.group import Group
from jumar.ops.operators import Operators
from jumar.ops.sampling import exponential_noise
from jumar.outputs import RequestOutput
from jumar.steps import SamplingSpec
from jumar.worker.runner import make_sample

NAME = "tiny model"

_INT8 = {"type": "int", "num_bits": 8, "symmetric": True}
# A dense layer, a layer of experts, and one of W8A8 experts. Each row takes every expert, as a rounding could
# otherwise change its choice.
_CONFIG = {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "vocab_size": 512,
    "max_position_embeddings": 256,
    "num_hidden_layers": 3,
    "hidden_size": 256,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "mlp_only_layers": [0],
    "intermediate_size": 256,
    "moe_intermediate_size": 128,
    "num_experts": 4,
    "num_experts_per_tok": 4,
    "quantization_config": {
        "quant_method": "compressed-tensors",
        "format": "int-quantized",
        "config_groups": {
            "experts": {
                "targets": [r"re:model\.layers\.2\.mlp\.experts\..*"],
                "weights": _INT8 | {"strategy": "channel"},
                "input_activations": _INT8 | {"strategy": "token", "dynamic": True},
            }
        },
    },
}
_OPTIONS: dict[str, Any] = {
    "load_format": "dummy",
    "skip_tokenizer_init": True,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 64,
    "kv_cache_memory_bytes": 8 << 20,
    "compilation_config": {"cudagraph_capture_sizes": [1, 4, 64]},
}
# One prompt runs in chunks, and its answer crosses a block's edge. Decode batches shrink from three rows to one.
_PROMPTS = [list(range(100, 226)), [7], [300, 9, 41]]
_WAYS: list[dict[str, Any]] = [
    {"max_tokens": 6, "temperature": 0},
    {"max_tokens": 9, "temperature": 1, "seed": 5},
    {"max_tokens": 7, "temperature": 0, "frequency_penalty": 2, "allowed_token_ids": [31, 32, 500]},
]


def check_model(device: str, dtype: torch.dtype) -> list[CheckResult]:
    params = [SamplingParams(logprobs=5, ignore_eos=True, **way) for way in _WAYS]
    options: dict[str, Any] = _OPTIONS | {"device": device, "dtype": str(dtype).removeprefix("torch.")}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(_CONFIG))
        with LLM(folder, **options) as llm:
            outputs = llm.generate(_PROMPTS, params, use_tqdm=False)
            graphs = llm.graph_report()
        engine_options = EngineOptions.from_keywords({"model": folder, **options})
        spec = make_spec(engine_options, load_model_config(model_source(engine_options), None))
    reference = spec.build(Operators(torch.device("cpu")), dtype, Group())
    with torch.no_grad():
        load_weights(reference, reference.context, DummyWeights(dtype), reference.checkpoint_name)
        errors = [_error(out, own, _logits(reference, out)) for out, own in zip(outputs, params, strict=True)]
    error = float(torch.stack(errors).nan_to_num(torch.inf, torch.inf).max())
    return [CheckResult.within(NAME, error, INT8_BOUND), _judge_graphs(graphs)]


def _logits(model: Any, output: RequestOutput) -> Tensor:
    """The logits for each token of the answer, given those before it."""
    tokens = [*output.prompt_token_ids, *output.outputs[0].token_ids[:-1]]
    for layer in model.modules():
        if isinstance(layer, PagedAttention):
            layer.cache = layer.ops.new_cache(layer.spec, 1, len(tokens), model.context.dtype)
    hidden = model(model.embed(ints(tokens)), batch_of([range(len(tokens))], [[0]], len(tokens)))
    logits: Tensor = model.logits(hidden[len(output.prompt_token_ids) - 1 :])
    return logits


def _merits(output: RequestOutput, params: SamplingParams, logits: Tensor) -> Tensor:
    """The logits after the penalty, the mask and the noise, so that each row's best token is the one to sample."""
    tokens, vocab_size = torch.tensor(output.outputs[0].token_ids), logits.shape[1]
    chosen = F.one_hot(tokens, vocab_size)
    merits = logits - params.frequency_penalty * (chosen.cumsum(0) - chosen)
    if allowed := params.allowed_token_ids:
        merits[:, ~torch.isin(torch.arange(vocab_size), torch.tensor(allowed))] = -torch.inf
    spec, first = SamplingSpec(seed=params.seed or 0, temperature=1), len(output.prompt_token_ids)
    keys = np.array([make_sample(0, spec, first + i).key for i in range(len(tokens))], np.uint64)
    noise = exponential_noise(torch.from_numpy(keys.view(np.int32)).view(-1, 2), vocab_size)
    return merits - (params.temperature or 0) * noise.log()


def _error(output: RequestOutput, params: SamplingParams, logits: Tensor) -> Tensor:
    """How far the logprobs are off, and how far each sampled token is from the best, relative to the largest logit."""
    answer, errors = output.outputs[0], []
    for token, reported, row, merits in zip(
        answer.token_ids,
        answer.logprobs or [],
        logits.log_softmax(-1),
        _merits(output, params, logits),
        strict=True,
    ):
        errors += [(row[other] - entry.logprob).abs() for other, entry in reported.items()]
        errors.append((merits.max() - merits[token]) / 2)  # both logits may be off
    return torch.stack(errors).max() / logits.abs().max()


def _judge_graphs(report: dict[str, Any]) -> CheckResult:
    """Check that start-up gave nothing up, which so small a model gives it no reason to."""
    replayed, eager = report["steps"]["replayed"], report["steps"]["eager"]
    summary = f"{report['mode']}, {replayed} of {replayed + eager} steps replayed"
    fallbacks = [str(Fallback(**fallback)) for fallback in report["fallbacks"]]
    return CheckResult("its graphs", replayed > 0 and not fallbacks, "; ".join([summary, *fallbacks]))
