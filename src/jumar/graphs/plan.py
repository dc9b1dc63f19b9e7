"""Choosing which graphs to capture, and what to try next when that fails."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from jumar.config.compilation import GraphSettings
from jumar.config.graphs import GraphKind, GraphMode, GraphSupport
from jumar.graph_reports import CaptureFailure, Fallback, Hazard
from jumar.graphs.findings import OUTSIDE, Findings, merge_findings
from jumar.steps import Capacity

_DEFAULT_LARGEST = 512
_MOST_SHRINKS = 3  # each may cost a reload of the weights

_KINDS = {
    GraphMode.FULL: (GraphKind.WHOLE,),
    GraphMode.FULL_AND_PIECEWISE: (GraphKind.PIECEWISE, GraphKind.DECODE),
    GraphMode.FULL_DECODE_ONLY: (GraphKind.DECODE,),
    GraphMode.PIECEWISE: (GraphKind.PIECEWISE,),
}


class GraphKey(NamedTuple):
    size: int
    kind: GraphKind


@dataclass(frozen=True)
class GraphPlan:
    mode: GraphMode = GraphMode.NONE
    graphs: tuple[GraphKey, ...] = ()
    """Largest first, so that the rest fit in the pool that the first one makes."""
    pieces: dict[GraphKind, frozenset[str]] = field(default_factory=dict)
    support: GraphSupport = field(default_factory=GraphSupport)
    warmups: int = 0
    hazards: tuple[Hazard, ...] = ()
    hazard_pieces: frozenset[str] = frozenset()
    fallbacks: tuple[Fallback, ...] = ()


def default_sizes(largest: int) -> list[int]:
    return sorted({size for size in (1, 2, 4, *range(8, largest, 8)) if size < largest} | {largest})


def largest_size(config: GraphSettings, capacity: Capacity) -> int:
    """The most rows that any graph will have, on a device that computes its padding."""
    if config.mode is GraphMode.NONE:
        return 0
    wanted = max(config.sizes or [config.max_size or max(_DEFAULT_LARGEST, capacity.max_num_seqs)])
    return min(wanted, config.max_size or wanted, capacity.max_num_batched_tokens)


def drop_one_size(sizes: Sequence[int], keep: int) -> list[int]:
    """Drop the size whose batches would be padded by the smallest factor. The largest stays, and `keep` too."""
    cost = {
        size: (size == keep, sizes[i + 1] / (sizes[i - 1] if i else 0.25))
        for i, size in enumerate(sizes[:-1])
    }
    dropped = min(cost, key=lambda size: (cost[size], -size))
    return [size for size in sizes if size != dropped]


class GraphPlanner:
    """Chooses the graphs to capture, from all ranks' findings and failures. Every rank gets the same plan."""

    def __init__(
        self,
        config: GraphSettings,
        support: GraphSupport,
        capacity: Capacity,
        findings: Findings,
        attention: frozenset[str],
        models: int = 1,
        stages: Sequence[frozenset[str]] = (),
    ) -> None:
        """Each of the `models` that the findings cover has a graph of its own at every size.

        A pipeline's `stages` each have those modules, and a device to themselves.
        """
        self._stages = stages
        self._models = models
        self._config = config
        self._support = support
        self._capacity = capacity
        self._findings = findings
        self._attention = attention
        self._hazards = findings.hazards
        self._pieces = findings.pieces
        self._max_runs = support.max_runs
        self._shrinks = 0
        self._fallbacks: list[Fallback] = []
        self._modes = list(_KINDS)[list(GraphMode).index(config.mode or support.default_mode) :]
        unsupported = {"any": set(), "decode": {GraphKind.WHOLE}, "none": {GraphKind.WHOLE, GraphKind.DECODE}}
        self._rule_out(unsupported[support.attention])
        if config.mode in _KINDS and config.mode not in self._modes:
            batches = "any batch" if support.attention == "none" else "batches with prompts"
            reason = f"this device cannot capture attention for {batches}"
            self._fallbacks.append(Fallback(config.mode.value, reason, "Leave cudagraph_mode unset."))

    def plan(self) -> GraphPlan:
        if self._modes and (obstacle := self._obstacle()):
            self._modes = []
            self._fallbacks.append(Fallback("all graphs", *obstacle))
        while self._modes:
            mode = self._modes[0]
            if graphs := self._fit(mode):
                pieces = {kind: self._pieces_of(kind) for kind in _KINDS[mode]}
                shown = frozenset(self._findings.outermost(self._pieces))
                learned = self._hazards, shown, tuple(self._fallbacks)
                warmups = max(self._config.warmups, self._support.warmups)
                return GraphPlan(mode, graphs, pieces, self._support, warmups, *learned)
            reason = (
                f"even one size needs more than the {self._max_runs} captured runs that the device can hold"
            )
            self._fallbacks.append(Fallback(mode.value, reason, "Choose a mode with fewer eager pieces."))
            del self._modes[0]
        return GraphPlan(hazards=self._hazards, fallbacks=tuple(self._fallbacks))

    def step_down(self, failed: GraphPlan, failure: CaptureFailure) -> None:
        """More eager pieces if they would help; else fewer sizes, a simpler mode, and at last none."""
        self._hazards = tuple(dict.fromkeys(self._hazards + failure.hazards))
        if failure.more_pieces - self._pieces:
            self._pieces |= failure.more_pieces
            return
        sizes = {key.size for key in failed.graphs}
        if failure.exhausted and failure.captured_runs and len(sizes) > 1 and self._shrinks < _MOST_SHRINKS:
            self._shrinks += 1
            self._max_runs = max(1, failure.captured_runs * 3 // 4)  # with room for what else the device runs
            lost = f"some of the {len(sizes)} capture sizes"
        else:
            lost = failed.mode.value
            self._modes.remove(failed.mode)
            # A crash does not say which kind of graph it was. Nor does a hang, but that is too slow to repeat.
            self._rule_out(
                {failure.kind} if failure.kind else set(_KINDS[failed.mode] if failure.hung else ())
            )
        self._fallbacks.append(Fallback(lost, failure.reason, failure.remedy))

    def learn(self, findings: Findings, support: GraphSupport) -> None:
        """Take in a further audit, and what the back end declares in its light."""
        self._findings = merge_findings([self._findings, findings])
        self._support = support
        self._hazards = tuple(dict.fromkeys(self._hazards + findings.hazards))
        self._pieces |= findings.pieces

    def _obstacle(self) -> tuple[str, str] | None:
        """The reason and the remedy, if there is no point in capturing anything."""
        if self._findings.error:
            return f"the audit failed with {self._findings.error}", "Pass enforce_eager=True to skip it."
        if self._pieces & {OUTSIDE, ""}:  # with the root as a piece, the graphs would hold none of the model
            reason = "no submodule with results of fixed shape encloses the hazards"
            return reason, "Rewrite them, or move them into such a submodule."
        return None

    def _rule_out(self, kinds: set[GraphKind]) -> None:
        self._modes = [mode for mode in self._modes if not kinds.intersection(_KINDS[mode])]

    def _pieces_of(self, kind: GraphKind) -> frozenset[str]:
        if kind is not GraphKind.PIECEWISE:
            return self._pieces
        names = {
            op.replace("::", ".").removeprefix("aten.").split(".")[0]
            for op in self._config.splitting_ops or ()
        }
        asked = {self._findings.enclose(stack) for name, stack in self._findings.operators if name in names}
        split = self._config.splits_attention or self._support.attention != "any" or self._config.mode is None
        return self._pieces | (asked - {OUTSIDE, ""}) | (self._attention if split else frozenset())

    def _wanted_sizes(self) -> list[int]:
        config, capacity = self._config, self._capacity
        limit = min(capacity.max_num_batched_tokens, config.max_size or capacity.max_num_batched_tokens)
        if config.sizes:
            return sorted({min(size, limit) for size in config.sizes if size <= (config.max_size or size)})
        if not (self._support.skips_padding or config.max_size):
            limit = min(limit, max(_DEFAULT_LARGEST, capacity.max_num_seqs))
        sizes = sorted(
            {*default_sizes(min(limit, _DEFAULT_LARGEST)), min(limit, capacity.max_num_seqs), limit}
        )
        while len(sizes) > (self._support.max_default_sizes or len(sizes)):
            sizes = drop_one_size(sizes, capacity.max_num_seqs)
        return sizes

    def _runs_per_graph(self, kind: GraphKind) -> int:
        pauses = self._findings.outermost(self._pieces_of(kind))
        by_stage = (sum(name in stage for name in pauses) for stage in self._stages)
        return max(by_stage, default=len(pauses)) + self._models

    def _fit(self, mode: GraphMode) -> tuple[GraphKey, ...]:
        runs = {kind: self._runs_per_graph(kind) for kind in _KINDS[mode]}
        most_sequences = self._capacity.max_num_seqs

        def graphs(sizes: list[int]) -> list[GraphKey]:
            # No decode batch is larger than max_num_seqs, so one graph at or above it is enough.
            decode_limit = next((size for size in sizes if size >= most_sequences), sizes[-1])
            keys = [GraphKey(size, kind) for size in reversed(sizes) for kind in runs]
            return [key for key in keys if key.kind is not GraphKind.DECODE or key.size <= decode_limit]

        wanted = sizes = self._wanted_sizes()
        while self._max_runs is not None and sum(runs[key.kind] for key in graphs(sizes)) > self._max_runs:
            if len(sizes) == 1:
                return ()
            sizes = drop_one_size(sizes, most_sequences)
        if self._config.sizes and sizes != wanted and not self._shrinks:
            lost = f"capture sizes {sorted(set(wanted) - set(sizes))}"
            fallback = Fallback(lost, f"the device holds {self._max_runs} captured runs", "List fewer sizes.")
            self._fallbacks += [fallback] * (fallback not in self._fallbacks)
        return tuple(graphs(sizes))
