"""Recurrent layers on accelerators: in plain torch, which a graph can hold, and as Triton kernels."""

import pytest
import torch

from tests.support import ascend
from tests.support.parity import (
    assert_as_close_as_transformers,
    assert_parity_in_triton,
)
from tests.support.recurrent import save
from tests.support.sim.harness import run_engine, transformers_answers

pytestmark = [pytest.mark.heavy, pytest.mark.usefixtures("serial_oracle")]


@pytest.mark.parametrize("name", ["qwen3.5 moe", "lfm2"])
def test_on_the_simulated_accelerator(device_process, tmp_path, name):
    folder, sizes = save(tmp_path, name), {"cudagraph_capture_sizes": [4, 16]}
    report, answers, _ = device_process.call(run_engine, folder, dtype="float32", compilation_config=sizes)
    assert answers == transformers_answers(folder)
    assert (report["verified"], report["hazards"], report["fallbacks"]) == (True, [], [])


@pytest.mark.parametrize(("chip", "name"), [("a2", "qwen3-next"), ("310p", "qwen3.5"), ("310p", "lfm2")])
def test_on_the_npu_stand_in(npu_host, tmp_path, chip, name):
    folder = save(tmp_path, name, dtype=torch.bfloat16, head_dim=128)
    outcome = npu_host.call(ascend.run_engine, folder, ascend.PROMPTS, ascend.SCORED, npu={"chip": chip})
    ascend.assert_served_by(outcome.report, outcome.report["mode"])
    assert outcome.report["mode"] != "NONE"
    assert_as_close_as_transformers(folder, outcome.outputs, ascend.DTYPES[chip])


@pytest.mark.parametrize("name", ["qwen3-next", "lfm2 odd"])
def test_among_the_triton_kernels(tmp_path, name):
    assert_parity_in_triton(save(tmp_path, name))
