"""Gumbel-max sampling without a sort, and logprobs. Rows are cut into chunks, so even one fills the GPU.

Top-k and top-p each look for the highest logit at and above which the tokens reach a goal: a count, or a share of
the weight. A pass settles four bits of that logit, by summing each chunk at 16 thresholds. A graph always holds
every pass, and a row that has no use for one leaves it at once.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra import libdevice

from jumar.backends.cuda.kernels.launcher import Launcher, as_rows, cdiv, padded
from jumar.ops.types import NO_TOKEN, SamplingInputs, Scores

_CHUNK = 4096
_BEST_AT_ONCE = tl.constexpr(128)
_PASSES = {torch.bfloat16: 4, torch.float16: 5}  # their values differ only in the first bits of an fp32
_SIGN = tl.constexpr(-(2**31))
_NO_TOKEN = tl.constexpr(NO_TOKEN)
_STEP_INPUTS = ["temperatures", "top_ks", "top_ps", "min_ps", "keys", "rows"]


@triton.jit
def _flip(bits):
    """Between a float's bits and an integer that sorts as the float does, either way."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def _weight(logit, peak, temperature):
    return tl.exp((logit - peak) / tl.maximum(temperature, 1e-30))


@triton.jit
def _chunk(logits, stride, rows, vocabulary, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """This program's row and tokens, their logits' addresses, and which of those exist.

    On a GPU, what belongs to a row is a scalar: as a tensor, it leads Triton to give each thread a whole chunk.
    The interpreter takes many rows at once, and there it is a column.
    """
    row = tl.program_id(0).to(tl.int64)
    if ROWS > 1:
        row = row * ROWS + tl.arange(0, ROWS)[:, None]
    token = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    return row, token, logits + row * stride + token, (row < rows) & (token < vocabulary)


@triton.jit
def _row_max(x):
    return tl.max(x, -1, keep_dims=len(x.shape) > 1)


@triton.jit
def _row_sum(x):
    return tl.sum(x, -1, keep_dims=len(x.shape) > 1)


@triton.jit
def _any(mask):
    return tl.max(mask.to(tl.int32)) > 0 if len(mask.shape) > 0 else mask


@triton.jit
def _settings(temperatures, top_ks, top_ps, min_ps, row, rows):
    temperature = tl.load(temperatures + row, row < rows, other=0.0)
    top_k = tl.load(top_ks + row, row < rows, other=0).to(tl.float32)
    top_p = tl.load(top_ps + row, row < rows, other=1.0)
    return temperature, top_k, top_p, tl.load(min_ps + row, row < rows, other=0.0)


@triton.jit
def _peak(peaks, row, mask, CHUNKS: tl.constexpr):
    chunk, chunks = tl.arange(0, CHUNKS), tl.num_programs(1)
    return _row_max(tl.load(peaks + row * chunks + chunk, mask & (chunk < chunks), other=-float("inf")))


@triton.jit
def _settled(sums, row, mask, goal, done, BY_MASS: tl.constexpr, PASSES: tl.constexpr, CHUNKS: tl.constexpr):
    """The bits that `done` passes have found. `sums` is [rows, PASSES, chunks, 16]."""
    chunk, chunks = tl.arange(0, CHUNKS)[:, None], tl.num_programs(1)
    bits = (row * 0).to(tl.int32)
    if len(row.shape) > 0:
        row, mask = row[:, :, None], mask[:, :, None]
    places = sums + (row * PASSES * chunks + chunk) * 16 + tl.arange(0, 16)[None, :]
    for index in range(done):
        reached = tl.sum(tl.load(places + index * chunks * 16, mask & (chunk < chunks), other=0.0), -2)
        if BY_MASS:
            goal = tl.where(index == 0, goal * _row_max(reached), goal)  # the very first threshold keeps all
        bits |= tl.maximum(_row_sum((reached >= goal).to(tl.int32)) - 1, 0) << (28 - 4 * index)
    return bits


@triton.jit
def _raised(
    floor, sums, row, mask, goal, peak, temperature, BY_MASS: tl.constexpr, PASSES: tl.constexpr, CHUNKS: tl.constexpr
):  # fmt: skip
    """The least weight that survives a finished search too."""
    if _any(mask):
        bits = _settled(sums, row, mask, goal, PASSES, BY_MASS, PASSES, CHUNKS)
        # Flipping sets a negative logit's unsettled bits, which would take the cut down to the next logit.
        logit = _flip(bits ^ _SIGN) & -(1 << (32 - 4 * PASSES))
        cut = _weight(logit.to(tl.float32, bitcast=True), peak, temperature)
        floor = tl.where(mask & (cut > floor), cut, floor)
    return floor


@triton.jit(do_not_specialize=_STEP_INPUTS)
def _find_peaks(
    logits, stride, rows, vocabulary, temperatures, peaks, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    row, _, places, mask = _chunk(logits, stride, rows, vocabulary, ROWS, COLUMNS)
    random = tl.load(temperatures + row, row < rows, other=0.0) > 0
    values = tl.load(places, mask & random, other=-float("inf")).to(tl.float32)
    tl.store(peaks + row * tl.num_programs(1) + tl.program_id(1), _row_max(values), random)


@triton.jit(do_not_specialize=[*_STEP_INPUTS, "done"])
def _search(
    logits, stride, rows, vocabulary, temperatures, top_ks, top_ps, min_ps, peaks, counts, masses, done,
    BY_MASS: tl.constexpr, PASSES: tl.constexpr, CHUNKS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row, _, places, mask = _chunk(logits, stride, rows, vocabulary, ROWS, COLUMNS)
    temperature, top_k, top_p, floor = _settings(temperatures, top_ks, top_ps, min_ps, row, rows)
    wanted = (temperature > 0) & (top_p < 1 if BY_MASS else top_k > 0)
    if _any(wanted):
        values = tl.load(places, mask, other=0.0).to(tl.float32)
        if BY_MASS:
            peak = _peak(peaks, row, wanted, CHUNKS)
            floor = _raised(
                floor, counts, row, wanted & (top_k > 0), top_k, peak, temperature, False, PASSES, CHUNKS
            )
            weights = _weight(values, peak, temperature)
            amounts, sums, goal = tl.where(mask & (weights >= floor), weights, 0.0), masses, top_p
        else:
            amounts, sums, goal = mask.to(tl.float32), counts, top_k
        ordered = _flip(values.to(tl.int32, bitcast=True))
        threshold = _settled(sums, row, wanted, goal, done, BY_MASS, PASSES, CHUNKS) ^ _SIGN
        targets = sums + ((row * PASSES + done) * tl.num_programs(1) + tl.program_id(1)) * 16
        step = 1 << (28 - 4 * done)
        for digit in range(16):
            tl.store(targets + digit, _row_sum(tl.where(ordered >= threshold, amounts, 0.0)), wanted)
            threshold += step


@triton.jit
def _hash32(x):
    x = (x ^ (x >> 16)) * 0x7FEB352D
    x = (x ^ (x >> 15)) * 0x846CA68B
    return x ^ (x >> 16)


@triton.jit
def _best(scores, tokens):
    """The highest score of each row, and the lowest token that has it."""
    best = _row_max(scores)
    return best, -_row_max(tl.where(scores == best, -tokens, -0x7FFFFFFF))


@triton.jit(do_not_specialize=_STEP_INPUTS)
def _gumbel_max(
    logits, stride, rows, vocabulary, temperatures, top_ks, top_ps, min_ps, peaks, counts, masses,
    keys, scores, winners,
    PASSES: tl.constexpr, CHUNKS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row, token, places, mask = _chunk(logits, stride, rows, vocabulary, ROWS, COLUMNS)
    temperature, top_k, top_p, floor = _settings(temperatures, top_ks, top_ps, min_ps, row, rows)
    values = tl.load(places, mask, other=0.0).to(tl.float32)
    # A logit that is not finite is its own score, with NaN as +inf, so the best score shows a broken row.
    values = tl.where(values == values, values, float("inf"))
    random = temperature > 0
    if _any(random):
        peak = _peak(peaks, row, random, CHUNKS)
        floor = _raised(
            floor, counts, row, random & (top_k > 0), top_k, peak, temperature, False, PASSES, CHUNKS
        )
        floor = _raised(
            floor, masses, row, random & (top_p < 1), top_p, peak, temperature, True, PASSES, CHUNKS
        )
        weights = _weight(values, peak, temperature)
        low = tl.load(keys + 2 * row, random, other=0).to(tl.uint32, bitcast=True)
        high = tl.load(keys + 2 * row + 1, random, other=0).to(tl.uint32, bitcast=True)
        noise = _hash32(_hash32(token.to(tl.uint32) + low) ^ high) >> 1
        exponential = -libdevice.log1p((noise.to(tl.float32) + 0.5) * -(2.0**-31))
        noisy = random & (tl.abs(values) < float("inf"))
        values = tl.where(noisy, tl.where(weights >= floor, weights / exponential, 0.0), values)
    score, winner = _best(tl.where(mask, values, -float("inf")), token)
    place = row * tl.num_programs(1) + tl.program_id(1)
    tl.store(scores + place, score, row < rows)
    tl.store(winners + place, winner, row < rows)


@triton.jit(do_not_specialize=["rows"])
def _pick(scores, winners, rows, chunks, out, ROWS: tl.constexpr, CHUNKS: tl.constexpr):
    row, chunk, places, mask = _chunk(scores, chunks, rows, chunks, ROWS, CHUNKS)
    tokens = tl.load(winners + row * chunks + chunk, mask, other=0x7FFFFFFF)
    score, winner = _best(tl.load(places, mask, other=-float("inf")), tokens)
    tl.store(out + row, tl.where(tl.abs(score) < float("inf"), winner, _NO_TOKEN), row < rows)


def sample(launcher: Launcher, logits: Tensor, inputs: SamplingInputs) -> Tensor:
    logits = as_rows(logits)
    (rows, vocabulary), passes = logits.shape, _PASSES.get(logits.dtype, 8)
    columns = min(padded(vocabulary, 16), _CHUNK)
    tile = {"ROWS": launcher.height(rows, 1, columns), "COLUMNS": columns, "num_warps": 8}
    _, chunks = grid = cdiv(rows, tile["ROWS"]), cdiv(vocabulary, columns)
    constants = {"PASSES": passes, "CHUNKS": padded(chunks), **tile}
    *settings, keys = (column.contiguous() for column in inputs)
    peaks, scores = launcher.empty(rows, chunks), launcher.empty(rows, chunks)
    counts, masses = launcher.empty(rows, passes, chunks, 16), launcher.empty(rows, passes, chunks, 16)
    winners, out = launcher.empty(rows, chunks, dtype=torch.int32), launcher.empty(rows, dtype=torch.int32)

    source = logits, logits.stride(0), rows, vocabulary
    shared = *source, *settings, peaks, counts, masses
    launcher.launch(_find_peaks, grid, *source, settings[0], peaks, **tile)
    for by_mass in (False, True):
        for done in range(passes):
            launcher.launch(_search, grid, *shared, done, BY_MASS=by_mass, **constants)
    launcher.launch(_gumbel_max, grid, *shared, keys, scores, winners, **constants)
    launcher.launch(
        _pick, grid[:1], scores, winners, rows, chunks, out, ROWS=tile["ROWS"], CHUNKS=padded(chunks)
    )
    return out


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
    """Logprobs and ranks from one read of the logits. No softmax of a whole row is written."""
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
