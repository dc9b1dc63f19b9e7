import pytest

from tests.support.lora import save_adapter
from tests.support.parity import load_oracle


@pytest.fixture(scope="session")
def base(tiny_model):
    return load_oracle(tiny_model)


@pytest.fixture(scope="session")
def adapters(base, tmp_path_factory):
    """Three requests with their oracles. Their ranks and layers differ, so a slot's leftovers would show."""
    folder = tmp_path_factory.mktemp("adapters")
    return [
        save_adapter(folder / "all", base, 0, r=16),
        save_adapter(folder / "attention", base, 1, r=3, target_modules=["q_proj", "v_proj"]),
        save_adapter(folder / "mlp", base, 2, r=8, target_modules=["up_proj", "down_proj"]),
    ]
