"""The model's weights are random, so whatever shape its answers have comes from the masks."""

import json
import os
import re
import threading
import time
from dataclasses import replace
from unittest import mock

import jsonschema
import psutil
import pydantic
import pytest
from pydantic_core import from_json

from jumar import (
    LLM,
    ConfigError,
    EngineError,
    GuidedDecodingParams,
    RequestError,
    SamplingParams,
    StructuredOutputsParams,
    grammar_matchers,
)
from jumar.config.options import EngineOptions
from jumar.config.structured import embedded_schema
from jumar.frontend.grammars import checker as grammar_checker
from jumar.worker import masks
from tests.support.engine import core_of, engine_of, stats_of
from tests.support.speculation import draft_model, ngram, whimsical_drafts
from tests.support.structured import (
    CHAIN,
    END_OF_TEXT,
    EOS,
    FRACTION,
    MIXED,
    SCHEMAS,
    SMALL,
    START,
    record,
    shaped,
    together,
)

TOKENIZER_SIZE = 259  # the model has 272
SMALL_CACHE = {"block_size": 4, "num_gpu_blocks_override": 40, "max_num_batched_tokens": 16}


@pytest.fixture(scope="module")
def llm(tiny_model):
    with LLM(tiny_model) as llm:
        yield llm


def answers(llm, params):
    return llm.generate("a", params, use_tqdm=False)[0].outputs


def token(llm, text):
    (only,) = llm.get_tokenizer().encode(text)
    return only


def tokens_of(batch):
    return [[list(answer.token_ids) for answer in outputs] for outputs in batch]


def test_200_sampled_answers_are_valid(llm):
    params = [
        shaped({"json": schema}, n=10, seed=index, max_tokens=2000) for index, schema in enumerate(SCHEMAS)
    ]
    texts = []
    for schema, output in zip(
        SCHEMAS, llm.generate(["a"] * len(params), params, use_tqdm=False), strict=True
    ):
        for answer in output.outputs:
            assert (answer.finish_reason, answer.stop_reason) == ("stop", None)
            jsonschema.validate(json.loads(answer.text), schema, format_checker=jsonschema.FormatChecker())
            assert max(answer.token_ids) < TOKENIZER_SIZE
            texts.append(answer.text)
    assert len(texts) == 200 and len(set(texts)) > 150


@pytest.mark.parametrize(
    ("shape", "pattern"),
    [
        ({"choice": ["yes", "yes sir", 'n"o\\', "", "是\n"]}, 'yes|yes sir|n"o\\\\||是\n'),
        ({"regex": r"[a-c]{2}/[0-9]\.é"}, r"[a-c]{2}/[0-9]\.é"),
        ({"grammar": '\ufeffstart: "(" start ")" | N\r\nN: /[0-9]/\r\n'}, r"\(*[0-9]\)*"),
        ({"grammar": 'root ::= "SELECT " col\ncol ::= "a" | "b"'}, "SELECT [ab]"),
        ({"grammar": f"start: <|im_start|> n\nn: {embedded_schema(SMALL)}"}, r"<\|im_start\|>-?\d+"),
        (
            {"json": json.dumps(record(a=SMALL, b=SMALL)), "disable_any_whitespace": True},
            r'{"a": \S+, "b": \S+}',
        ),
        ({"json": {**SMALL, "not": {"const": 1}}}, r"-?\d+"),
        ({"json": record(a=SMALL), "whitespace_pattern": ""}, r'{"a":-?\d+}'),
        (
            {"json": {"type": "object", "properties": {"a": SMALL}}, "disable_additional_properties": True},
            r'{\s*("a"\s*:\s*-?\d+\s*)?}',
        ),
    ],
)
def test_each_kind_of_constraint(llm, shape, pattern):
    texts = {answer.text for answer in answers(llm, shaped(shape, n=12, skip_special_tokens=False))}
    assert len(texts) > 1 and all(re.fullmatch(pattern, text) for text in texts), texts


