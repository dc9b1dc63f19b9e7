"""Choosing between a model of our own and the general path, and what that path needs to know of a model."""

from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

from jumar.config.model import ModelConfig
from jumar.config.options import EngineOptions
from jumar.config.vllm_environment import allows_any_length
from jumar.errors import ConfigError, ModelError
from jumar.loading.files import read_json
from jumar.loading.hub import ModelSource
from jumar.logs import log
from jumar.models.decoder import CausalLM
from jumar.models.registry import ModelRegistry, UnknownArchitecture
from jumar.quantization import format_of

_OLDEST_TRANSFORMERS = (5, 27)


class Unsupported(Exception):
    """Why the general path would get a model wrong, as a clause about "it"."""


@dataclass(frozen=True)
class Origin:
    name: str
    architectures: tuple[str, ...]
    config: dict[str, Any]
    """config.json as it is on disk. Each architecture reads the older spellings in its own way."""
    code_folder: Path | None
    """Where the repository's own Python files are, if they may run."""
    longest: int
    """The most positions that a sequence will have."""
    generates: bool

    def refusal(self, reason: object) -> ModelError:
        named = ", ".join(self.architectures) or "not named in config.json"
        return ModelError(
            f"The architecture of {self.name} ({named}) is not supported through transformers: {reason}. "
            f"Jumar's own models are {', '.join(ModelRegistry.get_supported_archs())}; add another with "
            "ModelRegistry.register_model."
        )


def choose_model_class(options: EngineOptions, model: ModelConfig) -> type[CausalLM]:
    if options.model_impl != "transformers":
        try:
            return ModelRegistry.resolve(model)
        except UnknownArchitecture:
            if options.model_impl != "auto" or not model.architectures:
                raise
    origin = _find_origin(options, model)
    if problem := _missing_transformers():
        raise origin.refusal(f"{problem}. Install Jumar's extra with pip install '.[transformers]'")
    if format_of(model.quantization).prequantized:
        raise ConfigError(
            f"{model.name} is quantized in the {model.quantization.format} format, which "
            "model_impl='transformers' does not read. Use a float checkpoint, with quantization='int8' if you wish."
        )
    from jumar.models.transformers.model import TransformersLM

    name = next(iter(model.architectures), TransformersLM.__name__)
    log.info("%s runs as transformers' modules around Jumar's kernels", name)
    return type(name, (TransformersLM,), {"origin": origin})


def _missing_transformers() -> str | None:
    try:
        version = metadata.version("transformers")
    except metadata.PackageNotFoundError:
        return "that package is not installed"
    if tuple(map(int, version.split(".")[:2])) < _OLDEST_TRANSFORMERS:
        return f"version {version} is installed, and {'.'.join(map(str, _OLDEST_TRANSFORMERS))} is needed"
    return None


def _find_origin(options: EngineOptions, model: ModelConfig) -> Origin:
    source = ModelSource(options.model, options.revision, options.download_dir)
    path = source.file("config.json")
    assert path, "the model's config was read from it"
    has_code = options.trust_remote_code and bool(model.hf.get("auto_map"))
    for name in source.filenames() if has_code else ():
        if name.endswith(".py"):
            source.file(name)
    asked = options.max_model_len or model.max_model_len
    longest = asked if allows_any_length() else min(asked, model.max_model_len)
    folder = path.parent if has_code else None
    return Origin(model.name, model.architectures, read_json(path), folder, longest, not model.pooling)
