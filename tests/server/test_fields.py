"""Each request field is applied, harmless or refused."""

import logging

import pytest
from anthropic.types import MessageCountTokensParams
from anthropic.types.beta.message_create_params import MessageCreateParamsStreaming as MessageParams
from openai.types import EmbeddingCreateParams, shared_params
from openai.types.chat import ChatCompletionStreamOptionsParam
from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming as ChatParams
from openai.types.completion_create_params import CompletionCreateParamsStreaming as CompletionParams
from openai.types.responses.response_create_params import ResponseCreateParamsStreaming as ResponseParams

from jumar import PoolingParams, RequestError, SamplingParams, StructuredOutputsParams
from jumar.server import fields
from jumar.server.anthropic.reader import CountTokensBody, MessagesBody
from jumar.server.errors import ApiError
from jumar.server.fields import CHAT, COMPLETIONS, CONVERSING, HARMLESS, OTHER_NAMES, REFUSALS, REFUSED
from jumar.server.openai.pooling import ClassifyBody, EmbeddingBody, PoolingBody
from jumar.server.openai.schemas import ChatBody, CompletionBody, DetokenizeBody, StreamOptions, TokenizeBody
from jumar.server.openai.scoring import RerankBody, ScoreBody
from jumar.server.responses.reader import ResponsesBody
from tests.support.server import HELLO, events_of

GOOD = {
    ChatBody: {"messages": HELLO},
    CompletionBody: {"prompt": "a"},
    ResponsesBody: {"input": "a"},
    **{body: {"messages": HELLO} for body in (MessagesBody, CountTokensBody)},
    TokenizeBody: {"prompt": "a"},
    DetokenizeBody: {"tokens": [1]},
    **{body: {"input": "a"} for body in (EmbeddingBody, ClassifyBody, PoolingBody)},
    ScoreBody: {"text_1": "a", "text_2": "b"},
    RerankBody: {"query": "a", "documents": ["b"]},
}
# The fields that vLLM's request classes add to OpenAI's.
VLLM_RUNNING = "add_special_tokens truncate_prompt_tokens truncation_side priority request_id cache_salt"
VLLM_GENERATING = f"""{VLLM_RUNNING} use_beam_search top_k min_p repetition_penalty watermarking length_penalty
    stop_token_ids include_stop_str_in_output ignore_eos min_tokens skip_special_tokens echo prompt_logprobs
    spaces_between_special_tokens logprob_token_ids allowed_token_ids bad_words response_format structured_outputs
    session_id return_tokens_as_token_ids return_token_ids routed_experts_prompt_start return_token_offsets
    return_mm_kwargs kv_transfer_params ec_transfer_params vllm_xargs repetition_detection thinking_token_budget
    stream_interval"""
VLLM_TEMPLATE = """messages add_generation_prompt continue_final_message chat_template chat_template_kwargs
    media_io_kwargs mm_processor_kwargs"""
VLLM_AGENTIC = (
    "top_k seed stop ignore_eos request_id priority cache_salt structured_outputs chat_template_kwargs"
)
VLLM_POOLING = f"{VLLM_RUNNING} {VLLM_TEMPLATE} model user input padding use_activation"
VLLM_ENCODED = f"{VLLM_POOLING} encoding_format embed_dtype endianness dimensions"


@pytest.fixture
def logged(monkeypatch, caplog):
    monkeypatch.setattr(fields, "_logged", set())
    caplog.set_level(logging.WARNING, "jumar")
    return lambda: caplog.messages


def names(*types):
    return {name for kind in types for name in kind.__annotations__}


@pytest.mark.parametrize(
    ("body", "openai", "vllm"),
    [
        (
            ChatBody,
            [ChatParams],
            f"{VLLM_GENERATING} {VLLM_TEMPLATE} documents include_reasoning return_prompt_text",
        ),
        (CompletionBody, [CompletionParams], f"{VLLM_GENERATING} prompt_embeds"),
        (ResponsesBody, [ResponseParams], VLLM_AGENTIC),
        (MessagesBody, [MessageParams], VLLM_AGENTIC),
        (CountTokensBody, [MessageCountTokensParams], ""),
        (EmbeddingBody, [EmbeddingCreateParams], VLLM_ENCODED),
        (PoolingBody, [], f"{VLLM_ENCODED} task"),
        (ClassifyBody, [], VLLM_POOLING),
        (TokenizeBody, [], f"{VLLM_TEMPLATE} model prompt add_special_tokens return_token_strs tools"),
        (DetokenizeBody, [], "model tokens"),
    ],
    ids=lambda value: getattr(value, "route", ""),
)
def test_every_field_of_openai_anthropic_and_vllm_has_an_outcome(body, openai, vllm):
    refused = {name for route, name in REFUSED if route == body.route}
    applied = {
        *body.model_fields,
        *(other for other, name in OTHER_NAMES.items() if name in body.model_fields),
    }
    assert {*names(*openai), *vllm.split()} - applied - refused - HARMLESS == set()


def test_so_has_every_field_of_openais_nested_objects(logged):
    schema = dict.fromkeys(names(shared_params.response_format_json_schema.JSONSchema), "a")
    formats = shared_params.ResponseFormatJSONSchema, shared_params.ResponseFormatJSONObject
    ChatBody(messages=HELLO, response_format=dict.fromkeys(names(*formats), schema))
    StreamOptions(**dict.fromkeys(names(ChatCompletionStreamOptionsParam), True))
    assert logged() == []


