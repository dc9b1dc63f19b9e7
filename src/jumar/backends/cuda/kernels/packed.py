"""The product by a packed matrix of any `Packing`, alone or as a stack of experts.

Weights are unpacked in registers, scaled in fp32 and rounded to the inputs' type. They are the product's left
side, which tensor cores can take from registers.
"""

import math

import triton
import triton.language as tl
from torch import Tensor

from jumar.backends.cuda.kernels.launcher import Launcher, cdiv, dense, padded
from jumar.backends.cuda.kernels.matmul import Choices, count_tiles, find_rows, find_tile
from jumar.backends.cuda.kernels.rowwise import silu_mul
from jumar.ops.packed import PackedMatrix


@triton.jit
def _load_plane(plane, channel, start, depth, BITS: tl.constexpr, DEPTH: tl.constexpr):
    """[channels, DEPTH] fields of BITS bits."""
    EACH: tl.constexpr = 8 // BITS
    byte = start // EACH + tl.arange(0, DEPTH // EACH)[None, :]
    width = depth // EACH
    fields = tl.load(plane + channel[:, None] * width + byte, byte < width, other=0).to(tl.int32)
    for level in tl.static_range(3):
        if (4 >> level) >= BITS:
            fields = tl.interleave(fields & ((1 << (4 >> level)) - 1), fields >> (4 >> level))
    return fields


@triton.jit
def _values(codes, ZERO: tl.constexpr, TABLE: tl.constexpr, FP8: tl.constexpr):
    if FP8:
        # The same bits as an fp16 are 256 times smaller, subnormals too. GPUs before Ada have no conversion.
        half = ((codes & 0x7F) << 7 | (codes & 0x80) << 8).to(tl.int16).to(tl.float16, bitcast=True)
        values = half.to(tl.float32) * 256
    else:
        if len(TABLE) > 0:
            low = tl.where((codes & 4) == 0, TABLE[0], TABLE[1])
            high = tl.where((codes & 4) == 0, TABLE[2], TABLE[3])
            codes = (tl.where(codes < 8, low, high) >> (codes & 3) * 8) & 255
        # Set in the last bits of 2 ** 23, as converting an integer is four times slower than this sum.
        values = (codes | 0x4B000000).to(tl.float32, bitcast=True) - (8388608.0 + ZERO)
    return values


