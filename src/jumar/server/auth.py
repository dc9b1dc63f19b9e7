"""The API key, checked before routing and before any of the body is read."""

import hashlib
import hmac
import os
from collections.abc import Callable, Sequence
from typing import Annotated

from fastapi import Depends, Request
from starlette.types import ASGIApp, Receive, Scope, Send

from jumar.server.errors import ApiError
from jumar.server.exchanges import exchange_of

_OPEN_ROUTES = ("/health", "/ping", "/metrics")
_TENANT = "jumar.tenant"


class RequireApiKey:
    def __init__(
        self, app: ASGIApp, keys: Sequence[str], refuse: Callable[[Scope, ApiError], ASGIApp]
    ) -> None:
        self._app = app
        self._refuse = refuse
        self._digests = [_digest(os.fsencode(key)) for key in keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = exchange_of(scope)
        if exchange.route in _OPEN_ROUTES:
            return await self._app(scope, receive, send)
        if (index := self._key_index(scope)) is not None:
            scope[_TENANT] = index
            return await self._app(scope, receive, send)
        message = "The API key is missing or wrong; send it as Authorization: Bearer KEY, or as X-Api-Key."
        refusal = ApiError(401, message, code="invalid_api_key", headers={"WWW-Authenticate": "Bearer"})
        return await self._refuse(scope, refusal)(scope, receive, send)

    def _key_index(self, scope: Scope) -> int | None:
        """Anthropic's clients may send both headers, of which only one is meant for this server."""
        headers = dict(scope["headers"])
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        for key in (token if scheme.lower() == b"bearer" else b"", headers.get(b"x-api-key", b"")):
            offered = _digest(key)
            if any(matches := [hmac.compare_digest(offered, digest) for digest in self._digests]):
                return matches.index(True)
        return None


async def _tenant(request: Request) -> int:
    return request.scope.get(_TENANT, 0)


Tenant = Annotated[int, Depends(_tenant)]
"""The index of the request's API key. Tenants share nothing that is cached."""


def _digest(key: bytes) -> bytes:
    """Hash a key, so that the time of a comparison says nothing of its length."""
    return hashlib.sha256(key.strip()).digest()
