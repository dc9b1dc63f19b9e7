"""The engines take turns on one shape at one precision."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

from comparison.engines import Engine
from comparison.limits import Gauge
from comparison.results import MACHINE, Recorder
from comparison.shapes import Shape
from comparison.workloads import FIRST_START, START_UP, WORKLOADS, applies, figures, rates
from comparison.workspace import Unavailable, say
from jumar.cli.bench import FIRST_TOKEN, WARM_UP, BenchProcess, import_torch_seconds
from jumar.errors import JumarError

Entrant = tuple[Engine, str]
"""An engine and one of its variants. Each has a process of its own."""


@dataclass(frozen=True)
class Rules:
    workloads: list[str]
    repeats: int
    row_seconds: float
    """A workload that has taken this long, all engines together, is not repeated again."""
    trial: bool
    """Time every variant, and not only the one that is expected to be best."""


@dataclass
class Contest:
    shape: Shape
    bits: int
    engines: list[Engine]
    rules: Rules
    gauge: Gauge
    recorder: Recorder
    _failures: dict[Entrant, str] = field(default_factory=dict)

    def run(self) -> None:
        if workloads := [w for w in self.rules.workloads if w != START_UP and applies(w, self.shape)]:
            self._time_workloads(workloads)
        if START_UP in self.rules.workloads:
            self._time_start_up()

    def _time_workloads(self, workloads: list[str]) -> None:
        runners: dict[Entrant, BenchProcess] = {}
        with ExitStack() as stack:
            for workload in workloads:
                if workload != "16-way":  # which has no limit to be held against
                    self._measure_limits()
                for entrants in self._rounds(workload):
                    for entrant in self._still_running(entrants, workload):
                        with self._excused(entrant, workload):
                            if entrant not in runners:
                                runners[entrant] = stack.enter_context(self._start(entrant))
                                runners[entrant].run(WARM_UP)
                            self._time(entrant, runners[entrant], workload)

    def _time(self, entrant: Entrant, runner: BenchProcess, workload: str) -> None:
        runner.run(FIRST_TOKEN)  # weights that are a mapped file may have left memory since the last turn
        reply = runner.run(WORKLOADS[workload])
        for figure, rate in rates(workload, reply).items():
            self._record(figure, entrant, rate)
        # A high-water mark: taken later, it would depend on whether the long workload was chosen.
        if workload == "16-way":
            self._record("peak memory", entrant, reply["peak_bytes"] / 2**20)

    def _time_start_up(self) -> None:
        for entrants in self._rounds(START_UP):
            for entrant in self._still_running(entrants, START_UP):
                with self._excused(entrant, START_UP):
                    engine, variant = entrant
                    launch = engine.launch(self.shape, self.bits, variant)
                    launch.read_model_files()
                    self._record(FIRST_START, entrant, launch.first_start())
                    with launch.start() as runner:
                        self._record(START_UP, entrant, runner.start_seconds)
            self.recorder.add(
                self.shape.name, self.bits, "import torch", MACHINE, value=import_torch_seconds()
            )

    def _measure_limits(self) -> None:
        for limit, value in self.gauge.read().items():
            self.recorder.add(self.shape.name, self.bits, limit, MACHINE, value=value)

    def _rounds(self, workload: str) -> Iterator[list[Entrant]]:
        entrants = [
            (engine, variant)
            for engine in self.engines
            for variant in (engine.variants if self.rules.trial else [engine.best_variant(workload)])
        ]
        deadline = time.monotonic() + self.rules.row_seconds
        for _ in range(self.rules.repeats):
            yield entrants
            if time.monotonic() > deadline:
                return
            # Taking turns to go first cancels a machine that is speeding up or slowing down.
            entrants = [*entrants[1:], entrants[0]]

    def _still_running(self, entrants: list[Entrant], workload: str) -> Iterator[Entrant]:
        for entrant in entrants:
            if entrant in self._failures:
                self._leave_out(entrant, workload)
            else:
                yield entrant

    def _start(self, entrant: Entrant) -> BenchProcess:
        engine, variant = entrant
        launch = engine.launch(self.shape, self.bits, variant)
        if launch.cache:  # or it would be saving its start during the first rounds
            launch.first_start()
        return launch.start()

    @contextmanager
    def _excused(self, entrant: Entrant, workload: str) -> Iterator[None]:
        """An engine that fails drops out of this contest, and the others carry on."""
        try:
            yield
        except (Unavailable, JumarError) as error:
            say(f"{entrant[0].name} is left out of {self.shape.name} in {self.bits} bits: {error}")
            self._failures[entrant] = str(error)
            self._leave_out(entrant, workload)

    def _leave_out(self, entrant: Entrant, workload: str) -> None:
        for figure in figures(workload):
            self.recorder.add(
                self.shape.name, self.bits, figure, entrant[0].name, reason=self._failures[entrant]
            )

    def _record(self, figure: str, entrant: Entrant, value: float) -> None:
        engine, variant = entrant
        say(f"{self.shape.name}, {self.bits} bits, {figure}: {engine.name} ({variant}) {value:.2f}")
        self.recorder.add(self.shape.name, self.bits, figure, engine.name, variant=variant, value=value)
