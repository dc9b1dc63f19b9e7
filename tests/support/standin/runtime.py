"""CANN's runtime, on the simulated driver: devices, memory, streams, capture and its error codes."""

import os
from typing import NamedTuple

import torch
from torch.utils._pytree import tree_leaves

from tests.support.sim import device
from tests.support.sim.driver import Driver, DriverError, OutOfMemory
from tests.support.standin import torch_operators
from tests.support.standin.settings import CHIPS, Settings

_TEXTS = {
    107025: "a stream that joined the capture was not joined back",
    107027: "stream is captured",
    107028: "event is captured",
    107030: "the current capture mode does not support this operation",
    107031: "a disallowed implicit dependency from the default stream",
    107033: "task group status error",
    107036: "the capture was not initiated in this stream",
    107038: "the capture was not initiated in this thread",
    161002: "invalid parameter",
    207005: "Failed to apply for memory. Check the remaining storage space in the hardware environment",
    207007: "no event resource",
    207008: "EL0009: the stream resources are insufficient",
    507035: "the vector core execution is abnormal",
    507903: "the capture was invalidated by an earlier error",
}
_NOT_SUPPORTED = (
    "[WARN]Feature is not supportted and the possible cause is that "
    "driver and firmware packages do not match.\n"
)


def failure(code, call, detail=""):
    """What torch_npu raises: a plain RuntimeError, with the code in its text."""
    text = _TEXTS.get(code, "see the log")
    return RuntimeError(
        f"NPU function error: {call}, error code is {code}\n[Error]: {text}. {detail}".strip()
    )


def _part_of_nz(tensors):
    """torch_npu converts a view's whole storage (csrc/aten/common/FormatCastKernelNpu.cpp)."""
    for tensor in tensors:
        if (shape := getattr(tensor.untyped_storage(), "nz_shape", None)) and tensor.numel() < shape.numel():
            return "converts a whole NZ tensor to reach a part of it"
    return None


class Task(NamedTuple):
    kind: str
    kernel: object


