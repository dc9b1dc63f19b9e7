"""The order in which an engine starts: whatever is cheap and can fail comes before torch and the weights."""

from jumar.config.model import ModelConfig
from jumar.config.options import EngineOptions
from jumar.engine.core import EngineCore
from jumar.executor import start_executor
from jumar.executor.base import Executor
from jumar.loading.hub import ModelSource
from jumar.loading.image_config import with_images
from jumar.loading.model_config import load_model_config
from jumar.loading.task import with_task
from jumar.loading.tokenizer import Tokenizer, load_chosen_tokenizer


def model_source(options: EngineOptions) -> ModelSource:
    return ModelSource(options.model, options.revision, options.download_dir)


def load_chosen_config(options: EngineOptions, source: ModelSource) -> ModelConfig:
    model = with_task(load_model_config(source, options.hf_overrides), source, options)
    return with_images(model, source, options)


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


def start_core(options: EngineOptions, model: ModelConfig, source: ModelSource) -> EngineCore:
    return core_over(start_executor(options, model, source), options, model)


def core_over(executor: Executor, options: EngineOptions, model: ModelConfig) -> EngineCore:
    # Blocks that nothing will read again would only fill memory.
    reads_cache = model.pooling is None or model.pooling.defaults.method == "LAST"
    return EngineCore(executor, options.enable_prefix_caching and reads_cache, options.speculation)
