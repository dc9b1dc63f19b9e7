"""A real `jumar serve` on a free loopback port, and ways to watch and hold it."""

import http.client
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import openai
import psutil
from prometheus_client.parser import text_string_to_metric_families

PATIENCE = 120
HELLO = [{"role": "user", "content": "Hello"}]


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return result


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def _is_engine(process):
    return not psutil.LINUX or re.search("libtorch|libjumar", Path(f"/proc/{process.pid}/maps").read_text())


def _refuse_constant(name):
    raise AssertionError(f"{name} is not JSON")


def strict_json(text):
    return json.loads(text, parse_constant=_refuse_constant)


class Reply(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    content: bytes

    def json(self):
        return strict_json(self.content)

    @property
    def error(self):
        error = self.json()["error"]
        assert set(error) == {"message", "type", "param", "code"}
        return error


class Server:
    def __init__(
        self,
        model,
        *flags,
        key=None,
        env=None,
        python=sys.executable,
        program=("-m", "jumar"),
        transport=None,
    ):
        """With a `transport` of httpx's, for TLS or a Unix socket, only the `openai` client reaches it."""
        self.key = key
        self._http = openai.DefaultHttpxClient(transport=transport) if transport else None
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name) / "log"
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("VLLM_")}
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [python, *program, "serve", str(model), "--port", "0", *map(str, flags)],
                stdout=log,
                stderr=log,
                env=inherited | {"JUMAR_LOGGING_LEVEL": "INFO"} | (env or {}),
            )

    def __enter__(self):
        try:
            eventually(lambda: "ready in" in self.log or self.process.poll() is not None)
            ready = re.search(r"ready in .* at (?:(https?://127\.0\.0\.1:(\d+))|unix:)", self.log)
            assert ready, self.log
        except BaseException:
            self.__exit__()
            raise
        self.url, self.port = ready[1] or "http://localhost", int(ready[2] or 0)
        self.client = openai.OpenAI(
            base_url=f"{self.url}/v1",
            api_key=self.key or "unused",
            max_retries=0,
            timeout=PATIENCE,
            http_client=self._http,
        )
        self.model = self.client.models.list().data[0].id
        self.engine = self.engines()[0]
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        self._folder.cleanup()

    @property
    def log(self):
        return self._log.read_text()

    def engines(self):
        """The replicas' processes, oldest first. The grammar checker is a child too, but loads no torch or kernels."""
        children = psutil.Process(self.process.pid).children()
        return sorted(filter(_is_engine, children), key=lambda child: (child.create_time(), child.pid))

    def complete(self, prompt="Hello", **fields):
        return self.client.completions.create(model=self.model, prompt=prompt, **_split(fields))

    def chat(self, messages=HELLO, **fields):
        return self.client.chat.completions.create(model=self.model, messages=messages, **_split(fields))

    def send(self, path, body=None, headers=None, receive_buffer=None):
        """Sends a request, and returns its connection with nothing read."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port)
        connection.sock = socket.socket()
        connection.sock.settimeout(PATIENCE)
        if receive_buffer:
            connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer)
        connection.sock.connect(("127.0.0.1", self.port))
        if headers is None:
            headers = {"Content-Type": "application/json", "Authorization": f"Bearer {self.key}"}
        content = json.dumps(body) if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, content, headers)
        return connection

    def request(self, path, body=None, headers=None):
        """For what the client has no method for, or would not send."""
        return reply_to(self.send(path, body, headers))

    def samples(self):
        families = text_string_to_metric_families(self.request("/metrics").content.decode())
        return [sample for family in families for sample in family.samples]

    def metric(self, name, **labels):
        values = [s.value for s in self.samples() if s.name == name and labels.items() <= s.labels.items()]
        assert values, f"there is no metric {name}"
        return sum(values)

    def wait_until_idle(self):
        gauges = ("vllm:num_requests_running", "vllm:num_requests_waiting", "vllm:kv_cache_usage_perc")
        eventually(lambda: not any(sample.value for sample in self.samples() if sample.name in gauges))

    @contextmanager
    def engine_frozen(self):
        self.engine.suspend()
        try:
            eventually(lambda: self.engine.status() == psutil.STATUS_STOPPED)
            yield
        finally:
            with suppress(psutil.NoSuchProcess):
                self.engine.resume()


def reply_to(connection):
    with closing(connection):
        response = connection.getresponse()
        return Reply(response.status, response.headers, response.read())


def events_of(reply):
    *lines, done = [line for line in reply.content.decode().splitlines() if line]
    assert done == "data: [DONE]"
    return [strict_json(line.removeprefix("data: ")) for line in lines]


def _split(fields):
    """The client has keywords only for OpenAI's fields, and it parses a stream only if it sees `stream`."""
    return {"stream": fields.pop("stream", False), "extra_body": fields}
