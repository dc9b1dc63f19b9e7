"""What the general path cannot run correctly is refused from the config alone. No folder here has weights."""

import json
import os
from importlib import metadata

import pytest
import torch
from transformers import AutoConfig
from transformers.models.mistral import modeling_mistral

from jumar import LLM, ConfigError, ModelError
from tests.support.architectures import EXPERTS, run, save
from tests.support.checkpoints import DATA, TINY
from tests.support.parity import assert_parity, load_oracle

DYNAMIC = {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}}
LLAMA4 = EXPERTS | {"intermediate_size_mlp": 64, "no_rope_layers": [1, 0]}
STATE = "depends on more than its embedding and position_ids"

REFUSED = {
    "own attention": ("bloom", {}, "attention interface"),
    "alibi": ("falcon", {"head_dim": None, "alibi": True}, "ALiBi|position"),
    "recurrent": ("mamba", {}, "recurrent"),
    "convolution": ("lfm2", {"layer_types": ["conv", "full_attention"]}, STATE),
    "own mask": ("doge", {}, "mask of its own"),
    "two attentions": ("diffllama", {}, "more than once"),
    "chunks": ("llama4_text", LLAMA4 | {"attention_chunk_size": 32}, "neither causal nor"),
    "counted positions": ("llama4_text", LLAMA4 | {"attention_chunk_size": 4096, "floor_scale": 64}, STATE),
    "dynamic rotary": ("mistral", DYNAMIC, "position 4095.*Lower max_model_len"),
    "encoder-decoder": ("t5", {"head_dim": None}, "encoder-decoder"),
}


def describe(folder, kind, **changes):
    settings = {
        key: value for key, value in (TINY | {"pad_token_id": 0} | changes).items() if value is not None
    }
    AutoConfig.for_model(kind, **settings).save_pretrained(folder)
    return folder


def start(folder, **options):
    return LLM(folder, skip_tokenizer_init=True, **{"model_impl": "transformers"} | options)


@pytest.mark.parametrize("case", REFUSED)
def test_architectures(tmp_path, case):
    kind, changes, reason = REFUSED[case]
    with pytest.raises(ModelError, match=f"not supported through transformers: .*({reason})"):
        start(describe(tmp_path, kind, **changes))


def test_dynamic_rotary_tables_pass_within_their_length(tmp_path):
    with pytest.raises(ModelError, match="no safetensors weights"):
        start(describe(tmp_path, "mistral", **DYNAMIC), max_model_len=2048)


def test_a_formula_that_the_options_do_not_show(tmp_path, monkeypatch):
    plain = modeling_mistral.eager_attention_forward

    def clamped(module, query, *args, **options):
        return plain(module, query.clamp(-20, 20), *args, **options)

    monkeypatch.setattr(modeling_mistral, "eager_attention_forward", clamped)
    with pytest.raises(ModelError, match="other than softmax attention"):
        start(describe(tmp_path, "mistral"))


def test_a_module_that_only_looks_like_ours_stays(tmp_path, monkeypatch):
    plain = modeling_mistral.MistralMLP.forward
    monkeypatch.setattr(modeling_mistral.MistralMLP, "forward", lambda mlp, x: plain(mlp, x).clamp(-1, 1))
    folder = save(tmp_path, "mistral")
    assert_parity(load_oracle(folder), run(folder, enforce_eager=True, model_impl="transformers")[0])


@pytest.mark.parametrize("model_impl", ["jumar", "vllm"])
def test_only_our_own_models_if_asked(tmp_path, model_impl):
    with pytest.raises(ModelError, match=r"is not supported\. Jumar runs.*model_impl set to transformers"):
        start(describe(tmp_path, "olmo2"), model_impl=model_impl)


def test_ranks_and_quantized_checkpoints(tmp_path):
    with pytest.raises(ConfigError, match=r"tensor_parallel_size=2 .* through transformers .* one of: 1\."):
        start(describe(tmp_path, "mistral"), tensor_parallel_size=2)
    with pytest.raises(ConfigError, match="quantized in the ascend format"):
        start(DATA / "tiny-qwen3-moe-w8a8", model_impl="transformers")


@pytest.mark.parametrize(
    ("installed", "problem"), [(None, "not installed"), ("4.57.1", r"4\.57\.1 is installed")]
)
def test_without_the_extra(tmp_path, monkeypatch, installed, problem):
    real = metadata.version

    def version(name):
        if name == "transformers" and not installed:
            raise metadata.PackageNotFoundError(name)
        return installed if name == "transformers" else real(name)

    describe(tmp_path, "mistral")
    monkeypatch.setattr(metadata, "version", version)
    with pytest.raises(ModelError, match=rf"{problem}.*pip install '\.\[transformers\]'"):
        start(tmp_path)


REMOTE_CODE = """
import os

from transformers import MistralConfig, MistralForCausalLM

os.environ["REMOTE_CODE_RAN"] = "1"


class HalvedConfig(MistralConfig):
    model_type = "halved"


class HalvedForCausalLM(MistralForCausalLM):
    config_class = HalvedConfig

    def forward(self, *args, **kwargs):
        output = super().forward(*args, **kwargs)
        output.logits = output.logits / 2
        return output
"""


def test_remote_code_runs_only_if_trusted(tmp_path, monkeypatch):
    monkeypatch.setenv("REMOTE_CODE_RAN", "0")
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    folder = save(tmp_path / "model", "mistral")
    oracle = load_oracle(folder)
    with torch.no_grad():
        oracle.lm_head.weight /= 2
    (folder / "halved.py").write_text(REMOTE_CODE)
    config = json.loads((folder / "config.json").read_text())
    config |= {"model_type": "halved", "architectures": ["HalvedForCausalLM"]}
    config["auto_map"] = {
        "AutoConfig": "halved.HalvedConfig",
        "AutoModelForCausalLM": "halved.HalvedForCausalLM",
    }
    (folder / "config.json").write_text(json.dumps(config))

    with pytest.raises(ModelError, match="--trust-remote-code"):
        start(folder)
    assert os.environ["REMOTE_CODE_RAN"] == "0"
    assert_parity(oracle, run(folder, trust_remote_code=True)[0])
    assert os.environ["REMOTE_CODE_RAN"] == "1"
