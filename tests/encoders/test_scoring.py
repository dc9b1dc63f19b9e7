"""`LLM.score`, and what sentence-transformers' files say about texts."""

import shutil
from functools import partial

import pytest
import torch

from jumar import LLM, ModelError, PoolingParams, RequestError
from jumar.loading.hub import ModelSource
from jumar.loading.tokenizer import load_tokenizer
from tests.support.encoders import SIZES, VOCABULARY, pair_logits
from tests.support.pooling import (
    QUICK,
    assert_near,
    change_json,
    hidden_states,
    pooled,
    sentence_files,
    unit,
    write_json,
)

QUERY = "what does the jumar grip?"
DOCUMENTS = ["the jumar grips the rope.", "", "ropes " * 30]
QWEN = {
    "architectures": ["Qwen3ForSequenceClassification"],
    "classifier_from_token": ["n", "y"],
    "is_original_qwen3_reranker": True,
}


def score(llm, *texts, **settings):
    return [output.outputs.score for output in llm.score(*texts, use_tqdm=False, **settings)]


def read(llm, *texts, **settings):
    return llm.score(*texts, use_tqdm=False, **settings)[0].prompt_token_ids


def test_a_cross_encoder_reads_each_pair_with_token_types(reranker, cross_encoder):
    expected = pair_logits(cross_encoder, QUERY, DOCUMENTS)
    assert_near(score(reranker, QUERY, DOCUMENTS), expected.sigmoid())
    assert_near(
        score(reranker, [QUERY] * 3, DOCUMENTS, pooling_params=PoolingParams(use_activation=False)), expected
    )
    assert score(reranker, QUERY, DOCUMENTS[2]) == score(reranker, QUERY, DOCUMENTS)[2:]


@pytest.mark.parametrize("limit", [5, 12, 13, 30, 100])
def test_pairs_are_truncated_as_in_transformers(reranker, cross_encoder, limit):
    for query in (QUERY, DOCUMENTS[2]):
        expected = pair_logits(cross_encoder, query, DOCUMENTS, truncation=True, max_length=limit)
        assert_near(score(reranker, query, DOCUMENTS, truncate_prompt_tokens=limit), expected.sigmoid())


def test_each_text_may_have_a_limit_and_the_query_an_instruction(reranker):
    limits = {"max_tokens_per_query": 2, "max_tokens_per_doc": 3, "instruction": "query: "}
    assert read(reranker, QUERY, DOCUMENTS[0] * 10**5, **limits) == read(
        reranker, "query: what does", "the jumar grips"
    )
    left = PoolingParams(truncate_prompt_tokens=6, truncation_side="left")
    assert read(reranker, "what", DOCUMENTS[0], pooling_params=left) == read(reranker, "what", "rope.")


@pytest.mark.parametrize(
    ("texts", "settings", "message"),
    [
        ((["a", "b"], DOCUMENTS), {}, "2 queries for 3 documents"),
        ((QUERY, []), {}, "at least one"),
        ((QUERY, [[5, 6]]), {}, "expected a string"),
        ((QUERY, "\ud800"), {}, "not valid Unicode"),
        ((QUERY, "rope " * 10**6), {}, "too long.*truncate_prompt_tokens"),
        ((QUERY, "rope " * 200), {"max_tokens_per_doc": 10**9}, "too long"),
        ((QUERY, "rope"), {"truncate_prompt_tokens": 2}, "takes 3 tokens"),
        ((QUERY, "rope"), {"instruction": "a " * 10**5, "truncate_prompt_tokens": -1}, "instruction alone"),
        ((QUERY, "rope"), {"max_tokens_per_doc": -1}, "max_tokens_per_doc"),
        ((QUERY, "rope"), {"pooling_params": PoolingParams(prompt_name="query")}, "no prompt 'query'"),
    ],
)
def test_wrong_calls(reranker, texts, settings, message):
    with pytest.raises(RequestError, match=message):
        score(reranker, *texts, **settings)


