"""Launching Triton kernels, and the arithmetic of their grids."""

from typing import Any

import torch
from torch import Tensor

_COUNTERS_A_PROCESSOR = 64  # attention needs twice the `most` of its tiling


class Launcher:
    """Launches on the current stream. No torch operator is involved, so an audit sees only the allocations."""

    def __init__(self, device: torch.device, processors: int, capability: int) -> None:
        self.device = device
        self.processors = processors
        self.capability = capability  # 90 for sm_90
        # Programs that share a result count themselves in here, and the last sets its counter back to zero.
        self.arrivals = torch.zeros(_COUNTERS_A_PROCESSOR * processors, dtype=torch.int32, device=device)

    def empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def height(self, rows: int, wanted: int, columns: int) -> int:
        """How many of `rows` rows share a program, when each brings `columns` values."""
        return wanted

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
        kernel[grid](*arguments, **constants)


def cdiv(count: int, size: int) -> int:
    return -(-count // size)


def padded(size: int, least: int = 1) -> int:
    """Round up to a power of two, as a tile's sides must be."""
    return max(least, 1 << max(size - 1, 0).bit_length())


def row_tile(width: int, most_columns: int = 1 << 20) -> dict[str, int]:
    """A tile of whole rows, or of `most_columns` of one. Narrow rows share a program."""
    columns = min(padded(width), most_columns)
    return {"ROWS": max(1, 1024 // columns), "COLUMNS": columns, "num_warps": min(16, max(4, columns // 512))}


def as_rows(x: Tensor) -> Tensor:
    """[rows, width], with each row's values side by side. Rows may lie apart."""
    if x.dim() != 2:
        x = x.reshape(-1, x.shape[-1])
    return x if x.stride(1) == 1 else x.contiguous()


def dense(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.contiguous()
