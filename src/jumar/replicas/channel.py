"""What a front end and an engine process say to each other, and how it is framed.

The channel is a socket pair, which has no name that another process could open. The front end must never
block on it, not even on half a message, so frames are cut from whatever bytes have arrived.
"""

import pickle
import struct
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

from jumar.engine.messages import EngineStats, SequenceRequest, SequenceUpdate
from jumar.errors import EngineError, JumarError
from jumar.steps import Capacity

READ_BYTES = 2**16

_LENGTH = struct.Struct("<Q")
_PIECE_BYTES = 2**20


@dataclass(slots=True)
class Add:
    sequences: list[SequenceRequest]
    suspects: dict[int, int] = field(default_factory=dict)
    """By seq_id, the position from which a sequence must run alone, until it has sampled a token."""


@dataclass(slots=True)
class Abort:
    seq_ids: list[int]


@dataclass(slots=True)
class Control:
    """A call of `EngineCore.control`, made between two steps. Each gets a `ControlResult`, in order."""

    name: str
    args: tuple[Any, ...] = ()


@dataclass(slots=True)
class Ready:
    capacity: Capacity
    graphs: dict[str, Any]


@dataclass(slots=True)
class ControlResult:
    value: Any
    refusal: JumarError | None = None
    """Why the call was refused. The engine goes on serving, unless one of several ranks raised this."""


@dataclass(slots=True)
class Admitted:
    """Sequences that are about to leave the queue, for the first time or after a preemption."""

    seq_ids: list[int]
    when: float
    """By `time.monotonic`, which the processes of one host share."""


@dataclass(slots=True)
class Alone:
    """From now on the workers run only this suspect. None ends that."""

    seq_id: int | None


@dataclass(slots=True)
class StepReport:
    """Sent after every step and every batch of commands, even with no updates: it is also a sign of life."""

    adds: int
    """How many `Add` commands the engine has taken in."""
    tokens_run: int
    updates: list[SequenceUpdate]
    stats: EngineStats


@dataclass(slots=True)
class Failed:
    """The engine's last message."""

    error: JumarError
    stalled: bool = False
    """A worker stopped answering or was cut off, as opposed to crashing."""


@dataclass(slots=True)
class Moved:
    """Sequences whose replica was lost. The next update of each continues from its last."""

    seq_ids: list[int]
    when: float


@dataclass(slots=True)
class Dropped:
    """A sequence that the pool has given up. No update follows."""

    seq_id: int
    error: EngineError


Command = Add | Abort | Control
Report = Ready | ControlResult | Admitted | Alone | StepReport | Failed
PoolEvent = Admitted | StepReport | Moved | Dropped
"""What the pool tells the front end, of unfinished sequences only."""


def frame(message: Command | Report) -> bytes:
    payload = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return _LENGTH.pack(len(payload)) + payload


def frame_in_pieces(message: Command) -> list[memoryview]:
    """The same bytes, in small pieces that share large arrays' memory. Image patches can take gigabytes."""
    parts: list[Any] = []
    pickle.dump(message, SimpleNamespace(write=parts.append), pickle.HIGHEST_PROTOCOL)
    views = [pickle.PickleBuffer(part).raw() for part in parts]
    views[0] = memoryview(_LENGTH.pack(sum(map(len, views))) + views[0])
    return [view[at : at + _PIECE_BYTES] for view in views for at in range(0, len(view), _PIECE_BYTES)]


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
