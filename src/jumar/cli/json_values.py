"""JSON as it is written on a command line: whole, or one dotted key at a time."""

import json
from collections.abc import Sequence
from typing import Any

from jumar.errors import ConfigError

MAX_DEPTH = 32
TOO_DEEP = f"nested more than {MAX_DEPTH} levels deep"


def read_json(text: str) -> Any:
    try:
        value = json.loads(text)
    except RecursionError:
        raise ConfigError(TOO_DEEP) from None
    except ValueError as error:
        raise ConfigError(f"not valid JSON: {error}") from None
    _check_depth(value, 0)
    return value


def json_or_text(text: str) -> Any:
    """What a bare word stands for: `16`, `[1, 2]` and `True` are typed, and `FULL` is a string."""
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    try:
        return read_json(text)
    except ConfigError:
        if text.startswith(("{", "[")):
            raise
        return text


def set_key(root: Any, keys: Sequence[str], value: Any) -> None:
    """Set `root[a][b]` for the keys of `--flag.a.b`. A last key that ends in + extends a list."""
    if len(keys) > MAX_DEPTH:
        raise ConfigError(TOO_DEEP)
    if not isinstance(root, dict):
        raise ConfigError(f"cannot set the key {keys[0]} in a value that is not a JSON object")
    key, *deeper = keys
    if not key.removesuffix("+"):
        raise ConfigError("a dotted key is empty")
    if deeper:
        set_key(root.setdefault(key, {}), deeper, value)
    elif key.endswith("+"):
        items = root.setdefault(key.removesuffix("+"), [])
        if not isinstance(items, list):
            raise ConfigError(f"{key} adds to a value that is not a list")
        if isinstance(value, str):
            value = [json_or_text(item) for item in value.split(",")]
        items += value if isinstance(value, list) else [value]
    else:
        root[key] = value


def _check_depth(value: Any, depth: int) -> None:
    if depth > MAX_DEPTH:
        raise ConfigError(TOO_DEEP)
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            _check_depth(item, depth + 1)
