"""A mixture of experts. Every shape is fixed by the number of rows, and nothing is read on the host."""

from torch import Tensor, nn

from jumar.layers.base import Layer, LayerContext, Part, Weights
from jumar.layers.linear import Linear, as_share
from jumar.layers.matrices import Parts, load_matrices, matrix_bytes
from jumar.layers.mlp import GatedMLP
from jumar.ops.types import ExpertWeights, Routing, RoutingRule

# Checkpoints that keep all experts in two tensors, [experts, 2 * inner, hidden_size] and [experts, hidden_size, inner].
_STACKED_NAMES = (("input_linear.weight", "output_linear.weight"), ("gate_up_proj", "down_proj"))


class Experts(Layer):
    """Each rank holds a slice of every expert, or with expert parallelism some experts whole.

    Either way all ranks see all rows, and the sum of their results is the answer.
    """

    weight: ExpertWeights

    def __init__(
        self, context: LayerContext, num_experts: int, hidden_size: int, intermediate_size: int
    ) -> None:
        super().__init__(context)
        group, whole = context.group, context.expert_parallel
        self.experts = group.share(num_experts, "experts") if whole else as_share(num_experts)
        self.intermediate = (
            as_share(intermediate_size) if whole else group.share(intermediate_size, "channels of an expert")
        )
        self.hidden = as_share(hidden_size)

    def _separate(self, name: str) -> tuple[list[Parts], list[Parts]]:
        own, inner, hidden_size = self.experts.own, self.intermediate, self.hidden
        return (
            [
                [Part.of(f"{name}.{e}.{half}", inner, hidden_size.total) for half in ("gate_proj", "up_proj")]
                for e in own
            ],
            [[Part.of(f"{name}.{e}.down_proj", hidden_size, inner.total)] for e in own],
        )

    def _stacked(self, name: str, gate_up: str, down: str) -> tuple[list[Parts], list[Parts]]:
        (num_experts, own), inner, hidden_size = self.experts, self.intermediate, self.hidden.total

        def part(tensor: str, shape: tuple[int, int], first: int, rows: range) -> Part:
            return Part(
                name, f"{name}.{tensor}", (num_experts, *shape), range(first + rows.start, first + rows.stop)
            )

        first_rows = [[(2 * e + half) * inner.total for half in (0, 1)] for e in own]
        return (
            [
                [part(gate_up, (2 * inner.total, hidden_size), first, inner.own) for first in pair]
                for pair in first_rows
            ],
            [[part(down, (hidden_size, inner.total), e * hidden_size, range(hidden_size))] for e in own],
        )

    def weight_bytes(self, name: str) -> int:
        gate_up, down = self._separate(name)
        return matrix_bytes(self.context, gate_up, self.hidden) + matrix_bytes(
            self.context, down, self.intermediate
        )

    def load(self, weights: Weights, name: str) -> None:
        stacked = [names for names in _STACKED_NAMES if weights.has(f"{name}.{names[0]}")]
        gate_up, down = self._stacked(name, *stacked[0]) if stacked else self._separate(name)
        stacks = ExpertWeights(
            *load_matrices(self.context, weights, gate_up, self.hidden),
            *load_matrices(self.context, weights, down, self.intermediate),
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
        hidden_size: int,
        intermediate_size: int,
        experts: int,
        top_k: int,
        renormalize: bool,
    ) -> None:
        super().__init__()
        self.ops = context.ops
        self.top_k = top_k
        self.renormalize = renormalize
        self.gate = Linear(context, hidden_size, experts)
        self.experts = Experts(context, experts, hidden_size, intermediate_size)

    def values_per_row(self) -> int:
        """What one row holds at the block's peak: for each choice, its input, both products and the activation."""
        return self.top_k * (3 * len(self.experts.intermediate.own) + 2 * self.experts.hidden.total)

    def forward(self, x: Tensor) -> Tensor:
        return self.experts(x, self.ops.route(self.gate(x), self.top_k, self.renormalize))


class MoEGate(Linear):
    """Gives the logits, and loads the rule's bias if it is `corrected`."""

    def __init__(
        self, context: LayerContext, hidden_size: int, experts: int, rule: RoutingRule, corrected: bool
    ) -> None:
        super().__init__(context, hidden_size, experts)
        self.rule = rule
        self.corrected = corrected

    def load(self, weights: Weights, name: str) -> None:
        super().load(weights, name)
        if self.corrected:
            # In fp32 on every device: experts differ in it by less than one step of bfloat16.
            bias = weights.read(f"{name}.e_score_correction_bias", tuple(self.output_sizes))
            self.rule = self.rule._replace(bias=bias.float().to(self.ops.device))


class GroupedSparseMLP(SparseMLP):
    gate: MoEGate

    def __init__(
        self,
        context: LayerContext,
        hidden_size: int,
        intermediate_size: int,
        router: MoEGate,
        shared: int,
        shared_bias: bool = False,
    ) -> None:
        rule = router.rule
        super().__init__(
            context, hidden_size, intermediate_size, router.output_sizes[0], rule.top_k, rule.renormalize
        )
        self.gate = router
        # Each rank's part joins its routed experts' result, so that one sum over ranks serves both.
        self.shared_experts = (
            GatedMLP(context, hidden_size, shared * intermediate_size, shared_bias, reduce_results=False)
            if shared
            else None
        )
        self.is_plain = not (rule.sigmoid or router.corrected or rule.num_groups > 1 or rule.scale != 1)
        """If so, `route` does, which every back end has fused."""

    def forward(self, x: Tensor) -> Tensor:
        if self.is_plain:
            routing = self.ops.route(self.gate(x), self.top_k, self.renormalize)
        else:
            routing = self.ops.route_in_groups(self.gate(x), self.gate.rule)
        return self.experts(x, routing, self.shared_experts(x) if self.shared_experts else None)
