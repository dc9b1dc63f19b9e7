"""`truncate_prompt_tokens` keeps what transformers' truncation keeps, served and offline."""

import shutil

import pytest
from tokenizers import Tokenizer, processors
from transformers import AutoTokenizer

from jumar import LLM, RequestError, SamplingParams

TEXT = " ".join(map(str, range(8000)))  # far beyond the context, and beyond what is encoded
MESSAGES = [{"role": "user", "content": TEXT}]


@pytest.mark.parametrize("side", [None, "left", "right"])
@pytest.mark.parametrize(("asked", "kept"), [(30, 30), (-1, 2048 - 3)])
def test_both_routes_cut_text_and_tokens(server, tiny_model, side, asked, kept):
    oracle = AutoTokenizer.from_pretrained(tiny_model, truncation_side=side or "left")
    cut = {"truncation": True, "max_length": kept}
    fields = {"truncate_prompt_tokens": asked, "truncation_side": side, "return_token_ids": True, "seed": 0}
    fields |= {"max_tokens": 3}
    expected = oracle.encode(TEXT, **cut)
    for prompt in (TEXT, oracle.encode(TEXT)):
        (choice,) = server.complete(prompt, echo=True, **fields).choices
        assert choice.prompt_token_ids == expected
        assert choice.text == server.complete(expected, echo=True, max_tokens=3, seed=0).choices[0].text
    written = oracle.apply_chat_template(MESSAGES, add_generation_prompt=True, tokenize=False)
    assert server.chat(MESSAGES, **fields).prompt_token_ids == oracle.encode(written, **cut)
    assert server.complete("Hi", **fields).usage.prompt_tokens == 2


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        *(({"truncate_prompt_tokens": wrong}, "truncate_prompt_tokens") for wrong in (0, -2, 2049)),
        ({"truncate_prompt_tokens": -1, "max_completion_tokens": 2048}, "max_completion_tokens"),
        ({"truncate_prompt_tokens": 5, "truncation_side": "middle"}, "truncation_side"),
    ],
)
def test_a_limit_that_cannot_be_kept_is_refused(server, fields, param):
    reply = server.request("/v1/completions", {"prompt": "a", **fields})
    assert (reply.status, reply.error["param"]) == (400, param)


def test_offline_keeps_the_last_tokens_and_bos(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    oracle = Tokenizer.from_file(str(folder / "tokenizer.json"))
    oracle.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 256)])
    oracle.save(str(folder / "tokenizer.json"))
    with LLM(folder, max_model_len=40, enforce_eager=True) as llm:
        for asked, kept in ((9, 9), (1, 1), (-1, 36)):
            oracle.enable_truncation(kept, direction="left")
            params = SamplingParams(truncate_prompt_tokens=asked, max_tokens=4)
            prompts = [TEXT, {"prompt": TEXT}, {"prompt_token_ids": list(range(100))}]
            expected = [*[oracle.encode(TEXT).ids] * 2, list(range(100 - kept, 100))]
            assert [output.prompt_token_ids for output in llm.generate(prompts, params)] == expected
            assert len(llm.chat(MESSAGES, params)[0].prompt_token_ids) == kept
        with pytest.raises(RequestError, match="max_tokens leaves no room"):
            llm.generate("a", SamplingParams(truncate_prompt_tokens=-1, max_tokens=40))
