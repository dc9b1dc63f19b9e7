import pytest

from tests.support.parity import load_oracle


@pytest.fixture(scope="session")
def tiny_oracle(tiny_model):
    return load_oracle(tiny_model)
