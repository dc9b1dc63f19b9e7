"""What an operator sees of a server, and the ways to reach it."""

import json
import re
import signal
import socket
import ssl
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import httpx2 as httpx
import openai
import pytest

from jumar import ConfigError
from jumar.cli.flags import keywords
from jumar.cli.main import parse
from jumar.cli.serve import SERVER_FLAGS
from jumar.config.server import ServerOptions
from jumar.server.listener import listen
from tests.support.server import HELLO, PATIENCE, Server, eventually, reply_to

COMPLETIONS = "/v1/completions"
ORIGIN = "https://app.example"
KEYED = {"Content-Type": "application/json", "Authorization": "Bearer sesame"}
# `jumar`, with its summaries in quick succession.
HASTY = (
    "-c",
    "import sys, jumar.cli.main as cli, jumar.server.metrics as m; m.SUMMARY_SECONDS = 0.05; sys.exit(cli.main())",
)
SUMMARY = r"prompt (\S+) tokens/s, output (\S+) tokens/s, (\d+) running, (\d+) waiting, KV cache \S+ used, prefix cache (\S+)% hits"  # noqa: E501


@pytest.fixture(scope="module")
def proxied(tiny_model):
    flags = [
        *("--api-key", "sesame", "--served-model-name", "org/tiny", "--root-path", "/llm/"),
        *("--allowed-origins", json.dumps([ORIGIN]), "--read-timeout", 1),
        *("--override-generation-config", '{"max_new_tokens": 20, "top_k": 1}'),
    ]
    with Server(tiny_model, *flags, key="sesame", program=HASTY) as server:
        yield server
        assert "Traceback" not in server.log and "sesame" not in server.log


def line_of(server, request_id):
    return eventually(lambda: re.search(rf"^jumar: (.* id={re.escape(request_id)} .*)$", server.log, re.M))[1]


def logged(server, reply):
    return line_of(server, reply.headers["x-request-id"])


def options(*flags):
    return ServerOptions(**keywords(parse(["serve", "model", *flags])[1], SERVER_FLAGS))


@pytest.mark.parametrize("stream", [False, True])
def test_a_requests_line_has_its_id_and_its_usage(server, stream):
    fields = {"prompt": "%" * 100, "n": 2, "max_tokens": 3, "ignore_eos": True}
    server.complete(**fields)
    if stream:
        *_, reply = server.complete(**fields, stream=True, stream_options={"include_usage": True})
    else:
        reply = server.complete(**fields)
    cached, request_id = reply.usage.prompt_tokens_details.cached_tokens, reply.id.removeprefix("cmpl-")
    usage = f"prompt_tokens=100 cached_tokens={cached} output_tokens=6"
    times = re.fullmatch(
        rf"POST {COMPLETIONS} 200 id={request_id} {usage} first_token=(\S+)s time=(\S+)s",
        line_of(server, request_id),
    )
    assert cached and float(times[1]) <= float(times[2])


def test_the_clients_id_is_taken_and_returned(server):
    def ask(**more):
        reply = server.client.chat.completions.create(
            model=server.model, messages=HELLO, max_tokens=1, **more
        )
        return reply.id, reply._request_id

    in_body = {"extra_body": {"request_id": "body"}}
    assert ask(extra_headers={"X-Request-Id": "mine"}, **in_body) == ("chatcmpl-mine", "mine")
    assert ask(**in_body) == ("chatcmpl-body", "body")
    for unusable in ("a b", "a" * 257):
        own, header = ask(extra_headers={"X-Request-Id": unusable})
        assert re.fullmatch("[0-9a-f]{32}", header) and own == f"chatcmpl-{header}"
    own, header = ask(extra_body={"request_id": "é\r\nSet-Cookie: a"})
    assert own == "chatcmpl-é\r\nSet-Cookie: a" and " 200 " in line_of(server, header)
    assert ask(extra_headers={"X-Request-Id": 'a"=%s'})[1] == 'a"=%s'
    line_of(server, r'"a\"=%s"')


def test_a_refusals_line_names_the_field_and_quotes_nothing(proxied):
    for path, body, headers, expected in [
        (COMPLETIONS, {"prompt": "a", "top_p": "private"}, KEYED, f"POST {COMPLETIONS} 400 field=top_p"),
        (COMPLETIONS, '{"a\\njumar: b": NaN}', KEYED, rf'POST {COMPLETIONS} 400 field="a\njumar: b"'),
        ("/v1/models/private", None, KEYED, "GET /v1/models/{name} 404 field=model code=model_not_found"),
        ("/private?key=sesame", None, KEYED, "GET other 404 code=unknown_route"),
        ("/version", None, {"Authorization": "Bearer private"}, "GET /version 401 code=invalid_api_key"),
    ]:
        line = logged(proxied, proxied.request(path, body, headers))
        assert re.sub(r" (id|time)=\S+", "", line) == expected
    assert "private" not in proxied.log


