"""Which torch operators a graph cannot hold, and what to write in their place."""

from typing import Any

import torch
from torch import Tensor

from jumar.graph_reports import HazardKind

HOST_READING_FUNCTIONS = {"tolist", "numpy", "cpu", "__array__", "__repr__", "__format__", "__dlpack__"}
"""These reach no operator when the tensor is already in host memory."""

DATA_CONSTRUCTORS = {"tensor", "as_tensor", "asarray", "new_tensor"}

SHOWN_NAMES = {"__getitem__": "index", "__setitem__": "index_put", "__repr__": "print", "__array__": "numpy"}

ALLOCATIONS = {"empty", "empty_strided", "empty_like", "new_empty"}

_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_UNTAGGED_SHAPES = {
    "unique_consecutive",
    "unique_dim_consecutive",
    "unique_dim",
    "_unique",
    "_unique2",
    "_pack_padded_sequence",
}
_HOST_READS = {"_local_scalar_dense", "equal", "allclose", "is_nonzero", "_linalg_check_errors"}

_ADVICE = {
    "bincount": "Count into a fixed size: "
    "torch.zeros(n, dtype=i.dtype, device=i.device).scatter_add_(0, i, torch.ones_like(i)).",
    "unique": "Mark what is present in a tensor of fixed size with scatter_.",
    "nonzero": "Keep the mask, and select with torch.where(mask, a, b).",
    "where": "Keep the mask, and select with torch.where(mask, a, b).",
    "masked_select": "Keep every element, and neutralize the others with torch.where(mask, x, 0).",
    "repeat_interleave": "Pass output_size=.",
    "one_hot": "Pass num_classes=.",
    "bool": "Compute both branches, and choose with torch.where.",
    "print": "Print outside the captured code.",
    "format": "Format the value outside the captured code.",
}
_ADVICE_BY_KIND: dict[tuple[HazardKind, str | None], str] = {
    (
        "data_dependent_shape",
        "index",
    ): "Keep every element, and neutralize the others with torch.where(mask, x, 0).",
    ("data_dependent_shape", "index_put"): "Use x.masked_fill_(mask, value), or torch.where.",
    ("host_to_device_copy", "index"): "Use a slice, or keep the indices in a buffer on the device.",
    (
        "host_to_device_copy",
        "index_put",
    ): "Use index_fill_, or keep indices and values in buffers on the device.",
    ("data_dependent_shape", None): "Give the result a fixed size, and mask what is unused.",
    ("host_read", None): "Keep the value in a tensor on the device.",
    (
        "host_to_device_copy",
        None,
    ): "Make the tensor once with register_buffer, or on the device with torch.full.",
    ("host_value", None): "Read the batch's tensors; a graph would keep this step's number for ever.",
}


def advice(kind: HazardKind, op: str) -> str:
    return _ADVICE_BY_KIND.get((kind, op)) or _ADVICE.get(op) or _ADVICE_BY_KIND[kind, None]


def operator_name(op: Any) -> str:
    return op.overloadpacket.__name__


def is_indexing(op: Any) -> bool:
    return operator_name(op) in _INDEXING


def operator_hazard(op: Any, args: Any, kwargs: Any) -> HazardKind | None:
    """torch's tags, corrected where the arguments decide."""
    name = operator_name(op)
    if name in _INDEXING:
        masked = any(isinstance(i, Tensor) and i.dtype in (torch.bool, torch.uint8) for i in args[1])
        return "data_dependent_shape" if masked else None
    if name == "repeat_interleave" and kwargs.get("output_size") is not None:
        return None
    if name in _UNTAGGED_SHAPES or torch.Tag.dynamic_output_shape in op.tags:
        return "data_dependent_shape"
    return "host_read" if name in _HOST_READS or torch.Tag.data_dependent_output in op.tags else None


def read_without_operator(function: str, args: Any, kwargs: Any) -> list[Tensor]:
    """The arguments whose values torch takes straight from memory, unseen by a dispatch mode."""
    others = (*args[1:], *(value for key, value in kwargs.items() if key != "input"))
    return [value for value in others if isinstance(value, Tensor)] if function == "tensor_split" else []


def reads_only_on_a_cpu(function: str, args: Any, kwargs: Any) -> bool:
    """The CPU's kernel checks its input's range on the host, where a device's kernel would not."""
    return function == "one_hot" and (args[1] if len(args) > 1 else kwargs.get("num_classes", -1)) != -1
