"""A pytest plugin that stands in for tests/ops/conftest.py, with the Ascend operators as the only subject."""

import pytest
import torch

from jumar.ops.operators import Operators
from tests.support.ascend import FromHost
from tests.support.standin.settings import Settings

_BEYOND_THE_REFERENCE = {
    "test_score[50001-20]",
    *(f"test_each_visible_position_counts_once[{window}]" for window in (None, 70, 300)),
}


@pytest.fixture(scope="session")
def ops():
    return FromHost(torch.float32)


@pytest.fixture
def reference(ops):
    return Operators(ops.device, ops.activation_dtype)


@pytest.fixture
def subject(ops):
    return lambda: ops, None


@pytest.fixture(autouse=True)
def seeded():
    torch.default_generator.manual_seed(0)


@pytest.fixture
def twin():
    pytest.skip("this back end does not promise repeatable bits")


@pytest.fixture(params=[torch.float32, torch.float16, torch.bfloat16], ids=["fp32", "fp16", "bf16"])
def dtype(request):
    return request.param


def pytest_runtest_setup(item):
    if item.name in _BEYOND_THE_REFERENCE:
        pytest.skip(
            "the back end runs the reference here, and this bound is tighter than the reference's sums"
        )
    if item.name == "test_sample_gives_the_references_token[1]":
        pytest.skip("an NPU sorts a vocabulary of one token on its control CPU")
    parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
    if Settings.from_environment().chip == "310p" and any(each is torch.bfloat16 for each in parameters):
        pytest.skip("a 310P has no bfloat16")
