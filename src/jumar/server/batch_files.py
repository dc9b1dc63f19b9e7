"""The files of `jumar run-batch`, in OpenAI's JSONL format: a request on each line, and a record for each, in order.

A record's id is a hash of its request and the model's name. So the output says how far a run got, and whose it is.
"""

import codecs
import fcntl
import hashlib
import json
import os
import shutil
import sqlite3
import stat
import tempfile
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from itertools import count, islice
from typing import IO, Any

from jumar.config.declarations import brief
from jumar.errors import ConfigError, RequestError
from jumar.logs import log

_KEYS = ("custom_id", "method", "url", "body")
_ENVELOPE_BYTES = 2**16  # of a line, besides its body
_ID_START = b'{"id":"batch_req_'
_REQUEST_DIGITS, _MODEL_DIGITS = 24, 8


@dataclass(slots=True)
class Line:
    """One request of the input, or what is wrong with it."""

    number: int
    digest: str
    custom_id: str | None = None
    url: str = ""
    body: bytes = b""
    problem: RequestError | None = None


class BatchFiles:
    """Checks the output against the input, and then adds the records that it lacks."""

    def __init__(self, source: IO[bytes], sink: IO[bytes], model: str, max_body_bytes: int) -> None:
        self._source = source
        self._sink = sink
        self._model = _hash(model)[:_MODEL_DIGITS]
        self._max_body_bytes = max_body_bytes
        self._has_warned = False
        self.total = self.done = self.failed = 0

    def survey(self, input_name: str) -> None:
        """Count the requests and the records, and repair a last record that was cut off. Raises `ConfigError`."""
        self.total = sum(1 for _ in self._raw_lines())
        with closing(self._lines()) as lines:
            first = next(lines, None)
            if first and first.problem and all(line.problem for line in lines):
                raise ConfigError(
                    f"{input_name} has no request that can run. Line {first.number}: {first.problem} Each line "
                    f"must be a JSON object in UTF-8, with {', '.join(_KEYS)}."
                )
        if self._sink.readable():
            self._find_records(input_name)

    def unanswered(self) -> Generator[Line, None, None]:
        with closing(self._lines()) as lines:
            yield from islice(lines, self.done, None)

    def record(self, line: Line, status: int, body: bytes) -> bytes:
        """The output's line for a response, whose JSON is copied as it is."""
        error = None
        if status >= 400:
            error = json.loads(body)["error"] | {"line": line.number}
        return (
            b'%s","custom_id":%s,"response":{"status_code":%d,"request_id":"%s","body":%s},"error":%s}\n'
            % (
                self._head(line.digest),
                json.dumps(line.custom_id).encode(),
                status,
                line.digest.encode(),
                body or b"null",
                json.dumps(error).encode(),
            )
        )

    def append(self, record: bytes) -> None:
        self._sink.write(record)
        self._sink.flush()
        self.done += 1
        self.failed += not record.endswith(b'"error":null}\n')

    def _head(self, digest: str) -> bytes:
        return _ID_START + (digest + self._model).encode()

    def _find_records(self, input_name: str) -> None:
        sink = self._sink
        sink.seek(0)
        with closing(self._raw_lines()) as lines:
            while True:
                start, (number, digest, _) = sink.tell(), next(lines, (0, "", b""))
                expected = self._head(digest)
                # A machine that loses power may leave zeros for what it had not written.
                head = sink.readline(len(expected)).rstrip(b"\0")
                if not (expected.startswith(head) if number else not head):
                    raise self._foreign(head, expected, number, input_name)
                record = head + sink.readline()
                try:
                    self.failed += json.loads(record)["error"] is not None
                except (ValueError, KeyError):
                    if record.endswith(b"\n") or (head != expected and record.rstrip(b"\0") != head):
                        raise ConfigError(
                            f"Line {self.done + 1} of {sink.name} is damaged. Delete it and the lines after it, "
                            "or name another output."
                        ) from None
                    if sink.tell() > start:
                        sink.truncate(start)
                    return
                self.done += 1
                if not record.endswith(b"\n"):
                    sink.write(b"\n")
                    sink.flush()

    def _foreign(self, head: bytes, expected: bytes, number: int, input_name: str) -> ConfigError:
        name, remedy = self._sink.name, "It is left as it is; name another output, or delete it."
        if not head.startswith(_ID_START):
            return ConfigError(f"Line {self.done + 1} of {name} is not a record of run-batch. {remedy}")
        if not number:
            return ConfigError(f"{name} has more records than {input_name} has requests. {remedy}")
        if head.startswith(expected[:-_MODEL_DIGITS]):
            return ConfigError(
                f"{name} has the results of another model. If this is the same one, give the name in its records "
                f"as --served-model-name. {remedy}"
            )
        return ConfigError(
            f"Line {self.done + 1} of {name} does not answer line {number} of {input_name}: it is from another "
            f"input, or this one has changed. {remedy}"
        )

    def _raw_lines(self) -> Generator[tuple[int, str, bytes | None], None, None]:
        """The number, hash and text of each line that is not blank. One that is too long is never held: it has None."""
        source, limit = self._source, self._max_body_bytes + _ENVELOPE_BYTES
        source.seek(0)
        place = count()
        for number, piece in enumerate(iter(lambda: source.readline(limit), b""), 1):
            text: bytes | None = piece.removeprefix(codecs.BOM_UTF8).rstrip(b"\r\n")
            digest = hashlib.sha256(text or b"")
            while len(piece) == limit and not piece.endswith(b"\n") and (piece := source.readline(limit)):
                digest.update(piece.rstrip(b"\r\n"))
                text = None
            if text is None or text.strip():
                digest.update(b"\n%d" % next(place))
                yield number, digest.hexdigest()[:_REQUEST_DIGITS], text

    def _lines(self) -> Generator[Line, None, None]:
        # A database with no name is a temporary file, so the ids of a huge input take no memory.
        with closing(sqlite3.connect("")) as seen:
            seen.execute("create table ids (id text primary key, line integer) without rowid")
            for number, digest, text in self._raw_lines():
                line = Line(number, digest)
                try:
                    self._read(line, text, seen)
                except RequestError as problem:
                    line.problem = problem.with_traceback(None)
                yield line

    def _read(self, line: Line, text: bytes | None, seen: sqlite3.Connection) -> None:
        if text is None:
            raise RequestError(f"The line is longer than {self._max_body_bytes} bytes (--max-body-bytes).")
        request = _parse(text)
        if not isinstance(custom_id := request.get("custom_id"), str):
            raise RequestError(f"custom_id must be a string, got {brief(custom_id)}.", "custom_id")
        key = _hash(custom_id)
        if not seen.execute("insert or ignore into ids values (?, ?)", (key, line.number)).rowcount:
            (first,) = seen.execute("select line from ids where id = ?", (key,)).fetchone()
            # Its record has no custom_id, or it would take the first one's place in a reader's dict.
            raise RequestError(f"custom_id {brief(custom_id)} is already that of line {first}.", "custom_id")
        line.custom_id = custom_id
        method, url, body = request.get("method", "POST"), request.get("url"), request.get("body")
        if str(method).upper() != "POST":
            raise RequestError(f"method must be POST, got {brief(method)}.", "method")
        if not (isinstance(url, str) and url.startswith("/")):
            raise RequestError(f"url must be a path such as /v1/chat/completions, got {brief(url)}.", "url")
        if not isinstance(body, dict):
            raise RequestError(f"body must be an object, got {brief(body)}.", "body")
        if body.get("stream") not in (None, False):
            raise RequestError("A batch cannot stream; leave out stream.", "stream")
        if not self._has_warned and (others := [name for name in request if name not in _KEYS]):
            self._has_warned = True
            log.warning(
                "keys beside body have no effect, such as %s on line %d", brief(others[0]), line.number
            )
        compact = json.dumps(body, ensure_ascii=False, separators=(",", ":"))
        line.url, line.body = url, compact.encode(errors="backslashreplace")


