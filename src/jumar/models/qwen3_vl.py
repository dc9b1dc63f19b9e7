"""Qwen3-VL: the tower adds learned positions, and some of its blocks feed the first decoder layers (deepstack).

Qwen3.5 has the same tower, without deepstack.
"""

import math
import re
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn

from jumar.config.images import ImageSettings
from jumar.layers import LayerContext
from jumar.layers.vision import LayerNorm, PlainMLP, PositionGrid, in_slices
from jumar.models.decoder import DecoderConfig
from jumar.models.qwen2_vl import NORM_EPS, QwenTower, QwenVL, tower_activation
from jumar.models.qwen3 import Qwen3ForCausalLM
from jumar.models.qwen3_5 import Qwen3_5ForCausalLM, Qwen3_5MoeForCausalLM
from jumar.models.qwen3_moe import Qwen3MoeForCausalLM
from jumar.ops.operators import Operators


class Qwen3Tower(QwenTower):
    patch_bias = True
    default_depth = 27

    def __init__(
        self, config: DecoderConfig, context: LayerContext, images: ImageSettings, out_hidden_size: int
    ) -> None:
        self.intermediate_size = config.size("intermediate_size", 4304)
        self.activation = tower_activation(config, "gelu_pytorch_tanh")
        super().__init__(config, context, images, config.size("hidden_size", 1152), out_hidden_size)
        positions = config.size("num_position_embeddings", 2304)
        if math.isqrt(positions) ** 2 != positions:
            raise config.refuse("num_position_embeddings", "a square number")
        self.pos_embed = PositionGrid(context, math.isqrt(positions), self.hidden_size)

    def add_deepstack(self, config: DecoderConfig, most: int) -> None:
        key, wanted = "deepstack_visual_indexes", f"up to {most} of the tower's block numbers, in order"
        indexes = config.list_of(key, int, wanted) if config.has(key) else [8, 16, 24]
        if len(indexes) > most or indexes != [i for i in range(len(self.blocks)) if i in indexes]:
            raise config.refuse(key, wanted)
        size = self.hidden_size * self.images.merge_size**2
        mergers = [self.build_merger(LayerNorm(self.context, size, NORM_EPS), size) for _ in indexes]
        self.deepstack_merger_list = nn.ModuleList(mergers)
        self.deepstack = dict(zip(indexes, mergers, strict=True))

    def build_norm(self) -> nn.Module:
        return LayerNorm(self.context, self.hidden_size, NORM_EPS)

    def build_mlp(self) -> nn.Module:
        return PlainMLP(
            self.context, self.hidden_size, self.intermediate_size, self.hidden_size, self.activation
        )

    def embed(self, levels: Tensor, places: NDArray[np.int64]) -> Tensor:
        return super().embed(levels, places) + in_slices(self.pos_embed, *self.pos_embed.neighbours(places))


class _WithTower(QwenVL):
    interleaves_axes = True

    def build_tower(self, config: DecoderConfig, images: ImageSettings) -> Qwen3Tower:
        return Qwen3Tower(config, self.context, images, self.hidden_size)

    def checkpoint_name(self, path: str) -> str:
        path = re.sub(r"^(visual\.blocks\..*\.)(?=fc\d$)", r"\1linear_", path)
        return super().checkpoint_name(re.sub(r"^(visual\..*\.)mlp\.(?=fc\d$)", r"\1linear_", path))


def _add_features(
    ops: Operators, index: int, layer: nn.Module, arguments: tuple[Any, ...], result: tuple[Tensor, Tensor]
) -> tuple[Tensor, Tensor]:
    """Adds images' features to their rows of a decoder layer's output. The other rows keep every bit."""
    (x, residual), (*_, batch) = result, arguments
    rows, features = batch.deepstack
    return ops.replace_rows(x, rows, ops.add(x, features[index])), residual


class _WithDeepstack(_WithTower):
    def build_tower(self, config: DecoderConfig, images: ImageSettings) -> Qwen3Tower:
        tower = super().build_tower(config, images)
        tower.add_deepstack(config, len(self.model.layers))
        self.deepstack_layers = len(tower.deepstack)
        for index in range(self.deepstack_layers):
            self.model.layers[index].register_forward_hook(partial(_add_features, self.context.ops, index))
        return tower


class Qwen3VLForConditionalGeneration(_WithDeepstack, Qwen3ForCausalLM):
    pass


class Qwen3VLMoeForConditionalGeneration(_WithDeepstack, Qwen3MoeForCausalLM):
    pass


class Qwen3_5ForConditionalGeneration(_WithTower, Qwen3_5ForCausalLM):
    pass


class Qwen3_5MoeForConditionalGeneration(_WithTower, Qwen3_5MoeForCausalLM):
    pass
