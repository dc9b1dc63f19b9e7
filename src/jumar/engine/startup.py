"""Old import paths, until the front end has moved to `jumar.executor.startup`."""

from jumar.config.model import ModelConfig
from jumar.config.options import EngineOptions
from jumar.engine.core import EngineCore
from jumar.engine.core import make_core as core_over
from jumar.executor.startup import *  # noqa: F403
from jumar.executor.startup import start_executor
from jumar.loading.hub import ModelSource


def start_core(options: EngineOptions, model: ModelConfig, source: ModelSource) -> EngineCore:
    return core_over(start_executor(options, model, source), options, model)
