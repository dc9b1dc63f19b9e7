import pytest

from jumar import LLM
from jumar.models.qwen2_vl import QwenTower
from tests.support.images import Oracle, save_vl


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return save_vl(tmp_path_factory.mktemp("vl"), "qwen2_5_vl")


@pytest.fixture(scope="session")
def oracle(folder):
    return Oracle(folder)


@pytest.fixture(scope="session")
def llm(folder):
    with LLM(folder, max_model_len=512, limit_mm_per_prompt={"image": 9, "video": 0}) as llm:
        yield llm


@pytest.fixture
def tower_runs(monkeypatch):
    """The digest of each image that a tower in this process has run."""
    runs, forward = [], QwenTower.forward
    monkeypatch.setattr(
        QwenTower, "forward", lambda self, image: runs.append(image.digest) or forward(self, image)
    )
    return runs
