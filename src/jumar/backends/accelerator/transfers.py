"""Copies that queue behind the device's work, so that the host never waits for a step that it has just launched."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from jumar.ops.transfers import Download, Transfers


class PinnedTransfers(Transfers):
    """Each copy has pinned memory of its own, which is written once, so no later step can race with it.

    That is cheap: torch's allocator keeps pinned blocks, and hands one out again when its copy is done.
    """

    def __init__(self, device: torch.device, runtime: Any) -> None:
        super().__init__(device)
        self._runtime = runtime

    def pinned(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, pin_memory=True)

    def upload(self, array: NDArray[Any]) -> Tensor:
        return self._stage(array).to(self.device, non_blocking=True)

    def upload_into(self, target: Tensor, array: NDArray[Any]) -> None:
        target.copy_(self._stage(array), non_blocking=True)

    def download(self, *tensors: Tensor) -> Download:
        fetch = self._fetch(tensors)
        return lambda: [copy.tolist() for copy in fetch()]

    def download_floats(self, tensor: Tensor) -> Callable[[], NDArray[Any]]:
        fetch = self._fetch([tensor])
        return lambda: fetch()[0].float().numpy().copy()  # so that the pinned block is free again

    def _fetch(self, tensors: Sequence[Tensor]) -> Callable[[], list[Tensor]]:
        copies = [self.pinned(t.shape, t.dtype).copy_(t, non_blocking=True) for t in tensors]
        arrived = self._runtime.Event()
        arrived.record()

        def read() -> list[Tensor]:
            arrived.synchronize()
            return copies

        return read

    def _stage(self, array: NDArray[Any]) -> Tensor:
        staged = self.pinned(array.shape, torch.from_numpy(array).dtype)
        staged.numpy()[...] = array  # torch's own copy would wake its threads
        return staged
