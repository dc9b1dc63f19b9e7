"""The simulated accelerator is as strict as the tests that rely on it assume."""

import pytest
import torch

from tests.support.sim import device
from tests.support.sim.backend import SimBackend
from tests.support.sim.driver import DriverError, Pool, driver


def capture(function, pool=None):
    driver.begin_capture(pool or Pool())
    result = function()
    return driver.end_capture(), result


def ramp():
    return torch.arange(4.0, device=SimBackend().device)


def test_host_and_device_tensors_do_not_mix(device_process):
    def body():
        with pytest.raises(RuntimeError, match="same device"):
            ramp() + torch.ones(4)
        return (ramp() + torch.tensor(1)).tolist()

    assert device_process.call(body) == [1, 2, 3, 4]


def test_capture_records_without_executing(device_process):
    def body():
        x = ramp()
        graph, y = capture(lambda: x.add_(1) * 2)
        before = x.tolist(), bool(y.isnan().all())
        graph.replay()
        graph.replay()
        return before, y.tolist()

    assert device_process.call(body) == (([0, 1, 2, 3], True), [4, 6, 8, 10])


@pytest.mark.parametrize(
    "refused",
    [
        lambda x: x.sum().item(),
        lambda x: x.tolist(),
        lambda x: x[x > 0],
        lambda x: torch.bincount(x.long()),
        lambda x: x[[1, 2]],
        lambda x: x.copy_(torch.ones(4), non_blocking=True),
        lambda x: x.copy_(device.pin(torch.ones(4))),
    ],
)
def test_a_refusal_leaves_the_device_broken(device_process, refused):
    def body():
        x = ramp()
        refused(x)
        with pytest.raises(DriverError, match="not allowed"):
            capture(lambda: refused(x))
        with pytest.raises(DriverError, match="unusable"):
            x + 1

    device_process.call(body)


def test_a_pinned_copy_is_captured(device_process):
    def body():
        x, host = ramp(), device.pin(torch.ones(4))
        graph, _ = capture(lambda: x.copy_(host, non_blocking=True))
        host.fill_(5)
        graph.replay()
        return x.tolist()

    assert device_process.call(body) == [5] * 4


def test_a_graph_does_not_keep_its_inputs_alive(device_process):
    def body():
        inputs = [ramp()]
        graph, y = capture(lambda: inputs.pop() + 1)
        graph.replay()
        return bool(y.isnan().all())

    assert device_process.call(body)


def test_graphs_of_one_pool_reuse_freed_memory(device_process):
    def body():
        x, pool = ramp(), Pool()
        return {capture(lambda: (x + 1).data_ptr(), pool)[1] for _ in range(3)}

    assert len(device_process.call(body)) == 1


def test_each_living_graph_takes_a_stream(device_process):
    def body():
        x = ramp()
        for _ in range(3):
            capture(x.neg)
        kept = [capture(x.neg), capture(x.neg)]
        with pytest.raises(DriverError, match="streams"):
            kept.append(capture(x.neg))

    device_process.call(body, device={"streams": 2})


@pytest.mark.parametrize(("asynchronous", "seen"), [(False, 1), (True, 0)])
def test_an_asynchronous_copy_races_with_the_host(device_process, asynchronous, seen):
    def body():
        x, host = ramp(), device.pin(torch.ones(4))
        graph, y = capture(x.clone)
        x.copy_(host, non_blocking=True)
        graph.replay()
        host.zero_()
        return y.tolist()

    assert device_process.call(body, device={"asynchronous": asynchronous}) == [seen] * 4
