"""The CPU back end: our own C++ kernels, replayed from a tape."""

import os
from contextlib import AbstractContextManager, nullcontext

from jumar.backends.cpu.host import host_memory, usable_cores
from jumar.backends.cpu.pages import stocked
from jumar.config.model import ModelConfig
from jumar.config.options import EngineOptions

_MOST_STOCK = 2 << 30
_ACCELERATOR_DRIVERS = {
    "/dev/nvidiactl": "CUDA_VISIBLE_DEVICES",
    "/dev/davinci_manager": "ASCEND_RT_VISIBLE_DEVICES",
}


def plugin() -> str:
    return "jumar.backends.cpu.backend:CpuBackend"


def while_torch_loads(options: EngineOptions, model: ModelConfig) -> AbstractContextManager[None]:
    """The import keeps one core busy for seconds. Another makes the weights' memory resident meanwhile."""
    chosen = options.device == "cpu" or (options.device == "auto" and not _accelerator_in_sight())
    if not chosen or options.workers_are_children or usable_cores() < 2 * options.data_parallel_size:
        return nullcontext()
    _, free = host_memory()
    value_bytes = 1 if options.quantization or model.quantization.format else 2
    return stocked(
        min(_fewest_weights(model) * value_bytes, _MOST_STOCK, free // 8 // options.data_parallel_size)
    )


def _accelerator_in_sight() -> bool:
    """A guess, as only torch can tell. A wrong one costs no more than the head start."""
    return any(
        os.path.exists(driver) and os.environ.get(variable) not in ("", "-1")
        for driver, variable in _ACCELERATOR_DRIVERS.items()
    )


def _fewest_weights(model: ModelConfig) -> int:
    """A bound from below, since what is touched and not used is resident beside the weights until start-up ends."""

    def size(key: str) -> int:
        return max(value, 0) if isinstance(value := model.hf.get(key), int) else 0

    width, heads = size("hidden_size"), size("num_attention_heads")
    head_dim = size("head_dim") or width // max(heads, 1)
    attention = 2 * (heads + size("num_key_value_heads")) * head_dim
    mlp = (3 if model.hf.get("hidden_act") == "silu" else 2) * size("intermediate_size")
    return width * (model.vocab_size + size("num_hidden_layers") * (attention + mlp))
