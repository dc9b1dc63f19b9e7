"""POST /v1/embeddings, /classify and /pooling"""

import asyncio
import base64
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import fields
from itertools import chain
from typing import Any, Literal

import numpy as np
from fastapi import APIRouter, Request, Response
from pydantic import SkipValidation
from pydantic_core import to_json
from starlette.types import Receive, Scope, Send

from jumar.config.pooling import PoolingParams
from jumar.errors import RequestError
from jumar.frontend.inputs import CheckedRequest
from jumar.frontend.outputs import OutputAssembler
from jumar.frontend.pooling import PoolingInputs
from jumar.server.auth import Tenant
from jumar.server.bodies import Json, StrictRoute, encode, send_json
from jumar.server.exchanges import exchange_of
from jumar.server.fields import CLASSIFY, EMBEDDINGS, POOLING
from jumar.server.openai.schemas import Message
from jumar.server.schemas import Body, RunFields, TemplateFields
from jumar.server.served import Served, ServedModel, fields_named
from jumar.steps import Adapter, Pooled

MAX_VALUES = 2**24
"""Numbers in one response: 2,048 embeddings of 8,192 values."""

_BYTE_ORDERS: dict[str, Literal["=", "<", ">"]] = {"native": "=", "little": "<", "big": ">"}

_BASE64_BYTES = 3 * 2**13  # parts of a multiple of three bytes need no padding

_Item = Callable[[Pooled], Iterator[bytes]]
"""Writes the members of one input's object."""

router = APIRouter(route_class=StrictRoute)


class PooledFields(Body, RunFields):
    """The fields of every route that pools, the scoring ones included."""

    truncate_prompt_tokens: int | None = None
    truncation_side: Literal["left", "right"] = "right"
    use_activation: bool | None = None
    activation: bool | None = None
    softmax: bool | None = None


class ClassifyBody(TemplateFields, PooledFields):
    route = CLASSIFY

    input: SkipValidation[str | list[str] | list[int] | list[list[int]] | None] = None
    messages: SkipValidation[list[Message] | None] = None
    add_generation_prompt: bool = False
    add_special_tokens: bool | None = None
    task: str | None = None
    prompt_name: str | None = None
    step_tag_id: int | None = None
    returned_token_ids: SkipValidation[list[int] | None] = None


class EmbeddingBody(ClassifyBody):
    route = EMBEDDINGS

    dimensions: int | None = None
    normalize: bool | None = None
    encoding_format: Literal["float", "base64"] = "float"
    embed_dtype: Literal["float32", "float16"] = "float32"
    endianness: Literal["native", "little", "big"] = "native"


class PoolingBody(EmbeddingBody):
    route = POOLING


@router.post("/v1/embeddings")
async def create_embeddings(
    body: EmbeddingBody, served: Served, tenant: Tenant, request: Request
) -> Response:
    """One vector for each input."""

    def item(values: Pooled) -> Iterator[bytes]:
        return chain([b'"object":"embedding","embedding":'], _encoded(values, body))

    return await _respond(served, tenant, request, body, "embed", "embd", item)


@router.post("/classify")
async def classify(body: ClassifyBody, served: Served, tenant: Tenant, request: Request) -> Response:
    """Each input's likeliest label, and the probability of every class."""

    def item(values: Pooled) -> Iterator[bytes]:
        assert served.engine.model.pooling
        label = encode(served.engine.model.pooling.labels[int(values.argmax())])
        yield b'"label":%b,"probs":%b,"num_classes":%d' % (label, to_json(values.tolist()), len(values))

    return await _respond(served, tenant, request, body, "classify", "classify", item)


@router.post("/pooling")
async def pool(body: PoolingBody, served: Served, tenant: Tenant, request: Request) -> Response:
    """Whatever the model's task gives: a vector for each input, or for each of its tokens."""

    def item(values: Pooled) -> Iterator[bytes]:
        return chain([b'"object":"pooling","data":'], _encoded(values, body))

    return await _respond(served, tenant, request, body, body.task, "pool", item)


