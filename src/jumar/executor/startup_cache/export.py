"""Describes a worker's tapes and weights as plain data, in which each address is a region and an offset."""

import ctypes
from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import asdict
from typing import Any, NamedTuple

import torch
from torch import Tensor

from jumar.backends.cpu.tape import Tape
from jumar.executor.startup_cache.replay import probe_batch, probe_digest
from jumar.executor.startup_cache.store import Unusable
from jumar.worker.sampler import PROMPT_ROWS_AT_ONCE
from jumar.worker.worker import Worker

_ALIGNMENT = 64


class Export(NamedTuple):
    manifest: dict[str, Any]
    weights: list[bytes | memoryview]
    """The file's contents, as views of the worker's own memory."""
    tapes: list[Tape]
    """These keep that memory alive."""


def _span(tensor: Tensor) -> tuple[int, int]:
    storage = tensor.untyped_storage()
    return storage.data_ptr(), storage.nbytes()


class _Regions:
    """Finds which region an address lies in. All memory that is not named is constant, and goes in "weights"."""

    def __init__(self, named: dict[str, tuple[int, int]], held: Iterable[Tensor]) -> None:
        self._spans = sorted((start, start + size, name, 0) for name, (start, size) in named.items() if size)
        constant: list[list[int]] = []
        for start, size in sorted(set(map(_span, held))):
            if constant and start < constant[-1][1]:
                constant[-1][1] = max(constant[-1][1], start + size)
            elif size and not self._find(start):
                constant.append([start, start + size])
        self.weights: list[bytes | memoryview] = []
        offset = 0
        for start, end in constant:
            gap = (start - offset) % _ALIGNMENT
            self.weights += [bytes(gap), memoryview((ctypes.c_ubyte * (end - start)).from_address(start))]
            self._spans.append((start, end, "weights", offset + gap))
            offset += gap + end - start
        self.weights.append(bytes(_ALIGNMENT))
        self._spans.sort()

    def _find(self, address: int) -> list[Any] | None:
        start, end, name, offset = self._spans[
            bisect_right(self._spans, address, key=lambda span: span[0]) - 1
        ]
        return [name, offset + address - start] if start <= address < end else None

    def locate(self, address: int) -> list[Any]:
        if found := self._find(address):
            return found
        raise Unusable("its graph reads memory that it does not hold")

    def launches(self, tape: Tape) -> list[list[Any]]:
        return [
            [
                kernel,
                *(
                    self.locate(word) if kind == "Q" and word else word
                    for kind, word in zip(kinds, words, strict=True)
                ),
            ]
            for kernel, kinds, words in tape.launches()
        ]

    def array(self, tensor: Tensor) -> list[Any]:
        array = tensor.numpy()
        return [self.locate(tensor.data_ptr()), array.shape, array.strides, array.dtype.name]


@torch.inference_mode(False)
@torch.no_grad()
def export(worker: Worker) -> Export:
    """Call before the worker's first plan, as the probe batch writes to the first KV blocks."""
    runner = worker.model_runner
    step, model = runner.step, runner.step.model
    captured = runner.graph_for_any_batch()
    tape = captured and not captured.graph.has_pieces and captured.graph.runs[0]
    if not (captured and isinstance(tape, Tape) and tape.is_native):
        raise Unusable("some of its steps run torch's operators, or have no graph")

    rows, hidden = torch.zeros(1, dtype=torch.int32), torch.empty(PROMPT_ROWS_AT_ONCE, model.hidden_size)
    pool = worker.backend.graph_pool()
    pool.begin()
    try:
        with step.ops.live_rows(rows, len(hidden)):
            logits = model.logits(hidden)
    finally:
        head = pool.end()
    assert isinstance(head, Tape) and head.is_native  # the step's tape has the same launches

    runner.buffers.fill(*probe_batch(runner.capacity, logits.shape[1]))
    outputs = captured.graph.replay()
    probe = probe_digest(outputs.logits.numpy(), model.logits(outputs.hidden[:1]).numpy())

    written = [
        rows,
        hidden,
        runner.buffers.replaced_rows,
        *(layer.state for layer in step.recurrent.values()),
    ]
    written += [part for layer in step.attention.values() for part in layer.cache.data]
    spans = [*map(_span, written), *tape.arena.spans(), *head.arena.spans()]
    scratch = {f"scratch {index}": span for index, span in enumerate(spans)}
    inputs = {name: (part.ctypes.data, part.nbytes) for name, part in runner.buffers.arrays.items()}
    regions = _Regions(scratch | inputs, tape.held + head.held)
    arrays = {"hidden": outputs.hidden, "logits": outputs.logits, "tokens": outputs.tokens}
    arrays |= {"head_rows": rows, "head_hidden": hidden, "head_logits": logits}
    manifest = {
        "capacity": asdict(runner.capacity),
        "position_axes": model.position_axes,
        "scratch": {name: size for name, (_, size) in scratch.items() if size},
        "tapes": {"step": regions.launches(tape), "head": regions.launches(head)},
        "arrays": {name: regions.array(tensor) for name, tensor in arrays.items()},
        "probe": probe,
    }
    return Export(manifest, regions.weights, [tape, head])
