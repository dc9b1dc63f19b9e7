"""JSON on its way out: whole bodies and server-sent events."""

import json
from typing import Any

from starlette.responses import Response

Json = dict[str, Any]

_ENCODER = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":"), check_circular=False)
# JSON leaves these as they are, but clients that read events with `splitlines` would break the line there.
_LINE_BREAKS = {ord(character): f"\\u{ord(character):04x}" for character in "\x85\u2028\u2029"}


def encode(content: Any) -> bytes:
    return _utf8(_ENCODER.encode(content))


def event(content: Json) -> bytes:
    text = _ENCODER.encode(content)
    return b"data: %b\n\n" % _utf8(text if text.isascii() else text.translate(_LINE_BREAKS))


def _utf8(text: str) -> bytes:
    # Python's escape for a lone surrogate is also JSON's.
    return text.encode(errors="backslashreplace")


class JsonResponse(Response):
    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        return encode(content)
