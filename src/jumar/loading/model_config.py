"""What config.json and generation_config.json say about a model."""

import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from jumar.config.declarations import brief
from jumar.config.model import ModelConfig
from jumar.config.quantization import Quantization
from jumar.config.reader import ConfigReader, Key, Watched
from jumar.config.sampling import SamplingParams
from jumar.errors import ConfigError, ModelError, RequestError
from jumar.loading.files import read_json
from jumar.loading.hf_config import Overrides, apply_overrides, changed_keys, normalize
from jumar.loading.hub import ModelSource
from jumar.loading.multimodal import NAMINGS, flat_config, text_type
from jumar.loading.wrapper_config import has_parts, missing_transformers, read_wrapper_config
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
_SAMPLING_KEYS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "max_new_tokens")


def _read_files(source: ModelSource) -> tuple[ConfigReader, ConfigReader, Quantization | None]:
    """config.json and generation_config.json, or a GGUF file's equivalents, which also say how it is quantized."""
    if source.gguf:
        from jumar.loading.gguf.tokenizer import read_generation_config
        from jumar.loading.gguf.translation import read_config, read_quantization

        contents = source.gguf.contents
        config = replace(contents.settings, values=read_config(contents))
        generation = replace(config, values=read_generation_config(contents))
        return config, generation, read_quantization(contents, config.values)
    path = source.file("config.json")
    if path is None:
        raise source.lacks("config.json", "Give a model in the format that transformers saves, or in GGUF.")
    config, path = ConfigReader(read_json(path), str(path)), source.file("generation_config.json")
    return config, ConfigReader(read_json(path) if path else {}, str(path), "Correct it."), None


def load_model_config(
    source: ModelSource,
    hf_overrides: Overrides | None = None,
    generation_config: str = "auto",
    override_generation_config: dict[str, Any] | None = None,
) -> ModelConfig:
    config, generation, quantization = _read_files(source)
    origin = config.origin
    stored = normalize(config.values, origin)
    wrapped = text_type(stored)
    if wrapper := None if wrapped else read_wrapper_config(config.values, origin):
        stored, wrapped = normalize(wrapper.nested(config.values), origin), wrapper.text["model_type"]
    override = flat_config if wrapped else apply_overrides
    hf = flat_config(stored) if wrapped else stored
    overridden: tuple[Key, ...] = ()
    if hf_overrides:
        origin += " with hf_overrides"
        changed = override(stored, hf_overrides)
        hf, overridden = Watched(changed), tuple(changed_keys(hf, changed))
    config = ConfigReader(hf, origin)
    # Other multimodal models keep their language model's settings one level down.
    text = ConfigReader(hf["text_config"], origin) if isinstance(hf.get("text_config"), dict) else config

    chosen = _operators_generation_config(generation_config, override_generation_config or {})
    own = generation.values if generation_config == "auto" else {}
    kept = {key: value for key, value in own.items() if key not in chosen.values}
    chosen_defaults = _checked_defaults(chosen)
    try:
        quantization = quantization or detect_quantization(source, hf)
    except ModelError:
        if feature := lacking_feature(text.values):  # so the advice to use another format would mislead
            raise ModelError(
                f"{source.name} has {feature}, which Jumar lacks in any weight format."
            ) from None
        raise

    architectures = tuple(config.list_of("architectures", str, "a list of class names"))
    if "vocab_size" not in text.values | hf and has_parts(hf) and (problem := missing_transformers()):
        raise ModelError(f"Only transformers can read the config of {source.name}, but {problem}.")
    if "vocab_size" not in text.values | hf and (has_parts(hf) or "auto_map" in hf):
        raise ModelError(
            f"The architecture of {source.name} ({', '.join(architectures)}) is not supported: its config does not "
            "have the form of a language model in transformers. docs/models.md lists the models that run."
        )
    return ModelConfig(
        name=source.name,
        architectures=architectures,
        hf=hf,
        vocab_size=(text if text.has("vocab_size") else config).size("vocab_size"),
        max_model_len=_max_model_len(text, wrapped or str(text.get("model_type"))),
        eos_token_ids=_eos_token_ids(config, text, generation, chosen),
        sampling_defaults=_sampling_defaults(replace(generation, values=kept)) | chosen_defaults,
        max_tokens_cap=chosen_defaults.get("max_tokens"),
        text_type=wrapped,
        needs_probe=bool(wrapper),
        is_gguf=bool(source.gguf),
        quantization=replace(quantization, namings=NAMINGS) if wrapped else quantization,
        overridden=overridden,
    )


