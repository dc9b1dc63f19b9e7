"""The back end's calls, and the stand-in that accepts them, against the real torch-npu wheel."""

import ast
import inspect
import sys

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map

from jumar.cli.self_test.supervisor import self_test
from jumar.config.quantization import Packing
from jumar.ops.backend import find_backend
from jumar.ops.types import ExpertWeights, Routing
from tests.support.packed import random_packed
from tests.support.standin.registry import Described, read_calls
from tests.support.standin.settings import CHIPS
from tests.support.standin.wheel import Wheel

pytestmark = pytest.mark.heavy

RUNS = [("a2", "bfloat16"), ("a3", "float16"), ("310p", "float16")]
SHARED = {"npu_rms_norm", "npu_add_rms_norm", "npu_swiglu", "npu_quantize", "npu_quant_matmul"}
EXPECTED = {
    "a2": {*SHARED, "npu_fused_infer_attention_score.out", "npu_scatter_pa_kv_cache", "npu_grouped_matmul"},
    "310p": {*SHARED, "_npu_paged_attention", "_npu_reshape_and_cache", "npu_quant_grouped_matmul_dequant"},
}
# This build has the operator, but neither its header nor its library's strings show the schema.
UNDECLARED = {("2.14.0", "_npu_paged_attention_splitfuse_v2")}
NPU_MODULES = ["__init__", "_backends", "graphs", "memory", "npu_config", "random", "streams", "utils"]


@pytest.fixture(scope="module", params=["2.10.0.post4", "2.14.0"])
def wheel(request, tmp_path_factory):
    return Wheel(request.param, tmp_path_factory.mktemp("wheel"))


def multiply_by_4_bits():
    ops = find_backend()().operators(torch.bfloat16)
    x, chosen = torch.ones(2, 128, dtype=torch.bfloat16).npu(), torch.eye(2).npu()
    for size in (32, 128):
        gate_up, down = (random_packed(ops, Packing(4, size, zero=8), n, 128, 2)[0] for n in (256, 128))
        ops.linear(x, ops.finish_matrix(down.expert(0)))
        ops.experts(x, Routing(chosen, chosen.int()), ExpertWeights(gate_up, None, down, None, 0, 2))


@pytest.fixture(scope="module")
def calls(npu_host, tmp_path_factory):
    """The self-test reaches every operator but the 4-bit ones, eagerly, in capture and in updates."""
    path = tmp_path_factory.mktemp("calls") / "calls"
    for chip, dtype in RUNS:
        assert npu_host.call(self_test, "auto", dtype, npu={"chip": chip, "calls": str(path)}).passed
    npu_host.call(multiply_by_4_bits, npu={"calls": str(path)})
    return read_calls(path)


def test_the_record_covers_both_families(calls):
    for chip, names in EXPECTED.items():
        assert names <= {call.name for call in calls if call.chip == chip}


def is_described(value):
    return isinstance(value, Described)


def as_meta(value):
    if not is_described(value):
        return value
    return torch.empty_strided(value.shape, value.stride, dtype=value.dtype, device="meta")


def objections(wheel, calls):
    """Each call goes through torch's dispatcher under the real schema, to the real meta function if any."""
    found, compared = set(), set()
    for chip in {call.chip for call in calls}:
        metas = wheel.meta_functions(CHIPS[chip].soc_version)
        for call in calls:
            if call.chip != chip or (wheel.version, call.name) in UNDECLARED:
                continue
            args, kwargs = tree_map(as_meta, (call.args, call.kwargs), is_leaf=is_described)
            try:
                result = through_schema(wheel.schemas[call.name], metas.get(call.name), args, kwargs)
            except Exception as error:
                found.add(f"{call.name} on {chip}: {error!r}")
                continue
            if call.name in metas:
                compared.add(call.name)
                real, ours = outline(result), outline(call.result)
                if real != ours:
                    found.add(f"{call.name} on {chip} returns {real}, and the stand-in {ours}")
    return found, compared


class Accepted(Exception):
    """The schema took the arguments, and there is no meta function to go on to."""


def through_schema(schema, meta, args, kwargs):
    def accept(*args, **kwargs):
        raise Accepted

    name = schema.partition("(")[0]
    with torch.library._scoped_library("torch_npu_wheel", "FRAGMENT") as library:
        library.define(schema)
        library.impl(name, meta or accept, "CompositeExplicitAutograd")
        try:
            return getattr(torch.ops.torch_npu_wheel, name.partition(".")[0])(*args, **kwargs)
        except Accepted:
            return None


def outline(result):
    leaves = tree_leaves(result, is_leaf=is_described)
    return [(tuple(leaf.shape), leaf.dtype) for leaf in leaves if leaf is not None]


def test_every_call_fits_its_schema_and_its_meta_function(wheel, calls):
    found, compared = objections(wheel, calls)
    assert not found, "\n".join(sorted(found))
    assert compared >= SHARED


def test_a_wrong_keyword_shape_or_result_would_be_noticed(wheel, calls):
    call = next(call for call in calls if call.name == "npu_quant_matmul")
    x, weight, scale = call.args
    for change in (
        {"kwargs": {"per_token_scale": None}},
        {"args": (x, weight, scale._replace(shape=(7,)))},
        {"result": call.result._replace(dtype=torch.float32)},
    ):
        assert objections(wheel, [call._replace(**change)])[0], change


def stand_in_schemas():
    from tests.support.standin.registry import SCHEMAS

    return {name: str(schema) for name, (_, schema) in SCHEMAS.items()}


def parameters(schema):
    """Positional ones in order, then a set of the others, then the results."""
    schema = torch._C.parse_schema(schema)
    described = [(p.name, str(p.type), repr(p.default_value), p.kwarg_only) for p in schema.arguments]
    results = [str(result.type) for result in schema.returns]
    return [p for p in described if not p[3]], {p for p in described if p[3]}, results


def test_the_stand_in_declares_a_part_of_each_real_schema(wheel, npu_host):
    wrong = []
    for name, schema in npu_host.call(stand_in_schemas).items():
        if (wheel.version, name) in UNDECLARED:
            continue
        (positional, named, results), real = parameters(schema), parameters(wheel.schemas[name])
        if not (positional == real[0][: len(positional)] and named <= real[1] and results == real[2]):
            wrong.append(f"{schema}\n{wheel.schemas[name]}")
    assert not wrong, "\n\n".join(wrong)


def stand_in_signatures():
    members = {name: value for name, value in vars(sys.modules["torch.npu"]).items() if name[0] != "_"}
    for owner, cls in [(name, value) for name, value in members.items() if inspect.isclass(value)]:
        members |= {f"{owner}.{name}": value for name, value in vars(cls).items() if name[0] != "_"}
    members["graph.__init__"] = members["graph"].__init__
    return {
        name: list(inspect.signature(value).parameters)
        for name, value in members.items()
        if inspect.isfunction(value)
    }


def test_the_stand_in_offers_no_function_or_parameter_that_the_wheel_lacks(wheel, npu_host):
    real, wrong = wheel.definitions(*(f"npu/{name}.py" for name in NPU_MODULES)), {}
    for name, ours in npu_host.call(stand_in_signatures).items():
        theirs = real.get(name)
        theirs = [p.arg for p in theirs.args.args] if isinstance(theirs, ast.FunctionDef) else None
        if theirs is None or ours != theirs[: len(ours)]:
            wrong[name] = ours, theirs
    assert not wrong, wrong