def test_probes_are_counted_but_not_logged_and_labels_are_bounded(proxied):
    for method, path in [("GET", "/ping"), ("POST", "/ping"), ("GET", "/health"), ("GET", "/metrics")]:
        assert httpx.request(method, proxied.url + path).status_code == 200
    for number in range(3):
        last = httpx.request("PROPFIND", f"{proxied.url}/{number}", headers=KEYED)
    logged(proxied, last)
    assert proxied.metric("http_requests_total", method="other", handler="other", status="404") == 3
    assert proxied.metric("http_requests_total", method="POST", handler="/ping", status="200") == 1
    assert not re.search("/ping|/health|/metrics", proxied.log)


def test_a_summary_comes_only_while_there_is_work_and_a_client_that_leaves_is_a_499(proxied):
    def summaries():
        return [tuple(map(float, found)) for found in re.findall(SUMMARY, proxied.log)]

    with proxied.engine_frozen():
        waiting = proxied.send(COMPLETIONS, {"prompt": "a", "n": 3}, KEYED | {"X-Request-Id": "leaves"})
        eventually(lambda: (0, 0, 0, 3, 0) in summaries())
        waiting.close()
        assert f"{COMPLETIONS} 499 id=leaves prompt_tokens=1 " in line_of(proxied, "leaves")
    for _ in range(2):
        proxied.complete("&" * 100, ignore_eos=True)
    eventually(lambda: all(any(row[column] for row in summaries()) for column in (0, 1, 4)))
    proxied.wait_until_idle()
    with socket.create_connection(("127.0.0.1", proxied.port), PATIENCE) as idle:
        count = len(summaries())
        assert idle.recv(1) == b""  # after the read timeout, which is twenty intervals
    assert len(summaries()) <= count + 1


@pytest.mark.parametrize(
    "flag",
    [
        "--disable-uvicorn-access-log",
        "--disable-log-requests",
        "--no-enable-log-requests",
        "--uvicorn-log-level=warning",
    ],
)
def test_each_of_vllms_flags_silences_requests(flag):
    assert options().logs_requests and not options(flag).logs_requests


def test_a_model_is_found_by_a_name_with_slashes(server, proxied):
    for own in (server, proxied):
        assert own.client.models.retrieve(own.model) == own.client.models.list().data[0]
    assert proxied.request("/v1/models/org/tiny").json()["id"] == "org/tiny"
    with pytest.raises(openai.NotFoundError, match="org/tiny"):
        proxied.client.models.retrieve("org")


def test_an_unknown_route_is_named_beside_those_that_exist(server):
    for path, status in [("/chat/completions", 404), (COMPLETIONS, 405)]:
        reply = server.request(path)
        message = reply.error["message"]
        assert reply.status == status and f"no route GET {path}." in message
        for known, methods in server.request("/openapi.json").json()["paths"].items():
            assert all(f"{method.upper()} {known}" in message for method in methods)
    assert reply.headers["allow"] == "POST"


def test_routes_answer_with_and_without_the_root_path_and_need_the_key_either_way(proxied):
    client = proxied.client.with_options(base_url=f"{proxied.url}/llm/v1")
    reply = client.completions.create(model=proxied.model, prompt="a")
    assert line_of(proxied, reply._request_id).startswith(f"POST {COMPLETIONS} 200")
    for root in ("", "/llm"):
        paths = ("/health", "/ping", "/version", "/v1/models/health", "/llm/llm/health")
        assert [proxied.request(root + path, headers={}).status for path in paths] == [
            200,
            200,
            401,
            401,
            401,
        ]
    assert proxied.request("/openapi.json").json()["servers"] == [{"url": "/llm"}]


def test_only_listed_origins_are_allowed_and_a_preflight_needs_no_key(server, proxied):
    def preflight(own, origin):
        asked = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
        reply = httpx.options(own.url + COMPLETIONS, headers={"Origin": origin, **asked})
        return reply.status_code, reply.headers.get("access-control-allow-origin")

    assert preflight(proxied, ORIGIN) == (200, ORIGIN)
    assert preflight(proxied, "https://other.example") == (400, None)
    assert preflight(server, ORIGIN) == (405, None)
    refused = httpx.post(proxied.url + COMPLETIONS, headers={"Origin": ORIGIN}, json={"prompt": "a"})
    assert (refused.status_code, refused.headers["access-control-allow-origin"]) == (401, ORIGIN)
    assert "X-Request-Id" in refused.headers["access-control-expose-headers"]


@pytest.mark.parametrize(
    ("start", "status"),
    [
        (b"Authorization: Bearer sesame\r\nX-Endless: ", None),
        (b"Authorization: Bearer sesame\r\nContent-Length: 1000000\r\n\r\n", b"408"),
        (b"Content-Length: 1000000\r\n\r\n", b"401"),
    ],
    ids=["headers", "body", "refused body"],
)
def test_a_request_that_trickles_in_is_cut_off(proxied, start, status):
    received = bytearray()

    def is_closed():
        with suppress(BlockingIOError):
            received.extend(data := connection.recv(4096))
            if not data:
                return True
        connection.send(b" ")
        return False

    with socket.create_connection(("127.0.0.1", proxied.port)) as connection, suppress(ConnectionError):
        connection.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: a\r\n" + start)
        connection.setblocking(False)
        eventually(is_closed)
    assert (received[9:12] or None) == status


