"""One rank's share of making graphs: audit, capture and verify its step, with dummy batches on scratch blocks."""

import math
import random
import traceback
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from jumar.config.graphs import GraphKind, GraphSupport
from jumar.errors import ModelError
from jumar.graph_reports import CaptureFailure, Hazard
from jumar.graphs.findings import AllowedHazard, Findings, Stack, audit_pass, merge_findings
from jumar.graphs.guard import Guard
from jumar.graphs.plan import GraphKey, GraphPlan
from jumar.graphs.recorder import LateHazard, Mismatch, PieceChanged, Recorder, require_same
from jumar.ops.backend import Backend
from jumar.ops.operators import Operators
from jumar.ops.types import SamplingInputs
from jumar.worker.buffers import StepInputs
from jumar.worker.host_inputs import Sample, Segment
from jumar.worker.model_runner import CapturedStep, ModelRunner
from jumar.worker.shard import StepOutputs

_CAPTURE_SHAPE = [(1, 1)]  # unlike every batch that verifies
_ROOM_FOR_A_DUMMY = 8
_MISMATCH_REMEDY = (
    "Look for a Python value that changes from step to step, a tensor that is replaced instead of written "
    "in place, or padding rows that reach real ones (docs/graphs.md)."
)
_SCRATCH_BLOCKS = 8
_CANARY = 3.0
_TEMPERATURES = 100.0, 0.0, 1.0  # at the first, even a model that is sure of itself draws almost any token

_Shapes = list[list[tuple[int, int]]]


def _refused_operator(error: Exception, module: str, reason: str) -> Hazard:
    """Names the last line of an operator or a module that ran before the device refused."""
    *_, (frame, line) = (
        (frame, line)
        for frame, line in traceback.walk_tb(error.__traceback__)
        if isinstance(frame.f_locals.get("self"), Operators | nn.Module)
    )
    advice = f"The device refused a call that the audit cannot see into: {reason.rstrip('.')}."
    return Hazard("host_read", frame.f_code.co_name, module, frame.f_code.co_filename, line, advice)


