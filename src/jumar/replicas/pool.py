"""The replicas as one engine, which outlives any of them. A lone engine is a pool of one."""

import asyncio
from collections.abc import Iterable
from typing import Any, Protocol

from jumar.config.deadlines import call_deadline, restart_deadline
from jumar.engine.messages import EngineStats, SequenceRequest
from jumar.errors import EngineError
from jumar.logs import log
from jumar.replicas.channel import Abort, Admitted, ResetPrefixCache, StepReport
from jumar.replicas.process import EngineProcesses
from jumar.replicas.quarantine import Loss
from jumar.replicas.replica import Replica
from jumar.replicas.request_table import Failures, RequestTable
from jumar.replicas.totals import total_graphs, total_stats


class Listener(Protocol):
    """Hears only of sequences that are unfinished, and may call back into the pool."""

    def admitted(self, seq_id: int, replica: int, when: float) -> None: ...

    def stepped(self, step: StepReport) -> None: ...

    def moved(self, seq_id: int) -> None:
        """Its replica was lost. Its next update continues from its last."""

    def failed(self, seq_id: int, error: EngineError) -> None:
        """No update follows."""


class Pool:
    """Used from one event loop, once `start` has returned. Whoever made `processes` stops them after `close`."""

    def __init__(self, processes: EngineProcesses, listener: Listener) -> None:
        options = processes.options
        self.replicas = [Replica(index, processes, self) for index in range(options.data_parallel_size)]
        self.resumed = 0
        self._listener = listener
        self._ledger = RequestTable(len(self.replicas), options.enable_prefix_caching)
        self._call_deadline = call_deadline()
        self._restart_deadline = restart_deadline()
        self._outage: asyncio.TimerHandle | None = None
        """From the loss of the last replica until one has proved itself, so that a crash loop is one outage."""
        self._overdue = False
        self._trouble: Replica = self.replicas[0]

    async def start(self) -> None:
        """Wait until every replica has loaded, or raise what kept one from that."""
        starts = [asyncio.create_task(replica.start()) for replica in self.replicas]
        try:
            await asyncio.gather(*starts)
        except BaseException:
            for start in starts:
                start.cancel()
            self.close()
            raise
        self.capacity = min(
            (replica.capacity for replica in self.replicas), key=lambda own: own.max_model_len
        )

    @property
    def up(self) -> list[Replica]:
        return [replica for replica in self.replicas if replica.up]

    def add(self, requests: Iterable[SequenceRequest]) -> None:
        self._ledger.add(requests)
        self._place()

    def abort(self, seq_ids: Iterable[int]) -> None:
        """No update follows for these sequences. Unknown and finished ids are ignored."""
        commands: dict[int, Abort] = {}
        for seq_id in seq_ids:
            if (index := self._ledger.remove(seq_id)) is not None:
                commands.setdefault(index, Abort([])).seq_ids.append(seq_id)
        for index, command in commands.items():
            self.replicas[index].send(command)

    def reset_prefix_cache(self) -> None:
        self._ledger.router.forget_prefixes()
        for replica in self.up:
            replica.send(ResetPrefixCache())

    def stats(self) -> EngineStats:
        """As last reported. Counters include what lost processes had counted."""
        return total_stats([replica.stats for replica in self.replicas])

    def last_graph_report(self) -> dict[str, Any]:
        report = total_graphs([replica.graphs for replica in self.replicas])
        if len(self.replicas) > 1:
            report["replicas"] = [
                {"up": own.up, "restarts": own.restarts, **own.graphs} for own in self.replicas
            ]
        return report

    async def graph_report(self, timeout: float | None = None) -> dict[str, Any]:
        """A replica that is down or late counts with its last report. If all are late, that is an error."""
        self.check_alive()
        timeout = timeout or self._call_deadline
        if questions := [replica.ask_graphs() for replica in self.up]:
            answered, _ = await asyncio.wait(questions, timeout=timeout)
            if not answered and len(questions) == len(self.replicas):
                raise _silent(timeout)
        return self.last_graph_report()

    def check_alive(self) -> None:
        if error := self._given_up():
            raise error

    async def check_health(self) -> None:
        """A step may be long and a restart longer, so each has its own deadline. Idle engines must answer now."""
        self.check_alive()
        if len(self.up) < len(self.replicas) or any(replica.stepping for replica in self.replicas):
            return
        questions = [replica.ask_graphs() for replica in self.replicas]
        answered, _ = await asyncio.wait(
            questions, timeout=self._call_deadline, return_when=asyncio.FIRST_COMPLETED
        )
        if not answered:
            raise _silent(self._call_deadline)

    def close(self) -> None:
        self.proved()
        for replica in self.replicas:
            replica.close()

    def joined(self, replica: Replica) -> None:
        self._ledger.join(replica.index, replica.capacity)
        self._place()

    def reported(self, replica: Replica, report: Admitted | StepReport) -> None:
        ledger = self._ledger
        if isinstance(report, Admitted):
            for seq_id in filter(ledger.__contains__, report.seq_ids):
                ledger.admit(seq_id)
                self._listener.admitted(seq_id, replica.index, report.when)
            return
        report.updates = [update for update in report.updates if update.seq_id in ledger]
        for update in report.updates:
            ledger.advance(update)
        self._listener.stepped(report)
        self._place()

    def proved(self) -> None:
        if self._outage:
            self._outage.cancel()
            self._outage, self._overdue = None, False

    def lost(self, replica: Replica, loss: Loss) -> None:
        self._trouble = replica
        moved, failures = self._ledger.lose(replica.index, loss)
        self.resumed += len(moved)
        if loss.alone in failures:
            log.error("a request has brought down a replica twice, and gets an error")
        log.info("restarting %s; answers to resume: %d", replica.name, len(moved))
        if not (self.up or self._outage):
            self._outage = asyncio.get_running_loop().call_later(self._restart_deadline, self._run_out)
        for seq_id in moved:
            self._listener.moved(seq_id)
        self._fail(failures)
        self._place()

    def _place(self) -> None:
        if not self._ledger.unplaced:
            return
        if error := self._given_up():
            failures = dict.fromkeys(self._ledger.unplaced, error)
            self.abort(failures)
        else:
            commands, failures = self._ledger.place([own.index for own in self.replicas if own.unresponsive])
            for index, command in commands.items():
                self.replicas[index].send(command)
        self._fail(failures)

    def _fail(self, failures: Failures) -> None:
        for seq_id, error in failures.items():
            self._listener.failed(seq_id, error)

    def _run_out(self) -> None:
        self._overdue = True
        self._place()

    def _given_up(self) -> EngineError | None:
        """Restarts go on even so, and one that succeeds ends this."""
        if not self._overdue or self.up:
            return None
        return EngineError(
            f"The engine has stopped, and was not back within {self._restart_deadline:g} s "
            f"(JUMAR_RESTART_TIMEOUT_SECONDS): {self._trouble.trouble}."
        )


def _silent(seconds: float) -> EngineError:
    return EngineError(f"The engine did not answer within {seconds:g} s (VLLM_RPC_TIMEOUT).")
