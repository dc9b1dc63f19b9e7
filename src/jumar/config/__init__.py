"""Options and model facts as plain data. Nothing here imports torch."""

from importlib import import_module
from typing import Any

# The names that vLLM has here. They are imported on first use, as `import jumar` passes through this file.
_VLLM_NAMES = dict.fromkeys(("CompilationConfig", "CompilationMode", "CUDAGraphMode"), "compilation")
_VLLM_NAMES["PoolerConfig"] = "pooling"


def __getattr__(name: str) -> Any:
    if name not in _VLLM_NAMES:
        raise AttributeError(f"module 'jumar.config' has no attribute {name!r}")
    return getattr(import_module(f"jumar.config.{_VLLM_NAMES[name]}"), name)
