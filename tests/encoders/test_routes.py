"""The score and rerank routes of a real server, and the same requests in a batch file."""

import json

import pytest

from jumar.cli.main import main
from tests.support.encoders import pair_logits
from tests.support.pooling import assert_near
from tests.support.server import Server, eventually

QUERY = "what does the jumar grip?"
DOCUMENTS = ["ropes", "the jumar grips the rope.", "what?", "jumar " * 30]
RERANK = {"query": QUERY, "documents": DOCUMENTS}
FLAGS = "-O.cudagraph_capture_sizes=[256]", "--max-num-batched-tokens", "256"


@pytest.fixture(scope="module")
def server(cross_encoder):
    with Server(cross_encoder, *FLAGS, "--api-key", "key", "--max-num-queued-reqs", 50, key="key") as server:
        yield server
        assert "Traceback" not in server.log


@pytest.fixture(scope="module")
def outputs(reranker):
    return reranker.score(QUERY, DOCUMENTS, use_tqdm=False)


@pytest.mark.parametrize(
    ("path", "names"),
    [
        ("/score", ("text_1", "text_2")),
        ("/v1/score", ("queries", "documents")),
        ("/score", ("queries", "items")),
        ("/score", ("data_1", "data_2")),
    ],
)
def test_scores(server, outputs, path, names):
    reply = server.request(path, dict(zip(names, (QUERY, DOCUMENTS), strict=True))).json()
    assert reply["data"] == [
        {"index": index, "object": "score", "score": output.outputs.score}
        for index, output in enumerate(outputs)
    ]
    assert reply.keys() == {"id", "object", "created", "model", "data", "usage"}
    assert reply["usage"]["total_tokens"] == sum(len(output.prompt_token_ids) for output in outputs)


@pytest.mark.parametrize("path", ["/rerank", "/v1/rerank", "/v2/rerank"])
def test_reranking(server, outputs, path):
    ranked = sorted(((output.outputs.score, index) for index, output in enumerate(outputs)), reverse=True)
    expected = [{"index": index, "relevance_score": score} for score, index in ranked]
    reply = server.request(path, RERANK | {"request_id": "mine"}).json()
    assert reply["results"] == [own | {"document": {"text": DOCUMENTS[own["index"]]}} for own in expected]
    assert (reply["id"], reply["model"]) == ("rerank-mine", server.model)
    assert (
        server.request(path, RERANK | {"top_n": 2, "return_documents": False}).json()["results"]
        == expected[:2]
    )
    assert server.request(path, RERANK, {"Content-Type": "application/json"}).status == 401


def test_the_settings_apply(server, cross_encoder):
    body = {"text_1": QUERY, "text_2": DOCUMENTS[1], "use_activation": False, "instruction": "query: "}
    reply = server.request("/score", body | {"max_tokens_per_query": 1, "max_tokens_per_doc": 2}).json()
    assert_near([reply["data"][0]["score"]], pair_logits(cross_encoder, "query: what", ["the jumar"]))
    reply = server.request("/score", body | {"text_2": "rope " * 999, "truncate_prompt_tokens": 20}).json()
    assert reply["usage"]["prompt_tokens"] == 20


@pytest.mark.parametrize(
    ("path", "body", "status", "param"),
    [
        ("/score", {"text_1": "a"}, 400, "text_2"),
        ("/score", {"text_1": "a", "queries": "a", "text_2": "b"}, 400, "queries"),
        ("/score", {"text_1": ["a", "b"], "text_2": "b"}, 400, "text_1"),
        ("/score", {"text_1": "a", "items": "rope " * 999}, 400, "items"),
        ("/rerank", RERANK | {"documents": [{"text": "a"}]}, 400, "documents"),
        ("/rerank", RERANK | {"documents": ["a"] * 51}, 400, "documents"),
        ("/rerank", {"query": " " * 2**19, "documents": ["a"] * 33}, 400, "query"),
        ("/rerank", RERANK | {"top_n": -1}, 400, "top_n"),
        ("/rerank", RERANK | {"max_chunks_per_doc": 3}, 400, "max_chunks_per_doc"),
        ("/rerank", RERANK | {"model": "other"}, 404, "model"),
    ],
)
def test_refusals(server, path, body, status, param):
    reply = server.request(path, body)
    assert (reply.status, reply.json()["error"]["param"]) == (status, param)


def test_each_pair_takes_a_place_in_the_queue(server):
    too_long = RERANK | {"documents": ["rope " * 999]}
    with server.engine_frozen():
        connection = server.send("/rerank", RERANK | {"documents": ["a"] * 50})
        eventually(lambda: server.request("/rerank", too_long).status == 429)
        connection.close()
        eventually(lambda: server.request("/rerank", too_long).status == 400)


def test_keys_share_no_prefix_of_a_decoder(tiny_model):
    flags = "--task", "embed", "--max-model-len", 256, "--api-key", "key", "other"
    with Server(tiny_model, *FLAGS, *flags, key="key") as server:

        def cached(key):
            headers = {"Content-Type": "application/json", "Authorization": f"Bearer {key}"}
            reply = server.request("/rerank", {"query": "a" * 99, "documents": ["b"]}, headers).json()
            return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

        assert [bool(cached(key)) for key in ("key", "other", "key")] == [False, False, True]


@pytest.mark.heavy
def test_a_batch_file(server, cross_encoder, tmp_path):
    bodies = {"/v1/rerank": RERANK, "/score": {"text_1": QUERY, "text_2": DOCUMENTS}}
    source, sink = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text(
        "\n".join(json.dumps({"custom_id": url, "url": url, "body": bodies[url]}) for url in bodies)
    )
    assert not main(["run-batch", "--model", str(cross_encoder), "-i", str(source), "-o", str(sink), *FLAGS])
    for line, url, key in zip(sink.read_text().splitlines(), bodies, ("results", "data"), strict=True):
        assert json.loads(line)["response"]["body"][key] == server.request(url, bodies[url]).json()[key]
