"""What config.json and generation_config.json say about a model."""

import math
from dataclasses import replace
from typing import Any

from jumar.config.model import ModelConfig
from jumar.config.quantization import Quantization
from jumar.config.reader import ConfigReader, Key, Watched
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


def _read_files(source: ModelSource) -> tuple[ConfigReader, ConfigReader, Quantization | None]:
    """config.json and generation_config.json, or a GGUF file's equivalents, which also say how it is quantized."""
    if source.gguf:
        from jumar.loading.gguf.architectures import read_config, read_quantization
        from jumar.loading.gguf.tokenizer import read_generation_config

        contents = source.gguf.contents
        config = replace(contents.settings, values=read_config(contents))
        generation = replace(config, values=read_generation_config(contents))
        return config, generation, read_quantization(contents, config.values)
    path = source.file("config.json")
    if path is None:
        raise source.lacks("config.json", "Give a model in the format that transformers saves, or in GGUF.")
    config, path = ConfigReader(read_json(path), str(path)), source.file("generation_config.json")
    return config, ConfigReader(read_json(path) if path else {}, str(path), "Correct it."), None


def load_model_config(source: ModelSource, hf_overrides: Overrides | None = None) -> ModelConfig:
    config, generation, quantization = _read_files(source)
    origin = config.origin
    stored = normalize(config.values, origin)
    override = flat_config if takes_images(stored) else apply_overrides
    hf = flat_config(stored, None) if takes_images(stored) else stored
    overridden: tuple[Key, ...] = ()
    if hf_overrides:
        origin += " with hf_overrides"
        changed = override(stored, hf_overrides)
        hf, overridden = Watched(changed), tuple(changed_keys(hf, changed))
    config = ConfigReader(hf, origin)
    # A multimodal model keeps its language model's settings one level down.
    text = ConfigReader(hf["text_config"], origin) if isinstance(hf.get("text_config"), dict) else config

    return ModelConfig(
        name=source.name,
        architectures=tuple(config.list_of("architectures", str, "a list of class names")),
        hf=hf,
        vocab_size=(text if text.has("vocab_size") else config).size("vocab_size"),
        max_model_len=_max_model_len(text),
        eos_token_ids=_eos_token_ids(config, text, generation),
        sampling_defaults=_sampling_defaults(generation),
        quantization=quantization or detect_quantization(source, hf),
        overridden=overridden,
    )


def _whole(config: ConfigReader, key: str, least: int = 1) -> int | None:
    """None if the key is absent. It has no upper bound, as some files write a huge length for "any"."""
    return config.size(key, least=least, most=math.inf) if config.has(key) else None


def _number(config: ConfigReader, key: str, positive: bool = True) -> float | None:
    return config.number(key, positive=positive) if config.has(key) else None


def _max_model_len(config: ConfigReader) -> int:
    stated = [length for key in _LENGTH_KEYS if (length := _whole(config, key))]
    length = _whole(config, "model_max_length") or min(stated, default=None)
    if length is None:
        log.warning("%s states no context length; assuming %d", config.origin, _LENGTH_IF_UNSTATED)
        length = _LENGTH_IF_UNSTATED

    rope = ConfigReader(config.values["rope_parameters"], config.origin)
    # On a copy, so that checking it does not count as a read.
    _number(ConfigReader(dict(rope.values), config.origin), "rope_theta")
    method, factor = rope.values["rope_type"], _number(rope, "factor")
    if not isinstance(method, str):
        raise rope.refuse("rope_type", "a name")
    if method in ("longrope", "su"):
        # Beyond the original length these switch frequencies, which harms short prompts.
        return _whole(config, "original_max_position_embeddings") or length
    is_gemma3 = str(config.values.get("model_type")).startswith("gemma3")
    if factor is None or method in ("default", "llama3") or (is_gemma3 and method == "linear"):
        # Llama 3 and Gemma 3 state the length after scaling.
        return length
    if method == "yarn":
        length = _whole(rope, "original_max_position_embeddings") or length
    return int(length * factor)


def _eos_token_ids(*files: ConfigReader) -> tuple[int, ...]:
    expected = "a token id or a list of them"
    ids = [token for fields in files for token in fields.list_of("eos_token_id", int, expected)]
    # Some configs write -1 for "none".
    return tuple(dict.fromkeys(token for token in ids if token >= 0))


def _sampling_defaults(generation: ConfigReader) -> dict[str, Any]:
    """The model's own sampling settings. As in vLLM, they apply whatever `do_sample` says."""
    defaults = {
        "temperature": _number(generation, "temperature", positive=False),
        "top_k": _whole(generation, "top_k", least=-1),
        "top_p": _number(generation, "top_p"),
        "min_p": _number(generation, "min_p", positive=False),
        "repetition_penalty": _number(generation, "repetition_penalty"),
        "max_tokens": _whole(generation, "max_new_tokens"),
    }
    return {name: value for name, value in defaults.items() if value is not None}
