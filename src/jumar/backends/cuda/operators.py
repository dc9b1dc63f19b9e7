"""The operators as Triton kernels."""

import torch

from jumar.ops.operators import Operators


class CudaOperators(Operators):
    """On a CPU device the kernels run in Triton's interpreter."""

    def __init__(self, device: torch.device, activation_dtype: torch.dtype = torch.float32) -> None:
        super().__init__(device, activation_dtype)
