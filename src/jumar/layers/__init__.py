"""The layers that models are built from. Each knows its tensors' names, and loads them itself."""

from jumar.layers.attention import Attention, PagedAttention
from jumar.layers.base import Layer, LayerContext
from jumar.layers.linear import Embedding, Linear, OutputHead
from jumar.layers.mlp import GatedMLP
from jumar.layers.moe import SparseMLP
from jumar.layers.norm import LayerNorm, RMSNorm
from jumar.layers.rotary import Rotary
from jumar.quantization.shards import Weights

__all__ = [
    "Attention",
    "Embedding",
    "GatedMLP",
    "Layer",
    "LayerContext",
    "LayerNorm",
    "Linear",
    "OutputHead",
    "PagedAttention",
    "RMSNorm",
    "Rotary",
    "SparseMLP",
    "Weights",
]
