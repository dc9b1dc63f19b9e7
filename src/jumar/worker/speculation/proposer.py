"""What the runner asks of any source of drafts."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from jumar.steps import SamplingSpec
from jumar.worker.host_inputs import DeviceArray


class Advance(NamedTuple):
    """What a step did for one sequence: it ran positions `start` to `confirmed` - 1, rejected drafts apart."""

    seq_id: int
    tokens: list[int]
    """The runner's own list. It has the token at `confirmed` wherever one follows, and may have later ones."""
    start: int
    confirmed: int
    first_row: int
    """The row of position `start` among the step's hidden states."""
    blocks: Sequence[int]
    sampling: SamplingSpec
    num_draft_tokens: int
    """How many tokens to draft, from position `confirmed` + 1 on. For a proposer that runs a model, `blocks`
    holds that many positions past `confirmed`."""


class Proposer(ABC):
    """Makes drafts. It sees every step of every sequence, on each rank that samples. A wrong draft only wastes time.

    A proposer with KV layers keeps them on the sequence's own blocks. The prefix cache may share a full block
    below `confirmed` as soon as `propose` returns, so its KV must be written by then, and never again.
    A sequence's first `start` is where such blocks of others end.
    """

    takes_hidden_states = False

    @abstractmethod
    def propose(self, advances: Sequence[Advance], hidden: DeviceArray | None) -> dict[int, list[int]]:
        """Drafts by seq_id. `hidden` is the step's [rows, hidden_size] after the last norm, if it takes them."""

    @abstractmethod
    def forget(self, seq_id: int) -> None:
        """Drop a sequence that has left, perhaps before any step. After a preemption its id comes back."""
