"""`jumar check` on the configs of large models: a true verdict, in little memory."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.checkpoints import TINY, write_folder
from tests.support.cli import verdict

SAMPLES = Path(__file__).parents[3] / "shared/samples/configs"
needs_samples = pytest.mark.skipif(not SAMPLES.exists(), reason="needs the published configs")

WIDE = {"vocab_size": 250_000, "hidden_size": 12288, "intermediate_size": 40960, "num_hidden_layers": 3}
WIDE |= {"num_attention_heads": 96, "num_key_value_heads": 8, "max_position_embeddings": 4096}
WIDE |= {"dtype": "bfloat16", "pad_token_id": 249_999}
EXPERTS = {"num_local_experts": 16, "num_experts_per_tok": 2}
FP8 = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
HQQ = {"quantization_config": {"quant_method": "hqq"}}
FEW_GRAPHS = "--compilation-config", '{"cudagraph_capture_sizes": [8]}', "--max-num-batched-tokens", 64


def check(capsys, folder, family, kind, settings, *flags):
    config = {"architectures": [f"{family}ForCausalLM"], "model_type": kind} | settings
    write_folder(folder, {"config.json": config})
    return verdict(capsys, folder, *FEW_GRAPHS, *flags)


def reasons(found):
    return [problem for problem in found["problems"] if "does not fit" not in problem]


@pytest.mark.parametrize(
    ("family", "kind", "more"),
    [
        ("Mixtral", "mixtral", EXPERTS | FP8),
        pytest.param("Llama", "llama", {"hidden_act": "gelu"}, marks=pytest.mark.heavy),
        ("Olmoe", "olmoe", {"num_experts": 64, "num_experts_per_tok": 2}),
    ],
)
def test_a_wide_model_is_narrowed_for_its_graphs(capsys, tmp_path, family, kind, more):
    found = check(capsys, tmp_path, family, kind, WIDE | more)
    assert (reasons(found), found["graphs"]["verified"]) == ([], True)
    assert found["weight_bytes"] > 2e10


def test_a_model_that_stays_large_is_not_loaded(capsys, tmp_path):
    sizes = {"n_embd": 8192, "n_head": 64, "n_layer": 2, "n_positions": 64, "vocab_size": 512}
    config = {"architectures": ["GPT2LMHeadModel"], "model_type": "gpt2"} | sizes
    write_folder(tmp_path, {"config.json": config})
    found = verdict(capsys, tmp_path)
    assert (reasons(found), found["graphs"]["verified"]) == ([], False)
    assert any("would still take" in line for line in found["not_checked"])


@pytest.mark.parametrize(
    ("family", "kind", "settings", "reason"),
    [
        ("GlmMoeDsa", "glm_moe_dsa", WIDE | FP8 | {"index_topk": 2048}, "a sparse attention indexer"),
        ("GlmMoeDsa", "glm_moe_dsa", WIDE | HQQ | {"index_topk": 2048}, "a sparse attention indexer"),
        ("NemotronH", "nemotron_h", WIDE | {"mamba_num_heads": 64}, "Mamba-2"),
        ("Bloom", "bloom", WIDE | FP8, "attention interface"),  # floats would not help
        ("Olmo2", "olmo2", WIDE | FP8, "Use a float checkpoint"),
        ("Own", "own", {"auto_map": {}, "padded_vocab_size": 9}, r"\(OwnForCausalLM\) is not supported"),
    ],
)
def test_a_refusal_names_the_real_cause(capsys, tmp_path, family, kind, settings, reason):
    (problem,) = check(capsys, tmp_path, family, kind, settings)["problems"]
    assert re.search(reason, problem)


@pytest.mark.heavy
def test_mambas_sizes_without_its_layers_are_no_cause(capsys, tmp_path):
    settings = TINY | {"mamba_n_heads": 4, "layer_types": ["attention"] * 2, "num_local_experts": 0}
    found = check(capsys, tmp_path, "GraniteMoeHybrid", "granitemoehybrid", settings)
    assert (found["problems"], found["graphs"]["verified"]) == ([], True)


REFUSED = {
    "DeepSeek-V3.2|DeepSeek-V4|GLM-5": "sparse attention indexer",
    "Nemotron-3-|Nemotron-H": "Mamba-2",
    "bge_large": "encoder-only",
    "MiniMax-M2|MiMo-V2": "Use a float checkpoint",
    "Llama-4": "neither causal nor a causal sliding window",
    "MiniMax-M3|MiMo-7B|Step-3.7|Kimi-K3|Nemotron-Super-49B|glm4_9b": "is not supported",
}


@pytest.mark.heavy
@needs_samples
@pytest.mark.parametrize("name", sorted(path.name for path in SAMPLES.glob("*")))
def test_published_configs(capsys, name):
    found = verdict(capsys, SAMPLES / name, *FEW_GRAPHS)
    if reason := next((reason for names, reason in REFUSED.items() if re.search(names, name)), None):
        (problem,) = found["problems"]
        assert re.search(reason, problem) and "\n" not in problem
    else:
        assert (reasons(found), found["graphs"]["verified"], found["graphs"]["hazards"]) == ([], True, [])


MEASURED = """
import atexit, sys
from jumar.cli.main import main
atexit.register(lambda: print(open("/proc/self/status").read(), file=sys.stderr))
main(sys.argv[1:])
"""


@pytest.mark.heavy
@needs_samples
@pytest.mark.parametrize(
    "name",
    [
        "Qwen--Qwen3-Coder-480B-A35B-Instruct",
        "Qwen--Qwen3.5-397B-A17B",
        "meta-llama--Meta-Llama-3.1-405B",
        "meta-llama--Llama-4-Scout-17B-16E-Instruct",
    ],
)
def test_the_largest_take_under_2_gib(name):
    command = [sys.executable, "-c", MEASURED, "check", str(SAMPLES / name), "--json"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert json.loads(result.stdout)["problems"]
    assert int(re.search(r"VmHWM:\s*(\d+) kB", result.stderr)[1]) < 2 * 2**20
