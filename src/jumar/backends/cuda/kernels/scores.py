"""Logprobs and ranks from one read of the logits, chunk by chunk. No softmax of a whole row is written."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from jumar.backends.cuda.kernels.launcher import Launcher, as_rows, cdiv, padded
from jumar.ops.types import Scores

_CHUNK = 4096
_BEST_AT_ONCE = tl.constexpr(128)


@triton.jit(do_not_specialize=["tokens"])
def _summarize(logits, stride, vocabulary, tokens, peaks, totals, betters, CHUNK: tl.constexpr):
    row, token = tl.program_id(0).to(tl.int64), tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    values = tl.load(logits + row * stride + token, token < vocabulary, other=-float("inf")).to(tl.float32)
    own = tl.load(logits + row * stride + tl.load(tokens + row)).to(tl.float32)
    peak = tl.maximum(tl.max(values, 0), -3e38)  # a whole chunk may be banned
    place = row * tl.num_programs(1) + tl.program_id(1)
    tl.store(peaks + place, peak)
    tl.store(totals + place, tl.sum(tl.exp(values - peak), 0))
    tl.store(betters + place, tl.sum((values > own).to(tl.int32), 0))


@triton.jit(do_not_specialize=["tokens", "best", "k", "best_logprobs"])
def _finish(
    logits, stride, tokens, peaks, totals, betters, chunks, best, k, logprobs, ranks, best_logprobs,
    CHUNKS: tl.constexpr,
):  # fmt: skip
    row, chunk = tl.program_id(0).to(tl.int64), tl.arange(0, CHUNKS)
    place, used = row * chunks + chunk, chunk < chunks
    own_peaks = tl.load(peaks + place, used, other=-float("inf"))
    peak = tl.max(own_peaks, 0)
    log_total = tl.log(tl.sum(tl.load(totals + place, used, other=0.0) * tl.exp(own_peaks - peak), 0))
    own = tl.load(logits + row * stride + tl.load(tokens + row)).to(tl.float32)
    tl.store(logprobs + row, own - peak - log_total)
    tl.store(ranks + row, tl.sum(tl.load(betters + place, used, other=0), 0) + 1)
    for start in range(0, k, _BEST_AT_ONCE):
        index = start + tl.arange(0, _BEST_AT_ONCE)
        values = tl.load(best + row * k + index, index < k, other=0.0).to(tl.float32)
        tl.store(best_logprobs + row * k + index, values - peak - log_total, index < k)


def score(launcher: Launcher, logits: Tensor, tokens: Tensor, k: int) -> Scores:
    logits, tokens, empty = as_rows(logits), tokens.contiguous(), launcher.empty
    rows, vocabulary = logits.shape
    chunks, (best, best_tokens) = cdiv(vocabulary, _CHUNK), logits.topk(k)
    parts = empty(rows, chunks), empty(rows, chunks), empty(rows, chunks, dtype=torch.int32)
    out = Scores(empty(rows), empty(rows, dtype=torch.int64), best_tokens, empty(rows, k))
    source = logits, logits.stride(0)
    launcher.launch(
        _summarize, (rows, chunks), *source, vocabulary, tokens, *parts, CHUNK=_CHUNK, num_warps=8
    )
    results = out.logprob, out.rank, out.top_logprobs
    arguments = *source, tokens, *parts, chunks, best.contiguous(), k, *results
    launcher.launch(_finish, (rows,), *arguments, CHUNKS=padded(chunks))
    return out