@contextmanager
def open_batch(input_name: str, output_name: str, model: str, max_body_bytes: int) -> Iterator[BatchFiles]:
    """Opens and surveys both files. The output is locked against other runs for as long as the block lasts."""
    for name in (input_name, output_name):
        if name.startswith(("http://", "https://")):
            raise ConfigError("run-batch reads and writes local files; download or upload them yourself")
    with ExitStack() as stack:
        source: IO[bytes] = stack.enter_context(open(os.path.expanduser(input_name), "rb"))
        path = os.path.expanduser(output_name)
        is_file = not os.path.exists(path) or stat.S_ISREG(
            os.stat(path).st_mode
        )  # a pipe has nothing to resume
        sink = stack.enter_context(open(path, "a+b" if is_file else "ab"))
        if is_file:
            if os.path.sameopenfile(source.fileno(), sink.fileno()):
                raise ConfigError(f"{output_name} is the input itself; name another output")
            try:
                fcntl.flock(sink, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise ConfigError(f"another run is writing {output_name}; wait for it to end") from None
        if not source.seekable():  # it is read more than once
            piped, source = source, stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(piped, source)
        files = BatchFiles(source, sink, model, max_body_bytes)
        files.survey(input_name)
        yield files
        if is_file:
            os.fsync(sink.fileno())


def _parse(text: bytes) -> dict[str, Any]:
    try:
        request = json.loads(text.decode())
    except json.JSONDecodeError as error:
        cause = f"The line is not valid JSON: {error.msg.removesuffix(' at')} at column {error.colno}."
    except UnicodeDecodeError as error:
        cause = f"The line is not UTF-8, from byte {error.start + 1} on."
    except (ValueError, RecursionError):
        cause = "The line has a number that is too long, or is nested too deeply."
    else:
        if isinstance(request, dict):
            return request
        cause = f"The line must be a JSON object, got {brief(request)}."
    raise RequestError(cause)


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()
