"""The models that are compared, and the least work that running them takes."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

BENCHMARKS = Path(__file__).resolve().parents[1]
_KV_BYTES, _STATE_BYTES = 2, 4


@dataclass(frozen=True)
class Shape:
    name: str
    repository: str | None = None
    """Where its real weights are. Random ones cost as much in a dense model, but would not route alike."""
    revision: str | None = None
    bits: tuple[int, ...] = (16, 8)
    """The precisions at which it is compared."""

    @property
    def config_path(self) -> Path:
        return BENCHMARKS / "shapes" / self.name / "config.json"

    @cached_property
    def config(self) -> dict:
        return json.loads(self.config_path.read_text())

    def bytes_per_decode(self, bits: int, context: float) -> float:
        """What one token must read: the weights that it uses, without their scales, the KV cache and any state."""
        weights = self._layer_weights() + self._head_weights()
        cache = 2 * self._width("num_key_value_heads") * self._attention_layers * context
        return weights * bits / 8 + cache * _KV_BYTES + self._state_values() * _STATE_BYTES

    def matrix_operations(self, prompt_tokens: int) -> int:
        """Multiplications and additions with weights. Only the last token needs the output head."""
        return 2 * (prompt_tokens * self._layer_weights() + self._head_weights())

    def attention_operations(self, prompt_tokens: int) -> int:
        """Of the scores and the weighted values, for the pairs that the causal mask keeps.

        The delta rule takes three multiply-adds for each value of its state.
        """
        pairs = prompt_tokens * (prompt_tokens + 1) // 2
        attention = 4 * pairs * self._width("num_attention_heads") * self._attention_layers
        return attention + 6 * prompt_tokens * self._state_values()

    @property
    def _attention_layers(self) -> int:
        return self.config["num_hidden_layers"] // self.config.get("full_attention_interval", 1)

    def _linear_width(self, part: str) -> int:
        """Of the keys or the values in all gated delta nets together."""
        layers = self.config["num_hidden_layers"] - self._attention_layers
        return (
            layers
            and layers * self.config[f"linear_num_{part}_heads"] * self.config[f"linear_{part}_head_dim"]
        )

    def _state_values(self) -> int:
        return self._linear_width("value") * self.config.get("linear_key_head_dim", 0)

    def _width(self, heads: str) -> int:
        config = self.config
        return config[heads] * config.get("head_dim", config["hidden_size"] // config["num_attention_heads"])

    def _layer_weights(self) -> int:
        """Those that one token meets, in all layers."""
        config = self.config
        attention = 2 * (self._width("num_attention_heads") + self._width("num_key_value_heads"))
        delta = 2 * self._linear_width("key") + 3 * self._linear_width("value")
        if delta:  # such a model's attention has a gate
            attention += self._width("num_attention_heads")
        mlp = 3 * config["intermediate_size"] * config.get("num_experts_per_tok", 1)
        router = config.get("num_local_experts", 0)
        rows = attention * self._attention_layers + delta + (mlp + router) * config["num_hidden_layers"]
        return rows * config["hidden_size"]

    def _head_weights(self) -> int:
        return self.config["vocab_size"] * self.config["hidden_size"]


QWEN3 = Shape("qwen3-0.6b", bits=(16, 8, 4))
QWEN3_4B = Shape("qwen3-4b", bits=(4,))
QWEN3_5 = Shape("qwen3.5-0.8b", bits=(8, 4))
SMOLLM2 = Shape(
    "smollm2-135m", "HuggingFaceTB/SmolLM2-135M-Instruct", "12fd25f77366fa6b3b4b768ec3050bf629380bac"
)
GRANITE = Shape(
    "granite-3.1-1b-a400m",
    "ibm-granite/granite-3.1-1b-a400m-instruct",
    "0da7a48b0276d500ce5922fd2b33944091fc6c09",
)
SHAPES = {shape.name: shape for shape in (QWEN3, QWEN3_4B, QWEN3_5, SMOLLM2, GRANITE)}