def test_the_read_timeout_spares_a_slow_answer_and_a_connection_that_is_kept(proxied):
    def outlast_it():
        with socket.create_connection(("127.0.0.1", proxied.port), PATIENCE) as idle:
            assert idle.recv(1) == b""

    with proxied.engine_frozen():
        connection = proxied.send(COMPLETIONS, {"prompt": "a"})
        outlast_it()
    assert connection.getresponse().read()
    outlast_it()
    connection.request("GET", "/health")
    assert reply_to(connection).status == 200


def test_the_operators_generation_config_sets_defaults_and_caps_answers(proxied, server, guarded):
    def length(ask, **fields):
        return ask(ignore_eos=True, **fields).usage.completion_tokens

    assert proxied.complete().choices == server.complete(temperature=0).choices
    assert [length(proxied.complete, max_tokens=asked) for asked in (None, 5, 500)] == [16, 5, 20]
    assert [length(proxied.chat, max_completion_tokens=asked) for asked in (None, 5, 500)] == [20, 5, 20]
    assert proxied.request(COMPLETIONS, {"prompt": "a", "min_tokens": 21}).error["param"] == "min_tokens"
    assert length(guarded.chat, max_tokens=30) == 30  # the model's own 11 is only a default


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tls")
    command = "openssl req -x509 -newkey rsa:2048 -nodes -keyout key -out cert -subj /CN=test"
    names = ["-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run([*command.split(), *names], cwd=folder, check=True, capture_output=True)
    return str(folder / "cert"), str(folder / "key")


def test_tls_with_clients_certificates_and_a_silent_log(tiny_model, certificate):
    cert, key = certificate
    flags = "--ssl-certfile", cert, "--ssl-keyfile", key, "--ssl-ca-certs", cert, "--ssl-cert-reqs", 2
    quiet = "--disable-log-stats", "--disable-uvicorn-access-log", "--no-enable-request-id-headers"
    anonymous, known = (ssl.create_default_context(cafile=cert) for _ in range(2))
    known.load_cert_chain(cert, key)
    transport = httpx.HTTPTransport(verify=known)
    with Server(tiny_model, *flags, *quiet, program=HASTY, transport=transport) as server:
        log = server.log
        assert server.url.startswith("https://")
        chunks = list(server.chat(stream=True, max_tokens=500, ignore_eos=True))
        assert chunks[-1].choices[0].finish_reason == "length"
        for url in (server.url, server.url.replace("https", "http")):
            with pytest.raises(httpx.TransportError):
                httpx.get(f"{url}/health", verify=anonymous)
        assert server.complete()._request_id is None
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(PATIENCE) == 0
        assert server.log == log + "jumar: shutting down; answers in progress: 0\n"


def test_a_unix_socket_replaces_a_dead_servers_and_goes_with_its_own(tiny_model):
    with tempfile.TemporaryDirectory() as folder:  # pytest's are too long for a socket's address
        path = f"{folder}/socket"
        with socket.socket(socket.AF_UNIX) as dead:
            dead.bind(path)
        with Server(tiny_model, "--uds", path, transport=httpx.HTTPTransport(uds=path)) as server:
            with pytest.raises(ConfigError, match="in use"), listen(ServerOptions(uds=path)):
                pass
            assert server.complete(max_tokens=2, ignore_eos=True).usage.completion_tokens == 2
            server.process.send_signal(signal.SIGTERM)
            assert server.process.wait(PATIENCE) == 0 and not Path(path).exists()
        Path(path).write_text("mine")
        with pytest.raises(ConfigError, match="--uds"), listen(ServerOptions(uds=path)):
            pass
        assert Path(path).read_text() == "mine"


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ("--ssl-keyfile KEY", "needs ssl_certfile"),
        ("--ssl-certfile CERT", "--ssl-keyfile must be"),
        ("--ssl-certfile CERT --ssl-keyfile KEY --ssl-cert-reqs 2", "needs ssl_ca_certs"),
        ("--ssl-certfile CERT --ssl-keyfile KEY --ssl-ca-certs absent", "--ssl-ca-certs must be"),
        ("--ssl-certfile CERT --ssl-keyfile KEY --ssl-ciphers none", "--ssl-ciphers must be"),
        ("--allowed-origins https://app.example/", "no browser sends"),
        ("--allowed-origins [*]", "not valid JSON"),
    ],
)
def test_a_wrong_flag_is_refused_before_the_model_is_sought(certificate, flags, complaint):
    files = dict(zip(("CERT", "KEY"), certificate, strict=True))
    words = [files.get(word, word) for word in flags.split()]
    with pytest.raises(ConfigError, match=complaint), listen(options("--port", "0", *words)):
        pass


def test_a_log_that_nobody_reads_any_more_raises_nothing():
    code = "import os; r, w = os.pipe(); os.dup2(w, 2); os.close(r)"
    code += "; from jumar.logs import log; log.error('a'); print(1)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True).stdout == b"1\n"
