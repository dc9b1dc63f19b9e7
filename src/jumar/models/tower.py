"""Qwen's vision tower, which turns an image into one embedding for each of its tokens."""

from abc import ABC, abstractmethod
from collections.abc import Collection

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from jumar.config.images import ImageSettings
from jumar.layers import LayerContext, Linear, Rotary
from jumar.layers.vision import (
    ROWS_AT_ONCE,
    SCORES_AT_ONCE,
    PatchAttention,
    PatchProjection,
    PlainMLP,
    VisionBlock,
    Windows,
    in_slices,
)
from jumar.models.settings import Settings
from jumar.steps import PlacedImage

NORM_EPS = 1e-6


class Tower(nn.Module, ABC):
    """A subclass sets its own sizes before it calls this constructor, which calls the `build_` methods."""

    window: int | None = None
    """The side, in tokens, of the squares that attention stays within."""
    unwindowed_blocks: Collection[int] = ()

    def __init__(
        self, config: Settings, context: LayerContext, images: ImageSettings, width: int, out_width: int
    ) -> None:
        super().__init__()
        self.context, self.images = context, images
        self.width, self.out_width = width, out_width
        self.heads = config.size("num_heads", 16)
        if width % (4 * self.heads):
            raise config.refuse("num_heads", f"a divisor of a quarter of the tower's width, {width}")
        frames, merged = config.size("temporal_patch_size", 2), width * images.merge_size**2
        projection = PatchProjection(context, width, 3, frames, images.patch_size)
        self.patch_embed = nn.ModuleDict({"proj": projection})
        theta = (config.get("rope_parameters") or {}).get("rope_theta") or 1e4
        self.rotary = Rotary(context, width // self.heads // 2, {"rope_type": "default", "rope_theta": theta})
        self.blocks = nn.ModuleList(
            VisionBlock(
                PatchAttention(context, width, self.heads),
                self.build_mlp(),
                (self.build_norm(), self.build_norm()),
            )
            for _ in range(config.size("depth", 32))
        )
        self.merger = nn.ModuleDict(
            {"ln_q": self.build_norm(), "mlp": PlainMLP(context, merged, merged, out_width, "gelu")}
        )

    @abstractmethod
    def build_norm(self) -> nn.Module: ...

    @abstractmethod
    def build_mlp(self) -> nn.Module: ...

    def work_bytes(self) -> int:
        """An upper estimate of what the largest image takes while it runs, its embeddings included."""
        tokens = self.images.most_tokens
        rows = tokens * self.images.merge_size**2
        widest = max(sum(layer.output_sizes) for layer in self.modules() if isinstance(layer, Linear))
        values = 7 * rows * self.width + 2 * tokens * self.out_width + 4 * min(rows, ROWS_AT_ONCE) * widest
        scores = min(self.heads * rows * rows, SCORES_AT_ONCE)
        pixels = 3 * rows * self.images.patch_size**2
        return values * self.context.ops.activation_dtype.itemsize + 8 * scores + pixels

    def forward(self, image: PlacedImage) -> Tensor:
        """[tokens, out_width]"""
        assert image.patches is not None
        merge, device = self.images.merge_size, self.context.ops.device
        order, windows = _by_window(image.rows, image.columns, self.window, merge**2)
        whole = [Windows(0, 1, len(order) * merge**2)]

        # [patches, 2]: each one's row and column. Half of a head's pairs turn with each.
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
