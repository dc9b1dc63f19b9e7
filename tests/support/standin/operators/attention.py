"""Writing the KV cache, and attention. Lengths that come from the host are read at launch, so capture freezes them.

A query that may see no key gets NaN, as nothing is promised for it.
"""

from itertools import pairwise

import torch

from tests.support.standin.registry import (
    HALVES,
    atb_operator,
    compute,
    expect,
    fault_unless,
    new,
    operator,
    require,
)
from tests.support.standin.runtime import runtime

_MASK_SIDE = 2048


def _attend(query, key, value, scale, hidden=None):
    """[queries, heads, D] over [keys, KV heads, D]. `hidden` is true where a query must not see a key."""
    if not len(key):
        return torch.full(query.shape, torch.nan)
    query = query.float().unflatten(1, (key.shape[1], -1))
    scores = torch.einsum("qhgd,khd->hgqk", query, key.float()) * scale
    if hidden is not None:
        scores = scores.masked_fill(hidden, -torch.inf)
    return torch.einsum("hgqk,khd->qhgd", scores.softmax(-1), value.float()).flatten(1, 2)


def _by_token(cache, tiled):
    """A view that is [blocks, block size, ...], whatever the layout."""
    return cache.transpose(1, 2) if tiled else cache


def _context(cache, table, length, head_size):
    """From [blocks, block size, ...] to one request's [length, KV heads, D]."""
    count = -(-length // cache.shape[1])
    blocks = table[:count].long()
    fault_unless(length >= 0 and count <= len(table), "A length reaches past its block table.")
    fault_unless(((blocks >= 0) & (blocks < len(cache))).all(), "A block is out of range.")
    return cache[blocks].flatten(2).flatten(0, 1)[:length].unflatten(1, (-1, head_size))


def _write(key, value, key_cache, value_cache, slots, tiled):
    size = _by_token(key_cache, tiled).shape[1]
    fault_unless(0 <= slots.min() <= slots.max() < len(key_cache) * size, "A slot is out of range.")
    fault_unless(len(slots.unique()) == len(slots), "Slots must be distinct.")
    for rows, cache in ((key, key_cache), (value, value_cache)):
        cache = _by_token(cache, tiled)
        cache[slots.long() // size, slots.long() % size] = rows.reshape(-1, *cache.shape[2:])


def _check_heads(heads, kv_heads):
    require(kv_heads > 0 and heads % kv_heads == 0 and heads // kv_heads <= 64, "the head counts do not fit")


def _check_caches(key_cache, value_cache, dtype, kv_heads, head_size):
    for name, cache in (("key_cache", key_cache), ("value_cache", value_cache)):
        if runtime.is_310p:
            require(head_size % 16 == 0, "the head size must be a multiple of 16")
            expect(name, cache, dtype, len(key_cache), kv_heads * head_size // 16, None, 16, nz=True)
            size = cache.shape[2]
            require(size in (64, 128) and size * head_size <= 16384, "the block size does not suit a 310P")
        else:
            expect(name, cache, dtype, len(key_cache), key_cache.shape[1], kv_heads, head_size)
        require(cache.is_contiguous(), f"{name} must be contiguous")


def _launch_write(key, value, key_cache, value_cache, slots, slot_dtypes):
    expect("key", key, HALVES, None, None, None)
    expect("value", value, key.dtype, *key.shape)
    expect("the slots", slots, slot_dtypes, len(key))
    _check_caches(key_cache, value_cache, key.dtype, *key.shape[1:])
    runtime.submit("vendor", _write, key, value, key_cache, value_cache, slots, runtime.is_310p)


@operator(
    "npu_scatter_pa_kv_cache(Tensor key, Tensor value, Tensor(a!) key_cache, Tensor(b!) value_cache, "
    "Tensor slot_mapping, *, str? cache_mode='PA_NZ') -> ()",
    on_310p=False,
)
def scatter_pa_kv_cache(key, value, key_cache, value_cache, slots, cache_mode):
    require(cache_mode == "Norm", "these caches need cache_mode='Norm'")
    require(all(x.is_contiguous() for x in (key, value, slots)), "every input must be contiguous")
    _launch_write(key, value, key_cache, value_cache, slots, (torch.int32, torch.int64))


@atb_operator(
    "_npu_reshape_and_cache(Tensor key, Tensor value, Tensor(a!) key_cache, Tensor(b!) value_cache, "
    "Tensor slot_indices) -> ()"
)
def reshape_and_cache(key, value, key_cache, value_cache, slots):
    _launch_write(key, value, key_cache, value_cache, slots, torch.int32)


_FUSED = (
    "Tensor query, Tensor key, Tensor value, *, Tensor? atten_mask=None, SymInt[]? actual_seq_lengths=None, "
    "SymInt[]? actual_seq_lengths_kv=None, Tensor? block_table=None, int num_heads=1, float scale=1.0, "
    'int pre_tokens=2147483647, int next_tokens=2147483647, str input_layout="BSH", '
    "int num_key_value_heads=0, int sparse_mode=0, int block_size=0, bool softmax_lse_flag=False"
)


def _fused_kernel(
    query, key, value, *, atten_mask, actual_seq_lengths, actual_seq_lengths_kv, block_table, num_heads, scale,
    pre_tokens, next_tokens, input_layout, num_key_value_heads, sparse_mode, block_size, softmax_lse_flag,
):  # fmt: skip
    """Check the arguments, and return the kernel with its inputs."""
    require(input_layout == "TND" and not softmax_lse_flag, "the stand-in computes TND, without the lse")
    expect("query", query, HALVES, None, num_heads, None)
    kv_heads, head_size = num_key_value_heads or num_heads, query.shape[2]
    _check_heads(num_heads, kv_heads)
    require(head_size in (128, 192), "TND is documented for head sizes 128 and 192")
    require(actual_seq_lengths and actual_seq_lengths_kv, "both lists of lengths are required")
    spans, lengths = list(pairwise([0, *actual_seq_lengths])), list(actual_seq_lengths_kv)
    require(all(start <= end for start, end in spans), "actual_seq_lengths must be cumulative")
    require(spans[-1][1] == len(query), "the last of actual_seq_lengths must be the number of tokens")
    require(len(lengths) == len(spans) <= 4096, "both lists need one entry a request, and at most 4096")
    if block_table is None:
        expect("key", key, query.dtype, lengths[-1], kv_heads, head_size)
    else:
        one_each = all(end - start <= 1 for start, end in spans)
        sizes = range(16, 1025, 16) if one_each else range(128, 513, 128)
        require(block_size in sizes, f"block_size must be in {sizes}")
        expect("key", key, query.dtype, None, block_size, kv_heads * head_size)
        expect("block_table", block_table, torch.int32, len(spans), None)
        require(max(lengths) <= block_table.shape[1] * block_size, "a length reaches past the block table")
    expect("value", value, query.dtype, *key.shape)
    require(key.is_contiguous() and value.is_contiguous(), "key and value must be contiguous")
    if sparse_mode in (3, 4):
        expect("atten_mask", atten_mask, (torch.int8, torch.uint8, torch.bool), _MASK_SIDE, _MASK_SIDE)
    else:
        require(sparse_mode == 0 and atten_mask is None, "the stand-in takes a mask in modes 3 and 4 only")
    before, after = {0: (1 << 31, 1 << 31), 3: (1 << 31, 0), 4: (pre_tokens, next_tokens)}[sparse_mode]

    def kernel(query, key, value, mask, table):
        if mask is not None:
            at = torch.arange(0, _MASK_SIDE, 89)
            fault_unless(
                mask[at].bool().equal(at[:, None] < torch.arange(_MASK_SIDE)), "The mask is not causal."
            )
            fault_unless(mask.diagonal(1).all(), "The mask is not causal.")
        parts = []
        for i, (start, end) in enumerate(spans):
            if table is None:
                keys, values = (x[lengths[i - 1] if i else 0 : lengths[i]] for x in (key, value))
            else:
                keys, values = (_context(x, table[i], lengths[i], head_size) for x in (key, value))
            ahead = torch.arange(len(keys)) - torch.arange(len(keys) - (end - start), len(keys))[:, None]
            parts.append(_attend(query[start:end], keys, values, scale, (ahead > after) | (ahead < -before)))
        return torch.cat(parts)

    return kernel, (query, key, value, atten_mask, block_table)


def _workspace_bytes(query):
    return 1024 + 4 * query.numel()


@operator(f"npu_fused_infer_attention_score({_FUSED}) -> (Tensor, Tensor)", on_310p=False)
def fused_attention(query, key, value, **options):
    kernel, inputs = _fused_kernel(query, key, value, **options)
    return compute(kernel, inputs, new(query.shape, query.dtype)), new((0,), torch.float32)


@operator(f"_npu_fused_infer_attention_score_get_max_workspace({_FUSED}) -> Tensor", on_310p=False)
def fused_attention_workspace(query, key, value, **options):
    _fused_kernel(query, key, value, **options)
    return new((_workspace_bytes(query),), torch.uint8)


@operator(
    f"npu_fused_infer_attention_score.out({_FUSED}, Tensor? workspace=None, Tensor(a!)[] out) -> (Tensor, Tensor)",
    on_310p=False,
)
def fused_attention_out(query, key, value, *, workspace, out, **options):
    kernel, inputs = _fused_kernel(query, key, value, **options)
    require(len(out) == 2, "out must be [output, lse]")
    expect("the output", out[0], query.dtype, *query.shape)
    _with_workspace(
        kernel, inputs, out[0], workspace, _workspace_bytes(query), "npu_fused_infer_attention_score"
    )
    return tuple(out)


def _with_workspace(kernel, inputs, out, workspace, size, kind):
    """The kernel overwrites its workspace, which harms whoever else has come to own that memory."""

    def scribbling(workspace, *inputs):
        workspace.fill_(-1 if workspace.dtype.is_signed else 0xFF)
        return kernel(*inputs)

    workspace = new((size,), torch.uint8) if workspace is None else workspace
    require(workspace.nbytes >= size, "the workspace is too small")
    compute(scribbling, (workspace, *inputs), out, kind=kind)


def _check_paged(query, key_cache, value_cache, kv_heads, heads, table, lengths, out, requests):
    """Returns the lengths as a kernel's input: a 310P's stay on the device, and others are copied now."""
    _check_heads(heads, kv_heads)
    expect("query", query, HALVES, None, heads, None)
    expect("out", out, query.dtype, *query.shape)
    require(out.is_contiguous(), "out must be contiguous")
    _check_caches(key_cache, value_cache, query.dtype, kv_heads, query.shape[2])
    expect("block_table", table, torch.int32, requests, None)
    expect("context_lens", lengths, torch.int32, requests, host=not runtime.is_310p)
    return lengths if runtime.is_310p else lengths.clone()


def _contexts(key_cache, value_cache, table, length, head_size):
    caches = (_by_token(cache, runtime.is_310p) for cache in (key_cache, value_cache))
    return [_context(cache, table, int(length), head_size) for cache in caches]


_PAGED = (
    "Tensor query, Tensor key_cache, Tensor value_cache, int num_kv_heads, int num_heads, float scale_value, "
    "Tensor block_table, Tensor context_lens, Tensor(a!) out"
)


def _paged_workspace_bytes(query, lengths):
    return 1024 if runtime.is_310p else 1024 + len(query) * int(lengths.max())


@atb_operator(f"_npu_paged_attention({_PAGED}, *, Tensor? workspace=None) -> ()")
def paged_attention(query, key_cache, value_cache, kv_heads, heads, scale, table, lengths, out, workspace):
    def kernel(query, key_cache, value_cache, table, lengths):
        contexts = (
            _contexts(key_cache, value_cache, *r, query.shape[2]) for r in zip(table, lengths, strict=True)
        )
        return torch.cat([_attend(row[None], *kv, scale) for row, kv in zip(query, contexts, strict=True)])

    lengths = _check_paged(query, key_cache, value_cache, kv_heads, heads, table, lengths, out, len(query))
    inputs, size = (query, key_cache, value_cache, table, lengths), _paged_workspace_bytes(query, lengths)
    _with_workspace(kernel, inputs, out, workspace, size, "_npu_paged_attention")


@atb_operator(f"_npu_paged_attention_get_workspace({_PAGED}) -> Tensor")
def paged_attention_workspace(query, key_cache, value_cache, kv_heads, heads, scale, table, lengths, out):
    _check_paged(query, key_cache, value_cache, kv_heads, heads, table, lengths, out, len(query))
    return new((_paged_workspace_bytes(query, lengths),), torch.uint8)


def _host_spans(seq_len, tokens):
    expect("seq_len", seq_len, torch.int32, None, host=True)
    require(seq_len.min() >= 0 and seq_len.sum() == tokens, "seq_len must sum to the number of tokens")
    return list(pairwise([0, *seq_len.cumsum(0).tolist()]))


def _check_mask(mask, dtype, rows):
    """Returns its number of columns."""
    if runtime.is_310p:
        expect("mask", mask, torch.float16, 1, None, None, 16, nz=True)
        require(mask.shape[2] % 16 == 0, "the mask's rows must be padded to a multiple of 16")
    else:
        expect("mask", mask, dtype, None, None)
    require(mask.shape[-2] >= rows, "the mask has too few rows")
    return mask.shape[1] * 16 if runtime.is_310p else mask.shape[1]


def _hidden_by(mask, rows, columns):
    mask = mask[0].transpose(0, 1).flatten(1) if runtime.is_310p else mask
    fault_unless(columns <= mask.shape[1], "A context is longer than the mask.")
    mask = mask[rows, :columns]
    fault_unless(not runtime.is_310p or ((mask == 0) | (mask <= -1e4)).all(), "The mask is not additive.")
    return mask != 0


@atb_operator(
    "_npu_flash_attention(Tensor query, Tensor key, Tensor value, Tensor mask, Tensor seq_len, "
    "float scale_value, int num_heads, int num_kv_heads, Tensor(a!) out) -> ()"
)
def flash_attention(query, key, value, mask, seq_len, scale, heads, kv_heads, out):
    def kernel(query, key, value, mask):
        return torch.cat(
            [
                _attend(query[a:b], key[a:b], value[a:b], scale, _hidden_by(mask, slice(b - a), b - a))
                for a, b in spans
            ]
        )

    _check_heads(heads, kv_heads)
    expect("query", query, HALVES, None, heads, None)
    expect("key", key, query.dtype, len(query), kv_heads, query.shape[2])
    expect("value", value, query.dtype, *key.shape)
    expect("out", out, query.dtype, *query.shape)
    spans = _host_spans(seq_len, len(query))
    require(_check_mask(mask, query.dtype, seq_len.max()) == mask.shape[-2], "the mask must be square")
    compute(kernel, (query, key, value, mask), out)


@atb_operator(
    "_npu_paged_attention_splitfuse_v2(Tensor query, Tensor key_cache, Tensor value_cache, Tensor block_table, "
    "Tensor context_lens, Tensor mask, Tensor seq_len, int num_kv_heads, int num_heads, float scale_value, *, "
    "int? mask_type=5, Tensor(a!) out) -> ()"
)
def splitfuse(
    query, key_cache, value_cache, table, lengths, mask, seq_len, kv_heads, heads, scale, mask_type, out
):
    """It has no page. Its mask is the one that vllm-ascend gives it."""

    def kernel(query, key_cache, value_cache, table, lengths, mask):
        corner = torch.full((16, 16), -10000, dtype=mask.dtype).triu(1)
        fault_unless(torch.equal(mask[-16:, -16:], corner), "The mask is not the causal one.")
        parts = []
        for (start, end), blocks, length in zip(spans, table, lengths.tolist(), strict=True):
            context = _contexts(key_cache, value_cache, blocks, length, query.shape[2])
            later = torch.ones(end - start, length, dtype=torch.bool).triu(length - (end - start) + 1)
            parts.append(_attend(query[start:end], *context, scale, later))
        return torch.cat(parts)

    spans = _host_spans(seq_len, len(query))
    lengths = _check_paged(query, key_cache, value_cache, kv_heads, heads, table, lengths, out, len(spans))
    require(mask_type == 5, "mask_type must be 5")
    expect("mask", mask, torch.float16, _MASK_SIDE, _MASK_SIDE)
    compute(kernel, (query, key_cache, value_cache, table, lengths, mask), out)
