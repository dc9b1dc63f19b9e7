"""Adapters under `jumar serve`, where `model` chooses one."""

import json
import subprocess
import sys

import anthropic
import pytest

from jumar import LLM, SamplingParams
from jumar.cli.main import main
from tests.support.lora import LORA
from tests.support.replicas import slowed
from tests.support.server import HELLO, Server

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
    def stream():
        settings = {"temperature": 0, "max_tokens": 200, "extra_body": {"ignore_eos": True}}
        chunks = server.client.completions.create(model="all", prompt="Hello", stream=True, **settings)
        return (chunk.choices[0].text for chunk in chunks)

    whole = "".join(stream())
    with slowed(server.engine):
        first = next(interrupted := stream())
        server.engine.kill()
    assert first + "".join(interrupted) == whole
    assert "answers to resume: 1" in server.log
    assert chat(server, "mlp") == expected["mlp"].outputs[0].text


@pytest.mark.heavy
def test_a_batch_file(tiny_model, paths, expected, tmp_path):
    names, (source, target) = ["mlp", "base"], (tmp_path / "in.jsonl", tmp_path / "out.jsonl")
    request, body = (
        {"method": "POST", "url": "/v1/chat/completions"},
        {"messages": HELLO, "temperature": 0, "max_tokens": 24},
    )
    source.write_text(
        "\n".join(json.dumps(request | {"custom_id": name, "body": body | {"model": name}}) for name in names)
    )
    flags = "--model", tiny_model, "-i", source, "-o", target, *SMALL, "--lora-modules", f"mlp={paths['mlp']}"
    subprocess.run([sys.executable, "-m", "jumar", "run-batch", *map(str, flags)], check=True)
    bodies = [json.loads(line)["response"]["body"] for line in target.read_bytes().splitlines()]
    assert [own["choices"][0]["message"]["content"] for own in bodies] == [
        expected[name].outputs[0].text for name in names
    ]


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
