"""What a device must provide for its work to be captured and replayed."""

from abc import ABC, abstractmethod

from torch import Tensor

from jumar.ops.batch import Batch


class Run(ABC):
    """One captured graph: a stretch of device work with no eager piece in it."""

    @abstractmethod
    def replay(self) -> None: ...

    def settle(self) -> None:
        """Compute the outputs right after capture, because an eager piece is about to read them."""
        self.replay()

    def refresh(self, batch: Batch) -> None:  # noqa: B027
        """Update arguments that were captured from the host. See `GraphSupport.refresh_host_arguments`.

        The previous step's replay may still be running, and must keep the arguments that it was given.
        """


class GraphPool(ABC):
    """Captures runs into memory that all of them share. One graph is replayed at a time."""

    @abstractmethod
    def begin(self) -> None: ...

    @abstractmethod
    def end(self) -> Run:
        """Also called, and its result dropped, when the captured code has raised."""

    def adopt(self, tensor: Tensor) -> Tensor:
        """A copy of an eager piece's result in the pool's memory. Called between runs."""
        return tensor.clone()

    def alias(self, tensor: Tensor) -> Tensor:
        """A view of the same memory, if possible without keeping the pool from reusing it later in the capture."""
        return tensor.detach()

    def copy(self, target: Tensor, source: Tensor) -> None:
        """Put an eager piece's result where the next run reads it."""
        target.copy_(source)
