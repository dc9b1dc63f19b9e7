"""The two reported failures replayed, and the other ways in which an NPU says no."""

import re
import shutil

import pytest

from jumar import ConfigError, EngineError, GraphError, ModelRegistry, SamplingParams
from jumar.backends.ascend.errors import diagnose, is_out_of_memory
from jumar.layers import SparseMLP
from jumar.models.qwen3_moe import Qwen3MoeForCausalLM
from tests.support.ascend import graphs, run_engine
from tests.support.counting import W8A8, count
from tests.support.sim.planted import count_experts, in_each_layer, site_of
from tests.support.standin.runtime import failure

ONE_SIZE = graphs(sizes=[4])
TWO_RANKS = {"tensor_parallel_size": 2, "enable_expert_parallel": True}
LAYOUTS = [pytest.param({}, id="one rank"), pytest.param(TWO_RANKS, id="two ranks", marks=pytest.mark.heavy)]


@pytest.fixture
def journal(tmp_path):
    path = tmp_path / "journal"
    path.write_text("")
    return path


def events(journal, name):
    """The processes in which it happened."""
    return [pid for pid, event in map(str.split, journal.read_text().splitlines()) if event == name]


def test_a_310p_whose_driver_cannot_capture_starts_eagerly(npu_host, journal):
    npu = {"chip": "310p", "can_capture": False, "driver": "24.1.0", "journal": str(journal)}
    outcome = count(npu_host, npu)
    (fallback,) = outcome.report["fallbacks"]
    assert (outcome.report["mode"], fallback["lost"]) == ("NONE", "all graphs")
    for words in ("Ascend310P3 (driver 24.1.0", "207000", "CAPTURE_STATUS_ACTIVE INTERNAL ASSERT FAILED"):
        assert words in fallback["reason"] and words in outcome.log
    assert "Update the driver" in fallback["remedy"]
    # Only the probe met it, so the worker loaded its weights once.
    assert (len(events(journal, "Unsupported")), len(events(journal, "opened"))) == (1, 2)


def test_it_can_refuse_to_start_instead(npu_host):
    with pytest.raises(GraphError, match=r"driver 24\.1\.0"):
        count(npu_host, {"chip": "310p", "can_capture": False, "driver": "24.1.0"}, graph_fallback="error")


class CountingMLP(SparseMLP):
    def forward(self, x):
        return super().forward(count_experts(x))


class CountingMixture(Qwen3MoeForCausalLM):
    def build_mlp(self, index):
        mlp = super().build_mlp(index)
        mlp.__class__ = CountingMLP
        return mlp


def run_counting_mixture(*args, **options):
    ModelRegistry.register_model("CountingMixture", CountingMixture)
    return run_engine(*args, hf_overrides={"architectures": ["CountingMixture"]}, **options)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_audit_keeps_a_bincount_from_the_device(npu_host, journal, layout):
    npu = {"journal": str(journal)}
    report = count(npu_host, npu, run=run_counting_mixture, **ONE_SIZE | layout).report
    assert (report["mode"], report["verified"], report["fallbacks"]) == ("FULL_AND_PIECEWISE", True, [])
    assert report["pieces"] == in_each_layer("mlp")
    sites = {(hazard["op"], hazard["file"], hazard["line"]) for hazard in report["hazards"]}
    assert sites == {("bincount", *site_of(count_experts, "bincount"))}
    assert events(journal, "NotCapturable") == []


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_host_read_inside_a_vendors_operator_is_survived(npu_host, journal, layout):
    npu = {"hidden_read": "npu_moe_init_routing_v2", "journal": str(journal)}
    report = count(npu_host, npu, **ONE_SIZE | layout).report
    assert (report["mode"], report["verified"]) == ("FULL_AND_PIECEWISE", True)
    assert report["pieces"] == in_each_layer("mlp.experts")
    assert "error code is 107027" in report["hazards"][0]["advice"]
    assert events(journal, "NotCapturable") and report["steps"]["replayed"]


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("chip", "operator"), [("a2", "npu_fused_infer_attention_score"), ("310p", "_npu_paged_attention")]
)
def test_a_host_read_inside_attention_is_survived(npu_host, chip, operator):
    report = count(npu_host, {"chip": chip, "hidden_read": operator}, **ONE_SIZE).report
    assert (report["verified"], report["pieces"]) == (True, in_each_layer("self_attn.attn"))


@pytest.mark.heavy
def test_a_driver_that_ignores_updates_fails_verification(npu_host):
    report = count(npu_host, {"can_update": False}, **ONE_SIZE).report
    assert (report["mode"], report["verified"]) == ("PIECEWISE", True)
    assert "failed verification" in report["fallbacks"][0]["reason"]


@pytest.mark.heavy
@pytest.mark.parametrize("code", [207008, 207005])
def test_fewer_sizes_are_captured_when_streams_run_out(npu_host, code):
    """Each size takes three piecewise runs and a decode graph."""
    report = count(npu_host, {"streams": 9, "stream_error": code}, **graphs(sizes=[1, 2, 4])).report
    (fallback,) = report["fallbacks"]
    assert (report["mode"], report["sizes"], report["verified"]) == ("FULL_AND_PIECEWISE", [4], True)
    assert "streams" in fallback["reason"] and f"error code is {code}" in fallback["reason"]


