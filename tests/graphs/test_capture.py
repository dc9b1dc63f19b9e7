from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from jumar.graphs import audit, capture


class Calls(nn.Module):
    """Counts how often its Python runs."""

    def __init__(self, function, **children):
        super().__init__()
        self.function = function
        self.calls = 0
        for name, child in children.items():
            setattr(self, name, child)

    def forward(self, *args, **kwargs):
        self.calls += 1
        return self.function(self, *args, **kwargs)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def rows():
    return torch.randn(6, 8)


def assert_replays(graph, module, make=rows, times=4):
    before = graph.report["steps"]["replayed"]
    for _ in range(times):
        x = make()
        torch.testing.assert_close(graph(x.clone()), module(x))
    assert graph.report["steps"] == {"replayed": before + times, "eager": 0}


def counted(self, x):
    choice = x.argmax(-1)
    return x * torch.bincount(choice, minlength=8)[choice, None]


def test_a_clean_module_is_one_verified_graph_and_its_python_does_not_run():
    module = Calls(lambda self, x: self.net(x).T.reshape(-1), net=nn.Sequential(nn.Linear(8, 5), nn.GELU()))
    graph = capture(module, rows())
    assert (graph.report["mode"], graph.report["verified"], graph.report["sizes"]) == ("FULL", True, [6])
    graph(rows())
    assert module.calls == 0
    assert_replays(graph, module)


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.TransformerEncoderLayer(8, 2, 16).eval(),
        lambda: nn.Sequential(nn.Unflatten(1, (1, 2, 4)), nn.Conv2d(1, 3, 2), nn.BatchNorm2d(3)).eval(),
        lambda: nn.LSTM(8, 4),
        lambda: Calls(lambda self, x: {"a": x.topk(3)[0], "b": [x.max(0)[1], None], "c": x[:0]}),
        lambda: Calls(lambda self, x: torch.view_as_real(torch.fft.rfft(x).conj() * 1j)),
        lambda: Calls(lambda self, x: (x + 1).unsqueeze_(0).mul_(torch.tensor(2.0).add_(1)).expand(2, 6, 8)),
        lambda: Calls(lambda self, x: torch.add(x, 1, out=torch.empty(6, 8))),
        lambda: Calls(lambda self, x: nn.functional.one_hot(x.argmax(-1), 8) + x.bfloat16()),
    ],
)
def test_ordinary_torch_code_replays(make):
    module = make()
    assert_replays(capture(module, rows()), module)


def test_only_the_smallest_module_around_a_hazard_runs_eagerly():
    block = Calls(lambda self, x: self.after(self.router(x)), router=Calls(counted), after=nn.Linear(8, 8))
    module = nn.Sequential(nn.Linear(8, 8), block, nn.Tanh())
    graph = capture(module, rows())
    assert (graph.report["mode"], graph.report["pieces"]) == ("PIECEWISE", ["1.router"])
    assert [hazard["op"] for hazard in graph.report["hazards"]] == ["bincount"]
    graph(rows())
    assert (block.calls, block.router.calls) == (0, 1)
    assert_replays(graph, module)


@pytest.mark.parametrize(
    ("inner", "outer"),
    [
        (lambda self, x: x[x > 0], lambda self, x: x + self.inner(x).sum()),
        (lambda self, x: x.sum().item(), lambda self, x: x * self.inner(x)),
        (lambda self, x: x.flatten()[: int((x > 0).sum())], lambda self, x: x + self.inner(x).sum()),
        (lambda self, x: SimpleNamespace(y=x * x.max().item()), lambda self, x: self.inner(x).y),
    ],
    ids=["shape", "number", "shape through Python", "opaque object"],
)
def test_a_piece_widens_until_only_fixed_shapes_cross(inner, outer):
    module = nn.Sequential(nn.Linear(8, 8), Calls(outer, inner=Calls(inner)), nn.Linear(8, 2))
    graph = capture(module, rows())
    assert_replays(graph, module)
    assert graph.report["pieces"] == ["1"]


def test_a_shape_that_first_changes_after_verification_is_not_stale():
    inner = Calls(lambda self, x: x[:3] if x.max() > 100 else x)
    module = nn.Sequential(Calls(lambda self, x: x + self.inner(x).sum(0), inner=inner), nn.Tanh())
    graph = capture(module, rows())
    assert graph.report["pieces"] == ["0.inner"]
    assert_replays(graph, module, lambda: rows() * 1000)
    assert graph.report["pieces"] == ["0"]


