"""On a tape, a product takes over the norm or activation before it. Launched one by one, nothing is fused."""

import pytest
import torch

from jumar.backends.cpu.launcher import CpuLauncher
from jumar.backends.cpu.native import Kernels, runnable_builds
from jumar.backends.cpu.packed import PackedCpuOperators
from jumar.backends.cpu.tape import TapePool
from jumar.ops.types import Activation, DynamicInt8, Norm
from tests.support.ops import ints

WIDTH = 128
NORM = Norm(torch.linspace(1, 2, WIDTH), None, 1e-6)
PRODUCERS = {
    "rms_norm": lambda ops, x: ops.rms_norm(x[:, :WIDTH], NORM),
    "add_rms_norm": lambda ops, x: ops.add_rms_norm(x[:, :WIDTH], x[:, WIDTH:], NORM)[0],
    "layer_norm": lambda ops, x: ops.layer_norm(x[:, :WIDTH], NORM),
    "gelu": lambda ops, x: ops.gelu(ops.scale(x, 2.0)[:, :WIDTH]),
    "silu_mul": lambda ops, x: ops.silu_mul(x),
    "act_mul": lambda ops, x: ops.act_mul(x, Activation("gelu")),
}


@pytest.fixture(scope="module", params=[1, 3])
def launcher(request):
    return CpuLauncher(Kernels(runnable_builds()[0], request.param))


def matrices(ops):
    for dtype in (torch.float32, torch.bfloat16, torch.int8):
        matrix = ops.new_matrix(40, WIDTH, dtype)
        ops.write_matrix(matrix, 0, torch.randn(40, WIDTH) * 20)
        scaling = DynamicInt8(torch.ones(40), 127, True) if dtype == torch.int8 else None
        yield ops.finish_matrix(matrix._replace(scaling=scaling))


def replayed(launcher, function):
    pool = TapePool(launcher)
    pool.begin()
    results = function()
    pool.end().replay()
    return results


@pytest.mark.parametrize("rows", [1, 50])
@pytest.mark.parametrize("producer", PRODUCERS)
def test_the_rows_and_their_product_keep_their_bits(launcher, producer, rows):
    torch.manual_seed(0)
    ops, x = PackedCpuOperators(launcher), torch.randn(rows, 2 * WIDTH)
    other = torch.randn(rows, WIDTH)

    def step(matrix, reads):
        made = PRODUCERS[producer](ops, x)
        return made, ops.linear(reads(made), matrix)

    for matrix in matrices(ops):
        for reads in (lambda made: made, lambda made: made[: max(1, rows - 9)], lambda made: other):
            fused = replayed(launcher, lambda: step(matrix, reads))  # noqa: B023
            assert all(map(torch.equal, fused, step(matrix, reads)))


def test_a_product_with_no_live_rows_leaves_nothing_waiting(launcher):
    ops, x, none = PackedCpuOperators(launcher), torch.randn(50, 2 * WIDTH), ints([0])
    matrix = next(matrices(ops))

    def step():
        made = ops.silu_mul(x)
        with ops.live_rows(none, len(x)):
            ops.linear(made, matrix)
        return ops.scale(made, 1.0)

    assert torch.equal(replayed(launcher, step), ops.silu_mul(x))
