"""A small problem for each operator, solved on the device and by the plain-torch reference in fp32 on the host.

The shapes are those of real models, so that a device takes its fast paths.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from jumar.cli.self_test.report import CheckResult
from jumar.config.quantization import E2M1_DOUBLED, Packing
from jumar.ops.backend import Backend
from jumar.ops.batch import Batch, HostLengths, StateSlots
from jumar.ops.operators import Operators
from jumar.ops.packed import PackedOperators, dequantize
from jumar.ops.recurrent import Convolution, DeltaRule
from jumar.ops.types import (
    Activation,
    AttentionSpec,
    CacheSpec,
    DynamicInt8,
    ExpertWeights,
    Int8Scaling,
    KVCache,
    Latent,
    Matrix,
    Norm,
    PenaltyInputs,
    Routing,
    RoutingRule,
    SamplingInputs,
    StaticInt8,
    WeightInt8,
    join_scalings,
)
from jumar.quantization.packed import random_rows

_HIDDEN_SIZE, _ROWS, _VOCAB_SIZE = 384, 37, 1000
_PADDING = 2
_GROUP = 4
"""Query heads for each KV head."""
_Q4_K = Packing(4, 32, "int8", offsets="minimums", block_size=128)
_Q6_K = Packing(6, 16, "int8", zero=32, block_size=128)
_AWQ = Packing(4, 64, offsets="zeros")
_MXFP4 = Packing(4, 32, "bfloat16", table=E2M1_DOUBLED)
INT8_BOUND = 4 / 127
"""Inputs that differ by a rounding may land on different int8 levels."""
_FP32_BOUND = 1e-4
"""Long sums in another order, and a device's own exponentials and sines."""


def ints(values: Any) -> Tensor:
    return torch.as_tensor(values, dtype=torch.int32)


def random_levels(*shape: int) -> Tensor:
    return torch.randint(-128, 128, shape, dtype=torch.int8)


def random_scaling(scheme: str, columns: int, depth: int) -> Int8Scaling:
    """For `random_levels` as weights and normal inputs, some of which a static scheme clamps."""
    scale = (torch.rand(columns) + 0.5) / (74 * depth**0.5)
    if scheme == "static":
        step, offset = (torch.rand([]) + 1) / 80, torch.randint(-20, 20, []).float()
        return StaticInt8(scale * step, torch.randint(-999, 999, (columns,)).int(), step, offset)
    if scheme == "weights":
        return WeightInt8(scale[:, None] * (torch.rand(columns, 3) + 0.5), 5 * torch.randn(columns, 3))
    return DynamicInt8(scale, {"dynamic": 127.0, "dynamic to 127.5": 127.5}[scheme])


