"""DeepSeek's mixture: experts chosen by a `RoutingRule`, beside shared ones that every row passes through."""

from torch import Tensor

from jumar.layers.base import LayerContext, Weights
from jumar.layers.linear import Linear
from jumar.layers.mlp import GatedMLP
from jumar.layers.moe import SparseMLP
from jumar.ops.types import RoutingRule


class Router(Linear):
    """Gives the logits, and loads the rule's bias if it is `corrected`."""

    def __init__(
        self, context: LayerContext, width: int, experts: int, rule: RoutingRule, corrected: bool
    ) -> None:
        super().__init__(context, width, experts)
        self.rule = rule
        self.corrected = corrected

    def load(self, weights: Weights, name: str) -> None:
        super().load(weights, name)
        if self.corrected:
            # In fp32 on every device: experts differ in it by less than one step of bfloat16.
            bias = weights.read(f"{name}.e_score_correction_bias", tuple(self.widths))
            self.rule = self.rule._replace(bias=bias.float().to(self.ops.device))


class GroupedSparseMLP(SparseMLP):
    gate: Router

    def __init__(
        self,
        context: LayerContext,
        width: int,
        intermediate_size: int,
        router: Router,
        shared: int,
        shared_bias: bool = False,
    ) -> None:
        rule = router.rule
        super().__init__(context, width, intermediate_size, router.widths[0], rule.top_k, rule.renormalize)
        self.gate = router
        # Each rank's part joins its routed experts' result, so that one sum over ranks serves both.
        self.shared_experts = (
            GatedMLP(context, width, shared * intermediate_size, shared_bias, summed=False)
            if shared
            else None
        )
        self.is_plain = not (rule.sigmoid or router.corrected or rule.num_groups > 1 or rule.scale != 1)
        """If so, `route` does, which every back end has fused."""

    def forward(self, x: Tensor) -> Tensor:
        if self.is_plain:
            routing = self.ops.route(self.gate(x), self.chosen, self.renormalize)
        else:
            routing = self.ops.route_in_groups(self.gate(x), self.gate.rule)
        return self.experts(x, routing, self.shared_experts(x) if self.shared_experts else None)
