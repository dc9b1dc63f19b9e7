"""Reads requests' JSON, which must be bounded and finite, and writes responses' JSON, whole or in pieces."""

import asyncio
import json
import math
from collections.abc import Callable, Coroutine, Iterable, Iterator
from itertools import chain
from typing import Any

import numpy as np
from fastapi import Request, Response
from fastapi.routing import APIRoute
from pydantic_core import from_json
from starlette.types import Send

from jumar.server.errors import ApiError

Json = dict[str, Any]

PIECE_BYTES = 2**15
"""How much of a response is written before other clients get a turn: a few milliseconds of work on logprobs."""
MAX_NESTING = 64
MAX_KEYS = 300_000
"""In a body. They cost the parser most, but `logit_bias` may have one for each token."""
MAX_VALUES = 2**19
"""Objects, arrays and strings in a body, and values in a field. JSON's readers and writers hold the GIL."""
MAX_TOKEN_IDS = 2**22
"""Values in a body, whose `_TOKEN_FIELDS` may hold that many."""
_TOKEN_FIELDS = ("prompt", "input", "tokens")
_USUAL_BYTES = 2**24  # these limits grow with each further multiple of this in --max-body-bytes
# A smaller body is checked in less time than it takes to hand it to a thread.
_LARGE_BYTES = 2**14
_LONGEST_NAME = 64

_ENCODER = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":"), check_circular=False)
# JSON leaves these as they are, but clients that read events with `splitlines` would break the line there.
_LINE_BREAKS = {character.encode(): b"\\u%04x" % ord(character) for character in "\x85\u2028\u2029"}