def shuffled_tables(lengths: Sequence[int], block_size: int) -> tuple[list[list[int]], int]:
    """A block table for each sequence, and the size of a pool that has a few more blocks than they take."""
    counts = [-(-length // block_size) for length in lengths]
    num_blocks = sum(counts) + 3
    order = iter(torch.randperm(num_blocks).tolist())
    return [list(itertools.islice(order, count)) for count in counts], num_blocks


def batch_of(spans: Sequence[range], tables: list[list[int]], block_size: int, padding: int = 0) -> Batch:
    """`spans` holds each sequence's positions. `padding` adds as many rows and sequences."""
    counts, lengths = [len(span) for span in spans], [span.stop for span in spans]
    slots = [
        table[position // block_size] * block_size + position % block_size
        for span, table in zip(spans, tables, strict=True)
        for position in span
    ]
    width = max(map(len, tables))
    host = HostLengths(counts, lengths)
    return Batch(
        positions=ints([*itertools.chain(*spans), *[0] * padding]),
        slots=ints(slots + [-1] * padding),
        query_starts=ints([0, *itertools.accumulate(counts + [0] * padding)]),
        lengths=ints(lengths + [0] * padding),
        block_tables=ints([table + [0] * (width - len(table)) for table in tables + [[]] * padding]),
        host=host,
        one_row_each=max(counts) == 1,
    )


@dataclass(frozen=True)
class Side:
    """The operators under test, or the reference. Both get the same random values, rounded as the former needs."""

    ops: Operators
    storage: torch.dtype
    activations: torch.dtype
    block_size: int

    def put(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.ops.device)

    def activation(self, values: Tensor) -> Tensor:
        return self.put(values.to(self.activations).to(self.ops.activation_dtype))

    def random(self, *shape: int) -> Tensor:
        return self.activation(torch.randn(shape))

    def logits(self, rows: int, width: int) -> Tensor:
        """A row's best 128 differ in every dtype, as the order of ties is not defined."""
        ranks = torch.stack([torch.randperm(width) for _ in range(rows)])
        return self.activation((64 - ranks.clamp(max=128)) / 8)

    def norm(self, width: int) -> Norm:
        return Norm(self.activation(1 + torch.randn(width) / 4), None, 1e-6)

    def stack(self, count: int, height: int, depth: int, scheme: str | Packing | None) -> Matrix:
        """As loading makes it, before it is finished."""
        if isinstance(scheme, Packing):
            return self._packed_stack(count, height, depth, scheme)
        stack = self.ops.new_matrix(height, depth, torch.int8 if scheme else self.storage, count)
        for index in range(count):
            floats = (torch.randn(height, depth) / depth**0.5).to(self.storage)
            self.ops.write_matrix(stack.expert(index), 0, random_levels(height, depth) if scheme else floats)
        if scheme is None:
            return stack
        scalings = [random_scaling(scheme, height, depth) for _ in range(count)]
        return stack._replace(scaling=join_scalings(scalings, lambda each: self.put(torch.stack(each))))

    def _packed_stack(self, count: int, height: int, depth: int, packing: Packing) -> Matrix:
        ops = self.ops
        each = [random_rows(packing, height, depth, seed, peak=2 / depth**0.5) for seed in range(count)]
        if isinstance(ops, PackedOperators) and ops.packed_bytes(packing, height, depth):
            packed = ops.new_packed(packing, height, depth, count)
            for index, rows in enumerate(each):
                ops.write_packed(packed.expert(index), 0, rows)
            return packed
        stack = ops.new_matrix(height, depth, ops.activation_dtype, count)
        for index, rows in enumerate(each):
            ops.write_matrix(stack.expert(index), 0, dequantize(packing, rows))
        return stack

    def batch(self, spans: Sequence[range], tables: list[list[int]]) -> Batch:
        batch = batch_of(spans, tables, self.block_size, _PADDING)
        moved = {name: self.put(value) for name, value in vars(batch).items() if isinstance(value, Tensor)}
        return replace(batch, **moved)  # type: ignore[arg-type]


class Problem(NamedTuple):
    solve: Callable[[Side], Sequence[Tensor]]
    rounding: Literal["activations", "inputs", "cache", "int8"] = "activations"
    """The coarsest step that a value takes on its way."""
    cache: CacheSpec | None = None


def _embed(scheme: Packing | None, side: Side) -> list[Tensor]:
    matrix = side.stack(1, 200, _HIDDEN_SIZE, scheme).expert(0)
    return [side.ops.embed(side.put(ints([100, 299, 0, 150, 300])), matrix, first_id=100)]


def _linear(scheme: str | Packing | None, side: Side) -> list[Tensor]:
    matrix, bias = (
        side.ops.finish_matrix(side.stack(1, 320, _HIDDEN_SIZE, scheme).expert(0)),
        side.random(320),
    )
    one, many = side.random(1, _HIDDEN_SIZE), side.random(_ROWS, _HIDDEN_SIZE)
    return [side.ops.linear(one, matrix), side.ops.linear(many, matrix, bias)]


def _linear_by_head(side: Side) -> list[Tensor]:
    return [side.ops.linear_by_head(side.random(_ROWS, 4, 128), side.stack(4, 64, 128, None))]


def _add_low_rank(side: Side) -> list[Tensor]:
    widths = 128, 64
    weights = side.ops.new_low_rank(2, 16, _HIDDEN_SIZE, widths, side.storage)
    for (slot, rank), (part, width) in itertools.product(enumerate((16, 8)), enumerate(widths)):
        a, b = (torch.randn(size) * size[1] ** -0.5 for size in ((rank, _HIDDEN_SIZE), (width, rank)))
        side.ops.write_low_rank(weights, slot, part, a, b)
    out, x = side.random(_ROWS, sum(widths)), side.random(_ROWS, _HIDDEN_SIZE)
    return [side.ops.add_low_rank(out, x, weights, side.put(ints([row % 3 - 1 for row in range(_ROWS)])))]


def _rms_norm(side: Side) -> list[Tensor]:
    return [side.ops.rms_norm(side.random(_ROWS, _HIDDEN_SIZE), side.norm(_HIDDEN_SIZE))]


def _add_rms_norm(side: Side) -> Sequence[Tensor]:
    return side.ops.add_rms_norm(
        side.random(_ROWS, _HIDDEN_SIZE), side.random(_ROWS, _HIDDEN_SIZE), side.norm(_HIDDEN_SIZE)
    )


def _layer_norm(side: Side) -> list[Tensor]:
    norm = side.norm(_HIDDEN_SIZE)._replace(bias=side.random(_HIDDEN_SIZE))
    residuals = None, side.random(_ROWS, _HIDDEN_SIZE)
    return [side.ops.layer_norm(side.random(_ROWS, _HIDDEN_SIZE), norm, each) for each in residuals]


def _gelu(side: Side) -> list[Tensor]:
    return [side.ops.gelu(side.random(_ROWS, _HIDDEN_SIZE), tanh) for tanh in (False, True)]


def _silu_mul(side: Side) -> list[Tensor]:
    return [side.ops.silu_mul(side.random(_ROWS, 2 * _HIDDEN_SIZE))]


def _act_mul(side: Side) -> list[Tensor]:
    clamped = Activation("clamped_swiglu", 1.702, 1.5, interleaved=True)
    activations = Activation("gelu"), Activation("gelu_tanh"), clamped
    return [side.ops.act_mul(side.random(_ROWS, 2 * _HIDDEN_SIZE), each) for each in activations]


def _soft_cap(side: Side) -> list[Tensor]:
    return [side.ops.soft_cap(side.random(_ROWS, _VOCAB_SIZE), 1.5)]


def _scale(side: Side) -> list[Tensor]:
    return [side.ops.scale(side.random(_ROWS, _HIDDEN_SIZE), 0.22)]


def _add(side: Side) -> list[Tensor]:
    return [side.ops.add(side.random(_ROWS, _HIDDEN_SIZE), side.random(_ROWS, _HIDDEN_SIZE))]


def _join(side: Side) -> list[Tensor]:
    return [side.ops.join(side.random(_ROWS, _HIDDEN_SIZE), side.random(_ROWS, _HIDDEN_SIZE))]


def _take_rows(side: Side) -> list[Tensor]:
    return [side.ops.take_rows(side.random(_ROWS, _HIDDEN_SIZE), side.put(ints([36, 0, 5, 5])))]


def _add_rows(side: Side) -> list[Tensor]:
    totals, index = side.put(torch.randn(3, _HIDDEN_SIZE)), side.put(ints([2, 2, 0, 2]))
    side.ops.add_rows(totals, index, side.random(4, _HIDDEN_SIZE), side.put(torch.rand(4)))
    return [totals]


def _replace_rows(side: Side) -> list[Tensor]:
    return [
        side.ops.replace_rows(
            side.random(3, _HIDDEN_SIZE), side.put(ints([0, 1, 0])), side.random(3, _HIDDEN_SIZE)
        )
    ]


def _route(side: Side) -> list[Tensor]:
    return [*side.ops.route(side.logits(_ROWS, 64), 8, True), *side.ops.route(side.logits(1, 8), 2, False)]


def _route_in_groups(side: Side) -> Sequence[Tensor]:
    return side.ops.route_in_groups(side.logits(_ROWS, 64), RoutingRule(6, True, 2.5, False, 8, 3))


def _scale_routing(side: Side) -> Sequence[Tensor]:
    return side.ops.scale_routing(side.ops.route(side.logits(_ROWS, 64), 8, True), side.put(torch.rand(64)))


def _experts(scheme: str | Packing | None, own: range, side: Side) -> list[Tensor]:
    gate_up, down = (
        side.stack(len(own), 256, _HIDDEN_SIZE, scheme),
        side.stack(len(own), _HIDDEN_SIZE, 128, scheme),
    )
    stacks = side.ops.finish_experts(ExpertWeights(gate_up, None, down, None, own.start, 8))
    many = torch.stack([torch.randperm(8)[:2] for _ in range(_ROWS)]).int()
    return [
        side.ops.experts(
            side.random(len(expert_ids), _HIDDEN_SIZE),
            Routing(side.put(torch.rand(expert_ids.shape).softmax(-1)), side.put(expert_ids)),
            stacks,
        )
        for expert_ids in (many, ints([[1, 0]]))  # the second has nothing for a rank with the upper half
    ]


def _angles(side: Side, positions: Tensor, width: int) -> Tensor:
    frequencies = 10000.0 ** -(torch.arange(0, width, 2) / width)
    return side.ops.rotary_angles(positions, side.put(frequencies), side.put(ints([0] * (width // 2))), 1.0)


def _rotary_angles(side: Side) -> list[Tensor]:
    return [_angles(side, side.put(ints([0, 1, 77, 511])), 128)]


def _rotate_query(side: Side) -> list[Tensor]:
    angles = _angles(side, side.put(ints([0, 1, 77, 511])), 128)
    return [side.ops.rotate_query(side.random(4, _GROUP * 128), angles, side.norm(128), 128)]


def _cache_rows(side: Side, cache: KVCache, batch: Batch) -> Tensor:
    """Write random keys and values, and return the queries."""
    width, widths = (
        cache.spec.head_dim,
        [n * cache.spec.num_kv_heads * cache.spec.head_dim for n in (_GROUP, 1, 1)],
    )
    query, key, value = side.random(len(batch.slots), sum(widths)).split_with_sizes(widths, -1)
    angles = _angles(side, batch.positions, width)
    return side.ops.rotate_and_cache(
        query, key, value, angles, side.norm(width), side.norm(width), cache, batch
    )


def _filled_cache(side: Side, spec: CacheSpec, lengths: list[int]) -> tuple[KVCache, list[list[int]], Tensor]:
    tables, blocks = shuffled_tables(lengths, side.block_size)
    cache = side.ops.new_cache(spec, blocks, side.block_size, side.storage)
    return cache, tables, _cache_rows(side, cache, side.batch([range(n) for n in lengths], tables))


def _rotate_and_cache(spec: CacheSpec, side: Side) -> list[Tensor]:
    cache, _, query = _filled_cache(side, spec, [side.block_size + 3, 1])
    return [query[:-_PADDING], side.ops.read_blocks(cache, list(range(cache.num_blocks)))]


def _attention(spec: CacheSpec, counts: list[int], side: Side) -> list[Tensor]:
    """The last `counts` positions of sequences that end past, on and before a block's edge."""
    lengths = [261, 128, 1, 40]
    cache, tables, _ = _filled_cache(side, spec, lengths)
    batch = side.batch([range(end - count, end) for count, end in zip(counts, lengths, strict=True)], tables)
    query = _cache_rows(side, cache, batch)
    options = AttentionSpec(spec.head_dim**-0.5)
    if not spec.plain_softmax:
        options = options._replace(soft_cap=2.0, sinks=side.put(torch.randn(_GROUP * spec.num_kv_heads)))
    return [side.ops.attention(query, cache, batch, options)[:-_PADDING]]


def _encoder_attention(spec: CacheSpec, side: Side) -> list[Tensor]:
    lengths = [131, 1, 40]
    cache, tables, query = _filled_cache(side, spec, lengths)
    batch = side.batch([range(n) for n in lengths], tables)
    bias = side.put(torch.randn(_GROUP * spec.num_kv_heads, 33))
    options = (AttentionSpec(spec.head_dim**-0.5, causal=False, relative_bias=each) for each in (None, bias))
    return [side.ops.attention(query, cache, batch, each)[:-_PADDING] for each in options]


def _latent_attention(spec: CacheSpec, side: Side) -> list[Tensor]:
    lengths, rope_dim = [131, 1], spec.head_dim - spec.v_head_dim
    tables, blocks = shuffled_tables(lengths, side.block_size)
    cache = side.ops.new_cache(spec, blocks, side.block_size, side.storage)
    batch = side.batch([range(n) for n in lengths], tables)
    query, key = (
        Latent(side.random(*shape, spec.v_head_dim), side.random(*shape, rope_dim))
        for shape in ((len(batch.slots), _GROUP), (len(batch.slots),))
    )
    angles = _angles(side, batch.positions, rope_dim)
    joined = side.ops.rotate_and_cache_latent(query, key, angles, True, cache, batch)
    out = side.ops.attention(joined, cache, batch, AttentionSpec(spec.head_dim**-0.5))
    return [joined[:-_PADDING], out[:-_PADDING]]


def _mul(side: Side) -> list[Tensor]:
    x, y = side.random(_ROWS, _HIDDEN_SIZE), side.random(_ROWS, _HIDDEN_SIZE)
    return [side.ops.mul(x, y), side.ops.mul(x, y[:, :1], sigmoid=True)]


def _take_columns(side: Side) -> list[Tensor]:
    return [side.ops.take_columns(side.random(_ROWS, _HIDDEN_SIZE), side.put(ints([383, 0, 5, 5])))]


def _recurrent_steps(side: Side) -> list[Batch]:
    """Two prompts, and then a token after each, the first from a state in mid-prompt."""
    steps = ([9, 2], [-1, -1], [-1, -1, -1, 2, -1, -1, -1, -1, 0, -1, 1]), ([1, 1], [2, 1], [3, -1])
    return [
        replace(
            side.batch([range(count) for count in counts], [[0], [1]]),
            states=StateSlots(*(side.put(ints(own + [-1] * _PADDING)) for own in slots)),
        )
        for counts, *slots in steps
    ]


def _causal_conv(side: Side) -> list[Tensor]:
    conv = Convolution(side.put(torch.randn(4, _HIDDEN_SIZE)), None, True)
    state = side.put(torch.zeros(4, 3, _HIDDEN_SIZE))
    return [
        side.ops.causal_conv(side.random(len(batch.slots), _HIDDEN_SIZE), conv, state, batch)
        for batch in _recurrent_steps(side)
    ]


def _delta_rule(side: Side) -> list[Tensor]:
    rule = DeltaRule(
        side.put(ints([0, 0])), side.put(-torch.rand(2)), side.put(torch.randn(2)), side.norm(128)
    )
    state, results = side.put(torch.zeros(4, 2, 128, 128)), []
    for batch in _recurrent_steps(side):
        qkv, z, ba = (side.random(len(batch.slots), width) for width in (512, 256, 4))
        results.append(side.ops.delta_rule(qkv, z, ba, rule, state, batch))
    return results


def _penalize(side: Side) -> list[Tensor]:
    table = side.ops.new_table(3, _VOCAB_SIZE)
    for row in range(3):
        side.ops.clear_row(table, row)
    places = ints([1, 2] * 400), torch.randint(_VOCAB_SIZE, (800,)).int()
    side.ops.add_at(table, *map(side.put, (*places, torch.randint(1, 5, (800,)).float())))
    rows = ints([[1, 1, 0], [0, 2, 2], [1, 0, 0]])
    amounts = torch.tensor([[1.3, 0.8, 1], [0.5, 0, 0], [0.2, -1, 0]])
    recent = ints([7, 7, 999]), ints([0, 1, 0]), ints([2, 2, 0])
    inputs = PenaltyInputs._make([*map(side.put, (*rows, *amounts, *recent)), 2])
    edited = side.ops.penalize(side.logits(3, _VOCAB_SIZE), table, inputs).cpu()
    return [edited.isneginf(), edited.masked_fill(edited.isneginf(), 0)]


def _mask_logits(side: Side) -> list[Tensor]:
    allowed = torch.randint(-(2**31), 2**31, (3, -(-_VOCAB_SIZE // 32))).int()
    masked = side.ops.mask_logits(side.logits(3, _VOCAB_SIZE), side.put(allowed)).cpu()
    return [masked.isneginf(), masked.masked_fill(masked.isneginf(), 0)]


def _sample(side: Side) -> list[Tensor]:
    ways = [(0, 0, 1, 0), (1, 0, 1, 0), (2, 5, 1, 0), (1.5, 0, 0.8, 0), (2, 0, 1, 0.3)] * 4
    temperature, top_k, top_p, min_p = torch.tensor(ways).T.contiguous()
    key = torch.randint(-(2**31), 2**31, (len(ways), 2)).int()
    sampling = SamplingInputs(*map(side.put, (temperature, top_k.int(), top_p, min_p, key)))
    return [side.ops.sample(side.logits(len(ways), _VOCAB_SIZE), sampling)]


def _greedy(side: Side) -> list[Tensor]:
    logits = side.logits(4, _VOCAB_SIZE).cpu()
    logits[1, 7], logits[2, 7], logits[3] = torch.nan, torch.inf, -torch.inf
    return [side.ops.greedy(side.put(logits))]


def _score(side: Side) -> Sequence[Tensor]:
    return side.ops.score(side.logits(4, _VOCAB_SIZE), side.put(ints([0, 999, 7, 500])), 5)


def _with_cache(solve: Callable[..., list[Tensor]], spec: CacheSpec, *arguments: object) -> Problem:
    return Problem(partial(solve, spec, *arguments), "cache", spec)


_WIDE, _NARROW, _WINDOWED = CacheSpec(2, 128, 128), CacheSpec(2, 64, 64), CacheSpec(2, 128, 128, window=48)
_DECODE, _PROMPTS, _MIXED = [1, 1, 1, 1], [261, 128, 1, 40], [140, 1, 1, 40]

PROBLEMS = {
    "embed": Problem(partial(_embed, None)),
    "embed, Q6_K": Problem(partial(_embed, _Q6_K)),
    "linear": Problem(partial(_linear, None), "inputs"),
    "linear, static W8A8": Problem(partial(_linear, "static"), "int8"),
    "linear, dynamic W8A8": Problem(partial(_linear, "dynamic"), "int8"),
    "linear, W8A16": Problem(partial(_linear, "weights")),
    "linear, Q4_K": Problem(partial(_linear, _Q4_K), "int8"),
    "linear, Q6_K": Problem(partial(_linear, _Q6_K), "int8"),
    "linear, Q8_0": Problem(partial(_linear, Packing(8, 32, zero=128)), "int8"),
    "linear, AWQ": Problem(partial(_linear, _AWQ), "int8"),
    "linear, MXFP4": Problem(partial(_linear, _MXFP4), "int8"),
    "linear, FP8": Problem(partial(_linear, Packing(8, 128, "float32", fp8=True))),
    "linear_by_head": Problem(_linear_by_head, "inputs"),
    "add_low_rank": Problem(_add_low_rank),
    "rms_norm": Problem(_rms_norm),
    "add_rms_norm": Problem(_add_rms_norm),
    "layer_norm": Problem(_layer_norm),
    "gelu": Problem(_gelu),
    "silu_mul": Problem(_silu_mul),
    "act_mul": Problem(_act_mul),
    "soft_cap": Problem(_soft_cap),
    "scale": Problem(_scale),
    "add": Problem(_add),
    "join": Problem(_join),
    "take_rows": Problem(_take_rows),
    "add_rows": Problem(_add_rows),
    "replace_rows": Problem(_replace_rows),
    "route": Problem(_route),
    "route_in_groups": Problem(_route_in_groups),
    "scale_routing": Problem(_scale_routing),
    "experts": Problem(partial(_experts, None, range(8)), "inputs"),
    "experts, one rank's half": Problem(partial(_experts, None, range(4, 8)), "inputs"),
    "experts, W8A8": Problem(partial(_experts, "dynamic", range(8)), "int8"),
    "experts, W8A8, one rank's half": Problem(partial(_experts, "dynamic", range(4, 8)), "int8"),
    "experts, AWQ": Problem(partial(_experts, _AWQ, range(8)), "int8"),
    "rotary_angles": Problem(_rotary_angles),
    "rotate_query": Problem(_rotate_query),
    "rotate_and_cache": _with_cache(_rotate_and_cache, _WIDE),
    "attention, decode": _with_cache(_attention, _WIDE, _DECODE),
    "attention, prompts": _with_cache(_attention, _WIDE, _PROMPTS),
    "attention, mixed": _with_cache(_attention, _WIDE, _MIXED),
    "attention, heads of 64": _with_cache(_attention, _NARROW, _MIXED),
    "attention, window": _with_cache(_attention, _WINDOWED, _MIXED),
    "attention, cap and sinks": _with_cache(_attention, CacheSpec(2, 64, 64, plain_softmax=False), _MIXED),
    "attention, both ways": _with_cache(_encoder_attention, CacheSpec(2, 64, 64, plain_softmax=False)),
    "attention, latent": _with_cache(_latent_attention, CacheSpec(1, 576, 512, latent=True)),
    "mul": Problem(_mul),
    "take_columns": Problem(_take_columns),
    "causal_conv": Problem(_causal_conv),
    "delta_rule": Problem(_delta_rule),
    "penalize": Problem(_penalize),
    "mask_logits": Problem(_mask_logits),
    "sample": Problem(_sample),
    "greedy": Problem(_greedy),
    "score": Problem(_score),
}


def compare_operator(backend: Backend, name: str, dtype: torch.dtype) -> CheckResult:
    """Solve `PROBLEMS[name]` on both sides, for a model stored in `dtype`. An operator's own error propagates."""
    problem, ops, block_size = PROBLEMS[name], backend.operators(dtype), backend.default_block_size
    if problem.cache:
        backend.review_caches([problem.cache], block_size, ops.activation_dtype, dtype)
    found, expected = (
        _solve(problem, Side(operators, dtype, ops.activation_dtype, block_size))
        for operators in (ops, Operators(torch.device("cpu")))
    )
    narrowest = {"inputs": ops.input_dtype(dtype), "cache": dtype}.get(problem.rounding, ops.activation_dtype)
    rounded = ops.activation_dtype, narrowest
    # One rounding is off by at most half of eps, and no operator's definition has more than eight in a row.
    bound = max(_FP32_BOUND, *(4 * torch.finfo(each).eps for each in rounded))
    error = max(relative_error(*pair) for pair in zip(found, expected, strict=True))
    return CheckResult.within(name, error, max(bound, INT8_BOUND) if problem.rounding == "int8" else bound)


def _solve(problem: Problem, side: Side) -> Sequence[Tensor]:
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(0)
        return [result.cpu() for result in problem.solve(side)]


def relative_error(found: Tensor, expected: Tensor) -> float:
    """The largest difference, relative to the largest magnitude in its row.

    It is infinite for a wrong shape, a wrong integer, a NaN, or anything but zeros in a row of zeros.
    """
    if found.shape != expected.shape:
        return math.inf
    if not expected.is_floating_point():
        return 0.0 if torch.equal(found.long(), expected.long()) else math.inf
    difference = (found.double() - expected.double()).abs()
    errors = torch.where(difference == 0, 0, difference / expected.abs().amax(-1, keepdim=True))
    return float(errors.nan_to_num(math.inf, math.inf).max())
