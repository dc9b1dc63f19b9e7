"""Memory that is made resident while torch loads goes to the weights, and never exceeds them."""

import json
from pathlib import Path

import pytest
import torch

from jumar.backends.cpu import _fewest_weights
from jumar.backends.cpu.memory import WeightHeap
from jumar.backends.cpu.pages import current_stock, stocked
from jumar.config.model import ModelConfig

MIB = 1 << 20
SHAPES = Path(__file__).parents[3] / "benchmarks" / "shapes"


def test_the_first_heap_takes_the_stock_and_nothing_zeroes_it_afterwards():
    with stocked(96 * MIB):
        stock = current_stock.get()
        heap = WeightHeap()
        first, second = (heap.take((70 * MIB,), torch.int8).fill_(1) for _ in range(2))
        assert second.data_ptr() == first.data_ptr() + 70 * MIB
        assert stock.resident_bytes() == 0
        other = WeightHeap().take((MIB,), torch.int8)
    assert first.min() == second.min() == 1
    assert not other.any()


@pytest.mark.parametrize(("shape", "weights"), [("qwen3-0.6b", 596_049_920), ("smollm2-135m", 134_515_008)])
def test_the_stock_is_nearly_all_of_a_dense_model(shape, weights):
    hf = json.loads((SHAPES / shape / "config.json").read_text())
    model = ModelConfig(shape, (), hf, hf["vocab_size"], 1)
    assert 0.99 * weights < _fewest_weights(model) < weights


def test_sizes_that_are_not_numbers_are_left_for_the_model_to_refuse():
    assert _fewest_weights(ModelConfig("odd", (), {"hidden_size": "wide"}, 100, 1)) == 0
