"""What a server and its engine process say to each other, and how it is framed.

The channel is a socket pair, which has no name that another process could open. The server must never
block on it, not even on half a message, so frames are cut from whatever bytes have arrived.
"""

import pickle
import struct
from dataclasses import dataclass
from typing import Any

from jumar.engine.messages import EngineStats, SequenceRequest, SequenceUpdate
from jumar.errors import JumarError
from jumar.steps import Capacity

_LENGTH = struct.Struct("<Q")


@dataclass(slots=True)
class Add:
    sequences: list[SequenceRequest]


@dataclass(slots=True)
class Abort:
    seq_ids: list[int]


class AskGraphs:
    """Answered with `Graphs`, between two steps."""


@dataclass(slots=True)
class Ready:
    capacity: Capacity


@dataclass(slots=True)
class Graphs:
    report: dict[str, Any]


@dataclass(slots=True)
class Step:
    """Sent after every step and every batch of commands, even with no updates: it is also a sign of life."""

    started: float
    """By `time.monotonic`, which the processes of one host share."""
    admitted: list[int]
    """The sequences that left the queue, for the first time or after a preemption."""
    tokens_run: int
    updates: list[SequenceUpdate]
    stats: EngineStats


@dataclass(slots=True)
class Failed:
    """The engine's last message."""

    error: JumarError


Command = Add | Abort | AskGraphs
Report = Ready | Graphs | Step | Failed


def frame(message: Command | Report) -> bytes:
    payload = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return _LENGTH.pack(len(payload)) + payload


class FrameReader:
    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes) -> list[Any]:
        """The messages that these bytes complete."""
        self._buffer += data
        messages = []
        while len(self._buffer) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(self._buffer)[0]
            if len(self._buffer) < end:
                break
            messages.append(pickle.loads(self._buffer[_LENGTH.size : end]))
            del self._buffer[:end]
        return messages
