"""The pooling routes of a real server."""

import base64

import numpy as np
import openai
import pytest

from jumar import PoolingParams
from tests.support.pooling import PROMPTS, assert_all_near, hidden_states, pooled, scores
from tests.support.server import HELLO, Server, eventually

TEXTS = ["Hello", "Grüße, 世界"]
FLAGS = "-O.cudagraph_capture_sizes=[32]", "--max-model-len", 256


@pytest.fixture(scope="module")
def server(backbone):
    with Server(
        backbone, *FLAGS, "--api-key", "key", "other", "--max-num-queued-reqs", 1100, key="key"
    ) as server:
        yield server
        assert "Traceback" not in server.log


def embed(server, input, **fields):
    return server.client.embeddings.create(model=server.model, input=input, **fields)


def lists(tensors):
    return [tensor.tolist() for tensor in tensors]


@pytest.mark.parametrize("format", [openai.omit, "float"])  # left to itself, the client asks for base64
@pytest.mark.parametrize("input", [TEXTS[0], TEXTS, PROMPTS[0], PROMPTS])
def test_the_openai_client_gets_what_llm_gives(server, embedder, input, format):
    reply, outputs = embed(server, input, encoding_format=format), embedder.embed(input, use_tqdm=False)
    assert [item.embedding for item in reply.data] == [output.outputs.embedding for output in outputs]
    assert [(item.index, item.object) for item in reply.data] == [
        (i, "embedding") for i in range(len(outputs))
    ]
    assert (
        reply.usage.prompt_tokens == reply.usage.total_tokens == sum(len(o.prompt_token_ids) for o in outputs)
    )


def test_dimensions_truncation_and_other_number_formats(server, embedder):
    (expected,) = pooled(embedder, "a" * 9, PoolingParams(dimensions=8))
    extra = {"truncate_prompt_tokens": 9, "embed_dtype": "float16", "endianness": "big"}
    reply = embed(server, "a" * 999, dimensions=8, encoding_format="base64", extra_body=extra)
    assert (
        np.frombuffer(base64.b64decode(reply.data[0].embedding), ">f2").tolist() == expected.half().tolist()
    )


def test_a_conversation_goes_through_the_template_without_a_turn_to_answer(server, embedder):
    tokens = embedder.get_tokenizer().apply_chat_template(HELLO, add_generation_prompt=False)
    reply = server.request("/v1/embeddings", {"messages": HELLO}).json()
    assert [item["embedding"] for item in reply["data"]] == lists(pooled(embedder, tokens))


@pytest.mark.parametrize("task", [None, "token_embed"])
def test_pooling_gives_what_encode_gives(server, embedder, task):
    reply = server.request("/pooling", {"input": TEXTS, "task": task}).json()
    assert [item["data"] for item in reply["data"]] == lists(pooled(embedder, TEXTS, pooling_task=task))


def test_a_salt_keeps_cached_prefixes_apart(server):
    def cached(salt):
        reply = server.request("/v1/embeddings", {"input": "a" * 200, "cache_salt": salt}).json()
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert [bool(cached(salt)) for salt in "aab"] == [False, True, False]


@pytest.mark.parametrize("path", ["/v1/embeddings", "/pooling"])
def test_keys_share_no_prefix(server, path):
    def cached(key):
        headers = {"Content-Type": "application/json", "Authorization": f"Bearer {key}"}
        reply = server.request(path, {"input": path * 15}, headers).json()
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert [bool(cached(key)) for key in ("key", "other", "key", "other")] == [False, False, True, True]


def test_columns_and_an_id_may_be_chosen(server):
    body = {"input": "abc", "task": "token_embed", "normalize": False}
    rows = server.request("/pooling", body).json()["data"][0]["data"]
    reply = server.request("/pooling", body | {"returned_token_ids": [3], "request_id": "mine"}).json()
    assert (reply["id"], reply["data"][0]["data"]) == ("pool-mine", [[row[3]] for row in rows])


def test_each_input_counts_in_the_metrics(server):
    def counts():
        finished = server.metric("vllm:request_success_total", finished_reason="stop")
        return np.array(
            [finished, *map(server.metric, ("vllm:prompt_tokens_total", "vllm:generation_tokens_total"))]
        )

    before = counts()
    embed(server, [[1, 2, 3], [4]])
    assert (counts() - before).tolist() == [2, 4, 0]


