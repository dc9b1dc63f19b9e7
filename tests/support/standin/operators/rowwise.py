"""Norms, rotary embeddings and the activation."""

import torch

from tests.support.standin.registry import (
    FLOATS,
    HALVES,
    atb_operator,
    compute,
    expect,
    fault_unless,
    new,
    operator,
    require,
)
from tests.support.standin.runtime import runtime


def _check_norm(x, gamma):
    expect("x", x, FLOATS)
    expect("gamma", gamma, x.dtype, x.shape[-1])
    require(not runtime.is_310p or x.shape[-1] * x.element_size() >= 32, "a row needs 32 bytes on a 310P")
    return new(x.shape, x.dtype), new((*x.shape[:-1], 1), torch.float32)


def _normalize(x, gamma, epsilon):
    rstd = 1 / (x.float().square().mean(-1, keepdim=True) + epsilon).sqrt()
    return x.float() * rstd * gamma.float(), rstd


@operator("npu_rms_norm(Tensor self, Tensor gamma, float epsilon=1e-06) -> (Tensor, Tensor)")
def rms_norm(x, gamma, epsilon):
    return compute(_normalize, (x, gamma, epsilon), *_check_norm(x, gamma))


@operator(
    "npu_add_rms_norm(Tensor x1, Tensor x2, Tensor gamma, float epsilon=1e-06) -> (Tensor, Tensor, Tensor)"
)
def add_rms_norm(x1, x2, gamma, epsilon):
    def kernel(x1, x2, gamma):
        y, rstd = _normalize(x1 + x2, gamma, epsilon)
        return y, rstd * torch.nan if runtime.is_310p else rstd, x1 + x2

    expect("x2", x2, x1.dtype, *x1.shape)
    return compute(kernel, (x1, x2, gamma), *_check_norm(x1, gamma), new(x1.shape, x1.dtype))


def _rotate(x, cos, sin, mode="half"):
    x = x.float()
    if mode == "half":
        first, second = x.chunk(2, -1)
        turned = torch.cat([-second, first], -1)
    else:
        turned = torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)
    return x * cos.float() + turned * sin.float()


@operator(
    "npu_apply_rotary_pos_emb(Tensor query, Tensor key, Tensor cos, Tensor sin, str layout='BSND', "
    "str rotary_mode='half') -> (Tensor, Tensor)"
)
def apply_rotary_pos_emb(query, key, cos, sin, layout, rotary_mode):
    require((layout, rotary_mode) == ("BSND", "half"), "only BSND and the half mode are documented")
    expect("query", query, FLOATS, None, None, None, None)
    batch, tokens, _, width = query.shape
    require(width in (64, 128), "the head size must be 64 or 128")
    expect("key", key, query.dtype, batch, tokens, None, width)
    held, element = (4 if query.dtype != torch.float16 else 2), query.element_size()
    needed = (query.shape[2] + key.shape[2]) * 128 * held * 5 + 128 * element * 4 + 1024 * (held != element)
    require(needed <= (256 if runtime.is_310p else 192) << 10, "a row's heads must fit the on-chip buffer")
    expect("cos", cos, query.dtype, batch, tokens, 1, width)
    expect("sin", sin, query.dtype, batch, tokens, 1, width)
    return compute(lambda q, k, *t: (_rotate(q, *t), _rotate(k, *t)), (query, key, cos, sin), query, key)


@operator("npu_rotary_mul(Tensor self, Tensor r1, Tensor r2, str rotary_mode='half') -> Tensor")
def rotary_mul(x, cos, sin, rotary_mode):
    expect("x", x, FLOATS)
    require(rotary_mode in ("half", "interleave"), "the mode must be half or interleave")
    require(x.dim() in (3, 4) and x.shape[-1] % 2 == 0 and x.shape[-1] < 896, "D must be even and below 896")
    if runtime.is_310p:
        require(runtime.jit_compile and x.shape[3:] == (128,), "a 310P needs JIT mode, four axes and D = 128")
    expect("r1", cos, x.dtype, *x.shape[:-2], 1, x.shape[-1])
    expect("r2", sin, x.dtype, *cos.shape)
    return compute(_rotate, (x, cos, sin, rotary_mode), new(x.shape, x.dtype))


@atb_operator(
    "_npu_rotary_embedding(Tensor positions, Tensor(a!) query, Tensor(b!) key, int head_size, "
    "Tensor cos_sin_cache, bool is_neox_style) -> ()"
)
def rotary_embedding(positions, query, key, head_size, cos_sin_cache, is_neox_style):
    def kernel(positions, query, key, table):
        fault_unless(0 <= positions.min() <= positions.max() < len(table), "A position is out of range.")
        halves = table[positions.long(), None].chunk(2, -1)
        cos, sin = (h.repeat(1, 1, 2) if is_neox_style else h.repeat_interleave(2, -1) for h in halves)
        mode = "half" if is_neox_style else "interleave"
        return tuple(_rotate(x.unflatten(1, (-1, head_size)), cos, sin, mode) for x in (query, key))

    expect("positions", positions, (torch.int32, torch.int64), None)
    expect("cos_sin_cache", cos_sin_cache, HALVES, None, head_size)
    for name, x in (("query", query), ("key", key)):
        expect(name, x, cos_sin_cache.dtype, len(positions), None)
        require(x.is_contiguous() and x.shape[1] % head_size == 0, f"{name} must be whole heads, contiguous")
    compute(kernel, (positions, query, key, cos_sin_cache), query, key)


@operator("npu_swiglu(Tensor self, int dim=-1) -> Tensor")
def swiglu(x, dim):
    def kernel(x):
        gate, up = x.float().chunk(2, dim)
        return gate * gate.sigmoid() * up

    expect("x", x, FLOATS)
    unit = 32 if runtime.is_310p else 2
    require(x.shape[dim] % unit == 0, f"the width must be a multiple of {unit}")
    return compute(kernel, (x,), new(x.chunk(2, dim)[0].shape, x.dtype))
