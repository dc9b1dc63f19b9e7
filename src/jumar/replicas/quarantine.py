"""Decides whether a sequence is what crashes or stalls the replicas that run it.

A replica is lost with a whole batch, and mostly through no fault of any of it. So those sequences are only
suspects: each runs its next step alone, and only a loss in that very step can fail it.
"""

from dataclasses import dataclass

from jumar.errors import EngineError

MOST_LOSSES = 10
"""In a row and unexplained. It ends a sequence that does its harm outside any step, as a grammar might."""


class FatalRequestError(EngineError):
    """The request itself brings replicas down, so it should not be sent again."""


@dataclass(frozen=True, slots=True)
class Loss:
    """How a replica was lost."""

    cause: str
    stalled: bool = False
    """It stopped answering or was cut off, as opposed to crashing."""
    alone: int | None = None
    """The suspect whose step was running, if any was."""


@dataclass(slots=True)
class LossRecord:
    """The replica losses that a sequence has met since its last token."""

    generated: int
    suspect_from: int | None = None
    """The position from which it must run alone."""
    losses: int = 0
    crashes: int = 0
    stalls: int = 0

    def met(self, loss: Loss, latest_position: int | None) -> EngineError | None:
        """A loss while no suspect ran. `latest_position` is None if the sequence was still in the queue."""
        self.losses += 1
        if latest_position is not None:
            # Earlier positions have run without harm, so they are doubted only from the second loss on.
            first_time = self.generated and self.suspect_from is None
            self.suspect_from = latest_position if first_time else 0
            self.crashes = self.crashes or int(not loss.stalled)
        if self.losses < MOST_LOSSES:
            return None
        return EngineError(
            f"The request met the loss of {MOST_LOSSES} replicas in a row and gained no token. "
            f"The last time, {loss.cause}."
        )

    def met_alone(self, loss: Loss) -> FatalRequestError | None:
        """A loss while it ran alone; two of one kind fail it. Stalls count only here, as most are the network's."""
        self.stalls += loss.stalled
        self.crashes += not loss.stalled
        if (self.stalls if loss.stalled else self.crashes) < 2:
            return None
        return FatalRequestError(
            f"This request has {'stalled' if loss.stalled else 'killed'} a replica twice, and will not be run "
            f"again. The last time it ran alone, and {loss.cause}."
        )
