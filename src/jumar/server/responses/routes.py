"""POST /v1/responses, and GET or DELETE of a stored response."""

import asyncio
import time
from functools import partial
from typing import Annotated

from fastapi import APIRouter, Depends, Request, Response

from jumar.config.declarations import brief
from jumar.server.answers import AnswerResponse
from jumar.server.auth import Tenant
from jumar.server.bodies import JsonResponse, StrictRoute
from jumar.server.chat import check_chat
from jumar.server.errors import ApiError
from jumar.server.fields import RESPONSES
from jumar.server.responses.history import NOT_STORED, History
from jumar.server.responses.reader import ResponsesBody, read
from jumar.server.responses.store import ResponseStore
from jumar.server.responses.tools import Toolbox
from jumar.server.responses.writer import ResponseWriter
from jumar.server.served import Served

router = APIRouter(route_class=StrictRoute)
stored = APIRouter()


async def _store(request: Request) -> ResponseStore:
    return request.app.state.response_store


Store = Annotated[ResponseStore, Depends(_store)]


@router.post(RESPONSES)
async def create_response(body: ResponsesBody, served: Served, tenant: Tenant, store: Store) -> Response:
    """Answer a list of items, which may continue a stored response."""
    arrived = time.monotonic()
    body.check_early(served)
    history = History(store, tenant, body.previous_response_id or None, served.options.max_body_bytes)
    toolbox = Toolbox()
    chat = await asyncio.to_thread(read, body, served.options, tenant, history, toolbox)
    checked = await served.readers.run(chat.messages, partial(check_chat, served, chat))
    writer = ResponseWriter(served, body, checked, history, toolbox)
    return AnswerResponse(served, chat.answer, [checked], writer, arrived)


@stored.get(RESPONSES + "/{response_id}")
async def retrieve_response(response_id: str, tenant: Tenant, store: Store, stream: bool = False) -> Response:
    """A finished response, as it was sent."""
    if stream:
        raise ApiError(400, "a stored response cannot be streamed; leave stream out", "stream")
    if not (entry := store.get(tenant, response_id)):
        raise _unknown(response_id)
    return Response(entry.body, media_type="application/json")


@stored.delete(RESPONSES + "/{response_id}")
async def delete_response(response_id: str, tenant: Tenant, store: Store) -> Response:
    """Forget a response. Those that follow it can no longer be continued."""
    if not store.delete(tenant, response_id):
        raise _unknown(response_id)
    return JsonResponse({"id": response_id, "object": "response.deleted", "deleted": True})


def _unknown(response_id: str) -> ApiError:
    message = f"The response {brief(response_id)} is unknown: {NOT_STORED}."
    return ApiError(404, message, code="response_not_found")