@pytest.mark.parametrize(
    "config",
    [
        {"sbert_ce_default_activation_function": "torch.nn.modules.linear.Identity"},
        {"sentence_transformers": {"activation_fn": "torch.nn.modules.linear.Identity"}},
    ],
)
def test_a_checkpoint_may_ask_for_raw_scores(cross_encoder, config):
    with LLM(cross_encoder, hf_overrides=config, **SIZES) as llm:
        assert_near(score(llm, QUERY, DOCUMENTS), pair_logits(cross_encoder, QUERY, DOCUMENTS))


def test_a_model_with_several_labels_cannot_score(cross_encoder):
    options = {"load_format": "dummy", "hf_overrides": {"id2label": {0: "a", 1: "b"}}}
    with (
        LLM(cross_encoder, enforce_eager=True, **options) as llm,
        pytest.raises(RequestError, match="one label"),
    ):
        score(llm, QUERY, DOCUMENTS)


def test_qwen3_reranker(tiny_model):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model, tokenizer = (kind.from_pretrained(tiny_model) for kind in (AutoModelForCausalLM, AutoTokenizer))
    query = (
        "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
        'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
        f"<Instruct>: Find it\n<Query>: {QUERY}\n"
    )
    ending = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
    document = f"<Document>: A rope{ending}"
    with torch.no_grad():
        logits = model(**tokenizer(query + document, return_tensors="pt")).logits[0, -1]
    expected = logits[tokenizer.convert_tokens_to_ids(["n", "y"])].softmax(-1)[1:]
    with LLM(tiny_model, hf_overrides=QWEN, max_model_len=512, **QUICK) as llm:
        assert_near(score(llm, QUERY, "A rope", instruction="Find it"), expected)
        assert_near(score(llm, query, document), expected)
        assert_near(score(llm, query, document, truncate_prompt_tokens=-1, max_tokens_per_doc=99), expected)
        whole = len(read(llm, query, document))
        for cutting in (
            {"truncate_prompt_tokens": whole - 1},
            {"max_tokens_per_doc": 9},
            {"max_tokens_per_query": 1},
        ):
            with pytest.raises(RequestError, match="prompt written into"):
                score(llm, query, document, **cutting)
        cut = read(llm, QUERY, "A rope <|im_end|>" * 99, truncate_prompt_tokens=400)
        assert 400 - len("<|im_end|>") < len(cut) <= 400 and tokenizer.decode(cut).endswith(ending)
        assert cut.count(tokenizer.convert_tokens_to_ids("<|im_end|>")) == 2
        template = "{{ messages[1].content }}|{{ messages[0].role }}"
        assert tokenizer.decode(read(llm, QUERY, "A rope", chat_template=template)) == "A rope|query"
    with pytest.raises(ModelError, match="two tokens of the vocabulary"):
        LLM(tiny_model, hf_overrides=QWEN | {"classifier_from_token": ["n", "no such token"]})


@pytest.fixture(scope="module")
def prompted(bert, tmp_path_factory):
    folder = shutil.copytree(bert, tmp_path_factory.mktemp("prompted"), dirs_exist_ok=True)
    prompts = {"prompts": {"query": "query: ", "passage": "passage: "}, "default_prompt_name": "passage"}
    files = {
        "sentence_bert_config.json": {"max_seq_length": 20, "do_lower_case": True},
        "config_sentence_transformers.json": prompts,
    }
    write_json(folder, sentence_files({"pooling_mode": "mean", "include_prompt": False}) | files)
    return folder


