"""The CPU's operators for packed matrices."""

from torch import Tensor

from jumar.backends.cpu.operators import CpuOperators
from jumar.ops.operators import Operators
from jumar.ops.packed import MixedMatrix, PackedMatrix, PackedOperators
from jumar.ops.types import ExpertWeights, Routing


class PackedCpuOperators(PackedOperators, CpuOperators):
    def experts(self, x: Tensor, routing: Routing, stacks: ExpertWeights) -> Tensor:
        if any(isinstance(stack, PackedMatrix | MixedMatrix) for stack in (stacks.gate_up, stacks.down)):
            return Operators.experts(self, x, routing, stacks)
        return super().experts(x, routing, stacks)
