"""Checkpoints that are damaged or do not match their config, and weights that are made up."""

import json
import math
import shutil
import struct

import pytest
import torch
from safetensors.torch import load_file, save_file

from jumar import LLM, SamplingParams
from jumar.errors import ModelError
from jumar.loading import weights
from jumar.loading.weights import Checkpoint, DummyWeights
from tests.support.checkpoints import save_tiny

NORM, KEYS = "model.norm.weight", "model.layers.1.self_attn.k_proj.weight"


@pytest.fixture
def file(tiny_model, tmp_path):
    """The weight file of a copy of the tiny model."""
    return shutil.copytree(tiny_model, tmp_path / "model") / "model.safetensors"


def change_tensors(file, changes):
    """None removes a tensor."""
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()} | changes
    save_file({name: tensor for name, tensor in tensors.items() if tensor is not None}, file)


def with_header(header, data=b""):
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


def refusal(folder, **options):
    with pytest.raises(ModelError) as caught:
        LLM(folder, **options)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def answer(folder, **options):
    with LLM(folder, **options) as llm:
        params = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True, logprobs=2)
        return llm.generate([1, 2, 3], params, use_tqdm=False)[0].outputs[0]


@pytest.mark.parametrize("length", [0, 5, 8, 100, 50_000, -1])
def test_a_truncated_file(file, length):
    file.write_bytes(file.read_bytes()[:length])
    assert f"{file} is truncated" in refusal(file.parent)


def test_a_file_that_shrinks_while_it_is_read(file):
    checkpoint = Checkpoint([file])
    file.write_bytes(file.read_bytes()[:100])
    with pytest.raises(ModelError, match="is truncated"):
        checkpoint.read(NORM, (64,))


GARBAGE = {
    "web page": b"<!DOCTYPE html><title>502 Bad Gateway</title>",
    "zeros": bytes(1000),
    "not text": struct.pack("<Q", 4) + b"\xff\xfe\xfd\xfc",
    "deep": struct.pack("<Q", 100_000) + b"[" * 100_000,
    "list": with_header([1]),
    "entry": with_header({NORM: 3}),
    "no offsets": with_header({NORM: {"dtype": "F32", "shape": [64]}}),
    "no shape": with_header({NORM: {"dtype": "F32", "shape": None, "data_offsets": [0, 0]}}),
    "endless": with_header({NORM: {"dtype": "F32", "shape": [64], "data_offsets": [0, math.inf]}}),
}


@pytest.mark.parametrize("name", GARBAGE)
def test_a_file_of_something_else(file, name):
    file.write_bytes(GARBAGE[name])
    assert f"{file} is truncated, or is not a safetensors file" in refusal(file.parent)


@pytest.mark.parametrize("offsets", [[0, 12], [16, 0], [-16, 0]], ids=["short", "backwards", "in the header"])
def test_offsets_that_do_not_hold_the_tensor(file, offsets):
    file.write_bytes(with_header({"a": {"dtype": "F32", "shape": [4], "data_offsets": offsets}}, bytes(16)))
    with pytest.raises(ModelError, match="Delete it and download"):
        Checkpoint([file]).read("a", (4,))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({KEYS: None}, f"lacks the tensor '{KEYS}'"),
        ({"lm_head.weight": None}, "lacks the tensor 'lm_head.weight'"),
        ({KEYS: torch.zeros(64, 32)}, f"'{KEYS}' has shape (64, 32), but the config implies (32, 64)"),
        ({NORM: torch.zeros(())}, f"'{NORM}' has shape (), but the config implies (64,)"),
        ({KEYS: torch.zeros(32, 64, dtype=torch.int8)}, f"'{KEYS}' is stored as I8"),
        ({"model.norm.bias": torch.zeros(64)}, "unexpected tensors: model.norm.bias."),
    ],
    ids=["missing", "missing head", "transposed", "scalar", "integers", "unexpected"],
)
def test_tensors_that_do_not_match_the_config(file, changes, message):
    change_tensors(file, changes)
    assert message in refusal(file.parent)


def test_a_config_with_too_few_layers(tiny_model):
    message = refusal(tiny_model, hf_overrides={"num_hidden_layers": 1})
    assert "unexpected tensors: model.layers.1." in message
    assert "and 8 more" in message


def test_stored_rotary_tables_are_passed_over(tiny_model, file):
    change_tensors(file, {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.zeros(8)})
    assert answer(file.parent) == answer(tiny_model)


def test_a_tied_matrix_may_be_stored_under_either_name_or_both(tmp_path):
    file, name = (
        save_tiny(tmp_path, tie_word_embeddings=True) / "model.safetensors",
        "model.embed_tokens.weight",
    )
    expected = answer(tmp_path)
    change_tensors(file, {"lm_head.weight": load_file(file)[name].clone()})
    assert answer(tmp_path) == expected
    change_tensors(file, {name: None})
    assert answer(tmp_path) == expected


@pytest.mark.parametrize("chunk_bytes", [100, 1000])
def test_tensors_larger_than_the_read_buffer(tiny_model, monkeypatch, chunk_bytes):
    expected = answer(tiny_model)
    monkeypatch.setattr(weights, "_CHUNK_BYTES", chunk_bytes)
    assert answer(tiny_model) == expected


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_tensors_are_read_as_safetensors_wrote_them(tmp_path, dtype):
    tensors = {
        str(shape): torch.randn(shape).to(dtype) for shape in [(), (0,), (5,), (3, 7), (2, 0), (2, 3, 5)]
    }
    save_file(tensors, tmp_path / "all.safetensors")
    checkpoint = Checkpoint([tmp_path / "all.safetensors"])
    for name, tensor in tensors.items():
        torch.testing.assert_close(checkpoint.read(name, tuple(tensor.shape)), tensor, rtol=0, atol=0)
    assert not checkpoint.unread()


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_dummy_weights_need_no_file_and_repeat(file, dtype):
    file.unlink()
    first, second = (answer(file.parent, load_format="dummy", dtype=dtype) for _ in range(2))
    assert first == second
    assert -4 * math.log(272) < first.cumulative_logprob < 0


@pytest.mark.parametrize("shape", [(7,), (3000, 1000), (1, 3_000_000)], ids=str)
def test_dummy_weights_look_freshly_initialized(shape):
    first, second = (DummyWeights(torch.float32).read(f"{name}.weight", shape) for name in "ab")
    assert first.shape == shape
    assert not torch.equal(first, second)
    assert (first - int(len(shape) == 1)).abs().max() < 0.05
