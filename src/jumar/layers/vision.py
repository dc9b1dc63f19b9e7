"""The layers of a vision transformer. It runs eagerly on one image at a time, whose rows are patches.

Only attention needs all rows at once. The rest takes a slice at a time, so that the memory beyond a few
hidden states does not grow with the image.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from jumar.layers.base import Layer, LayerContext
from jumar.layers.linear import Linear, block_rows
from jumar.ops.group import Group, Share
from jumar.ops.types import Matrix
from jumar.quantization.shards import Shard, Weights

ROWS_AT_ONCE = 2048
SCORES_AT_ONCE = 2**27
"""Bounds the attention scores in memory, on a device for which torch has no fused attention."""

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "gelu_pytorch_tanh": partial(F.gelu, approximate="tanh"),
    "quick_gelu": lambda x: (1.702 * x).sigmoid_().mul_(x),
    "silu": F.silu,
}


class Windows(NamedTuple):
    """`number` attention windows of `size` rows each, which lie end to end from `first_row`."""

    first_row: int
    number: int
    size: int


def shared_if_even(context: LayerContext, count: int) -> LayerContext:
    """The context for a layer of `count` units. It is replicated if the ranks cannot split them evenly."""
    return replace(context, group=Group()) if count % context.group.size else context


def in_slices(function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """function(*inputs), for a function that treats each row alone."""
    first = function(*(x[:ROWS_AT_ONCE] for x in inputs))
    if len(first) == len(inputs[0]):
        return first
    out = first.new_empty(len(inputs[0]), *first.shape[1:])
    out[:ROWS_AT_ONCE] = first
    for row in range(ROWS_AT_ONCE, len(out), ROWS_AT_ONCE):
        out[row : row + ROWS_AT_ONCE] = function(*(x[row : row + ROWS_AT_ONCE] for x in inputs))
    return out


class PatchProjection(Layer):
    """A convolution whose stride is its kernel's size, which makes it one matrix."""

    weight: Matrix
    bias: Tensor | None = None

    def __init__(
        self, context: LayerContext, hidden_size: int, channels: int, frames: int, patch: int, bias: bool
    ) -> None:
        super().__init__(context)
        self.shape = hidden_size, channels, frames, patch, patch
        self.frames = frames
        self.has_bias = bias
        self.inputs = channels * frames * patch * patch

    def weight_bytes(self, name: str) -> int:
        return self.shape[0] * self.inputs * self.context.dtype.itemsize

    def load(self, weights: Weights, name: str) -> None:
        matrix = self.ops.new_matrix(self.shape[0], self.inputs, self.context.dtype)
        self.ops.write_matrix(matrix, 0, weights.read(f"{name}.weight", self.shape).flatten(1))
        self.weight = self.ops.finish_matrix(matrix)
        if self.has_bias:
            self.bias = self.context.vector(weights.read(f"{name}.bias", self.shape[:1]))

    def forward(self, patches: Tensor) -> Tensor:
        """Embed patches of [rows, channels, pixels]. A still image is the same in every frame."""
        frames = patches.unsqueeze(2).expand(-1, -1, self.frames, -1)
        return self.ops.linear(frames.flatten(1), self.weight, self.bias)


class PositionGrid(Layer):
    """A square of learned position embeddings, stretched over an image by bilinear interpolation."""

    def __init__(self, context: LayerContext, side: int, hidden_size: int) -> None:
        super().__init__(context)
        self.side = side
        self.shape = side * side, hidden_size

    def weight_bytes(self, name: str) -> int:
        return self.shape[0] * self.shape[1] * self.ops.activation_dtype.itemsize

    def load(self, weights: Weights, name: str) -> None:
        self.weight = self.context.vector(weights.read(f"{name}.weight", self.shape))

    def neighbours(self, places: NDArray[np.int64]) -> tuple[Tensor, Tensor]:
        """Four entries and their weights for each (row, column) of a whole image. Its corners meet the grid's."""
        at = places * (self.side - 1) / np.maximum(places.max(0), 1)
        corners = np.floor(at).astype(np.int64)[:, None] + [[0, 0], [0, 1], [1, 0], [1, 1]]
        weights = (1 - abs(corners - at[:, None])).prod(-1).astype(np.float32)
        entries = corners.clip(max=self.side - 1) @ [self.side, 1]
        return torch.from_numpy(entries).to(self.ops.device), torch.from_numpy(weights).to(self.ops.device)

    def forward(self, entries: Tensor, weights: Tensor) -> Tensor:
        return (F.embedding(entries, self.weight) * weights.unsqueeze(-1)).sum(1).to(self.weight.dtype)


