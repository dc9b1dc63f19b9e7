"""Whole models on the stand-in, through `LLM`, with a real probe and real worker processes."""

import pytest
import torch

from jumar import EngineError, SamplingParams
from tests.support.ascend import DTYPES, PROMPTS, SCORED, assert_served_by, graphs, run_engine
from tests.support.checkpoints import DATA, save_tiny
from tests.support.counting import W8A8, WHOLE_ANSWERS, count, first_token_error
from tests.support.parity import assert_as_close_as_transformers

MODES = ["FULL_AND_PIECEWISE", "FULL_DECODE_ONLY", "PIECEWISE", "NONE"]


def matrix(*quick):
    return [
        pytest.param(chip, mode, marks=[] if (chip, mode) in quick else [pytest.mark.heavy])
        for chip in DTYPES
        for mode in MODES
    ]


@pytest.fixture(scope="module")
def qwen3(tmp_path_factory):
    """With heads as wide as the real model's."""
    return save_tiny(tmp_path_factory.mktemp("qwen3"), dtype=torch.bfloat16, head_dim=128)


@pytest.mark.parametrize(("chip", "mode"), matrix(("a2", "FULL_AND_PIECEWISE")))
def test_qwen3(npu_host, qwen3, chip, mode):
    npu = {"chip": chip, "asynchronous": True}
    outcome = npu_host.call(run_engine, qwen3, PROMPTS, SCORED, npu=npu, **graphs(mode))
    assert_served_by(outcome.report, mode)
    assert_as_close_as_transformers(qwen3, outcome.outputs, DTYPES[chip])
    assert ("runs it in float16" in outcome.log) == (chip == "310p")


@pytest.mark.parametrize(("chip", "mode"), matrix(("310p", "FULL_AND_PIECEWISE")))
def test_the_w8a8_mixture(npu_host, chip, mode):
    outcome = count(npu_host, {"chip": chip}, **WHOLE_ANSWERS | graphs(mode))
    assert_served_by(outcome.report, mode)
    # The expected values are from fp32. One step of bfloat16 at their size, about 9, is 1/16.
    assert first_token_error(outcome.outputs) < 1 / 16


@pytest.mark.parametrize(("chip", "mode"), matrix(("a2", "FULL_DECODE_ONLY")))
def test_two_ranks_with_expert_parallelism(npu_host, chip, mode):
    options = {"tensor_parallel_size": 2, "enable_expert_parallel": True, **graphs(mode, (4, 64))}
    outcome = count(npu_host, {"chip": chip}, **WHOLE_ANSWERS | options)
    assert_served_by(outcome.report, mode)
    assert first_token_error(outcome.outputs) < 1 / 16
    assert outcome.log.count("pads heads of 32 values to 128") == (chip != "310p")


def _measured_needs(model):
    from jumar.config.options import EngineOptions
    from jumar.executor.spec import make_spec
    from jumar.executor.startup import model_source
    from jumar.loading.model_config import load_model_config
    from jumar.steps import Capacity
    from jumar.worker.worker import Worker

    options = EngineOptions(model=str(model))
    worker = Worker(make_spec(options, load_model_config(model_source(options), None)))
    footprint = worker.profile_memory().footprint
    worker.load(None, Capacity(128, 1, 1, 128, 1, 1))
    return footprint.cache_per_token, worker.measure(0), worker.measure(1)


def test_sizing_counts_the_spare_slots_and_the_drivers_graphs(npu_host, qwen3):
    """A step of one row takes next to nothing itself."""
    per_token, eager, with_graphs = npu_host.call(_measured_needs, qwen3)
    assert 512 * per_token <= eager < 768 * per_token
    assert with_graphs - eager >= 512 << 20