def test_the_older_name_and_a_pydantic_model(llm):
    class Lamp(pydantic.BaseModel, extra="forbid"):
        lit: bool

    params = SamplingParams(
        max_tokens=300, guided_decoding=GuidedDecodingParams(json=Lamp, backend="xgrammar")
    )
    Lamp.model_validate_json(answers(llm, params)[0].text)


@pytest.mark.parametrize("space", " \n\t")
def test_a_model_that_loves_whitespace_still_ends(llm, space):
    bias = {token(llm, space): 100, token(llm, "}"): 50}
    (answer,) = answers(llm, shaped({"json_object": True}, logit_bias=bias))
    assert space in answer.text and json.loads(answer.text) == {}


def test_the_answer_is_free_until_after_token_but_does_not_end_there(llm):
    shape = {"choice": ["yes", "no"], "after_token": "<|im_start|>"}
    thoughts = []
    for answer in answers(llm, shaped(shape, n=8, logit_bias={START: 3, EOS: 100})):
        split = list(answer.token_ids).index(START)
        assert llm.get_tokenizer().decode(answer.token_ids[split + 1 :], skip_special_tokens=True) in (
            "yes",
            "no",
        )
        thoughts.append(split)
    assert max(thoughts) > 5


def test_when_an_answer_may_end(llm):
    def answer(regex, bias=EOS, **fields):
        (only,) = answers(llm, shaped({"regex": regex}, max_tokens=9, logit_bias={bias: 100}, **fields))
        return only.text, only.finish_reason, only.stop_reason

    assert answer("aa+") == ("aa", "stop", None)
    assert answer("a+", min_tokens=4) == ("aaaa", "stop", None)
    assert answer("aa", min_tokens=4) == ("aa", "stop", None)
    assert answer("a+", ignore_eos=True) == ("a" * 9, "length", None)
    assert answer("a{1,3}", ignore_eos=True) == ("aaa", "stop", None)
    assert answer("aa+", START, stop_token_ids=[START]) == ("aa", "stop", START)
    assert answer("aa+", START, stop_token_ids=[START], ignore_eos=True) == ("aa", "stop", START)
    assert answer("aab", stop="b") == ("aa", "stop", "b")


def test_allowed_tokens_and_bad_words(llm):
    a, b, c = (token(llm, letter) for letter in "abc")
    params = SamplingParams(seed=0, max_tokens=200, allowed_token_ids=[a, b, c])
    free = answers(llm, params)[0].text
    assert set(free) == set("abc") and "ab" in free and "bbb" in free
    bound = answers(llm, replace(params, bad_words=["c", "bbb"]))[0].text
    assert set(bound) == set("ab") and "bb" in bound and "bbb" not in bound
    assert answers(llm, replace(params, structured_outputs={"regex": "[c-z]{3}"}))[0].text == "ccc"


def test_answers_do_not_depend_on_the_batch_or_on_preemption(llm, tiny_model):
    alone = [llm.generate("abcdabab", params, use_tqdm=False)[0].outputs for params in MIXED]
    assert together(llm) == alone
    with LLM(tiny_model, **SMALL_CACHE) as cramped:
        assert together(cramped) == alone
        assert stats_of(cramped).preemptions


@pytest.mark.parametrize("params", [MIXED[2], MIXED[3], MIXED[5]])
def test_right_and_wrong_drafts_change_nothing(llm, params):
    right = list(answers(llm, params)[0].token_ids)
    inputs, core = engine_of(llm).inputs, core_of(llm)
    (request,) = inputs.admit(inputs.check(inputs.encode("a"), params)).sequences
    core.add(request)
    steps = []
    while core.has_work():
        steps += [update.tokens for update in core.step()]
        kept = right[sum(map(len, steps)) :][: len(steps) % 4]
        core.scheduler.propose(
            request.seq_id, [*kept, *(token(llm, text) for text in "a1"), START, EOS][len(steps) % 5 == 0 :]
        )
    assert [token for step in steps for token in step] == right
    assert max(map(len, steps)) > 2


