"""Where workers run."""

import gc
import importlib
import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from jumar.config.model import ModelConfig
    from jumar.config.options import EngineOptions
    from jumar.executor.base import Executor
    from jumar.loading.hub import ModelSource


def start_executor(options: "EngineOptions", model: "ModelConfig", source: "ModelSource") -> "Executor":
    """Check the model against the machine, fetch and load its weights, and capture its graphs."""
    _import_torch()
    from jumar.executor.local import LocalExecutor

    return LocalExecutor(options, model, source)


def _import_torch() -> None:
    """With one garbage collection at the end, in place of hundreds on the way.

    That one is needed: the import leaves cycles of frames, which would keep the calling `LLM` alive.
    """
    if "torch" in sys.modules or not gc.isenabled():
        return
    gc.disable()
    try:
        importlib.import_module("torch")
    finally:
        gc.enable()
    gc.collect(0)