class LayerNorm(Layer):
    def __init__(self, context: LayerContext, hidden_size: int, eps: float) -> None:
        super().__init__(context)
        self.hidden_size = hidden_size
        self.eps = eps

    def weight_bytes(self, name: str) -> int:
        return 2 * self.hidden_size * self.ops.activation_dtype.itemsize

    def load(self, weights: Weights, name: str) -> None:
        self.weight, self.bias = (
            self.context.vector(weights.read(f"{name}.{part}", (self.hidden_size,)))
            for part in ("weight", "bias")
        )

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The norm and the residual, as from `RMSNorm`."""
        return F.layer_norm(x, (self.hidden_size,), self.weight, self.bias, self.eps), x


class PlainMLP(nn.Module):
    def __init__(
        self,
        context: LayerContext,
        hidden_size: int,
        intermediate_size: int,
        out_features: int,
        activation: str,
    ) -> None:
        super().__init__()
        context = shared_if_even(context, intermediate_size)
        intermediate = context.group.share(intermediate_size, "MLP channels")
        self.fc1 = Linear(context, hidden_size, intermediate, bias=True)
        self.fc2 = Linear(context, intermediate, out_features, bias=True)
        self.activation = activation

    def forward(self, x: Tensor) -> Tensor:
        return self.fc2(ACTIVATIONS[self.activation](self.fc1(x)))


class PatchMerger(nn.Module):
    """Makes one token's embedding of its patches. The norm takes each patch alone, or all end to end."""

    def __init__(self, norm: nn.Module, norm_size: int, mlp: PlainMLP) -> None:
        super().__init__()
        self.norm, self.norm_size = norm, norm_size
        self.mlp = mlp

    def forward(self, x: Tensor) -> Tensor:
        """`x` is [tokens, patches * hidden_size]."""
        return self.mlp(self.norm(x.view(-1, self.norm_size))[0].view(len(x), -1))


class _StackedQKV(Linear):
    """A column-parallel QKV projection that the checkpoint keeps in one tensor."""

    def __init__(self, context: LayerContext, heads: Share) -> None:
        super().__init__(context, heads.total, dict.fromkeys("qkv", heads), bias=True)

    def shards(self, name: str) -> list[Shard]:
        heads = self.outputs["q"]
        return [Shard.of(name, Share(3 * heads.total, block_rows(heads, i)), heads.total) for i in range(3)]


class PatchAttention(nn.Module):
    def __init__(self, context: LayerContext, hidden_size: int, num_heads: int) -> None:
        super().__init__()
        context = shared_if_even(context, num_heads)
        self.head_dim = hidden_size // num_heads
        own = context.group.share(num_heads, "attention heads", self.head_dim)
        self.qkv = _StackedQKV(context, own)
        self.proj = Linear(context, own, hidden_size, bias=True)

    def project(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """[rows, 3, heads, head_dim], with queries and keys rotated by angles of [rows, 1, 1, head_dim / 2]."""
        qkv = self.qkv(x).view(len(x), 3, -1, self.head_dim)
        first, second = qkv[:, :2].chunk(2, -1)
        qkv[:, :2] = torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(qkv.dtype)
        return qkv

    def attend(self, qkv: Tensor, windows: Sequence[Windows]) -> Tensor:
        """Attention within each window, before the output projection."""
        rows, _, heads, head_dim = qkv.shape
        out = qkv.new_empty(rows, heads, head_dim)
        for first_row, number, size in windows:
            span = slice(first_row, first_row + number * size)
            query, key, value = qkv[span].unflatten(0, (number, size)).permute(2, 0, 3, 1, 4)
            target = out[span].unflatten(0, (number, size)).transpose(1, 2)
            step = max(1, SCORES_AT_ONCE // (number * heads * size))
            for row in range(0, size, step):
                own = slice(row, row + step)
                target[:, :, own] = F.scaled_dot_product_attention(query[:, :, own], key, value)
        return out.flatten(1)


class VisionBlock(nn.Module):
    def __init__(self, attention: PatchAttention, mlp: nn.Module, norms: tuple[nn.Module, nn.Module]) -> None:
        super().__init__()
        self.norm1, self.norm2 = norms
        self.attn = attention
        self.mlp = mlp

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, windows: Sequence[Windows]) -> Tensor:
        attended = self.attn.attend(in_slices(self._before_attention, x, cos, sin), windows)
        return in_slices(self._after_attention, x, attended)

    def _before_attention(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        return self.attn.project(self.norm1(x)[0], cos, sin)

    def _after_attention(self, x: Tensor, attended: Tensor) -> Tensor:
        x = x + self.attn.proj(attended)
        return x + self.mlp(self.norm2(x)[0])
