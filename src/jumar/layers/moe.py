"""A mixture of experts. Every shape is fixed by the number of rows, and nothing is read on the host."""

from torch import Tensor, nn

from jumar.layers.base import Layer, LayerContext, Part, Weights
from jumar.layers.linear import Linear, as_share
from jumar.layers.matrices import Parts, load_matrices, matrix_bytes
from jumar.ops.types import ExpertWeights, Routing

# Checkpoints that keep all experts in two tensors, [experts, 2 * inner, width] and [experts, width, inner].
_STACKED_NAMES = (("input_linear.weight", "output_linear.weight"), ("gate_up_proj", "down_proj"))


class Experts(Layer):
    """Each rank holds a slice of every expert, or with expert parallelism some experts whole.

    Either way all ranks see all rows, and the sum of their results is the answer.
    """

    weight: ExpertWeights

    def __init__(self, context: LayerContext, count: int, width: int, intermediate_size: int) -> None:
        super().__init__(context)
        group, whole = context.group, context.expert_parallel
        self.experts = group.share(count, "experts") if whole else as_share(count)
        self.inner = (
            as_share(intermediate_size) if whole else group.share(intermediate_size, "channels of an expert")
        )
        self.width = as_share(width)

    def _separate(self, name: str) -> tuple[list[Parts], list[Parts]]:
        own, inner, width = self.experts.own, self.inner, self.width
        return (
            [
                [Part.of(f"{name}.{e}.{half}", inner, width.total) for half in ("gate_proj", "up_proj")]
                for e in own
            ],
            [[Part.of(f"{name}.{e}.down_proj", width, inner.total)] for e in own],
        )

    def _stacked(self, name: str, gate_up: str, down: str) -> tuple[list[Parts], list[Parts]]:
        (count, own), inner, width = self.experts, self.inner, self.width.total

        def part(tensor: str, shape: tuple[int, int], first: int, rows: range) -> Part:
            return Part(
                name, f"{name}.{tensor}", (count, *shape), range(first + rows.start, first + rows.stop)
            )

        first_rows = [[(2 * e + half) * inner.total for half in (0, 1)] for e in own]
        return (
            [
                [part(gate_up, (2 * inner.total, width), first, inner.own) for first in pair]
                for pair in first_rows
            ],
            [[part(down, (width, inner.total), e * width, range(width))] for e in own],
        )

    def weight_bytes(self, name: str) -> int:
        gate_up, down = self._separate(name)
        return matrix_bytes(self.context, gate_up, self.width) + matrix_bytes(self.context, down, self.inner)

    def load(self, weights: Weights, name: str) -> None:
        stacked = [names for names in _STACKED_NAMES if weights.has(f"{name}.{names[0]}")]
        gate_up, down = self._stacked(name, *stacked[0]) if stacked else self._separate(name)
        stacks = ExpertWeights(
            *load_matrices(self.context, weights, gate_up, self.width),
            *load_matrices(self.context, weights, down, self.inner),
            first=self.experts.own.start,
            total=self.experts.total,
        )
        self.weight = self.ops.finish_experts(stacks)
        for other in set(range(self.experts.total)).difference(self.experts.own):
            weights.discard_under(f"{name}.{other}.")

    def forward(self, x: Tensor, routing: Routing, extra: Tensor | None = None) -> Tensor:
        """`extra` is this rank's part of another term of the sum."""
        out = self.ops.experts(x, routing, self.weight)
        return self.context.group.all_reduce(out if extra is None else self.ops.add(out, extra))


class SparseMLP(nn.Module):
    def __init__(
        self,
        context: LayerContext,
        width: int,
        intermediate_size: int,
        experts: int,
        chosen: int,
        renormalize: bool,
    ) -> None:
        super().__init__()
        self.ops = context.ops
        self.chosen = chosen
        self.renormalize = renormalize
        self.gate = Linear(context, width, experts)
        self.experts = Experts(context, experts, width, intermediate_size)

    def values_per_row(self) -> int:
        """What one row holds at the block's peak: for each choice, its input, both products and the activation."""
        return self.chosen * (3 * len(self.experts.inner.own) + 2 * self.experts.width.total)

    def forward(self, x: Tensor) -> Tensor:
        return self.experts(x, self.ops.route(self.gate(x), self.chosen, self.renormalize))
