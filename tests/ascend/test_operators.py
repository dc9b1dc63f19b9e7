"""The back end's operators on the stand-in, against the reference.

The shared suite computes in fp32, for which most fused calls do not exist. So its cases are also run here in
16 bits, with bounds in units of that type's rounding, and with a check that the fused call was the one made.
"""

import logging
from pathlib import Path

import pytest
import torch

from jumar.ops.operators import Operators
from jumar.ops.types import Activation, AttentionSpec, CacheSpec, Norm
from tests.support.ascend import FromHost
from tests.support.ops import (
    EXPERTS,
    MIXED,
    NAN,
    assert_same,
    assert_within,
    batch_of,
    contents,
    decodes,
    matrix_of,
    poisoned_cache,
    random_levels,
    random_routing,
    random_scaling,
    random_stack,
    shuffled_tables,
    stacks_of,
    strided,
)
from tests.support.standin.registry import read_calls
from tests.support.standin.settings import Settings

REFERENCE = Operators(torch.device("cpu"))
TYPES = {"a2 bf16": torch.bfloat16, "a3 fp16": torch.float16, "310p fp16": torch.float16}


def _start(check, dtype, *args):
    said, handler = [], logging.Handler()
    handler.emit = lambda record: said.append(record.getMessage())
    logging.getLogger("jumar").addHandler(handler)
    torch.manual_seed(0)
    check(FromHost(dtype), dtype, *args)
    return said, {call.name for call in read_calls(Settings.from_environment().calls)}


@pytest.fixture(params=["a2 bf16", pytest.param("a3 fp16", marks=pytest.mark.heavy), "310p fp16"])
def on_chip(request, npu_host, tmp_path):
    """Runs check(ops, dtype, *args), and returns the names of torch_npu's operators that it called."""
    calls = tmp_path / "calls"

    def run(check, *args):
        calls.write_bytes(b"")
        npu = {"chip": request.param.split()[0], "calls": str(calls)}
        run.said, called = npu_host.call(_start, check, TYPES[request.param], *args, npu=npu)
        return called

    run.is_310p, run.dtype = request.param.startswith("310p"), TYPES[request.param]
    return run


def assert_near(actual, expected, dtype, roundings):
    assert actual.dtype == dtype
    assert_within(actual, expected, roundings * torch.finfo(dtype).eps / 2 * expected.abs().max())


def widened(value):
    if isinstance(value, Norm):
        return Norm(*map(widened, value))
    return value.float() if isinstance(value, torch.Tensor) else value


def random_norm(width, dtype, bias):
    return Norm(torch.randn(width).to(dtype), torch.randn(width).to(dtype) if bias else None, 1e-2)


def check_rowwise(ops, dtype, width):
    for rows, bias in ((1, False), (9, True)):
        x, residual = (strided(torch.randn(rows, width).to(dtype)) for _ in range(2))
        norm = random_norm(width, dtype, bias)
        assert_near(ops.rms_norm(x, norm), REFERENCE.rms_norm(x.float(), widened(norm)), dtype, 3)
        expected = REFERENCE.add_rms_norm(x.float(), residual.float(), widened(norm))
        for actual, each in zip(ops.add_rms_norm(x, residual, norm), expected, strict=True):
            assert_near(actual, each, dtype, 4)
        assert_near(ops.silu_mul(x), REFERENCE.silu_mul(x.float()), dtype, 2)
        for each in Activation("gelu_tanh"), Activation("clamped_swiglu", 1.702, 1.5, True):
            assert_near(ops.act_mul(x, each), REFERENCE.act_mul(x.float(), each), dtype, 4)


def test_norms_and_the_activation(on_chip):
    assert on_chip(check_rowwise, 64) == {"npu_rms_norm", "npu_add_rms_norm", "npu_swiglu"}
    assert on_chip.said == []
    fused = on_chip(check_rowwise, 10)
    assert (len(fused), len(on_chip.said)) == ((0, 2) if on_chip.is_310p else (3, 0))


