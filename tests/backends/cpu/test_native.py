"""Choosing a build, the life of its threads, and the checks that stand between callers and kernels."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

from jumar.backends.cpu import native, self_check
from jumar.backends.cpu.backend import CpuBackend
from jumar.errors import ConfigError, EngineError
from jumar.ops.types import AttentionSpec, CacheSpec, DynamicInt8, Norm
from tests.support.ops import batch_of, matrix_of


@pytest.fixture
def ops(monkeypatch):
    monkeypatch.setenv("JUMAR_NUM_THREADS", "3")
    return CpuBackend().operators(torch.float32)


def test_the_best_build_is_the_default(monkeypatch):
    monkeypatch.delenv("JUMAR_CPU_ISA", raising=False)
    assert self_check.choose_build() == native.runnable_builds()[0]
    assert native.runnable_builds()[-1] == "portable"
    if torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512"):
        assert "avx2" in native.runnable_builds()


def test_the_environment_chooses_build_and_threads(monkeypatch):
    monkeypatch.setenv("JUMAR_CPU_ISA", "Portable")
    monkeypatch.setenv("JUMAR_NUM_THREADS", "1")
    assert CpuBackend().describe() == "cpu (portable, 1 thread)"


@pytest.mark.parametrize("build", ["avx2", "mmx"])
def test_a_build_that_cannot_run_is_refused(monkeypatch, build):
    monkeypatch.setattr(native, "runnable_builds", lambda: ["portable"])
    monkeypatch.setenv("JUMAR_CPU_ISA", build)
    with pytest.raises(ConfigError, match=f"JUMAR_CPU_ISA={build} cannot run .* portable"):
        CpuBackend()


def test_a_missing_library_or_kernel_asks_for_a_reinstall():
    with pytest.raises(EngineError, match="Reinstall"):
        native.Kernels("absent", 1)
    with pytest.raises(EngineError, match="Reinstall"):
        native.Kernels("portable", 1).encode("absent", 0, 1, [])


def test_a_library_from_an_older_build_asks_for_a_reinstall(monkeypatch):
    monkeypatch.setitem(native._PROTOTYPES, "jumar_newer", (None, []))
    with pytest.raises(EngineError, match=r"jumar_newer.*Reinstall"):
        native._load.__wrapped__("portable")


def test_more_levels_than_every_build_can_take_are_refused(ops):
    matrix = matrix_of(ops, torch.ones(2, 4, dtype=torch.int8))

    def multiply(levels):
        return ops.linear(
            torch.full((1, 4), levels), matrix._replace(scaling=DynamicInt8(torch.ones(2), levels))
        )

    assert multiply(32639.0).tolist() == [[4 * 32639] * 2]
    with pytest.raises(EngineError, match="at most 32639 levels"):
        multiply(32640.0)


def test_threads_may_share_the_kernels(ops):
    matrix, inputs = matrix_of(ops, torch.randn(300, 200)), [torch.randn(rows, 200) for rows in range(1, 60)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda x: ops.linear(x, matrix), inputs))
    assert all(torch.equal(result, ops.linear(x, matrix)) for x, result in zip(inputs, results, strict=True))


FORK = """
import gc, os, signal, sys
import psutil
from jumar import LLM, SamplingParams

def answer(prompt):
    params = SamplingParams(seed=0, repetition_penalty=1.2, logprobs=2)
    return llm.generate(prompt, params, use_tqdm=False)[0].outputs

llm = LLM(sys.argv[1])
expected = answer([1] * 40)
if not (child := os.fork()):
    signal.alarm(60)
    assert answer([1] * 40) == expected
    assert psutil.Process().num_threads() >= 3
    # In the parent, these blocks go on holding the first prompt.
    llm.reset_prefix_cache()
    answer([2] * 500)
    del llm
    gc.collect()
    os._exit(0)
assert os.waitpid(child, 0)[1] == 0
assert answer([1] * 40) == expected
without_helpers = psutil.Process().num_threads() - 2
llm.close()
gc.collect()
signal.alarm(30)
while psutil.Process().num_threads() > without_helpers:  # a joined thread is listed for a moment longer
    pass
"""


def test_a_forked_child_has_its_own_threads_and_cache(tiny_model, monkeypatch):
    monkeypatch.setenv("JUMAR_NUM_THREADS", "3")
    subprocess.run([sys.executable, "-c", FORK, tiny_model], check=True, timeout=120)


def rotate(ops, query=8, key=4, value=6, angles=4, slots=3):
    cache, batch = (
        ops.new_cache(CacheSpec(1, 4, 6), 1, 16, torch.float32),
        batch_of([range(slots)], [[0]], 16),
    )
    rows = (torch.ones(3, width) for width in (query, key, value, angles))
    return ops.rotate_and_cache(*rows, None, None, cache, batch)


def attend(ops, **changes):
    cache, batch = ops.new_cache(CacheSpec(1, 4, 6), 2, 2, torch.float32), batch_of([range(3)], [[1, 0]], 2)
    ops.fill_block(cache, 0, 1)
    changed = {name: change(getattr(batch, name)) for name, change in changes.items()}
    return ops.attention(torch.ones(3, 4), cache, replace(batch, **changed), AttentionSpec(1))


ROWS = torch.ones(3, 8)
MISFITS = {
    "depth": lambda ops: ops.linear(ROWS, matrix_of(ops, torch.ones(5, 9))),
    "bias": lambda ops: ops.linear(ROWS, matrix_of(ops, torch.ones(5, 8)), torch.ones(4)),
    "matrix rows": lambda ops: ops.write_matrix(ops.new_matrix(5, 8, torch.float32), 3, ROWS),
    "matrix depth": lambda ops: ops.write_matrix(ops.new_matrix(5, 9, torch.float32), 0, ROWS),
    "norm": lambda ops: ops.rms_norm(ROWS, Norm(torch.ones(7), None, 0)),
    "residual": lambda ops: ops.add_rms_norm(ROWS, ROWS[:2], Norm(torch.ones(8), None, 0)),
    "odd gates": lambda ops: ops.silu_mul(ROWS[:, :7]),
    "replacements": lambda ops: ops.replace_rows(ROWS, torch.ones(3), ROWS[:2]),
    "tokens": lambda ops: ops.score(ROWS, torch.ones(2), 1),
    "query": lambda ops: rotate(ops, query=6),
    "key": lambda ops: rotate(ops, key=3),
    "value": lambda ops: rotate(ops, value=4),
    "angles": lambda ops: rotate(ops, angles=6),
    "slots": lambda ops: rotate(ops, slots=2),
    "query starts": lambda ops: attend(ops, query_starts=lambda starts: starts[:1]),
}


@pytest.mark.parametrize("name", MISFITS)
def test_a_wrong_shape_never_reaches_a_kernel(ops, name):
    rotate(ops)
    with pytest.raises(ValueError, match=r"Expected|not fit"):
        MISFITS[name](ops)


@pytest.mark.parametrize("field", ["query_starts", "lengths", "block_tables"])
def test_a_batch_of_64_bit_numbers_is_converted(ops, field):
    assert torch.equal(attend(ops, **{field: torch.Tensor.long}), attend(ops))
