import os
import warnings

import pytest
import torch
from hypothesis import settings

from tests.support.checkpoints import SMOLLM, save_tiny

pytest_plugins = ["tests.support.ranks", "tests.support.sim.fixtures", "tests.support.standin.fixtures"]

pytest.register_assert_rewrite(*(f"tests.support.{name}" for name in ("ascend", "cli", "parallel", "parity")))

# Most tests name no device and mean the CPU, as do their child processes. `make test-gpu` is the exception.
if not os.environ.get("JUMAR_TEST_GPU"):
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
elif not torch.cuda.device_count():  # or every test would skip, and the run would pass
    raise pytest.UsageError(f"JUMAR_TEST_GPU is set, but torch {torch.__version__} sees no GPU.")

# Ray reaches for addresses outside the machine. Jumar refuses this one, and only tests/cluster's hosts replace it.
os.environ["RAY_ADDRESS"] = "ray://only-inside-a-network-namespace"

# Tests reach into workers and patch their code, so only those of the start-up cache turn it on.
os.environ["JUMAR_CACHE_GIB"] = "0"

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


@pytest.fixture(scope="module")
def serial_oracle():
    """On a busy machine, torch's threads would spend most of a small model's time waiting for each other."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(autouse=True)
def _completions_are_still_ours():
    """The client calls /v1/completions deprecated, because OpenAI has retired it."""
    warnings.filterwarnings("ignore", "deprecated$", DeprecationWarning)