@triton.jit
def _by_span(groups, blocks, channel, first, depth, GROUP: tl.constexpr, BLOCK: tl.constexpr):
    """[channels, spans, 1]: for the spans that begin at `first`, their group's entry times their block's."""
    inside, channel = first < depth, channel[:, None]
    values = tl.load(groups + channel * (depth // GROUP) + first // GROUP, inside, other=0).to(tl.float32)
    if blocks is not None:
        values *= tl.load(blocks + channel * (depth // BLOCK) + first // BLOCK, inside, other=0).to(
            tl.float32
        )
    return values[:, :, None]


@triton.jit(do_not_specialize=["rows", "repeats", "tiles", "held"])
def _multiply_packed(
    x, stride, permutation, low, high, scales, offsets, block_scales, block_offsets, bias, out,
    order, starts, counts, held, repeats, rows, tiles, columns,
    WIDTH: tl.constexpr, BITS: tl.constexpr, ZERO: tl.constexpr, TABLE: tl.constexpr, FP8: tl.constexpr,
    GROUP: tl.constexpr, BLOCK: tl.constexpr, SPAN: tl.constexpr, EXPERTS: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    tile, column = find_tile(tiles, columns, COLUMNS)
    expert, row, source, live = find_rows(tile, order, starts, counts, held, repeats, rows, EXPERTS, ROWS)
    if expert >= held:
        return
    channel = expert * columns + tl.minimum(column, columns - 1)

    sums = tl.zeros([COLUMNS, ROWS], tl.float32)
    for start in range(0, WIDTH, DEPTH):
        codes = _load_plane(low, channel, start, WIDTH, BITS[0], DEPTH)
        if high is not None:
            codes |= _load_plane(high, channel, start, WIDTH, BITS[1], DEPTH) << BITS[0]
        weights = tl.reshape(_values(codes, ZERO, TABLE, FP8), [COLUMNS, DEPTH // SPAN, SPAN])
        first = start + tl.arange(0, DEPTH // SPAN)[None, :] * SPAN
        scale = _by_span(scales, block_scales, channel, first, WIDTH, GROUP, BLOCK)
        if offsets is None:
            weights *= scale
        elif offsets.dtype.element_ty == tl.uint8:  # zero points
            weights = (weights - _by_span(offsets, None, channel, first, WIDTH, GROUP, BLOCK)) * scale
        else:
            weights = weights * scale - _by_span(offsets, block_offsets, channel, first, WIDTH, GROUP, BLOCK)
        inner = start + tl.arange(0, DEPTH)[:, None]
        inside = inner < WIDTH
        if permutation is not None:
            inner = tl.load(permutation + expert * WIDTH + inner, inside, other=0)
        inputs = tl.load(x + source[None, :] * stride + inner, inside & live[None, :], other=0.0)
        sums = tl.dot(
            tl.reshape(weights, [COLUMNS, DEPTH]).to(inputs.dtype), inputs, sums, input_precision="ieee"
        )

    if bias is not None:
        sums += tl.load(bias + channel).to(tl.float32)[:, None]
    tl.store(
        out + row[None, :] * columns + column[:, None], sums, live[None, :] & (column < columns)[:, None]
    )


def _tile(rows: int, itemsize: int) -> dict[str, int]:
    """For `rows` to a matrix. A weight is unpacked again for each tile of rows, so many rows take tall ones."""
    if rows <= 16 or itemsize == 4:
        return {"ROWS": 16, "COLUMNS": 32, "DEPTH": 256 // itemsize, "num_warps": 4, "num_stages": 4}
    if rows <= 256:
        return {"ROWS": 64, "COLUMNS": 64, "DEPTH": 64, "num_warps": 4, "num_stages": 4}
    return {"ROWS": 128, "COLUMNS": 128, "DEPTH": 64, "num_warps": 8, "num_stages": 3}


def _table_words(table: tuple[int, ...]) -> tuple[int, ...]:
    """The entries plus 128, four to an int32."""
    entries = bytes(entry + 128 for entry in table)
    return tuple(int.from_bytes(entries[i : i + 4], "little", signed=True) for i in range(0, len(entries), 4))


def multiply(
    launcher: Launcher,
    x: Tensor,
    matrix: PackedMatrix,
    bias: Tensor | None,
    choices: Choices | None = None,
    gated: bool = False,
) -> Tensor:
    """Like `matmul.multiply`, for a packed matrix."""
    packing, permutation = matrix.packing, matrix.order
    if gated:
        x = silu_mul(launcher, x)
    if x.shape[1] != matrix.in_features:
        raise ValueError(f"Rows of {x.shape[1]} values do not fit a matrix of {matrix.in_features} inputs.")
    if permutation is not None and not choices:  # once, where the kernel would gather for each tile
        x, permutation = x.index_select(1, permutation), None
    rows, held = (choices.experts.numel(), matrix.data.shape[0]) if choices else (x.shape[0], 1)
    tile = _tile(rows // held, x.itemsize)
    tiles = count_tiles(rows, held, tile["ROWS"])
    out = launcher.empty(rows, matrix.out_features, dtype=x.dtype)
    planes = [*(plane.data for plane in matrix.rows.planes), None][:2]
    launcher.launch(
        _multiply_packed,
        (tiles * cdiv(matrix.out_features, tile["COLUMNS"]),),
        *(x, x.stride(0), permutation, *planes, *matrix.rows.tables(), dense(bias), out),
        *(choices[2:] if choices else (None, None, None)),
        *(held, rows // max(x.shape[0], 1), rows, tiles, matrix.out_features),
        WIDTH=matrix.in_features,
        BITS=packing.planes,
        ZERO=128 if packing.table else packing.zero,
        TABLE=_table_words(packing.table),
        FP8=packing.fp8,
        GROUP=packing.group_size,
        BLOCK=packing.block_size,
        SPAN=math.gcd(packing.group_size, tile["DEPTH"]),
        EXPERTS=padded(held),
        **tile,
    )
    return out
