"""The launches that only latent attention needs."""

import torch
from torch import Tensor

from jumar.backends.cpu.arguments import STORAGE_CODES, as_dense, as_heads, as_rows
from jumar.backends.cpu.launcher import Launcher
from jumar.ops.types import KVCache, Latent, Matrix


def linear_by_head(launcher: Launcher, x: Tensor, stack: Matrix, bias: Tensor | None) -> Tensor:
    data, columns, depth, _ = stack
    count, heads = len(x), len(data)
    out = launcher.empty((count, heads, columns))
    inputs = *as_heads(x, count, heads, depth), heads, data, as_dense(bias, heads * columns)
    launcher.launch("linear_by_head", (count,), *inputs, columns, depth, out, STORAGE_CODES[data.dtype])
    return out


def rotate_and_cache(
    launcher: Launcher,
    query: Latent,
    key: Latent,
    angles: Tensor,
    interleaved: bool,
    cache: KVCache,
    slots: Tensor,
) -> Tensor:
    (data,), spec, num_blocks, block_size = cache
    if not spec.latent or spec.num_kv_heads != 1:
        raise ValueError(f"{spec} is not a latent cache of one head.")
    count, heads, _ = query.nope.shape
    rank, turning = spec.v_head_dim, spec.head_dim - spec.v_head_dim
    out = launcher.empty((count, heads * spec.head_dim))
    launcher.launch(
        "rotate_and_cache_latent",
        (count,),
        *(as_dense(query.nope, count * heads * rank), *as_heads(query.rope, count, heads, turning)),
        *(*as_rows(key.nope, rank, count), *as_rows(key.rope, turning, count)),
        *(as_dense(angles, count * turning), turning // 2, interleaved, as_dense(slots, count, torch.int32)),
        *(data, STORAGE_CODES[data.dtype], num_blocks * block_size, heads, rank, out),
    )
    return out
