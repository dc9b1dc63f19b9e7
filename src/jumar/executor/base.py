"""Where workers run, as the engine sees it."""

from abc import ABC, abstractmethod
from typing import Any

from jumar.steps import Capacity, StepPlan, StepResult


class Executor(ABC):
    """Runs plans in the order they were submitted."""

    capacity: Capacity
    max_in_flight: int = 1
    """How many submitted plans may be waiting for `collect` at once."""
    stages: int = 1
    """With several, a plan may name only tokens that have been collected, and must bring them."""

    @abstractmethod
    def submit(self, plan: StepPlan) -> None:
        """If this raises, no result is owed for the plan."""

    @abstractmethod
    def collect(self) -> StepResult:
        """Wait for the oldest plan's result. If this raises, that plan is spent all the same."""

    @abstractmethod
    def abandon(self) -> None:
        """No result is owed any more for the plans submitted so far, which may or may not have run."""

    @abstractmethod
    def control(self, name: str, *args: Any) -> Any:
        """Call the method of that name on every worker, and return one answer for the whole model."""

    @abstractmethod
    def close(self) -> None:
        """Free the workers and their memory. Closing twice is harmless."""
