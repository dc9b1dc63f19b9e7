"""POST /score and /rerank, with and without a version before them"""

import asyncio
import time
from dataclasses import fields
from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic import SkipValidation

from jumar.config.pooling import PoolingParams
from jumar.errors import RequestError
from jumar.frontend.inputs import CheckedRequest
from jumar.frontend.scoring import PairScore, ScoreSettings, Scoring
from jumar.server.auth import Tenant
from jumar.server.bodies import Json, JsonResponse, StrictRoute
from jumar.server.fields import RERANK, SCORE
from jumar.server.openai.pooling import PooledFields, run_pooled
from jumar.server.schemas import Count
from jumar.server.served import Served, ServedModel, fields_named

MAX_REPEATED_CHARACTERS = 2**24
"""Of a lone query and the instruction, counted once for each document, as each pair is tokenized anew."""

_Texts = SkipValidation[str | list[str] | None]
_QUERIES, _DOCUMENTS = ("text_1", "queries", "data_1"), ("text_2", "documents", "items", "data_2")

router = APIRouter(route_class=StrictRoute)


class _PairFields(PooledFields):
    instruction: str | None = None
    max_tokens_per_query: Count | None = None
    max_tokens_per_doc: Count | None = None


class ScoreBody(_PairFields):
    route = SCORE

    text_1: _Texts = None
    text_2: _Texts = None
    queries: _Texts = None
    documents: _Texts = None
    items: _Texts = None
    data_1: _Texts = None
    data_2: _Texts = None

    def named(self, names: tuple[str, ...]) -> str:
        """Which of a field's names the client has used."""
        given = [name for name in names if getattr(self, name) is not None]
        if len(given) != 1:
            raise RequestError(f"give exactly one of {', '.join(names)}", given[-1] if given else names[0])
        return given[0]


class RerankBody(_PairFields):
    route = RERANK

    query: str
    documents: SkipValidation[list[str]]
    top_n: Count = 0
    return_documents: bool = True


@router.post("/score")
@router.post("/v1/score")
async def score(body: ScoreBody, served: Served, tenant: Tenant, request: Request) -> Response:
    """A score for each document: against one query, or each against its own."""
    names = body.named(_QUERIES), body.named(_DOCUMENTS)
    head, _, scores = await _run(served, tenant, request, body, "score", *names)
    data = [{"index": index, "object": "score", "score": own.score} for index, own in enumerate(scores)]
    return JsonResponse(head | {"object": "list", "created": int(time.time()), "data": data})


@router.post("/rerank")
@router.post("/v1/rerank")
@router.post("/v2/rerank")
async def rerank(body: RerankBody, served: Served, tenant: Tenant, request: Request) -> Response:
    """The documents, from the best match for the query to the worst."""
    head, documents, scores = await _run(served, tenant, request, body, "rerank", "query", "documents")
    order = sorted(range(len(scores)), key=lambda index: -scores[index].score)
    results = [
        {"index": index, "relevance_score": scores[index].score}
        | ({"document": {"text": documents[index]}} if body.return_documents else {})
        for index in order[: body.top_n or None]
    ]
    return JsonResponse(head | {"results": results})


async def _run(
    served: ServedModel,
    tenant: int,
    request: Request,
    body: _PairFields,
    id_prefix: str,
    queries: str,
    documents: str,
) -> tuple[Json, list[str], list[PairScore]]:
    """The fields that both responses have, the documents and their scores. The last two arguments name fields."""
    arrived = time.monotonic()
    adapter = served.adapter_named(body.model)
    with fields_named({"queries": queries, "documents": documents, "prompt": documents}):
        scoring = Scoring(
            served.inputs, served.engine.model, getattr(body, queries), getattr(body, documents)
        )
        served.check_batch(len(scoring), documents)
        if scoring.repeated_characters(body.instruction) > MAX_REPEATED_CHARACTERS:
            raise RequestError(
                f"the query and the instruction, once for each document, have more than {MAX_REPEATED_CHARACTERS} "
                "characters; shorten them, or send fewer documents",
                "queries",
            )
        requests = await asyncio.to_thread(_make_requests, served, scoring, body, tenant)
    head, assemblers = await run_pooled(served, request, body, requests, adapter, arrived, id_prefix)
    return head, scoring.documents, scoring.scores(assemblers)


def _make_requests(
    served: ServedModel, scoring: Scoring, body: _PairFields, tenant: int
) -> list[CheckedRequest]:
    def given(kind: type) -> dict[str, Any]:
        return {field.name: getattr(body, field.name, None) for field in fields(kind)}

    template = served.inputs.require_tokenizer().chat_template if served.options.chat_template else None
    requests = scoring.check(
        PoolingParams(**given(PoolingParams)), ScoreSettings(**given(ScoreSettings)), template
    )
    return [body.placed(checked, tenant) for checked in requests]
