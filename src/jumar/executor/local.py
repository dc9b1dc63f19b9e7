"""An executor whose workers are on this host."""

from typing import Any

from jumar.config.deadlines import step_deadline
from jumar.config.model import ModelConfig
from jumar.config.options import EngineOptions
from jumar.executor.base import Executor
from jumar.executor.spec import make_spec
from jumar.executor.startup import Startup
from jumar.executor.summary import log_graphs, log_memory, option_notes
from jumar.loading.hub import ModelSource
from jumar.logs import log
from jumar.steps import StepPlan, StepResult


class LocalExecutor(Executor):
    def __init__(self, options: EngineOptions, model: ModelConfig, source: ModelSource) -> None:
        self._step_deadline = step_deadline()
        startup = Startup(make_spec(options, model))
        try:
            survey = startup.survey()
            sizing = startup.fit(survey)
            self.capacity = sizing.capacity
            log_memory(survey, sizing, startup.spec)
            for note in option_notes(survey, sizing, startup.compilation):
                log.info("%s", note)
            startup.probe()
            startup.load(None if options.load_format == "dummy" else source.weight_files(), self.capacity)
            log_graphs(startup.capture(), options.verify_graphs, self.capacity.max_num_seqs)
        except BaseException:
            startup.workers.close()
            raise
        self.workers = startup.workers

    def submit(self, plan: StepPlan) -> None:
        self.workers.send("execute", plan)

    def collect(self) -> StepResult:
        return self.workers.receive(self._step_deadline)[0]

    def graph_report(self) -> dict[str, Any]:
        return self.workers.call("graph_report", timeout=self._step_deadline)[0]

    def profile(self, keep_measuring: bool) -> dict[str, float]:
        return self.workers.call("profile", keep_measuring, timeout=self._step_deadline)[0]

    def close(self) -> None:
        self.workers.close()