class Capturer:
    """Gives a `ModelRunner` its graphs."""

    def __init__(self, backend: Backend, model: ModelRunner) -> None:
        self._backend = backend
        self._model = model
        self._step, self._buffers = model.step, model.buffers
        self._max_rows = model.capacity.max_num_batched_tokens
        self._dummies = DummyBatches(model)
        self.captured_runs = 0
        """The number of device runs in the graphs that were last installed."""

    def audit(self, graph: GraphKey | None = None) -> Findings:
        """Find the step's hazards, in one pass at that graph's size.

        With no graph it takes two small passes, as a back end may use other operators for decoding.
        """
        passes = []
        for one_row_each in [graph.kind is GraphKind.DECODE] if graph else [False, True]:
            shape = self._dummies.shapes(one_row_each)[0]
            dummy = self._dummies.make(shape, graph.size if graph else self._max_rows)
            self._dummies.stage(dummy)
            passes.append(
                self._audit_pass(
                    self._buffers.cut_padded(graph.size, one_row_each)
                    if graph
                    else self._buffers.cut(dummy.rows, len(dummy.segments), len(dummy.samples), one_row_each)
                )
            )
        return merge_findings(passes)

    def _audit_pass(self, inputs: StepInputs) -> Findings:
        run = partial(self._step, inputs)
        allowed = self._allowed_hazards(self._backend.graph_support(False), inputs.batch.one_row_each)
        try:
            return audit_pass(run, self._step.modules, self._backend.device, allowed)
        except Exception as error:
            reason = f"{type(error).__name__}: {error}"
        run()  # if this raises too, the fault is the model's, and no mode would serve
        return Findings((), frozenset(), (), frozenset(), frozenset(), error=reason)

    def _allowed_hazards(self, support: GraphSupport, one_row_each: bool) -> AllowedHazard:
        attention = self._step.attention
        captured = support.attention == "any" or (support.attention == "decode" and one_row_each)

        def declared(hazard: Hazard, stack: Stack) -> bool:
            refreshed = support.refresh_host_arguments and hazard.kind == "host_value"
            return (refreshed or not captured) and any(name in attention for name in stack)

        return declared

    def capture(self, plan: GraphPlan, findings: Findings | None) -> CaptureFailure | None:
        """Install the plan's graphs, or leave the rank eager and say why they failed."""
        verify = self._model.spec.options.verify_graphs
        self._model.install(plan if not plan.graphs else GraphPlan(), {}, Guard({}), verified=False)
        self._step.skips_padding = plan.support.skips_padding
        if not (plan.graphs and verify):  # verification does this on its way
            shape = self._dummies.shapes(False)[0]
            self._dummies.require_finite(self._dummies.make(shape, self._max_rows))
        if not plan.graphs or findings is None:
            self._dummies.clear_cache()  # of what the audit or an earlier attempt left
            return None
        recorder = Recorder(self._backend.graph_pool(), self._step.modules, self._backend.device)
        graphs: dict[GraphKey, CapturedStep] = {}
        try:
            for key in plan.graphs:
                graphs[key] = self._capture_one(recorder, plan, key)
            guard = Guard(self._step.modules)
            # Only now, as a later capture may have damaged an earlier graph's memory.
            for key, shapes, reads_cache in self._to_verify(plan) if verify else []:
                self._verify(plan, key, graphs[key], shapes, reads_cache)
        except ModelError:
            raise  # no graph mode would help
        except Exception as error:
            failure = self._diagnose(error, key, findings, recorder.failed_in)
            # What worked at a larger size and fails at a smaller one has most likely used something up.
            repeated = key not in graphs and any(done.kind is key.kind for done in graphs)
            return replace(
                failure,
                exhausted=failure.exhausted or repeated,
                captured_runs=recorder.captured_runs,
                kind=key.kind,
                size=key.size,
            )
        if unsteady := guard.changed():
            # The model replaces these as it runs. Verification has shown that the graphs do not mind.
            guard = Guard(self._step.modules, skip=unsteady)
        self._dummies.clear_cache()
        self._model.install(plan, graphs, guard, verify)
        self.captured_runs = recorder.captured_runs
        return None

    def _diagnose(self, error: Exception, key: GraphKey, findings: Findings, stack: Stack) -> CaptureFailure:
        if isinstance(error, LateHazard):
            pieces = frozenset([findings.enclose(error.stack)])
            return CaptureFailure(str(error), hazards=(error.hazard,), more_pieces=pieces, harmless=True)
        if isinstance(error, PieceChanged):
            return CaptureFailure(str(error), more_pieces=findings.widen(error.piece), harmless=True)
        if isinstance(error, Mismatch):
            # Not harmless: the wrong graph, or the NaN that it let through, may have damaged the model.
            reason = f"the {key.kind.value} graph of size {key.size} failed verification: {error}"
            return CaptureFailure(reason, _MISMATCH_REMEDY)
        failure = self._backend.explain(error)
        if not (failure.uncapturable and stack):
            return failure
        # Each further refusal would cost a new worker, so all modules of the culprit's class go together.
        modules = self._step.modules
        alike = (call for call in findings.calls if type(modules.get(call[-1])) is type(modules[stack[-1]]))
        hazard = _refused_operator(error, stack[-1], failure.reason)
        return replace(
            failure, hazards=(hazard,), more_pieces=frozenset(map(findings.enclose, (stack, *alike)))
        )

    def _capture_one(self, recorder: Recorder, plan: GraphPlan, key: GraphKey) -> CapturedStep:
        one_row_each = key.kind is GraphKind.DECODE
        inputs = self._buffers.cut_padded(key.size, one_row_each)
        self._dummies.stage(self._dummies.make(_CAPTURE_SHAPE, key.size))
        run = partial(self._step, inputs)
        for _ in range(plan.warmups):
            run()
        allowed = self._allowed_hazards(plan.support, one_row_each)
        refresh_from = inputs.batch if plan.support.refresh_host_arguments else None
        graph = recorder.capture(run, plan.pieces[key.kind], allowed, refresh_from)
        return CapturedStep(graph, inputs, Guard(self._step.modules).held)

    def _to_verify(self, plan: GraphPlan) -> list[tuple[GraphKey, _Shapes, bool]]:
        """Graphs, each with its batches and with whether what it writes to the cache is checked too."""
        chosen = []
        for kind in plan.pieces:
            shapes = self._dummies.shapes(kind is GraphKind.DECODE)
            keys = sorted(key for key in plan.graphs if key.kind is kind)
            roomy = next((key for key in keys if key.size >= _ROOM_FOR_A_DUMMY), keys[-1])
            if plan.support.verify_every_size:
                watched = keys if plan.support.verify_cache_at_every_size else (roomy, keys[-1])
                chosen += [(key, shapes, key in watched) for key in keys]
            else:
                chosen += [
                    (roomy, shapes[:1], True),
                    (keys[-1] if plan.support.skips_padding else keys[0], shapes[1:], True),
                ]
        return chosen

    def _verify(
        self, plan: GraphPlan, key: GraphKey, captured: CapturedStep, shapes: _Shapes, reads_cache: bool
    ) -> None:
        for index, shape in enumerate(shapes):
            # The first batch leaves room for padding; a later one may fill the graph.
            dummy = self._dummies.make(shape, key.size if index else max(1, key.size - 1))
            replay = partial(self._model.replay, captured, plan, dummy.samples)
            self._dummies.verify(dummy, captured.inputs, replay, plan.support.tolerance, reads_cache)


