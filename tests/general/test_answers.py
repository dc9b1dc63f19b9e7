"""Models through the general path, against transformers running the same files."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from jumar import LLM, ModelError, SamplingParams
from jumar.layers import Linear
from tests.support.architectures import EXPERTS, LATENT, PROMPTS, QUICK, SCORED, WINDOWS, run, save
from tests.support.ascend import graphs, run_engine
from tests.support.checkpoints import SMOLLM
from tests.support.engine import core_of, model_of
from tests.support.parity import (
    MEAN_ERROR,
    MEAN_ERROR_IN_FP32,
    YARN,
    assert_as_close_as_transformers,
    assert_parity,
    load_oracle,
)

GENERAL = {"model_impl": "transformers"}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.5] * 8, "long_factor": [4.0] * 8, "rope_theta": 1e4}

ARCHITECTURES = {
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},  # Conv1D, learned positions, a scale for each layer
    "mistral": {"sliding_window": 21},
    "mixtral": EXPERTS,  # each expert is stored apart, under other names
    "gemma3_text": WINDOWS | {"final_logit_softcapping": 3.0},  # scaled embeddings, norms that add 1
    "gpt_neox": {},  # a renamed head, partial rotation
    "opt": {"ffn_dim": 96, "word_embed_proj_dim": 32},  # a body inside the body
    "cohere2": WINDOWS,  # scaled logits, interleaved rotation
    "stablelm": {"head_dim": None},  # drops the keyword arguments that it does not know
}
MORE = {
    "falcon": {"head_dim": None},
    "gemma": {},
    "gemma4_unified_text": WINDOWS | {"use_bidirectional_attention": "vision"},
    "glm4": {},
    "glm4_moe": EXPERTS | {"first_k_dense_replace": 1},
    "gpt_bigcode": {},
    "gptj": {"rotary_dim": 8},
    "granite": {"logits_scaling": 2.0, "embedding_multiplier": 3.0, "attention_multiplier": 0.1},
    "granitemoeshared": EXPERTS,
    "jetmoe": EXPERTS,
    "minicpm3": LATENT,
    "nemotron": {},
    "olmo": {"clip_qkv": 1.0},
    "olmo2": {},
    "olmoe": EXPERTS,
    "param2moe": EXPERTS | {"first_k_dense_replace": 1},  # a fused matrix that transformers splits
    "phi": {},
    "phi3": {"rope_parameters": LONGROPE, "original_max_position_embeddings": 128},
    "phimoe": EXPERTS,
    "qwen2_moe": EXPERTS,
    "smollm3": {},
    "starcoder2": {"sliding_window": 21},
}
# Every other architecture is captured whole. JetMoE's routers read their experts' counts on the host.
EAGER_PIECES = {"jetmoe": {"mlp", "self_attention"}}


@pytest.fixture(scope="module")
def mistral(tmp_path_factory):
    return save(tmp_path_factory.mktemp("mistral"), "mistral", sliding_window=21, tie_word_embeddings=True)


def assert_matches(folder, oracle=None, bound=MEAN_ERROR_IN_FP32, **options):
    outputs, report = run(folder, **GENERAL | options)
    assert (report["verified"], report["fallbacks"], report["steps"]["eager"]) == (True, [], 0)
    assert_parity(oracle or load_oracle(folder), outputs, bound)
    return report


@pytest.mark.parametrize(
    "kind", [*ARCHITECTURES, *(pytest.param(kind, marks=pytest.mark.heavy) for kind in MORE)]
)
def test_architectures(tmp_path, kind):
    report = assert_matches(save(tmp_path, kind, **(ARCHITECTURES | MORE)[kind]))
    assert report["mode"] == "FULL"
    assert {piece.rpartition(".")[2] for piece in report["pieces"]} == EAGER_PIECES.get(kind, set())
    assert bool(report["hazards"]) == (kind in EAGER_PIECES)


def test_window_layers_free_their_blocks(tmp_path):
    folder, prompts = save(tmp_path, "cohere2", **WINDOWS), [PROMPTS[2] * 5, *PROMPTS]
    with LLM(folder, max_num_seqs=2, **QUICK) as llm:
        assert core_of(llm).capacity.window == WINDOWS["sliding_window"]
        assert_parity(load_oracle(folder), llm.generate(prompts, SCORED, use_tqdm=False))


def test_experts_of_another_form_become_eager_pieces(tmp_path):
    report = assert_matches(save(tmp_path, "mixtral", hidden_act="gelu", **EXPERTS))
    assert {hazard["module"].rpartition(".")[2] for hazard in report["hazards"]} == {"experts"}


def test_every_matrix_goes_to_our_kernels_when_asked_for_a_model_that_we_have(tiny_model):
    with LLM(tiny_model, model_impl="transformers", **QUICK) as llm:
        model = model_of(llm)
        assert type(model.transformers).__module__.startswith("transformers.")
        assert isinstance(model.transformers.lm_head, Linear)
        assert (list(model.parameters()), model.keeps_rows_apart) == ([], True)
        outputs = llm.generate(PROMPTS, SCORED, use_tqdm=False)
    assert_parity(load_oracle(tiny_model), outputs)


def test_overrides_reach_transformers(tmp_path, mistral):
    oracle = load_oracle(
        save(tmp_path, "mistral", sliding_window=9, tie_word_embeddings=True, rope_parameters=YARN)
    )
    assert_matches(mistral, oracle, hf_overrides={"sliding_window": 9, "rope_scaling": YARN})


def test_a_checkpoint_that_disagrees_with_its_config(tmp_path, mistral):
    (tmp_path / "config.json").write_bytes((mistral / "config.json").read_bytes())
    tensors = load_file(mistral / "model.safetensors")
    save_file(
        tensors | {"lm_head.weight": -tensors["model.embed_tokens.weight"]}, tmp_path / "model.safetensors"
    )
    assert_matches(tmp_path, load_oracle(tmp_path), skip_tokenizer_init=True)
    with pytest.raises(ModelError, match=r"unexpected tensors: model\.layers\.1\."):
        LLM(mistral, hf_overrides={"num_hidden_layers": 1}, **GENERAL)


@pytest.mark.heavy
@pytest.mark.parametrize(
    "options",
    [
        {"distributed_executor_backend": "mp"},
        {"compilation_config": {"cudagraph_mode": "PIECEWISE"}},
        {"compilation_config": None},
    ],
    ids=["child process", "piecewise", "default sizes"],
)
def test_other_ways_to_run(mistral, options):
    assert_matches(mistral, **options)


@pytest.mark.heavy
def test_as_a_draft_model(mistral):
    greedy = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True)
    answers = []
    for config in (None, {"model": str(mistral), "num_speculative_tokens": 3}):
        with LLM(mistral, speculative_config=config, **QUICK | GENERAL) as llm:
            answers.append([o.outputs[0].token_ids for o in llm.generate(PROMPTS, greedy, use_tqdm=False)])
    assert answers[0] == answers[1]


@pytest.mark.heavy
@pytest.mark.parametrize("kind", ["gpt2", "mistral"])
def test_conversion_to_int8(tmp_path, kind):
    folder = save(tmp_path, kind)
    outputs, _ = run(folder, quantization="int8", **GENERAL)
    assert assert_parity(load_oracle(folder), outputs, 0.05) > 10 * MEAN_ERROR_IN_FP32


@pytest.mark.heavy
def test_a_model_saved_without_its_head_embeds(tmp_path):
    body = load_oracle(save(tmp_path / "whole", "mistral")).model
    body.save_pretrained(tmp_path)
    with LLM(tmp_path, skip_tokenizer_init=True, **QUICK | GENERAL) as llm:
        (output,) = llm.embed([{"prompt_token_ids": PROMPTS[1]}], use_tqdm=False)
    expected = torch.nn.functional.normalize(body(torch.tensor([PROMPTS[1]]))[0][0, -1], dim=0)
    torch.testing.assert_close(torch.tensor(output.outputs.embedding), expected)


@pytest.mark.heavy
def test_jumar_check(mistral, capsys):
    from jumar.cli.main import main

    main(["check", str(mistral), "--model-impl", "transformers", "--json"])
    verdict = json.loads(capsys.readouterr().out)
    assert (verdict["architecture"], verdict["problems"]) == ("MistralForCausalLM", [])
    assert verdict["graphs"]["verified"]


@pytest.mark.heavy
@pytest.mark.parametrize("kind", ["mistral", "mixtral"])
def test_on_the_ascend_stand_in(npu_host, tmp_path, kind):
    folder = save(tmp_path, kind, dtype=torch.bfloat16, head_dim=128, **EXPERTS, sliding_window=None)
    outcome = npu_host.call(run_engine, folder, PROMPTS, SCORED, npu={"chip": "a2"}, **graphs() | GENERAL)
    assert (outcome.report["verified"], outcome.report["fallbacks"]) == (True, [])
    assert_as_close_as_transformers(folder, outcome.outputs, torch.bfloat16)


@pytest.mark.heavy
@pytest.mark.parametrize("name", ["openai-community/gpt2", SMOLLM])
def test_real_weights(name):
    from transformers import AutoTokenizer

    prompts = [
        "The capital of France is",
        "A jumar is a clamp that slides up a rope and never slips back. " * 6,
    ]
    outputs, report = run(name, prompts, **GENERAL)
    assert (report["mode"], report["verified"]) == ("FULL", True)
    assert [output.prompt_token_ids for output in outputs] == AutoTokenizer.from_pretrained(name)(
        prompts
    ).input_ids
    assert_parity(load_oracle(name), outputs, MEAN_ERROR)
