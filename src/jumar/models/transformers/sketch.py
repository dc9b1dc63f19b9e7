"""Running a model of any size at once, and in no memory: made-up weights, and a cheap likeness of a product."""

from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_TOLERANCE = 1e-4


def sketch_parameters(model: nn.Module) -> None:
    """Every axis gets a stride of 1, so a matrix takes the memory of a row and a column. Ties stay."""
    generator = torch.Generator().manual_seed(0)
    made: dict[Tensor, nn.Parameter] = {}
    for module in model.modules():
        for name, empty in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            if empty not in made:
                values = torch.rand(sum(empty.shape) + 1, generator=generator)
                values = values + 0.25 if empty.dim() < 2 else (values - 0.5) * 3 * empty.shape[-1] ** -0.5
                strided = values.to(empty.dtype).as_strided(empty.shape, [1] * empty.dim())
                made[empty] = nn.Parameter(strided, requires_grad=False)
            module._parameters[name] = made[empty]  # setattr would make it empty again


def _product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Linear, with each output depending on every input, in the time of one row of the matrix."""
    outputs, inputs = weight.shape
    own = x[..., torch.arange(outputs) % inputs] * weight[:, 0]
    out = (own + (x * weight[0]).sum(-1, keepdim=True) * weight[:, -1] / 2) * inputs**0.5
    return out if bias is None else out + bias


class Sketching(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.linear and not kwargs.keys() - {"bias"}:
            return _product(*args, **kwargs)
        if func is torch.addmm and not kwargs:
            return _product(args[1], args[2].T, args[0])
        if func is F.embedding and kwargs.get("max_norm") is None:
            return args[1][args[0]]  # torch's own would first make the table dense
        return func(*args, **kwargs)


def made_up(*shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(1))


def alike(first: Iterable[Tensor], second: Iterable[Tensor]) -> bool:
    """Whether each pair differs only by rounding. NaN is unlike anything."""
    pairs = ((a * 1.0, b * 1.0) for a, b in zip(first, second, strict=True))  # indices and masks too
    return all(
        a.shape == b.shape and (not a.numel() or bool((a - b).abs().max() <= _TOLERANCE * a.abs().max()))
        for a, b in pairs
    )
