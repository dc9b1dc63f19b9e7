"""Qwen2-VL: Qwen2 with rotary positions for time, row and column, behind a vision tower."""

import re
from collections.abc import Callable
from dataclasses import replace

from torch import nn

from jumar.config.images import ImageSettings
from jumar.layers import LayerContext, Rotary
from jumar.layers.vision import ACTIVATIONS, LayerNorm, PlainMLP
from jumar.loading.weights import Checkpoint
from jumar.models.qwen2 import Qwen2ForCausalLM
from jumar.models.settings import Settings
from jumar.models.tower import NORM_EPS, Tower

_TOWER_TENSORS = r"^(model\.)?visual\."
_MERGER = {"visual.merger.mlp.fc1": "visual.merger.mlp.0", "visual.merger.mlp.fc2": "visual.merger.mlp.2"}


class Qwen2Tower(Tower):
    def __init__(
        self, config: Settings, context: LayerContext, images: ImageSettings, out_width: int
    ) -> None:
        width = config.size("embed_dim", 1280)
        self.intermediate_size = int(width * config.number("mlp_ratio", 4))
        self.activation = config.get("hidden_act", "quick_gelu")
        if self.activation not in list(ACTIVATIONS):
            raise config.refuse("hidden_act", f"one of {', '.join(ACTIVATIONS)} for the vision tower")
        super().__init__(config, context, images, width, out_width)

    def build_norm(self) -> nn.Module:
        return LayerNorm(self.context, self.width, NORM_EPS)

    def build_mlp(self) -> nn.Module:
        return PlainMLP(self.context, self.width, self.intermediate_size, self.width, self.activation)


def _nested_name(name: str) -> str:
    """Where transformers 4.52 and later keep a layer of a model with a vision tower."""
    name = re.sub(r"^model\.(?!language_model\b|visual\b)", "model.language_model.", name)
    return re.sub(r"^visual\b", "model.visual", name)


def _flat_name(name: str) -> str:
    """Where earlier versions keep it."""
    return re.sub(r"^model\.(?=visual\b)", "", name).replace("model.language_model.", "model.")


class Qwen2VLForConditionalGeneration(Qwen2ForCausalLM):
    position_axes = 3
    unused_tensors = (*Qwen2ForCausalLM.unused_tensors, _TOWER_TENSORS)

    def __init__(self, config: Settings, context: LayerContext) -> None:
        # Quantizers describe layers as they are named in memory, and transformers may rename them as it saves.
        quantization = replace(context.quantization, namings=(_flat_name, _nested_name))
        super().__init__(config, replace(context, quantization=quantization))
        rope, pairs = config.rope(), self.head_dim // 2
        sections = rope.get("mrope_section")
        is_whole = isinstance(sections, list | tuple) and all(type(s) is int and s >= 0 for s in sections)
        if not (sections and is_whole and len(sections) == 3 and sum(sections) == pairs):
            raise Settings(rope).refuse("mrope_section", f"three whole numbers that add up to {pairs}")
        self.model.rotary_emb = Rotary(context, self.head_dim, rope, sections)

    def build_tower(self, config: Settings, images: ImageSettings) -> Tower:
        return Qwen2Tower(config, self.context, images, self.hidden_size)

    def add_tower(self, images: ImageSettings) -> None:
        self.visual = self.build_tower(Settings(self.config.get("vision_config", {})), images)
        self.unused_tensors = tuple(pattern for pattern in self.unused_tensors if pattern != _TOWER_TENSORS)

    def checkpoint_name(self, path: str) -> str:
        return _MERGER.get(path, path)

    def names_in(self, checkpoint: Checkpoint) -> Callable[[str], str]:
        if any(name.startswith("model.visual.") for name in checkpoint.unread()):
            return lambda path: _nested_name(self.checkpoint_name(path))
        return super().names_in(checkpoint)
