"""A build with bfloat16 products compresses such matrices, and no result changes by a bit."""

import psutil
import pytest
import torch

from jumar import LLM, SamplingParams
from jumar.backends.cpu.compressed import CompressedCpuOperators, CompressedMatrix
from jumar.backends.cpu.launcher import CpuLauncher
from jumar.backends.cpu.native import Kernels, runnable_builds
from tests.support.checkpoints import save_tiny
from tests.support.ops import ints
from tests.support.parity import PROMPTS

pytestmark = pytest.mark.skipif("avx512bf16" not in runnable_builds(), reason="needs bfloat16 products")


@pytest.fixture
def ops():
    torch.manual_seed(0)
    return CompressedCpuOperators(CpuLauncher(Kernels("avx512bf16", 3)))


def written(ops, weights):
    matrix = ops.new_matrix(*weights.shape, torch.bfloat16)
    ops.write_matrix(matrix, 0, weights)
    return matrix


def test_every_bfloat16_value_comes_back(ops):
    values = torch.arange(1 << 16).to(torch.int16).view(torch.bfloat16).view(128, 512)
    values[:, 7] = values[torch.randperm(128), 7] * 0  # below most columns' bases
    matrix = ops.finish_tied(written(ops, values))
    assert isinstance(matrix, CompressedMatrix)
    found = ops.embed(ints(range(128)), matrix).view(torch.int32)
    assert torch.equal((found >> 16).to(torch.int16), values.view(torch.int16))


def test_weights_with_outliers_take_three_quarters_and_give_the_same_products(ops):
    weights = (torch.randn(100, 2048) * torch.randn(100, 1).mul(3).exp() * torch.randn(2048).exp()).bfloat16()
    plain, matrix = written(ops, weights), ops.finish_matrix(written(ops, weights))
    assert 0.75 < matrix.data.untyped_storage().nbytes() / plain.data.nbytes < 0.8
    for rows in (1, 16, 150):
        x = torch.randn(rows, 2048)
        assert torch.equal(ops.linear(x, matrix), ops.linear(x, plain))


def test_a_pruned_matrix_is_left_as_it_is(ops):
    plain = written(ops, (torch.randn(64, 256) * torch.randint(2, (64, 256))).bfloat16())
    before = plain.data.clone()
    assert ops.finish_matrix(plain) is plain and torch.equal(plain.data, before)


def test_the_next_matrix_takes_what_was_saved(ops):
    first = ops.finish_matrix(written(ops, torch.randn(64, 256).bfloat16()))
    second = ops.new_matrix(64, 256, torch.bfloat16)
    assert second.data.data_ptr() == first.data.data_ptr() + first.data.nbytes and not second.data.any()


def test_what_no_matrix_can_take_is_given_back(ops):
    plain = written(ops, torch.randn(1, 2048).bfloat16().expand(20480, -1))  # 80 MiB, in a mapping of its own
    before = psutil.Process().memory_info().rss
    kept = ops.finish_matrix(plain)
    assert (
        before - psutil.Process().memory_info().rss > (plain.data.nbytes - kept.data.nbytes) * 0.7 > 10 << 20
    )


@pytest.mark.parametrize(("model_type", "tied"), [("qwen3", True), ("qwen3_moe", False)])
def test_a_model_answers_as_it_would_uncompressed(tmp_path, monkeypatch, model_type, tied):
    sizes = {"hidden_size": 128, "intermediate_size": 128, "moe_intermediate_size": 128}
    folder, kinds = save_tiny(tmp_path, model_type, tie_word_embeddings=tied, **sizes), []
    finish = CompressedCpuOperators.finish_matrix

    def answers(replacement):
        for name in ("finish_matrix", "finish_tied"):
            monkeypatch.setattr(CompressedCpuOperators, name, replacement)
        with LLM(folder, dtype="bfloat16") as llm:
            params = SamplingParams(temperature=0, max_tokens=4, logprobs=3)
            return [out.outputs[0].logprobs for out in llm.generate(PROMPTS, params, use_tqdm=False)]

    def watched(ops, matrix):
        kinds.append(matrix := finish(ops, matrix))
        return matrix

    assert answers(watched) == answers(lambda ops, matrix: matrix)
    assert sum(isinstance(matrix, CompressedMatrix) for matrix in kinds) > len(kinds) / 2
