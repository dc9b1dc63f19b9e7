"""Published checkpoints against sentence-transformers, and the example that uses them."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

from jumar import LLM
from tests.support.pooling import assert_near, pooled, unit

pytestmark = pytest.mark.heavy

TEXTS = [
    "A jumar grips the rope.",
    "Hi",
    "  Grüße aus Zürich,  naïve CAFÉ!\n世界は広い。 Привет 🙂 ",
    "Berlin had a population of 3,520,031 registered inhabitants in an area of 891.82 square kilometers.",
    "Ascenders slide up a fixed line and lock when they are loaded, so a climber rests between moves. " * 40,
]


@pytest.mark.parametrize(
    "name",
    [
        "sentence-transformers/all-MiniLM-L6-v2",
        "sentence-transformers/all-mpnet-base-v2",
        "intfloat/e5-small-v2",
        "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    ],
)
def test_embedders(name):
    from sentence_transformers import SentenceTransformer

    expected = SentenceTransformer(name, device="cpu").encode(TEXTS, convert_to_tensor=True, batch_size=1)
    with LLM(name, dtype="float32") as llm:
        got = torch.stack(pooled(llm, TEXTS, truncate_prompt_tokens=-1))
    cosines = (unit(got.double()) * unit(expected.double())).sum(-1)
    print(
        f"{name}: 1 - cosine {1 - cosines.min():.1e}, largest difference {(got - expected).abs().max():.1e}"
    )
    assert cosines.min() > 0.9999
    assert_near(got, expected)


@pytest.mark.parametrize(
    "name", ["FacebookAI/roberta-base", "distilbert/distilbert-base-uncased-finetuned-sst-2-english"]
)
def test_other_kinds_against_transformers(name):
    from transformers import AutoModel, AutoTokenizer

    model, tokenizer = AutoModel.from_pretrained(name), AutoTokenizer.from_pretrained(name)
    with LLM(name, task="embed", pooler_config={"pooling_type": "MEAN"}) as llm, torch.no_grad():
        for text, got in zip(TEXTS, pooled(llm, TEXTS, truncate_prompt_tokens=-1), strict=True):
            states = model(**tokenizer(text, truncation=True, return_tensors="pt")).last_hidden_state
            assert_near(got, unit(states[0].mean(0)))


def test_a_cross_encoder():
    from sentence_transformers import CrossEncoder

    name, query = "cross-encoder/ms-marco-MiniLM-L6-v2", "How many people live in Berlin?"
    expected = CrossEncoder(name, device="cpu").predict(
        [(query, text) for text in TEXTS], convert_to_tensor=True
    )
    with LLM(name, dtype="float32") as llm:
        outputs = llm.score(query, TEXTS, truncate_prompt_tokens=-1, use_tqdm=False)
    got = torch.tensor([output.outputs.score for output in outputs])
    print(f"{name}: largest difference {(got - expected).abs().max():.1e}")
    assert_near(got, expected)


def test_the_retrieval_example():
    script = Path(__file__).parents[2] / "examples/retrieval.py"
    printed = subprocess.run([sys.executable, script], capture_output=True, text=True, check=True).stdout
    passages, answer = printed.split("Answer:")
    assert "1958" in passages.splitlines()[0] and "1958" in answer
