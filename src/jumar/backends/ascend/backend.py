"""An Ascend NPU as a device."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import torch_npu

from jumar.backends.accelerator import AcceleratorBackend
from jumar.backends.ascend import VISIBILITY_VARIABLE, errors
from jumar.backends.ascend.chips import ChipProperties, identify
from jumar.backends.ascend.graphs import AclPool, Tasks
from jumar.backends.ascend.operators import AscendOperators, Fallbacks
from jumar.backends.ascend.versions import require_working_version
from jumar.config.graphs import GraphSupport
from jumar.graph_reports import CaptureFailure
from jumar.ops.graph import GraphPool
from jumar.ops.group import Group, Rendezvous
from jumar.ops.link import Link
from jumar.ops.operators import Operators

_DRIVER_VERSION_FILE = Path("/usr/local/Ascend/driver/version.info")
_VARIABLES_THAT_DECIDE_CAPTURE = ("TASK_QUEUE_ENABLE", "PYTORCH_NPU_ALLOC_CONF")


def _reported_version(part: str) -> str | None:
    """A component's version, which older releases of torch_npu and of CANN cannot report."""
    with suppress(AttributeError, RuntimeError):
        return torch_npu.utils.get_cann_version(part)
    return None


def _driver_version() -> str | None:
    if version := _reported_version("DRIVER"):
        return version
    with suppress(OSError):
        for line in _DRIVER_VERSION_FILE.read_text(errors="replace").splitlines():
            if line.startswith("Version="):
                return line.removeprefix("Version=")
    return None


class AscendBackend(ChipProperties, AcceleratorBackend):
    collectives = "hccl"
    visibility_variable = VISIBILITY_VARIABLE
    cluster_resource = "NPU"
    cluster_variables = ("HCCL_", "TASK_QUEUE_ENABLE")

    def __init__(self, index: int = 0, sharing: int = 1) -> None:
        AcceleratorBackend.__init__(self, index, sharing)
        self.ranks = 1
        self._name = self.runtime.get_device_name(self.device.index)
        self.chip = identify(self.runtime.get_soc_version(), self._name)
        require_working_version(self.chip)
        self.runtime.set_compile_mode(jit_compile=False)  # what is compiled on the fly cannot be captured
        self._tasks = Tasks()
        self._fallbacks = Fallbacks(aloud=index == 0)
        self._operators: AscendOperators | None = None

    @classmethod
    def load_runtime(cls) -> Any:
        return torch_npu.npu

    @classmethod
    def fingerprint(cls) -> str:
        parts = [
            f"driver {_driver_version() or 'of unknown version'}",
            f"CANN {_reported_version('CANN') or 'of unknown version'}",
            f"torch_npu {torch_npu.__version__}",
            *(f"{name}={os.environ[name]}" for name in _VARIABLES_THAT_DECIDE_CAPTURE if name in os.environ),
        ]
        return f"{torch_npu.npu.get_device_name(0)} ({', '.join(parts)})"

    def describe(self) -> str:
        return f"npu ({self._name}, {self.chip.name})"

    def operators(self, dtype: torch.dtype) -> Operators:
        self.require_dtype(dtype, "dtype")
        self.runtime.config.allow_internal_format = True  # for tiled weights
        self._operators = AscendOperators(self.device, dtype, self.chip, self._tasks, self._fallbacks)
        return self._operators

    def join(self, rendezvous: Rendezvous) -> Group:
        self.ranks = max(self.ranks, rendezvous.size)
        return super().join(rendezvous)

    def link(self, rendezvous: Rendezvous) -> Link:
        self.linked = True
        return super().link(rendezvous)

    def _meet(self, rendezvous: Rendezvous) -> Any:
        # torch_npu takes each of our groups for the whole job's, and would put all of that table's ranks in it.
        os.environ.pop("RANK_TABLE_FILE", None)
        return super()._meet(rendezvous)

    def graph_support(self, only_own_operators: bool) -> GraphSupport:
        if self._operators and self._operators.attends_in_plain_torch:
            self.captures_attention = False
        return super().graph_support(only_own_operators)

    def graph_pool(self) -> GraphPool:
        return AclPool(self._tasks)

    def is_out_of_memory(self, error: Exception) -> bool:
        return super().is_out_of_memory(error) or errors.is_out_of_memory(error)

    @classmethod
    def recognize(cls, error: Exception) -> CaptureFailure | None:
        return errors.diagnose(error)
