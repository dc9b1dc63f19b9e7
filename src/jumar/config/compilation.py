"""vLLM's `compilation_config`, reduced to what it says about graphs."""

import difflib
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

from jumar.config.graphs import GraphMode
from jumar.config.reader import ConfigReader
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
_MOST_SIZES = 1024
_MOST_WARMUPS = 100

CUDAGraphMode = GraphMode
"""Its name in vLLM."""


class CompilationMode(IntEnum):
    """vLLM's levels. Here only NONE differs from the rest: it turns graphs off."""

    NONE = 0
    STOCK_TORCH_COMPILE = 1
    DYNAMO_TRACE_ONCE = 2
    VLLM_COMPILE = 3


class CompilationConfig(dict[str, Any]):
    """vLLM's way to write the option's dict."""


@dataclass(frozen=True)
class GraphSettings:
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


class _CompilationReader(ConfigReader):
    """The keys that the user gave, with errors that name the option."""

    def refuse(self, key: str, wanted: str) -> Exception:
        return ConfigError(f"compilation_config's {key} must be {wanted}, not {self.values[key]!r}.")


def _named_mode(given: _CompilationReader) -> GraphMode:
    value = given.get("cudagraph_mode")
    name = getattr(value, "name", value)
    if isinstance(name, str) and (short := name.rpartition(".")[2].upper()) in GraphMode.__members__:
        return GraphMode[short]
    for number, mode in _NUMBERED_MODES.items():
        if number == (tuple(value) if isinstance(value, list) else value) and not isinstance(value, bool):
            return mode
    raise given.refuse("cudagraph_mode", f"one of {', '.join(GraphMode.__members__)}")


def _mode(given: _CompilationReader) -> GraphMode | None:
    key = "level" if given.has("level") else "mode"
    named = CompilationMode.__members__.get(str(given.get(key, 3)).upper())
    level = given.size(key, 3, least=0, most=3) if named is None else named
    use_graphs, full = given.flag("use_cudagraph", True), given.flag("full_cuda_graph")
    # As in vLLM, a named mode wins over the level: full graphs need no compilation there either.
    if given.has("cudagraph_mode"):
        return _named_mode(given)
    if level == 0 or not use_graphs:
        return GraphMode.NONE
    if full:
        return GraphMode.FULL
    return GraphMode.PIECEWISE if given.get("splitting_ops") else None


def parse_compilation_config(
    value: dict[str, Any] | int | None, enforce_eager: bool = False
) -> GraphSettings:
    if not isinstance(value, dict | int | None):
        raise ConfigError(f"compilation_config must be a dict or a level from 0 to 3, not {value!r}.")
    values = value if isinstance(value, dict) else {"level": value}
    given = _CompilationReader(
        {key: own.value if isinstance(own, IntEnum) else own for key, own in values.items()}
    )
    ignored = tuple(key for key in given.values if given.has(key) and key not in _HONOURED)
    for key in ignored:
        if close := difflib.get_close_matches(str(key), _HONOURED, n=1, cutoff=0.88):
            raise ConfigError(f"compilation_config has no key {key!r}. Did you mean {close[0]!r}?")

    ops = given.get("splitting_ops")
    if ops is not None and not (isinstance(ops, list | tuple) and all(isinstance(op, str) for op in ops)):
        raise given.refuse("splitting_ops", "a list of operator names")
    ops = None if ops is None else tuple(ops)

    sizes = given.get("cudagraph_capture_sizes")
    if sizes is not None:
        if not isinstance(sizes, list | tuple | range) or len(sizes) > _MOST_SIZES:
            raise given.refuse("cudagraph_capture_sizes", f"a list of at most {_MOST_SIZES} sizes")
        key = "cudagraph_capture_sizes"
        sizes = tuple(sorted({_CompilationReader({key: size}).size(key) for size in sizes}))

    limits = filter(given.has, ("max_capture_size", "max_cudagraph_capture_size"))
    max_size = min((given.size(key, least=0) for key in limits), default=None)
    if sizes and max_size and sizes[0] > max_size:
        raise ConfigError(
            f"compilation_config's max_capture_size must be at least the "
            f"smallest capture size, {sizes[0]}, not {max_size}."
        )

    mode = _mode(given)
    if enforce_eager or sizes == () or max_size == 0:
        mode = GraphMode.NONE
    warmups = given.size("cudagraph_num_of_warmups", 0, least=0, most=_MOST_WARMUPS)
    return GraphSettings(mode, sizes, max_size, ops, warmups, ignored)