@pytest.mark.heavy
@pytest.mark.parametrize("chip", ["a2", "310p"])
@pytest.mark.parametrize(
    ("model", "options"),
    [
        (W8A8, {"tensor_parallel_size": 2}),
        (DATA / "tiny-qwen3-moe", {"tensor_parallel_size": 2, "enable_expert_parallel": True}),
        (DATA / "tiny-qwen3-moe", {"quantization": "int8"}),
        (W8A8, {"num_gpu_blocks_override": None, "max_model_len": 256}),
    ],
    ids=["sliced experts", "float experts", "converted to int8", "a measured cache"],
)
def test_other_layouts(npu_host, chip, model, options):
    npu = {"chip": chip, "memory": 600 << 20}  # most of it is left for the driver's record of the graphs
    assert count(npu_host, npu, model, **graphs(sizes=(4, 64)) | options).report["fallbacks"] == []


@pytest.mark.heavy
@pytest.mark.parametrize("chip", ["a2", "310p"])
def test_qwen3_on_two_ranks(npu_host, qwen3, chip):
    options = {"tensor_parallel_size": 2, **graphs(sizes=(4, 64))}
    outcome = npu_host.call(run_engine, qwen3, PROMPTS, SCORED, npu={"chip": chip}, **options)
    assert_served_by(outcome.report, "FULL_AND_PIECEWISE")
    assert_as_close_as_transformers(qwen3, outcome.outputs, DTYPES[chip])


@pytest.mark.heavy
def test_full_is_given_up_for_the_next_mode(npu_host):
    report = count(npu_host, {}, **graphs("FULL")).report
    assert (report["mode"], [each["lost"] for each in report["fallbacks"]]) == (
        "FULL_AND_PIECEWISE",
        ["FULL"],
    )


@pytest.mark.heavy
@pytest.mark.parametrize("options", [{"block_size": 16}, {"dtype": "float32"}], ids=str)
def test_attention_outside_its_limits_runs_between_graphs(npu_host, qwen3, options):
    outcome = npu_host.call(run_engine, qwen3, PROMPTS, SCORED, **options)
    assert_served_by(outcome.report, "PIECEWISE")
    assert_as_close_as_transformers(qwen3, outcome.outputs, torch.bfloat16)
    assert outcome.log.count("Attention runs in plain torch") == 1


def _run_without_waiting(*args, **options):
    from jumar.backends.ascend.graphs import UpdatedRun

    def refresh(run, batch, real=UpdatedRun.refresh):
        real(run, batch)
        run._finished.synchronize = lambda: None

    UpdatedRun.refresh = refresh
    return run_engine(*args, **options)


@pytest.mark.heavy
def test_an_update_does_not_reach_the_replay_before_it(npu_host, qwen3):
    """The stand-in runs a replay as late as it may, so here each step is launched before the last has run."""
    params = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True, logprobs=3, prompt_logprobs=3)
    options = {"npu": {"asynchronous": True, "queues_operators": True}, **graphs("FULL_DECODE_ONLY", [2])}
    outcome = npu_host.call(run_engine, qwen3, PROMPTS[:2], params, **options)
    assert_served_by(outcome.report, "FULL_DECODE_ONLY")
    assert_as_close_as_transformers(qwen3, outcome.outputs, torch.bfloat16)
    with pytest.raises(EngineError, match="would now hang"):
        npu_host.call(_run_without_waiting, qwen3, PROMPTS[:2], params, **options)


def _run_with_weak_tensors(*args, **options):
    """With an imitation of torch_npu's private function, so that the pool reuses what graphs point to."""
    import torch_npu

    def weak(tensor):
        owner = tensor.untyped_storage()
        storage = torch._C._construct_storage_from_data_pointer(
            owner.data_ptr(), tensor.device, owner.nbytes()
        )
        storage.host = owner.host
        set_ = torch.ops.aten.set_.source_Storage_storage_offset
        keys, layout = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), (tensor.shape, tensor.stride())
        return set_.redispatch(keys, tensor.new_empty(0), storage, tensor.storage_offset(), *layout)

    torch_npu._C._weak_ref_tensor = weak
    return run_engine(*args, **options)


@pytest.mark.heavy
@pytest.mark.parametrize("chip", ["a2", "310p"])
def test_graphs_that_share_their_memory(npu_host, chip):
    outcome = count(npu_host, {"chip": chip, "asynchronous": True}, run=_run_with_weak_tensors, cases=3)
    assert_served_by(outcome.report, "FULL_AND_PIECEWISE")
