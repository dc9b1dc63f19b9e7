"""One model on its device: sends each batch to the smallest graph that serves it, or runs it eagerly."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor

from jumar.config.graphs import GraphKind
from jumar.errors import GraphError
from jumar.graph_reports import Fallback, graph_report
from jumar.graphs.guard import Guard
from jumar.graphs.plan import GraphKey, GraphPlan
from jumar.graphs.recorder import Graph, PieceChanged
from jumar.logs import log
from jumar.ops.transfers import Download, Transfers
from jumar.steps import Capacity
from jumar.worker.buffers import InputBuffers, StepInputs
from jumar.worker.host_inputs import Carried, Sample, Segment
from jumar.worker.penalties import Penalties
from jumar.worker.sampler import Sampler
from jumar.worker.shard import ModelShard, StepOutputs


class CapturedStep(NamedTuple):
    graph: Graph
    inputs: StepInputs
    held: Sequence[Tensor] = ()
    """The model's tensors as they were at capture. The graph has only their addresses."""


class ModelRunner:
    """A model with its KV caches, input buffers and graphs: a `StepRunner`. A draft model has a second one."""

    def __init__(self, shard: ModelShard, capacity: Capacity, transfers: Transfers) -> None:
        self.step = step = shard.step
        self.spec = shard.spec
        self.capacity = capacity
        self.is_last_stage = step.is_last_stage
        self.transfers = transfers
        self.download = transfers.download
        shard.allocate_caches(capacity)
        model = step.model
        self.buffers = InputBuffers(
            step.ops,
            transfers,
            capacity,
            model.hidden_size,
            model.position_axes,
            not step.is_first_stage,
            model.deepstack_layers,
        )
        self.sampler = Sampler(step.ops, transfers, model.logits, model.context.group)
        self._draws = step.samples and step.ops.draws_after_step
        self._steps = {"replayed": 0, "eager": 0}
        self.install(GraphPlan(), {}, Guard({}), verified=False)

    def run(
        self,
        segments: Sequence[Segment],
        samples: Sequence[Sample],
        carried: Carried | None = None,
        admits: bool = True,
        amend: Callable[[InputBuffers], None] | None = None,
        reads_all: bool = True,
    ) -> StepOutputs:
        """Launch a step. Its outputs may have padding rows, and are valid until the next step.

        `admits` says that a sequence is new, and `amend` may change the buffers once they are filled.
        `reads_all` says that the hidden states of rows that are not sampled will be read too.
        """
        self.buffers.fill(segments, samples, reads_all)
        if amend:
            amend(self.buffers)
        if carried:
            self.buffers.carry(carried)
        rows = sum([len(segment.tokens) for segment in segments])
        one_row_each = rows == len(segments)
        if captured := self._find(rows, one_row_each):
            if moved := self._guard.changed(in_passing=not admits):
                self._abandon_graphs(
                    f"{moved[0]} is no longer where the graphs read it", "Update weights in place."
                )
            else:
                try:
                    outputs = self.replay(captured, self._plan, samples)
                except PieceChanged as error:
                    # A step overwrites no KV and no state that it reads, so it can be run again.
                    self._abandon_graphs(str(error), "Have that module return tensors of fixed shape.")
                else:
                    self._steps["replayed"] += 1
                    return outputs
        self._steps["eager"] += 1
        outputs = self.step(self.buffers.cut(rows, len(segments), max(1, len(samples)), one_row_each))
        return self.sampler.draw(outputs, samples) if self._draws else outputs

    def probe_rows(self, outputs: StepOutputs, rows: int) -> Download:
        """One value of each row's hidden state. That shows any NaN, which the last norm spreads to all."""
        return self.download(outputs.hidden[:rows, 0].float().contiguous())

    def copy_hidden(self, outputs: StepOutputs, rows: int) -> Tensor:
        """Hidden states that outlast the next step."""
        return outputs.hidden[:rows].clone()

    def new_penalties(self, outputs: StepOutputs) -> Penalties:
        sizes = self.capacity.max_num_seqs, outputs.logits.shape[1]
        return Penalties(self.step.ops, self.transfers, self.buffers.tokens, *sizes)

    def install(
        self, plan: GraphPlan, graphs: dict[GraphKey, CapturedStep], guard: Guard, verified: bool
    ) -> None:
        """Use these graphs from now on."""
        self._plan = plan
        self._guard = guard
        self._verified = verified
        ordered = sorted(graphs, key=lambda key: key.size)
        decode = [key for key in ordered if key.kind is GraphKind.DECODE]
        self._decode_graphs, self._mixed_graphs = (
            ([key.size for key in keys], [graphs[key] for key in keys])
            for keys in (decode, [key for key in ordered if key not in decode])
        )

    def replay(self, captured: CapturedStep, plan: GraphPlan, samples: Sequence[Sample]) -> StepOutputs:
        if plan.support.refresh_host_arguments:
            captured.graph.refresh(captured.inputs.batch)
        if not (captured.graph.has_pieces or self.step.model.keeps_rows_apart):
            outputs = captured.graph.replay()
        else:
            with self.step.live_rows(captured.inputs):
                outputs = captured.graph.replay()
        return self.sampler.draw(outputs, samples) if self._draws else outputs

    def graph_for_any_batch(self) -> CapturedStep | None:
        return self._find(self.capacity.max_num_batched_tokens, one_row_each=False)

    def report(self) -> dict[str, Any]:
        plan = self._plan
        sizes = (key.size for key in plan.graphs)
        return graph_report(
            plan.mode, sizes, self._verified, plan.hazards, plan.hazard_pieces, plan.fallbacks, self._steps
        )

    def _find(self, rows: int, one_row_each: bool) -> CapturedStep | None:
        for sizes, graphs in (
            (self._decode_graphs, self._mixed_graphs) if one_row_each else (self._mixed_graphs,)
        ):
            if (index := bisect_left(sizes, rows)) < len(sizes):
                return graphs[index]
        return None

    def _abandon_graphs(self, reason: str, remedy: str) -> None:
        if self.spec.options.graph_fallback == "error":
            raise GraphError(f"The graphs cannot be replayed: {reason}. {remedy}")
        fallback = Fallback(self._plan.mode.value, reason, remedy)
        log.warning("Running eagerly from now on. %s", fallback)
        eager = replace(GraphPlan(), hazards=self._plan.hazards, fallbacks=(*self._plan.fallbacks, fallback))
        self.install(eager, {}, Guard({}), verified=False)
