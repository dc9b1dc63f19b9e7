"""The simulated accelerator as a platform plugin: the reference operators, with a vendor's attention kernel."""

from types import SimpleNamespace as Namespace

import torch

from jumar.config.graphs import CaptureFailure, GraphSupport
from jumar.ops.backend import Backend, Memory
from jumar.ops.graph import GraphPool, Run
from jumar.ops.operators import Operators
from tests.sim import device
from tests.sim.driver import DriverError, NotCapturable, OutOfStreams, Pool, Unsupported, driver
from tests.sim.settings import Settings


def plugin():
    return f"{__name__}:{'SimBackend' if Settings.from_environment().isolated else 'InlineSimBackend'}"


def _host_lengths(batch):
    if driver.settings.host_lengths == "hidden":
        return tuple(batch.host._values.values())
    return batch.host.query_lengths, batch.host.lengths


class SimOperators(Operators):
    def silu_mul(self, x):
        if driver.settings.hidden_read == "silu_mul":
            driver.synchronize()
        return super().silu_mul(x)

    def attention(self, query, cache, batch, scale):
        settings = driver.settings
        if settings.attention == "none" or (settings.attention == "decode" and not batch.one_row_each):
            return super().attention(query, cache, batch, scale)
        if settings.hidden_read == "attention":
            driver.synchronize()
        one_row_each = batch.one_row_each
        frozen = _host_lengths(batch) if settings.host_lengths else None

        def update(batch):
            nonlocal frozen
            frozen = _host_lengths(batch)

        def kernel(out, query, cache, starts, lengths, tables):
            lengths = [length for length in lengths.tolist() if length]
            counts = [1] * len(lengths) if one_row_each else starts.diff().tolist()[: len(lengths)]
            counts, lengths = frozen or (counts, lengths)
            own = Namespace(block_tables=tables, host=Namespace(query_lengths=counts, lengths=lengths))
            out.copy_(Operators(out.device).attention(query, cache, own, scale))

        if driver.capturing and settings.host_lengths == "refreshed":
            driver.capturing.updates.append(update)
        out = query.new_empty(len(query), query.shape[1] // cache.spec.key_width * cache.spec.value_width)
        device.launch(kernel, out, query, cache, batch.query_starts, batch.lengths, batch.block_tables)
        return out


class SimRun(Run):
    def __init__(self, graph):
        self._graph = graph
        self._refreshed = False

    def refresh(self, batch):
        for update in self._graph.updates:
            update(batch)
        self._refreshed = True

    def replay(self):
        if self._graph.updates and not self._refreshed:
            raise DriverError("this replay would wait for ever for its host-side arguments")
        self._refreshed = False
        self._graph.replay()


class SimPool(GraphPool):
    def __init__(self):
        self._pool = Pool()

    def begin(self):
        driver.begin_capture(self._pool)

    def end(self):
        return SimRun(driver.end_capture())


class SimBackend(Backend):
    device_type = device.NAME
    default_max_num_seqs = 8
    default_max_num_batched_tokens = 16
    default_cache_limit = 1 << 18

    def __init__(self, rank=0, local_ranks=1):
        device.install()
        driver.reset(Settings.from_environment())
        driver.note("opened")
        self.device = torch.device(device.NAME, 0)

    @classmethod
    def fingerprint(cls):
        return f"sim (driver {2 if Settings.from_environment().can_capture else 1}.0)"

    def describe(self):
        return self.fingerprint()

    def memory(self):
        return Memory(1 << 30, 1 << 30)

    def operators(self, dtype):
        return SimOperators(self.device, dtype)

    def graph_support(self, only_own_operators):
        settings = driver.settings
        return GraphSupport(
            attention=settings.attention,
            refresh_host_arguments=settings.host_lengths == "refreshed",
            max_runs=settings.streams if settings.declares_streams else None,
        )

    def graph_pool(self):
        return SimPool()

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
