"""Made-up batches on scratch blocks, and the verification of a graph with them."""

import math
import random
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from jumar.errors import ModelError
from jumar.graphs.verify import Mismatch, require_same
from jumar.steps import Capacity
from jumar.worker.buffers import Draw, InputBuffers, Segment, StepInputs
from jumar.worker.step import Step, StepOutputs

_SCRATCH_BLOCKS = 8
_CANARY = 3.0


@dataclass(frozen=True)
class DummyBatch:
    segments: list[Segment]
    draws: list[Draw]
    contents: dict[int, float]
    """What each watched block holds beforehand."""
    seed: int
    """Of what a pipeline's later stages receive."""

    @property
    def rows(self) -> int:
        return sum(len(segment.tokens) for segment in self.segments)


def _is_sound(values: Tensor) -> bool:
    """-inf is how a mask or a logit rules something out."""
    return not values.is_floating_point() or bool((values.cpu() < math.inf).all())


def _is_finite(trial: DummyBatch, outputs: StepOutputs) -> bool:
    states = [part[: trial.rows].cpu() for part in (outputs.hidden, outputs.residual) if part is not None]
    return all(part.isfinite().all() for part in states) and _is_sound(outputs.logits[: len(trial.draws)])


class DummyBatches:
    def __init__(self, step: Step, buffers: InputBuffers, capacity: Capacity, vocab_size: int) -> None:
        self._step = step
        self._buffers = buffers
        self._capacity = capacity
        self._vocab_size = vocab_size
        self._random = random.Random(0)  # every rank makes the same trials

    def shapes(self, one_row_each: bool) -> list[list[tuple[int, int]]]:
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
        draws: list[Draw] = []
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
            draws.append(Draw(rows + count - 1, temperature=len(draws) % 2, key=self._random.getrandbits(64)))
        contents |= dict.fromkeys(free[:2], torch.nan)
        return DummyBatch(segments, draws, contents, seed=segments[0].tokens[0])

    def stage(self, trial: DummyBatch) -> None:
        for layer in self._step.attention.values():
            for block, value in trial.contents.items():
                self._step.ops.fill_block(layer.cache, block, value)
        self._buffers.fill(trial.segments, trial.draws)
        for index, buffer in enumerate(self._buffers.received):
            generator = torch.Generator().manual_seed(2 * trial.seed + index)
            buffer.zero_()
            buffer[: trial.rows].copy_(torch.randn(trial.rows, buffer.shape[1], generator=generator))

    def clear_cache(self) -> None:
        for layer in self._step.attention.values():
            self._step.ops.clear_cache(layer.cache)
        for buffer in self._buffers.received:
            buffer.zero_()

    def verify(
        self, trial: DummyBatch, inputs: StepInputs, replay: Callable[[], StepOutputs], tolerance: float
    ) -> None:
        """Eager execution with ordinary padding must equal a replay with NaN in every padding row."""
        self.stage(trial)
        outputs = self._step(inputs)
        eager = self._observe(trial, outputs)
        if not _is_finite(trial, outputs):
            self.require_finite(trial)
            raise Mismatch("the results are not finite, so padding or a free block may reach real rows")
        self.stage(trial)
        if padding := min(
            len(inputs.tokens) - trial.rows, _SCRATCH_BLOCKS if self._step.skips_padding else 1 << 31
        ):
            poison = torch.full((1, 1), torch.nan).expand(padding, inputs.replacements.shape[1])
            self._buffers.replace_embeddings(trial.rows, poison)
            for buffer in self._buffers.received:
                buffer[trial.rows : trial.rows + padding].fill_(torch.nan)
        replayed = self._observe(trial, replay())
        if tolerance:
            del eager["drawn tokens"]  # a rounding can tip a draw
        for what, expected in eager.items():
            require_same(f"a replay's {what}", expected, replayed[what], tolerance)

    def require_finite(self, trial: DummyBatch) -> None:
        """Run eagerly, with no padding and no NaN in the cache, so that only the model can be at fault."""
        self.clear_cache()
        contents = {block: 0 if math.isnan(value) else value for block, value in trial.contents.items()}
        self.stage(replace(trial, contents=contents))
        sequences = len(trial.segments)
        inputs = self._buffers.cut(trial.rows, sequences, len(trial.draws), trial.rows == sequences)
        if _is_finite(trial, self._step(inputs)):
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

    def _observe(self, trial: DummyBatch, outputs: StepOutputs) -> dict[str, Tensor]:
        seen = {
            "hidden states": outputs.hidden[: trial.rows].cpu().clone(),
            "logits": outputs.logits[: len(trial.draws)].cpu().clone(),
            "drawn tokens": outputs.tokens[: len(trial.draws)].cpu().clone(),
        }
        if outputs.residual is not None:
            seen["residuals"] = outputs.residual[: trial.rows].cpu().clone()
        size, blocks = self._capacity.block_size, list(trial.contents)
        written = torch.zeros(len(blocks), size, dtype=torch.bool)
        for tokens, start, own in trial.segments:
            for position in range(start, start + len(tokens)):
                written[blocks.index(own[position // size]), position % size] = True
        before = torch.tensor(list(trial.contents.values())).unsqueeze(1).expand(-1, size)[~written]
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
