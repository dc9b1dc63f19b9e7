"""Mixture-of-experts blocks. Every shape is fixed by the number of rows, and nothing is read on the host."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from jumar.layers.base import Layer, LayerContext
from jumar.layers.linear import Linear, as_share, block_rows
from jumar.layers.matrices import Stack, load_matrices, matrix_bytes
from jumar.layers.mlp import GatedMLP
from jumar.ops.group import Share
from jumar.ops.types import SILU, Activation, ExpertWeights, Routing, RoutingRule
from jumar.quantization.shards import Shard, Weights
from jumar.quantization.transposed import TransposedStacks

# Checkpoints that keep all experts in [experts, 2 * intermediate, hidden] and [experts, hidden, intermediate].
_STACKED_NAMES = (("input_linear.weight", "output_linear.weight"), ("gate_up_proj", "down_proj"))


class Experts(Layer):
    """A layer's routed experts. Each rank holds a slice of all, or with expert parallelism some whole.

    Either way all ranks see all rows, and the sum of their results is the answer.
    """

    weight: ExpertWeights
    projections = "gate_proj", "up_proj", "down_proj"
    """What checkpoints call an expert's matrices."""

    def __init__(
        self,
        context: LayerContext,
        num_experts: int,
        hidden_size: int,
        intermediate_size: int,
        activation: Activation = SILU,
        bias: bool = False,
    ) -> None:
        """`activation.interleaved` says how a stack in the checkpoint orders its gates and values."""
        super().__init__(context)
        self.activation = activation
        self.has_bias = bias
        group, whole = context.group, context.expert_parallel
        self.experts = group.share(num_experts, "experts") if whole else as_share(num_experts)
        self.intermediate = (
            as_share(intermediate_size) if whole else group.share(intermediate_size, "channels of an expert")
        )
        self.hidden = as_share(hidden_size)

    def _separate(self, name: str) -> tuple[Stack, Stack]:
        """The gate-and-up and the down shards, where each expert has tensors of its own."""
        intermediate, hidden, (*halves, down) = self.intermediate, self.hidden, self.projections
        experts = [f"{name}.{expert}" for expert in self.experts.own]
        return (
            [[Shard.of(f"{e}.{half}", intermediate, hidden.total) for half in halves] for e in experts],
            [[Shard.of(f"{e}.{down}", hidden, intermediate.total)] for e in experts],
        )

    def _stacked(self, name: str, gate_up: str, down: str) -> tuple[Stack, Stack]:
        """The same, where two tensors hold all experts."""

        def shards(tensor: str, fused: int, rows: Share, columns: Share) -> Stack:
            tensor, shape = f"{name}.{tensor}", (self.experts.total, fused * rows.total, columns.total)
            return [
                [Shard(name, tensor, shape, block_rows(rows, fused * expert + part)) for part in range(fused)]
                for expert in self.experts.own
            ]

        intermediate, hidden = self.intermediate, self.hidden
        fused, rows = (1, self._pairs()) if self.activation.interleaved else (2, intermediate)
        return shards(gate_up, fused, rows, hidden), shards(down, 1, hidden, intermediate)

    def _pairs(self) -> Share:
        """This rank's rows where each gate is followed by its value."""
        total, own = self.intermediate
        return Share(2 * total, range(2 * own.start, 2 * own.stop))

    def _stacked_bias(self, weights: Weights, stack: Stack) -> Tensor:
        whole = weights.read(f"{stack[0][0].tensor}_bias", stack[0][0].shape[:2]).flatten()
        own = [torch.cat([shard.select(whole) for shard in fused]) for fused in stack]
        return self.context.vector(torch.stack(own))

    def _are_transposed(self, weights: Weights, name: str, stacks: tuple[str, str]) -> bool:
        """Whether inputs come before outputs, as Qwen3-VL has them. One stack may be square, but never both."""
        experts, hidden, intermediate = self.experts.total, self.hidden.total, self.intermediate.total
        shapes = [weights.layout(f"{name}.{stack}")[1] for stack in stacks if weights.has(f"{name}.{stack}")]
        return shapes == [(experts, hidden, 2 * intermediate), (experts, intermediate, hidden)]

    def weight_bytes(self, name: str) -> int:
        context, (gate_up, down) = self.context, self._separate(name)
        return matrix_bytes(context, gate_up, self.hidden) + matrix_bytes(context, down, self.intermediate)

    def load(self, weights: Weights, name: str) -> None:
        format = self.context.weight_format
        stacked = [names for names in _STACKED_NAMES if format.has_matrix(weights, f"{name}.{names[0]}")]
        gate_up, down = self._stacked(name, *stacked[0]) if stacked else self._separate(name)
        if stacked and self._are_transposed(weights, name, stacked[0]):
            weights = TransposedStacks(weights)
        own_biases = self.has_bias and not stacked
        stacks = ExpertWeights(
            *load_matrices(self.context, weights, gate_up, self.hidden, own_biases),
            *load_matrices(self.context, weights, down, self.intermediate, own_biases),
            first=self.experts.own.start,
            total=self.experts.total,
            activation=self.activation if stacked else self.activation._replace(interleaved=False),
        )
        if self.has_bias and stacked:
            gate_up_bias, down_bias = (self._stacked_bias(weights, stack) for stack in (gate_up, down))
            is_first = self.intermediate.own.start == 0  # the sum over ranks must count it once
            stacks = stacks._replace(gate_up_bias=gate_up_bias, down_bias=down_bias if is_first else None)
        self.weight = self.ops.finish_experts(stacks)
        for other in set(range(self.experts.total)).difference(self.experts.own):
            weights.discard_under(f"{name}.{other}.")

    def forward(self, x: Tensor, routing: Routing, extra: Tensor | None = None) -> Tensor:
        """The experts' weighted sum over all ranks. `extra` is this rank's part of another term of it."""
        out = self.ops.experts(x, routing, self.weight)
        return self.context.group.all_reduce(out if extra is None else self.ops.add(out, extra))


