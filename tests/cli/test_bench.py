import json
import sys

import pytest
from transformers import AutoConfig, AutoModelForCausalLM

from jumar import EngineError, JumarError
from jumar.cli import bench
from jumar.cli.main import main


def test_each_workload_counts_the_tokens_that_it_is_about():
    counted = {name: workload.counted_tokens for name, workload in bench.WORKLOADS.items()}
    assert counted == {"prefill": 512, "decode": 128, "16-way": 1024}


def test_a_folder_with_only_a_config(unpadded_model, tmp_path, capsys):
    config = AutoConfig.from_pretrained(unpadded_model)
    config.save_pretrained(tmp_path)
    flags = "--load-format dummy --dtype float32 --repeats 1 --json"
    assert main(["bench", str(tmp_path), *flags.split()]) == 0

    results = json.loads(capsys.readouterr().out)
    assert list(results["tokens_per_second"]) == ["prefill", "decode", "16-way"]
    assert (
        min(results["start_seconds"], results["import_torch_seconds"], *results["tokens_per_second"].values())
        > 0
    )
    parameters = AutoModelForCausalLM.from_config(config).num_parameters()
    assert results["weight_bytes"] == pytest.approx(4 * parameters, rel=0.25)
    token_bytes = 2 * 4 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    assert results["kv_bytes"] == 16 * (128 + 64) * token_bytes
    assert results["peak_bytes"] > results["weight_bytes"] + results["kv_bytes"]
    assert len(bench.format_table(results).splitlines()) == 5


@pytest.mark.heavy
def test_memory_is_that_of_all_replicas(tiny_model):
    one, two = (
        bench.measure({"model": str(tiny_model), "enforce_eager": True, "data_parallel_size": replicas}, 1)
        for replicas in (1, 2)
    )
    assert two["peak_bytes"] > 1.5 * one["peak_bytes"]
    assert (two["weight_bytes"], two["kv_bytes"]) == (2 * one["weight_bytes"], one["kv_bytes"])


def test_a_workload_is_never_cut_to_fit_the_context(tiny_model):
    with (
        bench.start_jumar({"model": str(tiny_model), "max_model_len": 64}) as runner,
        pytest.raises(JumarError, match="max_model_len of 129"),
    ):
        runner.run(bench.WORKLOADS["decode"])


def test_a_child_that_dies_is_reported():
    with pytest.raises(EngineError, match="status 3"):
        bench.BenchProcess([sys.executable, "-c", "raise SystemExit(3)"])
