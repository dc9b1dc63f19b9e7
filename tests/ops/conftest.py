"""Every test in this folder runs on every entry of SUBJECTS. A new back end joins by adding its own."""

from functools import cache, partial

import pytest
import torch

from jumar.backends.cpu.launcher import Launcher
from jumar.backends.cpu.native import Kernels, runnable_builds
from jumar.backends.cpu.operators import CpuOperators
from jumar.ops.operators import Operators


@cache
def cpu(build, threads):
    return CpuOperators(Launcher(Kernels(build, threads)))


# By name: the operators under test, and a twin that must give the same bits, or None if none is promised.
SUBJECTS = {
    f"{build}x{threads}": (partial(cpu, build, threads), partial(cpu, build, 1))
    for build in runnable_builds()
    for threads in (1, 3)
}


@pytest.fixture(params=SUBJECTS)
def subject(request):
    return SUBJECTS[request.param]


@pytest.fixture
def ops(subject):
    """Tensors are made on its device."""
    operators = subject[0]()
    with operators.device:
        yield operators


@pytest.fixture
def twin(subject):
    if subject[1] is None:
        pytest.skip("this back end does not promise repeatable bits")
    return subject[1]()


@pytest.fixture
def reference(ops):
    return Operators(ops.device, ops.activation_dtype)


@pytest.fixture(params=[torch.float32, torch.float16, torch.bfloat16], ids=["fp32", "fp16", "bf16"])
def dtype(request):
    return request.param


@pytest.fixture(autouse=True)
def seeded_and_serial():
    """On a busy machine, torch's threads would spend most of a small test waiting for each other."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        yield
    torch.set_num_threads(threads)
