"""The CPU with the reference operators, which is where a new device's back end starts."""

import torch

from jumar.backends.cpu.backend import CpuBackend
from jumar.config.graphs import GraphSupport
from jumar.ops.operators import Operators


class PlainTorchBackend(CpuBackend):
    default_cache_limit = 256 << 20

    def describe(self) -> str:
        return "cpu (plain torch)"

    def operators(self, dtype: torch.dtype) -> Operators:
        return Operators(self.device)

    def graph_support(self, only_own_operators: bool) -> GraphSupport:
        # The reference attention takes its lengths from the host, so it must run between graphs.
        return GraphSupport(attention="none", max_default_sizes=4, verify_every_size=False, tolerance=1e-4)
