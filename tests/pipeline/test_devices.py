"""Pipelines on the simulated accelerator and on the stand-in for an NPU, with real worker processes."""

import pytest

from tests.ascend.counting import count, first_token_error
from tests.ascend.harness import graphs
from tests.ascend.test_models import WHOLE_ANSWERS, assert_served_by
from tests.sim.harness import run_engine

pytestmark = pytest.mark.heavy

LATE = {"asynchronous": True, "queues_operators": True}


@pytest.mark.parametrize(
    ("device", "mode"),
    [(LATE, "FULL"), (LATE | {"attention": "decode", "host_lengths": "refreshed"}, "FULL_AND_PIECEWISE")],
)
def test_on_the_simulated_accelerator(plug_in_sim, tiny_model, right_answers, device, mode):
    plug_in_sim(devices=2, **device)
    report, answers, _ = run_engine(tiny_model, pipeline_parallel_size=2, **graphs(sizes=(2, 16)))
    assert answers == right_answers
    assert (report["mode"], report["verified"], report["steps"]["eager"]) == (mode, True, 0)


@pytest.mark.parametrize(
    "options",
    [
        {"tensor_parallel_size": 2, "enable_expert_parallel": True},
        {"num_gpu_blocks_override": None, "max_model_len": 256},
    ],
    ids=["two ranks a stage", "a measured cache"],
)
def test_on_the_stand_in_for_an_npu(npu_host, options):
    npu = {"chip": "a2", "memory": 600 << 20, "devices": 4}
    outcome = count(
        npu_host, npu, pipeline_parallel_size=2, **WHOLE_ANSWERS | graphs(sizes=(4, 64)) | options
    )
    assert_served_by(outcome.report, "FULL_AND_PIECEWISE")
    assert first_token_error(outcome.outputs) < 1 / 16
