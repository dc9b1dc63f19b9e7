"""Dummy batches on scratch blocks, and the checks of what a model computes from them."""

import math
import random
from array import array
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from jumar.errors import ModelError
from jumar.graphs.recorder import Mismatch, require_same
from jumar.ops.types import KVCache, SamplingInputs
from jumar.steps import HybridSlots
from jumar.worker.buffers import StepInputs
from jumar.worker.host_inputs import Sample, Segment
from jumar.worker.model_runner import ModelRunner
from jumar.worker.shard import StepOutputs

_SCRATCH_BLOCKS = 8
_SCRATCH_STATES = 5
_CANARY = 3.0
_TEMPERATURES = 100.0, 0.0, 1.0  # at the first, even a model that is sure of itself draws almost any token

Shapes = list[list[tuple[int, int]]]


@dataclass(frozen=True)
class DummyBatch:
    segments: list[Segment]
    samples: list[Sample]
    contents: dict[int, float]
    """What each watched block holds beforehand."""
    states: dict[int, float]
    """The same for each watched slot of recurrent state."""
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
        self._last_block = min(self._capacity.num_blocks, self._capacity.num_window_blocks or 1 << 31) - 1
        """Stands for the last of each cache, as window layers may have another number."""
        self._random = random.Random(0)  # every rank makes the same batches

    def shapes(self, one_row_each: bool) -> Shapes:
        """Batches as (rows, earlier positions) a sequence. (1, 0) is a one-token prompt, which looks like a decode."""
        block = self._capacity.block_size
        decode = [(1, block + 2), (1, 0), (1, 3)]
        return [decode, decode[1:]] if one_row_each else [[(3, block - 1), (1, 0), (1, 4)], decode[1::-1]]

    def make(self, shape: Sequence[tuple[int, int]], most_rows: int) -> DummyBatch:
        """As much of the shape as the limits allow, with fresh tokens and blocks."""
        capacity, size = self._capacity, self._capacity.block_size
        # Stray writes land in the first block (a slot of 0) or in the last (a slot of -1).
        canaries = {0, self._last_block} if self._last_block >= 3 else set()
        free = [block for block in range(min(self._last_block + 1, _SCRATCH_BLOCKS)) if block not in canaries]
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
            # The first slot holds trial weights. A graph is captured without them, and verified with them.
            slot = 0 if capacity.max_loras and earlier > 1 else -1
            segments.append(Segment(tokens, length - count, blocks, adapter_slot=slot))
            temperature = _TEMPERATURES[len(samples) % len(_TEMPERATURES)]
            samples.append(Sample(rows + count - 1, temperature, key=self._random.getrandbits(64)))
        contents |= dict.fromkeys(free[:2], torch.nan)
        states = self._add_hybrid_slots(segments) if capacity.is_hybrid else {}
        return DummyBatch(segments, samples, contents, states, seed=segments[0].tokens[0])

    def _add_hybrid_slots(self, segments: list[Segment]) -> dict[int, float]:
        """One slot is read. While others last, states are written to them in mid-sequence too, and two are canaries."""
        count = self._capacity.num_states
        states = dict.fromkeys({0, count - 1} if count > _SCRATCH_STATES else (), _CANARY)
        free = [slot for slot in range(min(count, _SCRATCH_STATES)) if slot not in states]
        self._random.shuffle(free)
        states |= dict.fromkeys(free, torch.nan)
        read = free.pop() if free else -1
        if free:
            states[read] = self._random.randint(1, 8) / 64
        for index, (tokens, start, blocks, _, _) in enumerate(segments):
            writes = {at: free.pop() for at in sorted({start + 1, start + len(tokens)}) if free}
            hybrid = HybridSlots(0, array("i", blocks), read if start else -1, writes)
            segments[index] = segments[index]._replace(hybrid=hybrid)
        return states

    def _blocks_in(self, cache: KVCache, dummy: DummyBatch) -> list[int]:
        is_canary = self._last_block >= 3
        return [cache.num_blocks - 1 if is_canary and b == self._last_block else b for b in dummy.contents]

    def stage(self, dummy: DummyBatch) -> None:
        for layer in self._step.attention.values():
            for block, value in zip(
                self._blocks_in(layer.cache, dummy), dummy.contents.values(), strict=True
            ):
                self._step.ops.fill_block(layer.cache, block, value)
        for stateful in self._step.recurrent.values():
            for slot, value in dummy.states.items():
                stateful.state[slot].fill_(value)
        self._buffers.fill(dummy.segments, dummy.samples)
        if self._step.model.deepstack_layers:  # the first row stands for an image's
            size, generator = self._buffers.replacement_width, torch.Generator().manual_seed(dummy.seed)
            self._buffers.replace_embeddings(0, torch.randn(1, size, generator=generator))
        for index, buffer in enumerate(self._buffers.received):
            generator = torch.Generator().manual_seed(2 * dummy.seed + index)
            buffer.zero_()
            buffer[: dummy.rows].copy_(torch.randn(dummy.rows, buffer.shape[1], generator=generator))

    def run(self, dummy: DummyBatch) -> StepOutputs:
        """Eagerly, and with no padding."""
        self.stage(dummy)
        sequences = len(dummy.segments)
        return self._step(
            self._buffers.cut(dummy.rows, sequences, len(dummy.samples), dummy.rows == sequences)
        )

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
            poison = torch.full((1, 1), torch.nan).expand(padding, self._buffers.replacement_width)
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
        dummy = replace(dummy, contents=contents)
        if _is_finite(dummy, self.run(dummy)):
            return
        culprits: list[str] = []

        def watch(name: str, module: nn.Module, arguments: object, output: object) -> None:
            if not all(_is_sound(leaf) for leaf in tree_leaves(output) if isinstance(leaf, Tensor)):
                culprits.append(name)

        with ExitStack() as hooks:
            for name, module in self._step.modules.items():
                hooks.enter_context(module.register_forward_hook(partial(watch, name)))
            self.run(dummy)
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
        return seen | self._cache_writes(dummy) | self._state_writes(dummy) if reads_cache else seen

    def _cache_writes(self, dummy: DummyBatch) -> dict[str, Tensor]:
        seen = {}
        size, blocks = self._capacity.block_size, list(dummy.contents)
        written = torch.zeros(len(blocks), size, dtype=torch.bool)
        for tokens, start, own, _, _ in dummy.segments:
            for position in range(start, start + len(tokens)):
                written[blocks.index(own[position // size]), position % size] = True
        before = torch.tensor(list(dummy.contents.values())).unsqueeze(1).expand(-1, size)[~written]
        for name, layer in self._step.attention.items():
            after = self._step.ops.read_blocks(layer.cache, self._blocks_in(layer.cache, dummy)).flatten(2)
            # A slot that still holds one value throughout has that value as its least and its greatest.
            for bound in (after.amin(-1), after.amax(-1)):
                if not torch.allclose(bound[~written].float(), before, rtol=0, atol=0, equal_nan=True):
                    raise Mismatch(
                        f"{name} wrote to slots of the KV cache that are not its rows', as padding may"
                    )
            seen[f"KV writes in {name}"] = after[written]
        return seen

    def _state_writes(self, dummy: DummyBatch) -> dict[str, Tensor]:
        seen = {}
        written = [slot for *_, own, _ in dummy.segments if own for slot in own.write_states.values()]
        for name, layer in self._step.recurrent.items():
            for slot, value in dummy.states.items():
                after = layer.state[slot].cpu()
                if slot in written:
                    seen[f"state {slot} of {name}"] = after.clone()
                elif not torch.allclose(
                    torch.stack(after.aminmax()), torch.tensor(value), 0, 0, equal_nan=True
                ):
                    raise Mismatch(
                        f"{name} wrote to a slot of recurrent state that is not its rows', as padding may"
                    )
        return seen
