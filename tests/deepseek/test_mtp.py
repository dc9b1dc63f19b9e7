"""The multi-token prediction head as a proposer."""

import pytest
import torch
from safetensors.torch import load_file

from jumar import LLM, ConfigError, ModelError, SamplingParams
from jumar.worker.speculation.draft_model import HeadProposer
from tests.support.checkpoints import save_tiny
from tests.support.deepseek import HEAD, V3, add_good_head, rewrite
from tests.support.parity import load_oracle
from tests.support.speculation import CRAMPED, EDITED, PLAIN, PROMPTS, answers, stats, whimsical_drafts

MTP = {"method": "mtp", "num_speculative_tokens": 3}


@pytest.fixture(scope="module")
def predictable(tmp_path_factory):
    return rewrite(save_tiny(tmp_path_factory.mktemp("predictable"), "deepseek_v3", **V3), add_good_head)


def speculate(folder, settings, **options):
    with LLM(folder, **options) as llm:
        expected = answers(llm, settings)
    with whimsical_drafts(), LLM(folder, speculative_config=MTP, **options) as llm:
        assert answers(llm, settings) == expected
        head = llm.graph_report()["draft"]
        assert (head["mode"], head["verified"], head["steps"]["eager"]) == ("FULL", True, 0)
        return stats(llm)


def test_a_bad_head_changes_no_answer(v3):
    seen = speculate(v3, EDITED, **CRAMPED)
    assert seen.preemptions and seen.drafts.tokens > 2 * sum(seen.drafts.accepted)


@pytest.mark.usefixtures("forked_ranks")
@pytest.mark.parametrize(
    "options",
    [
        CRAMPED,
        pytest.param({"tensor_parallel_size": 2, "enable_expert_parallel": True}, marks=pytest.mark.heavy),
    ],
    ids=["cramped", "two ranks"],
)
def test_a_good_head_is_accepted(predictable, options, record_property):
    drafts = speculate(predictable, PLAIN, **options).drafts
    record_property("accepted", (sum(drafts.accepted), drafts.tokens))
    assert sum(drafts.accepted) > 0.9 * drafts.tokens > 50


@torch.no_grad()
def head_guesses(oracle, tensors, tokens, count):
    """transformers' own head, with the last layer's weights as `add_head` gives it."""
    from transformers.modeling_layers import MtpLayer

    body = oracle.model
    head = MtpLayer(oracle.config, type(body.layers[1]), type(body.norm), 1)
    head.mtp_block, head.post_norm.weight.data = body.layers[1], tensors[f"{HEAD}shared_head.norm.weight"]
    for name in ("enorm", "hnorm", "eh_proj"):
        getattr(head, name).weight.data = tensors[f"{HEAD}{name}.weight"]
    hidden, following = body(torch.tensor([tokens[:-1]])).last_hidden_state, tokens[1:]
    for _ in range(count):
        positions = torch.arange(len(following))[None]
        mask = torch.full((1, 1, len(following), len(following)), -torch.inf).triu(1)
        embeddings = body.embed_tokens(torch.tensor([following]))
        last = head(embeddings, hidden, body.rotary_emb(hidden, positions), mask, positions, None)[:, -1:]
        hidden, following = torch.cat([hidden, last], 1), [*following, int(oracle.lm_head(last).argmax())]
    return following[-count:]


def test_drafts_are_those_of_transformers_head(v3, monkeypatch):
    made, propose = [], HeadProposer.propose

    def recording(self, advances, hidden):
        drafts = propose(self, advances, hidden)
        made.extend((a.tokens[: a.confirmed + 1], drafts[a.seq_id]) for a in advances if a.seq_id in drafts)
        return drafts

    monkeypatch.setattr(HeadProposer, "propose", recording)
    options = {"enable_prefix_caching": False, "max_num_batched_tokens": 17}
    with whimsical_drafts(), LLM(v3, speculative_config=MTP | {"method": "deepseek_mtp"}, **options) as llm:
        llm.generate(PROMPTS[-3:], SamplingParams(temperature=0, max_tokens=16), use_tqdm=False)
    oracle, tensors = load_oracle(v3), load_file(v3 / "model.safetensors")
    assert sum(len(draft) == 3 for _, draft in made) > 5
    for tokens, draft in made:
        assert draft == head_guesses(oracle, tensors, tokens, len(draft))


def test_what_cannot_work_is_refused(v3, tiny_model, tmp_path):
    with pytest.raises(ConfigError, match="Qwen3ForCausalLM has none"):
        LLM(tiny_model, speculative_config=MTP)
    with pytest.raises(ModelError, match=r"lacks the tensor 'model\.layers\.2\."):
        LLM(save_tiny(tmp_path, "deepseek_v3", **V3), speculative_config=MTP)
    for key, value in (("model", "other"), ("quantization", "int8")):
        with pytest.raises(ConfigError, match=f"method mtp takes no {key}"):
            LLM(v3, speculative_config=MTP | {key: value})
