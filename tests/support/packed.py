"""Packings of every kind that a format maps onto, and random matrices of them."""

from functools import partial

import pytest
import torch

from jumar.config.quantization import E2M1_DOUBLED, Packing
from jumar.ops.packed import dequantize
from jumar.quantization.packed import random_rows
from tests.support.ranks import ForkedChild

IQ4_VALUES = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


def packings(depth):
    """By the name of a format that has it, for rows of `depth`. Blocks shrink to divide it."""
    blocks = {"scale_dtype": "int8", "block_size": 256}
    whole = {
        "Q4_0": Packing(4, 32, zero=8),
        "Q4_1": Packing(4, 32, offsets="minimums"),
        "Q5_0": Packing(5, 32, zero=16),
        "Q5_1": Packing(5, 32, offsets="minimums"),
        "Q8_0": Packing(8, 32, zero=128),
        "Q2_K": Packing(2, 16, offsets="minimums", **blocks),
        "Q3_K": Packing(3, 16, zero=4, **blocks),
        "Q4_K": Packing(4, 32, offsets="minimums", **blocks),
        "Q5_K": Packing(5, 32, offsets="minimums", **blocks),
        "Q6_K": Packing(6, 16, zero=32, **blocks),
        "IQ4_NL": Packing(4, 32, table=IQ4_VALUES),
        "IQ4_XS": Packing(4, 32, table=IQ4_VALUES, **blocks),
        "MXFP4": Packing(4, 32, "bfloat16", table=E2M1_DOUBLED),
        "NVFP4": Packing(4, 16, table=E2M1_DOUBLED, block_size=depth),
        "AWQ": Packing(4, 128, offsets="zeros"),
        "GPTQ-desc_act": Packing(4, 64, "bfloat16", offsets="zeros", permuted=True),
        "GPTQ-2": Packing(2, 16, offsets="zeros"),
        "GPTQ-3": Packing(3, 128, zero=4),
        "GPTQ-8": Packing(8, 128, "float32", offsets="zeros"),
        "W4A8": Packing(4, depth, "float32", zero=8),
        "FP8-block": Packing(8, 128, "float32", fp8=True),
        "FP8-row": Packing(8, depth, "float32", fp8=True),
    }
    return {name: packing.cut(depth) for name, packing in whole.items()}


PACKING_NAMES = list(packings(256))


def random_packed(ops, packing, out_features, in_features, experts=1):
    """A stack, of which `expert(0)` is a plain matrix, and the fp32 weights [experts, out, in] that it stands for."""
    stack, weights, orders = ops.new_packed(packing, out_features, in_features, experts), [], []
    with torch.device("cpu"):
        for index in range(experts):
            seed = int(torch.randint(2**31, ()))
            rows = random_rows(packing, out_features, in_features, seed, peak=2 * in_features**-0.5)
            cut = out_features // 3  # so that a write begins inside a panel
            ops.write_packed(stack.expert(index), 0, rows.select(slice(cut)))
            ops.write_packed(stack.expert(index), cut, rows.select(slice(cut, None)))
            orders.append(torch.randperm(in_features) if packing.permuted else torch.arange(in_features))
            weights.append(dequantize(packing, rows)[:, orders[-1].argsort()])
    if packing.permuted:
        stack.order = torch.stack(orders).int().to(ops.device)
    return stack, torch.stack(weights).to(ops.device)


def _expand(patch):
    patch.setattr("jumar.layers.matrices.PackedOperators", type(None))
    patch.setattr("jumar.quantization.stored_layer._VALUES_AT_ONCE", 1600)
    patch.setattr("jumar.loading.weights._CHUNK_BYTES", 700)


def _run_expanded(main, connection):
    _expand(pytest.MonkeyPatch())
    main(connection)


def expand_on_all_ranks(patch):
    """Weights are expanded as they load, as on a back end without packed kernels, and a few rows at a time."""
    _expand(patch)
    patch.setattr("jumar.executor.workers.Child", lambda main: ForkedChild(partial(_run_expanded, main)))
