"""The CPU as a device."""

import torch

from jumar.backends.cpu import CpuDefaults
from jumar.backends.cpu.group import join_group, link_over_gloo
from jumar.backends.cpu.launcher import CpuLauncher
from jumar.backends.cpu.native import Kernels
from jumar.backends.cpu.packed import PackedCpuOperators
from jumar.backends.cpu.pages import prefaulted
from jumar.backends.cpu.self_check import choose_build
from jumar.backends.cpu.tape import TapePool
from jumar.config.graphs import GraphSupport
from jumar.forks import after_fork
from jumar.host import chosen_threads, host_memory, threads_per_rank
from jumar.ops.backend import Backend, Memory
from jumar.ops.graph import GraphPool
from jumar.ops.group import Group, Rendezvous
from jumar.ops.link import Link
from jumar.ops.operators import Operators


class CpuBackend(CpuDefaults, Backend):
    device_type = "cpu"
    isolated = False
    shares_memory = True
    has_int8_cache = True
    cluster_resource = "CPU"

    def __init__(self, index: int = 0, sharing: int = 1) -> None:
        self.device = torch.device("cpu")
        self._sharing = sharing
        self._launcher = CpuLauncher(Kernels(choose_build(), threads_per_rank(sharing)))
        if sharing > 1:  # then this process is ours, and has only its share
            torch.set_num_threads(self._launcher.kernels.threads)
        # OpenMP would wait for ever for the threads that the parent has used.
        after_fork(self, lambda _: torch.set_num_threads(1))

    @classmethod
    def cluster_share(cls) -> int | None:
        return chosen_threads()

    def describe(self) -> str:
        return self._launcher.kernels.describe()

    def memory(self) -> Memory:
        total, free = host_memory()
        free += prefaulted.get().resident_bytes()
        return Memory(total // self._sharing, free // self._sharing)

    def operators(self, dtype: torch.dtype) -> Operators:
        return PackedCpuOperators(self._launcher)

    def join(self, rendezvous: Rendezvous) -> Group:
        return join_group(rendezvous, self._launcher)

    def link(self, rendezvous: Rendezvous) -> Link:
        return link_over_gloo(rendezvous)

    def profile(self, keep_measuring: bool) -> dict[str, float]:
        return self._launcher.kernels.profile(keep_measuring)

    def graph_support(self, only_own_operators: bool) -> GraphSupport:
        if only_own_operators:
            return GraphSupport(
                attention="any", max_default_sizes=1, skips_padding=True, warmups=0, verify_every_size=False
            )
        # Torch's operators compute padding too, so such a model needs several sizes. Under a dispatch mode,
        # as at capture, some of them choose other kernels, which round differently.
        return GraphSupport(
            attention="any", max_default_sizes=10, warmups=0, verify_every_size=False, tolerance=1e-4
        )

    def graph_pool(self) -> GraphPool:
        return TapePool(self._launcher)
