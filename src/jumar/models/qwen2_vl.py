"""Qwen2-VL: Qwen2 with rotary positions for time, row and column (M-RoPE), behind a vision tower."""

import re
from abc import abstractmethod
from collections.abc import Callable, Collection
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from jumar.config.images import ImageSettings
from jumar.layers import LayerContext, Linear, Rotary
from jumar.layers.vision import (
    ACTIVATIONS,
    ROWS_AT_ONCE,
    SCORES_AT_ONCE,
    LayerNorm,
    PatchAttention,
    PatchProjection,
    PlainMLP,
    VisionBlock,
    Windows,
    in_slices,
)
from jumar.loading.weights import Checkpoint
from jumar.models.decoder import DecoderConfig, VisionTower
from jumar.models.qwen2 import Qwen2ForCausalLM
from jumar.steps import PlacedImage

NORM_EPS = 1e-6

_TOWER_TENSORS = r"^(model\.)?visual\."
_MERGER = {"visual.merger.mlp.fc1": "visual.merger.mlp.0", "visual.merger.mlp.fc2": "visual.merger.mlp.2"}


class QwenTower(VisionTower):
    """The vision transformer that Qwen2-VL and Qwen2.5-VL share.

    A subclass sets its own sizes before it calls this constructor, which calls the `build_` methods.
    """

    window: int | None = None
    """The side, in tokens, of the squares that attention stays within."""
    unwindowed_blocks: Collection[int] = ()

    def __init__(
        self,
        config: DecoderConfig,
        context: LayerContext,
        images: ImageSettings,
        hidden_size: int,
        out_hidden_size: int,
    ) -> None:
        super().__init__()
        self.context, self.images = context, images
        self.hidden_size, self.out_hidden_size = hidden_size, out_hidden_size
        self.num_heads = config.size("num_heads", 16)
        if hidden_size % (4 * self.num_heads):
            raise config.refuse(
                "num_heads", f"a divisor of a quarter of the tower's hidden size, {hidden_size}"
            )
        frames, merged = config.size("temporal_patch_size", 2), hidden_size * images.merge_size**2
        projection = PatchProjection(context, hidden_size, 3, frames, images.patch_size)
        self.patch_embed = nn.ModuleDict({"proj": projection})
        theta = (config.get("rope_parameters") or {}).get("rope_theta") or 1e4
        self.rotary = Rotary(
            context, hidden_size // self.num_heads // 2, {"rope_type": "default", "rope_theta": theta}
        )
        self.blocks = nn.ModuleList(
            VisionBlock(
                PatchAttention(context, hidden_size, self.num_heads),
                self.build_mlp(),
                (self.build_norm(), self.build_norm()),
            )
            for _ in range(config.size("depth", 32))
        )
        self.merger = nn.ModuleDict(
            {"ln_q": self.build_norm(), "mlp": PlainMLP(context, merged, merged, out_hidden_size, "gelu")}
        )

    @abstractmethod
    def build_norm(self) -> nn.Module: ...

    @abstractmethod
    def build_mlp(self) -> nn.Module: ...

    def work_bytes(self) -> int:
        tokens = self.images.most_tokens
        rows = tokens * self.images.merge_size**2
        widest = max(sum(layer.output_sizes) for layer in self.modules() if isinstance(layer, Linear))
        values = (
            7 * rows * self.hidden_size
            + 2 * tokens * self.out_hidden_size
            + 4 * min(rows, ROWS_AT_ONCE) * widest
        )
        scores = min(self.num_heads * rows * rows, SCORES_AT_ONCE)
        pixels = 3 * rows * self.images.patch_size**2
        return values * self.context.ops.activation_dtype.itemsize + 8 * scores + pixels

    def forward(self, image: PlacedImage) -> Tensor:
        assert image.patches is not None
        merge, device = self.images.merge_size, self.context.ops.device
        order, windows = _by_window(image.rows, image.columns, self.window, merge**2)
        whole = [Windows(0, 1, len(order) * merge**2)]

        # [patches, 2]: each one's row and column. Half of a head's pairs rotate with each.
        corners = merge * np.stack(np.divmod(order, image.columns), -1)
        places = corners[:, None] + np.stack(np.divmod(np.arange(merge**2), merge), -1)
        angles = self.rotary(torch.from_numpy(places.astype(np.int32).ravel()).to(device))
        cos, sin = (half.reshape(whole[0].size, 1, 1, -1) for half in angles.chunk(2, -1))

        x = in_slices(self._embed, torch.from_numpy(image.patches[order]).flatten(0, 1).to(device))
        for index, block in enumerate(self.blocks):
            x = block(x, cos, sin, whole if index in self.unwindowed_blocks else windows)
        if x.dtype == torch.float16:
            # Qwen2.5-VL-3B's last block can overflow, and the next norm would make NaN of an infinity.
            x = x.clamp(torch.finfo(x.dtype).min, torch.finfo(x.dtype).max)
        merged = in_slices(self._merge, x.view(len(order), merge**2, -1))
        return merged.index_select(0, torch.from_numpy(order.argsort()).to(device))

    def _embed(self, levels: Tensor) -> Tensor:
        gain, offset = torch.tensor([self.images.gain, self.images.offset]).unsqueeze(-1).to(levels.device)
        return self.patch_embed["proj"](
            (levels.float() * gain + offset).to(self.context.ops.activation_dtype)
        )

    def _merge(self, x: Tensor) -> Tensor:
        return self.merger["mlp"](self.merger["ln_q"](x.flatten(0, 1))[0].view(len(x), -1))