def test_a_full_queue_refuses_and_a_client_that_leaves_makes_room(server):
    with server.engine_frozen():
        connection = server.send("/v1/embeddings", {"input": [[1]] * 1100})
        eventually(lambda: server.request("/v1/embeddings", {"input": [[]]}).status == 429)
        connection.close()
        eventually(lambda: server.request("/v1/embeddings", {"input": [[]]}).status == 400)
    assert server.metric("vllm:request_success_total", finished_reason="abort") == 1100
    assert embed(server, "Hello").data


@pytest.mark.parametrize(
    ("path", "body", "param", "message"),
    [
        ("/v1/completions", {"prompt": "a"}, None, "use embed or /v1/embeddings"),
        ("/v1/chat/completions", {"messages": HELLO}, None, "needs the task generate"),
        ("/classify", {"input": "a"}, None, "--task classify"),
        ("/v1/embeddings", {}, "input", "either input or messages"),
        ("/v1/embeddings", {"input": []}, "input", "empty"),
        ("/v1/embeddings", {"input": ["a", 1]}, "input", "must be a string"),
        ("/v1/embeddings", {"input": [272]}, "input", "out of range"),
        ("/v1/embeddings", {"input": "a" * 257}, "input", "maximum context length is 256"),
        ("/v1/embeddings", {"input": ["a"] * 1101}, "input", "split it"),
        ("/v1/embeddings", {"messages": [1]}, "messages", "messages"),
        ("/v1/embeddings", {"input": "a", "dimensions": 0}, "dimensions", "at least 1"),
        ("/v1/embeddings", {"input": "a", "encoding_format": "hex"}, "encoding_format", "base64"),
        ("/v1/embeddings", {"input": "a", "truncation_side": "middle"}, "truncation_side", "right"),
        ("/v1/embeddings", {"input": "a", "task": "token_embed"}, "task", "use /pooling"),
        ("/pooling", {"input": "a", "task": "plugin"}, "task", "one of"),
        (
            "/pooling",
            {"input": [[1] * 256] * 1025, "task": "token_embed"},
            "input",
            "more than 16777216 numbers",
        ),
    ],
)
def test_refusals(server, path, body, param, message):
    reply = server.request(path, body)
    assert (reply.status, reply.error["param"]) == (400, param) and message in reply.error["message"]


@pytest.mark.parametrize("path", ["/v1/embeddings", "/classify", "/pooling"])
def test_the_key_and_the_name_are_checked(server, path):
    assert server.request(path, {"input": "a"}, {"Content-Type": "application/json"}).status == 401
    assert server.request(path, {"input": "a", "model": "other"}).status == 404


def test_classify(classifier):
    with Server(classifier, *FLAGS) as server:
        items = server.request("/classify", {"input": PROMPTS}).json()["data"]
    expected = [scores(classifier, prompt).softmax(-1) for prompt in PROMPTS]
    assert_all_near([item["probs"] for item in items], expected)
    labels = [["bad", 'so "so"', "good"][row.argmax()] for row in expected]
    assert [(item["label"], item["num_classes"]) for item in items] == [(label, 3) for label in labels]


@pytest.mark.heavy
def test_rewards_and_values_that_json_cannot_hold(tiny_model, tmp_path):
    from safetensors.torch import load_file, save_file

    for path in tiny_model.iterdir():
        (tmp_path / path.name).write_bytes(path.read_bytes())
    weights = load_file(tiny_model / "model.safetensors")
    weights["model.embed_tokens.weight"][255] = np.nan
    save_file(weights, tmp_path / "model.safetensors")
    with Server(tmp_path, "--task", "reward", "--enforce-eager") as server:
        items = server.request("/pooling", {"input": PROMPTS}).json()["data"]
        broken = server.request("/pooling", {"input": [[1], [255]]})
    assert_all_near(
        [item["data"] for item in items], [hidden_states(tiny_model, prompt) for prompt in PROMPTS]
    )
    assert broken.status == 500 and "Input 1: The model's values" in broken.error["message"]
