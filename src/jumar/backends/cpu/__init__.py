"""The CPU back end: our own C++ kernels, replayed from a tape."""

import os
from contextlib import AbstractContextManager, nullcontext

from jumar.backends.cpu.pages import prefaulting
from jumar.config.model import ModelConfig
from jumar.config.options import EngineOptions
from jumar.host import host_memory, usable_cores
from jumar.ops.limits import Defaults
from jumar.plugins import platform_attributes
from jumar.quantization import FORMATS

_MAX_PREFAULTED = 2 << 30


class CpuDefaults(Defaults):
    # Matrix products reach their peak within a hundred rows; longer steps only keep decodes waiting.
    default_max_num_batched_tokens = 1024
    default_cache_limit = 4 << 30


def plugin() -> str:
    return "jumar.backends.cpu.backend:CpuBackend"


def while_torch_loads(options: EngineOptions, model: ModelConfig) -> AbstractContextManager[None]:
    """Prefault the weights' memory on a second core, during the seconds that importing torch takes."""
    chosen = options.device == "cpu" or (options.device == "auto" and not _accelerator_likely())
    if not chosen or options.workers_are_children or usable_cores() < 2 * options.data_parallel_size:
        return nullcontext()
    _, free = host_memory()
    format = FORMATS[model.quantization.format or options.quantization](model.quantization)
    value_bytes = format.least_value_bytes()
    most = min(_MAX_PREFAULTED, free // 8 // options.data_parallel_size)
    return prefaulting(min(int(_fewest_weights(model) * value_bytes), most))


def _accelerator_likely() -> bool:
    """Guess from each plugin's `DRIVER_HINT`, as only torch can tell. A wrong guess only costs time."""
    return any(
        os.path.exists(device_file) and os.environ.get(variable) not in ("", "-1")
        for device_file, variable in platform_attributes("DRIVER_HINT")
    )


def _fewest_weights(model: ModelConfig) -> int:
    """A lower bound on the parameter count, since unused prefaulted memory is resident until start-up ends."""

    def size(key: str) -> int:
        return max(value, 0) if isinstance(value := model.hf.get(key), int) else 0

    hidden_size, heads = size("hidden_size"), size("num_attention_heads")
    head_dim = size("head_dim") or hidden_size // max(heads, 1)
    attention = 2 * (heads + size("num_key_value_heads")) * head_dim
    mlp = (3 if model.hf.get("hidden_act") == "silu" else 2) * size("intermediate_size")
    return hidden_size * (model.vocab_size + size("num_hidden_layers") * (attention + mlp))