def test_a_hazard_in_the_root_runs_eagerly_and_says_so():
    module = Calls(lambda self, x: x if x.sum() > 0 else -x)
    graph = capture(module, rows())
    assert graph.report["mode"] == "NONE"
    assert "bool" in graph.report["fallbacks"][0]["reason"]
    x = -rows().abs()
    assert torch.equal(graph(x), -x)
    assert graph.report["steps"] == {"replayed": 0, "eager": 1}


def test_python_state_that_the_audit_cannot_see_fails_verification():
    module = Calls(lambda self, x: x * self.calls)
    graph = capture(module, torch.zeros(6, 8))
    assert (graph.report["mode"], graph.report["verified"]) == ("NONE", False)
    assert [float(graph(torch.ones(6, 8))[0, 0]) for _ in range(2)] == [1, 2]


def test_a_buffer_written_in_place_advances_once_a_call():
    module = Calls(lambda self, x: self.total.add_(x) * 1)
    module.register_buffer("total", torch.zeros(6, 8))
    graph = capture(module, rows())
    assert graph.report["mode"] == "FULL"
    assert [float(graph(torch.ones(6, 8))[0, 0]) for _ in range(3)] == [1, 2, 3]


def test_a_buffer_that_is_replaced_each_call_is_not_stale():
    def accumulate(self, x):
        self.total = self.total + x
        return self.total

    module = Calls(accumulate, total=torch.zeros(6, 8))
    graph = capture(module, rows())
    assert [float(graph(torch.ones(6, 8))[0, 0]) for _ in range(3)] == [1, 2, 3]


def test_results_are_not_overwritten_and_writes_to_inputs_arrive():
    graph = capture(Calls(lambda self, x: x.mul_(2) + 1), rows())
    x = torch.ones(6, 8)
    first = graph(x)
    graph(torch.zeros(6, 8))
    assert first.eq(3).all() and x.eq(2).all()


@pytest.mark.parametrize(
    ("given", "named"), [(torch.zeros(5, 8), "shape"), (torch.zeros(6, 8, dtype=torch.float64), "dtype")]
)
def test_another_shape_or_dtype_is_refused_by_name(given, named):
    module = nn.Linear(8, 8)
    graph = capture(module, rows())
    with pytest.raises(RuntimeError, match=named):
        graph(given)
    with pytest.raises(RuntimeError, match="arranged differently"):
        graph(rows(), rows())
    assert_replays(graph, module)


@pytest.mark.parametrize(
    "change",
    [
        lambda m: setattr(m.fc.weight, "data", m.fc.weight.data * 2),
        lambda m: setattr(m.fc.weight, "data", m.fc.weight.data.T),
        lambda m: setattr(m.fc, "bias", nn.Parameter(torch.ones(8))),
        lambda m: setattr(m, "fc", nn.Linear(8, 8)),
        lambda m: setattr(m, "scale", 3.0),
        lambda m: m.shifts.append(torch.ones(8)),
        lambda m: m.fc.weight.data.mul_(2),
        lambda m: m.fc.register_forward_hook(lambda module, args, out: out + 1),
        lambda m: m.eval(),
    ],
)
def test_a_changed_module_never_gives_a_stale_result(change):
    def forward(self, x):
        return self.fc(x) * self.scale + sum(self.shifts) + self.training

    module = Calls(forward, fc=nn.Linear(8, 8), scale=2.0, shifts=[torch.ones(8)])
    graph = capture(module, rows())
    change(module)
    assert_replays(graph, module)


