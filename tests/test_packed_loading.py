"""The path from a format's packed rows to a layer's matrix, on each rank and each kind of back end."""

from dataclasses import replace

import pytest
import torch

from jumar.config.quantization import Packing, Quantization, Scheme
from jumar.errors import ConfigError, ModelError
from jumar.layers.base import LayerContext
from jumar.layers.linear import as_share
from jumar.layers.matrices import load_matrices, matrix_bytes
from jumar.loading.weights import DummyWeights
from jumar.ops.group import Share
from jumar.ops.operators import Operators
from jumar.ops.packed import MixedMatrix, PackedOperators, PackedRows, Plane, dequantize
from jumar.quantization import FORMATS, choose_quantization, format_of
from jumar.quantization.base import WeightFormat
from jumar.quantization.packed import random_rows
from jumar.quantization.shards import Shard
from tests.support.packed import PACKING_NAMES, packings

CPU, ROWS, DEPTH = torch.device("cpu"), 20, 768
ORDER = torch.randperm(DEPTH, generator=torch.Generator().manual_seed(0))


class Held(WeightFormat):
    """`details` has each packed layer's packing and rows."""

    def packing(self, shard, weights):
        return self.quantization.details.get(shard.layer, [None])[0]

    def packed_rows(self, loader, packing):
        rows, own = self.quantization.details[loader.shard.layer][1], loader.shard.stored_rows
        return (rows.select(slice(first, min(first + 7, own.stop))) for first in own[::7])

    def column_order(self, loader):
        return ORDER


class Stored(DummyWeights):
    is_random = False


@pytest.fixture(autouse=True)
def held_format(monkeypatch):
    monkeypatch.setitem(FORMATS, "held", Held)


def load(kind, layers, stack, columns=None, weights=Stored):
    """What the stack's first matrix multiplies by, the stack, and the bytes that were planned."""
    context = LayerContext(kind(CPU), torch.float32, quantization=Quantization("held", details=layers))
    columns = columns or as_share(DEPTH)
    matrices, _ = load_matrices(context, weights(torch.float32), stack, columns)
    values = context.ops.linear(torch.eye(len(columns.own)), matrices.expert(0)).T
    return values, matrices, matrix_bytes(context, stack, columns)


def layer(name, seed=0):
    packing = packings(DEPTH)[name]
    return packing, random_rows(packing, ROWS, DEPTH, seed)


def shard(name, rows=range(ROWS)):
    return Shard.of(name, Share(ROWS, rows), DEPTH)


def test_a_worked_example():
    # Runs of two bytes: the low nibbles are codes 0 and 1, the high ones 2 and 3. Code 2 has the fifth bit.
    low = Plane(torch.tensor([[0x31, 0x42] * 8], dtype=torch.uint8), 4, run=2)
    high = Plane(torch.tensor([[0x44] * 4], dtype=torch.uint8), 1)
    tables = [[2, 3]], [[1, 4]], [[0.5]], [[10.0]]
    rows = PackedRows((low, high), *map(torch.tensor, tables))
    weights = dequantize(Packing(5, 16, "int8", offsets="minimums", block_size=32), rows)
    assert weights[0].tolist() == [-9, -8, 9, -6] * 4 + [-38.5, -37, -11.5, -34] * 4


@pytest.mark.parametrize("kind", [PackedOperators, Operators])
@pytest.mark.parametrize("name", PACKING_NAMES)
def test_a_rank_holds_its_slice_and_plans_for_it(kind, name):
    packing, rows = layer(name)
    own = range(DEPTH) if packing.permuted else range(96, 192)  # which cuts blocks, and groups of 64 and 128
    values, matrices, planned = load(
        kind, {"a": (packing, rows)}, [[shard("a", range(8, 24))]], Share(DEPTH, own)
    )
    whole = dequantize(packing, rows)[:, ORDER.argsort() if packing.permuted else slice(None)]
    assert torch.equal(values[:12], whole[8:, own.start : own.stop])
    assert not values[12:].any()
    held = (
        [matrices.data]
        if kind is Operators
        else [*(p.data for p in matrices.rows.planes), *matrices.rows[1:]]
    )
    assert planned == sum(tensor.nbytes for tensor in held if tensor is not None)