def lacking_feature(hf: Mapping[str, Any]) -> str | None:
    """A kind of layer that the config has and Jumar does not, known by a key that only such models set."""
    if hf.get("index_topk"):
        return "a sparse attention indexer"
    # Granite 4's configs have Mamba's sizes even where every layer is attention.
    kinds = hf.get("layer_types")
    only_attention = isinstance(kinds, list) and all(
        kind in ("attention", "full_attention") for kind in kinds
    )
    has_mamba = hf.get("mamba_num_heads") or hf.get("mamba_n_heads")
    return "Mamba-2 layers" if has_mamba and not only_attention else None


def with_longrope(model: ModelConfig, asked_length: int | None) -> ModelConfig:
    """The model with LongRoPE's long factors, if more than its original context is asked for.

    transformers switches as a sequence grows, which voids its cache. One set for all keeps results independent
    of chunks and prefix hits.
    """
    rope = model.hf["rope_parameters"]
    if rope["rope_type"] != "longrope" or (asked_length or 0) <= model.max_model_len:
        return model
    longest = ConfigReader(model.hf).size("max_position_embeddings", model.max_model_len)
    return replace(model, hf=model.hf | {"uses_long_factor": True}, max_model_len=longest)


def _whole(config: ConfigReader, key: str, least: int = 1) -> int | None:
    """None if the key is absent. It has no upper bound, as some files write a huge length for "any"."""
    return config.size(key, least=least, most=math.inf) if config.has(key) else None


def _number(config: ConfigReader, key: str, positive: bool = True) -> float | None:
    return config.number(key, positive=positive) if config.has(key) else None


def _max_model_len(config: ConfigReader, model_type: str) -> int:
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
    if method == "longrope":
        # Beyond the original length these switch frequencies, which harms short prompts.
        key = "original_max_position_embeddings"
        return _whole(config, key) or _whole(rope, key) or length
    is_gemma3 = model_type.startswith("gemma3")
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


def _operators_generation_config(choice: str, overrides: dict[str, Any]) -> ConfigReader:
    """The file in the folder `choice`, if it names one, with the overrides."""
    for key in overrides:
        if key not in _SAMPLING_KEYS:
            raise ConfigError(
                f"override_generation_config takes {', '.join(_SAMPLING_KEYS)}, not {brief(key)}"
            )
    origins, values = ["override_generation_config"] if overrides else [], overrides
    if choice not in ("auto", "vllm"):
        path = Path(choice, "generation_config.json").expanduser()
        if not (choice and path.is_file()):
            raise ConfigError(
                f"generation_config must be auto, vllm or a folder that holds {path.name}, got {choice!r}"
            )
        origins, values = [str(path), *origins], read_json(path) | overrides
    return ConfigReader(values, " with ".join(origins), "Correct it.", ConfigError)


def _checked_defaults(generation: ConfigReader) -> dict[str, Any]:
    defaults = _sampling_defaults(generation)
    try:
        SamplingParams(**defaults)
    except RequestError as error:
        raise ConfigError(f"{generation.origin}: {error}") from None
    return defaults


def _sampling_defaults(generation: ConfigReader) -> dict[str, Any]:
    """Sampling settings under `SamplingParams`' names. As in vLLM, they apply whatever `do_sample` says."""
    defaults = {
        "temperature": _number(generation, "temperature", positive=False),
        "top_k": _whole(generation, "top_k", least=-1),
        "top_p": _number(generation, "top_p"),
        "min_p": _number(generation, "min_p", positive=False),
        "repetition_penalty": _number(generation, "repetition_penalty"),
        "max_tokens": _whole(generation, "max_new_tokens"),
    }
    return {name: value for name, value in defaults.items() if value is not None}
