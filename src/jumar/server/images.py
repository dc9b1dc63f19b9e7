"""Where the server reads images: on threads of their own, so that a slow download never holds up text."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from jumar.frontend.images.inputs import has_images
from jumar.server.errors import ApiError

MAX_READING = 256
"""Requests whose images are being read, or wait for a thread."""
MAX_QUEUED_BYTES = 2**32
"""Of the patches of unfinished requests. A file of a kilobyte can become tens of megabytes."""

_THREADS = 8

_Result = TypeVar("_Result")


class ImageReaders:
    def __init__(self, queued_bytes: Callable[[], int]) -> None:
        self._queued_bytes = queued_bytes
        self._threads = ThreadPoolExecutor(_THREADS, "images")
        self._reading = 0

    async def run(self, messages: Any, encode: Callable[[], _Result]) -> _Result:
        """Calls `encode` off the event loop."""
        if not has_images(messages):
            return await asyncio.to_thread(encode)
        self._check_room()
        self._reading += 1
        try:
            result = await asyncio.wrap_future(self._threads.submit(encode))
        finally:
            self._reading -= 1
        self._check_room()  # others have come in meanwhile
        return result

    def _check_room(self) -> None:
        if self._reading >= MAX_READING or self._queued_bytes() >= MAX_QUEUED_BYTES:
            message = "The queue holds as many images as it can. Try again soon."
            raise ApiError(429, message, code="queue_full", headers={"Retry-After": "1"})
