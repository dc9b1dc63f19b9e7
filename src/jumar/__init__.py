"""Jumar: an LLM inference and serving engine with vLLM's interface."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

from jumar import origin as origin
from jumar.config.lora import LoRARequest
from jumar.config.pooling import PoolerConfig, PoolingParams
from jumar.config.prompts import PromptType, TextPrompt, TokensPrompt
from jumar.config.sampling import RequestOutputKind, SamplingParams
from jumar.config.structured import GuidedDecodingParams, StructuredOutputsParams
from jumar.errors import ConfigError, EngineError, GraphError, JumarError, ModelError, RequestError
from jumar.outputs import (
    ClassificationOutput,
    ClassificationRequestOutput,
    CompletionOutput,
    EmbeddingOutput,
    EmbeddingRequestOutput,
    Logprob,
    PoolingOutput,
    PoolingRequestOutput,
    RequestOutput,
    ScoringOutput,
    ScoringRequestOutput,
)
from jumar.vllm_paths import PATHS, VllmPaths

if TYPE_CHECKING:
    from jumar.async_llm import AsyncLLM, AsyncLLMEngine
    from jumar.config.engine_args import AsyncEngineArgs, EngineArgs
    from jumar.llm import LLM
    from jumar.models.registry import ModelRegistry

__version__ = "0.1.0"

__all__ = [
    "LLM",
    "AsyncEngineArgs",
    "AsyncLLM",
    "AsyncLLMEngine",
    "ClassificationOutput",
    "ClassificationRequestOutput",
    "CompletionOutput",
    "ConfigError",
    "EmbeddingOutput",
    "EmbeddingRequestOutput",
    "EngineArgs",
    "EngineError",
    "GraphError",
    "GuidedDecodingParams",
    "JumarError",
    "LoRARequest",
    "Logprob",
    "ModelError",
    "ModelRegistry",
    "PoolerConfig",
    "PoolingOutput",
    "PoolingParams",
    "PoolingRequestOutput",
    "PromptType",
    "RequestError",
    "RequestOutput",
    "RequestOutputKind",
    "SamplingParams",
    "ScoringOutput",
    "ScoringRequestOutput",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
    "__version__",
]

# Imported on first use, so that `import jumar` and `jumar --help` answer at once.
_LAZY = {
    "AsyncEngineArgs": "jumar.config.engine_args",
    "AsyncLLM": "jumar.async_llm",
    "AsyncLLMEngine": "jumar.async_llm",
    "EngineArgs": "jumar.config.engine_args",
    "LLM": "jumar.llm",
    "ModelRegistry": "jumar.models.registry",
}

sys.meta_path.append(VllmPaths())


def __dir__() -> list[str]:
    return sorted({*globals(), *_LAZY})


if not TYPE_CHECKING:  # a type checker that saw this would accept any misspelt name

    def __getattr__(name: str) -> Any:
        if f"jumar.{name}" in PATHS:
            return import_module(f"jumar.{name}")
        if name not in _LAZY:
            raise AttributeError(f"module 'jumar' has no attribute {name!r}")
        return getattr(import_module(_LAZY[name]), name)
