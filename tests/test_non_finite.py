"""NaN and infinity: in a weight they stop the start, and in one request's values they end only that request."""

import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from jumar import LLM, EngineError, ModelError, SamplingParams, StructuredOutputsParams
from jumar.steps import NOT_FINITE
from jumar.worker.speculation.ngram import NgramProposer
from tests.support.ascend import SMALL as SMALL_ON_NPU
from tests.support.ascend import graphs
from tests.support.checkpoints import DATA, save_tiny
from tests.support.engine import model_of, stats_of
from tests.support.server import Server, reply_to
from tests.support.speculation import draft_model, ngram, whimsical_drafts

EMBEDDING, DOWN = "model.embed_tokens.weight", "model.layers.1.mlp.down_proj.weight"
POISON = 271
"""The token whose embedding is NaN. No trial at start-up has it."""
PREFIX = list(range(40, 72))
HEALTHY = [[*PREFIX, 3], [7], [9, 200, 31]]
SCORED = SamplingParams(seed=1, max_tokens=6, logprobs=1, ignore_eos=True, logit_bias={POISON: -100})
WAYS = [
    SamplingParams(temperature=0),
    SamplingParams(seed=1, top_k=5, top_p=0.9, logprobs=2),
    SamplingParams(seed=1, repetition_penalty=1.3, logit_bias={4: 5.0}, min_tokens=2),
    SamplingParams(temperature=0, structured_outputs=StructuredOutputsParams(regex="[ab]+")),
    SamplingParams(max_tokens=1, prompt_logprobs=1),
]
DRAWS_POISON = SamplingParams(temperature=0, max_tokens=5, logprobs=0, logit_bias={POISON: 100})


def damaged(source, folder, name, index, value):
    shutil.copytree(source, folder, dirs_exist_ok=True)
    (file,) = folder.glob("*.safetensors")
    tensors = {key: tensor.clone() for key, tensor in load_file(file).items()}
    tensors[name][index] = value
    save_file(tensors, file)
    return folder


@pytest.fixture(scope="module")
def poisoned(tiny_model, tmp_path_factory):
    return damaged(tiny_model, tmp_path_factory.mktemp("poisoned"), EMBEDDING, (POISON, 5), torch.nan)


# At start-up


@pytest.mark.parametrize(
    ("name", "value", "options", "message"),
    [
        (DOWN, torch.nan, {}, "holds NaN"),
        (DOWN, -torch.inf, {"enforce_eager": True}, "holds NaN or infinity"),
        (DOWN, torch.nan, {"quantization": "int8"}, "holds NaN"),
        (DOWN, torch.inf, {"quantization": "int8"}, "holds NaN or infinity"),
        (DOWN, -1e5, {"dtype": "float16"}, "holds a value of magnitude 100000, which overflows float16"),
        ("lm_head.weight", torch.nan, {}, "holds NaN"),
        ("model.norm.weight", torch.nan, {}, "holds NaN"),
    ],
)
def test_a_broken_weight_is_named(tiny_model, tmp_path, name, value, options, message):
    index = -1 if "norm" in name else (-1, 3)
    with pytest.raises(ModelError, match=f"'{name}' {message}"):
        LLM(damaged(tiny_model, tmp_path, name, index, value), **options)


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("tiny-qwen3-moe", "model.layers.0.mlp.gate.weight"),
        ("tiny-qwen3-moe", "model.layers.0.mlp.experts.3.up_proj.weight"),
        ("tiny-qwen3-moe-w8a8", "model.layers.0.mlp.experts.3.up_proj.weight_scale"),
    ],
)
def test_so_is_one_that_a_trial_might_never_meet(tmp_path, source, name):
    with pytest.raises(ModelError, match=f"'{name}' holds NaN or infinity"):
        LLM(damaged(DATA / source, tmp_path, name, -1, -torch.inf))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"enforce_eager": True},
        {"verify_graphs": False},
        {"quantization": "int8"},
        pytest.param({"tensor_parallel_size": 2}, marks=pytest.mark.heavy),
        pytest.param({"pipeline_parallel_size": 2}, marks=pytest.mark.heavy),
    ],
    ids=str,
)
def test_finite_weights_that_overflow_stop_the_start_at_their_layer(
    tiny_model, tmp_path, forked_ranks, options
):
    folder = damaged(tiny_model, tmp_path, "model.layers.0.post_attention_layernorm.weight", ..., 1e30)
    with pytest.raises(ModelError, match=r"first in model\.layers\.0\.mlp") as caught:
        LLM(folder, **options)
    assert "graph" not in str(caught.value)


# At run time


