"""`jumar run-batch`. Most tests put an echo in the server's place, and the last ones run the command."""

import asyncio
import json
import os
import signal
import subprocess
import sys
import tracemalloc
from functools import partial

import pytest
from openai.types import Completion, CreateEmbeddingResponse
from openai.types.chat import ChatCompletion
from tqdm import tqdm

from jumar import LLM, ConfigError, EngineError, SamplingParams
from jumar.cli.main import main
from jumar.server import batch
from jumar.server.batch import BatchRunner
from jumar.server.batch_files import open_batch
from tests.support.server import HELLO, PATIENCE, eventually

LIMIT = 2**16


def request(custom_id, url="/v1/completions", **body):
    line = {"custom_id": custom_id, "method": "POST", "url": url, "body": body}
    return json.dumps(line, ensure_ascii=False).encode() + b"\n"


def records(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


async def echo(body):
    return 200, body


@pytest.fixture
def source(tmp_path):
    path = tmp_path / "in.jsonl"
    path.write_bytes(b"".join(request(f"r{index}", prompt=f"é\u2028{index}") for index in range(3)))
    return path


@pytest.fixture
def sink(tmp_path):
    return tmp_path / "out.jsonl"


@pytest.fixture
def run(source, sink):
    def run(respond=echo, model="m", max_inflight=4, output=sink):
        """Returns the bodies that were sent."""
        sent = []

        async def app(scope, receive, send):
            sent.append(json.loads((await receive())["body"]))
            status, body = await respond(sent[-1])
            await send({"status": status})
            await send({"body": json.dumps(body).encode()})

        with open_batch(str(source), str(output), model, LIMIT) as files:
            asyncio.run(BatchRunner(app, files, max_inflight, tqdm(disable=True)).run())
        return sent

    return run


@pytest.mark.parametrize(
    ("line", "custom_id", "message"),
    [
        (b'{"custom_id": "x", "url"\n', None, "not valid JSON"),
        (b"[1]\n", None, "must be a JSON object"),
        (b"[" * 10**5 + b"\n", None, "nested too deeply"),
        (request("x", prompt="é").decode().encode("latin-1"), None, "not UTF-8"),
        (request(7), None, "custom_id must be a string"),
        (request("first"), None, "already that of line 1"),
        (request("x", prompt="a" * 5 * LIMIT), None, "--max-body-bytes"),
        (request("x").replace(b"POST", b"GET"), "x", "method must be POST"),
        (request("x", url=None), "x", "url must be a path"),
        (request("x").replace(b"{}", b'"a"'), "x", "body must be an object"),
        (request("x", stream=True), "x", "cannot stream"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_line_gets_a_record_and_stops_nothing(run, source, sink, line, custom_id, message):
    source.write_bytes(request("first") + b"\n" + line + request("last"))
    assert len(run()) == 2
    first, bad, last = records(sink)
    assert (first["error"], last["error"], last["custom_id"]) == (None, None, "last")
    assert (bad["custom_id"], bad["response"]["status_code"], bad["error"]["line"]) == (custom_id, 400, 3)
    assert message in bad["error"]["message"]
    assert run() == []


def test_a_file_that_windows_has_saved_is_the_same_input(run, source, sink):
    run()
    whole = sink.read_bytes()
    source.write_bytes(b"\xef\xbb\xbf" + source.read_bytes().replace(b"\n", b"\r\n \r\n").rstrip())
    assert run() == []
    sink.unlink()
    run()
    assert sink.read_bytes() == whole


@pytest.mark.parametrize("padding", [b"", b"\0" * 100])
def test_an_output_that_is_cut_anywhere_resumes(run, sink, padding, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    run()
    whole = sink.read_bytes()
    for cut in range(whole.index(b"\n") - 2, len(whole) + 1):
        sink.write_bytes(whole[:cut] + padding)
        assert len(run()) == 3 - whole[: cut + (not padding)].count(b"\n"), cut
        assert sink.read_bytes() == whole


def test_requests_that_are_added_later_run_alone(run, source, sink):
    run()
    source.write_bytes(source.read_bytes() + request("new", prompt="a") + request("r0"))
    assert run() == [{"prompt": "a"}]
    assert "already that of line 1" in records(sink)[-1]["error"]["message"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda given, got: (given.replace(b'1"}', b'9"}'), got), "Line 2 of .* does not answer line 2"),
        (lambda given, got: (given.splitlines()[0], got), "more records"),
        (lambda given, got: (given, b"my notes"), "not a record"),
        (lambda given, got: (given, given), "not a record"),
        (lambda given, got: (given, b"\0" * 100 + b"an archive"), "damaged"),
        (lambda given, got: (given, got.replace(b"null}", b"", 1)), "Line 1 of .* is damaged"),
        (lambda given, got: (given.decode().encode("utf-16"), got), "no request that can run.*UTF-8"),
    ],
)
def test_an_output_that_does_not_fit_is_left_alone(run, source, sink, change, message):
    run()
    given, got = change(source.read_bytes(), sink.read_bytes())
    source.write_bytes(given)
    sink.write_bytes(got)
    with pytest.raises(ConfigError, match=message):
        run()
    assert sink.read_bytes() == got


def test_so_is_that_of_another_model_or_run_and_the_input(run, source, sink, tmp_path):
    run()
    before = source.read_bytes(), sink.read_bytes()
    with pytest.raises(ConfigError, match="another model"):
        run(model="other")
    with open_batch(str(source), str(sink), "m", LIMIT), pytest.raises(ConfigError, match="another run"):
        run()
    os.link(source, tmp_path / "link")
    with pytest.raises(ConfigError, match="the input itself"):
        run(output=tmp_path / "link")
    assert (source.read_bytes(), sink.read_bytes()) == before


def test_a_full_queue_and_a_lost_engine_are_not_results(run, sink):
    statuses = {"0": [429, 429, 200], "1": [503], "2": [200]}

    async def respond(body):
        return statuses[body["prompt"][-1]].pop(0), {"error": {"message": "It is gone."}}

    with pytest.raises(EngineError, match="It is gone"):
        run(respond)
    assert len(run()) == 2
    assert [record["response"]["status_code"] for record in records(sink)] == [200] * 3


@pytest.mark.parametrize(("size", "most"), [(1, 4 * batch.WINDOW_FACTOR), (10_000, 14)])
def test_only_so_much_runs_behind_a_slow_request(run, source, sink, monkeypatch, size, most):
    monkeypatch.setattr(batch, "WINDOW_BYTES", 100_000)
    source.write_bytes(b"".join(request(str(index), index=index) for index in range(200)))
    started, behind = [], []

    async def respond(body):
        started.append(body)
        if body["index"] == 0:
            for _ in range(1000):
                await asyncio.sleep(0)
            behind.append(len(started))
        return 200, "a" * size

    run(respond)
    assert 4 < behind[0] <= most
    assert [record["custom_id"] for record in records(sink)] == [str(index) for index in range(200)]


def test_a_huge_line_is_never_held(run, source):
    source.write_bytes(request("a") + request("b", prompt="a" * 2**25))
    tracemalloc.start()
    try:
        run()
        assert tracemalloc.get_traced_memory()[1] < 2**22
    finally:
        tracemalloc.stop()


def test_files_are_checked_before_the_model(source, sink, capsys):
    for given, output, message in [
        (source.with_name("absent"), sink, "absent: No such file"),
        (source, sink / "x", "No such file"),
        (source, source.parent, "Is a directory"),
        (source, source, "the input itself"),
    ]:
        assert main(["run-batch", "-i", str(given), "-o", str(output), "--model", "./no-model"]) == 1
        assert message in capsys.readouterr().err


def command(model, source, sink, *flags):
    return [sys.executable, "-m", "jumar", "run-batch", "-i", source, "-o", sink, "--model", model, *flags]


def test_the_command_gives_the_servers_responses(tiny_model, source, sink):
    greedy = {"temperature": 0, "max_tokens": 8}
    source.write_bytes(
        request("chat", "/v1/chat/completions", messages=HELLO, model="tiny", **greedy)
        + request("wrong", prompt="a", temperature=-1)
        + request("lost", "/v1/nothing")
        + request("response", "/v1/responses", input=HELLO, **greedy)
        + request("message", "/v1/messages", messages=HELLO, **greedy)
        + request("empty", "/v1/messages", messages=[])
        + b"".join(request(str(index), prompt=["Hello"] * 3, **greedy) for index in range(20))
    )
    flags = "--served-model-name", "tiny", "--max-num-queued-reqs", "4"
    environment = os.environ | {"VLLM_API_KEY": "for the server"}
    words = command(tiny_model, source, sink, *flags)
    done = subprocess.run(words, capture_output=True, text=True, timeout=PATIENCE, env=environment)
    assert done.returncode == 0 and "26/26" in done.stderr and "errors among them: 3" in done.stderr, (
        done.stderr
    )
    chat, wrong, lost, response, message, empty, *rest = records(sink)
    with LLM(tiny_model) as llm:
        (said,) = llm.chat(HELLO, SamplingParams(**greedy), use_tqdm=False)[0].outputs
        (continued,) = llm.generate("Hello", SamplingParams(**greedy), use_tqdm=False)[0].outputs
    assert ChatCompletion.model_validate(chat["response"]["body"]).choices[0].message.content == said.text
    assert (wrong["error"]["param"], lost["response"]["status_code"]) == ("temperature", 404)
    assert response["response"]["body"]["output"][0]["content"][0]["text"] == said.text
    assert message["response"]["body"]["content"][0]["text"] == said.text
    assert "at least one message" in empty["error"]["message"]
    bodies = [Completion.model_validate(record["response"]["body"]) for record in rest]
    assert [choice.text for body in bodies for choice in body.choices] == [continued.text] * 60
    assert len({record["id"] for record in rest}) == 20


@pytest.mark.heavy
def test_a_run_that_is_stopped_again_and_again_ends_whole(tiny_model, source, sink):
    settings = {"prompt": "Hello", "max_tokens": 500, "ignore_eos": True}
    source.write_bytes(b"".join(request(str(seed), seed=seed, **settings) for seed in range(40)))
    words, kept = command(tiny_model, source, sink, "--max-inflight", "4"), b""
    heed_sigint = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a shell's background jobs ignore it
    for sent, status in [(signal.SIGKILL, -9), (signal.SIGTERM, 143), (signal.SIGINT, 130)]:
        with subprocess.Popen(words, stderr=subprocess.PIPE, text=True, preexec_fn=heed_sigint) as process:
            eventually(lambda: sink.exists() and sink.read_bytes().count(b"\n") > kept.count(b"\n"))  # noqa: B023
            process.send_signal(sent)
            assert "Traceback" not in process.communicate(timeout=PATIENCE)[1]
        assert process.returncode == status and sink.read_bytes().startswith(kept)
        kept = sink.read_bytes().rpartition(b"\n")[0] + b"\n"
    subprocess.run(words, check=True, timeout=5 * PATIENCE)
    assert sink.read_bytes().startswith(kept)
    assert [(own["custom_id"], own["error"]) for own in records(sink)] == [(str(i), None) for i in range(40)]


@pytest.mark.heavy
def test_embeddings_from_a_pipe_to_a_pipe(tiny_model):
    words = command(tiny_model, "/dev/stdin", "/dev/stdout", "--task", "embed")
    given = request("a", "/v1/embeddings", input=["a", "b"])
    done = subprocess.run(words, input=given, stdout=subprocess.PIPE, check=True, timeout=PATIENCE)
    assert len(CreateEmbeddingResponse.model_validate(json.loads(done.stdout)["response"]["body"]).data) == 2
