"""Where workers run."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from jumar.config.model import ModelConfig
    from jumar.config.options import EngineOptions
    from jumar.executor.base import Executor
    from jumar.loading.hub import ModelSource


def start_executor(options: "EngineOptions", model: "ModelConfig", source: "ModelSource") -> "Executor":
    """Check the model against the machine, fetch and load its weights, and capture its graphs."""
    from jumar.executor.local import LocalExecutor  # the first import of torch

    return LocalExecutor(options, model, source)
