"""Jumar on the stand-in. `run_engine` and `FromHost` run in the process of an `npu_host.call`."""

import logging
import random
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from jumar import LLM, SamplingParams
from jumar.ops.backend import find_backend

SMALL = {"max_num_seqs": 4, "max_num_batched_tokens": 64, "num_gpu_blocks_override": 12}


class Outcome(NamedTuple):
    report: dict
    outputs: list
    log: str


def graphs(mode=None, sizes=(2, 4, 64)):
    chosen = {"cudagraph_mode": mode} if mode else {}
    return {"compilation_config": {"cudagraph_capture_sizes": list(sizes), **chosen}}


def run_engine(model, prompts, params, **options):
    lines, handler = [], logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    logging.getLogger("jumar").addHandler(handler)
    with LLM(model=model, **SMALL | graphs() | options) as llm:
        outputs = llm.generate(prompts, params, use_tqdm=False)
        return Outcome(llm.graph_report(), outputs, "\n".join(lines))


def _to_device(tensor):
    if tensor.device.type != "cpu":
        return tensor
    if 0 in tensor.stride():
        return tensor.to("npu")
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="npu").copy_(tensor)


class FromHost:
    """The back end's operators for a test whose own tensors and arithmetic are on the host.

    Arguments keep their strides on the way. Matrices and caches stay on the device.
    """

    device = torch.device("cpu")

    def __init__(self, dtype):
        self.activation_dtype = dtype
        self._ops = find_backend()().operators(dtype)
        self.write_matrix = self._ops.write_matrix
        self.widest_float = self._ops.widest_float

    def __getattr__(self, name):
        def call(*args, **kwargs):
            args, kwargs = tree_map_only(Tensor, _to_device, (args, kwargs))
            args = [_batch_to_device(a) if hasattr(a, "block_tables") else a for a in args]
            result = getattr(self._ops, name)(*args, **kwargs)
            return result if name.startswith("new_") else tree_map_only(Tensor, Tensor.cpu, result)

        return call

    def add_rows(self, totals, *arguments):
        own = _to_device(totals)
        self._ops.add_rows(own, *map(_to_device, arguments))
        totals.copy_(own.cpu())


def _batch_to_device(batch):
    return type(batch)(**tree_map_only(Tensor, _to_device, vars(batch)))


DTYPES = {"a2": torch.bfloat16, "a3": torch.bfloat16, "310p": torch.float16}

# One token, a prompt in chunks whose answer crosses a block's edge, and decode batches that shrink from three.
PROMPTS = [random.Random(length).choices(range(256), k=length) for length in (1, 9, 125)]
SCORED = [
    SamplingParams(seed=0, max_tokens=n, ignore_eos=True, logprobs=3, prompt_logprobs=3) for n in (9, 4, 6)
]


def assert_served_by(report, mode):
    assert (report["mode"], report["fallbacks"], report["hazards"]) == (mode, [], [])
    assert report["verified"] == (report["steps"]["replayed"] > 0) == (mode != "NONE")
    assert (report["steps"]["eager"] > 0) == (mode in ("NONE", "FULL_DECODE_ONLY"))
