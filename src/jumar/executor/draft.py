"""The draft model's options, config and files."""

from dataclasses import replace

from jumar.config.model import ModelConfig
from jumar.config.options import EngineOptions
from jumar.errors import ConfigError, ModelError
from jumar.loading.hub import ModelSource
from jumar.loading.model_config import load_model_config

_MOST_PADDING = 512  # models of one family pad one tokenizer's vocabulary to different sizes


def draft_source(draft: EngineOptions) -> ModelSource:
    return ModelSource(draft.model, draft.revision, draft.download_dir)


def describe_draft(options: EngineOptions, target: ModelConfig) -> tuple[EngineOptions, ModelConfig] | None:
    """As an engine of its own would have them, if the options name a draft model."""
    config = options.speculation
    if not (config and config.model):
        return None
    ranks = config.draft_tensor_parallel_size or options.tensor_parallel_size
    if ranks not in (1, options.tensor_parallel_size):
        raise ConfigError(
            f"speculative_config: draft_tensor_parallel_size={ranks} must be 1 or the engine's "
            f"tensor_parallel_size, {options.tensor_parallel_size}."
        )
    draft = replace(
        options,
        model=config.model,
        revision=config.revision,
        quantization=config.quantization,
        max_model_len=config.max_model_len,
        enforce_eager=config.enforce_eager,
        tensor_parallel_size=ranks,
        hf_overrides=None,
        speculative_config=None,
    )
    try:
        model = load_model_config(draft_source(draft))
    except ModelError as error:
        raise ModelError(f"speculative_config: {error}") from None
    if abs(model.vocab_size - target.vocab_size) > _MOST_PADDING:
        raise ConfigError(
            f"speculative_config: the draft model has {model.vocab_size} tokens and {target.name} has "
            f"{target.vocab_size}. Choose a draft model with the same tokenizer."
        )
    return draft, model
