"""Gemma and gpt-oss on accelerators."""

import pytest
import torch

from tests.support import ascend
from tests.support.gemma import load_eager, save
from tests.support.parity import (
    PROMPTS,
    assert_as_close_as_transformers,
    assert_parity,
    assert_parity_in_triton,
)

pytestmark = pytest.mark.heavy

FAMILIES = ["gemma 2", "gemma 3", "gemma 4 mixture", "gemma 4 edge", "gpt-oss"]


@pytest.mark.parametrize(
    ("name", "chip"), [*((name, "a2") for name in FAMILIES), ("gemma 4 mixture", "310p"), ("gpt-oss", "310p")]
)
def test_on_the_npu_stand_in(npu_host, tmp_path, name, chip):
    """The checkpoint is in float16, which the default must not keep."""
    # In bfloat16 a router's near tie can tip, so there every token takes every expert.
    changes = {"top_k_experts": 6} if (name, chip) == ("gemma 4 mixture", "a2") else {}
    folder, prompts = save(tmp_path, name, torch.float16, **changes), [*ascend.PROMPTS[:2], PROMPTS[2][:150]]
    outcome = npu_host.call(ascend.run_engine, folder, prompts, ascend.SCORED, npu={"chip": chip})
    is_fused = chip == "a2" and name not in ("gemma 2", "gpt-oss")
    ascend.assert_served_by(outcome.report, "FULL_AND_PIECEWISE" if is_fused else "PIECEWISE")
    assert ("Attention runs in plain torch" in outcome.log) != is_fused
    assert f"in {'bfloat16' if chip == 'a2' else 'float32'}" in outcome.log
    if chip == "a2":
        assert_as_close_as_transformers(folder, outcome.outputs, torch.bfloat16, load_eager)
    else:
        assert_parity(load_eager(folder), outcome.outputs)


def test_the_fused_attention_of_an_a2_on_blocks_that_windows_have_freed(npu_host, tmp_path):
    folder, prompts = save(tmp_path, "gemma 3", torch.bfloat16), [(PROMPTS[2] * 9)[:n] for n in (637, 9, 255)]
    options = {"num_gpu_blocks_override": None, "kv_cache_memory_bytes": 2**23, "max_model_len": 1024}
    outcome = npu_host.call(ascend.run_engine, folder, prompts, ascend.SCORED, npu={"chip": "a2"}, **options)
    assert "Sliding-window layers keep the last 21 tokens" in outcome.log
    ascend.assert_served_by(outcome.report, "FULL_AND_PIECEWISE")
    assert_as_close_as_transformers(folder, outcome.outputs, torch.bfloat16, load_eager)


@pytest.mark.parametrize("name", FAMILIES)
def test_among_the_triton_kernels(tmp_path, name):
    assert_parity_in_triton(save(tmp_path, name), load=load_eager)
