"""Memory that is made resident while torch loads goes to the weights, and never exceeds them."""

import json
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest
import torch

from jumar.backends.cpu import _fewest_weights
from jumar.backends.cpu.memory import WeightHeap
from jumar.backends.cpu.pages import prefaulted, prefaulting
from jumar.config.model import ModelConfig

MIB = 1 << 20
SHAPES = Path(__file__).parents[3] / "benchmarks" / "shapes"


@contextmanager
def fully_prefaulted(size):
    with prefaulting(size):
        memory = prefaulted.get()
        memory._toucher.join()
        yield memory


def test_heaps_share_prefaulted_memory_as_a_draft_model_and_its_target_do():
    with fully_prefaulted(16 * MIB) as memory:
        first, second, beyond = (WeightHeap().take((10 * MIB,), torch.int8) for _ in range(3))
        assert second.data_ptr() == first.data_ptr() + 10 * MIB
        assert memory.resident_bytes() == 0
        first.fill_(1), second.fill_(2)
    assert (first == 1).all() and (second == 2).all() and not beyond.any()


def test_what_the_weights_leave_is_given_back():
    process = psutil.Process()
    with fully_prefaulted(96 * MIB):
        weights = WeightHeap().take((MIB + 1,), torch.int8).fill_(1)
        before = process.memory_info().rss
    assert before - process.memory_info().rss > 90 * MIB
    assert (weights == 1).all()


def test_memory_that_cannot_be_reserved_does_not_stop_the_start():
    with prefaulting(1 << 60):
        assert not WeightHeap().take((MIB,), torch.int8).any()


@pytest.mark.parametrize(("shape", "weights"), [("qwen3-0.6b", 596_049_920), ("smollm2-135m", 134_515_008)])
def test_the_estimate_is_nearly_all_of_a_dense_model(shape, weights):
    hf = json.loads((SHAPES / shape / "config.json").read_text())
    model = ModelConfig(shape, (), hf, hf["vocab_size"], 1)
    assert 0.99 * weights < _fewest_weights(model) < weights


def test_sizes_that_are_not_numbers_are_left_for_the_model_to_refuse():
    assert _fewest_weights(ModelConfig("odd", (), {"hidden_size": "wide"}, 100, 1)) == 0
