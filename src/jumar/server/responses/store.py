"""The responses that later requests may refer to, in memory."""

import threading
from collections import Counter, OrderedDict, defaultdict
from dataclasses import dataclass

ENTRY_BYTES = 2**12
"""What an entry counts beside its JSON, which bounds the number of entries too."""


@dataclass(frozen=True, slots=True)
class StoredResponse:
    """One turn, as JSON. Earlier turns are only linked, so a chain takes memory linear in its length."""

    previous_id: str | None
    input: bytes
    output: bytes
    body: bytes

    @property
    def size(self) -> int:
        return ENTRY_BYTES + len(self.input) + len(self.output) + len(self.body)


class ResponseStore:
    """An LRU cache for each tenant. When they exceed the limit together, the largest gives way."""

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self._entries: defaultdict[int, OrderedDict[str, StoredResponse]] = defaultdict(OrderedDict)
        self._sizes: Counter[int] = Counter()
        self._lock = threading.Lock()  # requests are read in threads

    def get(self, tenant: int, response_id: str) -> StoredResponse | None:
        with self._lock:
            if entry := self._entries[tenant].get(response_id):
                self._entries[tenant].move_to_end(response_id)
            return entry

    def put(self, tenant: int, response_id: str, entry: StoredResponse) -> None:
        if entry.size > self.max_bytes:
            return
        with self._lock:
            self._entries[tenant][response_id] = entry
            self._sizes[tenant] += entry.size
            while self._sizes.total() > self.max_bytes:
                ((largest, _),) = self._sizes.most_common(1)
                self._sizes[largest] -= self._entries[largest].popitem(last=False)[1].size

    def delete(self, tenant: int, response_id: str) -> bool:
        with self._lock:
            if entry := self._entries[tenant].pop(response_id, None):
                self._sizes[tenant] -= entry.size
            return entry is not None
