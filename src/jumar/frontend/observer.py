"""What an engine's client tells whoever keeps its metrics."""

from dataclasses import dataclass, field
from typing import Protocol

from jumar.frontend.outputs import OutputAssembler
from jumar.replicas.channel import StepReport


@dataclass(slots=True)
class Progress:
    """One choice's way through the engine. Times are by `time.monotonic`."""

    answers: OutputAssembler
    """Of the prompt that this is a choice for."""
    arrived: float
    queued: float
    scheduled: float | None = None
    first_output: float | None = None
    last_output: float | None = None
    tokens: int = 0
    replica: int | None = None
    """The latest to have run it."""
    moves: list[float] = field(default_factory=list)
    """When it lost a replica, and went on elsewhere or after the restart."""

    def admit(self, replica: int, when: float) -> None:
        self.replica = replica
        if self.scheduled is None:
            self.scheduled = when

    def advance(self, tokens: int, now: float) -> None:
        if self.first_output is None:
            self.first_output = now
        self.last_output = now
        self.tokens += tokens


class Observer(Protocol):
    def stepped(self, step: StepReport) -> None: ...

    def advanced(self, progress: Progress, tokens: int, now: float) -> None:
        """Called before `progress` takes in these tokens."""

    def ended(self, progress: Progress, reason: str) -> None:
        """`reason` is a finish reason, "abort" or "error"."""
