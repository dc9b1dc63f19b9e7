"""NZ, which keeps a tensor's logical shape. Here it is a mark on the storage, which operators check."""

import warnings

import torch

from tests.support.standin.registry import ND, NZ, format_of, new, operator, require
from tests.support.standin.runtime import runtime


def _in_format(tensor, acl_format):
    require(acl_format in (ND, NZ), "the stand-in knows the formats 2 and 29")
    if acl_format == NZ and not runtime.allow_internal_format:
        warnings.warn("allow_internal_format is False, so the tensor has the base format.", stacklevel=2)
    elif acl_format == NZ:
        require(tensor.dim() >= 2, "NZ needs two axes")
        tensor.untyped_storage().nz_shape = tensor.shape
    return tensor


@operator("npu_format_cast(Tensor self, int acl_format) -> Tensor")
def format_cast(x, acl_format):
    require(x.device.type == "npu", "the tensor must be on the device")
    if format_of(x) == acl_format:
        return x
    if runtime.capturing:
        runtime.refuse_aclop("TransData")
    return _in_format(new(x.shape, x.dtype).copy_(x), acl_format)


@operator(
    "empty_with_format(int[] size, *, ScalarType? dtype=None, Device? device=None, int acl_format=2) -> Tensor"
)
def empty_with_format(size, dtype, device, acl_format):
    require(device is not None and device.type == "npu", "the device must be an NPU")
    tensor = new(size, dtype or torch.float32)
    tensor.view(-1).view(torch.uint8).fill_(0xFF)  # memory that nobody has written holds NaN
    return _in_format(tensor, acl_format)


@operator("get_npu_format(Tensor self) -> int")
def get_npu_format(x):
    return format_of(x)