@dataclass(frozen=True)
class DummyBatch:
    segments: list[Segment]
    samples: list[Sample]
    contents: dict[int, float]
    """What each watched block holds beforehand."""
    seed: int
    """Seeds the rows that a pipeline's later stages receive."""

    @property
    def rows(self) -> int:
        return sum(len(segment.tokens) for segment in self.segments)


def _is_sound(values: Tensor) -> bool:
    """-inf is how a mask or a logit rules something out."""
    return not values.is_floating_point() or bool((values.cpu() < math.inf).all())


def _is_finite(dummy: DummyBatch, outputs: StepOutputs) -> bool:
    states = [part[: dummy.rows].cpu() for part in (outputs.hidden, outputs.residual) if part is not None]
    return all(part.isfinite().all() for part in states) and _is_sound(outputs.logits[: len(dummy.samples)])


class DummyBatches:
    """Makes dummy batches, puts them in a model's buffers and cache, and checks what it computes from them."""

    def __init__(self, model: ModelRunner) -> None:
        self._step, self._buffers, self._capacity = model.step, model.buffers, model.capacity
        self._vocab_size = model.spec.model.vocab_size
        self._random = random.Random(0)  # every rank makes the same batches

    def shapes(self, one_row_each: bool) -> _Shapes:
        """Batches as (rows, earlier positions) a sequence. (1, 0) is a one-token prompt, which looks like a decode."""
        block = self._capacity.block_size
        decode = [(1, block + 2), (1, 0), (1, 3)]
        return [decode, decode[1:]] if one_row_each else [[(3, block - 1), (1, 0), (1, 4)], decode[1::-1]]

    def make(self, shape: Sequence[tuple[int, int]], most_rows: int) -> DummyBatch:
        """As much of the shape as the limits allow, with fresh tokens and blocks."""
        capacity, size = self._capacity, self._capacity.block_size
        # Stray writes land in the first block (a slot of 0) or in the last (a slot of -1).
        canaries = {0, capacity.num_blocks - 1} if capacity.num_blocks > 3 else set()
        free = [block for block in range(min(capacity.num_blocks, _SCRATCH_BLOCKS)) if block not in canaries]
        self._random.shuffle(free)
        contents = dict.fromkeys(canaries, _CANARY)
        segments: list[Segment] = []
        samples: list[Sample] = []
        for count, earlier in shape[: capacity.max_num_seqs]:
            rows = sum(len(segment.tokens) for segment in segments)
            length = min(count + earlier, capacity.max_model_len, len(free) * size)
            count = min(count, length, most_rows - rows)
            if count < 1:
                break
            blocks = [free.pop() for _ in range(-(-length // size))]
            contents |= {block: self._random.randint(-8, 8) / 8 for block in blocks}
            tokens = [self._random.randrange(self._vocab_size) for _ in range(count)]
            segments.append(Segment(tokens, length - count, blocks))
            temperature = _TEMPERATURES[len(samples) % len(_TEMPERATURES)]
            samples.append(Sample(rows + count - 1, temperature, key=self._random.getrandbits(64)))
        contents |= dict.fromkeys(free[:2], torch.nan)
        return DummyBatch(segments, samples, contents, seed=segments[0].tokens[0])

    def stage(self, dummy: DummyBatch) -> None:
        for layer in self._step.attention.values():
            for block, value in dummy.contents.items():
                self._step.ops.fill_block(layer.cache, block, value)
        self._buffers.fill(dummy.segments, dummy.samples)
        for index, buffer in enumerate(self._buffers.received):
            generator = torch.Generator().manual_seed(2 * dummy.seed + index)
            buffer.zero_()
            buffer[: dummy.rows].copy_(torch.randn(dummy.rows, buffer.shape[1], generator=generator))

    def clear_cache(self) -> None:
        for layer in self._step.attention.values():
            self._step.ops.clear_cache(layer.cache)
        for buffer in self._buffers.received:
            buffer.zero_()

    def verify(
        self,
        dummy: DummyBatch,
        inputs: StepInputs,
        replay: Callable[[], StepOutputs],
        tolerance: float,
        reads_cache: bool,
    ) -> None:
        """Eager execution with ordinary padding must equal a replay with NaN in every padding row."""
        self.stage(dummy)
        outputs = self._step(inputs)
        eager = self._observe(dummy, outputs, reads_cache)
        if not _is_finite(dummy, outputs):
            self.require_finite(dummy)
            raise Mismatch("the results are not finite, so padding or a free block may reach real rows")
        self.stage(dummy)
        if padding := min(
            len(inputs.tokens) - dummy.rows, _SCRATCH_BLOCKS if self._step.skips_padding else 1 << 31
        ):
            poison = torch.full((1, 1), torch.nan).expand(padding, inputs.replacements.shape[1])
            self._buffers.replace_embeddings(dummy.rows, poison)
            for buffer in self._buffers.received:
                buffer[dummy.rows : dummy.rows + padding].fill_(torch.nan)
        outputs = replay()
        replayed = self._observe(dummy, outputs, reads_cache)
        for what, expected in eager.items():
            require_same(f"a replay's {what}", expected, replayed[what], tolerance)
        if self._step.samples:
            # From the replay's own logits, as a rounding in them can tip a sample.
            count = len(dummy.samples)
            settings = SamplingInputs._make(column[:count] for column in inputs.sampling)
            drawn = self._step.ops.sample(outputs.logits[:count], settings)
            require_same("a replay's sampled tokens", drawn.cpu(), outputs.tokens[:count].cpu(), 0)

    def require_finite(self, dummy: DummyBatch) -> None:
        """Run eagerly, with no padding and no NaN in the cache, so that only the model can be at fault."""
        self.clear_cache()
        contents = {block: 0 if math.isnan(value) else value for block, value in dummy.contents.items()}
        self.stage(replace(dummy, contents=contents))
        sequences = len(dummy.segments)
        inputs = self._buffers.cut(dummy.rows, sequences, len(dummy.samples), dummy.rows == sequences)
        if _is_finite(dummy, self._step(inputs)):
            return
        culprits: list[str] = []

        def watch(name: str, module: nn.Module, arguments: object, output: object) -> None:
            if not all(_is_sound(leaf) for leaf in tree_leaves(output) if isinstance(leaf, Tensor)):
                culprits.append(name)

        with ExitStack() as hooks:
            for name, module in self._step.modules.items():
                hooks.enter_context(module.register_forward_hook(partial(watch, name)))
            self._step(inputs)
        first = next(filter(None, culprits), "its output")  # the whole model's name is empty
        remedy = "Check that layer's weights and config.json."
        if torch.float16 in (self._step.ops.activation_dtype, self._step.model.context.dtype):
            remedy += " If float16 has overflowed, set dtype to bfloat16 or float32."
        raise ModelError(f"The model computes NaN or infinity on a trial input, first in {first}. {remedy}")

    def _observe(self, dummy: DummyBatch, outputs: StepOutputs, reads_cache: bool) -> dict[str, Tensor]:
        seen = {
            "hidden states": outputs.hidden[: dummy.rows].cpu().clone(),
            "logits": outputs.logits[: len(dummy.samples)].cpu().clone(),
        }
        if outputs.residual is not None:
            seen["residuals"] = outputs.residual[: dummy.rows].cpu().clone()
        return seen | self._cache_writes(dummy) if reads_cache else seen

    def _cache_writes(self, dummy: DummyBatch) -> dict[str, Tensor]:
        seen = {}
        size, blocks = self._capacity.block_size, list(dummy.contents)
        written = torch.zeros(len(blocks), size, dtype=torch.bool)
        for tokens, start, own in dummy.segments:
            for position in range(start, start + len(tokens)):
                written[blocks.index(own[position // size]), position % size] = True
        before = torch.tensor(list(dummy.contents.values())).unsqueeze(1).expand(-1, size)[~written]
        for name, layer in self._step.attention.items():
            after = self._step.ops.read_blocks(layer.cache, blocks).flatten(2)
            # A slot that still holds one value throughout has that value as its least and its greatest.
            for bound in (after.amin(-1), after.amax(-1)):
                if not torch.allclose(bound[~written].float(), before, rtol=0, atol=0, equal_nan=True):
                    raise Mismatch(
                        f"{name} wrote to slots of the KV cache that are not its rows', as padding may"
                    )
            seen[f"KV writes in {name}"] = after[written]
        return seen
