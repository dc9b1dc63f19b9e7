"""Qwen's multi-token prediction head. transformers drops it, so the oracle is put together from its modules."""

import copy

import pytest
import torch
from safetensors.torch import load_file

from jumar import LLM, ModelError, SamplingParams
from tests.support.parity import load_oracle
from tests.support.recurrent import head_drafts, save, save_with_head
from tests.support.speculation import PROMPTS

pytestmark = pytest.mark.usefixtures("serial_oracle")

MTP = {"method": "mtp", "num_speculative_tokens": 3}


@torch.no_grad()
def head_guesses(oracle, tensors, tokens, count):
    body = oracle.model

    def norm(name, x):
        layer = copy.deepcopy(body.norm)
        layer.weight.data = tensors[f"mtp.{name}.weight"]
        return layer(x)

    hidden, following = body(torch.tensor([tokens[:-1]])).last_hidden_state, tokens[1:]
    for _ in range(count):
        embeddings = norm("pre_fc_norm_embedding", body.embed_tokens(torch.tensor([following])))
        x = torch.cat([embeddings, norm("pre_fc_norm_hidden", hidden)], -1) @ tensors["mtp.fc.weight"].T
        mask = torch.full((1, 1, len(following), len(following)), -torch.inf).triu(1)
        angles = body.rotary_emb(x, torch.arange(len(following))[None])
        last = norm("norm", body.layers[1](x, position_embeddings=angles, attention_mask=mask)[:, -1:])
        hidden, following = torch.cat([hidden, last], 1), [*following, int(oracle.lm_head(last).argmax())]
    return following[-count:]


@pytest.mark.parametrize(
    ("name", "method", "changes"),
    [
        ("qwen3.5", "qwen3_5_mtp", {}),
        pytest.param("qwen3-next", "qwen3_next_mtp", {"mlp_only_layers": []}, marks=pytest.mark.heavy),
    ],
)
def test_drafts_are_those_of_the_head(tmp_path, name, method, changes):
    folder = save_with_head(tmp_path, name, **changes)
    options = {"enable_prefix_caching": False, "max_num_batched_tokens": 17}
    with head_drafts() as made, LLM(folder, speculative_config=MTP | {"method": method}, **options) as llm:
        llm.generate(PROMPTS[-2:], SamplingParams(temperature=0, max_tokens=10), use_tqdm=False)
    oracle, tensors = load_oracle(folder), load_file(folder / "model.safetensors")
    assert sum(len(draft) == 3 for _, draft in made) > 3
    for tokens, draft in made:
        assert draft == head_guesses(oracle, tensors, tokens, len(draft))


def test_a_checkpoint_without_its_head_is_refused(tmp_path):
    with pytest.raises(ModelError, match=r"lacks the tensor 'mtp\."):
        LLM(save(tmp_path), speculative_config=MTP)
