"""Sends a LoRA adapter's weights to an engine once, and not with each of its requests."""

from collections import OrderedDict
from dataclasses import replace

from jumar.engine.messages import SequenceRequest
from jumar.steps import Adapter


class SentAdapters:
    """The adapters that have crossed a channel last.

    Each end has one, and passes the same sequences through it in the same order, so the two always agree. A new
    channel starts with none, which is how a restarted replica gets its adapters back.
    """

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._kept: OrderedDict[bytes, Adapter] = OrderedDict()  # in LRU order

    def shorten(self, request: SequenceRequest) -> SequenceRequest:
        """For the sender: the request without the weights that the engine has."""
        if not request.adapter:
            return request
        is_known, stub = request.adapter.digest in self._kept, Adapter(request.adapter.digest, None)
        self._keep(stub)
        return replace(request, adapter=stub) if is_known else request

    def restore(self, request: SequenceRequest) -> SequenceRequest:
        return replace(request, adapter=self._keep(request.adapter)) if request.adapter else request

    def _keep(self, adapter: Adapter) -> Adapter:
        kept = self._kept.setdefault(adapter.digest, adapter)
        self._kept.move_to_end(adapter.digest)
        if len(self._kept) > self._limit:
            self._kept.popitem(last=False)
        return kept
