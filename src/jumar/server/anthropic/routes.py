"""POST /v1/messages and /v1/messages/count_tokens"""

import asyncio
import time
from functools import partial
from typing import Any

from fastapi import APIRouter, Response

from jumar.server.answers import AnswerResponse
from jumar.server.anthropic.errors import AnthropicErrorBody
from jumar.server.anthropic.reader import CountTokensBody, MessagesBody, read
from jumar.server.anthropic.writer import MessageWriter
from jumar.server.auth import Tenant
from jumar.server.bodies import JsonResponse, StrictRoute
from jumar.server.chat import check_chat, count_tokens
from jumar.server.fields import COUNT_TOKENS, MESSAGES
from jumar.server.served import Served

_ERRORS: dict[int | str, Any] = {status: {"model": AnthropicErrorBody} for status in ("4XX", "503")}

router = APIRouter(route_class=StrictRoute, responses=_ERRORS)
counting = APIRouter(route_class=StrictRoute, responses=_ERRORS)


@router.post(MESSAGES)
async def create_message(body: MessagesBody, served: Served, tenant: Tenant) -> Response:
    """Answer a conversation in Anthropic's form."""
    arrived = time.monotonic()
    body.check_early(served)
    chat = await asyncio.to_thread(read, body, served.options, tenant)
    checked = await served.readers.run(chat.messages, partial(check_chat, served, chat))
    return AnswerResponse(served, chat.answer, [checked], MessageWriter(served, body, checked), arrived)


@counting.post(COUNT_TOKENS)
async def count_message_tokens(body: CountTokensBody, served: Served, tenant: Tenant) -> Response:
    """The length of the prompt that /v1/messages would make, even if it exceeds the context."""
    served.check_name(body.model)
    chat = await asyncio.to_thread(read, body, served.options, tenant)
    count = await served.readers.run(chat.messages, partial(count_tokens, served, chat))
    return JsonResponse({"input_tokens": count})