def test_no_field_has_two_outcomes():
    assert len(REFUSED) == sum(len(row.routes) * len(row.names.split()) for row in REFUSALS)
    assert not HARMLESS & {*OTHER_NAMES, *(name for _, name in REFUSED)}
    assert set(OTHER_NAMES.values()) <= {name for body in GOOD for name in body.model_fields}


@pytest.mark.parametrize("body", GOOD, ids=lambda body: body.route)
def test_a_refused_field_is_named_with_its_remedy_unless_it_asks_for_nothing(body, logged):
    plain = body(**GOOD[body])
    penalty = {"presence_penalty": 1} if "presence_penalty" in body.model_fields else {}
    for (route, name), row in REFUSED.items():
        declares = route in (*CONVERSING, fields.SCORE, fields.RERANK) and name in body.model_fields
        if route != body.route or declares:
            continue
        with pytest.raises(ApiError) as refusal:
            body(**GOOD[body], **penalty, **{name: 7})
        assert (refusal.value.status_code, refusal.value.param) == (400, name)
        assert row.remedy in refusal.value.detail
        assert all(body(**GOOD[body], **{name: value}) == plain for value in (None, *row.neutral))
    assert logged() == []


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS])
@pytest.mark.parametrize(
    ("name", "asking", "neutral"),
    [
        ("thinking_token_budget", 0, -1),
        ("repetition_detection", {"max_pattern_size": 4, "min_count": 3}, {"max_pattern_size": 0}),
        ("logprob_token_ids", [1], []),
        ("lora_request", {"lora_name": "a"}, None),
        ("web_search_options", {}, None),
        ("typical_p", 0.9, 1.0),
        ("verbosity", "low", "medium"),
        ("n_predict", 3, -1),
    ],
)
def test_the_server_refuses_what_it_lacks(server, path, name, asking, neutral):
    body = GOOD[ChatBody if path == CHAT else CompletionBody] | {"max_tokens": 1}
    reply = server.request(path, body | {name: asking})
    assert (reply.status, reply.error["param"]) == (400, name)
    assert server.request(path, body | {name: neutral}).status == 200


def test_harmless_fields_leave_the_answer_as_it_is(server):
    harmless = {name: 1 for name in HARMLESS if "." not in name}
    assert server.complete(seed=0, **harmless).choices == server.complete(seed=0).choices
    assert not any(f"'{name}'" in server.log for name in harmless)


@pytest.mark.parametrize("name", ["max_completion_tokens", "n_predict", "max_new_tokens"])
def test_each_name_of_the_length_limits_both_routes(server, name):
    for ask in (server.complete, server.chat):
        assert ask(ignore_eos=True, **{name: 3}).usage.completion_tokens == 3


def test_another_name_gives_the_same_answer(server):
    def text(**fields):
        return server.complete(temperature=0, ignore_eos=True, **fields).choices[0].text

    assert text(repeat_penalty=9) == text(repetition_penalty=9) != text()


def test_the_prompts_text_and_the_id_come_back(guarded):
    body = {"messages": HELLO, "n": 2, "return_prompt_text": True, "request_id": "mine"}
    whole = guarded.request(CHAT, body).json()
    assert (whole["id"], whole["prompt_text"]) == ("chatcmpl-mine", "Hi.[user]Hello")
    streamed = {"stream": True, "stream_options": {"continuous_usage_stats": True}}
    first, *rest = events_of(guarded.request(CHAT, body | streamed))
    assert first["prompt_text"] == whole["prompt_text"]
    assert all("prompt_text" not in event and event["usage"] for event in rest)


def test_enable_thinking_reaches_the_template(guarded):
    template = "{{ messages[0].content }} {{ enable_thinking }}"
    reply = guarded.chat(chat_template=template, enable_thinking=False, return_prompt_text=True)
    assert reply.prompt_text == "Hello False"


def test_detokenize_can_skip_special_tokens(server):
    tokens = server.request("/tokenize", {"prompt": "a<|im_end|>"}).json()["tokens"]
    assert (
        server.request("/detokenize", {"tokens": tokens, "skip_special_tokens": True}).json()["prompt"] == "a"
    )


def test_an_unknown_field_is_logged_once_and_without_its_value(logged):
    for _ in range(2):
        CompletionBody(prompt="a", temprature="secret", stream_options={"usage": "secret"})
    assert logged() == [
        "/v1/completions ignores the unknown field 'temprature'; did you mean temperature?",
        "stream_options ignores the unknown field 'usage'",
    ]


def test_the_log_of_unknown_fields_is_bounded_and_escaped(logged):
    for start in (0, 1000):
        CompletionBody(prompt="a", **{f"{n}\n\x1b\u2028{'x' * 999}": 1 for n in range(start, start + 1000)})
    assert len(fields._logged) == len(logged()) - 1 == fields.MAX_LOGGED_NAMES
    assert all(len(line) < 200 and line.isprintable() for line in logged())


@pytest.mark.parametrize(
    "params",
    [SamplingParams(), PoolingParams(), StructuredOutputsParams(regex="a")],
    ids=lambda p: type(p).__name__,
)
def test_the_python_api_ignores_no_field(params):
    with pytest.raises((TypeError, RequestError), match="thinking_token_budget"):
        type(params)(thinking_token_budget=1)
    with pytest.raises(AttributeError, match="thinking_token_budget"):
        params.thinking_token_budget = 1


def test_nor_an_empty_choice():
    with pytest.raises(RequestError, match="choice is empty"):
        StructuredOutputsParams(choice=[])