def test_groups_that_are_scattered_among_ranks_are_expanded():
    packing, rows = layer("GPTQ-desc_act")
    stack, columns = [[shard("a", range(8, 24))]], Share(DEPTH, range(96, 192))
    values, matrices, planned = load(PackedOperators, {"a": (packing, rows)}, stack, columns)
    assert torch.equal(values[:12], dequantize(packing, rows)[8:, ORDER.argsort()[96:192]])
    assert not values[12:].any()
    assert planned == matrices.data.nbytes


def test_mixed_types_are_expanded_into_one_matrix():
    """A back end without packed kernels knows no `MixedMatrix` either."""
    layers = {"q": layer("Q4_K"), "k": layer("GPTQ-desc_act"), "v": layer("Q6_K")}
    values, *_ = load(Operators, layers, [[shard(name) for name in ("q", "floats", "k", "v")]])
    q, k, v = (dequantize(*each) for each in layers.values())
    (floats,) = Stored(torch.float32).row_chunks("floats.weight", (ROWS, DEPTH), range(ROWS), range(DEPTH))
    assert torch.equal(values, torch.cat([q, floats, k[:, ORDER.argsort()], v]))


def test_fused_layers_mix_types():
    layers = {"q": layer("Q4_K"), "k": layer("Q4_K", 1), "v": layer("Q6_K")}
    values, matrices, _ = load(PackedOperators, layers, [[shard(name) for name in ("q", "k", "v", "floats")]])
    assert isinstance(matrices, MixedMatrix)
    assert [part.out_features for part in matrices.parts] == [2 * ROWS, ROWS, ROWS]
    assert torch.equal(values[: 3 * ROWS], torch.cat([dequantize(*each) for each in layers.values()]))


@pytest.mark.parametrize("name", PACKING_NAMES)
def test_random_weights_need_no_rows_from_the_format(name):
    values, *_ = load(PackedOperators, {"a": (layer(name)[0], None)}, [[shard("a")]], weights=DummyWeights)
    assert abs(values.mean()) < values.std() / 4
    assert 0.003 < values.std() < 0.035


def test_refusals():
    def refused(match, layers, stack=None, columns=None):
        with pytest.raises(ModelError, match=match):
            load(PackedOperators, layers, stack or [[shard("a")]], columns)

    packing, rows = layer("AWQ")
    refused("multiples of 16", {"a": (packing, rows)}, columns=Share(DEPTH, range(24)))
    refused("not whole groups", {"a": (replace(packing, group_size=512), rows)})
    refused("do not fit", {"a": (replace(packing, group_size=64), rows)})
    refused("NaN or infinity", {"a": (packing, rows._replace(scales=rows.scales / 0))})
    refused("quantize them alike", {"a": layer("Q4_0"), "b": layer("Q8_0")}, [[shard("a")], [shard("b")]])
    packing, rows = layer("FP8-row")
    rows.planes[0].data[3, 5] = 127
    refused("holds NaN", {"a": (packing, rows)})


@pytest.mark.parametrize("name", sorted(FORMATS.keys() - {None, "gguf"}))
def test_a_format_named_for_random_weights_quantizes_a_dense_model(name):
    format = format_of(choose_quantization(Quantization(), name, random_weights=True))
    shard = Shard.of("model.layers.0.mlp.down_proj", as_share(ROWS), DEPTH)
    assert format.packing(shard, None) or format.scheme([shard.layer]) is not Scheme.FLOAT


def test_gguf_names_no_layout_for_random_weights():
    with pytest.raises(ConfigError, match="how to lay out random weights"):
        choose_quantization(Quantization(), "gguf", random_weights=True)
