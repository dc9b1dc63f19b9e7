import json

import openai
import pytest

from tests.support.server import HELLO, eventually, reply_to

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
GOOD = {COMPLETIONS: {"prompt": "a"}, CHAT: {"messages": HELLO}, "/tokenize": {}, "/detokenize": {}}
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}

ON_BOTH_ROUTES = [
    {"temperature": -1},
    {"temperature": "hot"},
    {"temperature": "inf"},
    {"top_p": 0},
    {"top_k": -2},
    {"n": 0},
    {"n": 129},
    {"n": 2, "temperature": 0},
    {"max_tokens": 0},
    {"max_tokens": -1},
    {"max_tokens": 10**30},
    {"min_tokens": 5, "max_tokens": 4},
    {"min_tokens": 10**6, "max_tokens": None},
    {"stop": ["a"] * 257},
    {"stop": "a" * 1025},
    {"stop": [1]},
    {"stop_token_ids": [272]},
    {"stop_token_ids": [0] * (2**18 + 1)},
    {"logit_bias": {"272": 1}},
    {"logit_bias": {"word": 1}},
    {"prompt_logprobs": 21},
    {"prompt_logprobs": 1, "stream": True},
    {"stream_options": {"include_usage": True}},
    {"stream_options": {"include_usage": []}, "stream": True},
    {"cache_salt": ""},
    {"best_of": 2},
    {"use_beam_search": True},
    {"response_format": {"type": "yaml"}},
    {"response_format": {"type": "json_schema"}},
    {"guided_json": "{"},
    {"guided_choice": [1]},
    {"structured_outputs": {"regexp": "a"}},
    {"structural_tag": "{}"},
    {"bad_words": [""]},
    {"allowed_token_ids": [272]},
]
BAD = [
    *((path, fields) for fields in ON_BOTH_ROUTES for path in (COMPLETIONS, CHAT)),
    *((COMPLETIONS, {"prompt": bad}) for bad in (None, "", [], [[]], 5, {}, [272], [-1], [1, "a"], ["a", 1])),
    (COMPLETIONS, {"prompt": [True]}),
    (COMPLETIONS, {"prompt": "a" * 2049}),
    (COMPLETIONS, {"prompt": ["a"] * 2049}),
    (COMPLETIONS, {"logprobs": 21}),
    (COMPLETIONS, {"suffix": "end"}),
    *(
        (CHAT, {"messages": bad})
        for bad in (None, [], "Hello", [{"content": "a"}], [{"role": "user", "content": 1}])
    ),
    (CHAT, {"messages": [{"role": "user", "content": [IMAGE]}]}),
    (CHAT, {"messages": [{"role": "user", "content": "a" * 2049}]}),
    (CHAT, {"max_completion_tokens": 2048}),
    (CHAT, {"top_logprobs": 2}),
    (CHAT, {"top_logprobs": 21, "logprobs": True}),
    (CHAT, {"tools": "all"}),
    (CHAT, {"tool_choice": "required"}),
    (CHAT, {"tool_choice": {"type": "function", "function": {"name": "weather"}}}),
    (CHAT, {"continue_final_message": True}),
    (CHAT, {"chat_template": "{{ messages }}"}),
    (CHAT, {"chat_template_kwargs": {"messages": []}}),
    ("/tokenize", {"prompt": None}),
    ("/tokenize", {"prompt": "a", "messages": HELLO}),
    ("/tokenize", {"prompt": "a" * (2**21 + 1)}),
    ("/tokenize", {"chat_template": "{{ messages }}", "messages": HELLO}),
    *(("/detokenize", {"tokens": bad}) for bad in (None, [272], [-1], ["a"], [0] * (2**21 + 1))),
]


@pytest.mark.parametrize(("path", "fields"), BAD, ids=lambda value: str(value)[:40])
def test_a_bad_request_is_a_400_that_names_its_field(server, path, fields):
    reply = server.request(path, GOOD[path] | fields)
    field = next(iter(fields))
    assert (reply.status, reply.error["type"], reply.error["param"]) == (400, "invalid_request_error", field)
    assert field in reply.error["message"]
    assert len(reply.content) < 500


