"""Gemma and gpt-oss from GGUF files, against transformers and against llama.cpp."""

import gguf
import pytest

from jumar import LLM, SamplingParams
from jumar.loading.gguf.header import read_header
from jumar.loading.gguf.model import Contents
from jumar.loading.gguf.tokenizer import read_generation_config, read_tokenizer
from tests.support.gemma import save, write_gguf
from tests.support.gguf_files import finish, llama_server, run_llama_cpp
from tests.support.parity import PROMPTS, YARN, assert_parity, generate

pytestmark = pytest.mark.usefixtures("serial_oracle")

# What no file states is as in the published models.
AS_PUBLISHED = {
    "gemma 2": {"query_pre_attn_scalar": 16},
    "gemma 3": {"query_pre_attn_scalar": 16},
    "gemma 4 mixture": {},
    "gemma 4 edge": {},
    "gpt-oss": {"swiglu_limit": 7.0},
}


@pytest.mark.heavy
@pytest.mark.parametrize("name", AS_PUBLISHED)
def test_floats(tmp_path, name, caplog):
    path, oracle = write_gguf(save(tmp_path, name, **AS_PUBLISHED[name]))
    assert_parity(oracle, generate(str(path)))
    assert "ignoring" not in caplog.text


@pytest.mark.parametrize(
    ("name", "kind", "ranks"),
    [
        ("gemma 3", "Q8_0", 1),
        pytest.param("gemma 4 mixture", "Q4_0", 2, marks=pytest.mark.heavy),
        pytest.param("gemma 4 edge", "Q8_0", 2, marks=pytest.mark.heavy),
        pytest.param("gpt-oss", "MXFP4", 2, marks=pytest.mark.heavy),
    ],
)
def test_packed(tmp_path, name, kind, ranks):
    path, oracle = write_gguf(save(tmp_path, name, **AS_PUBLISHED[name]), kind)
    assert_parity(oracle, generate(str(path), tensor_parallel_size=ranks), 0.06)


@pytest.mark.heavy
@pytest.mark.parametrize("name", AS_PUBLISHED)
def test_llama_cpp_reads_the_same_model_from_the_file(tmp_path, name):
    """It rounds the ends of YaRN's ramp, so these settings have nearly whole ones: pairs 0 and 3."""
    whole_ramp = YARN | {"original_max_position_embeddings": 198, "truncate": False}
    changes = AS_PUBLISHED[name] | ({"rope_parameters": whole_ramp} if name == "gpt-oss" else {})
    path, _ = write_gguf(save(tmp_path, name, **changes))
    prompts = [PROMPTS[2][:length] for length in (5, 15, 40, 90, 300)]
    with LLM(str(path)) as llm:
        outputs = llm.generate(prompts, SamplingParams(max_tokens=1, logprobs=20), use_tqdm=False)
    only_ascii = [[id_, False] for id_ in range(94, 272)]  # the server reports nothing on part of a character
    with llama_server(path) as ask:
        for prompt, output in zip(prompts, outputs, strict=True):
            answer = ask(
                "completion", {"prompt": prompt, "n_predict": 1, "n_probs": 5, "logit_bias": only_ascii}
            )
            theirs = answer["completion_probabilities"][0]["top_logprobs"]
            ours = [output.outputs[0].logprobs[0][entry["id"]].logprob for entry in theirs]
            # Its cache and its table of GELU are in float16.
            assert ours == pytest.approx([entry["logprob"] for entry in theirs], abs=0.02)


def vocabulary(path, model, tokens, kinds, merges=()):
    writer = gguf.GGUFWriter(path, "gemma4")
    writer.add_tokenizer_model(model)
    writer.add_token_list(tokens)
    writer.add_token_types(kinds)
    writer.add_token_merges(merges)
    writer.add_bos_token_id(2)
    writer.add_add_space_prefix(False)
    writer.add_add_bos_token(True)
    finish(writer)
    return Contents([read_header(path)])


TEXT = "<|turn>the  hen\n\n\nthen 中 he<turn|>\n"


@pytest.fixture
def gemma4_vocabulary(tmp_path):
    """Also transformers' tokenizer for the same tokens and merges."""
    from transformers import GemmaTokenizer

    merges = [("h", "e"), ("t", "he"), ("▁", "▁"), ("\n", "\n"), ("\n\n", "\n"), ("▁", "he"), ("e", "n")]
    controls = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", "<|turn>", "<turn|>"]
    pieces = [*"then▁\n", *map("".join, merges)]
    tokens = [*controls, *(f"<0x{byte:02X}>" for byte in range(256)), *pieces]
    kind = gguf.TokenType
    kinds = [kind.CONTROL] * len(controls) + [kind.BYTE] * 256 + [kind.NORMAL] * len(pieces)
    original = GemmaTokenizer({token: id_ for id_, token in enumerate(tokens)}, merges)
    original.add_tokens(controls, special_tokens=True)
    return vocabulary(tmp_path / "v.gguf", "gemma4", tokens, kinds, list(map(" ".join, merges))), original


def test_the_tokenizer_of_gemma_4(gemma4_vocabulary):
    contents, original = gemma4_vocabulary
    assert read_tokenizer(contents).encode(TEXT) == [2, *original.encode(TEXT, add_special_tokens=False)]
    assert read_generation_config(contents)["eos_token_id"] == [1, 6]


@pytest.mark.heavy
def test_llama_cpp_splits_alike(gemma4_vocabulary, tmp_path):
    (tmp_path / "text").write_text(TEXT)
    ids = run_llama_cpp(
        "llama-tokenize", "-m", tmp_path / "v.gguf", "-f", tmp_path / "text", "--ids", "--log-disable"
    )
    assert str(read_tokenizer(gemma4_vocabulary[0]).encode(TEXT)) == ids.strip()


def test_gpt_oss_does_not_stop_at_the_end_of_its_reasoning(tmp_path):
    tokens = ["<|end|>", "<|return|>", "<|call|>"]
    contents = vocabulary(tmp_path / "v.gguf", "gpt2", tokens, [gguf.TokenType.CONTROL] * 3)
    assert read_generation_config(contents)["eos_token_id"] == [1, 2]
