"""The CPU's operators for recurrent layers. csrc/kernels/recurrent.cpp has the layout of their state."""

import torch
from torch import Tensor

from jumar.backends.cpu.compressed import CompressedCpuOperators
from jumar.backends.cpu.launcher import as_dense, as_norm, as_rows
from jumar.ops.batch import Batch
from jumar.ops.recurrent import L2_EPS, Convolution, DeltaRule, count_key_heads, slots_of


def _as_slots(state: Tensor, batch: Batch, rows: int) -> tuple[Tensor | int | None, ...]:
    if state.dtype != torch.float32 or not state.is_contiguous():
        raise ValueError("A recurrent layer's state must be contiguous fp32.")
    reads, writes = slots_of(batch)
    return (
        *(as_dense(batch.query_starts, len(reads) + 1, torch.int32), len(reads)),
        *(as_dense(reads, len(reads), torch.int32), as_dense(writes, rows, torch.int32), state, len(state)),
    )


class RecurrentCpuOperators(CompressedCpuOperators):
    def mul(self, x: Tensor, y: Tensor, sigmoid: bool = False) -> Tensor:
        (count, width), out = x.shape, self._empty(x.shape)
        factors = 1 if y.shape[1] == 1 else width
        self._launch(
            "mul", (count,), *as_rows(x, width), *as_rows(y, factors, count), factors, sigmoid, width, out
        )
        return out

    def take_columns(self, x: Tensor, index: Tensor) -> Tensor:
        (count, width), dense = x.shape, as_dense(index, len(index), torch.int32)
        out = self._empty((count, len(index)))
        self._launch("take_columns", (count,), *as_rows(x, width), width, dense, len(index), out)
        return out

    def causal_conv(self, x: Tensor, conv: Convolution, state: Tensor, batch: Batch) -> Tensor:
        taps, channels, out = state.shape[1] + 1, state.shape[2], self._empty(x.shape)
        self._launch(
            "causal_conv",
            x.shape[:1],
            *as_rows(x, channels),
            *_as_slots(state, batch, len(x)),
            *(as_dense(conv.weight, taps * channels), as_dense(conv.bias, channels), conv.silu),
            *(taps, channels, out),
        )
        return out

    def delta_rule(
        self, qkv: Tensor, z: Tensor, ba: Tensor, rule: DeltaRule, state: Tensor, batch: Batch
    ) -> Tensor:
        count, (heads, _, value_dim), out = len(qkv), state.shape[1:], self._empty(z.shape)
        self._launch(
            "delta_rule",
            (count,),
            *as_rows(qkv, qkv.shape[1]),
            *(*as_rows(z, heads * value_dim, count), *as_rows(ba, 2 * heads, count)),
            *_as_slots(state, batch, count),
            *(as_dense(rule.key_heads, heads, torch.int32), as_dense(rule.rate, heads)),
            *(as_dense(rule.dt_bias, heads), *as_norm(rule.norm, value_dim), L2_EPS),
            *(count_key_heads(qkv, state), *state.shape[1:], out),
        )
        return out
