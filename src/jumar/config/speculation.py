"""`speculative_config`, with vLLM's keys and defaults."""

# `option` returns a dataclass field, not a shared default.
# ruff: noqa: RUF009

from collections.abc import Mapping
from dataclasses import MISSING, dataclass, fields
from typing import Any, Literal

from jumar.config.declarations import brief, normalize_fields, option, suggestion
from jumar.config.quantization import FormatName, format_name
from jumar.errors import ConfigError

_DEFAULT_LOOKUP = 5

_REFUSED: dict[str, Any] = {
    **dict.fromkeys(("attention_backend", "code_revision", "draft_load_config", "moe_backend")),
    **dict.fromkeys(("speculative_token_tree", "tensor_parallel_size")),
    **dict.fromkeys(("synthetic_acceptance_length", "synthetic_acceptance_rates")),
    **dict.fromkeys(("disable_padded_drafter_batch", "disable_logprobs"), False),
    **dict.fromkeys(("parallel_drafting", "use_local_argmax_reduction"), False),
    "draft_sample_method": "greedy",
    "rejection_sample_method": "standard",
    "suffix_decoding_max_cached_requests": 10000,
    "suffix_decoding_max_spec_factor": 1.0,
    "suffix_decoding_max_tree_depth": 24,
    "suffix_decoding_min_token_prob": 0.1,
}
"""vLLM's other keys, each with the value that asks for nothing."""


@dataclass(frozen=True)
class SpeculativeConfig:
    method: Literal["ngram", "draft_model", "mtp"] = option(MISSING, "Where drafts come from.")
    num_speculative_tokens: int = option(MISSING, "The longest draft.", at_least=1, at_most=64)
    disable_by_batch_size: int | None = option(None, "No drafts in larger batches.", at_least=1)

    prompt_lookup_min: int = option(_DEFAULT_LOOKUP, "The shortest match.", at_least=1, at_most=64)
    prompt_lookup_max: int = option(_DEFAULT_LOOKUP, "The longest match sought.", at_least=1, at_most=1024)

    model: str | None = option(None, "The draft model's folder or hub id.")
    revision: str | None = option(None, "Its branch, tag or commit.")
    quantization: FormatName | None = option(None, "As the engine's.", prepare=format_name)
    max_model_len: int | None = option(None, "It drafts no further than this.", at_least=1)
    draft_tensor_parallel_size: int | None = option(None, "1, or the engine's own.", at_least=1)
    enforce_eager: bool = option(False, "Capture no graphs of it.")

    def __post_init__(self) -> None:
        normalize_fields(self, lambda message, _: _error(message))
        if self.prompt_lookup_min > self.prompt_lookup_max:
            raise _error(
                f"prompt_lookup_min={self.prompt_lookup_min} is above prompt_lookup_max={self.prompt_lookup_max}"
            )
        if self.method == "draft_model" and not (self.model or "").strip():
            raise _error("model is missing; give the draft model's folder or id, or set method to ngram")
        if self.model and self.method != "draft_model":
            raise _error(
                f"method {self.method} takes no model, got {brief(self.model)}; leave one of the two out"
            )
        for key in ("revision", "quantization", "max_model_len", "draft_tensor_parallel_size"):
            if self.method == "mtp" and getattr(self, key):
                raise _error(f"method mtp takes no {key}, as its head is part of the model; leave it out")

    @property
    def runs_a_model(self) -> bool:
        """Whether a model makes the drafts. They then cost time, and need KV slots before they are verified."""
        return self.method != "ngram"


def parse_speculative_config(given: Mapping[str, Any] | None) -> SpeculativeConfig | None:
    if not given:
        return None
    known = [member.name for member in fields(SpeculativeConfig)]
    for key, value in given.items():
        if key not in known and key not in _REFUSED:
            raise _error(f"unknown key {brief(key)}{suggestion(key, known)}")
        if key not in known and value not in (None, _REFUSED[key]):
            raise _error(f"{key}={brief(value)} is not supported; leave it out")
    keys = {key: value for key, value in given.items() if key in known and value is not None}
    if keys.get("model") in ("ngram", "[ngram]"):
        del keys["model"]
        keys.setdefault("method", "ngram")
    if keys.get("method") in ("deepseek_mtp", "qwen3_5_mtp", "qwen3_next_mtp"):
        keys["method"] = "mtp"
    if "num_speculative_tokens" not in keys:
        raise _error("num_speculative_tokens is missing; give the longest draft, such as 4")
    lookups = "prompt_lookup_min", "prompt_lookup_max"
    for key, other in (lookups, lookups[::-1]):
        if other in keys:
            keys.setdefault(key, keys[other])
    keys.setdefault("method", "draft_model")
    return SpeculativeConfig(**keys)


def _error(message: str) -> ConfigError:
    return ConfigError(f"speculative_config: {message}")
