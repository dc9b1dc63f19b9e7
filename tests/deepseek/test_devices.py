"""DeepSeek on accelerators, where grouped routing is plain torch."""

import pytest
import torch

from tests.support import ascend
from tests.support.checkpoints import save_tiny
from tests.support.deepseek import V3, add_good_head, rewrite, save
from tests.support.parity import (
    assert_as_close_as_transformers,
    assert_parity_in_triton,
)
from tests.support.sim.harness import run_engine, transformers_answers
from tests.support.speculation import whimsical_drafts

SIZES = {"compilation_config": {"cudagraph_capture_sizes": [16]}}


@pytest.mark.heavy
@pytest.mark.parametrize("name", ["v2 groups and biases", "v3 by halves"])
def test_on_the_simulated_accelerator(device_process, tmp_path, name):
    folder = save(tmp_path, name)
    report, answers, _ = device_process.call(
        run_engine, folder, device={"attention": "none"}, dtype="float32", **SIZES
    )
    assert answers == transformers_answers(folder)
    assert (report["mode"], report["verified"], report["hazards"]) == ("PIECEWISE", True, [])


@pytest.mark.heavy
def test_the_head_on_the_simulated_accelerator(device_process, tmp_path):
    folder = rewrite(save_tiny(tmp_path, "deepseek_v3", **V3), add_good_head)

    def body():
        head = {"method": "mtp", "num_speculative_tokens": 2}
        with whimsical_drafts():
            return run_engine(folder, speculative_config=head, dtype="float32", **SIZES)

    report, answers, _ = device_process.call(body, device={"attention": "none", "asynchronous": True})
    assert answers == transformers_answers(folder)
    assert report["draft"]["verified"] and report["draft"]["steps"]["replayed"]


@pytest.mark.heavy
@pytest.mark.parametrize("chip", ["a2", "310p"])
def test_on_the_npu_stand_in(npu_host, tmp_path, chip):
    folder = save_tiny(
        tmp_path, "deepseek_v3", torch.bfloat16, **V3 | {"qk_rope_head_dim": 64, "moe_intermediate_size": 32}
    )
    outcome = npu_host.call(ascend.run_engine, folder, ascend.PROMPTS, ascend.SCORED, npu={"chip": chip})
    ascend.assert_served_by(outcome.report, "PIECEWISE")
    assert_as_close_as_transformers(folder, outcome.outputs, ascend.DTYPES[chip])
    assert "Attention runs in plain torch" in outcome.log


@pytest.mark.heavy
def test_among_the_triton_kernels(v3):
    assert_parity_in_triton(v3)
