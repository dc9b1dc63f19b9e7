"""How a step's small inputs reach the device, and its results the host."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Download = Callable[[], list[list[Any]]]
"""Waits for some tensors to arrive, and gives each as a list."""


class Transfers:
    """Copies between host and device, each of which waits for it. A back end may queue them behind its work."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def upload(self, array: NDArray[Any]) -> Tensor:
        """The result may share the array's memory."""
        return torch.from_numpy(array).to(self.device)

    def upload_all(self, *arrays: NDArray[Any]) -> list[Tensor]:
        """The same for several arrays, which a back end may send in one copy."""
        return [self.upload(np.ascontiguousarray(array)) for array in arrays]

    def upload_into(self, target: Tensor, array: NDArray[Any]) -> None:
        """The caller may change the array at once."""
        target.copy_(torch.from_numpy(array))

    def download(self, *tensors: Tensor) -> Download:
        """Their values after the work that has been launched so far, whatever later work does to them."""
        lists = [tensor.tolist() for tensor in tensors]
        return lambda: lists

    def download_floats(self, tensor: Tensor) -> Callable[[], NDArray[Any]]:
        """The same for one large tensor, as an array of float32."""
        array = tensor.float().cpu().numpy().copy()
        return lambda: array
