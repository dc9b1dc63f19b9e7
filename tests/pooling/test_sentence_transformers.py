"""Models that sentence-transformers itself saves and runs."""

import pytest
import torch

from jumar import LLM
from tests.support.checkpoints import SMOLLM
from tests.support.pooling import QUICK, assert_near, pooled

pytestmark = pytest.mark.heavy

TEXTS = ["A jumar grips the rope.", "Hi", "Long inputs run in chunks, and the mean must not notice. " * 4]


def save(source, folder, mode, *after, length=None, **settings):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    body = modules.Transformer(
        str(source), model_kwargs={"dtype": torch.float32}, max_seq_length=length, **settings
    )
    width = body.get_embedding_dimension()
    torch.manual_seed(0)
    extras = {
        "dense": modules.Dense(width, 40),
        "gelu": modules.Dense(40, 20, bias=False, activation_function=torch.nn.GELU()),
        "normalize": modules.Normalize(),
    }
    model = SentenceTransformer(
        modules=[body, modules.Pooling(width, mode), *map(extras.get, after)], device="cpu"
    )
    model.save(str(folder), create_model_card=False)
    return model.encode(TEXTS, convert_to_tensor=True, batch_size=1)


@pytest.mark.parametrize(
    "modules",
    [
        ("lasttoken", "normalize"),
        ("mean", "dense", "gelu", "normalize"),
        ("weightedmean", "dense"),
        ("max",),
        ("cls",),
    ],
)
def test_each_kind_of_module(tiny_model, tmp_path, modules):
    expected = save(tiny_model, tmp_path, *modules)
    with LLM(tmp_path, max_num_batched_tokens=32, **QUICK) as llm:
        assert_near(torch.stack(pooled(llm, TEXTS)), expected)


@pytest.mark.parametrize(
    "settings",
    [
        {"processing_kwargs": {"chat_template": {"add_generation_prompt": True}}},
        {
            "modality_config": {"text": {"method": "forward", "method_output_name": "last_hidden_state"}},
            "module_output_name": "token_embeddings",
        },
    ],
)
def test_truncated_texts_with_and_without_the_chat_template(tiny_model, tmp_path, settings):
    expected = save(tiny_model, tmp_path, "lasttoken", length=48, **settings)
    with LLM(tmp_path, **QUICK) as llm:
        assert_near(torch.stack(pooled(llm, TEXTS, truncate_prompt_tokens=48)), expected)


def test_real_weights(tmp_path):
    expected = save(SMOLLM, tmp_path, "mean", "normalize")
    with LLM(tmp_path, max_num_batched_tokens=32) as llm:
        assert_near(torch.stack(pooled(llm, TEXTS)), expected)