async def _respond(
    served: ServedModel,
    tenant: int,
    request: Request,
    body: ClassifyBody,
    task: str | None,
    id_prefix: str,
    item: _Item,
) -> Response:
    arrived = time.monotonic()
    adapter = served.adapter_named(body.model)
    if body.task not in (None, task):
        raise RequestError(f"task can only be {task} here; leave it out, or use {POOLING}", "task")
    inputs = PoolingInputs(served.inputs, served.engine.model, task)
    if (body.input is None) == (body.messages is None):
        raise RequestError("give either input or messages", "input")
    is_batch = isinstance(body.input, list) and body.input and isinstance(body.input[0], str | list)
    prompts: Any = body.input if is_batch else [body.input]
    served.check_batch(len(prompts), "input")
    requests = await asyncio.to_thread(_make_requests, served, inputs, body, prompts, tenant)
    head, assemblers = await run_pooled(served, request, body, requests, adapter, arrived, id_prefix)
    return _PiecedResponse(_render(head | {"object": "list", "created": int(time.time())}, assemblers, item))


async def run_pooled(
    served: ServedModel,
    http: Request,
    body: PooledFields,
    requests: Sequence[CheckedRequest],
    adapter: Adapter | None,
    arrived: float,
    id_prefix: str,
) -> tuple[Json, Sequence[OutputAssembler]]:
    """Run the prompts to their end. Returns the fields that every pooling route answers with, and the results."""
    requests = [checked.with_adapter(adapter) for checked in requests]
    response_id = exchange_of(http.scope).name_response(id_prefix, body.request_id)
    with served.submitted(requests, arrived, http) as generation:
        await generation.finished()
    assemblers = generation.assemblers
    head = {"id": response_id, "model": served.answering_name(body.model), "usage": _usage(assemblers)}
    return head, assemblers


class _PiecedResponse(Response):
    def __init__(self, fragments: Iterator[bytes]) -> None:
        super().__init__()
        self._fragments = fragments

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        leaving = asyncio.ensure_future(receive())  # the body has been read, so only a disconnect can come
        try:
            await send_json(send, self._fragments, leaving.done)
        finally:
            leaving.cancel()


def _make_requests(
    served: ServedModel, inputs: PoolingInputs, body: ClassifyBody, prompts: list[Any], tenant: int
) -> list[CheckedRequest]:
    given: dict[str, Any] = {field.name: getattr(body, field.name, None) for field in fields(PoolingParams)}
    params = PoolingParams(**given)
    is_chat = body.messages is not None
    special = not is_chat if body.add_special_tokens is None else body.add_special_tokens
    requests, values = [], 0
    with fields_named({"prompt": "messages" if is_chat else "input"}):
        if is_chat:
            text, images = body.render(body.messages, served)
            if images:
                raise RequestError("the pooling routes take only text parts", "messages")
            prompts = [text]
        elif not all(isinstance(prompt, str | list) for prompt in prompts):
            raise RequestError("input must be a string, a list of token ids, or a list of either", "input")
        for checked in inputs.check_all(prompts, params, special):
            values += inputs.values(checked)
            if values > MAX_VALUES:
                raise RequestError(
                    f"the response would hold more than {MAX_VALUES} numbers; send less at a time", "prompt"
                )
            requests.append(body.placed(checked, tenant))
    return requests


def _usage(assemblers: Sequence[OutputAssembler]) -> Json:
    tokens = sum(len(assembler.request.prompt.token_ids) for assembler in assemblers)
    return {
        "prompt_tokens": tokens,
        "completion_tokens": 0,
        "total_tokens": tokens,
        "prompt_tokens_details": {"cached_tokens": sum(a.num_cached_tokens or 0 for a in assemblers)},
    }


def _render(head: Json, assemblers: Sequence[OutputAssembler], item: _Item) -> Iterator[bytes]:
    """The response's JSON, vector by vector."""
    yield encode(head)[:-1] + b',"data":['
    for index, assembler in enumerate(assemblers):
        assert assembler.pooled is not None
        yield b'%b{"index":%d,' % (b"," if index else b"", index)
        yield from item(assembler.pooled)
        yield b"}"
    yield b"]}"


def _encoded(values: Pooled, body: EmbeddingBody) -> Iterator[bytes]:
    if body.encoding_format == "base64":
        dtype = np.dtype(body.embed_dtype).newbyteorder(_BYTE_ORDERS[body.endianness])
        data = values.astype(dtype).tobytes()
        yield b'"'
        for start in range(0, len(data), _BASE64_BYTES):
            yield base64.b64encode(data[start : start + _BASE64_BYTES])
        yield b'"'
    elif values.ndim == 1:
        yield to_json(values.tolist())
    else:
        yield b"["
        for index, row in enumerate(values):
            yield (b"," if index else b"") + to_json(row.tolist())
        yield b"]"
