"""The option, the memory that it takes, and the metrics."""

import json

import pytest
import torch

from jumar import LLM, ConfigError, JumarError, SamplingParams
from jumar.config.options import EngineOptions
from tests.support.checkpoints import save_tiny
from tests.support.cli import verdict
from tests.support.server import Server
from tests.support.speculation import draft_model, ngram


def parsed(**keys):
    return EngineOptions(model="m", speculative_config={"num_speculative_tokens": 2} | keys).speculation


def test_vllms_defaults():
    def lookups(**keys):
        config = parsed(model="[ngram]", **keys)
        return config.method, config.prompt_lookup_min, config.prompt_lookup_max

    assert lookups() == ("ngram", 5, 5)
    assert lookups(prompt_lookup_max=3) == lookups(prompt_lookup_min=3) == ("ngram", 3, 3)
    assert parsed(model="small", parallel_drafting=False, revision=None).method == "draft_model"
    assert EngineOptions(model="m", speculative_config={}).speculation is None


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"method": "eagle3", "model": "head"}, "method must be one of ngram, draft_model.*'eagle3'"),
        ({}, "model is missing"),
        (ngram(model="small"), "takes no model"),
        (ngram(num_speculative_tokens=None), "num_speculative_tokens is missing"),
        (ngram(num_speculative_tokens=10**6), "at most 64"),
        (ngram(prompt_lookup_min=4), "prompt_lookup_min=4 is above prompt_lookup_max=3"),
        (ngram(prompt_lookup_maximum=4), "did you mean prompt_lookup_max"),
        (ngram(speculative_token_tree="[(0,)]"), "speculative_token_tree=.* is not supported"),
    ],
)
def test_a_wrong_key_is_refused_by_name(keys, message):
    with pytest.raises(ConfigError, match=f"^speculative_config: .*{message}"):
        parsed(**keys)


def test_a_draft_model_that_cannot_serve_is_refused(tiny_model, small_draft, tmp_path):
    foreign = save_tiny(tmp_path / "foreign", vocab_size=1000)
    for config, ranks, message in (
        (draft_model(foreign), 1, "has 1000 tokens .* the same tokenizer"),
        (draft_model(tmp_path), 1, "speculative_config: .* no config.json"),
        (draft_model(small_draft, draft_tensor_parallel_size=2), 1, "must be 1 or"),
        (draft_model(small_draft), 2, "Set draft_tensor_parallel_size to 1"),
    ):
        with pytest.raises(JumarError, match=message):
            LLM(tiny_model, speculative_config=config, tensor_parallel_size=ranks)


def test_a_pooling_model_is_refused(tiny_model):
    with pytest.raises(ConfigError, match="generates no tokens"):
        LLM(tiny_model, task="embed", speculative_config=ngram())


def test_check_counts_the_draft_model(capsys, unpadded_model, tmp_path):
    shape = {"head_dim": 32, "num_hidden_layers": 1, "num_key_value_heads": 1}
    small_draft = save_tiny(tmp_path, "llama", torch.bfloat16, **shape)
    cache, config = ("--kv-cache-memory-bytes", 1_000_000), draft_model(small_draft)
    target, draft = (
        verdict(capsys, model, *cache, "--enforce-eager") for model in (unpadded_model, small_draft)
    )
    both = verdict(capsys, unpadded_model, *cache, "--speculative-config", json.dumps(config))
    assert both["weight_bytes"] == target["weight_bytes"] + draft["weight_bytes"]
    # Keys and values of 32: two layers of two heads in fp32, and one of one in bf16.
    assert both["kv_cache_bytes"] == both["kv_cache_tokens"] * 64 * (4 * 4 + 2) <= 1_000_000
    with LLM(unpadded_model, kv_cache_memory_bytes=1_000_000, speculative_config=config) as llm:
        assert both["graphs"] == llm.graph_report()
    assert both["graphs"]["draft"]["verified"]


@pytest.mark.filterwarnings("ignore:deprecated$")
def test_a_server_streams_the_same_text_and_counts_its_drafts(tiny_model):
    bias = {"65": 30, "66": 30}
    with LLM(tiny_model) as llm:
        params = SamplingParams(temperature=0, max_tokens=200, logit_bias={65: 30, 66: 30})
        right = llm.generate("ABAB", params, use_tqdm=False)[0].outputs[0].text
    with Server(tiny_model, "--speculative_config", json.dumps(ngram())) as server:

        def count(name, **labels):
            return server.metric(f"vllm:spec_decode_num_{name}_total", **labels)

        assert count("accepted_tokens_per_pos", position="3") == count("drafts") == 0
        stream = server.complete("ABAB", temperature=0, max_tokens=200, logit_bias=bias, stream=True)
        assert "".join(part.choices[0].text for part in stream) == right
        server.wait_until_idle()
        by_position = [count("accepted_tokens_per_pos", position=str(position)) for position in range(4)]
        assert by_position == sorted(by_position, reverse=True) and 0 < by_position[0] <= count("drafts")
        assert sum(by_position) == count("accepted_tokens") <= count("draft_tokens") <= 4 * count("drafts")
        # Each step gives one token, and those that it accepted.
        assert server.request("/v1/graphs").json()["steps"]["replayed"] + count("accepted_tokens") == 200