def test_a_constraint_that_fails_ends_only_its_own_answer(llm):
    doomed = shaped({"regex": "aaab"}, bad_words=["b"], logprobs=1)
    failed, other = (o.outputs[0] for o in llm.generate(["a", "a"], [doomed, MIXED[2]], use_tqdm=False))
    assert (failed.text, failed.finish_reason, len(failed.logprobs)) == ("aaa", "error", 3)
    assert "no token" in failed.stop_reason
    assert [other] == answers(llm, MIXED[2])


def test_steps_go_on_while_a_grammar_compiles(llm, monkeypatch):
    release, compile_grammar = threading.Event(), grammar_matchers.compile_grammar
    monkeypatch.setattr(
        grammar_matchers, "compile_grammar", lambda *given: release.wait(60) and compile_grammar(*given)
    )
    inputs, finished = engine_of(llm).inputs, []

    def watch(delta):
        if delta.finished():
            finished.append(delta.finish_reason)
            release.set()

    both = [shaped({"regex": "slow"}), SamplingParams(max_tokens=50, ignore_eos=True)]
    outputs = engine_of(llm).run([inputs.check(inputs.encode("a"), params) for params in both], watch)
    assert finished == ["length", "stop"] and outputs[0].outputs[0].text == "slow"


def test_steps_go_on_while_a_mask_is_late(llm, monkeypatch):
    both = [shaped({"regex": "slow"}), shaped({"regex": "[a-z]{50}"})]
    expected = [answers(llm, params) for params in both]
    release, mask = threading.Event(), masks.Masker._matcher_mask

    def held(masker, grammar, new):
        assert "slow" not in grammar or not new or release.wait(60)
        return mask(masker, grammar, new)

    monkeypatch.setattr(masks.Masker, "_matcher_mask", held)
    inputs = engine_of(llm).inputs
    requests = [inputs.check(inputs.encode("a"), params) for params in both]
    outputs = engine_of(llm).run(requests, lambda delta: delta.finished() and release.set())
    assert [output.outputs for output in outputs] == expected


def test_a_grammar_that_takes_too_long_ends_its_answer(llm, monkeypatch):
    mask = masks.Masker._matcher_mask

    def laborious(*given):
        until = time.thread_time() + 0.25
        while time.thread_time() < until:
            pass
        return mask(*given)

    monkeypatch.setattr(masks.Masker, "_matcher_mask", laborious)
    (answer,) = answers(llm, shaped({"regex": "[a-z]{50}"}))
    assert answer.finish_reason == "error" and "less ambiguous" in answer.stop_reason
    assert 0 < len(answer.token_ids) < 6


NO_WAITING = dict.fromkeys(["_WAIT_SECONDS", "_WAIT_SECONDS_A_MASK", "_LONE_WAIT_SECONDS"], 0)


def together_with_late_masks(llm):
    scheduler, late = core_of(llm).scheduler, []
    update = scheduler.update

    def counting(plan, result):
        late.extend(
            c for c, tokens in zip(plan.chunks, result.tokens, strict=True) if c.samples and not tokens
        )
        return update(plan, result)

    scheduler.update = counting
    with whimsical_drafts():
        tokens = tokens_of(together(llm))
    assert len(late) > 10
    return tokens


