"""How long one process waits for another, from the environment variables that vLLM reads."""

import os

from jumar.errors import ConfigError

# poll() takes its timeout as milliseconds in a C int.
_LONGEST_SECONDS = 2**31 / 1000

COLLECTIVE_GRACE = 3.0
"""Seconds past a deadline in which ranks that wait in a collective may still say who is late."""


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
