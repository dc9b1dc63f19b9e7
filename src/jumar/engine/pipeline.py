"""Scheduling for a pipeline, whose stages are all busy only if as many plans of like size are in flight."""

import math
from itertools import islice

from jumar.engine.scheduler import Scheduler
from jumar.steps import Capacity, StepPlan

# The stages idle for about one plan as the pipe fills, so prompts are cut finer than the stages alone ask for.
_PROMPT_PLANS_PER_STAGE = 4
# They are cut no finer than this part of the budget, at which a device's products are still near their peak.
_FINEST_CUT = 8


class PipelineScheduler(Scheduler):
    """A sequence waits while its next token is in flight, as only the last stage would have that token in time.

    Each plan takes an equal share of all decodes, or less if that leaves some for stages that would be idle. That
    starves none: as many plans in a row as there are stages have no sequence in common, and have room for all.
    """

    def __init__(self, capacity: Capacity, enable_prefix_caching: bool, stages: int) -> None:
        super().__init__(capacity, enable_prefix_caching)
        self._stages = stages

    def _fill(self, plan: StepPlan, budget: int) -> int:
        running = self._running.values()
        decodes = [seq for seq in running if len(seq.tokens) - seq.scheduled <= 1]
        prompts = [seq for seq in running if len(seq.tokens) - seq.scheduled > 1]
        ready = [seq for seq in decodes if seq.scheduled < len(seq.tokens)]
        idle_stages = max(1, self._stages - (self._steps_planned - self._steps_done))
        dealt = ready[: math.ceil(min(len(decodes) / self._stages, len(ready) / idle_stages))]

        admissible = islice(self._waiting.values(), self._max_running - len(running))
        backlog = sum(len(seq.tokens) - seq.scheduled for seq in prompts)
        backlog += sum(len(seq.tokens) for seq in admissible)
        prompt_rows = max(
            math.ceil(budget / _FINEST_CUT), backlog // (_PROMPT_PLANS_PER_STAGE * self._stages)
        )
        allowed = min(budget, len(dealt) + prompt_rows)

        left = self._continue_running(plan, dealt + prompts, allowed)
        if self._waiting:
            left = self._admit_waiting(plan, left)
        for chunk in plan.chunks:
            chunk.drawn = self._running[chunk.seq_id].untold_tokens()
        return budget - allowed + left