@pytest.mark.parametrize(
    ("content", "field"),
    [
        (b"", None),
        (b"[]", None),
        (b'{"prompt": "a"', None),
        (b'{"prompt": "\xff"}', None),
        (b'{"prompt": "\\ud83d"}', None),
        (b'{"prompt": "a", "seed": ' + b"9" * 5000 + b"}", None),
        (b'{"prompt": "a", "user": ' + b"[" * 100_000, None),
        (b'{"prompt": "a", "user": ' + b"[" * 65 + b"]" * 65 + b"}", "user"),
        (b'{"prompt": "a", "temperature": NaN}', "temperature"),
        (b'{"prompt": "a", "logit_bias": {"1": -Infinity}}', "logit_bias"),
        (b'{"prompt": "a", "logit_bias": {"1": 1e999}}', "logit_bias"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_json_is_strict(server, content, field):
    reply = server.request(COMPLETIONS, content)
    assert (reply.status, reply.error["param"]) == (400, field)


def test_a_body_saved_with_a_byte_order_mark(server):
    assert server.request(COMPLETIONS, '{"prompt": "a"}'.encode("utf-8-sig")).status == 200


@pytest.mark.parametrize("kind", ["text/plain", "application/x-www-form-urlencoded"])
def test_what_a_web_page_could_post_is_not_taken_for_json(server, kind):
    reply = server.request(COMPLETIONS, {"prompt": "a"}, {"Content-Type": kind})
    assert reply.status == 400
    assert "application/json" in reply.error["message"]


def test_unknown_routes_methods_and_models(server):
    assert server.request("/v1/nothing").error["type"] == "not_found_error"
    assert server.request(COMPLETIONS).status == 405
    with pytest.raises(openai.NotFoundError) as refusal:
        server.client.completions.create(model="other", prompt="a")
    assert (refusal.value.param, refusal.value.code) == ("model", "model_not_found")


def test_the_key_guards_everything_but_health_and_metrics(guarded):
    paths = [
        *guarded.request("/openapi.json").json()["paths"],
        "/openapi.json",
        "/nothing",
        "/health/../version",
    ]
    for authorization in (
        "",
        "Bearer",
        "Bearer first-ke",
        "Bearer first-key2",
        "Basic first-key",
        "Bearer é",
    ):
        statuses = {
            path: guarded.request(path, headers={"Authorization": authorization}).status for path in paths
        }
        assert statuses == dict.fromkeys(paths, 401) | {"/health": 200, "/ping": 200, "/metrics": 200}
    assert guarded.request("/version", headers={"Authorization": "bearer second-key"}).status == 200
    with pytest.raises(openai.AuthenticationError) as refusal:
        guarded.client.with_options(api_key="wrong").models.list()
    assert refusal.value.code == "invalid_api_key"


def test_a_large_body_is_a_413(guarded):
    padded = json.dumps({"prompt": "a"}).ljust(10000).encode()
    assert guarded.request(COMPLETIONS, padded).status == 200
    assert guarded.request(COMPLETIONS, padded + b" ").status == 413
    assert guarded.request(COMPLETIONS, iter([padded, b" "])).status == 413  # chunked, with no length

    announced = {"Authorization": "Bearer first-key", "Content-Length": str(10**12)}
    assert "--max-body-bytes" in guarded.request(COMPLETIONS, b"", announced).error["message"]


def test_a_full_queue_is_a_429_and_a_request_that_could_never_enter_is_a_400(guarded):
    assert guarded.request(COMPLETIONS, {"prompt": ["a", "b"], "n": 6}).status == 400
    with guarded.engine_frozen():
        waiting = guarded.send(COMPLETIONS, {"prompt": "a", "n": 8})
        eventually(lambda: guarded.metric("vllm:num_requests_waiting") == 8)
        with pytest.raises(openai.RateLimitError) as refusal:
            guarded.complete(n=3, stream=True)
        assert refusal.value.response.headers["retry-after"] == "1"
        last = guarded.send(COMPLETIONS, {"prompt": "a", "n": 2})
    assert reply_to(waiting).status == reply_to(last).status == 200


def test_neither_prompts_nor_keys_are_logged(guarded):
    guarded.complete("a confidence")
    guarded.request(CHAT, {"messages": "a confidence"})
    guarded.request("/version?a-confidence")
    assert "confidence" not in guarded.log
    assert "-key" not in guarded.log