@pytest.mark.heavy
def test_the_mode_steps_down_when_even_one_size_is_too_many(npu_host):
    report = count(npu_host, {"streams": 2}, **ONE_SIZE).report
    assert (report["mode"], report["verified"]) == ("FULL_DECODE_ONLY", True)


@pytest.mark.heavy
def test_two_ranks_of_a_310p_stay_within_its_events(npu_host):
    report = count(npu_host, {"chip": "310p"}, compilation_config=None, **TWO_RANKS).report
    assert (report["mode"], report["sizes"], report["fallbacks"]) == ("FULL_AND_PIECEWISE", [4, 64], [])


@pytest.mark.heavy
def test_a_setting_that_forbids_capture_is_named(npu_host):
    report = count(npu_host, {}, environment={"TASK_QUEUE_ENABLE": "2"}).report
    assert report["mode"] == "NONE" and "Set it to 1" in report["fallbacks"][0]["remedy"]


@pytest.mark.parametrize(
    ("npu", "options", "error", "words"),
    [
        ({"chip": "310p"}, {"dtype": "bfloat16"}, ConfigError, "no bfloat16. Set dtype to float16"),
        ({"chip": "310p"}, {"kv_cache_dtype": "bfloat16"}, ConfigError, "Set kv_cache_dtype to float16"),
        ({"chip": "310p", "nnal": False}, {}, EngineError, "Install the NNAL package"),
        ({"devices": 1}, {"tensor_parallel_size": 2}, ConfigError, "ASCEND_RT_VISIBLE_DEVICES"),
        ({"failing": {"npu_swiglu": 507015}}, {}, EngineError, r"faulted.*error code is 507015.*\. Restart"),
    ],
)
def test_what_cannot_run_names_the_cause(npu_host, npu, options, error, words):
    with pytest.raises(error, match=words):
        npu_host.call(run_engine, W8A8, [[1]], SamplingParams(), npu=npu, enforce_eager=True, **options)


def _start_with(change, folder):
    import torch
    import torch_npu

    if change == "version":
        torch_npu.__version__ = "2.5.1"
    elif change == "schema":
        torch.library.define("older::scatter", "(Tensor key, Tensor value, Tensor slot_mapping) -> ()")
        torch.ops.npu.npu_scatter_pa_kv_cache = torch.ops.older.scatter
    else:
        del torch_npu._npu_paged_attention_splitfuse_v2
    run_engine(folder, [[1]], SamplingParams())


@pytest.mark.parametrize(
    ("chip", "change", "words"),
    [
        ("a2", "version", "2.5.1 was not built for torch"),
        ("a2", "schema", "lacks .* npu_scatter_pa_kv_cache's cache_mode. Install"),
        ("310p", "operator", "lacks .* _npu_paged_attention_splitfuse_v2"),
    ],
)
def test_a_torch_npu_that_cannot_work_is_refused_before_the_weights(npu_host, tmp_path, chip, change, words):
    folder = shutil.copytree(W8A8, tmp_path / "model")
    for weights in folder.glob("*.safetensors"):
        weights.write_bytes(b"not to be read")
    with pytest.raises(ConfigError, match=words):
        npu_host.call(_start_with, change, folder, npu={"chip": chip})


# From rt_error_codes.h: a word that the cause must have, and what the next attempt may assume.
CODES = {
    "joined": ([107025], None),
    "waited": ([107027, 107028], "uncapturable"),
    "blocking copy": ([107030, 107041], "uncapturable"),
    "default stream": ([107031], "uncapturable"),
    "updated": ([107033, 107034], None),
    "another stream or thread": ([107036, 107038], None),
    "does not support": ([207000], None),
    "out of memory": ([207001, 207018], "exhausted"),
    "streams": ([207005, 207008], "exhausted"),
    "events or notify": ([207007, 207009], "exhausted"),
    "invalidated": ([507903], None),
    "graph failed": ([507011], None),
    "timed out": ([507014, 507017, 507034], None),
    "faulted": ([507015, 507018, 507035], None),
    "another rank": ([507057], None),
    "rejected": ([161002, 561002], None),
}


@pytest.mark.parametrize("words", CODES)
def test_each_documented_code_has_a_cause_and_a_remedy(words):
    codes, consequence = CODES[words]
    for code in codes:
        error = failure(code, "AclmdlRICaptureBegin")
        known = diagnose(error)
        cause, _, original = known.reason.partition(" [")
        assert words in cause and ". " not in cause
        assert " ".join(str(error).split()) in original
        assert re.fullmatch(r"[A-Z].*\.", known.remedy) and ". " not in known.remedy
        assert (known.uncapturable, known.exhausted) == (
            consequence == "uncapturable",
            consequence == "exhausted",
        )
        assert is_out_of_memory(error) == (words == "out of memory")


def test_other_errors_are_left_alone():
    assert diagnose(RuntimeError("shape [107027] is invalid")) is None
    assert diagnose(failure(1070271, "call")) is None
    assert "streams" in diagnose(RuntimeError("error code is 207008\nlast error code is 107027")).reason
