"""Our layers, called as the modules of transformers that they replace."""

from torch import Tensor, nn

from jumar.layers import Embedding, GatedMLP, Linear, OutputHead, RMSNorm, Weights
from jumar.layers.moe import Experts
from jumar.ops.operators import Operators
from jumar.ops.types import Routing


def _rows(x: Tensor, ops: Operators) -> Tensor:
    """Models raise some inputs to fp32, a router's for one."""
    return x.reshape(-1, x.shape[-1]).to(ops.activation_dtype)


def _shaped_as(x: Tensor, rows: Tensor) -> Tensor:
    return rows.view(*x.shape[:-1], rows.shape[-1]).to(x.dtype)


class LinearAdapter(Linear):
    def forward(self, x: Tensor) -> Tensor:
        return _shaped_as(x, super().forward(_rows(x, self.ops)))


class HeadAdapter(LinearAdapter, OutputHead):
    pass


class TiedHead(nn.Module):
    def __init__(self, embedding: Embedding) -> None:
        super().__init__()
        self.ops = embedding.ops
        self.project = embedding.project  # the embedding itself would become a submodule twice over

    def forward(self, x: Tensor) -> Tensor:
        return _shaped_as(x, self.project(_rows(x, self.ops)))


class EmbeddingAdapter(Embedding):
    gain = 1.0

    def forward(self, ids: Tensor) -> Tensor:
        rows = super().forward(ids)
        return rows if self.gain == 1 else self.ops.scale(rows, self.gain)


class NormAdapter(RMSNorm):
    offset = 0.0
    """Added to the stored weight, as Gemma does."""

    def load(self, weights: Weights, name: str) -> None:
        super().load(weights, name)
        self.norm = self.norm._replace(weight=self.norm.weight + self.offset)

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        return _shaped_as(x, self.ops.rms_norm(_rows(x, self.ops), self.norm))


class MLPAdapter(GatedMLP):
    def forward(self, x: Tensor) -> Tensor:
        return _shaped_as(x, super().forward(_rows(x, self.ops)))


class ExpertsAdapter(Experts):
    def forward(self, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:  # type: ignore[override]
        routing = Routing(weights.float().contiguous(), chosen.int().contiguous())
        return _shaped_as(x, super().forward(_rows(x, self.ops), routing))
