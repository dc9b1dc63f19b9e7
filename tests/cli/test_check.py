import json
import shutil

import pytest

from jumar import LLM, ModelRegistry
from tests.support.cli import SHAPE, Counting, HazardInOneLateLayer, check, verdict


def test_it_predicts_what_the_engine_does_without_the_weights(capsys, unpadded_model, tmp_path):
    shutil.copytree(unpadded_model, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    config = {"cudagraph_mode": "FULL_DECODE_ONLY", "cudagraph_capture_sizes": [2, 4]}
    flags = "--kv-cache-memory-bytes", 500_000, "--dtype", "half", "--compilation-config", json.dumps(config)
    found = verdict(capsys, tmp_path / "model", *flags)
    with LLM(unpadded_model, kv_cache_memory_bytes=500_000, dtype="half", compilation_config=config) as llm:
        assert found["graphs"] == llm.graph_report()
    # 2 layers of 2 heads, with keys and values of 32 halves, in whole blocks of 16 tokens.
    assert (found["dtype"], found["kv_cache_tokens"]) == (
        "float16",
        500_000 // (2 * 2 * 2 * 32 * 2) // 16 * 16,
    )
    assert "shortened" in found["notes"][0]
    assert any("accelerator" in line for line in found["not_checked"])


def test_a_lone_config_is_measured_at_full_size(capsys):
    found = verdict(capsys, SHAPE)
    assert found["problems"] == []
    assert found["weight_bytes"] == pytest.approx(2 * 596_049_920, rel=1e-3)
    assert (found["graphs"]["mode"], found["graphs"]["verified"]) == ("FULL", True)


def test_a_model_too_large_for_memory_still_gets_its_graph_plan(capsys):
    found = verdict(capsys, SHAPE, "--gpu-memory-utilization", 1e-5)
    assert "does not fit" in found["problems"][0]
    assert found["graphs"]["verified"]


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (["--max-model-len", 10**6], "max_model_len=2048"),
        (["--hf-overrides", '{"architectures": ["Mamba"]}'], "Mamba"),
        (["--compilation-config", '{"cudagraph_mode": "SOME"}'], "cudagraph_mode"),
        (["--block-size", 0], "block_size"),
        (["--tokenizer", "./no/such/folder"], "no/such/folder"),
        (["--chat-template", "no/such.jinja"], "no/such.jinja"),
        (["--port", 70000], "port"),
    ],
)
def test_a_problem_is_named_and_exits_with_1(capsys, tiny_model, flags, named):
    assert named in verdict(capsys, tiny_model, *flags)["problems"][0]
    status, text = check(capsys, tiny_model, *flags)
    assert status == 1 and named in text and text.endswith("It would not start.\n")


def test_it_takes_a_whole_serve_command(capsys, caplog, tiny_model):
    flags = "--host", "0.0.0.0", "--port", 8000, "--served-model-name", "a", "b", "--api-key", "k"
    template = "--chat-template", "{{ messages }}", "--default-chat-template-kwargs", '{"a": 1}'
    found = verdict(capsys, tiny_model, *flags, *template)
    assert found["problems"] == []
    assert any("address" in line for line in found["not_checked"])
    assert "jumar serve" not in caplog.text


def test_a_hazard_in_a_layer_of_its_own_kind_is_found(capsys, tiny_model):
    ModelRegistry.register_model("HazardInOneLateLayer", HazardInOneLateLayer)
    overrides = {"architectures": ["HazardInOneLateLayer"], "num_hidden_layers": 20}
    status, text = check(capsys, tiny_model, "--hf-overrides", json.dumps(overrides))
    assert status == 0
    code = Counting.forward.__code__
    assert f"{code.co_filename}:{code.co_firstlineno + 1}: bincount in model.layers.17.mlp" in text


@pytest.mark.parametrize(
    ("flags", "weight_bytes"),
    [
        ([], 2 * 30_532_122_624),
        # Half of each matrix: a byte a weight, but two for the embedding and the head.
        (
            ["--load-format", "dummy", "--quantization", "ascend", "-tp", 2],
            30_532_122_624 / 2 + 151_936 * 2048,
        ),
    ],
    ids=["float", "w8a8 on 2"],
)
def test_a_large_mixture_is_rehearsed_without_its_memory(capsys, forked_ranks, flags, weight_bytes):
    found = verdict(capsys, "benchmarks/shapes/qwen3-30b-a3b", *flags)
    assert all("does not fit" in problem for problem in found["problems"])
    assert found["weight_bytes"] == pytest.approx(weight_bytes, rel=0.01)
    assert (found["graphs"]["mode"], found["graphs"]["verified"], found["graphs"]["hazards"]) == (
        "FULL",
        True,
        [],
    )


@pytest.mark.usefixtures("forked_ranks")
def test_a_launch_on_ray_is_rehearsed_without_a_cluster(capsys, tiny_model, monkeypatch):
    monkeypatch.setattr("jumar.executor.ray.cluster.find_spec", lambda name: None)
    found = verdict(capsys, tiny_model, "--distributed-executor-backend", "ray", "-dp", 3)
    (problem,) = found["problems"]
    assert "needs Ray" in problem and found["graphs"]["verified"]
    assert any("room for 3 worker(s)" in line for line in found["not_checked"])
