"""Qwen2.5-VL: the tower has RMS norms and gated MLPs, and most of its blocks attend within windows."""

from torch import nn

from jumar.config.images import ImageSettings
from jumar.layers import GatedMLP, LayerContext, RMSNorm
from jumar.layers.vision import shared_if_even
from jumar.models.decoder import DecoderConfig
from jumar.models.qwen2_vl import NORM_EPS, Qwen2VLForConditionalGeneration, QwenTower


class WindowedTower(QwenTower):
    def __init__(
        self, config: DecoderConfig, context: LayerContext, images: ImageSettings, out_hidden_size: int
    ) -> None:
        token_side = images.patch_size * images.merge_size
        self.window = config.size("window_size", 112, least=token_side) // token_side
        self.unwindowed_blocks = config.get("fullatt_block_indexes", [7, 15, 23, 31])
        self.intermediate_size = config.size("intermediate_size", 3420)
        if not isinstance(self.unwindowed_blocks, list | tuple):
            raise config.refuse("fullatt_block_indexes", "a list of block numbers")
        if config.get("hidden_act", "silu") not in ("silu", "swish"):
            raise config.refuse("hidden_act", "silu for the vision tower")
        super().__init__(config, context, images, config.size("hidden_size", 3584), out_hidden_size)

    def build_norm(self) -> nn.Module:
        return RMSNorm(self.context, self.hidden_size, NORM_EPS)

    def build_mlp(self) -> nn.Module:
        return GatedMLP(
            shared_if_even(self.context, self.intermediate_size),
            self.hidden_size,
            self.intermediate_size,
            bias=True,
        )


class Qwen2_5_VLForConditionalGeneration(Qwen2VLForConditionalGeneration):
    def build_tower(self, config: DecoderConfig, images: ImageSettings) -> QwenTower:
        return WindowedTower(config, self.context, images, self.hidden_size)