class StrictRoute(APIRoute):
    """Has FastAPI read bodies through `_StrictRequest`."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handle_strictly(request: Request) -> Response:
            return await handle(_StrictRequest(request.scope, request.receive))

        return handle_strictly


class _StrictRequest(Request):
    _content: bytes | None = None

    async def body(self) -> bytes:
        if self._content is None:
            self._check_size(int(self.headers.get("content-length", 0)))
            seconds = self.app.state.served.options.read_timeout
            try:
                self._content = await asyncio.wait_for(self._read(), seconds)
            except asyncio.TimeoutError:
                message = f"The body did not arrive within {seconds:g} s (--read-timeout)."
                raise ApiError(408, message, headers={"Connection": "close"}) from None
        return self._content

    async def _read(self) -> bytes:
        content = bytearray()
        async for chunk in self.stream():
            content += chunk
            self._check_size(len(content))
        return bytes(content)

    async def json(self) -> Any:
        content = await self.body()
        allowance = math.ceil(self.app.state.served.options.max_body_bytes / _USUAL_BYTES)
        if len(content) < _LARGE_BYTES:
            return _parse(content, allowance)
        return await asyncio.to_thread(_parse, content, allowance)

    def _check_size(self, size: int) -> None:
        limit = self.app.state.served.options.max_body_bytes
        if size > limit:
            raise ApiError(413, f"The body is larger than {limit} bytes (--max-body-bytes).")


def _check_counts(content: bytes, allowance: int) -> None:
    """Counts what a body holds by its punctuation outside strings, before any of it is made."""
    if len(content) <= min(MAX_KEYS, MAX_VALUES):
        return
    text = np.frombuffer(content.replace(b"\\\\", b"").replace(b'\\"', b""), np.uint8)
    quotes = text == ord('"')
    outside = ~np.logical_xor.accumulate(quotes)
    objects, arrays, keys, commas = (np.count_nonzero((text == mark) & outside) for mark in b"{[:,")
    if objects + arrays + np.count_nonzero(quotes) // 2 > (limit := MAX_VALUES * allowance):
        raise ApiError(413, f"The body holds more than {limit} objects, arrays and strings; send less.")
    if keys > (limit := MAX_KEYS * allowance):
        raise ApiError(413, f"The body holds more than {limit} keys; send less.")
    if commas > (limit := MAX_TOKEN_IDS * allowance):
        raise ApiError(413, f"The body holds more than {limit} values; send less.")


def _parse(content: bytes, allowance: int) -> Any:
    _check_counts(content, allowance)
    try:
        # Infinities get through here, as 1e999 would anyway, so that the error can name their field.
        body = from_json(content.removeprefix(b"\xef\xbb\xbf"), allow_inf_nan=True, cache_strings=False)
    except ValueError as error:
        raise ApiError(400, f"The body is not valid JSON: {error}.") from None
    if isinstance(body, dict):
        for name, value in body.items():
            limit = MAX_TOKEN_IDS if name in _TOKEN_FIELDS else MAX_VALUES
            _check_value(value, name[:_LONGEST_NAME], limit * allowance)
    return body


def _check_value(value: Any, field: str, limit: int) -> None:
    level, count = [value], 0
    for _ in range(MAX_NESTING):
        below = []
        for item in level:
            if type(item) is int:  # the bulk of a long prompt
                continue
            if isinstance(item, list):
                below += item
            elif isinstance(item, dict):
                below += item.values()
            elif isinstance(item, float) and not math.isfinite(item):
                raise ApiError(400, f"{field} holds {item}, but JSON has only finite numbers", field)
        if not (level := below):
            return
        if (count := count + len(level)) > limit:
            raise ApiError(413, f"{field} holds more than {limit} values; send less", field)
    raise ApiError(400, f"{field} is nested more than {MAX_NESTING} levels deep", field)


def encode(content: Any) -> bytes:
    return _utf8(_ENCODER.encode(content))


def encode_lazily(content: Any) -> Iterator[bytes]:
    """The same JSON in fragments. An iterator in `content` is an array, whose items are made as they are needed."""
    if not isinstance(content, Iterator):
        try:
            yield encode(content)
            return
        except TypeError:  # it holds an iterator
            if not isinstance(content, dict | list):
                raise
    is_object = isinstance(content, dict)
    yield b"{" if is_object else b"["
    for index, item in enumerate(content):
        yield (b"," if index else b"") + (encode(item) + b":" if is_object else b"")
        yield from encode_lazily(content[item] if is_object else item)
    yield b"}" if is_object else b"]"


def event(content: Json, named: bool = False) -> Iterator[bytes]:
    """A server-sent event, in fragments. It may be `named` after its member `type`."""
    yield b"event: %b\ndata: " % content["type"].encode() if named else b"data: "
    for fragment in encode_lazily(content):
        if not fragment.isascii():
            for line_break, escaped in _LINE_BREAKS.items():
                fragment = fragment.replace(line_break, escaped)
        yield fragment
    yield b"\n\n"


async def send_pieces(send: Send, fragments: Iterable[bytes], has_left: Callable[[], bool]) -> None:
    """Sends part of a body. Only one piece is in memory at a time, and none is made once the client has left."""
    for piece in _pieces(fragments):
        # This waits only while the client's buffers are full.
        await send({"type": "http.response.body", "body": piece, "more_body": True})
        if len(piece) >= PIECE_BYTES:
            await asyncio.sleep(0)
        if has_left():
            return


async def send_json(send: Send, fragments: Iterable[bytes], has_left: Callable[[], bool]) -> None:
    """Sends a whole response: with its length if it is less than a piece, and otherwise chunked."""
    pieces = _pieces(fragments)
    body = next(pieces)
    is_whole = len(body) < PIECE_BYTES
    length = [(b"content-length", b"%d" % len(body))] if is_whole else []
    headers = [(b"content-type", b"application/json"), *length]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    if not is_whole:
        await send_pieces(send, chain([body], pieces), has_left)
    await send({"type": "http.response.body", "body": body if is_whole else b""})


def _pieces(fragments: Iterable[bytes]) -> Iterator[bytes]:
    piece = bytearray()
    for fragment in fragments:
        piece += fragment
        if len(piece) >= PIECE_BYTES:
            yield bytes(piece)
            piece.clear()
    if piece:
        yield bytes(piece)


def _utf8(text: str) -> bytes:
    # Python's escape for a lone surrogate is also JSON's.
    return text.encode(errors="backslashreplace")


class JsonResponse(Response):
    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        return encode(content)
