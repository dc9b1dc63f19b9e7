"""Where workers run."""

import gc
import importlib
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

from jumar.plugins import platform_attributes

if TYPE_CHECKING:
    from jumar.config.model import ModelConfig
    from jumar.config.options import EngineOptions
    from jumar.executor.base import Executor
    from jumar.loading.hub import ModelSource


def start_executor(
    options: "EngineOptions",
    model: "ModelConfig",
    source: "ModelSource",
    replica: int = 0,
    restart: bool = False,
) -> "Executor":
    """Check the model against the machine, fetch and load its weights, and capture its graphs."""
    with torch_imported(options, model):
        from jumar.executor.executor import PipelineExecutor, ReplicaExecutor

        executor = PipelineExecutor if options.pipeline_parallel_size > 1 else ReplicaExecutor
        return executor(options, model, source, replica, restart)


@contextmanager
def torch_imported(options: "EngineOptions", model: "ModelConfig") -> Iterator[None]:
    """Imports torch. What the back ends prepare meanwhile lasts until the exit, so load the model inside."""
    with ExitStack() as starting:
        if "torch" not in sys.modules:
            with _collecting_once():
                for head_start in platform_attributes("while_torch_loads"):
                    starting.enter_context(head_start(options, model))
                importlib.import_module("jumar.executor.executor")
        yield


def prepare_replicas(options: "EngineOptions") -> dict[str, str]:
    """For the parent of engines: the environment variables that they need in order to share its devices."""
    if options.distributed_executor_backend != "ray":
        return {}
    from jumar.executor.ray.cluster import variables_for_replicas

    return variables_for_replicas()


@contextmanager
def _collecting_once() -> Iterator[None]:
    """One garbage collection at the end, in place of hundreds over torch's objects as they are made.

    That one is needed: the import leaves cycles of frames, which would keep the calling `LLM` alive.
    """
    if not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.collect(1)
        gc.enable()