class Runtime(Driver):
    def __init__(self):
        self.default_stream = None
        super().__init__()
        self.reset(Settings.from_environment())

    def reset(self, settings):
        super().reset(settings)
        self.initialized = False
        self.visible = None
        self.current_device = 0
        self.stream = self.default_stream
        self.capture_stream = None
        self.forks = {}
        """The streams that have joined the capture, and whether each has work that is not joined back."""
        self.tasks = None
        """Inside a task group or its update, what has been launched so far."""
        self.updating = None
        self.in_vendor_operator = False
        """Whatever torch operators the stand-in's own are made of, the real ones are not."""
        self._kind = "aten"
        self.queue_stream = None
        self.allow_internal_format = False
        self.jit_compile = getattr(settings, "chip", None) == "310p"
        self._warned = set()

    @property
    def chip(self):
        return CHIPS[self.settings.chip]

    @property
    def is_310p(self):
        return self.settings.chip == "310p"

    def visible_devices(self):
        """The list ends at the first entry that is no device, and is fixed once the NPU is initialized."""
        if self.initialized:
            return self.visible
        present = [str(index) for index in range(self.settings.devices)]
        listed = os.environ.get("ASCEND_RT_VISIBLE_DEVICES", ",".join(present)).split(",")
        return [int(entry) for i, entry in enumerate(listed) if set(listed[: i + 1]) <= set(present)]

    def initialize(self):
        if not self.initialized:
            if not self.visible_devices():
                raise failure(107001, "aclInit", "No device is visible.")
            self.visible, self.initialized = self.visible_devices(), True
            self.note("opened")

    def warn_unsupported(self, call):
        """Code 207000 is printed by C++, once for each call site, and never raised."""
        if call not in self._warned:
            self._warned.add(call)
            os.write(1, _NOT_SUPPORTED.encode())

    def allocate(self, size):
        self.initialize()
        if self.tasks is not None:
            raise failure(107033, "malloc", "Give a task group an out-variant and its workspace.")
        try:
            return super().allocate(size)
        except OutOfMemory:
            raise torch.OutOfMemoryError(
                f"NPU out of memory. Tried to allocate {size / 2**20:.2f} MiB"
            ) from None

    def admit(self, operator, args, kwargs):
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        self.refuse_missing_dtypes(operator, tensors)
        if not self.in_vendor_operator:
            with device.unobserved():
                reason = torch_operators.objection(self.is_310p, bool(self.capturing), operator, args, kwargs)
            self._refuse(operator, reason or _part_of_nz(tensors))
        if self.updating:
            raise failure(107033, operator, "The captured task group had no such task.")
        if self.capturing and self.jit_compile:
            self.refuse_aclop(operator)

    def admit_copy(self, target, source):
        if not self.in_vendor_operator:
            if on_device := target.device == source.device:
                self.refuse_missing_dtypes("copy_", [target, source])
            reason = on_device and torch_operators.cast_objection(self.is_310p, source.dtype, target.dtype)
            self._refuse("copy_", reason or _part_of_nz([target, source]))

    def _refuse(self, operator, reason):
        if reason:
            raise AssertionError(f"On an {self.chip.name}, torch's {operator} {reason}.")

    def refuse_missing_dtypes(self, operator, tensors):
        dtypes = {tensor.dtype for tensor in tensors if tensor.device.type == "npu"}
        if torch.float64 in dtypes:
            raise failure(161002, operator, "An NPU has no float64; the real one would compute in float32.")
        if self.is_310p and torch.bfloat16 in dtypes:
            raise failure(161002, operator, "A 310P has no bfloat16.")

    def refuse_aclop(self, operator):
        raise RuntimeError(
            f"Cannot run aclop operators during NPU graph capture. Current working aclop is {operator}. "
            "Try torch.npu.config.allow_internal_format = False."
        )

    def submit(self, kind, kernel, *arguments):
        """`device.launch`, for a kernel that task groups and graphs know by its kind."""
        self._kind = kind
        try:
            device.launch(kernel, *arguments)
        finally:
            self._kind = "aten"
        if self.capturing:
            self.capturing.kinds.add(kind)

    def launch(self, kernel, may_wait=False):
        if self.capturing:
            self.require_captured_stream(self.stream)
            self.forks[self.stream] = self.stream != self.capture_stream
        if self.tasks is not None:
            self.tasks.append(Task(self._kind, kernel))
        elif not self.capturing and (may_wait and self._queue):
            self.enqueue(kernel)
        else:
            super().launch(kernel, may_wait)
            self.queue_stream = self.stream

    def require_captured_stream(self, stream):
        if stream not in self.forks:
            raise failure(107031, "launch", "This stream is no part of the capture.")

    def enqueue(self, kernel):
        """Work that is done as late as it may be."""
        self._queue.append(kernel)
        self.queue_stream = self.stream

    def busy(self, stream):
        return bool(self._queue) and stream == self.queue_stream

    def run_until(self, done):
        with device.unobserved():
            super().run_until(done)

    def synchronize(self, cause="a synchronization"):
        """A refusal leaves the capture valid."""
        self._require_health()
        if self.capturing:
            self.note("NotCapturable")
            if "from the host" in cause:
                raise failure(107030, "aclrtMemcpy", f"Refused: {cause}.")
            raise failure(107027, "AclrtSynchronizeStreamWithTimeout(stream)", f"Refused: {cause}.")
        if self._queue:
            self.run_until(lambda: False)

    def begin_capture(self, pool):
        if not self.settings.can_capture:
            self.warn_unsupported("capture_begin")
            self.warn_unsupported("capture_status")
            self._leak("Unsupported")
            raise RuntimeError(
                "status == aclmdlRICaptureStatus::ACL_MODEL_RI_CAPTURE_STATUS_ACTIVE INTERNAL ASSERT FAILED "
                'at "NPUGraph.cpp":162, please report a bug to PyTorch.'
            )
        if self.streams_held() >= self.stream_limit():
            self._leak("OutOfStreams")
            raise failure(self.settings.stream_error, "AclmdlRICaptureBegin", "Alloc sq cq fail.")
        try:
            super().begin_capture(pool)
        except DriverError as error:
            raise failure(507903, "AclmdlRICaptureBegin") from error
        self.capturing.kinds = set()
        self.capture_stream, self.forks = self.stream, {self.stream: False}

    def end_capture(self):
        graph, unjoined = super().end_capture(), any(self.forks.values())
        self.capture_stream, self.forks, self.tasks = None, {}, None
        whole_models = [g for g in self.graphs if {"hccl", "_npu_paged_attention"} <= g.kinds]
        if unjoined:
            code = 107025
        elif self.streams_held() > self.stream_limit():
            code = self.settings.stream_error
        elif self.is_310p and len(whole_models) > 2:
            code = 207007
        else:
            return graph
        self._leak("Unjoined" if unjoined else "OutOfStreams")
        raise failure(code, "AclmdlRICaptureEnd", "Alloc sq cq fail." if code == 207005 else "")

    def stream_limit(self):
        return self.chip.streams if self.settings.streams is None else self.settings.streams

    def streams_held(self):
        for_collectives = 1 if os.environ.get("HCCL_OP_EXPANSION_MODE") == "AIV" else 2
        return sum(1 + for_collectives * ("hccl" in graph.kinds) for graph in self.graphs)

    def _leak(self, event):
        self.note(event)
        self._broken = True

    def _require_health(self):
        """Only a fresh process is known to be clean after a capture that failed to begin or end."""
        if self._broken:
            raise RuntimeError(
                "captures_underway.empty() INTERNAL ASSERT FAILED: a capture has failed before"
            )


runtime = Runtime()
