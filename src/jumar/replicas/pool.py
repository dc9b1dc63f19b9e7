"""The replicas as one engine, which outlives any of them. A lone engine is a pool of one."""

import asyncio
import time
from collections.abc import Callable, Iterable
from typing import Any

from jumar.config.environment import call_deadline, restart_deadline
from jumar.engine.messages import EngineStats, SequenceRequest
from jumar.errors import EngineError
from jumar.logs import log
from jumar.replicas.channel import Abort, Admitted, Dropped, Moved, PoolEvent, StepReport
from jumar.replicas.process import EngineProcesses
from jumar.replicas.quarantine import Loss
from jumar.replicas.replica import Replica
from jumar.replicas.request_table import Failures, RequestTable
from jumar.replicas.totals import total_graphs, total_stats


class Pool:
    """Routes sequences to replicas, and resumes them elsewhere when one is lost.

    Used from one event loop, once `start` has returned. Whoever made `processes` stops them after `close`.
    """

    def __init__(self, processes: EngineProcesses, on_event: Callable[[PoolEvent], object]) -> None:
        """`on_event` may call back into the pool."""
        options = processes.options
        self.replicas = [Replica(index, processes, self) for index in range(options.data_parallel_size)]
        self.resumed = 0
        self._on_event = on_event
        priorities = options.scheduling_policy == "priority"
        self._table = RequestTable(len(self.replicas), options.enable_prefix_caching, priorities)
        self._call_deadline = call_deadline()
        self._restart_deadline = restart_deadline()
        self._outage: asyncio.TimerHandle | None = None
        """From the loss of the last replica until one is stable, so that a crash loop is one outage."""
        self._overdue = False
        self._last_lost: Replica = self.replicas[0]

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
        self._table.add(requests)
        self._place()

    def abort(self, seq_ids: Iterable[int]) -> None:
        """No update follows for these sequences. Unknown and finished ids are ignored."""
        commands: dict[int, Abort] = {}
        for seq_id in seq_ids:
            if (index := self._table.remove(seq_id)) is not None:
                commands.setdefault(index, Abort([])).seq_ids.append(seq_id)
        for index, command in commands.items():
            self.replicas[index].send(command)

    def stats(self) -> EngineStats:
        """The replicas' statistics, as last reported. Counters include what lost processes had counted."""
        return total_stats([replica.stats for replica in self.replicas])

    def last_graph_report(self) -> dict[str, Any]:
        report = total_graphs([replica.graphs for replica in self.replicas])
        if len(self.replicas) > 1:
            report["replicas"] = [
                {"up": own.up, "restarts": own.restarts, **own.graphs} for own in self.replicas
            ]
        return report

    async def control(self, name: str, *args: Any, timeout: float | None = None) -> Any:
        """Call `EngineCore.control` on each replica that is up, and return the first one's result.

        Graph reports are merged instead, with the last known one for a replica that is down or late.
        """
        if name == "reset_prefix_cache":  # commands keep their order, so there is nothing to wait for
            self._table.router.forget_prefixes()
            for replica in self.up:
                replica.control(name)
            return None
        self.check_alive()
        timeout = timeout or self._call_deadline
        if replies := [replica.control(name, *args) for replica in self.up]:
            answered, _ = await asyncio.wait(replies, timeout=timeout)
            if not answered and len(replies) == len(self.replicas):
                raise _silent(timeout)
        if name == "graph_report":
            return self.last_graph_report()
        results = [result for reply in replies if reply.done() and (result := reply.result())]
        if len(results) < len(self.replicas):
            raise EngineError(f"Not every replica has carried out {name}, as one is down or late; try again.")
        for result in results:
            if result.refusal:
                raise result.refusal
        return results[0].value

    def check_alive(self) -> None:
        if error := self._given_up():
            raise error

    async def check_health(self) -> None:
        """Raise unless an idle replica answers now. Steps and restarts have deadlines of their own."""
        self.check_alive()
        if len(self.up) < len(self.replicas) or any(replica.stepping for replica in self.replicas):
            return
        replies = [replica.control("graph_report") for replica in self.replicas]
        answered, _ = await asyncio.wait(
            replies, timeout=self._call_deadline, return_when=asyncio.FIRST_COMPLETED
        )
        if not answered:
            raise _silent(self._call_deadline)

    def close(self) -> None:
        self.end_outage()
        for replica in self.replicas:
            replica.close()

    def joined(self, replica: Replica) -> None:
        self._table.join(replica.index, replica.capacity)
        self._place()

    def reported(self, replica: Replica, report: Admitted | StepReport) -> None:
        table = self._table
        if isinstance(report, Admitted):
            report.seq_ids = [seq_id for seq_id in report.seq_ids if seq_id in table]
            for seq_id in report.seq_ids:
                table.admit(seq_id)
            self._on_event(report)
            return
        report.updates = [update for update in report.updates if update.seq_id in table]
        for update in report.updates:
            table.advance(update)
        self._on_event(report)
        self._place()

    def end_outage(self) -> None:
        if self._outage:
            self._outage.cancel()
            self._outage, self._overdue = None, False

    def lost(self, replica: Replica, loss: Loss) -> None:
        self._last_lost = replica
        moved, failures = self._table.lose(replica.index, loss)
        self.resumed += len(moved)
        if loss.alone in failures:
            log.error("a request has brought down a replica twice, and gets an error")
        log.info("restarting %s; answers to resume: %d", replica.name, len(moved))
        if not (self.up or self._outage):
            self._outage = asyncio.get_running_loop().call_later(self._restart_deadline, self._give_up)
        self._on_event(Moved(moved, time.monotonic()))
        self._fail(failures)
        self._place()

    def _place(self) -> None:
        if not self._table.unplaced:
            return
        if error := self._given_up():
            failures = dict.fromkeys(self._table.unplaced, error)
            self.abort(failures)
        else:
            commands, failures = self._table.place([own.index for own in self.replicas if own.unresponsive])
            for index, command in commands.items():
                self.replicas[index].send(command)
        self._fail(failures)

    def _fail(self, failures: Failures) -> None:
        for seq_id, error in failures.items():
            self._on_event(Dropped(seq_id, error))

    def _give_up(self) -> None:
        self._overdue = True
        self._place()

    def _given_up(self) -> EngineError | None:
        """The error for requests once an outage has lasted too long. Restarts go on, and may end it."""
        if not self._overdue or self.up:
            return None
        return EngineError(
            f"The engine has stopped, and was not back within {self._restart_deadline:g} s "
            f"(JUMAR_RESTART_TIMEOUT_SECONDS): {self._last_lost.trouble}."
        )


def _silent(seconds: float) -> EngineError:
    return EngineError(f"The engine did not answer within {seconds:g} s (VLLM_RPC_TIMEOUT).")