def check_attention(ops, dtype, spec, group, spans, block_size=128, pairs=None, normed=True):
    """Whole sequences are written with padding, into a cache of NaN. Then `spans` ask, with padding too."""
    lengths, pairs = [span.stop for span in spans], pairs or spec.head_dim // 2
    tables, num_blocks = shuffled_tables(lengths, block_size)
    rows, padding = sum(lengths), 140  # more than a block
    widths = [spec.num_kv_heads * width for width in (group * spec.head_dim, spec.head_dim, spec.v_head_dim)]
    projected, turns = (
        torch.randn(rows + padding, sum(widths)).to(dtype),
        torch.rand(rows + padding, pairs) * 7,
    )
    projected[rows:] = NAN
    angles = torch.cat([turns.cos(), turns.sin()], 1)
    norms = [random_norm(spec.head_dim, dtype, bias) if normed else None for bias in (False, True)]
    whole = batch_of([range(length) for length in lengths], tables, block_size, padding)

    cache = poisoned_cache(ops, spec, num_blocks, block_size, dtype)
    queries = ops.rotate_and_cache(*projected.split(widths, 1), angles, *norms, cache, whole)
    plain = poisoned_cache(REFERENCE, spec, num_blocks, block_size, torch.float32)
    inputs = *projected.float().split(widths, 1), angles, *map(widened, norms)
    assert_near(queries[:rows], REFERENCE.rotate_and_cache(*inputs, plain, whole)[:rows], dtype, 8)
    alone = ops.rotate_query(projected[:, : widths[0]], angles, norms[0], spec.head_dim)
    assert_near(alone[:rows], queries[:rows].float(), dtype, 8)
    stored, expected = contents(ops, cache), contents(REFERENCE, plain)
    assert torch.equal(stored.isnan(), expected.isnan())
    assert_near(stored.nan_to_num(), expected.nan_to_num(), dtype, 8)

    for part, values in zip(plain.data, stored.split([spec.head_dim, spec.v_head_dim], -1), strict=True):
        part[:-1] = values.flatten(0, 1)
    own = [each[span.start :] for each, span in zip(queries[:rows].split(lengths), spans, strict=True)]
    asking, batch = torch.cat([*own, queries[-2:]]), batch_of(spans, tables, block_size, padding=2)
    options = AttentionSpec(0.07)
    if not spec.plain_softmax:
        options = AttentionSpec(0.07, 2.0, torch.randn(group * spec.num_kv_heads))
    for table, span in zip(
        tables, spans, strict=True
    ):  # others have taken the blocks that a window has passed
        for block in table[: max(0, span.start + 1 - (spec.window or span.stop)) // block_size]:
            ops.fill_block(cache, block, NAN)
    actual = ops.attention(strided(asking), cache, batch, options)
    assert_near(actual, REFERENCE.attention(asking.float(), plain, batch, options), dtype, 2)
    assert not actual[-2:].any()


@pytest.mark.parametrize("spans", [MIXED, decodes(1, 128, 129, 400)], ids=["mixed", "decodes"])
def test_rotation_cache_and_attention(on_chip, spans):
    paged = "_npu_paged_attention_splitfuse_v2" if spans is MIXED else "_npu_paged_attention"
    own = {"_npu_reshape_and_cache", paged}
    own = own if on_chip.is_310p else {"npu_scatter_pa_kv_cache", "npu_fused_infer_attention_score"}
    assert on_chip(check_attention, CacheSpec(2, 128, 128), 2, spans) >= {"npu_apply_rotary_pos_emb", *own}
    assert on_chip.said == []


def test_more_heads_than_the_rotary_operator_holds(on_chip):
    """Llama-2-13B has 40 and 40, which is too many in bfloat16."""
    called = on_chip(check_attention, CacheSpec(40, 128, 128), 1, decodes(2))
    assert ("npu_rotary_mul" in called) == (on_chip.dtype == torch.bfloat16)
    assert on_chip.said == []


def test_a_long_step_is_written_at_once(npu_host, tmp_path):
    npu, spec = {"calls": str(tmp_path / "calls")}, CacheSpec(1, 128, 128)
    npu_host.call(_start, check_attention, torch.bfloat16, spec, 1, decodes(700), npu=npu)
    written = {call.args[0].shape[0] for call in read_calls(npu["calls"]) if "scatter_pa" in call.name}
    assert written == {128, 700}  # the first fills a block


SHORT = [range(3, 4), range(20), range(125, 135), range(134, 137)]
# The arguments of `check_attention` after the spans, and whether attention is fused on an A2 and on a 310P.
SHAPES = {
    "narrow heads": (CacheSpec(2, 32, 32), 3, (), True, True),
    "64, no norm": (CacheSpec(1, 64, 64), 1, (128, None, False), True, True),
    "odd heads": (CacheSpec(1, 10, 10), 2, (), True, False),
    "160": (CacheSpec(1, 160, 160), 2, (), True, False),
    "256": (CacheSpec(1, 256, 256), 1, (), False, False),
    "256 in blocks of 64": (CacheSpec(1, 256, 256), 1, (64,), False, True),
    "unequal widths": (CacheSpec(1, 128, 64), 1, (), False, False),
    "part of a head turns": (CacheSpec(1, 128, 128), 1, (128, 16), True, True),
    "window": (CacheSpec(1, 128, 128, 7), 2, (), True, False),
    "window of one": (CacheSpec(1, 128, 128, 1), 2, (), True, False),
    "cap and sinks": (CacheSpec(2, 64, 64, 7, plain_softmax=False), 2, (), False, False),
    "blocks of 16": (CacheSpec(1, 128, 128), 2, (16,), False, False),
    "blocks of 384": (CacheSpec(1, 128, 128), 2, (384,), True, False),
    "65 heads a group": (CacheSpec(1, 16, 16), 65, (), False, False),
}


@pytest.mark.heavy
@pytest.mark.parametrize("name", SHAPES)
def test_attention_at_the_operators_limits(on_chip, name):
    spec, group, rest, *fused = SHAPES[name]
    for spans in (SHORT, decodes(1, 9, 130, 135)):
        called = on_chip(check_attention, spec, group, spans, *rest)
        assert any("attention" in each for each in called) == fused[on_chip.is_310p]


def check_int8(ops, dtype, scheme, columns, depth):
    weight, scaling = random_levels(columns, depth), random_scaling(scheme, columns, depth)
    if scheme == "static":  # the NPU multiplies by a reciprocal in 16 bits, which this one survives
        scaling = scaling._replace(input_scale=torch.tensor(1 / 64))
    for shape in ((1,), (2, 5), (0,)):
        x, bias = torch.randn(*shape, depth).to(dtype), torch.randn(columns).to(dtype)
        if shape == (2, 5):
            x[0, 0] = 0
        actual, expected = (
            each.linear(x.to(own), matrix_of(each, weight)._replace(scaling=scaling), bias.to(own))
            for each, own in ((ops, dtype), (REFERENCE, torch.float32))
        )
        assert actual.shape == expected.shape
        if x.numel():
            assert_near(actual, expected, dtype, 4)


def test_int8_products(on_chip):
    assert on_chip(check_int8, "static", 96, 64) >= {"npu_quantize", "npu_quant_matmul", "npu_format_cast"}
    dynamic = (
        {"npu_quant_grouped_matmul_dequant"} if on_chip.is_310p else {"npu_dynamic_quant", "npu_quant_matmul"}
    )
    assert on_chip(check_int8, "dynamic", 96, 64) >= dynamic
    assert on_chip.said == []


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("scheme", "columns", "depth", "fused"),
    [
        ("static", 21, 19, (True, False)),
        ("dynamic", 48, 16, (True, True)),
        ("static", 65536, 16, (False, False)),
        ("weights", 32, 96, (False, False)),
    ],
)
def test_int8_products_at_the_operators_limits(on_chip, scheme, columns, depth, fused):
    called = on_chip(check_int8, scheme, columns, depth)
    assert bool(called) == fused[on_chip.is_310p]
    assert len(on_chip.said) == (not called)


