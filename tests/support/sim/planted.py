"""Qwen3 with one fault planted. In eager execution, each gives Qwen3's answers."""

import inspect

import torch
from torch import nn

from jumar.layers import GatedMLP
from jumar.models.qwen3 import Qwen3ForCausalLM


class _MLP(GatedMLP):
    def forward(self, x):
        return super().forward(self.planted(x))


def with_module(make):
    """Qwen3 whose model.layers.N.mlp first passes its input through the submodule `planted = make()`."""

    class Planted(Qwen3ForCausalLM):
        def build_mlp(self, index):
            mlp = _MLP(self.context, self.hidden_size, self.config.size("intermediate_size"))
            mlp.planted = make()
            return mlp

    return Planted


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def with_function(function):
    return with_module(lambda: Function(function))


def in_each_layer(path):
    return [f"model.layers.{layer}.{path}" for layer in range(2)]


def site_of(function, text):
    """The file of a function, and the line in it that holds this text."""
    lines, first = inspect.getsourcelines(function)
    return inspect.getsourcefile(function), first + next(i for i, line in enumerate(lines) if text in line)


def count_experts(x):
    counts = torch.bincount(x[:, :4].argmax(-1), minlength=4)
    return x * (counts.sum() / len(x))
