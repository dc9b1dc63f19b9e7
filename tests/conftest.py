import os

import pytest
from hypothesis import settings

from tests.support.checkpoints import SMOLLM, save_tiny

pytest_plugins = ["tests.support.ranks", "tests.support.sim.fixtures", "tests.support.standin.fixtures"]

# Most tests name no device and mean the CPU, as do their child processes. `make test-gpu` is the exception.
if not os.environ.get("JUMAR_TEST_GPU"):
    os.environ["CUDA_VISIBLE_DEVICES"] = ""

# Ray reaches for addresses outside the machine. Jumar refuses this one, and only tests/cluster's hosts replace it.
os.environ["RAY_ADDRESS"] = "ray://only-inside-a-network-namespace"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def unpadded_model(tmp_path_factory):
    """For exact cache sizes. A CPU build pads values to its panel of 8, 16 or 32, so none pads heads of 32."""
    return save_tiny(tmp_path_factory.mktemp("unpadded"), head_dim=32)


@pytest.fixture(scope="session")
def smollm():
    from jumar import LLM

    with LLM(model=SMOLLM) as llm:
        yield llm
