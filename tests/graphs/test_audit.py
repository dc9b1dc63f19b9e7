import inspect

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from jumar.graphs import audit


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, i):
        return self.function(x, i)


def inputs():
    return torch.linspace(-1, 1, 32).view(4, 8), torch.tensor([0, 3, 1, 3])


def assign(x, index, value):
    x[index] = value
    return x


READ, SHAPE, COPY = "host_read", "data_dependent_shape", "host_to_device_copy"

HAZARDS = [
    (READ, "item", lambda x, i: x * x.sum().item()),
    (READ, "bool", lambda x, i: x if x.sum() > 0 else -x),
    (READ, "int", lambda x, i: x * int(i[0])),
    (READ, "float", lambda x, i: x * float(x[0, 0])),
    (READ, "tolist", lambda x, i: x.tolist()),
    (READ, "numpy", lambda x, i: x.numpy()),
    (READ, "numpy", lambda x, i: np.asarray(x)),
    (READ, "cpu", lambda x, i: x.cpu()),
    (READ, "cpu", lambda x, i: x.cpu().numpy()),
    (READ, "to", lambda x, i: x.to("cpu")),
    (READ, "format", lambda x, i: f"{x}"),
    (READ, "print", lambda x, i: str(x)),
    (READ, "equal", lambda x, i: torch.equal(x, x + 1)),
    (READ, "allclose", lambda x, i: torch.allclose(x, x + 1)),
    (READ, "index", lambda x, i: x[: i[1]]),
    (READ, "index", lambda x, i: x[i[1]]),
    (READ, "index", lambda x, i: list(range(i[1]))),
    (READ, "arange", lambda x, i: torch.arange(i.max())),
    (READ, "one_hot", lambda x, i: F.one_hot(i)),
    (SHAPE, "bincount", lambda x, i: torch.bincount(i, minlength=8)),
    (SHAPE, "bincount", lambda x, i: i.bincount()),
    (SHAPE, "nonzero", lambda x, i: x.nonzero()),
    (SHAPE, "argwhere", lambda x, i: x.argwhere()),
    (SHAPE, "where", lambda x, i: torch.where(x > 0)),
    (SHAPE, "unique", lambda x, i: torch.unique(i)),
    (SHAPE, "unique_consecutive", lambda x, i: torch.unique_consecutive(i)),
    (SHAPE, "masked_select", lambda x, i: x.masked_select(x > 0)),
    (SHAPE, "index", lambda x, i: x[x > 0]),
    (SHAPE, "index_put", lambda x, i: assign(x, x > 0, 0.0)),
    (SHAPE, "repeat_interleave", lambda x, i: x.repeat_interleave(i, dim=0)),
    (COPY, "tensor", lambda x, i: x + torch.tensor([1.0], device=x.device)),
    (COPY, "tensor", lambda x, i: x + torch.tensor(1.0, device=x.device)),
    (COPY, "as_tensor", lambda x, i: x + torch.as_tensor([1.0], device=x.device)),
    (COPY, "new_tensor", lambda x, i: x + x.new_tensor([1.0])),
    (COPY, "to", lambda x, i: x + torch.tensor([1.0]).to(x.device)),
    (COPY, "to", lambda x, i: x + torch.from_numpy(np.ones(8, np.float32)).to(x)),
    (COPY, "to", lambda x, i: x + torch.arange(8).to(x.device)),
    (COPY, "copy_", lambda x, i: x.copy_(torch.tensor([1.0] * 8))),
    (COPY, "index", lambda x, i: x[:, [1, 2]]),
    (COPY, "index_put", lambda x, i: assign(x, i, -1.0)),
]

