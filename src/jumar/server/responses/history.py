"""What a request takes from the store, by `previous_response_id` or `item_reference`, and what it leaves there."""

import json
from typing import Any

from jumar.config.declarations import brief
from jumar.server.bodies import Json, encode
from jumar.server.errors import ApiError
from jumar.server.responses.store import ResponseStore, StoredResponse

NOT_STORED = "it was not stored, or the server has dropped it (--max-stored-response-bytes) or restarted"


def item_id(prefix: str, response_id: str, index: int) -> str:
    """It names its response, so that the store needs no index of items."""
    return f"{prefix}_{response_id.removeprefix('resp_')}_{index}"


class History:
    """One request's view of the store. It may take out as many bytes as a body could have held."""

    def __init__(self, store: ResponseStore, tenant: int, previous_id: str | None, max_bytes: int) -> None:
        self._store = store
        self._tenant = tenant
        self._previous_id = previous_id
        self._max_bytes = max_bytes
        self._taken = 0
        self._outputs: dict[str, dict[str, Json]] = {}  # by response, then by item
        self._input: bytes | None = None

    def earlier_items(self) -> list[Json]:
        turns, response_id = [], self._previous_id
        while response_id is not None:
            if not (entry := self._store.get(self._tenant, response_id)):
                message = (
                    f"the response {brief(response_id)} is unknown: {NOT_STORED}; send the whole history"
                )
                raise ApiError(400, message, "previous_response_id", "previous_response_not_found")
            self._take(len(entry.input) + len(entry.output), "previous_response_id")
            turns += [entry.output, entry.input]
            response_id = entry.previous_id
        return [item for items in reversed(turns) for item in json.loads(items)]

    def resolved(self, item: Any) -> Any:
        """The item itself, or the one that it refers to."""
        match item:
            case {"id": str(id_), **rest} if rest.get("type") == "item_reference" or not any(rest.values()):
                response_id = "resp_" + id_.partition("_")[2].partition("_")[0]
                if response_id not in self._outputs and (entry := self._store.get(self._tenant, response_id)):
                    self._outputs[response_id] = {own["id"]: own for own in json.loads(entry.output)}
                if not (found := self._outputs.get(response_id, {}).get(id_)):
                    raise ApiError(
                        400, f"the item {brief(id_)} is unknown: {NOT_STORED}; send it whole", "input"
                    )
                self._take(len(encode(found)), "input")
                return found
        return item

    def keep(self, items: list[Json]) -> None:
        """Has the response stored, with these items as its input."""
        self._input = encode(items) if self._store.max_bytes else None

    def record(self, response: Json) -> None:
        if self._input is not None:
            entry = StoredResponse(
                self._previous_id, self._input, encode(response["output"]), encode(response)
            )
            self._store.put(self._tenant, response["id"], entry)

    def _take(self, size: int, field: str) -> None:
        self._taken += size
        if self._taken > self._max_bytes:
            message = (
                f"the stored history is larger than {self._max_bytes} bytes (--max-body-bytes); start anew"
            )
            raise ApiError(413, message, field)
