"""All that a saved start depends on, worked out without torch.

The key names an entry, by what a user chooses. What changes under a user's feet, such as the checkpoint's files or
Jumar's own code, is checked when the entry is opened, so that a stale entry is replaced and not left beside a new one.
"""

import hashlib
import json
import os
import platform
import re
import sys
from collections.abc import Iterable
from dataclasses import fields, is_dataclass
from importlib.util import find_spec
from pathlib import Path
from types import FunctionType
from typing import Any

from jumar import origin
from jumar.backends.cpu.native import Kernels, library_path
from jumar.config.model import ModelConfig
from jumar.config.options import EngineOptions
from jumar.executor.startup_cache.store import Unusable, stamp
from jumar.plugins import platform_attributes

# Any other option, a new one too, makes a different entry. The effect of `hf_overrides` is in the model's config.
_OPTIONS_ABOVE_THE_WORKERS = {
    "hf_overrides",
    "seed",
    "tokenizer",
    "tokenizer_mode",
    "tokenizer_revision",
    "skip_tokenizer_init",
    "generation_config",
    "override_generation_config",
    "scheduling_policy",
    "long_prefill_token_threshold",
    "enable_prefix_caching",
    "max_logprobs",
    "reasoning_parser",
    "tool_call_parser",
    "allow_control_tokens",
    "structured_outputs_config",
    "otlp_traces_endpoint",
    "data_parallel_size",
    "gpu_memory_utilization",
}
_CONFIG_ABOVE_THE_WORKERS = {"keys_read", "sampling_defaults", "max_tokens_cap", "eos_token_ids"}


def _fields_of(value: Any, but: Iterable[str] = ()) -> dict[str, Any]:
    return {field.name: getattr(value, field.name) for field in fields(value) if field.name not in but}


def _spelled(value: Any) -> Any:
    """The same for equal values in every process, or each start would save an entry that none can find."""
    if is_dataclass(value):
        return [type(value).__name__, _spelled(_fields_of(value))]
    if isinstance(value, FunctionType) and "<" not in value.__qualname__:  # neither a lambda nor a closure
        return [value.__module__, value.__qualname__]
    if isinstance(value, re.Pattern):  # whose repr is cut short
        return [repr(value.pattern), value.flags]
    if isinstance(value, dict):
        return [[_spelled(key), _spelled(item)] for key, item in value.items()]
    if isinstance(value, set | frozenset):
        return sorted(map(_spelled, value), key=repr)
    if isinstance(value, list | tuple):
        return [type(value).__name__, *map(_spelled, value)]
    if not isinstance(value, str) and " at 0x" in repr(value):
        raise Unusable(f"its settings hold {value!r}, which a later start could not recognize")
    return repr(value)


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(_spelled(value)).encode()).hexdigest()


def entry_key(options: EngineOptions, model: ModelConfig, kernels: Kernels) -> str:
    # Which device "auto" chooses, only torch can tell. With the same drivers and the same torch, it is the same.
    drivers = [
        (os.path.exists(file), os.environ.get(name)) for file, name in platform_attributes("DRIVER_HINT")
    ]
    folder = os.path.abspath(options.model) if os.path.exists(options.model) else None
    chosen = _fields_of(options, _OPTIONS_ABOVE_THE_WORKERS), _fields_of(model, _CONFIG_ABOVE_THE_WORKERS)
    return _digest([folder, chosen, origin.FOLDER, sys.prefix, kernels.build, _processor(), drivers])[:24]


def _processor() -> str:
    """torch computes some tables, such as the rotary one, with other instructions on another processor."""
    try:
        with open("/proc/cpuinfo") as lines:
            return next((line for line in lines if line.startswith(("flags", "Features"))), "")
    except OSError:
        return platform.processor()


def file_stamps(files: Iterable[Path]) -> list[list[Any]]:
    return [[os.path.realpath(file), *stamp(os.stat(file))] for file in files]


def code_digest(kernels: Kernels) -> str:
    """Of Jumar's files and torch's version. If one is newer than this process, it may not be the code that runs."""
    files = [str(library_path(kernels.build))]
    files += [torch.origin for torch in [find_spec("torch")] if torch and torch.origin]
    for folder, folders, names in os.walk(origin.FOLDER):
        folders[:] = sorted(set(folders) - {"__pycache__"})
        files += [f"{folder}/{name}" for name in sorted(names) if name.endswith(".py")]
    stamps = {file: stamp(os.stat(file)) for file in files}
    if max(own[-1] for own in stamps.values()) / 1e9 > origin.IMPORTED_AT:
        raise Unusable("Jumar's files have changed since this program began")
    return hashlib.sha256(repr(stamps).encode()).hexdigest()
