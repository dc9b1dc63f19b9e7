"""`quantization="int8"` on float checkpoints."""

import functools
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
from tests.support.parity import assert_parity, generate, load_oracle

PROMPTS = [[(7 * i + s) % 250 for i in range(5 + 19 * s)] for s in range(4)]
SCORED = SamplingParams(temperature=0, max_tokens=4, logprobs=0, prompt_logprobs=0, ignore_eos=True)


def answers(llm, prompts):
    return llm.generate([{"prompt_token_ids": ids} for ids in prompts], SCORED, use_tqdm=False)


def prompt_logprobs(output):
    pairs = zip(output.prompt_logprobs[1:], output.prompt_token_ids[1:], strict=True)
    return [scores[token].logprob for scores, token in pairs]


def logprob_errors(folder, oracle, prompts):
    ids = torch.tensor(prompts)
    expected = oracle(ids).logits[:, :-1].log_softmax(-1).gather(2, ids[:, 1:, None])[..., 0]
    with LLM(folder, quantization="int8") as llm:
        return (torch.tensor(list(map(prompt_logprobs, answers(llm, prompts)))) - expected).abs()


@pytest.fixture(params=[False, True], ids=["wide inputs", "rotated"])
def rotated(request, monkeypatch):
    """Every build can run both schemes, though each chooses one."""
    monkeypatch.setattr(CpuOperators, "rotates_int8", request.param)
    return request.param


def rounded(rows):
    step = rows.abs().amax(-1, keepdim=True) / 127
    return (rows / step).round() * step


def rounded_after_rotation(rows):
    size = math.gcd(rows.shape[-1], 256)
    signs = functools.reduce(torch.kron, [torch.tensor([[1.0, 1], [1, -1]])] * int(math.log2(size)))
    rotation = torch.block_diag(*[signs / size**0.5] * (rows.shape[-1] // size))
    return rounded(rows @ rotation) @ rotation


@pytest.mark.parametrize("build", runnable_builds())
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_the_kernels_convert_look_up_and_multiply_as_the_reference_does(build, dtype, rotated):
    rows = torch.randn(37, 160, generator=torch.Generator().manual_seed(0)).to(dtype)[
        :, 3 : 131 if rotated else 134
    ]
    rows[5] = 0
    ids, results = torch.tensor([0, 5, 36, 37, -1], dtype=torch.int32), []
    for ops in (Operators(torch.device("cpu")), CpuOperators(CpuLauncher(Kernels(build, 2)))):
        levels, scale = ops.quantize_rotated_rows(rows) if rotated else ops.quantize_rows(rows)
        matrix = ops.new_matrix(*rows.shape, torch.int8)
        ops.write_matrix(matrix, 0, levels)
        matrix = matrix._replace(scaling=DynamicInt8(scale, 127, rotated))
        results.append((levels, scale, ops.embed(ids, matrix), ops.linear(rows.float(), matrix)))
    for expected, got in zip(*results, strict=True):
        assert torch.equal(expected, got)


@pytest.mark.parametrize("tied", [False, True])
def test_it_equals_transformers_with_each_matrix_rounded_to_int8(tmp_path, monkeypatch, tied):
    monkeypatch.setattr(CpuOperators, "rotates_int8", False)
    folder = save_tiny(tmp_path, "qwen2", tie_word_embeddings=tied, intermediate_size=97)
    model = load_oracle(folder).requires_grad_(False)
    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.weight.copy_(rounded(layer.weight))
    # What is left is the inputs' rounding to 16 bits, some 3e-5 of their largest value in each product.
    assert logprob_errors(folder, model, PROMPTS[-1:]).mean() < 1e-3


@pytest.mark.parametrize("tied", [False, True])
def test_rotated_it_equals_transformers_with_the_inputs_rounded_too(tmp_path, monkeypatch, tied):
    monkeypatch.setattr(CpuOperators, "rotates_int8", True)
    folder = save_tiny(tmp_path, "qwen2", tie_word_embeddings=tied, intermediate_size=256)
    model = load_oracle(folder).requires_grad_(False)
    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.weight.copy_(rounded_after_rotation(layer.weight))
            layer.register_forward_pre_hook(lambda _, inputs: rounded_after_rotation(*inputs))
    # Now and then the two sides' last bits put an input on either side of a tie, which moves the rest of that
    # prompt. So the prompts are short, and all but a few must agree to the rounding of fp32.
    errors = logprob_errors(folder, model, [[token, token + 1, token + 2] for token in range(100)])
    assert (errors < 1e-4).float().mean() > 0.9 and errors.max() < 0.1


@pytest.mark.parametrize("build", runnable_builds())
def test_the_builds_that_multiply_bytes_rotate(build):
    assert CpuOperators(CpuLauncher(Kernels(build, 1))).rotates_int8 == (build not in ("avx2", "portable"))


@pytest.mark.usefixtures("forked_ranks")
def test_ranks_convert_their_own_shares(tmp_path):
    """Each rank's share of the MLP can be rotated, and that of the attention's output cannot."""
    folder = save_tiny(tmp_path, intermediate_size=128, tie_word_embeddings=True)
    assert_parity(load_oracle(folder), generate(folder, quantization="int8", tensor_parallel_size=2), 0.05)


def test_a_converted_mixture_answers_right_and_repeats_bit_for_bit(rotated):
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


def test_smollm_keeps_its_perplexity_within_one_percent(smollm, rotated):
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
