"""The environment variables that launch scripts set for vLLM, most of which mean nothing here."""

import os
from functools import cache

from jumar.logs import log

WITHOUT_EFFECT = (
    "VLLM_USE_V1",
    "VLLM_ATTENTION_BACKEND",
    "VLLM_WORKER_MULTIPROC_METHOD",
    "VLLM_TORCH_PROFILER_DIR",
    "VLLM_CPU_KVCACHE_SPACE",
    "VLLM_CPU_OMP_THREADS_BIND",
    "VLLM_ASCEND_*",
    "VLLM_MOONCAKE_*",
)


def allows_any_length() -> bool:
    """Whether max_model_len may exceed what the model was made for."""
    return os.environ.get("VLLM_ALLOW_LONG_MAX_MODEL_LEN", "0") != "0"


def note_variables_without_effect() -> None:
    prefixes = tuple(name.removesuffix("*") for name in WITHOUT_EFFECT if name.endswith("*"))
    names = sorted(name for name in os.environ if name in WITHOUT_EFFECT or name.startswith(prefixes))
    if names:
        _note_once(", ".join(names))


@cache
def _note_once(names: str) -> None:
    log.info("these environment variables tune vLLM and have no effect here: %s", names)
