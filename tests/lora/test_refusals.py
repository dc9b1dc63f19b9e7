"""An adapter is applied whole, or refused by the name of what cannot be."""

import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from jumar import LLM, LoRARequest, ModelRegistry, RequestError
from jumar.layers import Linear
from jumar.models.qwen3 import Qwen3ForCausalLM
from tests.support.lora import LORA, save_adapter

Q = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.fixture(scope="module")
def llm(tiny_model):
    with LLM(tiny_model, **LORA, lora_dtype="float16") as llm:
        yield llm


@pytest.fixture
def folder(adapters, tmp_path):
    return shutil.copytree(adapters[1][0].path, tmp_path / "adapter")


def assert_refused(llm, path, words):
    with pytest.raises(RequestError, match=re.escape(words)) as caught:
        llm.generate("a", lora_request=LoRARequest("bad", 1, path), use_tqdm=False)
    assert caught.value.field == "lora_request"


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"use_dora": True}, "use_dora=True"),
        ({"lora_bias": True}, "lora_bias=True"),
        ({"bias": "all"}, "bias='all'"),
        ({"modules_to_save": ["norm"]}, "modules_to_save=['norm']"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights='pissa'"),
        ({"trainable_token_indices": [1]}, "trainable_token_indices=[1]"),
        ({"layer_replication": [(0, 2), (1, 2)]}, "layer_replication="),
        ({"alora_invocation_tokens": [5], "task_type": "CAUSAL_LM"}, "alora_invocation_tokens=[5]"),
        ({"target_parameters": ["mlp.up_proj.weight"], "target_modules": []}, "target_parameters="),
        ({"r": 17}, "has rank 17, but max_lora_rank is 16"),
        ({"rank_pattern": {"v_proj": 32}}, "has rank 32, but max_lora_rank is 16"),
        ({"target_modules": ["lm_head"]}, "changes lm_head,"),
        ({"target_modules": ["embed_tokens"]}, "embed_tokens.lora_embedding_A"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_what_peft_can_write(llm, base, tmp_path, settings, words):
    assert_refused(llm, save_adapter(tmp_path, base, **settings)[0].path, words)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"peft_type": "IA3"}, "peft_type='IA3'"),
        ({"use_next_years_method": True}, "use_next_years_method=True"),
        ({"r": 4}, "should have the shape (4, 64), but is (3, 64)"),
        ({"r": "3"}, "r in adapter_config.json"),
        ({"alpha_pattern": {"(": 1}}, "regular expressions"),
        ({"alpha_pattern": {"q_proj": "big"}}, "q_proj in alpha_pattern"),
        ({"rank_pattern": ["q_proj"]}, "must be an object"),
        ({"lora_alpha": 1e7}, "above 65504"),
    ],
)
def test_settings(llm, folder, changes, words):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    assert_refused(llm, folder, words)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({f"{Q}.lora_B.weight": None}, "q_proj.lora_B should have the shape (64, 3), but is missing"),
        ({f"{Q}.lora_B.weight": torch.ones(65, 3)}, "but is (65, 3)"),
        ({f"{Q}.lora_B.weight": torch.full((64, 3), torch.nan)}, "NaN"),
        ({f"{Q}.lora_B.weight": torch.ones(64, 3).int()}, "stored as I32"),
        ({f"{Q.replace('.0.', '.2.')}.lora_A.weight": torch.ones(3, 64)}, "changes model.layers.2."),
        ({"layers.0.self_attn.q_proj.lora_A.weight": torch.ones(3, 64)}, "under two names"),
    ],
)
def test_tensors(llm, folder, changes, words):
    tensors = load_file(path := folder / "adapter_model.safetensors") | changes
    save_file({name: tensor for name, tensor in tensors.items() if tensor is not None}, path)
    assert_refused(llm, folder, words)


def test_files(llm, folder, tiny_model):
    path = folder / "adapter_model.safetensors"
    path.write_bytes(path.read_bytes()[:-9])
    assert_refused(llm, folder, "is truncated")
    save_file({}, path)
    assert_refused(llm, folder, "has no tensors")
    path.rename(folder / "adapter_model.bin")
    assert_refused(llm, folder, "safe_serialization=True")
    assert_refused(llm, tiny_model, "has no adapter_config.json")
    assert_refused(llm, folder / "absent", "There is no adapter")


def test_arguments(llm):
    with pytest.raises(RequestError, match="must be a LoRARequest"):
        llm.generate("a", lora_request="folder")
    with pytest.raises(RequestError, match="got 1 lora_request for 2 prompts"):
        llm.generate(["a", "b"], lora_request=[None])
    with pytest.raises(RequestError, match="lora_path must be"):
        LoRARequest("no path", 1)


class RowsTwiceOver(Linear):
    def forward(self, x):
        return super().forward(torch.cat([x, x]))[len(x) :]


class Regrouping(Qwen3ForCausalLM):
    def build_mlp(self, index, **features):
        mlp = super().build_mlp(index, **features)
        mlp.down_proj.__class__ = RowsTwiceOver
        return mlp


def test_a_plugins_layer_that_is_given_other_rows_than_the_steps(tiny_model, adapters):
    ModelRegistry.register_model("Regrouping", Regrouping)
    with LLM(tiny_model, **LORA, hf_overrides={"architectures": ["Regrouping"]}) as llm:
        llm.generate("a", lora_request=adapters[1][0], use_tqdm=False)
        assert_refused(llm, adapters[2][0].path, "changes model.layers.0.mlp.down_proj,")
