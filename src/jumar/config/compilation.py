"""vLLM's `compilation_config`, reduced to what it says about graphs."""

import difflib
from dataclasses import dataclass
from typing import Any

from jumar.config.graphs import GraphMode
from jumar.errors import ConfigError

_HONOURED = {
    "cudagraph_capture_sizes",
    "cudagraph_mode",
    "cudagraph_num_of_warmups",
    "full_cuda_graph",
    "level",
    "max_capture_size",
    "max_cudagraph_capture_size",
    "mode",
    "splitting_ops",
    "use_cudagraph",
}
# vLLM's enum, as its logs print it: a number, or a pair of (decode, mixed) numbers.
_NUMBERED_MODES: dict[object, GraphMode] = {
    0: GraphMode.NONE,
    1: GraphMode.PIECEWISE,
    2: GraphMode.FULL,
    (2, 0): GraphMode.FULL_DECODE_ONLY,
    (2, 1): GraphMode.FULL_AND_PIECEWISE,
}
_NAMED_LEVELS = {"NONE": 0, "STOCK_TORCH_COMPILE": 1, "DYNAMO_TRACE_ONCE": 2, "VLLM_COMPILE": 3}
_MOST_SIZES = 1024
_MOST_WARMUPS = 100


@dataclass(frozen=True)
class CompilationConfig:
    mode: GraphMode | None = None
    """None is the best that the device supports."""
    sizes: tuple[int, ...] | None = None
    max_size: int | None = None
    splitting_ops: tuple[str, ...] | None = None
    warmups: int = 0
    ignored: tuple[str, ...] = ()
    """Keys that steer torch.compile, which Jumar does not use."""

    @property
    def splits_attention(self) -> bool:
        return self.splitting_ops is None or any(map(_names_attention, self.splitting_ops))


def _names_attention(op: str) -> bool:
    return "attention" in op.lower() and not op.startswith("aten")


def _refuse(key: str, wanted: str, value: object) -> ConfigError:
    return ConfigError(f"compilation_config's {key} must be {wanted}, not {value!r}.")


def _whole(key: str, value: Any, least: int, most: int = 2**31) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or not least <= value <= most:
        raise _refuse(key, f"a whole number from {least} to {most}", value)
    return value


def _named_mode(value: Any) -> GraphMode:
    name = getattr(value, "name", value)
    if isinstance(name, str) and (short := name.rpartition(".")[2].upper()) in GraphMode.__members__:
        return GraphMode[short]
    for number, mode in _NUMBERED_MODES.items():
        if number == (tuple(value) if isinstance(value, list) else value) and not isinstance(value, bool):
            return mode
    raise _refuse("cudagraph_mode", f"one of {', '.join(GraphMode.__members__)}", value)


def _mode(given: dict[str, Any], splitting_ops: tuple[str, ...] | None) -> GraphMode | None:
    key = "level" if "level" in given else "mode"
    level = given.get(key, 3)
    level = _whole(key, _NAMED_LEVELS.get(level.upper(), level) if isinstance(level, str) else level, 0, 3)
    for switch in ("use_cudagraph", "full_cuda_graph"):
        if not isinstance(given.get(switch, False), bool):
            raise _refuse(switch, "true or false", given[switch])
    # As in vLLM, a named mode wins over the level: full graphs need no compilation there either.
    if "cudagraph_mode" in given:
        return _named_mode(given["cudagraph_mode"])
    if level == 0 or given.get("use_cudagraph") is False:
        return GraphMode.NONE
    if given.get("full_cuda_graph"):
        return GraphMode.FULL
    return GraphMode.PIECEWISE if splitting_ops else None


def parse_compilation_config(
    value: dict[str, Any] | int | None, enforce_eager: bool = False
) -> CompilationConfig:
    if not isinstance(value, dict | int | None):
        raise ConfigError(f"compilation_config must be a dict or a level from 0 to 3, not {value!r}.")
    given = value if isinstance(value, dict) else {"level": value}
    given = {key: item for key, item in given.items() if item is not None}
    ignored = tuple(key for key in given if key not in _HONOURED)
    for key in ignored:
        if close := difflib.get_close_matches(str(key), _HONOURED, n=1, cutoff=0.88):
            raise ConfigError(f"compilation_config has no key {key!r}. Did you mean {close[0]!r}?")

    ops = given.get("splitting_ops")
    if ops is not None and not (isinstance(ops, list | tuple) and all(isinstance(op, str) for op in ops)):
        raise _refuse("splitting_ops", "a list of operator names", ops)
    ops = None if ops is None else tuple(ops)

    sizes = given.get("cudagraph_capture_sizes")
    if sizes is not None:
        if not isinstance(sizes, list | tuple | range) or len(sizes) > _MOST_SIZES:
            raise _refuse("cudagraph_capture_sizes", f"a list of at most {_MOST_SIZES} sizes", sizes)
        sizes = tuple(sorted({_whole("cudagraph_capture_sizes", size, 1) for size in sizes}))

    limits = [
        _whole(k, given[k], 0) for k in ("max_capture_size", "max_cudagraph_capture_size") if k in given
    ]
    max_size = min(limits, default=None)
    if sizes and max_size and sizes[0] > max_size:
        raise _refuse("max_capture_size", f"at least the smallest capture size, {sizes[0]}", max_size)

    mode = _mode(given, ops)
    if enforce_eager or sizes == () or max_size == 0:
        mode = GraphMode.NONE
    warmups = _whole("cudagraph_num_of_warmups", given.get("cudagraph_num_of_warmups", 0), 0, _MOST_WARMUPS)
    return CompilationConfig(mode, sizes, max_size, ops, warmups, ignored)
