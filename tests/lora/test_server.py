"""Adapters under `jumar serve`, where `model` chooses one."""

import json
from concurrent.futures import ThreadPoolExecutor

import anthropic
import pytest

from jumar import LLM, SamplingParams
from jumar.cli.main import main
from tests.support.lora import LORA
from tests.support.server import HELLO, Server, eventually

LOAD, UNLOAD = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"
SMALL = "--enable-lora", "--served-model-name", "base", "--max-model-len", 256


@pytest.fixture(scope="module")
def paths(adapters):
    return {request.name: request.path for request, _ in adapters}


@pytest.fixture(scope="module")
def expected(tiny_model, adapters):
    """Each name's answer to HELLO."""
    requests = {"base": None} | {request.name: request for request, _ in adapters}
    with LLM(tiny_model, **LORA) as llm:
        params = SamplingParams(temperature=0, max_tokens=24)
        outputs = llm.chat([HELLO] * 4, params, lora_request=[*requests.values()], use_tqdm=False)
    assert len({output.outputs[0].text for output in outputs}) == 4
    return dict(zip(requests, outputs, strict=True))


@pytest.fixture(scope="module")
def server(tiny_model, paths):
    modules = f"all={paths['all']}", json.dumps({"name": "mlp", "path": paths["mlp"]})
    env = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "True"}
    with Server(tiny_model, *SMALL, "--lora-modules", *modules, env=env) as server:
        yield server


def chat(server, name):
    reply = server.client.chat.completions.create(model=name, messages=HELLO, temperature=0, max_tokens=24)
    assert reply.model == name
    return reply.choices[0].message.content


def test_models_lists_them(server, paths):
    cards = [(card.id, card.parent) for card in server.client.models.list()]
    assert cards == [("base", None), ("all", "base"), ("mlp", "base")]
    assert server.client.models.retrieve("mlp").root == paths["mlp"]


@pytest.mark.parametrize("name", ["base", "all", "mlp"])
def test_every_protocol_chooses_by_model(server, expected, name):
    client, text, greedy = server.client, expected[name].outputs[0].text, {"model": name, "temperature": 0}
    assert chat(server, name) == text
    completion = client.completions.create(prompt=expected[name].prompt_token_ids, max_tokens=24, **greedy)
    assert (completion.model, completion.choices[0].text) == (name, text)
    response = client.responses.create(input=HELLO, max_output_tokens=24, **greedy)
    assert (response.model, response.output_text) == (name, text)
    with anthropic.Anthropic(base_url=server.url, api_key="unused") as other:
        message = other.messages.create(messages=HELLO, max_tokens=24, model=name, extra_body=greedy)
    assert (message.model, message.content[0].text) == (name, text)


def test_loading_replacing_and_unloading(server, paths, expected):
    new = {"lora_name": "new", "lora_path": paths["attention"]}
    assert server.request(LOAD, new).status == 200
    assert chat(server, "new") == expected["attention"].outputs[0].text
    assert "load_inplace" in server.request(LOAD, new).error["message"]
    assert server.request(LOAD, new | {"lora_path": paths["all"], "load_inplace": True}).status == 200
    assert chat(server, "new") == expected["all"].outputs[0].text

    failed = server.request(LOAD, new | {"lora_path": f"{paths['all']}/absent", "load_inplace": True})
    assert (failed.status, failed.error["param"]) == (400, "lora_path")
    assert chat(server, "new") == expected["all"].outputs[0].text
    assert server.request(LOAD, new | {"lora_name": "base"}).error["param"] == "lora_name"

    assert [server.request(UNLOAD, {"lora_name": "new"}).status for _ in range(2)] == [200, 404]
    assert server.request("/v1/chat/completions", {"model": "new", "messages": HELLO}).status == 404


def test_a_restarted_engine_gets_its_adapters_back(server, expected):
    names = ["all", "mlp", "base"]
    before = [chat(server, name) for name in names]
    with ThreadPoolExecutor() as threads:
        with server.engine_frozen():
            sent = server.metric("vllm:num_requests_running") + len(names)
            waiting = [threads.submit(chat, server, name) for name in names]
            eventually(lambda: sent and all(future.running() for future in waiting))
            server.engine.kill()
        assert [future.result() for future in waiting] == before
    assert "is back" in server.log


def test_clients_load_nothing_without_the_switch(tiny_model, paths):
    with Server(tiny_model, *SMALL) as server:
        reply = server.request(LOAD, {"lora_name": "new", "lora_path": paths["all"]})
    assert (reply.status, reply.error["code"]) == (404, "unknown_route")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--lora-modules", "a={all}"], "needs --enable-lora"),
        ([*SMALL, "--lora-modules", "{all}"], "takes NAME=PATH"),
        ([*SMALL, "--lora-modules", '{{"name": "a"}}'], "takes NAME=PATH"),
        ([*SMALL, "--lora-modules", "a={all}", "a={mlp}"], "twice"),
        ([*SMALL, "--lora-modules", "base={all}"], "the base model's name"),
        ([*SMALL, "--lora-modules", "a={all}", "--max-lora-rank", 8], "Raise max_lora_rank"),
    ],
)
def test_wrong_modules_are_refused_before_the_model_is_sought(paths, capsys, monkeypatch, flags, words):
    monkeypatch.setattr("signal.signal", lambda *_: None)
    assert main(["serve", "/no/such/model", *(str(flag).format(**paths) for flag in flags)])
    assert words in capsys.readouterr().err
