"""Gemma 3: norms on queries and keys in place of Gemma 2's cap, and rotary settings for each kind of layer."""

from typing import Any, ClassVar, cast

from jumar.layers import Rotary
from jumar.layers.rotary import RotaryByKind
from jumar.models.decoder import FULL, SLIDING, DecoderConfig
from jumar.models.gemma2 import Gemma2ForCausalLM


class Gemma3ForCausalLM(Gemma2ForCausalLM):
    defaults: ClassVar[dict[str, Any]] = Gemma2ForCausalLM.defaults | {"final_logit_softcapping": None}

    def layer_kinds(self, config: DecoderConfig) -> list[str]:
        return config.attention_kinds(
            6 if config.has("layer_types") else config.size("sliding_window_pattern", 6)
        )

    def window(self, index: int) -> int | None:
        window = super().window(index)
        looks_ahead = self.config.get("use_bidirectional_attention") not in (None, False, "vision")
        return window // 2 if window and looks_ahead else window

    def attention_features(self) -> dict[str, Any]:
        return {"qk_norm_eps": self.eps, "qk_norm_plus_one": True}

    def build_rotary(self) -> Rotary:
        by_kind = {kind: self.build_rotary_of(kind) for kind in dict.fromkeys(self.kinds)}
        return cast(Rotary, RotaryByKind(by_kind))

    def build_rotary_of(self, kind: str) -> Rotary:
        theta = 1e6 if kind == FULL else 1e4
        if kind == SLIDING and SLIDING not in self.config.values["rope_parameters"]:
            theta = self.config.number("rope_local_base_freq", theta, positive=True)
        return Rotary(self.context, self.head_dim, self.config.rope_of(kind, {"rope_theta": theta}))
