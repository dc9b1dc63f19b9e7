"""`quantization="int8"` on float checkpoints."""

import json
import math
import pydoc_data.topics

import pytest
import torch

from jumar import LLM, ConfigError, SamplingParams
from jumar.backends.cpu.launcher import CpuLauncher
from jumar.backends.cpu.native import Kernels, runnable_builds
from jumar.backends.cpu.operators import CpuOperators
from jumar.cli.main import main
from jumar.ops.operators import Operators
from jumar.ops.types import DynamicInt8
from tests.support.checkpoints import DATA, SMOLLM, save_tiny

PROMPTS = [[(7 * i + s) % 250 for i in range(5 + 19 * s)] for s in range(4)]
SCORED = SamplingParams(temperature=0, max_tokens=4, logprobs=0, prompt_logprobs=0, ignore_eos=True)


def answers(llm, prompts):
    return llm.generate([{"prompt_token_ids": ids} for ids in prompts], SCORED, use_tqdm=False)


def prompt_logprobs(output):
    pairs = zip(output.prompt_logprobs[1:], output.prompt_token_ids[1:], strict=True)
    return [scores[token].logprob for scores, token in pairs]


@pytest.mark.parametrize("build", runnable_builds())
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_the_kernels_convert_and_look_up_as_the_reference_does(build, dtype):
    rows = torch.randn(37, 160, generator=torch.Generator().manual_seed(0)).to(dtype)[:, 3:134]
    rows[5] = 0
    ids, results = torch.tensor([0, 5, 36, 37, -1], dtype=torch.int32), []
    for ops in (Operators(torch.device("cpu")), CpuOperators(CpuLauncher(Kernels(build, 2)))):
        levels, scale = ops.quantize_rows(rows)
        matrix = ops.new_matrix(*rows.shape, torch.int8)
        ops.write_matrix(matrix, 0, levels)
        results.append((levels, scale, ops.embed(ids, matrix._replace(scaling=DynamicInt8(scale, 127)))))
    for expected, got in zip(*results, strict=True):
        assert torch.equal(expected, got)


@pytest.mark.parametrize("tied", [False, True])
def test_it_equals_transformers_with_each_matrix_rounded_to_int8(tmp_path, tied):
    from transformers import AutoModelForCausalLM

    folder = save_tiny(tmp_path, "qwen2", tie_word_embeddings=tied, intermediate_size=97)
    model = AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)
    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear):
            step = layer.weight.abs().amax(1, keepdim=True) / 127
            layer.weight.copy_((layer.weight / step).round() * step)
    ids = torch.tensor(PROMPTS[-1])
    expected = model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[:, 0]
    with LLM(folder, quantization="int8") as llm:
        got = torch.tensor(prompt_logprobs(answers(llm, PROMPTS[-1:])[0]))
    # What is left is the inputs' rounding to 16 bits, some 3e-5 of their largest value in each product.
    assert (got - expected).abs().mean() < 1e-3


def test_a_converted_mixture_answers_right_and_repeats_bit_for_bit():
    folder = DATA / "tiny-qwen3-moe"
    with LLM(folder, quantization="int8") as llm:
        question = [{"role": "user", "content": "count from 37"}]
        (reply,) = llm.chat(question, SamplingParams(temperature=0, max_tokens=30), use_tqdm=False)
        together = answers(llm, PROMPTS)
    assert reply.outputs[0].text == "37 38 39 40 41 42"
    with LLM(folder, quantization="int8", enforce_eager=True, max_num_batched_tokens=7) as llm:
        alone = [answers(llm, [ids])[0] for ids in PROMPTS]
    for one, other in zip(together, alone, strict=True):
        assert (one.prompt_logprobs, one.outputs) == (other.prompt_logprobs, other.outputs)


def test_smollm_keeps_its_perplexity_within_one_percent(smollm):
    manual = "\n".join(text for _, text in sorted(pydoc_data.topics.topics.items()))
    ids = smollm.get_tokenizer().encode(manual[:10_000])[:1024]

    def perplexity(llm):
        logprobs = prompt_logprobs(answers(llm, [ids])[0])
        return math.exp(-sum(logprobs) / len(logprobs))

    with LLM(SMOLLM, quantization="int8") as converted:
        assert perplexity(converted) == pytest.approx(perplexity(smollm), rel=0.01)


def test_a_quantized_checkpoint_is_not_converted_again():
    with pytest.raises(ConfigError, match="ascend format"):
        LLM(DATA / "tiny-qwen3-moe-w8a8", quantization="int8")


def test_the_profile_shows_that_every_product_is_in_integers(tiny_model, capsys):
    assert main(["bench", str(tiny_model), "--quantization", "int8", "--profile", "--json"]) == 0
    decode = json.loads(capsys.readouterr().out)["decode"]
    assert {"linear_int8", "attention", "outside kernels"} <= decode.keys()
    assert "linear" not in decode and min(decode.values()) > 0
