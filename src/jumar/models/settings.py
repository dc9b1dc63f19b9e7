"""Checked access to config.json."""

import math
from typing import Any

from jumar.config.reads import Watched
from jumar.errors import ModelError

_LAYER_TYPES = ("full_attention", "sliding_attention")


class Settings:
    """A null or absent key takes the default given; with no default, it is an error."""

    def __init__(self, hf: dict[str, Any]) -> None:
        self.hf = hf

    def get(self, key: str, default: Any = None) -> Any:
        value = self.hf.get(key)
        return default if value is None else value

    def size(self, key: str, default: int | None = None, least: int = 1) -> int:
        value = self.get(key, default)
        if isinstance(value, bool) or not isinstance(value, int) or not least <= value < 2**31:
            raise self.refuse(key, f"a whole number from {least} to 2**31 - 1")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < math.inf:
            raise self.refuse(key, "a number of at least 0")
        return float(value)

    def flag(self, key: str, default: bool = False) -> bool:
        value = self.get(key, default)
        if value not in (True, False):
            raise self.refuse(key, "true or false")
        return bool(value)

    def refuse(self, key: str, wanted: str) -> ModelError:
        found = repr(self.hf[key]) if key in self.hf else "missing"
        return ModelError(
            f"{key} in config.json must be {wanted}, but is {found}. Correct it, or use hf_overrides."
        )

    def rope(self) -> dict[str, Any]:
        stated = {key: value for key, value in self.hf["rope_parameters"].items() if value is not None}
        trained = self.get("original_max_position_embeddings", self.get("max_position_embeddings"))
        defaults = {"rope_theta": 10000.0, "original_max_position_embeddings": trained}
        return Watched(defaults | stated, ("rope_parameters",))

    def window(self, layer: int) -> int | None:
        """The sliding window of a layer, as the Qwen family declares it."""
        if not self.flag("use_sliding_window") or self.hf.get("sliding_window", 4096) is None:
            return None
        kinds = self.get("layer_types")
        if kinds is None:
            slides = layer >= self.size("max_window_layers", 28, least=0)
        elif isinstance(kinds, list) and layer < len(kinds) and kinds[layer] in _LAYER_TYPES:
            slides = kinds[layer] == "sliding_attention"
        else:
            raise self.refuse("layer_types", f"a list with {' or '.join(_LAYER_TYPES)} for each layer")
        return self.size("sliding_window", 4096) if slides else None

    def experts(self) -> tuple[int, int]:
        """How many experts a layer has, and how many a token chooses."""
        count = self.size("num_experts" if self.get("num_experts") is not None else "num_local_experts")
        if self.size("num_experts_per_tok") > count:
            raise self.refuse("num_experts_per_tok", f"at most the {count} experts")
        return count, self.size("num_experts_per_tok")
