"""Running any decoder-only model of transformers, as its own modules around our kernels.

This module finds a model's definition, and is the only one here that can be imported without transformers.
"""

from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

from jumar.config.environment import allows_any_length
from jumar.config.model import ModelConfig
from jumar.config.options import EngineOptions
from jumar.errors import ConfigError, ModelError
from jumar.loading.files import read_json
from jumar.loading.hub import ModelSource
from jumar.quantization import format_of

_OLDEST_TRANSFORMERS = (5, 27)


class Unsupported(Exception):
    """Why a model would run wrongly through transformers, as a clause about "it"."""


@dataclass(frozen=True)
class ModelDefinition:
    """What transformers needs to build a model, and what a refusal of it says."""

    name: str
    architectures: tuple[str, ...]
    config: dict[str, Any]
    """config.json as it is on disk. Each architecture reads the older spellings in its own way."""
    code_folder: Path | None
    """Where the repository's own Python files are, if they may run."""
    max_len: int
    """The most positions that a sequence will have."""
    generates: bool
    registered: tuple[str, ...]
    """The architectures that run without transformers."""

    def refusal(self, reason: object) -> ModelError:
        named = ", ".join(self.architectures) or "not named in config.json"
        return ModelError(
            f"The architecture of {self.name} ({named}) is not supported through transformers: {reason}. "
            f"Jumar's own models are {', '.join(self.registered)}; add another with "
            "ModelRegistry.register_model."
        )


def _missing_transformers() -> str | None:
    try:
        version = metadata.version("transformers")
    except metadata.PackageNotFoundError:
        return "that package is not installed"
    if tuple(map(int, version.split(".")[:2])) < _OLDEST_TRANSFORMERS:
        return f"version {version} is installed, and {'.'.join(map(str, _OLDEST_TRANSFORMERS))} is needed"
    return None


def find_definition(options: EngineOptions, model: ModelConfig, registered: list[str]) -> ModelDefinition:
    """Refuses the model if transformers is missing, or cannot read its weights."""
    source = ModelSource(options.model, options.revision, options.download_dir)
    if source.gguf:
        raise ModelError(
            f"{model.name} is in GGUF, which only Jumar's own models read. Leave model_impl out."
        )
    path = source.file("config.json")
    assert path, "the model's config was read from it"
    has_code = options.trust_remote_code and bool(model.hf.get("auto_map"))
    for name in source.filenames() if has_code else ():
        if name.endswith(".py"):
            source.file(name)
    asked = options.max_model_len or model.max_model_len
    max_len = asked if allows_any_length() else min(asked, model.max_model_len)
    folder = path.parent if has_code else None
    definition = ModelDefinition(
        model.name,
        model.architectures,
        read_json(path),
        folder,
        max_len,
        not model.pooling,
        tuple(registered),
    )
    if problem := _missing_transformers():
        raise definition.refusal(f"{problem}. Install Jumar's extra with pip install '.[transformers]'")
    if format_of(model.quantization).prequantized:
        raise ConfigError(
            f"{model.name} is quantized in the {model.quantization.format} format, which "
            "model_impl='transformers' does not read. Use a float checkpoint, with quantization='int8' if you wish."
        )
    return definition
