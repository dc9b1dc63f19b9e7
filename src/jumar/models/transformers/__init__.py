"""Running any decoder-only model of transformers, as its own modules around our kernels.

This module finds a model's definition, and is the only one here that can be imported without transformers.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jumar.config.environment import allows_any_length
from jumar.config.model import ModelConfig
from jumar.config.options import EngineOptions
from jumar.errors import ModelError
from jumar.loading.files import read_json
from jumar.loading.hub import ModelSource
from jumar.loading.model_config import lacking_feature
from jumar.loading.wrapper_config import OUTER_KEYS, WrapperConfig, missing_transformers, read_wrapper_config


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
    wrapper_keys: frozenset[str]
    """If `config` is the language model of a multimodal one: the keys of the outer config that are not for it."""
    wrapper: WrapperConfig | None
    """The config around it, unless it was saved alone."""
    cause: str
    """Sentences on why Jumar's own class does not serve, if it has one."""

    def refusal(self, reason: object) -> ModelError:
        named = ", ".join(self.architectures) or "not named in config.json"
        return ModelError(
            f"{self.cause}The architecture of {self.name} ({named}) is not supported through transformers: "
            f"{reason}. docs/models.md lists Jumar's own models; add another with ModelRegistry.register_model."
        )


def find_definition(options: EngineOptions, model: ModelConfig, cause: str) -> ModelDefinition:
    """Refuses the model if transformers is missing, or if it has a layer that Jumar is known to lack."""
    source = ModelSource(options.model, options.revision, options.download_dir)
    if source.gguf:
        raise ModelError(
            f"{cause}{model.name} is in GGUF, which only Jumar's own models read. "
            + ("Try its safetensors release." if cause else "Leave model_impl out.")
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
    config, wrapper_keys = read_json(path), frozenset[str]()
    text = config["text_config"] if isinstance(config.get("text_config"), dict) else config
    wrapper = read_wrapper_config(config, str(path)) if model.needs_probe else None
    if wrapper:
        text = wrapper.text
    elif model.text_type and not model.is_alone:
        wrapper = WrapperConfig(config, () if text is config else ("text_config",))
    if model.text_type:
        wrapper_keys, folder = OUTER_KEYS.union(config.keys() - text.keys()), None
        config = text if wrapper and not wrapper.place else text | {"model_type": model.text_type}
    definition = ModelDefinition(
        model.name,
        model.architectures,
        config,
        folder,
        max_len,
        not model.pooling,
        wrapper_keys,
        wrapper,
        cause,
    )
    # The general check would refuse such a model too, but could not name the cause.
    if feature := lacking_feature(text):
        raise definition.refusal(f"it has {feature}, which Jumar lacks")
    if problem := missing_transformers():
        raise definition.refusal(problem)
    return definition
