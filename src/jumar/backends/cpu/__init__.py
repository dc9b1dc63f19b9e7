"""The CPU back end: our own C++ kernels, replayed from a tape."""

from contextlib import AbstractContextManager, nullcontext

from jumar.backends.cpu.host import host_memory, usable_cores
from jumar.backends.cpu.pages import stocked
from jumar.config.model import ModelConfig
from jumar.config.options import EngineOptions

_MOST_STOCK = 2 << 30


def plugin() -> str:
    return "jumar.backends.cpu.backend:CpuBackend"


def while_torch_loads(options: EngineOptions, model: ModelConfig) -> AbstractContextManager[None]:
    """The import keeps one core busy for seconds. Another makes the weights' memory resident meanwhile."""
    if options.device not in ("auto", "cpu") or options.tensor_parallel_size > 1 or usable_cores() < 2:
        return nullcontext()
    _, free = host_memory()
    value_bytes = 1 if options.quantization or model.quantization.format else 2
    return stocked(min(_fewest_weights(model) * value_bytes, _MOST_STOCK, free // 8))


def _fewest_weights(model: ModelConfig) -> int:
    """A bound from below, since what is touched and not used would stay resident."""
    keys = "num_hidden_layers", "hidden_size", "intermediate_size"
    layers, width, inner = (max(size, 0) if isinstance(size := model.hf.get(key), int) else 0 for key in keys)
    return width * (model.vocab_size + layers * (2 * width + 2 * inner))