def _by_window(
    rows: int, columns: int, side: int | None, patches: int
) -> tuple[NDArray[np.int64], list[Windows]]:
    """An order of the tokens in which each window is one run, and windows of one size follow each other.

    The image's edges cut windows short, so there are up to four sizes. Each is then one call, with no mask.
    """
    side = side or max(rows, columns)
    row, column = np.divmod(np.arange(rows * columns), columns)
    window = row // side * columns + column // side
    size = np.bincount(window)[window]
    windows, first = [], 0
    for own_size, tokens in zip(
        *(part.tolist() for part in np.unique(size, return_counts=True)), strict=True
    ):
        windows.append(Windows(first * patches, tokens // own_size, own_size * patches))
        first += tokens
    return np.lexsort((window, size)), windows


class Qwen2Tower(QwenTower):
    def __init__(
        self, config: DecoderConfig, context: LayerContext, images: ImageSettings, out_hidden_size: int
    ) -> None:
        hidden_size = config.size("embed_dim", 1280)
        self.intermediate_size = int(hidden_size * config.number("mlp_ratio", 4))
        self.activation = config.get("hidden_act", "quick_gelu")
        if self.activation not in list(ACTIVATIONS):
            raise config.refuse("hidden_act", f"one of {', '.join(ACTIVATIONS)} for the vision tower")
        super().__init__(config, context, images, hidden_size, out_hidden_size)

    def build_norm(self) -> nn.Module:
        return LayerNorm(self.context, self.hidden_size, NORM_EPS)

    def build_mlp(self) -> nn.Module:
        return PlainMLP(
            self.context, self.hidden_size, self.intermediate_size, self.hidden_size, self.activation
        )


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

    def __init__(self, config: DecoderConfig, context: LayerContext) -> None:
        # Quantizers describe layers as they are named in memory, and transformers may rename them as it saves.
        quantization = replace(context.quantization, namings=(_flat_name, _nested_name))
        super().__init__(config, replace(context, quantization=quantization))
        self.model.rotary_emb.split_among_axes(config.rope(), interleaved=False)

    def build_tower(self, config: DecoderConfig, images: ImageSettings) -> QwenTower:
        return Qwen2Tower(config, self.context, images, self.hidden_size)

    def add_tower(self, images: ImageSettings) -> None:
        self.visual = self.build_tower(DecoderConfig(self.config.get("vision_config", {})), images)
        self.unused_tensors = tuple(pattern for pattern in self.unused_tensors if pattern != _TOWER_TENSORS)

    def checkpoint_name(self, path: str) -> str:
        return _MERGER.get(path, path)

    def names_in(self, checkpoint: Checkpoint) -> Callable[[str], str]:
        if any(name.startswith("model.visual.") for name in checkpoint.unread()):
            return lambda path: _nested_name(self.checkpoint_name(path))
        return super().names_in(checkpoint)
