"""The order in which an engine starts: whatever is cheap and can fail comes before torch and the weights.

The front end reads the config and the tokenizer, and the engine's process then runs `start_executor`. Importing
this module does not import torch, which the server's process never does.
"""

import gc
import importlib
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any, TypeVar

from jumar.config.environment import step_deadline
from jumar.config.model import ModelConfig
from jumar.config.options import EngineOptions
from jumar.config.reader import noting_reads
from jumar.errors import ConfigError
from jumar.executor.executor import Executor, PipelineExecutor, ReplicaExecutor
from jumar.executor.startup_cache.cache import StartupCache
from jumar.host import host_memory
from jumar.loading.hub import ModelSource
from jumar.loading.image_config import with_images
from jumar.loading.model_config import load_model_config
from jumar.loading.task import with_task
from jumar.logs import format_bytes
from jumar.plugins import platform_attributes

# Less than any process takes once it has imported torch, apart from what it shares with others.
_PROCESS_BYTES = 128 * 2**20

_Function = TypeVar("_Function", bound=Callable[..., Any])


def with_stack_room(function: _Function) -> _Function:
    """Keeps the speed of everything that the function calls from depending on the depth of its caller.

    CPython keeps frames in 16 KiB chunks, and maps and unmaps one at each call across a chunk's end: up to tens
    of thousands of times in a start-up. A frame of just over 256 KiB gets a chunk of 512 KiB, with room to spare.
    """
    function.__code__ = function.__code__.replace(co_stacksize=2**15)
    return function


def model_source(options: EngineOptions) -> ModelSource:
    return ModelSource(options.model, options.revision, options.download_dir)


def load_chosen_config(options: EngineOptions, source: ModelSource) -> ModelConfig:
    stored_as = "gguf" if source.gguf else "safetensors"
    if options.load_format not in ("auto", "dummy", stored_as):
        raise ConfigError(
            f"load_format is {options.load_format!r}, but {source.name} is a {stored_as} model. "
            "Leave the option out."
        )
    with noting_reads() as reads:
        generation = options.generation_config, options.override_generation_config
        model = with_task(load_model_config(source, options.hf_overrides, *generation), source, options)
        model = with_images(model, source, options)
    return replace(model, keys_read=frozenset(reads))


@with_stack_room
def start_executor(
    options: EngineOptions, model: ModelConfig, source: ModelSource, replica: int = 0, restart: bool = False
) -> Executor:
    """Check the model against the machine, fetch and load its weights, and capture its graphs."""
    step_deadline()  # refuses a wrong value now, rather than after the weights

    # An earlier start may have saved all that follows.
    cache = StartupCache(options, model)
    if cached := cache.load(source, restart):
        return cached

    with torch_imported(options, model), ExitStack() as unless_started:
        from jumar.executor.spec import make_spec
        from jumar.executor.startup_steps import StartupSteps
        from jumar.executor.summary import log_graphs

        # Check the options against the model's layers, and start the workers.
        steps = StartupSteps(make_spec(options, model), replica)
        unless_started.callback(steps.close)

        # Check the machine: that the model fits, and that the driver can capture.
        profiles, sizing = steps.estimate(restart)
        steps.probe()

        # Fetch the weights. Their output head may turn out to need memory of its own.
        files = None if options.load_format == "dummy" else steps.placement.weight_files(options, source)
        cache.note_files(files)
        if files is not None and steps.untie(files, steps.draft_files):
            profiles, sizing = steps.estimate(restart)

        # Load them, and allocate the KV cache.
        if steps.measures_memory:
            sizing = steps.load_and_fit(files, profiles, sizing.capacity)
        else:
            steps.load(files, sizing.capacity)

        # Audit, capture and verify the graphs.
        log_graphs(steps.capture(), options.verify_graphs, sizing.capacity.max_num_seqs)

        capacity = sizing.reported([profile.footprint for profile in profiles] * options.tensor_parallel_size)
        saving = cache.saving(steps, capacity)
        unless_started.pop_all()
    if (stages := options.pipeline_parallel_size) > 1:
        return PipelineExecutor(steps.workers, steps.placement, capacity, stages)
    return saving or ReplicaExecutor(
        steps.workers, steps.placement, capacity, steps.spec.backend.steps_in_flight
    )


@contextmanager
def torch_imported(options: EngineOptions, model: ModelConfig) -> Iterator[None]:
    """Imports torch. What the back ends prepare meanwhile lasts until the exit, so load the model inside."""
    with ExitStack() as starting:
        if "torch" not in sys.modules:
            with _collecting_once():
                for head_start in platform_attributes("while_torch_loads"):
                    starting.enter_context(head_start(options, model))
                importlib.import_module("jumar.executor.startup_steps")
        yield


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


def describe_replicas(options: EngineOptions) -> str:
    replicas = options.data_parallel_size
    return (
        f"{replicas} replicas take {replicas * options.ranks} workers, each with a device or a share of the CPU. "
        "Unlike vLLM's, replicas are independent and share no experts: each holds the whole model."
    )


def check_room_for_replicas(options: EngineOptions) -> None:
    """Refuse more replicas than the host has memory for. They size themselves only after importing torch."""
    if (replicas := options.data_parallel_size) == 1:
        return
    workers_here = options.workers_are_children and options.distributed_executor_backend != "ray"
    processes = replicas * (1 + options.ranks * workers_here)
    _, free = host_memory()
    if processes * _PROCESS_BYTES > free:
        raise ConfigError(
            f"data_parallel_size={replicas} takes {processes} processes, which need at least "
            f"{format_bytes(processes * _PROCESS_BYTES)} before any weights, but this host has "
            f"{format_bytes(free)} free. Use fewer replicas."
        )


def prepare_replicas(options: EngineOptions) -> dict[str, str]:
    """For the parent of engines: the environment variables that they need in order to share its devices."""
    if options.distributed_executor_backend != "ray":
        return {}
    from jumar.executor.ray.cluster import variables_for_replicas

    return variables_for_replicas()
