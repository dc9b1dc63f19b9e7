"""Made-up arguments for operators, on torch's default device and from its generator."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from jumar.ops.batch import Batch, HostLengths
from jumar.ops.types import DynamicInt8, Int8Scaling, StaticInt8, WeightInt8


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
