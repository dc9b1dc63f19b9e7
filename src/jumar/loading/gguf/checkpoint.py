"""The tensors of a GGUF model, under transformers' names and with its order of rows."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from jumar.errors import ModelError
from jumar.loading.gguf.header import damaged, read_header
from jumar.loading.gguf.model import Contents
from jumar.loading.gguf.translation import Placed, place_tensors, read_config
from jumar.loading.weights import Checkpoint
from jumar.quantization.gguf import EXPERT
from jumar.quantization.shards import require_finite

_CHUNK_BYTES = 2 << 20


class GGUFCheckpoint(Checkpoint):
    """Any tensor can be read as floats. Read as uint8, a quantized one gives its rows' blocks."""

    norms_include_one = True

    def __init__(self, files: Sequence[Path]) -> None:
        super().__init__(())
        contents = Contents([read_header(path) for path in files])
        self._files = files
        self._placed = {
            name.replace(EXPERT, str(expert)): at._replace(
                info=at.info._replace(start=at.info.start + expert * at.stride)
            )
            for name, at in place_tensors(contents, read_config(contents, quietly=True)).items()
            for expert in range(at.experts)
        }
        self._names = sorted(self._placed)
        self._unread = set(self._placed)

    def has(self, name: str) -> bool:
        return name in self._placed

    def is_float(self, name: str) -> bool:
        return name in self._placed and not self._placed[name].info.type.packing

    def differ(self, first: str, second: str) -> bool:
        """The converter leaves a tied head out."""
        return self.has(first) and self.has(second)

    def _find(self, name: str, shape: tuple[int, ...] | None) -> Placed:
        at, origin = self._placed.get(name), str(self._files[0])
        if at is None:
            raise damaged(origin, f"lacks the tensor that transformers calls {name!r}")
        if shape and at.info.shape == (*(size for size in shape[:-1] if size != 1), shape[-1]):
            # llama.cpp drops the axis of length 1 from a convolution, and from a matrix of one row.
            at = at._replace(info=at.info._replace(shape=shape))
        if shape not in (None, at.info.shape):
            raise ModelError(
                f"The tensor of {origin} that transformers calls {name!r} has shape {at.info.shape}, but the "
                f"settings imply {shape}. Check any hf_overrides, or download or convert the file again."
            )
        self._unread.discard(name)
        return at

    def _blocks(self, at: Placed, rows: range) -> Iterator[Tensor]:
        """uint8 [rows, bytes]. A chunk is whole heads, so that their rows can be put back in order."""
        path, row_bytes = self._files[at.part], at.info.row_bytes
        head = at.interleaved_by if len(at.info.shape) > 1 else 0
        step = max(1, _CHUNK_BYTES // row_bytes // (head or 1)) * (head or 1)
        with path.open("rb") as file:
            file.seek(at.info.start + rows.start * row_bytes)
            for first in rows[::step]:
                size = min(step, rows.stop - first) * row_bytes
                data = memoryview(self._buffer if size <= len(self._buffer) else bytearray(size))[:size]
                if file.readinto(data) != size:
                    raise damaged(str(path), "is truncated")
                blocks = np.frombuffer(data, np.uint8).reshape(-1, row_bytes)
                yield torch.from_numpy(_by_halves(blocks, head) if head else blocks)

    def read(self, name: str, shape: tuple[int, ...] | None = None) -> Tensor:
        at = self._find(name, shape)
        chunks = self._blocks(at, range(math.prod(at.info.shape[:-1])))
        values = torch.cat([at.info.type.floats(chunk).clone() for chunk in chunks]).view(at.info.shape)
        require_finite(name, values)
        if name.endswith(".A_log"):  # stored as -exp(A_log)
            return values.float().neg().log()
        if at.interleaved_by and values.dim() == 1:
            return torch.from_numpy(_by_halves(values.float().numpy(), at.interleaved_by))
        return values

    def row_chunks(
        self,
        name: str,
        shape: tuple[int, ...],
        rows: range,
        columns: range,
        stored_as: torch.dtype | None = None,
    ) -> Iterator[Tensor]:
        if name.endswith(".kv_b_proj.weight") and not self.has(name):
            yield self._joined_latent(name, shape)[rows.start : rows.stop, columns.start : columns.stop]
            return
        at = self._find(name, shape)
        for blocks in self._blocks(at, rows):
            yield blocks if stored_as else at.info.type.floats(blocks)[:, columns.start : columns.stop]

    def _joined_latent(self, name: str, shape: tuple[int, ...]) -> Tensor:
        """MLA's matrix, which newer files keep as two stacks with a matrix a head. The keys' are transposed."""
        keys, values = (self.read(name.replace("kv_b", half)).float() for half in ("k_b", "v_b"))
        if keys.dim() == values.dim() == 3 and keys.shape[:2] == values.shape[::2]:
            joined = torch.cat([keys.mT, values], 1).flatten(0, 1)
            if joined.shape == shape:
                return joined
        raise damaged(str(self._files[0]), f"has halves of {name!r} that do not make the shape {shape}")


def _by_halves(rows: np.ndarray, head_dim: int) -> np.ndarray:
    """llama.cpp rotates neighbouring values of a head, where transformers pairs its two halves."""
    return rows.reshape(-1, head_dim // 2, 2, *rows.shape[1:]).swapaxes(1, 2).reshape(rows.shape)
