"""ACL graphs, and the attention calls in them whose lengths come from the host."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch_npu
from torch import Tensor

from jumar.backends.accelerator import DevicePool, DeviceRun
from jumar.ops.batch import Batch


class Task(NamedTuple):
    """One captured call, which each step makes again to hand the driver new lengths."""

    launch: Callable[..., object]
    """Takes the lengths, then `tensors`."""
    tensors: tuple[Tensor, ...]
    """Its arguments in the pool's memory."""
    handle: Any
    updated: Any
    """The event that a replay waits for before it runs this call."""


class Tasks:
    """Where the operators leave their updatable calls for the run that is being captured."""

    def __init__(self) -> None:
        self.recorded: list[Task] | None = None
        self.workspaces: dict[Hashable, Tensor] = {}
        """A run's calls follow one another, so those of one shape share theirs."""

    def record(self, launch: Callable[..., object], lengths: list[int], *tensors: Tensor) -> None:
        assert self.recorded is not None
        npu = torch_npu.npu
        stream, updated = npu.current_stream(), npu.ExternalEvent()
        updated.wait(stream)
        updated.reset(stream)
        npu.graph_task_group_begin(stream)
        try:
            launch(lengths, *tensors)
        finally:
            handle = npu.graph_task_group_end(stream)
        self.recorded.append(Task(launch, tensors, handle, updated))


class UpdatedRun(DeviceRun):
    """A replay waits at each task for its update, so the one is never launched without the other."""

    def __init__(self, run: DeviceRun, tasks: list[Task], stream: Any) -> None:
        super().__init__(run.graph, run)
        self._tasks = tasks
        self._stream = stream
        self._finished = torch_npu.npu.Event()

    def refresh(self, batch: Batch) -> None:
        self._lengths = batch.host.lengths

    def replay(self) -> None:
        npu, lengths = torch_npu.npu, self._lengths
        # The step before may still be running this graph. An update now would give its later layers our
        # lengths, and it would use up the events that are meant for us.
        self._finished.synchronize()
        # The graph goes first, so that each layer runs while the next one is being updated.
        self.graph.replay()
        with npu.stream(self._stream):
            for task in self._tasks:
                npu.graph_task_update_begin(self._stream, task.handle)
                task.launch(lengths, *task.tensors)
                npu.graph_task_update_end(self._stream)
                task.updated.record(self._stream)
        self._finished.record()


class AclPool(DevicePool):
    def __init__(self, tasks: Tasks) -> None:
        super().__init__(torch_npu.npu, torch_npu.npu.NPUGraph)
        self._tasks = tasks
        self._update_stream = torch_npu.npu.Stream()

    def begin(self) -> None:
        super().begin()
        self._tasks.recorded = []

    def end(self) -> DeviceRun:
        recorded, self._tasks.recorded = self._tasks.recorded, None
        self._tasks.workspaces.clear()
        run = super().end()
        if not recorded:
            return run
        tasks = [task._replace(tensors=tuple(map(self.alias, task.tensors))) for task in recorded]
        return UpdatedRun(run, tasks, self._update_stream)

    def alias(self, tensor: Tensor) -> Tensor:
        # It is private, and older versions lack it. Without it, each size keeps memory of its own.
        weak = getattr(getattr(torch_npu, "_C", None), "_weak_ref_tensor", None)
        return weak(tensor) if weak and tensor.device.type == "npu" and tensor.numel() else tensor.detach()