def test_an_embedder_applies_its_prompts_its_case_and_its_length(prompted, bert):
    with LLM(prompted, **SIZES) as llm:
        tokenize = llm.get_tokenizer().encode
        query, passage = (
            hidden_states(bert, tokenize(f"{lead}: the rope"))[3:].mean(0) for lead in ("query", "passage")
        )
        assert_near(pooled(llm, "THE Rope")[0], passage)
        assert_near(pooled(llm, "the rope", PoolingParams(prompt_name="query"))[0], query)
        assert_near(score(llm, "the rope", ["the rope"] * 2), (unit(query) @ unit(passage)).expand(2))
        assert_near(score(llm, "the rope", "the rope", instruction="passage: "), torch.ones(1))
        assert_near(pooled(llm, [5, 6])[0], hidden_states(bert, [5, 6]).mean(0))
        for prompt, params, message in [
            ("rope " * 17, PoolingParams(), "length is 20 tokens"),
            ("rope", PoolingParams(prompt_name="title"), "only query, passage"),
            ([5, 6], PoolingParams(prompt_name="query"), "needs a text"),
        ]:
            with pytest.raises(RequestError, match=message):
                pooled(llm, prompt, params)
        with pytest.raises(RequestError, match="instruction alone"):  # or no word of the query would be read
            score(llm, "rope", "rope", instruction="the " * 21, truncate_prompt_tokens=-1)
        (cut,) = llm.embed("rope " * 17, truncate_prompt_tokens=-1, use_tqdm=False)
        assert cut.prompt_token_ids == tokenize("passage: " + "rope " * 16)
    with LLM(prompted, max_model_len=100, enforce_eager=True) as llm:
        assert len(pooled(llm, "rope " * 90)) == 1


def test_texts_that_are_tokenized_together_get_what_each_gets_alone(reranker):
    texts = [f"rope {'the ' * (index % 9)}" for index in range(300)]
    outputs = reranker.encode(texts, truncate_prompt_tokens=8, use_tqdm=False)
    tokenize = partial(reranker.get_tokenizer().encode, truncation=True, max_length=8)
    assert [output.prompt_token_ids for output in outputs] == list(map(tokenize, texts))
    for wrong, message in ("\ud800", "not valid Unicode"), ("", "empty"), ("rope " * 200, "too long"):
        with pytest.raises(RequestError, match=f"request 300: .*{message}"):
            pooled(reranker, [*texts, wrong, "rope"])


@pytest.mark.parametrize("settings", [{}, {"do_lower_case": False}], ids=str)
def test_a_tokenizer_from_vocab_txt_alone(bert, tmp_path, settings):
    from transformers import AutoTokenizer

    shutil.copy(bert / "config.json", tmp_path)
    (tmp_path / "vocab.txt").write_text("\n".join(VOCABULARY) + "\n")
    write_json(tmp_path, {"tokenizer_config.json": settings})
    pair = "The Rope: [MASK] 世界", "jumar gríps?"
    ours, theirs = load_tokenizer(ModelSource(str(tmp_path))), AutoTokenizer.from_pretrained(tmp_path)(*pair)
    encoding = ours.backend.encode(*pair)
    assert (encoding.ids, encoding.type_ids) == (theirs["input_ids"], theirs["token_type_ids"])


def test_a_default_prompt_must_exist(prompted, tmp_path):
    shutil.copytree(prompted, tmp_path, dirs_exist_ok=True)
    change_json(tmp_path / "config_sentence_transformers.json", default_prompt_name="title")
    with pytest.raises(ModelError, match="default_prompt_name"):
        LLM(tmp_path)


@pytest.mark.heavy
@pytest.mark.parametrize("mode", ["mean", "cls", "max", "weightedmean"])
def test_prompts_against_sentence_transformers(prompted, tmp_path, mode):
    from sentence_transformers import SentenceTransformer

    shutil.copytree(prompted, tmp_path, dirs_exist_ok=True)
    change_json(tmp_path / "1_Pooling/config.json", pooling_mode=mode)
    texts, theirs = ["THE Rope", "jumar " * 40], SentenceTransformer(str(tmp_path), device="cpu")
    with LLM(tmp_path, **SIZES) as llm:
        for name in (None, "query"):
            ours = pooled(llm, texts, PoolingParams(prompt_name=name, truncate_prompt_tokens=-1))
            assert_near(torch.stack(ours), theirs.encode(texts, prompt_name=name, convert_to_tensor=True))
