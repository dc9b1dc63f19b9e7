"""The API key, checked before routing and before any of the body is read."""

import hashlib
import hmac
import os
from collections.abc import Sequence
from typing import Annotated

from fastapi import Depends, Request
from starlette.types import ASGIApp, Receive, Scope, Send

from jumar.server.bodies import error_response
from jumar.server.errors import ApiError
from jumar.server.exchanges import exchange_of

_OPEN_ROUTES = ("/health", "/ping", "/metrics")
_TENANT = "jumar.tenant"


class RequireApiKey:
    def __init__(self, app: ASGIApp, keys: Sequence[str]) -> None:
        self._app = app
        self._digests = [_digest(os.fsencode(key)) for key in keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = exchange_of(scope)
        if exchange.route in _OPEN_ROUTES:
            return await self._app(scope, receive, send)
        if (index := self._key_index(scope)) is not None:
            scope[_TENANT] = index
            return await self._app(scope, receive, send)
        message = "The API key is missing or wrong; send it as Authorization: Bearer KEY."
        refusal = ApiError(401, message, code="invalid_api_key", headers={"WWW-Authenticate": "Bearer"})
        exchange.note_failure(refusal)
        return await error_response(refusal)(scope, receive, send)

    def _key_index(self, scope: Scope) -> int | None:
        scheme, _, token = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
        offered = _digest(token)
        matches = [hmac.compare_digest(offered, digest) for digest in self._digests]
        return matches.index(True) if scheme.lower() == b"bearer" and any(matches) else None


async def _tenant(request: Request) -> int:
    return request.scope.get(_TENANT, 0)


Tenant = Annotated[int, Depends(_tenant)]
"""The index of the request's API key. Tenants share nothing that is cached."""


def _digest(key: bytes) -> bytes:
    """Hash a key, so that the time of a comparison says nothing of its length."""
    return hashlib.sha256(key.strip()).digest()
