"""Where the layers are divided, what each stage holds, and what is refused."""

import itertools
import random
from dataclasses import replace

import pytest
import torch

from jumar import LLM, ConfigError, ModelRegistry
from jumar.config.graphs import GraphMode
from jumar.config.options import EngineOptions
from jumar.executor.spec import make_spec
from jumar.executor.startup import load_chosen_config, model_source
from jumar.graph_reports import Fallback, graph_report, merge_stage_reports
from jumar.loading.model_loader import load_weights
from jumar.loading.weights import Checkpoint
from jumar.models.conversions import balanced_counts
from jumar.models.qwen3 import Qwen3ForCausalLM
from jumar.ops.backend import Memory
from jumar.ops.group import Group
from jumar.ops.operators import Operators
from jumar.worker.sizing import fit_stages
from tests.support.checkpoints import save_tiny
from tests.support.cli import SHAPE, verdict
from tests.support.sizing import FOOTPRINT, GIB, MODEL, Uncapped, suggested_length

PARTITION = "VLLM_PP_LAYER_PARTITION"


def spec_of(model, stages, **options):
    options = EngineOptions(str(model), pipeline_parallel_size=stages, **options)
    return make_spec(options, load_chosen_config(options, model_source(options)))


def counts(model, stages, **options):
    return [len(stage.layers) for stage in spec_of(model, stages, **options).stages]


def test_no_other_split_is_more_even():
    def unevenness(costs, bounds):
        return sum(sum(costs[start:end]) ** 2 for start, end in itertools.pairwise([0, *bounds]))

    rng = random.Random(0)
    for _ in range(100):
        costs = rng.choices([1, 2, 9, 40], k=rng.randint(1, 8))
        stages = rng.randint(1, len(costs))
        chosen = balanced_counts(costs, stages)
        assert (len(chosen), sum(chosen)) == (stages, len(costs)) and min(chosen) > 0
        splits = itertools.combinations(range(1, len(costs)), stages - 1)
        best = min(unevenness(costs, [*split, len(costs)]) for split in splits)
        assert unevenness(costs, itertools.accumulate(chosen)) == best


def test_the_output_head_counts_unless_the_model_pools():
    assert counts(SHAPE, 2) == [17, 11]
    assert counts(SHAPE, 2, task="embed") == [14, 14]


def test_the_environment_can_choose_the_split(monkeypatch):
    monkeypatch.setenv(PARTITION, "1, 20,7")
    assert counts(SHAPE, 3) == [1, 20, 7]


@pytest.mark.parametrize("text", ["14", "14,15", "0,28", "-1,29", "a,b", "14,14,", "9,9,10"])
def test_a_split_that_does_not_fit_is_refused(monkeypatch, text):
    monkeypatch.setenv(PARTITION, text)
    with pytest.raises(ConfigError, match=f"{PARTITION}=.* 2 positive numbers.* 28 layers, as in 14,14"):
        counts(SHAPE, 2)


@pytest.mark.parametrize("tied", [False, True])
def test_each_stage_reads_only_its_own_tensors(tmp_path, tied):
    files = [save_tiny(tmp_path, num_hidden_layers=3, tie_word_embeddings=tied) / "model.safetensors"]
    spec, read = spec_of(tmp_path, 3), []
    for stage in spec.stages:
        model, checkpoint = (
            spec.build(Operators(torch.device("cpu")), torch.float32, Group(), stage),
            Checkpoint(files),
        )
        load_weights(model, model.context, checkpoint)
        names = set(Checkpoint(files).unread()).difference(checkpoint.unread())
        read.append({name.removeprefix("model.").removeprefix("layers.").split(".")[0] for name in names})
    assert read == [{"embed_tokens", "0"}, {"1"}, {"2", "norm", "embed_tokens" if tied else "lm_head"}]


