"""The operator's plain-torch form, in the graphs of the simulated accelerator and of the Ascend stand-in."""

import pytest
import torch

from tests.support import ascend
from tests.support.architectures import PROMPTS, SCORED
from tests.support.checkpoints import save_tiny
from tests.support.cli import verdict
from tests.support.lora import run_on_device, save_adapter
from tests.support.parity import assert_as_close_as_transformers, assert_parity, load_oracle


def test_slots_are_refilled_under_overlapped_steps(device_process, tiny_model, base, adapters):
    requests, oracles = zip(*adapters, (None, base), strict=True)
    prompts = [prompt for prompt in PROMPTS[:2] for _ in requests]
    outputs, report = device_process.call(
        run_on_device, tiny_model, requests * 2, prompts, SCORED, max_loras=2
    )
    assert (report["verified"], report["fallbacks"], report["hazards"]) == (True, [], [])
    assert report["steps"]["replayed"] > 0
    for index, oracle in enumerate(oracles):
        assert_parity(oracle, outputs[index :: len(oracles)])


@pytest.mark.parametrize("chip", ["a2", pytest.param("310p", marks=pytest.mark.heavy)])
def test_ascend(npu_host, tmp_path, chip):
    folder = save_tiny(tmp_path / "base", dtype=torch.bfloat16, head_dim=128)
    request, _ = save_adapter(tmp_path / "lora", load_oracle(folder))
    options = (
        ascend.SMALL | ascend.graphs("FULL_AND_PIECEWISE") | {"npu": {"chip": chip, "asynchronous": True}}
    )
    arguments = folder, [request, None, request], ascend.PROMPTS, ascend.SCORED
    outputs, report = npu_host.call(run_on_device, *arguments, **options)
    ascend.assert_served_by(report, "FULL_AND_PIECEWISE")

    def adapted(folder):
        return save_adapter(tmp_path / "again", load_oracle(folder))[1]

    assert_as_close_as_transformers(folder, outputs[::2], ascend.DTYPES[chip], adapted)
    assert_as_close_as_transformers(folder, outputs[1:2], ascend.DTYPES[chip])


def test_check_counts_the_slots_and_audits_them(capsys, tiny_model, adapters):
    plain, enabled = (verdict(capsys, tiny_model, *flags) for flags in ([], ["--enable-lora"]))
    assert enabled["problems"] == []
    assert enabled["graphs"] == plain["graphs"]
    values = sum(
        parameter.numel() for name, parameter in adapters[0][1].named_parameters() if "lora_" in name
    )
    assert enabled["weight_bytes"] - plain["weight_bytes"] >= 4 * 4 * values  # four slots of rank 16, in fp32
