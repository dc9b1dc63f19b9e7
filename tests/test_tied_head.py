"""A config that ties the output head, beside a checkpoint that stores one."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from jumar import LLM, SamplingParams
from jumar.config.options import EngineOptions
from jumar.executor.dry_run import CheckReport, dry_run
from jumar.executor.startup import load_chosen_config, model_source
from tests.support.checkpoints import TINY, save_tiny
from tests.support.engine import draft_model_of, footprint_of

PROMPT = [5, 9, 200, 31]
SMALL = {"enforce_eager": True, "kv_cache_dtype": "float32", "max_model_len": 64}


def save_with_head(folder, model_type, change):
    """Only the head's last row departs from the embedding."""
    file = save_tiny(folder, model_type, tie_word_embeddings=True) / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    head = tensors["model.embed_tokens.weight"].clone()
    head[-1] += change
    save_file(tensors | {"lm_head.weight": head}, file, {"format": "pt"})
    return folder


def logprobs(folder, **options):
    params = SamplingParams(max_tokens=1, logprobs=TINY["vocab_size"])
    with LLM(folder, max_logprobs=TINY["vocab_size"], **SMALL | options) as llm:
        (table,) = llm.generate([PROMPT], params, use_tqdm=False)[0].outputs[0].logprobs
    return [table[token].logprob for token in sorted(table)]


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("qwen3", {}),
        ("olmo2", {}),
        pytest.param("qwen3", {"tensor_parallel_size": 2}, marks=pytest.mark.heavy),
        pytest.param("qwen3", {"pipeline_parallel_size": 2}, marks=pytest.mark.heavy),
    ],
)
def test_a_different_head_is_used_as_transformers_uses_it(tmp_path, forked_ranks, model_type, options):
    from transformers import AutoModelForCausalLM

    folder = save_with_head(tmp_path, model_type, 0.5)
    expected = AutoModelForCausalLM.from_pretrained(folder)(torch.tensor([PROMPT])).logits[0, -1]
    assert logprobs(folder, **options) == pytest.approx(expected.log_softmax(-1).tolist(), abs=1e-4)


def test_conversion_to_int8_takes_the_different_head(tmp_path):
    folder, options = save_with_head(tmp_path, "qwen3", 0.5), {"quantization": "int8"}
    untied = logprobs(folder, hf_overrides={"tie_word_embeddings": False}, **options)
    assert logprobs(folder, **options) == untied


def test_a_draft_model_is_untied_too(tmp_path, tiny_model):
    draft = {"model": str(save_with_head(tmp_path, "qwen3", 0.5)), "num_speculative_tokens": 2}
    with LLM(tiny_model, speculative_config=draft, **SMALL) as llm:
        assert draft_model_of(llm).lm_head is not None


@pytest.mark.parametrize("model_type", ["qwen3", "olmo2"])
def test_only_a_different_head_takes_memory(tmp_path, model_type):
    def weight_bytes(change):
        folder = save_with_head(tmp_path / str(change), model_type, change)
        options, verdict = EngineOptions(model=str(folder), **SMALL), CheckReport("")
        dry_run(options, load_chosen_config(options, model_source(options)), verdict)
        with LLM(folder, **SMALL) as llm:
            footprint = footprint_of(llm)
        assert verdict.weight_bytes == footprint.weights
        return footprint.weights

    assert weight_bytes(0.5) - weight_bytes(0) == 4 * TINY["vocab_size"] * TINY["hidden_size"]
