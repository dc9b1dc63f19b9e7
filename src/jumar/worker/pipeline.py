"""A rank's place in a pipeline: its stage, and its links to the stages before and after it."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor

from jumar.errors import EngineError
from jumar.ops.backend import Backend
from jumar.ops.group import Group, PeerLost, Rendezvous
from jumar.ops.link import Link
from jumar.worker.shard import ModelStep, StepOutputs
from jumar.worker.spec import WorkerSpec


class StageLinks:
    """Receives hidden states from the stage before, and sends them to the stage after.

    All ranks of a stage have the same hidden states, so each is linked to its counterpart in the next stage.
    Start-up sends nothing over the links. Every stage executes every plan, and only the last one's results count.
    """

    def __init__(self, spec: WorkerSpec, backend: Backend, rendezvous: Rendezvous) -> None:
        rank, ranks = rendezvous.rank, spec.options.tensor_parallel_size

        def link(sender: int) -> Link:
            return backend.link(rendezvous.among([sender, sender + ranks], f"link {sender}"))

        self._backend = backend
        self._number, self._num_stages = rank // ranks, len(spec.stages)
        self._failure: Exception | None = None
        self.stage = spec.stages[self._number]
        self._inlet = None if self.stage.is_first else link(rank - ranks)
        self._outlet = None if self.stage.is_last else link(rank)
        own = range(self._number * ranks, (self._number + 1) * ranks)
        self.group = backend.join(rendezvous.among(own, f"stage {self._number}")) if ranks > 1 else Group()
        """The stage's tensor-parallel ranks."""
        self.received: tuple[Tensor, ...] = ()
        """The model's buffers for the earlier stage's rows. The worker sets them."""

    def bytes_per_row(self, step: ModelStep) -> int:
        """The memory for one row's hidden state and residual, in the buffers and in the sends under way."""
        pairs = 1 if self.stage.is_last else 1 + self._num_stages
        return 2 * pairs * step.model.hidden_size * step.ops.activation_dtype.itemsize

    def receive(self, rows: int) -> None:
        """Begin a plan, by putting the earlier stage's rows where the model reads them."""
        if self._failure:
            raise self._failure
        if self._inlet and rows:
            with self._depending_on(self._number - 1):
                self._inlet.receive([buffer[:rows] for buffer in self.received])

    def send(self, outputs: StepOutputs, rows: int) -> None:
        assert self._outlet and outputs.residual is not None
        with self._depending_on(self._number + 1):
            # No more plans are in flight than there are stages, so this never waits for the next one.
            self._outlet.send([outputs.hidden[:rows], outputs.residual[:rows]], self._num_stages)

    def fail(self, error: Exception) -> Exception:
        """Fail this plan and all later ones, or the next stage would take one plan's rows for another's."""
        if not self._failure:
            own = type(error) is EngineError  # these number the ranks within the stage
            self._failure = EngineError(f"In pipeline stage {self._number}: {error}") if own else error
        return self._failure

    @contextmanager
    def _depending_on(self, stage: int) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            if self._backend.is_out_of_memory(error) or self._backend.recognize(error):
                raise
            raise PeerLost(f"Pipeline stage {stage} died or hangs: {error}") from None
