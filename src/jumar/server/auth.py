"""The API key, checked before routing and before any of the body is read."""

import hashlib
import hmac
import os
from collections.abc import Sequence

from starlette.types import ASGIApp, Receive, Scope, Send

from jumar.server.errors import ApiError

_OPEN_PATHS = ("/health", "/metrics")


class RequireApiKey:
    def __init__(self, app: ASGIApp, keys: Sequence[str]) -> None:
        self._app = app
        self._digests = [_digest(os.fsencode(key)) for key in keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] in _OPEN_PATHS or self._has_key(scope):
            return await self._app(scope, receive, send)
        message = "The API key is missing or wrong; send it as Authorization: Bearer KEY."
        refusal = ApiError(401, message, code="invalid_api_key", headers={"WWW-Authenticate": "Bearer"})
        return await refusal.response()(scope, receive, send)

    def _has_key(self, scope: Scope) -> bool:
        scheme, _, token = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
        offered = _digest(token)
        return scheme.lower() == b"bearer" and any(hmac.compare_digest(offered, d) for d in self._digests)


def _digest(key: bytes) -> bytes:
    """Digests have one length, so the time that a comparison takes says nothing of the key's."""
    return hashlib.sha256(key.strip()).digest()
