"""Environment variables: how long one process waits for another, the cache, and vLLM's that mean nothing here."""

import os
import re
from functools import cache
from pathlib import Path

from jumar.errors import ConfigError
from jumar.logs import log

# poll() takes its timeout as milliseconds in a C int.
_LONGEST_SECONDS = 2**31 / 1000

COLLECTIVE_GRACE = 3.0
"""Seconds past a deadline in which ranks that wait in a collective may still say who is late."""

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


def step_deadline() -> float:
    return seconds_from_environment("VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS", 300)


def call_deadline() -> float:
    return _duration("VLLM_RPC_TIMEOUT", 10, "milliseconds", 1e-3)


def load_deadline() -> float:
    return seconds_from_environment("JUMAR_LOAD_TIMEOUT_SECONDS", 3600)


def restart_deadline() -> float:
    return seconds_from_environment("JUMAR_RESTART_TIMEOUT_SECONDS", 600)


def seconds_from_environment(name: str, default: float) -> float:
    return _duration(name, default, "seconds", 1)


def _duration(name: str, default: float, unit: str, unit_seconds: float) -> float:
    if name not in os.environ:
        return default
    try:
        seconds = float(os.environ[name]) * unit_seconds
    except ValueError:
        seconds = 0
    if not 0 < seconds < _LONGEST_SECONDS:
        raise ConfigError(f"{name} must be a positive number of {unit}, not {os.environ[name]!r}.")
    return seconds


def cache_dir() -> Path:
    caches = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.environ.get("JUMAR_CACHE_DIR") or f"{caches}/jumar").expanduser().absolute()


def cache_cap() -> int:
    """The most bytes that saved starts may take."""
    given = os.environ.get("JUMAR_CACHE_GIB") or "20"
    if not re.fullmatch(r"\d{1,9}(\.\d+)?", given):
        raise ConfigError(f"JUMAR_CACHE_GIB must be a number of GiB, or 0 for no cache, not {given!r}.")
    return int(float(given) * 2**30)


def allows_any_length() -> bool:
    """Whether max_model_len may exceed what the model was made for."""
    return os.environ.get("VLLM_ALLOW_LONG_MAX_MODEL_LEN", "0") != "0"


def allows_adapter_updates() -> bool:
    """Whether clients may load and unload LoRA adapters."""
    return os.environ.get("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "").strip().lower() in ("1", "true")


def note_variables_without_effect() -> None:
    prefixes = tuple(name.removesuffix("*") for name in WITHOUT_EFFECT if name.endswith("*"))
    names = sorted(name for name in os.environ if name in WITHOUT_EFFECT or name.startswith(prefixes))
    if names:
        _note_once(", ".join(names))


@cache
def _note_once(names: str) -> None:
    log.info("these environment variables tune vLLM and have no effect here: %s", names)
