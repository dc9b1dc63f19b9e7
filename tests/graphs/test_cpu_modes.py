"""Graph modes, sizes and foreign modules in an engine on the CPU."""

import functools

import pytest
import torch
from torch import nn

from jumar.graphs.recorder import Recorder
from jumar.models.qwen3 import Qwen3ForCausalLM
from tests.support.sim.harness import run_engine
from tests.support.sim.planted import count_experts, in_each_layer, site_of, with_function

# All prompts fit the first step, of 43 rows. Then come decodes of 5, 4, 3 and 1 rows.
STEPS = 5


@pytest.fixture(scope="module")
def run(tiny_model):
    return functools.partial(run_engine, tiny_model, max_num_batched_tokens=64, max_num_seqs=8)


@pytest.fixture(scope="module")
def eager(run, right_answers):
    answers = run(enforce_eager=True).answers
    assert answers == right_answers
    return answers


@pytest.fixture
def captures(monkeypatch):
    """The eager pieces of each graph that is captured."""
    seen, capture = [], Recorder.capture

    def spy(self, run, pieces, *rest):
        seen.append(sorted(pieces))
        return capture(self, run, pieces, *rest)

    monkeypatch.setattr(Recorder, "capture", spy)
    return seen


@pytest.mark.parametrize(
    ("config", "mode", "sizes", "replayed"),
    [
        (None, "FULL", [64], STEPS),
        ({"cudagraph_mode": "FULL"}, "FULL", [64], STEPS),
        ({"cudagraph_mode": "FULL_AND_PIECEWISE"}, "FULL_AND_PIECEWISE", [64], STEPS),
        ({"cudagraph_mode": "FULL_DECODE_ONLY"}, "FULL_DECODE_ONLY", [64], STEPS - 1),
        ({"cudagraph_mode": "PIECEWISE"}, "PIECEWISE", [64], STEPS),
        ({"cudagraph_mode": "NONE"}, "NONE", [], 0),
        (0, "NONE", [], 0),
        ({"cudagraph_capture_sizes": [1, 3, 500]}, "FULL", [1, 3, 64], STEPS),
        ({"cudagraph_capture_sizes": [4, 1], "cudagraph_num_of_warmups": 2}, "FULL", [1, 4], 3),
        ({"max_capture_size": 8}, "FULL", [8], STEPS - 1),
        ({"level": 3, "splitting_ops": ["vllm.unified_attention"]}, "PIECEWISE", [64], STEPS),
    ],
)
def test_every_configuration_gives_the_same_bits(run, eager, config, mode, sizes, replayed):
    report, answers, _ = run(compilation_config=config)
    assert answers == eager
    assert (report["mode"], report["sizes"], report["verified"]) == (mode, sizes, mode != "NONE")
    assert report["steps"] == {"replayed": replayed, "eager": STEPS - replayed}
    assert report["hazards"] == report["fallbacks"] == []


@pytest.mark.parametrize(
    ("ops", "pieces"),
    [
        (None, in_each_layer("self_attn.attn")),
        (["vllm::unified_attention_with_output"], in_each_layer("self_attn.attn")),
        (["aten::neg"], in_each_layer("mlp.planted")),
        ([], []),
    ],
)
def test_splitting_ops_choose_the_pieces(run, eager, captures, ops, pieces):
    config = {"cudagraph_mode": "PIECEWISE", "splitting_ops": ops, "cudagraph_capture_sizes": [64]}
    assert run(with_function(lambda x: x.neg().neg()), compilation_config=config).answers == eager
    assert captures == [pieces]


class TorchMLP(nn.Module):
    def __init__(self, width, intermediate_size):
        super().__init__()
        self.gate_proj = nn.Linear(width, intermediate_size, bias=False)
        self.up_proj = nn.Linear(width, intermediate_size, bias=False)
        self.down_proj = nn.Linear(intermediate_size, width, bias=False)

    def forward(self, x):
        return self.down_proj(torch.nn.functional.silu(self.gate_proj(x)) * self.up_proj(x))


class WithTorchMLP(Qwen3ForCausalLM):
    def build_mlp(self, index):
        return TorchMLP(self.hidden_size, self.config.size("intermediate_size"))


@pytest.mark.parametrize("mode", ["FULL", "FULL_AND_PIECEWISE"])
def test_plain_torch_modules_are_loaded_and_captured(run, right_answers, mode):
    report, answers, warnings = run(WithTorchMLP, compilation_config={"cudagraph_mode": mode})
    assert answers == right_answers
    assert (report["mode"], report["steps"]["eager"], warnings) == (mode, 0, [])
    assert len(report["sizes"]) > 1


def test_bincount_is_named_and_runs_as_a_piece(run, eager):
    report, answers, _ = run(with_function(count_experts))
    assert answers == eager
    assert (report["pieces"], report["steps"]["eager"]) == (in_each_layer("mlp.planted"), 0)
    assert {(h["file"], h["line"]) for h in report["hazards"]} == {site_of(count_experts, "bincount")}


def test_hazards_that_only_large_batches_meet_cost_one_retry_and_bring_more_sizes(run, eager, captures):
    report, answers, _ = run(with_function(lambda x: count_experts(x) if len(x) > 32 else x))
    assert answers == eager
    assert len(report["sizes"]) > 1
    assert captures == [[]] + [in_each_layer("mlp.planted")] * len(report["sizes"])


def test_padding_that_reaches_real_rows_leaves_the_engine_eager(run, eager):
    report, answers, (warning,) = run(with_function(lambda x: x + 0 * x.amax()))
    assert answers == eager
    assert report["mode"] == "NONE" and "failed verification" in warning


def test_a_piece_that_changes_shape_while_serving_ends_the_graphs_and_not_the_request(run, eager):
    class Growing(nn.Module):
        extra = 0

        def forward(self, batch):
            return torch.zeros(1 + self.extra + 0 * len(batch.host.lengths))

    class Planted(Qwen3ForCausalLM):
        def __init__(self, config, context):
            super().__init__(config, context)
            self.growing = Growing()

        def forward(self, embeddings, batch):
            return super().forward(embeddings, batch) + self.growing(batch).sum()

    report, answers, warnings = run(Planted, meddle=lambda model: setattr(model.growing, "extra", 1))
    assert answers == eager
    assert report["mode"] == "NONE" and "the eager piece growing returned" in warnings[-1]


def test_a_weight_changed_in_place_reaches_the_graphs(run, eager):
    def double(model):
        model.model.norm.norm.weight.mul_(2)

    report, answers, _ = run(meddle=double)
    assert report["steps"]["eager"] == 0
    assert answers == run(meddle=double, enforce_eager=True).answers != eager


@pytest.mark.parametrize(
    "limits",
    [
        {"num_gpu_blocks_override": 1, "block_size": 32},
        {"num_gpu_blocks_override": 2},
        {"block_size": 1, "num_gpu_blocks_override": 40},
        {"max_num_seqs": 1, "max_num_batched_tokens": 1},
    ],
)
def test_verification_fits_the_smallest_engines(run, eager, limits):
    report, answers, warnings = run(compilation_config={"cudagraph_mode": "FULL_AND_PIECEWISE"}, **limits)
    assert (answers, report["verified"], warnings) == (eager, True, [])
