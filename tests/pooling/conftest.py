import pytest

from jumar import LLM
from tests.support.pooling import PAD, QUICK, save_as, save_sentence_model


@pytest.fixture(scope="session")
def backbone(tiny_model, tmp_path_factory):
    """A Qwen3Model: no output head, and no `model.` before its tensors' names."""
    return save_as(tiny_model, tmp_path_factory.mktemp("backbone"), "")


@pytest.fixture(scope="session")
def classifier(tiny_model, tmp_path_factory):
    labels = {0: "bad", 1: 'so "so"', 2: "good"}
    folder = tmp_path_factory.mktemp("classifier")
    return save_as(tiny_model, folder, "ForSequenceClassification", id2label=labels, pad_token_id=PAD)


@pytest.fixture(scope="session")
def sentence_model(backbone, tmp_path_factory):
    """The folder, and the function from hidden states to the embedding."""
    folder = tmp_path_factory.mktemp("sentence")
    return folder, save_sentence_model(backbone, folder)


@pytest.fixture(scope="session")
def embedder(backbone):
    with LLM(backbone, max_model_len=256, **QUICK) as llm:
        yield llm
