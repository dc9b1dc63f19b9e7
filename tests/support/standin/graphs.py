"""ACL graphs, and the task groups through which a captured operator gets new host-side arguments."""

import itertools
import os
import threading
import weakref

from tests.support.sim.device import unobserved
from tests.support.sim.driver import Pool
from tests.support.standin import streams
from tests.support.standin.runtime import failure, runtime

_pools = weakref.WeakValueDictionary()  # a pool lives only while a graph uses it
_handles = itertools.count(1)


def graph_pool_handle():
    return 0, next(_handles)


def is_current_stream_capturing():
    if not runtime.settings.can_capture:
        runtime.warn_unsupported("capture_status")
    return runtime.stream in runtime.forks


class NPUGraph:
    def __init__(self):
        self._graph = self._handle = self._thread = None

    def capture_begin(self, pool=None, capture_error_mode="global"):
        if capture_error_mode not in ("global", "thread_local", "relaxed"):
            raise RuntimeError(f"Unknown capture error mode {capture_error_mode}")
        if os.environ.get("TASK_QUEUE_ENABLE") == "2":
            raise RuntimeError("Do not support TASK_QUEUE_ENABLE = 2 during NPU graph capture")
        if "pin_memory_expandable_segments:True" in os.environ.get("PYTORCH_NPU_ALLOC_CONF", ""):
            raise RuntimeError("Do not support pin_memory_expandable_segments during NPU graph capture")
        if self._graph:
            raise RuntimeError("This NPUGraph instance already owns a captured graph.")
        if runtime.stream is runtime.default_stream:
            raise RuntimeError("NPU graphs must be captured on a non-default stream.")
        runtime.initialize()
        self._handle, self._thread = pool or graph_pool_handle(), threading.get_ident()
        runtime.begin_capture(_pools.setdefault(self._handle, Pool()))

    def capture_end(self):
        if runtime.stream is not runtime.capture_stream:
            raise failure(107036, "AclmdlRICaptureEnd")
        if threading.get_ident() != self._thread:
            raise failure(107038, "AclmdlRICaptureEnd")
        self._graph = runtime.end_capture()

    def replay(self):
        if not self._graph:
            raise RuntimeError("Called NPUGraph::replay without a preceding successful capture.")
        if runtime.capturing:
            raise failure(107027, "AclmdlRIExecuteAsync")
        if "external event" in self._graph.kinds:  # the update may come after the replay's launch
            for kernel in self._graph.kernels:
                runtime.enqueue(kernel)
        else:
            with unobserved():
                for kernel in self._graph.kernels:
                    runtime.launch(kernel, may_wait=True)

    def reset(self):
        self._graph = None

    def pool(self):
        return self._handle


class graph:
    """Like the real one, it leaves the side stream current if the capture fails to begin or to end."""

    _side_stream = streams.Stream()

    def __init__(
        self, npu_graph, pool=None, stream=None, auto_dispatch_capture=False, capture_error_mode="global"
    ):
        if auto_dispatch_capture is not False:
            raise NotImplementedError("The stand-in has task groups, and no auto_dispatch_capture.")
        self._graph, self._pool, self._mode = npu_graph, pool, capture_error_mode
        self._stream = stream or self._side_stream

    def __enter__(self):
        runtime.synchronize()
        self._previous, runtime.stream = runtime.stream, self._stream
        self._graph.capture_begin(self._pool, self._mode)

    def __exit__(self, *error):
        self._graph.capture_end()
        runtime.stream = self._previous


class _TaskGroup:
    def __init__(self, tasks):
        self.tasks = tasks

    def __call__(self):
        for task in self.tasks:
            task.kernel()


def _supported(call):
    if not runtime.settings.can_update:
        runtime.warn_unsupported(call)
    return runtime.settings.can_update


def _require(condition, call, detail):
    if not condition:
        raise failure(107033, call, detail)


def graph_task_group_begin(stream):
    if _supported("group_begin"):
        ready = stream in runtime.forks and runtime.tasks is None
        _require(ready, "AclmdlRICaptureTaskGrpBegin", "It needs a stream in capture, outside any group.")
        runtime.tasks = []


def graph_task_group_end(stream):
    if not _supported("group_end"):
        return _TaskGroup([])
    _require(runtime.capturing and runtime.tasks is not None, "AclmdlRICaptureTaskGrpEnd", "None was begun.")
    group, runtime.tasks = _TaskGroup(runtime.tasks), None
    runtime.launch(group)
    return group


def graph_task_update_begin(stream, handle):
    if _supported("update_begin"):
        ready = not runtime.capturing and runtime.tasks is None and stream is runtime.stream
        _require(ready, "AclmdlRICaptureTaskUpdateBegin", "It needs the current stream, outside capture.")
        _require(
            not runtime.busy(stream), "AclmdlRICaptureTaskUpdateBegin", "It would queue behind the replay."
        )
    runtime.tasks, runtime.updating = [], handle


def graph_task_update_end(stream):
    """The change is immediate, so a replay that is still in flight gets the next step's arguments."""
    group, tasks = runtime.updating, runtime.tasks
    runtime.tasks, runtime.updating = None, None
    if _supported("update_end"):
        _require(group, "AclmdlRICaptureTaskUpdateEnd", "None was begun.")
        same = [task.kind for task in tasks] == [task.kind for task in group.tasks]
        _require(same, "AclmdlRICaptureTaskUpdateEnd", "The tasks differ from the captured ones.")
        group.tasks = tasks
