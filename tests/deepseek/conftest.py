import pytest

from tests.support.checkpoints import save_tiny
from tests.support.deepseek import V3, add_head, rewrite


@pytest.fixture(scope="module", autouse=True)
def _serial(serial_oracle):
    """Every module here runs transformers."""


@pytest.fixture(scope="session")
def v3(tmp_path_factory):
    """With a random prediction head."""
    return rewrite(save_tiny(tmp_path_factory.mktemp("v3"), "deepseek_v3", **V3), add_head)