def check_requests(folder, exact=True, **options):
    """Healthy prompts answer alike beside broken ones, after them in their blocks, and with none."""

    def healthy(outputs):
        answers = [output.outputs[0] for output in outputs[-len(HEALTHY) :]]
        assert [answer.finish_reason for answer in answers] == ["length"] * len(HEALTHY)
        return answers if exact else [answer.token_ids for answer in answers]

    broken = [[*PREFIX, POISON, *range(40)]] * len(WAYS)  # the poison shares a chunk with the prefix
    with LLM(folder, **{"max_num_batched_tokens": 48} | options) as llm:
        expected = healthy(llm.generate(HEALTHY, SCORED, use_tqdm=False))
        llm.reset_prefix_cache()
        prompts = [*broken, *[[5, POISON]] * len(WAYS), [5], *HEALTHY]
        outputs = llm.generate(prompts, [*WAYS, *WAYS, DRAWS_POISON, *[SCORED] * 3], use_tqdm=False)
        failed = [output.outputs[0] for output in outputs[: -len(HEALTHY)]]
        assert {(answer.finish_reason, answer.stop_reason) for answer in failed} == {("error", NOT_FINITE)}
        assert [answer.token_ids for answer in failed] == [[]] * 2 * len(WAYS) + [[POISON]]
        assert healthy(outputs) == expected

        llm.reset_prefix_cache()
        llm.generate(broken[:1], WAYS[0], use_tqdm=False)
        outputs = llm.generate(HEALTHY, SCORED, use_tqdm=False)
        # A pipeline cuts prompts finer, so there the first block is full some steps before the poison.
        assert outputs[0].num_cached_tokens == (16 if "pipeline_parallel_size" in options else 0)
        assert healthy(outputs) == expected
        assert stats_of(llm).used_blocks == 0
        return llm.graph_report()["fallbacks"]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"enforce_eager": True, "block_size": 4, "num_gpu_blocks_override": 26},
        {"quantization": "int8"},
        {"speculative_config": ngram()},
        pytest.param({"tensor_parallel_size": 2}, marks=pytest.mark.heavy),
        pytest.param({"pipeline_parallel_size": 2}, marks=pytest.mark.heavy),
    ],
    ids=str,
)
def test_only_the_broken_requests_end(poisoned, forked_ranks, options):
    assert check_requests(poisoned, **options) == []


def test_with_overlapped_steps(device_process, poisoned):
    options = {"dtype": "float32", "compilation_config": {"cudagraph_capture_sizes": [8]}}
    late = {"asynchronous": True, "queues_operators": True}
    assert device_process.call(check_requests, poisoned, exact=False, device=late, **options) == []


@pytest.mark.heavy
@pytest.mark.parametrize("chip", ["a2", "310p"])
def test_on_ascend(npu_host, tmp_path, chip):
    model = save_tiny(tmp_path / "model", dtype=torch.float16, head_dim=128)
    folder = damaged(model, tmp_path / "poisoned", EMBEDDING, (POISON, 5), torch.nan)
    options = SMALL_ON_NPU | graphs(sizes=[4])
    assert npu_host.call(check_requests, folder, exact=False, npu={"chip": chip}, **options) == []


def test_a_wrong_guess_that_is_broken_changes_no_answer(poisoned, monkeypatch):
    def guess_poison(proposer, advances, hidden):
        return {advance.seq_id: [POISON, 1] for advance in advances}

    monkeypatch.setattr(NgramProposer, "propose", guess_poison)
    with LLM(poisoned) as llm:
        expected = [output.outputs for output in llm.generate(HEALTHY, SCORED, use_tqdm=False)]
    with whimsical_drafts(), LLM(poisoned, speculative_config=ngram()) as llm:
        assert [output.outputs for output in llm.generate(HEALTHY, SCORED, use_tqdm=False)] == expected
        assert stats_of(llm).drafts.drafts


def test_a_broken_draft_model_changes_no_answer(tiny_model, poisoned):
    prompts, params = [[5, POISON, 6], [7]], replace(SCORED, max_tokens=12)
    with LLM(tiny_model) as llm:
        expected = [output.outputs for output in llm.generate(prompts, params, use_tqdm=False)]
    with whimsical_drafts(), LLM(tiny_model, speculative_config=draft_model(poisoned)) as llm:
        assert [output.outputs for output in llm.generate(prompts, params, use_tqdm=False)] == expected


def test_logits_that_overflow_from_finite_hidden_states(tiny_model):
    with LLM(tiny_model, enforce_eager=True) as llm:
        model = model_of(llm)
        ruin = torch.zeros(272).index_fill(0, torch.tensor(4), torch.inf)  # a token that the grammar masks
        model.lm_head.register_forward_hook(lambda module, inputs, logits: logits + ruin)
        outputs = llm.generate([[5, 6]] * len(WAYS), WAYS, use_tqdm=False)
    assert [output.outputs[0].stop_reason for output in outputs] == [NOT_FINITE] * len(WAYS)


def test_pooling_raises_and_caches_nothing(poisoned):
    with LLM(poisoned, task="embed") as llm:
        with pytest.raises(EngineError, match="not finite"):
            llm.embed([[*PREFIX, POISON]], use_tqdm=False)
        (output,) = llm.embed([[*PREFIX, 3]], use_tqdm=False)
    assert output.num_cached_tokens == 0 and torch.tensor(output.outputs.embedding).isfinite().all()


@pytest.mark.heavy
def test_the_server_answers_500_and_counts_it(poisoned):
    with Server(poisoned) as server:
        assert server.metric("vllm:corrupted_requests_total") == 0
        reply = server.request("/v1/completions", {"prompt": [5, POISON]})
        assert (reply.status, reply.error["code"]) == (500, "non_finite_output")
        streamed = reply_to(server.send("/v1/completions", {"prompt": [5, POISON], "stream": True}))
        assert b"non_finite_output" in streamed.content
        assert server.complete([5, 6], max_tokens=2, temperature=0).usage.completion_tokens == 2
        assert server.metric("vllm:corrupted_requests_total") == 2
        assert server.metric("vllm:request_success_total", finished_reason="error") == 2
