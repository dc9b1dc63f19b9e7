"""The "hccl" process group: each collective is a kernel that graphs can hold, and travels over Gloo on loopback."""

import datetime

import torch
import torch.distributed as dist

from tests.support.standin.registry import ND, format_of
from tests.support.standin.runtime import failure, runtime


class _Work(dist.Work):
    def wait(self, timeout=None):
        return True  # it orders streams, and never blocks the host


class ProcessGroupHCCL(dist.ProcessGroup):
    class Options:
        def __init__(self):
            self._timeout = datetime.timedelta(minutes=30)

    def __init__(self, store, rank, size, options=None):
        super().__init__(rank, size)
        self._store, self._options, self._gloo = store, options or self.Options(), None

    def getBackendName(self):
        return "hccl"

    def _get_backend(self, device):
        """torch wraps the real class in a group that hands it out, but takes one from Python as the group."""
        return self

    def _connect(self):
        """The communicator is made by the first collective, on the current device."""
        runtime.synchronize("making an HCCL communicator")
        runtime.initialize()
        options = dist.ProcessGroupGloo._Options()
        options._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
        options._timeout = self._options._timeout
        self._gloo = dist.ProcessGroupGloo(self._store, self.rank(), self.size(), options)
        devices = self._exchange(torch.tensor([runtime.visible[runtime.current_device]]))
        if len(devices.unique()) < self.size():
            raise RuntimeError("HCCL function error: hcclCommInitRootInfo: two ranks have the same device")

    def _exchange(self, x):
        parts = torch.empty(self.size(), *x.shape, dtype=x.dtype)
        try:
            self._gloo.allgather([list(parts)], [x.contiguous()]).wait()
        except RuntimeError as error:
            raise failure(507057, "AclrtSynchronizeStreamWithTimeout", "Suspect remote error.") from error
        return parts

    def _launch(self, store, source, *targets):
        """store(every rank's `source`, *targets)."""
        self._admit(source, *targets)
        runtime.submit("hccl", lambda x, *targets: store(self._exchange(x), *targets), source, *targets)
        return _Work()

    def _admit(self, source, *targets):
        for tensor in (source, *targets):
            if tensor.device.type != "npu" or not tensor.is_contiguous() or format_of(tensor) != ND:
                raise RuntimeError("HCCL takes contiguous tensors in ND format on the NPU")
        runtime.refuse_missing_dtypes("hccl", [source])
        if not self._gloo:
            self._connect()

    def send(self, tensors, peer, tag):
        """At once, since this device works only when its host waits, and a sender's host never does."""
        self._admit(*tensors)
        return self._gloo.send([tensor.cpu() for tensor in tensors], peer, tag)

    def recv(self, tensors, peer, tag):
        self._admit(*tensors)
        runtime.submit("hccl", lambda x: self._gloo.recv([x], peer, tag).wait(), *tensors)
        return _Work()

    def allreduce(self, tensors, opts=None):
        (x,) = tensors if isinstance(tensors, list) else [tensors]
        wanted = getattr(opts, "reduceOp", opts or dist.ReduceOp.SUM)
        ways = (
            (dist.ReduceOp.SUM, torch.sum),
            (dist.ReduceOp.MAX, torch.amax),
            (dist.ReduceOp.MIN, torch.amin),
        )
        reduce = next(function for op, function in ways if wanted == op)
        return self._launch(lambda parts, x: x.copy_(reduce(parts, 0)), x, x)

    def allgather(self, outputs, inputs, opts=None):
        return self._launch(lambda parts, *ys: list(map(torch.Tensor.copy_, ys, parts)), *inputs, *outputs[0])

    def _allgather_base(self, output, x, opts=None):
        return self._launch(lambda parts, y: y.copy_(parts.view(y.shape)), x, output)

    all_gather_single = _allgather_base

    def broadcast(self, tensors, opts):
        root = opts.rootRank
        return self._launch(lambda parts, x: x.copy_(parts[root]), *tensors, *tensors)

    def barrier(self, opts=None):
        work = self.allreduce([torch.zeros(1, device="npu")])
        runtime.synchronize()
        return work


def _create(store, rank, size, timeout):
    options = ProcessGroupHCCL.Options()
    options._timeout = timeout
    return ProcessGroupHCCL(store, rank, size, options)


def register():
    dist.Backend.register_backend("hccl", _create, devices=["npu"])
