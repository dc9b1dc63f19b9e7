"""Every launch of real models compiles for real GPUs, and fits them."""

from dataclasses import replace

import pytest
import torch

pytest.importorskip("triton")

from jumar.backends.cuda.operators import CudaOperators
from jumar.ops.batch import StateSlots
from jumar.ops.recurrent import Convolution, DeltaRule
from jumar.ops.types import Activation, AttentionSpec, CacheSpec, Norm
from tests.support.cuda import META, RecordingLauncher, hollow_step, registers_and_spills, run_steps
from tests.support.ops import batch_of, ints, random_norm
from tests.support.packed import packings

BATCHES = [(1, True), (256, True), (1024, False), (8192, False)]
SHARED_MEMORY = {80: 99 << 10, 90: 227 << 10}  # sm_86 and sm_89 run sm_80's code with less than its 163 KiB
MODELS = {
    "0.6B": ("Qwen3-0.6B",),
    "30B W8A8": ("Qwen3-30B-A3B", torch.bfloat16, "static", "dynamic"),
    "30B": ("Qwen3-30B-A3B",),
    "30B weights and static": ("Qwen3-30B-A3B", torch.bfloat16, "grouped weights", "static"),
    "0.6B converted": ("Qwen3-0.6B", torch.bfloat16, "weights", "converted"),
    "7B fp16": ("Qwen2.5-7B", torch.float16, "dynamic", "dynamic"),
    "70B": ("Llama-3-70B",),
    "135M fp32": ("SmolLM2-135M", torch.float32),
    "heads of 96": ("heads of 96",),
    "heads of 256": ("heads of 256",),
}


def record(capability, model, batches, **limits):
    launcher = RecordingLauncher(capability)
    run_steps(hollow_step(launcher, *MODELS[model]), batches, **limits)
    return launcher


def check(launcher, variants):
    problems = []
    for variant in variants:
        compiled, name = launcher.compile(variant), variant.kernel.__name__
        registers, spills = registers_and_spills(compiled)
        if spills or registers * 32 * compiled.metadata.num_warps > 2**16:
            problems.append(f"{name} takes {registers} registers and spills {spills} bytes")
        if compiled.metadata.shared > SHARED_MEMORY[launcher.target.arch]:
            problems.append(f"{name} takes {compiled.metadata.shared} bytes of shared memory")
        product = (
            name in ("_attend", "_multiply", "_multiply_packed") and variant.specialization[0][0] != "*fp32"
        )
        if product and "mma" not in compiled.asm["ptx"]:
            problems.append(f"{name} does not use the tensor cores")
    assert variants and not problems


@pytest.mark.heavy
@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("model", MODELS)
def test_every_launch_compiles_and_fits(capability, model):
    launcher = record(capability, model, BATCHES)
    check(launcher, list(launcher.variants))


@pytest.mark.heavy
@pytest.mark.parametrize("capability", [80, 90])
def test_latent_attention_compiles_and_fits(capability):
    launcher = RecordingLauncher(capability)
    for dtype in (torch.bfloat16, torch.float32):
        ops = CudaOperators(META, dtype, launcher)
        cache = ops.new_cache(CacheSpec(1, 576, 512, latent=True), 100, 16, dtype)
        with META:
            ops.attention(
                torch.empty(40, 16 * 576, dtype=dtype),
                cache,
                batch_of([range(40)], [[0, 1, 2]], 16),
                AttentionSpec(1.0),
            )
    check(launcher, list(launcher.variants))


@pytest.mark.heavy
@pytest.mark.parametrize("capability", [80, 90])
def test_the_options_of_gemma_gpt_oss_and_encoders_compile_and_fit(capability):
    launcher, dtype = RecordingLauncher(capability), torch.bfloat16
    ops = CudaOperators(META, dtype, launcher)
    with META:
        for dim, group, options in [
            (256, 2, AttentionSpec(1.0, soft_cap=50.0)),
            (128, 2, AttentionSpec(1.0, soft_cap=50.0)),
            (64, 8, AttentionSpec(1.0, sinks=torch.empty(16))),
            (512, 8, AttentionSpec(1.0)),
            (32, 1, AttentionSpec(1.0, causal=False)),
            (64, 1, AttentionSpec(1.0, causal=False, relative_bias=torch.empty(2, 257))),
        ]:
            query, norm = torch.empty(40, 2 * group * dim, dtype=dtype), Norm(torch.empty(dim), None, 1e-6)
            cache = ops.new_cache(CacheSpec(2, dim, dim), 100, 16, dtype)
            ops.attention(query, cache, batch_of([range(40)], [[0, 1, 2]], 16), options)
            ops.rotate_query(query, torch.empty(40, dim), norm, dim)
        for each in Activation("gelu"), Activation("gelu_tanh"), Activation("clamped_swiglu", 1.7, 7, True):
            ops.act_mul(query, each)
        ops.soft_cap(query, 30.0)
    check(launcher, list(launcher.variants))


@pytest.mark.heavy
@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("name", ["Q4_K", "Q6_K", "Q3_K", "NVFP4", "AWQ", "FP8-block"])
def test_packed_products_compile_and_fit(capability, name):
    launcher = RecordingLauncher(capability)
    ops = CudaOperators(META, torch.bfloat16, launcher)
    for rows in (1, 64, 1024):
        x = torch.empty(rows, 2048, dtype=torch.bfloat16, device=META)
        ops.linear(x, ops.new_packed(packings(2048)[name], 4096, 2048))
    check(launcher, list(launcher.variants))


@pytest.mark.heavy
@pytest.mark.parametrize("capability", [80, 90])
def test_the_recurrent_kernels_compile_and_fit(capability):
    launcher = RecordingLauncher(capability)
    ops = CudaOperators(META, torch.bfloat16, launcher)
    with META:
        batch = replace(batch_of([range(40)], [[0]], 64), states=StateSlots(ints([0]), ints([0] * 40)))
        qkv, z, ba = torch.empty(40, 8192 + 4096 + 64, dtype=torch.bfloat16).split([8192, 4096, 64], 1)
        for bias in (None, torch.empty(8192)):
            conv = Convolution(torch.empty(4, 8192), bias, bias is None)
            ops.causal_conv(qkv, conv, torch.empty(2, 3, 8192), batch)
        rule = DeltaRule(ints([0] * 32), *torch.empty(2, 32), random_norm(128))
        ops.delta_rule(qkv, z, ba, rule, torch.empty(2, 32, 128, 128), batch)
        ops.mul(z, z)
        ops.mul(z, ba[:, :1], sigmoid=True)
    check(launcher, list(launcher.variants))


@pytest.mark.parametrize(("capability", "kernel"), [(80, "_multiply"), (90, "_attend")])
def test_the_products_of_a_decode_compile_and_fit(capability, kernel):
    launcher = record(capability, "30B W8A8", BATCHES[:1])
    check(launcher, [variant for variant in launcher.variants if variant.kernel.__name__ == kernel])


@pytest.mark.parametrize("model", ["0.6B", "30B W8A8"])
def test_no_batch_size_or_alignment_brings_a_new_kernel(model):
    sizes = [(rows, True) for rows in (1, 2, 16, 17, 201)] + [(rows, False) for rows in (2, 33, 257, 4999)]
    odd = record(90, model, sizes, max_num_seqs=201)
    assert odd.variants.keys() <= record(90, model, BATCHES).variants.keys()