class Router(Linear):
    """Computes the routing logits. It is tiny and its near ties choose the experts, so its inputs are not rounded."""

    def __init__(self, context: LayerContext, hidden_size: int, num_experts: int, bias: bool = False) -> None:
        wide = context.ops.activation_dtype
        if context.ops.input_dtype(context.dtype) != wide:
            context = replace(context, dtype=wide)
        super().__init__(context, hidden_size, num_experts, bias)


class SparseMLP(nn.Module):
    """Sends each row to the `top_k` experts that a softmax over the gate's logits prefers."""

    def __init__(
        self,
        context: LayerContext,
        hidden_size: int,
        intermediate_size: int,
        num_experts: int,
        top_k: int,
        renormalize: bool,
        activation: Activation = SILU,
        bias: bool = False,
    ) -> None:
        super().__init__()
        self.ops = context.ops
        self.top_k = top_k
        self.renormalize = renormalize
        self.gate = Router(context, hidden_size, num_experts, bias)
        self.experts = Experts(context, num_experts, hidden_size, intermediate_size, activation, bias)

    def values_per_row(self) -> int:
        """What one row holds at the block's peak: for each choice, its input, both products and the activation."""
        return self.top_k * (3 * len(self.experts.intermediate.own) + 2 * self.experts.hidden.total)

    def forward(self, x: Tensor) -> Tensor:
        return self.experts(x, self.ops.route(self.gate(x), self.top_k, self.renormalize))


class SharedExpertMLP(SparseMLP):
    """Qwen's block: routed experts beside a shared one, whose result is multiplied by a sigmoid gate."""

    def __init__(
        self,
        context: LayerContext,
        hidden_size: int,
        intermediate_size: int,
        num_experts: int,
        top_k: int,
        renormalize: bool,
        shared_size: int,
    ) -> None:
        super().__init__(context, hidden_size, intermediate_size, num_experts, top_k, renormalize)
        self.shared_expert = GatedMLP(context, hidden_size, shared_size, reduce_results=False)
        self.shared_expert_gate = Linear(
            context.with_format(context.weight_format.unconverted()), hidden_size, 1
        )

    def forward(self, x: Tensor) -> Tensor:
        shared = self.ops.mul(self.shared_expert(x), self.shared_expert_gate(x), sigmoid=True)
        return self.experts(x, self.ops.route(self.gate(x), self.top_k, self.renormalize), shared)


class MoEGate(Router):
    """A router with a `RoutingRule`. If `corrected`, it also loads the bias of its rule."""

    def __init__(
        self, context: LayerContext, hidden_size: int, num_experts: int, rule: RoutingRule, corrected: bool
    ) -> None:
        super().__init__(context, hidden_size, num_experts)
        self.rule = rule
        self.corrected = corrected

    def load(self, weights: Weights, name: str) -> None:
        super().load(weights, name)
        if self.corrected:
            # In fp32 on every device: experts differ in it by less than one step of bfloat16.
            bias = weights.read(f"{name}.e_score_correction_bias", tuple(self.output_sizes))
            self.rule = self.rule._replace(bias=bias.float().to(self.ops.device))


class GroupedSparseMLP(SparseMLP):
    """DeepSeek's block: experts chosen by a `RoutingRule`, beside shared ones that every row passes through."""

    gate: MoEGate

    def __init__(
        self,
        context: LayerContext,
        hidden_size: int,
        intermediate_size: int,
        gate: MoEGate,
        num_shared: int,
        shared_bias: bool = False,
    ) -> None:
        rule = gate.rule
        super().__init__(
            context, hidden_size, intermediate_size, gate.output_sizes[0], rule.top_k, rule.renormalize
        )
        self.gate = gate
        # Each rank's part joins its routed experts' result, so that one sum over ranks serves both.
        self.shared_experts = (
            GatedMLP(context, hidden_size, num_shared * intermediate_size, shared_bias, reduce_results=False)
            if num_shared
            else None
        )
        self.is_plain = not (rule.sigmoid or gate.corrected or rule.num_groups > 1 or rule.scale != 1)
        """Whether the rule is a plain softmax and top-k, which every back end has fused as `route`."""

    def forward(self, x: Tensor) -> Tensor:
        if self.is_plain:
            routing = self.ops.route(self.gate(x), self.top_k, self.renormalize)
        else:
            routing = self.ops.route_in_groups(self.gate(x), self.gate.rule)
        return self.experts(x, routing, self.shared_experts(x) if self.shared_experts else None)
