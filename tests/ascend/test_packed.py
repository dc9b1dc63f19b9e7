"""4-bit integers stay packed on an A2 or A3. Any other packed weights are expanded, and the plan knows which."""

import json

import pytest
import torch

from jumar import SamplingParams
from jumar.config.quantization import Quantization
from jumar.layers.base import LayerContext
from jumar.layers.linear import as_share
from jumar.layers.matrices import load_matrices, matrix_bytes
from jumar.loading.weights import DummyWeights
from jumar.ops.backend import find_backend
from jumar.ops.packed import PackedOperators
from jumar.ops.types import ExpertWeights, Routing
from jumar.quantization import FORMATS
from jumar.quantization.base import WeightFormat
from jumar.quantization.shards import Shard
from tests.support.ascend import DTYPES, assert_served_by, graphs, run_engine
from tests.support.checkpoints import DATA
from tests.support.cli import verdict
from tests.support.ops import assert_within
from tests.support.packed import PACKING_NAMES, packings

DEPTH = 256
KEPT = {"Q4_0", "AWQ", "W4A8"}


class ByName(WeightFormat):
    """A layer is named for its packing."""

    def packing(self, shard, weights):
        return packings(DEPTH)[shard.layer.split()[0]]


def load(ops, stack, height):
    """The same random weights for any operators, and the bytes that are planned for them."""
    FORMATS["by name"] = ByName
    context = LayerContext(ops, ops.activation_dtype, quantization=Quantization("by name"))
    shards = [[Shard.of(name, as_share(height), DEPTH) for name in fused] for fused in stack]
    loaded, _ = load_matrices(context, DummyWeights(ops.activation_dtype), shards, as_share(DEPTH))
    return loaded, matrix_bytes(context, shards, as_share(DEPTH))


def sides(dtype):
    torch.manual_seed(0)
    x = torch.randn(5, DEPTH).to(dtype)
    return find_backend()().operators(dtype), PackedOperators(torch.device("cpu")), x


def assert_near(found, expected, dtype):
    assert_within(found.cpu(), expected, 4 * torch.finfo(dtype).eps * expected.abs().max())


def check_linear(dtype):
    (ops, reference, x), kept, ids = sides(dtype), set(), torch.tensor([0, 23, 7])
    for fused in [*([name] for name in PACKING_NAMES), ["Q4_0", "Q6_K", "Q4_K"]]:
        # The tallest is converted in two parts.
        (stack, planned), (plain, _) = (
            load(o, [fused], 2056 if fused == ["AWQ"] else 24) for o in (ops, reference)
        )
        matrix, expected = ops.finish_matrix(stack.expert(0)), reference.linear(x.float(), plain.expert(0))
        assert_near(ops.linear(x.npu(), matrix), expected, dtype)
        parts = getattr(matrix, "parts", [matrix])
        assert planned == sum(t.nbytes for part in parts for t in (part.data, *(part.scaling or ())))
        if len(fused) == 1:  # as a tied embedding, which is never finished
            assert_near(ops.embed(ids.npu(), stack.expert(0)), reference.embed(ids, plain.expert(0)), dtype)
            assert_near(ops.linear(x.npu(), stack.expert(0)), expected, dtype)
        kept |= {name for name, part in zip(fused, parts, strict=True) if part.scaling}
    return kept


@pytest.mark.parametrize(("chip", "kept"), [("a2", KEPT), ("310p", set())])
def test_every_packing_multiplies_and_takes_what_was_planned(npu_host, chip, kept):
    assert npu_host.call(check_linear, DTYPES[chip], npu={"chip": chip}) == kept


def check_experts(gate, up, down):
    ops, reference, x = sides(torch.bfloat16)
    routing = Routing(torch.rand(5, 2), torch.rand(5, 3).argsort()[:, :2].int())
    own, plain = (
        ExpertWeights(
            load(each, [[f"{gate} gate {e}", f"{up} up {e}"] for e in range(3)], DEPTH)[0],
            None,
            load(each, [[f"{down} down {e}"] for e in range(3)], DEPTH)[0],
            None,
            total=3,
        )
        for each in (ops, reference)
    )
    own = ops.finish_experts(own)
    found = ops.experts(x.npu(), Routing(*(part.npu() for part in routing)), own)
    assert_near(found, reference.experts(x.float(), routing, plain), torch.bfloat16)
    return own.gate_up.data.dtype == torch.int32, own.down.data.dtype == torch.int32


@pytest.mark.parametrize(
    ("names", "fused"),
    [
        (["AWQ"] * 3, (True, True)),
        (["W4A8"] * 3, (True, True)),
        (["Q4_0", "Q4_0", "Q6_K"], (True, False)),
        (["Q4_0", "Q4_K", "Q4_0"], (False, False)),
    ],
    ids=str,
)
def test_experts(npu_host, names, fused):
    assert npu_host.call(check_experts, *names) == fused


@pytest.mark.parametrize(
    ("chip", "name", "expands"),
    [
        ("a2", "awq", False),
        *(
            pytest.param(*case, marks=pytest.mark.heavy)
            for case in [("a2", "modelslim-w4a8", False), ("a2", "ct-nvfp4", True), ("310p", "awq", True)]
        ),
    ],
)
def test_checkpoints_from_their_own_tools(npu_host, chip, name, expands):
    folder, params = DATA / "quantized" / name, SamplingParams(max_tokens=2, prompt_logprobs=0)
    expected = json.loads((folder / "expected.json").read_text())
    tokens, options = expected["prompt_token_ids"], {"skip_tokenizer_init": True, "dtype": "float16"}
    outcome = npu_host.call(
        run_engine, folder, [tokens], params, npu={"chip": chip}, **options, **graphs(sizes=[64])
    )
    assert_served_by(outcome.report, "FULL_AND_PIECEWISE")
    tables = outcome.outputs[0].prompt_logprobs
    found = torch.tensor([table[token].logprob for token, table in zip(tokens[1:], tables[1:], strict=True)])
    assert (found - torch.tensor(expected["logprobs"])).abs().mean() < 0.03
    assert outcome.log.count("expanded to float16") == expands


def test_a_plan_counts_the_expansion_and_says_why(capsys):
    a2, p310 = (
        verdict(
            capsys, DATA / "quantized/awq", "--device", device, "--enforce-eager", "--skip-tokenizer-init"
        )
        for device in ("ascend-a2", "ascend-310p")
    )
    assert a2["weight_bytes"] < p310["weight_bytes"] / 2
    assert ["expanded" in " ".join(each["notes"]) for each in (a2, p310)] == [False, True]
