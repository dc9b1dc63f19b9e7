"""DeepSeek as an embedder and a classifier, against transformers."""

from jumar import LLM
from tests.support.checkpoints import save_tiny
from tests.support.deepseek import V2
from tests.support.pooling import (
    PAD,
    PROMPTS,
    QUICK,
    assert_all_near,
    hidden_states,
    pooled,
    save_as,
    scores,
    unit,
)


def test_v3_embeds_and_leaves_its_prediction_head_unread(v3):
    states = [hidden_states(v3, tokens) for tokens in PROMPTS]
    with LLM(v3, task="embed", max_model_len=256, max_num_batched_tokens=64, **QUICK) as llm:
        for _ in ("computed", "from the prefix cache"):
            assert_all_near(pooled(llm), [unit(rows[-1]) for rows in states])
        assert_all_near(pooled(llm, pooling_task="token_embed"), map(unit, states))


def test_a_v2_classifier(tmp_path):
    source = save_tiny(tmp_path / "source", "deepseek_v2", **V2)
    folder = save_as(source, tmp_path / "classifier", "ForSequenceClassification", pad_token_id=PAD)
    with LLM(folder, max_model_len=256, **QUICK) as llm:
        assert_all_near(pooled(llm), [scores(folder, tokens).softmax(-1) for tokens in PROMPTS])
