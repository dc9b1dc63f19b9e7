"""Every test in this folder runs on every entry of SUBJECTS. A new back end joins by adding its own."""

import re
from functools import cache, partial
from importlib.util import find_spec

import pytest
import torch

from jumar.backends.cpu.launcher import CpuLauncher
from jumar.backends.cpu.native import Kernels, runnable_builds
from jumar.backends.cpu.packed import PackedCpuOperators
from jumar.ops.operators import Operators


@cache
def cpu(build, threads):
    return PackedCpuOperators(CpuLauncher(Kernels(build, threads)))


@cache
def triton(device):
    from jumar.backends.cuda.operators import CudaOperators
    from tests.support.triton_interpreter import interpreted_operators

    return interpreted_operators() if device == "cpu" else CudaOperators(torch.device(device))


# By name: the operators under test, and a twin that must give the same bits, or None if none is promised.
SUBJECTS = {
    f"{build}x{threads}": (partial(cpu, build, threads), partial(cpu, build, 1))
    for build in runnable_builds()
    for threads in (1, 3)
}
if find_spec("triton"):
    SUBJECTS["triton-interpreted"] = partial(triton, "cpu"), None
    if torch.cuda.is_available():
        SUBJECTS["triton-gpu"] = partial(triton, "cuda"), None

# The interpreter needs minutes for the whole suite. These tests, which reach every kernel, are not heavy.
QUICK_WHEN_INTERPRETED = re.compile(
    r"batches.*-(one decode|few rows across a cut)-3|widths.*bf16-\(17, 3\)|rotate_and_cache.*-40-4-1-True"
    r"|test_route.*-8-2-|did_not_choose.*-(static|dynamic)|worked_example|test_embed.*bf16-37-25|add_rms_norm"
    r"|test_silu_mul|rotary_angles.*-5-3-|references_token.*-272|scores_of_ties|their_definition.*bf16-531"
    r"|test_act_mul|test_soft_cap|rotate_query.*-40-4-True|cap_and_sinks.*-fp32-both"
    r"|packed_(product|embed).*-Q4_K-96|go_on_from.*-(conv 45|delta odd)|test_mul|both_ways.*-bf16-40-20"
)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "triton-interpreted" in item.name and not QUICK_WHEN_INTERPRETED.search(item.name):
            item.add_marker(pytest.mark.heavy)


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
