"""The guard that runs before each of the engine's replays skips what would have announced a change."""

import pytest
import torch
from torch import nn

from jumar.graphs.guard import Guard, TrackedModule


class Own(TrackedModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.ones(2)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda model: setattr(model[0], "weight", torch.ones(2)), "0.weight"),
        (lambda model: setattr(model[0].weight, "data", torch.ones(2)), "0.weight"),
        (lambda model: setattr(model[1], "bias", nn.Parameter(torch.ones(2))), "1.bias"),
        (lambda model: model.__setitem__(1, nn.Linear(2, 2)), "1"),
        (lambda model: delattr(model, "1"), "1"),
    ],
)
def test_a_change_is_named_for_as_long_as_it_lasts(change, named):
    model = nn.Sequential(Own(), nn.Linear(2, 2))
    guard = Guard(dict(model.named_modules()))
    Own()  # another model's changes are no alarm
    assert guard.changed() == guard.changed() == []
    change(model)
    assert guard.changed() == guard.changed() == [named]


def test_a_look_in_passing_sees_everything_but_new_memory_under_an_own_tensor():
    model = nn.Sequential(Own(), nn.Linear(2, 2))
    guard = Guard(dict(model.named_modules()))
    model[0].weight.data = torch.ones(2)
    assert guard.changed(in_passing=True) == []
    model[1].bias.data = torch.ones(2)
    assert guard.changed(in_passing=True) == ["0.weight", "1.bias"]