class OwnForward(Qwen3ForCausalLM):
    def forward(self, embeddings, batch):
        return super().forward(embeddings, batch) + embeddings


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pipeline_parallel_size": 3}, "more than the model's 2 layers.* Use at most 2"),
        ({"distributed_executor_backend": "uni"}, "runs one rank"),
        ({"speculative_config": {"method": "mtp", "num_speculative_tokens": 1}}, "method mtp. Choose ngram"),
        ({"speculative_config": {"model": "any", "num_speculative_tokens": 1}}, "draft_model. Choose ngram"),
        (
            {"hf_overrides": {"architectures": ["OwnForward"]}},
            "OwnForward overrides forward.* Move that work",
        ),
        ({"model_impl": "transformers"}, "runs through transformers.* Set pipeline_parallel_size to 1"),
    ],
)
def test_what_does_not_combine_is_refused_before_any_worker_starts(tiny_model, monkeypatch, options, message):
    monkeypatch.delattr("jumar.executor.workers.Child")
    ModelRegistry.register_model("OwnForward", OwnForward)
    with pytest.raises(ConfigError, match=message):
        LLM(tiny_model, **{"pipeline_parallel_size": 2} | options)


def sized(*footprints, **options):
    stages = [(Memory(4 * GIB, 4 * GIB), footprint) for footprint in footprints]
    return fit_stages(EngineOptions("model", **options), MODEL, Uncapped, stages, ranks=len(stages))


def test_the_tightest_stage_sets_the_number_of_blocks():
    light, heavy = replace(FOOTPRINT, measured_work=GIB), replace(FOOTPRINT, measured_work=2 * GIB)
    both = sized(light, heavy)
    assert (both.stage, both.capacity) == (1, sized(heavy).capacity)
    assert both.capacity.num_blocks < sized(light).capacity.num_blocks
    with pytest.raises(ConfigError, match=r"In pipeline stage 1: max_model_len=32000 does not fit") as caught:
        sized(light, heavy, max_model_len=32_000)
    assert sized(light, heavy, max_model_len=suggested_length(caught.value))
    with pytest.raises(ConfigError, match="In pipeline stage 0: The model does not fit"):
        sized(replace(heavy, weights=3 * GIB), light)


def test_a_stage_that_has_given_up_its_graphs_shows_in_the_report():
    lost = Fallback("FULL", "a weight moved", "Update weights in place.")
    well = graph_report(GraphMode.FULL, [8], True, (), ["piece"], (), {"replayed": 5, "eager": 0})
    ill = graph_report(GraphMode.NONE, (), False, (), (), [lost], {"replayed": 2, "eager": 3})
    assert merge_stage_reports([well, well]) == well
    assert merge_stage_reports([well, ill, well]) == ill | {"pieces": ["piece"]}


def test_check_predicts_the_engine(capsys, tmp_path, forked_ranks):
    save_tiny(tmp_path, num_hidden_layers=5, head_dim=32)  # which no CPU build pads
    found = verdict(capsys, tmp_path, "-pp", 2, "--kv-cache-memory-bytes", 5_000_000)
    with LLM(tmp_path, pipeline_parallel_size=2, kv_cache_memory_bytes=5_000_000) as llm:
        assert found["graphs"] == llm.graph_report() and found["graphs"]["verified"]
    # The longer stage has 3 layers of 2 heads, with keys and values of 32 floats, in blocks of 16 tokens.
    assert found["kv_cache_tokens"] == 5_000_000 // (3 * 2 * 2 * 32 * 4) // 16 * 16
    assert "2 stages with 3, 2 layers" in found["notes"][0]


@pytest.mark.heavy
def test_check_gives_each_planned_device_its_own_streams(capsys, forked_ranks):
    flags = SHAPE, "--device", "ascend-a2", "--compilation-config", '{"cudagraph_mode": "PIECEWISE"}'
    whole, split = verdict(capsys, *flags, "-tp", 2), verdict(capsys, *flags, "-tp", 2, "-pp", 2)
    assert not split["problems"] and split["weight_bytes"] < 0.75 * whole["weight_bytes"]
    assert len(split["graphs"]["sizes"]) > len(whole["graphs"]["sizes"])