def check_experts(ops, dtype, scheme, width, biased=False):
    scheme, wide = scheme or dtype, not isinstance(scheme, str)
    made = [random_stack(scheme, *shape, biased) for shape in ((128, width), (width, 64))]
    made = [[(w, s, None if b is None else b.to(dtype)) for w, s, b in stack] for stack in made]
    everyone = range(EXPERTS)
    for held, total in (
        (everyone, 6),
        (everyone, None),
        (range(2, 4), 6),
        (range(2, 4), None),
        (range(5, 6), 6),
    ):
        stacks, plain = (stacks_of(each, made, held)._replace(total=total) for each in (ops, REFERENCE))
        plain = plain._replace(gate_up_bias=widened(plain.gate_up_bias), down_bias=widened(plain.down_bias))
        # The last two give a rank that holds some experts all the rows, and none of them.
        for routing in (
            *map(random_routing, (1, 30)),
            *(random_routing(3, 2, among) for among in ([2, 3], [0, 1])),
        ):
            x = torch.randn(len(routing.experts), width).to(dtype)
            actual, expected = ops.experts(x, routing, stacks), REFERENCE.experts(x.float(), routing, plain)
            # Rounding the inner values moves some of them to the next of 127 levels.
            bound = 8 * torch.finfo(dtype).eps / 2 + (0 if wide else 2 / 127)
            assert_within(actual, expected, bound * expected.abs().max())


