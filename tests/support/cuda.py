"""Records what real models launch, on tensors without memory, and compiles it as Triton would on a GPU."""

import re
import subprocess
import tempfile
from typing import NamedTuple

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

from jumar.backends.cuda.kernels.launcher import Launcher
from jumar.backends.cuda.operators import CudaOperators
from jumar.layers import Embedding, LayerContext, Linear, PagedAttention, RMSNorm, Rotary
from jumar.layers.moe import Experts
from jumar.loading.weights import DummyWeights
from jumar.models.decoder import DecoderConfig
from jumar.models.llama import LlamaForCausalLM
from jumar.models.qwen2 import Qwen2ForCausalLM
from jumar.models.qwen3 import Qwen3ForCausalLM
from jumar.models.qwen3_moe import Qwen3MoeForCausalLM
from jumar.ops.transfers import Transfers
from jumar.ops.types import (
    MOST_INPUT_LEVELS,
    DynamicInt8,
    ExpertWeights,
    Norm,
    PenaltyInputs,
    StaticInt8,
    WeightInt8,
)
from jumar.steps import Capacity
from jumar.worker.buffers import InputBuffers
from jumar.worker.shard import ModelStep

META = torch.device("meta")
PROCESSORS = {80: 108, 90: 132}  # A100 and H100


def shape(model, hidden, inner, heads, kv_heads, head_dim, vocabulary=151_936, **more):
    sizes = {
        "hidden_size": hidden,
        "intermediate_size": inner,
        "head_dim": head_dim,
        "vocab_size": vocabulary,
    }
    heads = {"num_attention_heads": heads, "num_key_value_heads": kv_heads}
    positions = {
        "max_position_embeddings": 40_960,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
    }
    return model, {"num_hidden_layers": 1, **positions, **sizes, **heads, **more}


EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True}
SHAPES = {
    "Qwen3-0.6B": shape(Qwen3ForCausalLM, 1024, 3072, 16, 8, 128, tie_word_embeddings=True),
    "Qwen3-30B-A3B": shape(Qwen3MoeForCausalLM, 2048, 6144, 32, 4, 128, **EXPERTS),
    "Qwen2.5-7B": shape(Qwen2ForCausalLM, 3584, 18_944, 28, 4, 128, 152_064),
    "Llama-3-70B": shape(LlamaForCausalLM, 8192, 28_672, 64, 8, 128, 128_256),
    "SmolLM2-135M": shape(LlamaForCausalLM, 576, 1536, 9, 3, 64, 49_152, tie_word_embeddings=True),
    "heads of 96": shape(LlamaForCausalLM, 3072, 8192, 32, 32, 96, 32_001),
    "heads of 256": shape(LlamaForCausalLM, 2304, 9216, 8, 4, 256, 256_000),
}


class Variant(NamedTuple):
    """All that Triton compiles a kernel anew for."""

    kernel: object
    specialization: tuple
    options: tuple


class RecordingLauncher(Launcher):
    def __init__(self, capability):
        super().__init__(META, PROCESSORS[capability], capability)
        self.target = GPUTarget("cuda", capability, 32)
        self._backend = make_backend(self.target)
        self.variants = {}

    def launch(self, kernel, grid, *arguments, **constants):
        assert grid[0] < 2**31 and all(size < 2**16 for size in grid[1:])
        bind = create_function_from_signature(kernel.signature, kernel.params, self._backend)
        bound, specialization, options = bind(*arguments, **constants)
        variant = Variant(kernel, tuple(specialization), tuple(options.items()))
        self.variants[variant] = kernel._pack_args(self._backend, constants, bound, specialization, options)

    def compile(self, variant):
        options, *source = self.variants[variant]
        return triton.compile(ASTSource(variant.kernel, *source), self.target, vars(options))


