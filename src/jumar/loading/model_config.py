"""What config.json and generation_config.json say about a model."""

import math
from dataclasses import dataclass
from typing import Any

from jumar.config.model import ModelConfig
from jumar.config.reads import Key, Watched
from jumar.errors import ModelError
from jumar.loading.files import read_json
from jumar.loading.hf_config import Overrides, apply_overrides, changed_keys, normalize
from jumar.loading.hub import ModelSource
from jumar.loading.image_config import flat_config, takes_images
from jumar.logs import log
from jumar.quantization import detect_quantization

_LENGTH_KEYS = (
    "max_position_embeddings",
    "n_positions",
    "max_seq_len",
    "seq_length",
    "max_target_positions",
    "max_sequence_length",
    "max_seq_length",
    "seq_len",
)
_LENGTH_IF_UNSTATED = 2048


@dataclass(frozen=True)
class _Fields:
    """A JSON object whose values are checked as they are read. An absent or null value reads as None."""

    values: dict[str, Any]
    origin: str

    def wrong(self, key: str, expected: str) -> ModelError:
        found = f"not {self.values[key]!r}" if key in self.values else "but is missing"
        return ModelError(f"{key} in {self.origin} must be {expected}, {found}.")

    def integer(self, key: str, minimum: int = 1) -> int | None:
        value = self.values.get(key)
        if value is None:
            return None
        if not _is_number(value) or value != int(value) or value < minimum:
            raise self.wrong(key, f"an integer of at least {minimum}")
        return int(value)

    def number(self, key: str, *, may_be_zero: bool = False) -> float | None:
        value = self.values.get(key)
        if value is None:
            return None
        if not _is_number(value) or value < 0 or (value == 0 and not may_be_zero):
            raise self.wrong(key, "a number of at least 0" if may_be_zero else "a positive number")
        return float(value)

    def one_or_many(self, key: str, kind: type, expected: str) -> list[Any]:
        value = self.values.get(key)
        items = [] if value is None else list(value) if isinstance(value, list | tuple) else [value]
        if any(type(item) is not kind for item in items):
            raise self.wrong(key, expected)
        return items


def load_model_config(source: ModelSource, hf_overrides: Overrides | None = None) -> ModelConfig:
    path = source.file("config.json")
    if path is None:
        raise source.lacks("config.json", "Give a model in the format that transformers saves.")
    origin = str(path)
    stored = normalize(read_json(path), origin)
    override = flat_config if takes_images(stored) else apply_overrides
    hf = flat_config(stored, None) if takes_images(stored) else stored
    overridden: tuple[Key, ...] = ()
    if hf_overrides:
        origin += " with hf_overrides"
        changed = override(stored, hf_overrides)
        hf, overridden = Watched(changed), tuple(changed_keys(hf, changed))
    config = _Fields(hf, origin)
    # A multimodal model keeps its language model's settings one level down.
    text = _Fields(hf["text_config"], origin) if isinstance(hf.get("text_config"), dict) else config

    generation_path = source.file("generation_config.json")
    generation = _Fields(read_json(generation_path) if generation_path else {}, str(generation_path))

    vocab_size = text.integer("vocab_size") or config.integer("vocab_size")
    if vocab_size is None:
        raise text.wrong("vocab_size", "an integer")
    return ModelConfig(
        name=source.name,
        architectures=tuple(config.one_or_many("architectures", str, "a list of class names")),
        hf=hf,
        vocab_size=vocab_size,
        max_model_len=_max_model_len(text),
        eos_token_ids=_eos_token_ids(config, text, generation),
        sampling_defaults=_sampling_defaults(generation),
        quantization=detect_quantization(source, hf),
        overridden=overridden,
    )


def _is_number(value: Any) -> bool:
    return type(value) is int or (isinstance(value, float) and math.isfinite(value))


def _max_model_len(config: _Fields) -> int:
    stated = [length for key in _LENGTH_KEYS if (length := config.integer(key))]
    length = config.integer("model_max_length") or min(stated, default=None)
    if length is None:
        log.warning("%s states no context length; assuming %d", config.origin, _LENGTH_IF_UNSTATED)
        length = _LENGTH_IF_UNSTATED

    rope = _Fields(config.values["rope_parameters"], config.origin)
    # On a copy, so that checking it does not count as a read.
    _Fields(dict(rope.values), config.origin).number("rope_theta")
    method, factor = rope.values["rope_type"], rope.number("factor")
    if not isinstance(method, str):
        raise rope.wrong("rope_type", "a name")
    if method in ("longrope", "su"):
        # Beyond the original length these switch frequencies, which harms short prompts.
        return config.integer("original_max_position_embeddings") or length
    is_gemma3 = str(config.values.get("model_type")).startswith("gemma3")
    if factor is None or method in ("default", "llama3") or (is_gemma3 and method == "linear"):
        # Llama 3 and Gemma 3 state the length after scaling.
        return length
    if method == "yarn":
        length = rope.integer("original_max_position_embeddings") or length
    return int(length * factor)


def _eos_token_ids(*files: _Fields) -> tuple[int, ...]:
    expected = "a token id or a list of them"
    ids = [token for fields in files for token in fields.one_or_many("eos_token_id", int, expected)]
    # Some configs write -1 for "none".
    return tuple(dict.fromkeys(token for token in ids if token >= 0))


def _sampling_defaults(generation: _Fields) -> dict[str, Any]:
    """As in vLLM, these apply whatever `do_sample` says."""
    defaults = {
        "temperature": generation.number("temperature", may_be_zero=True),
        "top_k": generation.integer("top_k", minimum=-1),
        "top_p": generation.number("top_p"),
        "min_p": generation.number("min_p", may_be_zero=True),
        "repetition_penalty": generation.number("repetition_penalty"),
        "max_tokens": generation.integer("max_new_tokens"),
    }
    return {name: value for name, value in defaults.items() if value is not None}
