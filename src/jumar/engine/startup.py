"""The order in which an engine starts: whatever is cheap and can fail comes before torch and the weights."""

from dataclasses import replace

from jumar.config.model import ModelConfig
from jumar.config.options import EngineOptions
from jumar.config.reads import noting_reads
from jumar.engine.core import EngineCore
from jumar.errors import ConfigError
from jumar.executor import start_executor
from jumar.executor.base import Executor
from jumar.loading.hub import ModelSource
from jumar.loading.image_config import with_images
from jumar.loading.model_config import load_model_config
from jumar.loading.task import with_task
from jumar.loading.tokenizer import Tokenizer, load_chosen_tokenizer
from jumar.logs import format_bytes

# Less than any process takes once it has imported torch, apart from what it shares with others.
_PROCESS_BYTES = 128 * 2**20


def model_source(options: EngineOptions) -> ModelSource:
    return ModelSource(options.model, options.revision, options.download_dir)


def load_chosen_config(options: EngineOptions, source: ModelSource) -> ModelConfig:
    with noting_reads() as reads:
        model = with_task(load_model_config(source, options.hf_overrides), source, options)
        model = with_images(model, source, options)
    return replace(model, keys_read=frozenset(reads))


def load_config_and_tokenizer(
    options: EngineOptions, source: ModelSource
) -> tuple[ModelConfig, Tokenizer | None]:
    return load_chosen_config(options, source), load_chosen_tokenizer(options, source)


def describe_replicas(options: EngineOptions) -> str:
    replicas = options.data_parallel_size
    return (
        f"{replicas} replicas take {replicas * options.ranks} workers, each with a device or a share of the CPU. "
        "Unlike vLLM's, replicas are independent and share no experts: each holds the whole model."
    )


def check_room_for_replicas(options: EngineOptions) -> None:
    """Each sizes itself only after importing torch, by when too many would have exhausted the host."""
    if (replicas := options.data_parallel_size) == 1:
        return
    from jumar.backends.cpu.host import host_memory

    workers_here = options.workers_are_children and options.distributed_executor_backend != "ray"
    processes = replicas * (1 + options.ranks * workers_here)
    _, free = host_memory()
    if processes * _PROCESS_BYTES > free:
        raise ConfigError(
            f"data_parallel_size={replicas} takes {processes} processes, which need at least "
            f"{format_bytes(processes * _PROCESS_BYTES)} before any weights, but this host has "
            f"{format_bytes(free)} free. Use fewer replicas."
        )


def start_core(options: EngineOptions, model: ModelConfig, source: ModelSource) -> EngineCore:
    return core_over(start_executor(options, model, source), options, model)


def core_over(executor: Executor, options: EngineOptions, model: ModelConfig) -> EngineCore:
    # Blocks that nothing will read again would only fill memory.
    reads_cache = model.pooling is None or model.pooling.defaults.method == "LAST"
    return EngineCore(executor, options.enable_prefix_caching and reads_cache, options.speculation)