SAFE = [
    lambda x, i: x[i],
    lambda x, i: x[1:3, ::2] + x[0, 0],
    lambda x, i: assign(x, i, x.clone()),
    lambda x, i: assign(x, 0, 1.0),
    lambda x, i: assign(x, (slice(None), 2), 1.0),
    lambda x, i: assign(x, (0, 0), 1.0),
    lambda x, i: torch.zeros(8, dtype=i.dtype).scatter_add_(0, i, torch.ones_like(i)),
    lambda x, i: torch.zeros(8, device=x.device).index_add_(0, i, x[:, 0]),
    lambda x, i: x.repeat_interleave(i, dim=0, output_size=7),
    lambda x, i: x.repeat_interleave(2, dim=0),
    lambda x, i: F.one_hot(i, num_classes=8),
    lambda x, i: F.one_hot(i, 8),
    lambda x, i: torch.where(x > 0, x, 0.0),
    lambda x, i: x.masked_fill(x > 0, float("-inf")).softmax(-1),
    lambda x, i: x.topk(2).values + x.sort().values[:, :2] + x.argsort()[:, :2],
    lambda x, i: x * torch.tensor(2.0),
    lambda x, i: x * torch.tensor([2.0]).item(),
    lambda x, i: x.to(x.device).to(torch.float16).to(x).type_as(x),
    lambda x, i: torch.as_tensor(x, device=x.device),
    lambda x, i: torch.arange(8, device=x.device) + torch.full((8,), 2.0, device=x.device),
    lambda x, i: x.reshape(len(x), -1).T.reshape(x.shape[0], x.size(1)) * x.numel(),
    lambda x, i: F.embedding(i, x),
    lambda x, i: F.scaled_dot_product_attention(x[None, None], x[None, None], x[None, None], is_causal=True),
    lambda x, i: torch.searchsorted(x.flatten(), x) + x.cumsum(0).gather(0, i[:, None]),
    lambda x, i: torch.einsum("ab,cb->ac", x, x).tril().clamp(min=0),
    lambda x, i: F.layer_norm(x, (8,)) + F.pad(x, (1, -1)),
]


def source(function):
    return inspect.getsource(function).partition("i: ")[2].strip(" ,\n")


@pytest.mark.parametrize(("kind", "op", "function"), HAZARDS, ids=[source(case[2]) for case in HAZARDS])
def test_a_hazard_is_named_once_with_the_users_line(kind, op, function):
    (hazard,) = audit(Calls(function), *inputs())
    assert (hazard.kind, hazard.op, hazard.file) == (kind, op, __file__)
    assert hazard.line in (function.__code__.co_firstlineno, assign.__code__.co_firstlineno + 1)
    assert hazard.advice


@pytest.mark.parametrize("function", SAFE, ids=source)
def test_a_safe_form_raises_no_alarm(function):
    assert audit(Calls(function), *inputs()) == []


def test_one_pass_finds_every_hazard_in_its_module():
    class Outer(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks = nn.ModuleList([Calls(lambda x, i: x * i.bincount().sum()), Calls(lambda x, i: x)])

        def forward(self, x, i):
            for block in self.blocks:
                x = block.forward(x, i)
            return x[x > 0].tolist()

    found = [(hazard.module, hazard.op) for hazard in audit(Outer(), *inputs())]
    assert found == [("blocks.0", "bincount"), ("", "index"), ("", "tolist")]


def test_the_rewrite_for_bincount_counts_the_same_and_is_safe():
    (hazard,) = audit(Calls(lambda x, i: torch.bincount(i)), *inputs())
    rewrite = hazard.advice.partition(": ")[2].rstrip(".")
    rewritten = Calls(lambda x, i: eval(rewrite, {"torch": torch, "i": i, "n": 6}))
    assert audit(rewritten, *inputs()) == []
    assert torch.equal(rewritten(*inputs()), torch.bincount(inputs()[1], minlength=6))


def test_inference_mode_hides_nothing():
    with torch.inference_mode():
        found = audit(Calls(lambda x, i: torch.where(x > 0) if x.sum() < 1 else x), *inputs())
    assert [hazard.op for hazard in found] == ["bool", "where"]


def test_an_audit_leaves_the_module_and_its_inputs_alone():
    model = nn.Sequential(nn.ReLU(inplace=True), nn.BatchNorm1d(8, momentum=0.5))
    x = inputs()[0]
    audit(model, x)
    assert torch.equal(x, inputs()[0])
    assert not model[1].running_mean.any()
    assert "forward" not in vars(model[0])


def test_the_modules_own_error_passes_through_and_leaves_no_mode_behind():
    with pytest.raises(ZeroDivisionError):
        audit(Calls(lambda x, i: 1 / 0), *inputs())
    assert torch._C._len_torch_dispatch_stack() == torch._C._len_torch_function_stack() == 0
