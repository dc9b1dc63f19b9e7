from collections import Counter
from pathlib import Path
from urllib.request import Request, urlopen

import psutil
import pytest

import jumar


def test_models(server, guarded, tiny_model):
    (card,) = server.client.models.list()
    assert (card.id, card.object, card.max_model_len) == (str(tiny_model), "model", 2048)
    assert [card.id for card in guarded.client.models.list()] == ['the "babbler"\\\n', "alias"]
    assert guarded.client.completions.create(model="alias", prompt="a").model == guarded.model


def test_version_and_health(server):
    assert server.request("/version").json() == {"version": jumar.__version__}
    assert server.request("/health").status == 200


def test_the_graph_report_is_the_offline_engines(server, offline):
    before = server.request("/v1/graphs").json()
    server.complete(max_tokens=7, ignore_eos=True)
    after = server.request("/v1/graphs").json()
    assert after["steps"]["replayed"] - before["steps"]["replayed"] == 7
    assert after | {"steps": None} == offline.graph_report() | {"steps": None}
    assert server.metric("jumar:graph_steps_total", path="replayed") == after["steps"]["replayed"]


def test_tokenize_and_detokenize(server, offline):
    text = "é<|im_end|>" + "a" * 3000  # longer than the context
    tokens = offline.get_tokenizer().encode(text)
    reply = server.request("/tokenize", {"prompt": text, "return_token_strs": True}).json()
    assert (reply["tokens"], reply["count"], reply["max_model_len"]) == (tokens, 3003, 2048)
    assert reply["token_strs"][2:4] == ["<|im_end|>", "a"]
    assert server.request("/detokenize", {"tokens": tokens}).json() == {"prompt": text}
    assert server.request("/tokenize", {"prompt": ""}).json()["tokens"] == []


def test_metrics_count_what_was_served(server):
    def totals():
        sums = Counter()
        for sample in server.samples():
            sums[sample.name.removeprefix("vllm:") + sample.labels.get("finished_reason", "")] += sample.value
        return sums

    server.wait_until_idle()
    gained = totals()
    server.complete("#" * 100, n=2, max_tokens=5, ignore_eos=True)
    before, gained = gained, totals()
    gained.subtract(before)

    expected = {
        "prompt_tokens_total": 200,
        "generation_tokens_total": 10,
        "prefix_cache_queries_total": 200,
        "request_success_totallength": 2,
        "request_success_totalabort": 0,
        "time_to_first_token_seconds_count": 2,
        "inter_token_latency_seconds_count": 8,
        "time_per_output_token_seconds_count": 8,
        "request_time_per_output_token_seconds_count": 2,
        "e2e_request_latency_seconds_count": 2,
        "request_prompt_tokens_sum": 200,
        "request_generation_tokens_sum": 10,
        "request_max_num_generation_tokens_sum": 5,
        "request_params_n_sum": 2,
        "request_params_max_tokens_sum": 5,
        "iteration_tokens_total_sum": 208 - gained["prefix_cache_hits_total"],
    }
    assert {name: gained[name] for name in expected} == expected
    assert gained["prefix_cache_hits_total"] > 0
    queue, prefill, decode, inference = (
        gained[f"request_{phase}_time_seconds_sum"] for phase in ("queue", "prefill", "decode", "inference")
    )
    assert prefill + decode == pytest.approx(inference)
    assert queue + inference <= gained["e2e_request_latency_seconds_sum"]


def test_a_models_name_stays_text_in_labels(guarded):
    ours = [sample for sample in guarded.samples() if sample.name.startswith(("vllm:", "jumar:"))]
    assert {sample.labels["model_name"] for sample in ours} == {guarded.model}


def test_one_loopback_port_is_all_that_listens(server):
    family = [psutil.Process(server.process.pid), server.engine]
    sockets = [found for process in family for found in process.net_connections("all")]
    assert [found.laddr for found in sockets if found.status == "LISTEN"] == [("127.0.0.1", server.port)]
    assert not any(isinstance(found.laddr, str) and found.laddr for found in sockets)


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="reads /proc")
def test_only_the_engine_has_loaded_torch(server):
    server.chat(max_tokens=1, logprobs=True)
    server.request("/v1/graphs")
    assert "libtorch" in Path(f"/proc/{server.engine.pid}/maps").read_text()
    assert "libtorch" not in Path(f"/proc/{server.process.pid}/maps").read_text()


def test_health_answers_head_without_a_key(guarded):
    with urlopen(Request(f"{guarded.url}/health", method="HEAD")) as reply:
        assert (reply.status, reply.read()) == (200, b"")
