"""The executors, which hand the engine's plans to one replica's workers and collect the results."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from contextlib import closing
from typing import TYPE_CHECKING, Any

from jumar.config.environment import step_deadline
from jumar.graph_reports import merge_stage_reports
from jumar.steps import Capacity, StepPlan, StepResult

if TYPE_CHECKING:  # these import torch, which the server's process never does
    from jumar.executor.placement import Placement
    from jumar.executor.workers import WorkerGroup


class Executor(ABC):
    """Runs plans in the order they were submitted."""

    capacity: Capacity
    max_in_flight: int = 1
    """How many submitted plans may be waiting for `collect` at once."""
    stages: int = 1
    """With several, a plan may name only tokens that have been collected, and must bring them."""

    @abstractmethod
    def submit(self, plan: StepPlan) -> None:
        """Hand a plan to the workers. If this raises, no result is owed for it."""

    @abstractmethod
    def collect(self) -> StepResult:
        """Wait for the oldest plan's result. If this raises, that plan is spent all the same."""

    @abstractmethod
    def abandon(self) -> None:
        """Give up the results of the plans submitted so far, which may or may not have run."""

    @abstractmethod
    def control(self, name: str, *args: Any) -> Any:
        """Call the method of that name on every worker, and return one answer for the whole model."""

    @abstractmethod
    def close(self) -> None:
        """Free the workers and their memory. Closing twice is harmless."""


class ReplicaExecutor(Executor):
    """For a model that is not pipelined: every rank runs each plan, and the first one's result counts."""

    def __init__(
        self, workers: "WorkerGroup", placement: "Placement", capacity: Capacity, max_in_flight: int
    ) -> None:
        self.workers = workers
        self.capacity = capacity
        self.max_in_flight = max_in_flight
        self._placement = placement
        self._step_deadline = step_deadline()
        self._abandoned = False

    def submit(self, plan: StepPlan) -> None:
        if self._abandoned:
            self._catch_up()
        if self.max_in_flight == 1:
            return self.workers.send("execute", plan)  # one message a step, where two would gain nothing
        return self.workers.post("launch", plan)

    def collect(self) -> StepResult:
        if self.max_in_flight > 1:
            self.workers.send("finish")
        return self.workers.receive(self._step_deadline)[0]

    def abandon(self) -> None:
        self._abandoned = True  # the workers hear of it with the next call, as they may be dead

    def control(self, name: str, *args: Any) -> Any:
        if self._abandoned:
            self._catch_up()
        return self.workers.call(name, *args, timeout=self._step_deadline)[0]

    def close(self) -> None:
        with closing(self._placement):
            self.workers.close()

    def _catch_up(self) -> None:
        """The wait takes in any result that was given up, which a long message could otherwise block for ever."""
        self.workers.call("abandon", timeout=self._step_deadline)
        self._abandoned = False


def _sum_by_kernel(stages: list[dict[str, float]]) -> dict[str, float]:
    return {kernel: sum(stage.get(kernel, 0) for stage in stages) for own in stages for kernel in own}


_MERGE_STAGES: dict[str, Callable[[list[Any]], Any]] = {
    "adapter_targets": lambda stages: {name: target for own in stages for name, target in own.items()},
    "graph_report": merge_stage_reports,
    "profile": _sum_by_kernel,
}
"""How the stages' answers to a control call become one. For any other call, the first stage answers."""


class PipelineExecutor(ReplicaExecutor):
    """Every rank gets each plan at once and answers when its stage is done, so no result waits for a later plan."""

    def __init__(
        self, workers: "WorkerGroup", placement: "Placement", capacity: Capacity, stages: int
    ) -> None:
        super().__init__(workers, placement, capacity, max_in_flight=stages)
        self.stages = stages
        self._ranks_per_stage = len(placement.slots) // stages
        self._unanswered = 0
        self._results: deque[StepResult] = deque()

    def submit(self, plan: StepPlan) -> None:
        self.workers.send("execute", plan)
        self._unanswered += 1

    def collect(self) -> StepResult:
        return self._results.popleft() if self._results else self._receive()

    def abandon(self) -> None:
        self._unanswered = 0
        self._results.clear()

    def control(self, name: str, *args: Any) -> Any:
        while self._unanswered:
            self._results.append(self._receive())
        by_stage = self.workers.call(name, *args, timeout=self._step_deadline)[:: self._ranks_per_stage]
        return _MERGE_STAGES[name](by_stage) if name in _MERGE_STAGES else by_stage[0]

    def _receive(self) -> StepResult:
        by_rank = self.workers.receive(self._step_deadline, before_latest=self._unanswered - 1)
        self._unanswered -= 1
        return by_rank[-self._ranks_per_stage]
