"""The executors, which start one replica's workers and hand them plans."""

from collections import deque
from collections.abc import Callable
from typing import Any

from jumar.config.deadlines import step_deadline
from jumar.config.model import ModelConfig
from jumar.config.options import EngineOptions
from jumar.executor.base import Executor
from jumar.executor.spec import make_spec
from jumar.executor.startup import Startup
from jumar.executor.summary import log_graphs, log_memory, option_notes
from jumar.graph_reports import merge_stage_reports
from jumar.loading.hub import ModelSource
from jumar.logs import log
from jumar.steps import StepPlan, StepResult
from jumar.worker.sizing import Sizing
from jumar.worker.survey import MemoryProfile


def _announce(startup: Startup, surveys: list[MemoryProfile], sizing: Sizing) -> None:
    survey = surveys[sizing.stage]
    log_memory(survey, sizing, startup.spec)
    for note in option_notes(survey, sizing, startup.compilation):
        log.info("%s", note)


class ReplicaExecutor(Executor):
    def __init__(
        self, options: EngineOptions, model: ModelConfig, source: ModelSource, replica: int, restart: bool
    ) -> None:
        self._step_deadline = step_deadline()
        startup = Startup(make_spec(options, model), replica)
        try:
            surveys = startup.profile_memory(restart)
            sizing = startup.fit(surveys)
            if not startup.measures_memory:
                _announce(startup, surveys, sizing)
            startup.probe()
            files = None if options.load_format == "dummy" else startup.site.weight_files(options, source)
            if files is not None and startup.untie(files, startup.draft_files):
                surveys = startup.profile_memory(restart)
                sizing = startup.fit(surveys)
                if not startup.measures_memory:
                    _announce(startup, surveys, sizing)
            if startup.measures_memory:
                sizing = startup.load_and_fit(files, surveys, sizing.capacity)
                _announce(startup, surveys, sizing)
            else:
                startup.load(files, sizing.capacity)
            self.capacity = sizing.capacity
            log_graphs(startup.capture(), options.verify_graphs, self.capacity.max_num_seqs)
        except BaseException:
            startup.close()
            raise
        self._startup, self.workers = startup, startup.workers
        self.max_in_flight = startup.spec.backend.steps_in_flight
        self._abandoned = False

    def submit(self, plan: StepPlan) -> None:
        if self._abandoned:
            # The wait takes in any result that was given up, which a long plan could otherwise block for ever.
            self.workers.call("abandon", timeout=self._step_deadline)
            self._abandoned = False
        if self.max_in_flight == 1:
            return self.workers.send("execute", plan)  # one message a step, where two would gain nothing
        return self.workers.post("launch", plan)

    def collect(self) -> StepResult:
        if self.max_in_flight > 1:
            self.workers.send("finish")
        return self.workers.receive(self._step_deadline)[0]

    def abandon(self) -> None:
        self._abandoned = True  # the workers hear of it with the next plan, as they may be dead

    def control(self, name: str, *args: Any) -> Any:
        return self.workers.call(name, *args, timeout=self._step_deadline)[0]

    def close(self) -> None:
        self._startup.close()


def _sum_by_kernel(stages: list[dict[str, float]]) -> dict[str, float]:
    return {kernel: sum(stage.get(kernel, 0) for stage in stages) for own in stages for kernel in own}


_MERGE_STAGES: dict[str, Callable[[list[Any]], Any]] = {
    "graph_report": merge_stage_reports,
    "profile": _sum_by_kernel,
}
"""How the stages' answers to a control call become one. For any other call, the first stage answers."""


class PipelineExecutor(ReplicaExecutor):
    """Every rank gets each plan at once and answers when its stage is done, so no result waits for a later plan."""

    def __init__(
        self, options: EngineOptions, model: ModelConfig, source: ModelSource, replica: int, restart: bool
    ) -> None:
        super().__init__(options, model, source, replica, restart)
        self.stages = self.max_in_flight = options.pipeline_parallel_size
        self._stage_width = options.tensor_parallel_size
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
        by_stage = self.workers.call(name, *args, timeout=self._step_deadline)[:: self._stage_width]
        return _MERGE_STAGES[name](by_stage) if name in _MERGE_STAGES else by_stage[0]

    def _receive(self) -> StepResult:
        by_rank = self.workers.receive(self._step_deadline, before_latest=self._unanswered - 1)
        self._unanswered -= 1
        return by_rank[-self._stage_width]
