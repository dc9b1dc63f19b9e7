import pytest

from jumar import LLM
from tests.support.encoders import SIZES, save_encoder


@pytest.fixture(scope="session")
def cross_encoder(tmp_path_factory):
    return save_encoder(tmp_path_factory.mktemp("cross"), "bert", "ForSequenceClassification", num_labels=1)


@pytest.fixture(scope="session")
def reranker(cross_encoder):
    with LLM(cross_encoder, **SIZES) as llm:
        yield llm


@pytest.fixture(scope="session")
def bert(tmp_path_factory):
    return save_encoder(tmp_path_factory.mktemp("bert"), "bert")