def registers_and_spills(compiled):
    """Registers a thread, and the bytes that ptxas had to keep in memory instead."""
    with tempfile.NamedTemporaryFile("w", suffix=".ptx") as file:
        file.write(compiled.asm["ptx"])
        file.flush()
        target = re.search(r"\.target (\w+)", compiled.asm["ptx"])[1]
        command = [triton.knobs.nvidia.ptxas.path, "-v", f"--gpu-name={target}", file.name, "-o", "/dev/null"]
        report = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    spills = sum(map(int, re.findall(r"(\d+) bytes spill stores", report)))
    return int(re.search(r"Used (\d+) registers", report)[1]), spills


def _matrix(ops, scheme, columns, depth, experts=None):
    matrix = ops.new_matrix(columns, depth, torch.int8 if scheme else ops.activation_dtype, experts)
    by_row = torch.empty(matrix.data.shape[:-1], device=META)
    one, grouped = by_row[..., 0].contiguous(), by_row.new_empty(*by_row.shape, max(1, depth // 128))
    scalings = {
        "static": StaticInt8(by_row, by_row.int(), one, one),
        "dynamic": DynamicInt8(by_row, 127.0),
        "converted": DynamicInt8(by_row, min(MOST_INPUT_LEVELS, 2**31 // (127 * depth))),
        "weights": WeightInt8(by_row.unsqueeze(-1), by_row.unsqueeze(-1)),
        "grouped weights": WeightInt8(grouped, grouped),
    }
    return matrix._replace(scaling=scalings.get(scheme))


def hollow_step(launcher, name, dtype=torch.bfloat16, attention=None, mlp=None):
    """One layer of the model, with these int8 schemes, as a worker would run it."""
    ops, (model_class, config) = CudaOperators(META, dtype, launcher), SHAPES[name]
    model = model_class(DecoderConfig(config), LayerContext(ops, dtype))
    for path, layer in model.named_modules():
        if isinstance(layer, Linear):
            scheme = attention if "self_attn" in path else mlp if "_proj" in path else None
            layer.weight = _matrix(ops, scheme, sum(layer.output_sizes), layer.columns.total)
            layer.bias = (
                torch.empty(sum(layer.output_sizes), dtype=dtype, device=META) if layer.has_bias else None
            )
        elif isinstance(layer, Experts):
            count, width, inner = layer.experts.total, layer.hidden.total, layer.intermediate.total
            stacks = _matrix(ops, mlp, 2 * inner, width, count), _matrix(ops, mlp, width, inner, count)
            layer.weight = ExpertWeights(stacks[0], None, stacks[1], None)
        elif isinstance(layer, Embedding):
            scheme = mlp if mlp == "converted" else None
            layer.weight = _matrix(ops, scheme, layer.vocabulary.total, layer.columns.total)
        elif isinstance(layer, RMSNorm):
            layer.norm = Norm(torch.empty(layer.hidden_size, dtype=dtype, device=META), None, layer.eps)
        elif isinstance(layer, Rotary):
            layer.load(DummyWeights(dtype), path)
        elif isinstance(layer, PagedAttention):
            layer.cache = ops.new_cache(layer.spec, 40_000, 16, dtype)
    return ModelStep(model)


def run_steps(step, batches, max_num_seqs=256):
    """`batches` holds (rows, whether they are all decodes)."""
    capacity = Capacity(
        40_960, max_num_seqs, 8192, block_size=16, num_blocks=40_000, max_samples=max_num_seqs
    )
    buffers = InputBuffers(step.ops, Transfers(META), capacity, step.model.hidden_size, 1)
    for rows, one_row_each in batches:
        outputs = step(buffers.cut_padded(rows, one_row_each))
        step.ops.score(outputs.logits, outputs.tokens, rows % 21)
        samples, vocabulary = outputs.logits.shape
        words = torch.empty(9, samples, dtype=torch.int32, device=META)
        inputs = PenaltyInputs(*words[:3], *words[3:6].float(), *words[6:], 1)
        step.ops.penalize(outputs.logits, step.ops.new_table(2, vocabulary), inputs)
