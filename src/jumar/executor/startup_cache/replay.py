"""Runs a saved start: maps its weights, puts this process's addresses in its tapes, and replays them. No torch."""

import hashlib
import mmap
import threading
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, BinaryIO, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from jumar.backends.cpu.native import Kernels
from jumar.backends.cpu.pages import address, misses_huge_pages, move_to_huge_pages, reserve
from jumar.backends.cpu.sampling import HostSampling
from jumar.config.model import ModelConfig
from jumar.config.options import EngineOptions
from jumar.executor.executor import Executor
from jumar.steps import Capacity, StepPlan, StepResult
from jumar.worker.host_buffers import HostBuffers
from jumar.worker.host_inputs import Sample, Segment
from jumar.worker.masks import Grammars
from jumar.worker.penalties import Penalties
from jumar.worker.runner import PlanRunner
from jumar.worker.sampler import Sampler
from jumar.worker.speculation.ngram import NgramProposer

_POPULATE_READ = 22  # MADV_POPULATE_READ, which Python's mmap module does not name
_PROBE_ROWS = 3
# Small pages cost a step about 6%, and copying the weights costs some tens of steps.
_STEPS_BEFORE_COPYING = 500


def probe_batch(capacity: Capacity, vocab_size: int) -> tuple[list[Segment], list[Sample]]:
    rows = min(_PROBE_ROWS, capacity.max_num_batched_tokens, capacity.max_model_len)
    tokens = [vocab_size * row // (rows + 1) for row in range(1, rows + 1)]
    return [Segment(tokens, 0, range(-(-rows // capacity.block_size)))], [Sample(rows - 1)]


def probe_digest(step_logits: NDArray[Any], prompt_logits: NDArray[Any]) -> str:
    return hashlib.sha256(step_logits[0].tobytes() + prompt_logits[0].tobytes()).hexdigest()


def _map(weights: BinaryIO) -> memoryview:
    """Private, so that no write could reach the file. Processes still share every page, as none is written."""
    mapping = mmap.mmap(weights.fileno(), 0, flags=mmap.MAP_PRIVATE)
    for advice in (getattr(mmap, "MADV_HUGEPAGE", mmap.MADV_NORMAL), _POPULATE_READ):
        with suppress(OSError):  # both are Linux's, and only save time
            mapping.madvise(advice)
    return memoryview(mapping)


def _head_logits(
    kernels: Kernels, tape: bytes, arrays: dict[str, NDArray[Any]], hidden: NDArray[Any]
) -> NDArray[Any]:
    arrays["head_rows"][0] = rows = len(hidden)
    arrays["head_hidden"][:rows] = hidden
    kernels.run(tape)
    return arrays["head_logits"][:rows]


class _Outputs(NamedTuple):
    hidden: NDArray[Any]
    logits: NDArray[Any]
    tokens: NDArray[Any]


class TapeRunner:
    """A `StepRunner` on two tapes: the step's, and the output head's for prompt logprobs."""

    is_last_stage = True

    def __init__(self, manifest: dict[str, Any], weights: BinaryIO, kernels: Kernels) -> None:
        self.kernels = kernels
        self.steps = 0
        self._capacity = Capacity(**manifest["capacity"])
        self._buffers = HostBuffers(self._capacity, manifest["position_axes"])
        self._regions = {name: reserve(size) for name, size in manifest["scratch"].items()}
        self._regions |= {
            name: part.data.cast("B") for name, part in self._buffers.arrays.items() if part.size
        }
        self._regions["weights"] = _map(weights)
        self._step, head = (self._link(manifest["tapes"][name]) for name in ("step", "head"))
        arrays = {
            name: np.ndarray(shape, dtype, self._regions[region], offset, strides)
            for name, ((region, offset), shape, strides, dtype) in manifest["arrays"].items()
        }
        self._outputs = _Outputs(*(arrays[name] for name in _Outputs._fields))
        # Not a method: the sampler would close a cycle, which would keep the weights and the KV cache after `close`.
        self._logits = partial(_head_logits, kernels, head, arrays)
        self._ops = cast(Any, HostSampling(kernels))  # in place of both `Operators` and `Transfers`
        self.download = self._ops.download
        self.sampler = Sampler(self._ops, self._ops, cast(Any, self._logits))

    def _link(self, launches: list[list[Any]]) -> bytes:
        bases = {name: address(memory) for name, memory in self._regions.items()}
        tape = []
        for kernel, *saved in launches:
            live, rows, *words = (
                bases[word[0]] + word[1] if isinstance(word, list) else word for word in saved
            )
            tape.append(self.kernels.encode(kernel, live, rows, words))
        return b"".join(tape)

    def run(
        self, segments: Sequence[Segment], samples: Sequence[Sample], *_: Any, reads_all: bool = True
    ) -> Any:
        self._buffers.fill(segments, samples, reads_all)
        self.kernels.run(self._step)
        self.steps += 1
        return self._outputs

    def probe_rows(self, outputs: Any, rows: int) -> Callable[[], list[list[Any]]]:
        return self.download(outputs.hidden[:rows, 0])

    def copy_hidden(self, outputs: Any, rows: int) -> Any:
        return outputs.hidden[:rows].copy()

    def new_penalties(self, outputs: Any) -> Penalties:
        sizes = self._capacity.max_num_seqs, outputs.logits.shape[1]
        return Penalties(self._ops, self._ops, self._buffers.input_tokens, *sizes)

    def ask_for_huge_pages(self) -> None:
        """If the file system gives none, trade the shared weights for a copy on them, while steps go on."""
        weights, runner = self._regions["weights"], weakref.ref(self)

        def move() -> None:
            if misses_huge_pages(weights):
                move_to_huge_pages(weights, lambda: bool(runner()) and threading.main_thread().is_alive())

        threading.Thread(target=move, name="jumar-huge-pages").start()

    def probe(self) -> str:
        outputs = self.run(*probe_batch(self._capacity, self._outputs.logits.shape[1]))
        self.steps = 0
        return probe_digest(outputs.logits, self._logits(outputs.hidden[:1]))


class CachedExecutor(Executor):
    """Runs plans in this process, with the same runner as a `Worker`."""

    def __init__(
        self,
        tapes: TapeRunner,
        capacity: Capacity,
        options: EngineOptions,
        model: ModelConfig,
        report: dict[str, Any],
    ) -> None:
        self.capacity = capacity
        self._tapes, self._report = tapes, report
        drafts = options.speculation
        proposer = NgramProposer(drafts.prompt_lookup_min, drafts.prompt_lookup_max) if drafts else None
        grammars = Grammars(options, model, capacity.max_num_seqs, True)
        grammars.index_if_expected()
        self._runner = PlanRunner(tapes, proposer, grammars)
        self._plans: deque[StepPlan] = deque()
        self._may_copy_weights = options.data_parallel_size == 1  # replicas go on sharing theirs

    def submit(self, plan: StepPlan) -> None:
        if self._may_copy_weights and self._tapes.steps >= _STEPS_BEFORE_COPYING:
            self._may_copy_weights = False
            self._tapes.ask_for_huge_pages()
        self._plans.append(plan)

    def collect(self) -> StepResult:
        return self._runner.execute(self._plans.popleft())

    def abandon(self) -> None:
        self._plans.clear()

    def control(self, name: str, *args: Any) -> Any:
        return getattr(self, name)(*args)

    def graph_report(self) -> dict[str, Any]:
        return self._report | {"steps": {"replayed": self._tapes.steps, "eager": 0}}

    def profile(self, keep_measuring: bool) -> dict[str, float]:
        return self._tapes.kernels.profile(keep_measuring)

    def close(self) -> None:
        vars(self).pop("_runner", None)
        vars(self).pop("_tapes", None)
