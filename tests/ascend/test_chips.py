"""Finding an NPU, and planning for one that is not there."""

import json
import sys

import pytest

from jumar import LLM, ConfigError, ModelRegistry
from jumar.backends import ascend
from jumar.backends.ascend.chips import identify
from jumar.cli.main import parse
from jumar.ops.backend import find_backend
from tests.support.checkpoints import save_tiny
from tests.support.cli import SHAPE, HazardInOneLateLayer, check, verdict
from tests.support.counting import W8A8


@pytest.mark.parametrize(
    ("soc_version", "family"),
    [(200, "310P"), (205, "310P"), (220, "A2"), (225, "A2"), (250, "A3"), (256, "A3")],
)
def test_a_chip_is_known_by_its_number(soc_version, family):
    assert identify(soc_version, "any name").name == family


@pytest.mark.parametrize(
    ("soc_version", "name"), [(102, "Ascend910B"), (240, "Ascend310B1"), (260, "Ascend950")]
)
def test_other_chips_are_refused_by_name(soc_version, name):
    with pytest.raises(ConfigError, match=name):
        identify(soc_version, name)


def test_without_torch_npu_the_plugin_loads_nothing():
    assert ascend.plugin() is None
    assert not {"torch_npu", "jumar.backends.ascend.backend"} & sys.modules.keys()


def test_a_torch_npu_that_does_not_load_leaves_the_cpu(tmp_path, monkeypatch, caplog):
    (tmp_path / "torch_npu.py").write_text("raise ImportError('libhccl.so: cannot open shared object file')")
    monkeypatch.syspath_prepend(tmp_path)
    try:
        assert [find_backend().device_type for _ in range(2)] == ["cpu", "cpu"]
    finally:
        ascend._sees_a_device.cache_clear()
    assert caplog.text.count("libhccl.so") == 1 and "set_env.sh" in caplog.text


def _look(device):
    import torch

    backend = find_backend(device)
    backend.fingerprint()
    return backend.device_type, torch.npu.is_initialized()


@pytest.mark.parametrize(
    ("device", "visible", "found"),
    [("auto", "1", "npu"), ("npu", "0", "npu"), ("ascend", "0", "npu"), ("auto", "", "cpu")],
)
def test_the_back_end_is_found_without_opening_the_device(npu_host, device, visible, found):
    assert npu_host.call(_look, device, environment={"ASCEND_RT_VISIBLE_DEVICES": visible}) == (found, False)


def test_the_first_reports_cache_is_reproduced(capsys):
    found = verdict(capsys, SHAPE, "--device", "ascend-310p", "--kv-cache-memory-bytes", 16_910_831_104)
    assert (found["problems"], found["dtype"], found["kv_cache_tokens"]) == ([], "float16", 147_328)
    assert (found["free_memory_bytes"], found["graphs"]["verified"]) == (21 << 30, False)
    assert "bfloat16" in found["notes"][0]


def test_a_layers_keys_stay_within_an_int32(capsys):
    flags = "--hf-overrides", '{"num_hidden_layers": 2}', "--enforce-eager"
    values = verdict(capsys, SHAPE, "--device", "ascend-a2", *flags)["kv_cache_tokens"] * 8 * 128
    assert 0.99 * 2**31 < values < 2**31 - 512 * 8 * 128


def depth(layers):
    config = json.dumps({"cudagraph_mode": "PIECEWISE"})
    return "--hf-overrides", json.dumps({"num_hidden_layers": layers}), "--compilation-config", config


@pytest.mark.parametrize(
    ("device", "layers", "ranks", "sizes"),
    [
        ("ascend-a2", 28, 1, 1800 // 29),
        pytest.param("ascend-a3", 48, 4, 11, marks=pytest.mark.heavy),
        ("ascend-310p", 28, 1, 840 // 29),
        pytest.param("ascend-310p", 28, 2, 2, marks=pytest.mark.heavy),
    ],
)
def test_sizes_fit_the_stream_budget(capsys, forked_ranks, device, layers, ranks, sizes):
    flags = "--load-format", "dummy", "-tp", ranks, *depth(layers)
    found = verdict(capsys, W8A8.with_name("tiny-qwen3-moe"), "--device", device, *flags)
    assert (found["graphs"]["mode"], len(found["graphs"]["sizes"])) == ("PIECEWISE", sizes)


@pytest.mark.parametrize(
    ("flags", "memory"),
    [
        ((), 64 << 30),
        *((("--device-memory", size), 32 << 30) for size in ("32G", "32GiB", "32", str(32 << 30))),
    ],
)
def test_memory_is_assumed_or_given(capsys, tmp_path, flags, memory):
    deep = save_tiny(tmp_path, num_hidden_layers=12)  # or the limit on one layer's keys would come first
    found = verdict(capsys, deep, "--device", "ascend-a2", "--enforce-eager", *flags)
    assert (found["free_memory_bytes"], found["graphs"]["mode"]) == (memory, "NONE")
    assert 0.85 * memory < found["kv_cache_bytes"] < 0.9 * memory


@pytest.mark.parametrize("size", ["0", "-1G", "big", "3 T", "9" * 400])
def test_a_bad_size_is_refused(capsys, size):
    with pytest.raises(SystemExit):
        parse(["check", "model", "--device", "ascend-a2", f"--device-memory={size}"])
    assert "32G" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--device-memory", "8G"], "ascend-a2, ascend-a3, ascend-310p"),
        (["--device", "ascend-910"], "ascend-a2, ascend-a3, ascend-310p"),
        (["--device", "ascend-a2", "--device-memory", "1M"], "does not fit"),
        (["--device", "ascend-310p", "--dtype", "bfloat16"], "no bfloat16"),
        (
            [
                "--device",
                "ascend-a2",
                "--compilation-config",
                '{"cudagraph_mode": "FULL"}',
                "--graph-fallback",
                "error",
            ],
            "FULL",
        ),
    ],
)
def test_problems(capsys, tiny_model, flags, words):
    assert words in verdict(capsys, tiny_model, *flags)["problems"][0]


def test_a_planned_device_cannot_serve(tiny_model):
    with pytest.raises(ConfigError, match="is for `jumar check`"):
        LLM(tiny_model, device="ascend-a2")


def test_the_models_hazards_are_found_for_a_planned_device(capsys, tiny_model):
    ModelRegistry.register_model("HazardInOneLateLayer", HazardInOneLateLayer)
    overrides = json.dumps({"architectures": ["HazardInOneLateLayer"], "num_hidden_layers": 20})
    status, text = check(capsys, tiny_model, "--device", "ascend-a3", "--hf-overrides", overrides)
    assert status == 0 and "bincount in model.layers.17.mlp" in text and "not verified" in text


def _check_here(model, flags):
    from jumar.cli.check import _check

    return _check(parse(["check", str(model), *flags])[1])


@pytest.mark.heavy
@pytest.mark.parametrize("chip", ["a2", "310p"])
@pytest.mark.parametrize("block_size", ["128", "16"])
def test_the_plan_is_what_the_device_then_does(npu_host, chip, block_size):
    flags = ["--max-num-batched-tokens", "16", "--kv-cache-memory-bytes", "8M", "--block-size", block_size]
    real, planned = (
        npu_host.call(_check_here, W8A8, [*flags, "--device", device], npu={"chip": chip})
        for device in ("auto", f"ascend-{chip}")
    )
    assert real.graphs["verified"] and planned.graphs == real.graphs | {"verified": False}
    for name in ("dtype", "weight_bytes", "kv_cache_tokens", "notes", "problems"):
        assert getattr(planned, name) == getattr(real, name)