@pytest.mark.parametrize(
    "layout",
    [
        "cramped",
        "ngram",
        *(pytest.param(name, marks=pytest.mark.heavy) for name in ("ranks and a draft model", "stages")),
    ],
)
def test_late_masks_change_no_token(llm, tiny_model, monkeypatch, tmp_path, layout):
    expected = tokens_of(together(llm))
    options = {
        "cramped": SMALL_CACHE,
        "ngram": {"speculative_config": ngram()},
        "ranks and a draft model": {"tensor_parallel_size": 2, "speculative_config": draft_model(tiny_model)},
        "stages": {"pipeline_parallel_size": 2},
    }
    for name, value in NO_WAITING.items():
        monkeypatch.setattr(masks, name, value)
    (tmp_path / "sitecustomize.py").write_text(
        f"import jumar.worker.masks as m; vars(m).update({NO_WAITING})"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    with LLM(tiny_model, **options[layout]) as other:
        assert together_with_late_masks(other) == expected


def nested(depth):
    schema = {"type": "null"}
    for _ in range(depth):
        schema = {"type": "array", "items": schema, "maxItems": 1}
    return schema


def chain(length):
    links = {f"a{i}": {"type": "array", "items": {"$ref": f"#/$defs/a{i + 1}"}} for i in range(length)}
    return {"$defs": {**links, f"a{length}": {}}, "$ref": "#/$defs/a0"}


@pytest.mark.parametrize(
    ("shape", "cause"),
    [
        ({}, "exactly one"),
        ({"regex": "a", "json_object": True}, "exactly one"),
        ({"choice": []}, "empty"),
        ({"choice": "ab"}, "a list"),
        ({"choice": ["\ud800"]}, "surrogate"),
        ({"json": "{"}, "not JSON"),
        ({"json": "[]"}, "JSON object"),
        ({"json": {"const": float("nan")}}, "not JSON"),
        ({"json": {"type": "text"}}, "text"),
        ({"json": {"not": {}}, "strict": True}, '"not" that cannot be enforced.*set strict to false'),
        ({"json": {"$ref": "#"}}, "no text can satisfy"),
        ({"json": {"$ref": "other.json"}}, "other.json"),
        ({"json": {"title": "a" * 2**20}}, "may have 1048576"),
        ({"json": nested(200)}, "recursion"),
        ({"json": nested(5000)}, "too deeply"),
        ({"json": chain(10000)}, "chains of references"),
        ({"regex": "("}, "unclosed group"),
        ({"grammar": "start: <nothing>"}, "unknown special token"),
        ({"grammar": "what?"}, "GBNF"),
        ({"regex": "a", "after_token": "two"}, "one token"),
    ],
)
def test_a_bad_constraint_is_refused_with_its_cause(llm, shape, cause):
    with pytest.raises(RequestError, match=cause) as caught:
        answers(llm, shaped(shape))
    assert caught.value.field == "structured_outputs" and len(str(caught.value)) < 600


def test_large_constraints_that_users_bring_are_taken(llm):
    words = [f"word {number * 7919}" for number in range(5000)]
    assert answers(llm, shaped({"choice": words}))[0].text in words
    for schema in (nested(100), chain(50), record(**{f"p{i}": SMALL for i in range(5000)})):
        assert answers(llm, shaped({"json": schema}, max_tokens=1))[0].text in ("[", "{")


def test_too_many_optional_properties_are_named_as_the_cause(llm):
    def optional(count):
        schema = {"type": "object", "properties": {f"p{i}": {"type": "string"} for i in range(count)}}
        return answers(llm, shaped({"json": schema}, max_tokens=8))[0]

    assert optional(400).finish_reason != "error"
    assert "400 optional properties" in optional(900).stop_reason


def test_the_choices_of_a_request_share_their_lists_of_tokens(llm, monkeypatch):
    made, make = [], masks._TokenLists
    monkeypatch.setattr(masks, "_TokenLists", lambda *given: made.append(1) or make(*given))
    for allowed in ([40, 41], [42, 43]):
        (output,) = llm.generate("a", SamplingParams(n=8, max_tokens=3, allowed_token_ids=allowed))
        assert {token for answer in output.outputs for token in answer.token_ids} <= set(allowed)
    assert len(made) == 2


def test_a_grammar_that_compiles_too_slowly_is_refused(llm, monkeypatch):
    wide = record(**{f"p{i}": {"type": "string", "maxLength": i + 1} for i in range(8000)})
    with monkeypatch.context() as patch, pytest.raises(RequestError, match=r"more than 0\.01 s"):
        patch.setattr(grammar_checker, "COMPILE_SECONDS", 0.01)
        answers(llm, shaped({"json": wide}))
    assert answers(llm, shaped({"regex": "next"}))[0].text == "next"


def test_engine_settings_and_a_queue_of_many_grammars(tiny_model, monkeypatch):
    before = set(psutil.Process().children())
    config = {"backend": "xgrammar", "disable_any_whitespace": True}
    ends = {"eos_token_id": [END_OF_TEXT, EOS, 270]}
    with LLM(tiny_model, structured_outputs_config=config, max_num_seqs=2, hf_overrides=ends) as llm:
        monkeypatch.setattr(
            grammar_matchers, "index_tokens", None
        )  # with settings, that was done at start-up
        params = [shaped(StructuredOutputsParams(record(n={"const": n}))) for n in range(50)]
        outputs = [output.outputs[0] for output in llm.generate(["a"] * 50, params, use_tqdm=False)]
        for end in ends["eos_token_id"]:
            assert answers(llm, shaped({"regex": "ab+"}, logit_bias={end: 100}))[0].token_ids[2] == end
    assert [answer.text for answer in outputs] == [json.dumps({"n": n}) for n in range(50)]
    assert set(psutil.Process().children()) == before
    with pytest.raises(EngineError, match="closed"):
        answers(llm, shaped({"regex": "late"}))
    with pytest.raises(ConfigError, match="colour"):
        LLM(tiny_model, structured_outputs_config={"colour": 1})


def test_the_older_switches_join_the_engine_settings():
    options = EngineOptions(
        "m", guided_decoding_disable_any_whitespace=True, structured_outputs_config={"backend": "auto"}
    )
    assert options.structured_outputs_config == {"disable_any_whitespace": True, "backend": "auto"}


@pytest.mark.heavy
@pytest.mark.parametrize(
    "options",
    [{"tensor_parallel_size": 2}, {"speculative_config": {"method": "ngram", "num_speculative_tokens": 3}}],
)
def test_ranks_and_speculation_draw_the_same_tokens(llm, tiny_model, options):
    with LLM(tiny_model, **options) as other:
        assert tokens_of(together(other)) == tokens_of(together(llm))


@pytest.mark.heavy
@pytest.mark.parametrize("late_masks", [False, True])
def test_overlapped_steps_draw_the_same_tokens(llm, tiny_model, device_process, late_masks):
    def body():
        with LLM(tiny_model, dtype="float32", compilation_config={"cudagraph_capture_sizes": [8]}) as other:
            if not late_masks:
                return tokens_of(together(other))
            with mock.patch.multiple(masks, **NO_WAITING):
                return together_with_late_masks(other)

    late = {"asynchronous": True, "queues_operators": True}
    assert device_process.call(body, device=late) == tokens_of(together(llm))


@pytest.mark.heavy
def test_a_real_vocabulary(smollm):
    params = [shaped({"json": schema}, n=2, max_tokens=250) for schema in SCHEMAS]
    chats = [[{"role": "user", "content": f"Write JSON for {json.dumps(schema)}"}] for schema in SCHEMAS]
    for schema, output in zip(SCHEMAS, smollm.chat(chats, params, use_tqdm=False), strict=True):
        for answer in output.outputs:
            if answer.finish_reason == "stop":
                value, fits = json.loads(answer.text), schema
            else:
                # A small model can go on for ever. What it wrote is then the beginning of a valid answer.
                assert schema in (FRACTION, CHAIN)
                assert (answer.finish_reason, len(answer.token_ids)) == ("length", 250)
                value, fits = from_json(answer.text, allow_partial=True), schema | {"required": []}
            jsonschema.validate(value, fits, format_checker=jsonschema.FormatChecker())
