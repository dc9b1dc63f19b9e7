"""Each kind of encoder, and decoders that attend both ways, against transformers."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from jumar import LLM, LoRARequest
from tests.support.checkpoints import save_tiny
from tests.support.encoders import KINDS, SIZES, save_encoder, without_padding
from tests.support.pooling import PROMPTS, assert_all_near, change_json, hidden_states, pooled, scores, unit

TOKENS = without_padding(PROMPTS)


def assert_hidden_states(folder, oracle, **options):
    with LLM(folder, task="reward", **SIZES, **options) as llm:
        assert_all_near(pooled(llm, TOKENS), [hidden_states(oracle, prompt) for prompt in TOKENS])


@pytest.mark.parametrize("kind", KINDS)
def test_classifiers(tmp_path, kind):
    save_encoder(tmp_path, kind, "ForSequenceClassification", num_labels=3)
    with LLM(tmp_path, **SIZES) as llm:
        assert_all_near(pooled(llm, TOKENS), [scores(tmp_path, prompt).softmax(-1) for prompt in TOKENS])
        report = llm.graph_report()
    assert report["verified"] and report["steps"]["eager"] == 0 and not report["hazards"]


@pytest.mark.parametrize("kind", ["bert", "modernbert"])
def test_token_classifiers(tmp_path, kind):
    save_encoder(tmp_path, kind, "ForTokenClassification", num_labels=5)
    with LLM(tmp_path, **SIZES) as llm:
        assert_all_near(pooled(llm, TOKENS), [scores(tmp_path, p, "ForTokenClassification") for p in TOKENS])


@pytest.mark.parametrize("kind", KINDS)
def test_a_masked_language_model_embeds_by_its_first_token(tmp_path, kind):
    save_encoder(tmp_path, kind, "ForMaskedLM")
    with LLM(tmp_path, **SIZES) as llm:
        assert_all_near(pooled(llm, TOKENS), [unit(hidden_states(tmp_path, prompt)[0]) for prompt in TOKENS])


def test_the_first_checkpoints_names_for_a_norm(bert, tmp_path):
    shutil.copytree(bert, tmp_path, dirs_exist_ok=True)
    tensors = {
        name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): values
        for name, values in load_file(bert / "model.safetensors").items()
    }
    save_file(tensors, tmp_path / "model.safetensors")
    assert_hidden_states(tmp_path, bert)


def test_nomics_own_spelling_of_its_config(tmp_path):
    rope = {"rope_type": "default", "rope_theta": 50.0}
    oracle = save_encoder(tmp_path / "oracle", "nomic_bert", rope_parameters=rope, layer_norm_eps=0.01)
    folder = shutil.copytree(oracle, tmp_path / "published")
    config = {"model_type": "nomic_bert", "architectures": ["NomicBertModel"], "vocab_size": 256}
    config |= {"n_embd": 64, "n_head": 4, "n_layer": 2, "n_inner": 128, "n_positions": 8192, "prenorm": False}
    config |= {"rotary_emb_base": 50, "layer_norm_epsilon": 0.01, "activation_function": "swiglu"}
    (folder / "config.json").write_text(json.dumps(config | {"max_trained_positions": 200}))
    assert_hidden_states(folder, oracle)


def test_modernberts_first_spelling_of_its_config(tmp_path):
    biases = dict.fromkeys(("norm_bias", "mlp_bias", "attention_bias"), True)
    folder = save_encoder(tmp_path, "modernbert", **biases)
    config = json.loads((folder / "config.json").read_text())
    del config["layer_types"], config["rope_parameters"]
    config |= {"global_attn_every_n_layers": 2, "global_rope_theta": 500.0, "local_rope_theta": 30.0}
    (folder / "config.json").write_text(json.dumps(config))
    assert_hidden_states(folder, folder)


def test_a_decoder_that_is_not_causal(tmp_path):
    kinds = ["sliding_attention", "full_attention"]
    folder = save_tiny(tmp_path)
    window = {"use_sliding_window": True, "sliding_window": 9, "layer_types": kinds}
    change_json(folder / "config.json", is_causal=False, **window)
    assert_hidden_states(folder, folder)


def test_embedding_gemmas_way_of_attending_both_ways(tmp_path):
    from transformers import AutoConfig, AutoModel

    settings = KINDS["bert"] | {
        "vocab_size": 256,
        "head_dim": 16,
        "num_key_value_heads": 2,
        "sliding_window": 20,
    }
    settings |= {"layer_types": ["sliding_attention", "full_attention"], "initializer_range": 0.12}
    with torch.random.fork_rng():
        torch.manual_seed(0)
        config = AutoConfig.for_model("gemma3_text", use_bidirectional_attention=True, **settings)
        AutoModel.from_config(config).save_pretrained(tmp_path)
    assert_hidden_states(tmp_path, tmp_path, skip_tokenizer_init=True)


@pytest.mark.heavy
def test_an_adapter_on_an_embedder(bert, tmp_path):
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModel

    settings = LoraConfig(
        r=4, target_modules=["query", "value", "intermediate.dense"], init_lora_weights=False
    )
    adapted = get_peft_model(AutoModel.from_pretrained(bert), settings).eval()
    adapted.save_pretrained(tmp_path)
    with LLM(bert, enable_lora=True, **SIZES) as llm, torch.no_grad():
        got = pooled(llm, TOKENS, lora_request=LoRARequest("mine", 1, str(tmp_path)))
        assert_all_near(got, [unit(adapted(torch.tensor([p])).last_hidden_state[0, 0]) for p in TOKENS])


@pytest.mark.parametrize("kind", ["mpnet", "modernbert"])
def test_two_ranks(tmp_path, kind, forked_ranks):
    assert_hidden_states(save_encoder(tmp_path, kind), tmp_path, tensor_parallel_size=2)


@pytest.mark.parametrize("options", [{}, {"dtype": "bfloat16"}, {"quantization": "int8"}], ids=str)
def test_a_result_does_not_depend_on_its_batch(tmp_path, options):
    folder = save_encoder(tmp_path, "mpnet")
    options = options | {"pooler_config": {"pooling_type": "MEAN"}}
    with LLM(folder, **SIZES, **options) as llm, LLM(folder, enforce_eager=True, **options) as eager:
        together = torch.stack(pooled(llm, TOKENS))
        assert torch.equal(together, torch.stack([pooled(eager, [prompt])[0] for prompt in TOKENS]))
        assert torch.equal(together.flip(0), torch.stack(pooled(llm, TOKENS[::-1])))
    exact = torch.stack([unit(hidden_states(folder, prompt).mean(0)) for prompt in TOKENS])
    assert (together * exact).sum(-1).min() > 0.999
