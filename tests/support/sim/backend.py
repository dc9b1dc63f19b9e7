"""The simulated accelerator as a platform plugin: the reference operators, with a vendor's attention kernel."""

from types import SimpleNamespace as Namespace

import torch

from jumar.backends.accelerator import AcceleratorBackend, PinnedTransfers
from jumar.backends.cpu.group import meet_over_gloo
from jumar.backends.cuda.graphs import CudaPool
from jumar.config.graphs import GraphSupport
from jumar.graph_reports import CaptureFailure
from jumar.ops.graph import Run
from jumar.ops.link import Link
from jumar.ops.operators import Operators
from tests.support.sim import device, runtime
from tests.support.sim.driver import (
    DriverError,
    NotCapturable,
    OutOfMemory,
    OutOfStreams,
    Unsupported,
    driver,
)
from tests.support.sim.settings import Settings


def plugin():
    return f"{__name__}:{'SimBackend' if Settings.from_environment().isolated else 'InlineSimBackend'}"


def _host_lengths(batch):
    if driver.settings.host_lengths == "hidden":
        return batch.host.current
    return batch.host.query_lengths, batch.host.lengths


class SimOperators(Operators):
    def silu_mul(self, x):
        if driver.settings.hidden_read == "silu_mul":
            driver.synchronize()
        return super().silu_mul(x)

    def sample(self, logits, inputs):
        loses_noise = driver.capturing and driver.settings.greedy_replays
        return self.greedy(logits) if loses_noise else super().sample(logits, inputs)

    def attention(self, query, cache, batch, options):
        settings = driver.settings
        if settings.attention == "none" or (settings.attention == "decode" and not batch.one_row_each):
            return super().attention(query, cache, batch, options)
        if settings.hidden_read == "attention":
            driver.synchronize()
        one_row_each = batch.one_row_each
        frozen = _host_lengths(batch) if settings.host_lengths else None

        def update(batch):
            nonlocal frozen
            frozen = _host_lengths(batch)

        def kernel(out, query, cache, starts, lengths, tables, options):
            lengths = [length for length in lengths.tolist() if length]
            counts = [1] * len(lengths) if one_row_each else starts.diff().tolist()[: len(lengths)]
            counts, lengths = frozen or (counts, lengths)
            own = Namespace(block_tables=tables, host=Namespace(query_lengths=counts, lengths=lengths))
            out.copy_(Operators(out.device).attention(query, cache, own, options))

        if driver.capturing and settings.host_lengths == "refreshed":
            driver.capturing.updates.append(update)
        out = query.new_empty(len(query), query.shape[1] // cache.spec.head_dim * cache.spec.v_head_dim)
        device.launch(
            kernel, out, query, cache, batch.query_starts, batch.lengths, batch.block_tables, options
        )
        return out


class SimRun(Run):
    def __init__(self, run):
        self._run, self._graph = run, run.graph.captured
        self._refreshed = False

    def refresh(self, batch):
        driver.synchronize()  # an update takes effect at once, also on a replay that is still queued
        for update in self._graph.updates:
            update(batch)
        self._refreshed = True

    def replay(self):
        if self._graph.updates and not self._refreshed:
            raise DriverError("this replay would wait for ever for its host-side arguments")
        self._refreshed = False
        self._graph.replay()


class SimPool(CudaPool):
    def end(self):
        return SimRun(super().end())

    def alias(self, tensor):
        alias = super().alias(tensor)
        if hasattr(tensor.untyped_storage(), "host"):
            alias.untyped_storage().host = tensor.untyped_storage().host
        return alias


class SimTransfers(PinnedTransfers):
    def pinned(self, shape, dtype):
        return device.pin(torch.full(shape, -1, dtype=dtype))  # which shows if it is read too early


class SimPeers:
    """Point-to-point messages, carried by Gloo. A receive takes effect as late as it may.

    A send is at once, since this device works only when its host waits, and a sender's host never does.
    """

    def __init__(self, gloo):
        self._gloo, self.rank = gloo, gloo.rank

    def send(self, tensors, peer, tag):
        return self._gloo.send([tensor.cpu() for tensor in tensors], peer, tag)

    def recv(self, tensors, peer, tag):
        device.launch(lambda views: self._gloo.recv(views, peer, tag).wait(), tensors)
        return Namespace(wait=lambda: True)


class SimBackend(AcceleratorBackend):
    device_type = device.NAME
    visibility_variable = "JUMAR_SIM"
    measures_memory = False  # two more passes for each engine, so only the tests of memory ask for it
    graph_overhead = 256 << 10  # its pool reuses a block only for the very same size
    default_max_num_seqs = 8
    default_max_num_batched_tokens = 16
    default_cache_limit = 1 << 18

    def __init__(self, rank=0, local_ranks=1):
        device.install()
        driver.reset(Settings.from_environment())
        driver.note("opened")
        super().__init__(rank, local_ranks)

    @classmethod
    def load_runtime(cls):
        return runtime

    @classmethod
    def fingerprint(cls):
        return f"sim (driver {2 if Settings.from_environment().can_capture else 1}.0)"

    def describe(self):
        return self.fingerprint()

    def transfers(self):
        return SimTransfers(self.device, runtime)

    def link(self, rendezvous):
        link = Link(SimPeers(meet_over_gloo(rendezvous)), self.device)
        driver.synchronize()
        return link

    def is_out_of_memory(self, error):
        return isinstance(error, OutOfMemory)

    def operators(self, dtype):
        return SimOperators(self.device, dtype)

    def graph_support(self, only_own_operators):
        settings = driver.settings
        return GraphSupport(
            attention=settings.attention,
            refresh_host_arguments=settings.host_lengths == "refreshed",
            max_runs=settings.streams if settings.declares_streams else None,
            tolerance=settings.tolerance,
        )

    def graph_pool(self):
        return SimPool(runtime, runtime.CUDAGraph)

    def explain(self, error):
        if isinstance(error, Unsupported):
            return CaptureFailure(str(error), "Install driver 2.0.")
        if isinstance(error, OutOfStreams):
            return CaptureFailure(str(error), "List fewer capture sizes.", exhausted=True)
        if isinstance(error, NotCapturable):
            return CaptureFailure(str(error), uncapturable=True)
        return super().explain(error)


class InlineSimBackend(SimBackend):
    isolated = False
