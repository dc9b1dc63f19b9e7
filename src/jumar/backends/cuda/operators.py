"""The operators as Triton kernels.

Those not here are torch's own, on the device: cuBLAS for products in floats, and the row gathers.
Weights and the KV cache keep the reference's layout.
"""

import torch
from torch import Tensor

from jumar.backends.cuda.kernels import (
    attention,
    experts,
    linear,
    penalties,
    recurrent,
    rotary,
    rowwise,
    sampling,
)
from jumar.backends.cuda.kernels.launcher import Launcher, as_rows
from jumar.ops.batch import Batch
from jumar.ops.packed import MixedMatrix, PackedMatrix, PackedOperators
from jumar.ops.recurrent import Convolution, DeltaRule
from jumar.ops.types import (
    SILU,
    Activation,
    AttentionSpec,
    ExpertWeights,
    KVCache,
    Matrix,
    Norm,
    PenaltyInputs,
    Routing,
    SamplingInputs,
    Scores,
)


class CudaOperators(PackedOperators):
    def __init__(
        self,
        device: torch.device,
        activation_dtype: torch.dtype = torch.float32,
        launcher: Launcher | None = None,
    ) -> None:
        super().__init__(device, activation_dtype)
        if launcher is None:
            gpu = torch.cuda.get_device_properties(device)
            launcher = Launcher(device, gpu.multi_processor_count, 10 * gpu.major + gpu.minor)
        self._launcher = launcher

    def embed(self, ids: Tensor, matrix: Matrix, first_id: int = 0) -> Tensor:
        if isinstance(matrix, PackedMatrix):
            return super().embed(ids, matrix, first_id)
        return rowwise.embed(self._launcher, ids, matrix, first_id, self.activation_dtype)

    def linear(self, x: Tensor, matrix: Matrix, bias: Tensor | None = None) -> Tensor:
        if matrix.scaling is None and not isinstance(matrix, PackedMatrix | MixedMatrix):
            return super().linear(x, matrix, bias)
        out = linear.linear(self._launcher, as_rows(x), matrix, bias)
        return out.view(*x.shape[:-1], matrix.out_features)

    def route(self, logits: Tensor, top_k: int, renormalize: bool) -> Routing:
        return experts.route(self._launcher, logits, top_k, renormalize)

    def experts(self, x: Tensor, routing: Routing, stacks: ExpertWeights) -> Tensor:
        return experts.experts(self._launcher, x, routing, stacks)

    def rms_norm(self, x: Tensor, norm: Norm) -> Tensor:
        return rowwise.rms_norm(self._launcher, x, None, norm)[0]

    def add_rms_norm(self, x: Tensor, residual: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
        return rowwise.rms_norm(self._launcher, x, residual, norm)

    def silu_mul(self, x: Tensor) -> Tensor:
        return rowwise.silu_mul(self._launcher, x)

    def act_mul(self, x: Tensor, activation: Activation) -> Tensor:
        return self.silu_mul(x) if activation == SILU else rowwise.act_mul(self._launcher, x, activation)

    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        return rowwise.soft_cap(self._launcher, x, cap)

    def rotary_angles(self, positions: Tensor, frequencies: Tensor, axes: Tensor, scale: float) -> Tensor:
        return rotary.angles(self._launcher, positions, frequencies, axes, scale)

    def rotate_and_cache(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        angles: Tensor,
        query_norm: Norm | None,
        key_norm: Norm | None,
        cache: KVCache,
        batch: Batch,
    ) -> Tensor:
        inputs, norms = (query, key, value), (query_norm, key_norm)
        return rotary.rotate_and_cache(self._launcher, inputs, angles, norms, cache, batch.slots)

    def rotate_query(self, query: Tensor, angles: Tensor, norm: Norm | None, head_dim: int) -> Tensor:
        return rotary.rotate_query(self._launcher, query, angles, norm, head_dim)

    def attention(self, query: Tensor, cache: KVCache, batch: Batch, options: AttentionSpec) -> Tensor:
        return attention.attention(self._launcher, query, cache, batch, options)

    def mul(self, x: Tensor, y: Tensor, sigmoid: bool = False) -> Tensor:
        return recurrent.mul(self._launcher, x, y, sigmoid)

    def causal_conv(self, x: Tensor, conv: Convolution, state: Tensor, batch: Batch) -> Tensor:
        return recurrent.causal_conv(self._launcher, x, conv, state, batch)

    def delta_rule(
        self, qkv: Tensor, z: Tensor, ba: Tensor, rule: DeltaRule, state: Tensor, batch: Batch
    ) -> Tensor:
        return recurrent.delta_rule(self._launcher, qkv, z, ba, rule, state, batch)

    def penalize(self, logits: Tensor, table: Tensor, inputs: PenaltyInputs) -> Tensor:
        return penalties.penalize(self._launcher, logits, table, inputs)

    def sample(self, logits: Tensor, inputs: SamplingInputs) -> Tensor:
        return sampling.sample(self._launcher, logits, inputs)

    def score(self, logits: Tensor, tokens: Tensor, k: int) -> Scores:
        return sampling.score(self._launcher, logits, tokens, k)