@pytest.mark.parametrize("scheme", [None, "dynamic"], ids=["float", "w8a8"])
def test_experts(on_chip, scheme):
    product = "npu_quant_grouped_matmul_dequant" if scheme and on_chip.is_310p else "npu_grouped_matmul"
    assert on_chip(check_experts, scheme, 128) >= {
        "npu_moe_init_routing_v2",
        product,
        "npu_moe_token_unpermute",
    }
    assert on_chip.said == []


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("arguments", "plain"),
    [
        ((None, 48), (None, "npu_moe_token_unpermute")),
        (("dynamic", 40), (None, "npu_grouped_matmul")),
        ((None, 128, True), ("npu_grouped_matmul",) * 2),
    ],
    ids=str,
)
def test_experts_at_the_operators_limits(on_chip, arguments, plain):
    called, missing = on_chip(check_experts, *arguments), plain[on_chip.is_310p]
    assert missing not in called
    assert [missing in line for line in on_chip.said] == [True] * bool(missing)


def check_route(ops, dtype):
    logits = (torch.rand(1100, 16).argsort(-1) / 4).to(
        dtype
    )  # no ties, and more rows than a 310P takes at once
    for renormalize in (False, True):
        actual, expected = (each.route(logits, 3, renormalize) for each in (ops, REFERENCE))
        assert_same(actual.experts, expected.experts)
        assert_within(actual.weights, expected.weights, 2 * torch.finfo(dtype).eps * expected.weights)
    assert set(ops.route(logits[:2] * NAN, 3, True).experts.flatten().tolist()) <= set(range(16))


@pytest.mark.heavy
def test_route(on_chip):
    assert on_chip(check_route) == {"npu_moe_gating_top_k_softmax"}


# In the suite's fp32 no weights stay packed. test_packed.py, beside this file, has those that do in 16 bits.
SHARED = sorted(
    path for path in Path(__file__).parents[1].glob("ops/test_*.py") if path.stem != "test_packed"
)


def _run_shared_suite(path):
    return pytest.main(
        [
            path,
            "-q",
            "--tb=line",
            "--noconftest",
            "-p",
            "tests.support.standin.suite",
            "-p",
            "no:cacheprovider",
        ]
    )


@pytest.mark.heavy
@pytest.mark.parametrize("chip", ["a2", "310p"])
@pytest.mark.parametrize("path", SHARED, ids=lambda p: p.stem)
def test_the_shared_suite(npu_host, chip, path):
    npu = {"chip": chip, "memory": 2 << 30}
    assert npu_host.call(_run_shared_suite, str(path), npu=npu) == pytest.ExitCode.OK