@pytest.mark.parametrize(
    "change",
    [
        lambda m: m.net.append(nn.ReLU()),
        lambda m: setattr(m.net[0], "forward", torch.neg),
        lambda m: setattr(m, "optional", 3),
        lambda m: setattr(m.config, "scale", 3),
        lambda m: setattr(m.config, "shift", torch.zeros(8)),
        lambda m: m.config.layers[0][0].append(1),
        lambda m: m.chosen.add(2),
        lambda m: m.table.fill(2),
    ],
)
def test_additions_and_changes_inside_attributes_bring_a_fresh_capture(change):
    def forward(self, x):
        number = getattr(self, "optional", 1) + len(self.chosen) + len(self.config.layers[0][0])
        return self.net(x) * self.config.scale + self.config.shift + number + float(self.table[0])

    config = SimpleNamespace(scale=2, shift=torch.ones(8), layers=([[]],))
    module = Calls(forward, net=nn.Sequential(nn.Tanh()), config=config, chosen={1}, table=np.ones(2))
    graph = capture(module, rows())
    change(module)
    assert_replays(graph, module)


def test_a_piece_that_handed_back_its_argument_does_not_overwrite_it_later():
    inner = Calls(lambda self, x: x * 0 if x.max() > 100 else x)
    module = nn.Sequential(Calls(lambda self, x: self.inner(x) + x, inner=inner), nn.Linear(8, 2))
    assert_replays(capture(module, rows()), module, lambda: rows() * 1000)


def test_a_replay_that_a_piece_cuts_short_writes_buffers_once():
    inner = Calls(lambda self, x: x[:3] if x.max() > 100 else x)
    block = Calls(
        lambda self, x: self.total.add_(1) + self.inner(x).sum(0), inner=inner, total=torch.zeros(8)
    )
    capture(nn.Sequential(block), rows())(rows() * 1000)
    assert block.total.eq(1).all()


def test_a_write_to_one_input_shows_in_another_that_shares_its_memory():
    graph = capture(Calls(lambda self, a, b: a.add_(1) + b), rows(), rows())
    x = torch.zeros(6, 8)
    assert graph(x, x).eq(2).all()


def test_autocast_brings_a_fresh_capture():
    module = nn.Linear(8, 8)
    graph = capture(module, rows())
    with torch.autocast("cpu"):
        assert_replays(graph, module)
    assert_replays(graph, module)


@pytest.mark.parametrize(
    "function",
    [
        lambda self, x: x.tensor_split((x[0, :1] > 100).long() + 1)[0].sum(0),
        lambda self, x: nn.utils.rnn.pack_padded_sequence(x, (x[0] > 100).long() + 1).data.sum(),
    ],
)
def test_sizes_read_from_a_tensor_are_hazards(function):
    assert audit(Calls(function), rows())


@pytest.mark.parametrize("entry", [audit, capture])
def test_a_function_is_refused_by_name(entry):
    with pytest.raises(TypeError, match=r"nn\.Module"):
        entry(torch.neg, rows())


def test_a_python_argument_is_not_baked_in():
    graph = capture(Calls(lambda self, x, times=1: x * times), rows(), times=2)
    assert [float(graph(torch.ones(6, 8), times=times)[0, 0]) for times in (2, 5, 2)] == [2, 5, 2]


def test_an_argument_that_may_hide_changes_is_not_captured():
    settings = SimpleNamespace(times=2)
    graph = capture(Calls(lambda self, x, settings: x * settings.times), rows(), settings)
    settings.times = 3
    assert graph(torch.ones(6, 8), settings).eq(3).all()


def test_random_operators_draw_anew_on_each_replay():
    graph = capture(nn.Dropout(0.5), rows())
    assert graph.report["verified"]
    assert not torch.equal(graph(torch.ones(6, 8)), graph(torch.ones(6, 8)))


def test_transformers_moe_block_with_eager_experts():
    from transformers import Qwen3MoeConfig
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeSparseMoeBlock

    config = Qwen3MoeConfig(hidden_size=16, moe_intermediate_size=8, num_experts=8, num_experts_per_tok=2)
    config._experts_implementation = "eager"
    block = Qwen3MoeSparseMoeBlock(config).eval()
    for parameter in block.parameters():
        nn.init.normal_(parameter, std=0.3)

    hazards = audit(block, torch.randn(1, 5, 16))
    assert {"nonzero", "where"} <= {hazard.op for hazard in hazards}
    assert all(
        hazard.file.endswith("modeling_qwen3_moe.py") and hazard.module == "experts" for hazard in hazards
    )
    graph = capture(block, torch.randn(1, 5, 16))
    assert (graph.report["pieces"], graph.report["verified"]) == (["experts"], True)
    assert_replays(graph, block, lambda: torch.randn(1, 5, 16), times=10)
