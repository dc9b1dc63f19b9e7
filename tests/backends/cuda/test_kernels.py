"""What the shared operator suite leaves out: 16-bit activations, and the tiles and offsets of large shapes."""

import pytest
import torch

pytest.importorskip("triton")

from jumar.backends.cuda.kernels import attention, rowwise
from jumar.backends.cuda.operators import CudaOperators
from jumar.ops.operators import Operators
from jumar.ops.types import MOST_INPUT_LEVELS, AttentionSpec, CacheSpec, DynamicInt8, KVCache
from tests.support.ops import (
    Case,
    assert_same,
    assert_within,
    batch_of,
    decodes,
    draws_of,
    matrix_of,
    random_levels,
    write_unrotated,
)
from tests.support.packed import PACKING_NAMES, packings, random_packed
from tests.support.triton_interpreter import InterpretingLauncher, interpreted_operators

CPU, GPU = torch.device("cpu"), torch.device("cuda")
needs_gpu = pytest.mark.skipif(not torch.cuda.device_count(), reason="needs a GPU; run `make test-gpu`")


@pytest.fixture(params=[CPU, pytest.param(GPU, marks=needs_gpu)], ids=["interpreted", "on_gpu"])
def both(request):
    device, dtype = request.param, torch.bfloat16
    ops = interpreted_operators(dtype) if device == CPU else CudaOperators(device, dtype)
    with torch.random.fork_rng(), device:
        torch.manual_seed(0)
        yield ops, Operators(device, dtype)


def check_in_bf16(ops, reference, spans, spec, group=2, repeats=1):
    """The weights round to bf16, and so does each side's result."""
    case = Case([span.stop for span in spans], spec, group, dtype=torch.bfloat16)
    batch = batch_of(spans, case.tables, case.block_size)
    queries = torch.cat([own[span.start :] for own, span in zip(case.queries, spans, strict=True)]).bfloat16()
    cache = case.cache(reference)
    actual, expected = (
        each.attention(queries, cache, batch, AttentionSpec(case.scale)) for each in (ops, reference)
    )
    assert_within(actual, expected, 2**-8 * (1 + 2 * expected.abs()))
    for _ in range(repeats):
        assert_same(ops.attention(queries, cache, batch, AttentionSpec(case.scale)), actual)


@pytest.mark.parametrize("spans", [decodes(150), [*decodes(70), range(30, 70)]], ids=["decode", "mixed"])
def test_attention_in_bf16(both, spans):
    check_in_bf16(*both, spans, CacheSpec(1, 96, 96, 100))


@needs_gpu
@pytest.mark.parametrize(
    ("spec", "group"),
    [
        (CacheSpec(8, 128, 128), 2),
        (CacheSpec(2, 64, 64, 1000), 7),
        (CacheSpec(2, 256, 256), 4),
        (CacheSpec(1, 576, 512, latent=True), 16),
    ],
    ids=["heads of 128", "window", "heads of 256", "latent"],
)
def test_splits_do_not_race_on_gpu(spec, group):
    """The interpreter runs one program at a time, so only a GPU can show this."""
    both = CudaOperators(GPU, torch.bfloat16), Operators(GPU, torch.bfloat16)
    many = decodes(*range(1, 601), 9000)
    for spans in decodes(20_000), many, [range(19_900, 20_000)], [*many[::9], range(3000), range(5, 8)]:
        with GPU:
            check_in_bf16(*both, spans, spec, group, repeats=50)


def test_a_long_context_among_short_ones_is_split(monkeypatch):
    ops, lengths = interpreted_operators(), [3] * 70 + [4000]
    case, read = Case(lengths, CacheSpec(1, 16, 16)), []
    fold = attention._fold
    monkeypatch.setattr(attention, "_fold", lambda *a: read.append(int(a[6] - a[5])) or fold(*a))
    case.attend(ops, case.cache(Operators(CPU)), dict(enumerate(decodes(*lengths))))
    assert sum(read) >= sum(lengths) and max(read) < 600


def test_a_cache_of_more_than_four_billion_values(both):
    """Only the pages that are touched take memory."""
    spec, blocks = CacheSpec(1, 128, 128), 2**21 + 9
    data = torch.empty(blocks * 16 + 1, 1, 128, dtype=torch.bfloat16)
    cache, batch = KVCache((data, data), spec, blocks, 16), batch_of([range(1)], [[blocks - 1]], 16)
    row = torch.randn(1, 128).bfloat16()
    write_unrotated(both[0], cache, batch, row, row)
    assert_same(data[-17], row)
    assert_same(both[0].attention(row, cache, batch, AttentionSpec(1.0)), row)


@pytest.mark.parametrize("name", PACKING_NAMES)
def test_packed_weights_are_rounded_once_to_bf16(both, name):
    ops, depth = both[0], 384
    stack, weights = random_packed(ops, packings(depth)[name], 40, depth)
    for rows in (3, 70, 300) if ops.device == GPU or name == "Q4_K" else (3,):
        x = torch.randn(rows, depth).bfloat16()
        expected = x.float() @ weights[0].bfloat16().float().T
        assert_within(ops.linear(x, stack.expert(0)), expected, 2**-8 * (expected.abs() + 0.1))


@pytest.mark.parametrize("rows", [2, 70])
def test_inputs_of_sixteen_bits_are_two_exact_products(both, rows):
    x, weight = torch.randn(rows, 150), random_levels(40, 150)
    scaling = DynamicInt8(torch.rand(40), float(MOST_INPUT_LEVELS))
    assert_same(*(ops.linear(x, matrix_of(ops, weight)._replace(scaling=scaling)) for ops in both))


@pytest.mark.parametrize("dtype", [torch.bfloat16, pytest.param(torch.float16, marks=pytest.mark.heavy)])
def test_sampling_16_bit_logits_one_row_a_program(both, dtype):
    draws = draws_of(4, [0, 3, 3, 2], [0, 30, 0, 900], [1, 1, 0.3, 0.5], [0, 0, 0, 0.01])
    logits = (torch.randn(4, 4500) * 2 - torch.tensor([[0], [20], [0], [5]])).to(dtype)
    assert_same(*(ops.sample(logits, draws) for ops in both))


@pytest.mark.parametrize("settings", [{"top_k": 2}, {"top_p": 0.6}], ids=str)
def test_a_cut_below_zero_drops_the_next_bf16_logit(both, settings):
    logits = torch.tensor([0, -1, -1 - 2**-7]).bfloat16().repeat(64, 1)
    assert set(both[0].sample(logits, draws_of(64, 3.0, **settings)).tolist()) == {0, 1}


def test_the_interpreter_refuses_a_stray_address():
    x, out = torch.zeros(2, 8), torch.zeros(2, 4)
    with pytest.raises(IndexError, match="outside the tensors"):
        InterpretingLauncher().launch(rowwise._silu_mul, (1,), x, 8, out, 3, 4, ROWS=4, COLUMNS=4)
