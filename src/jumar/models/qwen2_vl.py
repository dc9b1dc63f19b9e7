"""Qwen2-VL: Qwen2 with rotary positions for time, row and column (M-RoPE), behind a vision tower."""

from abc import abstractmethod
from collections.abc import Collection, Mapping
from types import MappingProxyType

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from jumar.config.images import ImageSettings
from jumar.errors import ModelError
from jumar.layers import LayerContext, Linear, Rotary
from jumar.layers.vision import (
    ACTIVATIONS,
    ROWS_AT_ONCE,
    SCORES_AT_ONCE,
    LayerNorm,
    PatchAttention,
    PatchMerger,
    PatchProjection,
    PlainMLP,
    VisionBlock,
    Windows,
    in_slices,
)
from jumar.loading.weights import Checkpoint
from jumar.models.decoder import DecoderConfig, DecoderLM, VisionTower
from jumar.models.qwen2 import Qwen2ForCausalLM
from jumar.steps import PlacedImage

NORM_EPS = 1e-6

_MERGER = {
    "visual.merger.norm": "visual.merger.ln_q",
    "visual.merger.mlp.fc1": "visual.merger.mlp.0",
    "visual.merger.mlp.fc2": "visual.merger.mlp.2",
}


class QwenTower(VisionTower):
    """The vision transformer that all of Qwen's vision models share.

    A subclass sets its own sizes before it calls this constructor, which calls the `build_` methods.
    """

    window: int | None = None
    """The side, in tokens, of the squares that attention stays within."""
    unwindowed_blocks: Collection[int] = ()
    deepstack: Mapping[int, PatchMerger] = MappingProxyType({})
    """By block number, in order: what turns that block's output into features for a decoder layer."""
    patch_bias = False
    default_depth = 32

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
        frames = config.size("temporal_patch_size", 2)
        projection = PatchProjection(context, hidden_size, 3, frames, images.patch_size, self.patch_bias)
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
            for _ in range(config.size("depth", self.default_depth))
        )
        self.merger = self.build_merger(self.build_norm(), hidden_size)

    @abstractmethod
    def build_norm(self) -> nn.Module: ...

    @abstractmethod
    def build_mlp(self) -> nn.Module: ...

    def build_merger(self, norm: nn.Module, norm_size: int) -> PatchMerger:
        size = self.hidden_size * self.images.merge_size**2
        return PatchMerger(norm, norm_size, PlainMLP(self.context, size, size, self.out_hidden_size, "gelu"))

    def work_bytes(self) -> int:
        tokens = self.images.most_tokens
        rows = tokens * self.images.merge_size**2
        widest = max(sum(layer.output_sizes) for layer in self.modules() if isinstance(layer, Linear))
        values = (
            7 * rows * self.hidden_size
            + (2 + len(self.deepstack)) * tokens * self.out_hidden_size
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

        x = self.embed(torch.from_numpy(image.patches[order]).flatten(0, 1).to(device), places.reshape(-1, 2))
        out = x.new_empty(len(order), 1 + len(self.deepstack), self.out_hidden_size)
        parts = {block: part for part, block in enumerate(self.deepstack, start=1)}
        in_order = torch.from_numpy(order.argsort()).to(device)

        def merged(merger: PatchMerger, patches: Tensor) -> Tensor:
            return in_slices(merger, patches.view(len(order), -1)).index_select(0, in_order)

        for index, block in enumerate(self.blocks):
            x = block(x, cos, sin, whole if index in self.unwindowed_blocks else windows)
            if index in parts:
                out[:, parts[index]] = merged(self.deepstack[index], x)
        if x.dtype == torch.float16:
            # Qwen2.5-VL-3B's last block can overflow, and the next norm would make NaN of an infinity.
            x = x.clamp(torch.finfo(x.dtype).min, torch.finfo(x.dtype).max)
        out[:, 0] = merged(self.merger, x)
        return out.flatten(1)

    def embed(self, levels: Tensor, places: NDArray[np.int64]) -> Tensor:
        """The first block's input, from each patch's bytes and its row and column."""
        return in_slices(self._project, levels)

    def _project(self, levels: Tensor) -> Tensor:
        gain, offset = torch.tensor([self.images.gain, self.images.offset]).unsqueeze(-1).to(levels.device)
        return self.patch_embed["proj"](
            (levels.float() * gain + offset).to(self.context.ops.activation_dtype)
        )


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


def tower_activation(config: DecoderConfig, default: str) -> str:
    if (name := config.get("hidden_act", default)) not in list(ACTIVATIONS):
        raise config.refuse("hidden_act", f"one of {', '.join(ACTIVATIONS)} for the vision tower")
    return str(name)


class Qwen2Tower(QwenTower):
    def __init__(
        self, config: DecoderConfig, context: LayerContext, images: ImageSettings, out_hidden_size: int
    ) -> None:
        hidden_size = config.size("embed_dim", 1280)
        self.intermediate_size = int(hidden_size * config.number("mlp_ratio", 4))
        self.activation = tower_activation(config, "quick_gelu")
        super().__init__(config, context, images, hidden_size, out_hidden_size)

    def build_norm(self) -> nn.Module:
        return LayerNorm(self.context, self.hidden_size, NORM_EPS)

    def build_mlp(self) -> nn.Module:
        return PlainMLP(
            self.context, self.hidden_size, self.intermediate_size, self.hidden_size, self.activation
        )


class QwenVL(DecoderLM):
    """What goes before a language model's class to give it M-RoPE and a tower."""

    position_axes = 3
    interleaves_axes = False

    def __init__(self, config: DecoderConfig, context: LayerContext) -> None:
        super().__init__(config, context)
        self.model.rotary_emb.split_among_axes(config.rope(), self.interleaves_axes)

    @abstractmethod
    def build_tower(self, config: DecoderConfig, images: ImageSettings) -> QwenTower: ...

    def add_tower(self, images: ImageSettings) -> None:
        self.visual = self.build_tower(DecoderConfig(self.config.get("vision_config", {})), images)

    def load_checkpoint(self, checkpoint: Checkpoint) -> None:
        if hasattr(self, "visual") and not any(name.startswith("visual.") for name in checkpoint.unread()):
            raise ModelError("The checkpoint has no vision tower. Set language_model_only to run it on text.")
        super().load_checkpoint(checkpoint)


class Qwen2VLForConditionalGeneration(QwenVL, Qwen2ForCausalLM):
    def build_tower(self, config: DecoderConfig, images: ImageSettings) -> QwenTower:
        return Qwen2Tower(config, self.context, images, self.hidden_size)

    def checkpoint_name(self, path: str) -> str:
        return _MERGER.get(path, path)
