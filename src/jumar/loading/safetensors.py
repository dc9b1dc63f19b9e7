"""Where each tensor lies in a safetensors file. It imports no torch."""

import json
import struct
from pathlib import Path
from typing import NamedTuple

from jumar.errors import ModelError

_MAX_HEADER_BYTES = 100 << 20
_MALFORMED = (struct.error, ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError)


class StoredTensor(NamedTuple):
    path: Path
    dtype: str
    shape: tuple[int, ...]
    start: int
    end: int


def damaged(path: Path, what: str) -> ModelError:
    return ModelError(f"The weight file {path} {what}. Delete it and download or copy it again.")


def read_header(path: Path) -> dict[str, StoredTensor]:
    try:
        size = path.stat().st_size
        with path.open("rb") as file:
            (length,) = struct.unpack("<Q", file.read(8))
            if length > min(size - 8, _MAX_HEADER_BYTES):
                raise damaged(path, "is truncated, or is not a safetensors file")
            header = json.loads(file.read(length))
        header.pop("__metadata__", None)
        tensors = {}
        for name, entry in header.items():
            start, end = (8 + length + int(offset) for offset in entry["data_offsets"])
            if not 8 + length <= start <= end:
                raise damaged(path, f"gives wrong offsets for {name!r}")
            tensors[name] = StoredTensor(path, str(entry["dtype"]), tuple(entry["shape"]), start, end)
    except ModelError:
        raise
    except OSError as error:
        raise ModelError(f"Cannot read the weight file {path}: {error.strerror}.") from error
    except _MALFORMED as error:
        raise damaged(path, "is truncated, or is not a safetensors file") from error
    needed = max((tensor.end for tensor in tensors.values()), default=0)
    if needed > size:
        raise damaged(path, f"is truncated: it has {size} of {needed} bytes")
    return tensors
