"""The stand-in enforces what it claims to. Each function that takes `npu_host` runs over there."""

import functools
import inspect

import pytest
import torch
import torch.nn.functional as F

from tests.support.standin.host import Fork


def on_npu(environment=None, **settings):
    """The test's body runs on the stand-in, and gets `torch_npu`."""

    def decorate(body):
        def remote(**parameters):
            import torch_npu

            torch.manual_seed(0)
            body(torch_npu, **parameters)

        def test(npu_host, **parameters):
            npu_host.call(functools.partial(remote, **parameters), npu=settings, environment=environment)

        first, *others = inspect.signature(body).parameters.values()
        test.__signature__ = inspect.Signature([first.replace(name="npu_host"), *others])
        return test

    return decorate


def halves(*shape):
    return torch.randn(shape).half().npu()


def ints(values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype).npu()


def code(number):
    return pytest.raises(RuntimeError, match=f"error code is {number}")


def close(found, wanted):
    assert found.shape == wanted.shape
    assert torch.allclose(found.cpu().float(), wanted.float(), atol=4e-3, rtol=4e-3)


def causal_attention(query, key, value):
    query, key, value = (x.cpu().float().transpose(0, 1) for x in (query, key, value))
    seen = torch.ones(query.shape[1], key.shape[1], dtype=torch.bool).tril(key.shape[1] - query.shape[1])
    return F.scaled_dot_product_attention(query, key, value, seen, scale=0.1, enable_gqa=True).transpose(0, 1)


def paged_context(torch_npu):
    """130 keys and values in blocks 2 and 0, and the arguments of fused attention over them."""
    key, value, caches = halves(130, 1, 128), halves(130, 1, 128), halves(2, 3, 128, 1, 128)
    torch_npu.npu_scatter_pa_kv_cache(key, value, *caches, ints([*range(256, 384), 0, 1]), cache_mode="Norm")
    mask = torch.ones(2048, 2048, dtype=torch.int8).triu(1).npu()
    options = {
        "num_heads": 2,
        "num_key_value_heads": 1,
        "scale": 0.1,
        "input_layout": "TND",
        "block_size": 128,
    }
    options |= {"key": caches[0].flatten(2), "value": caches[1].flatten(2), "block_table": ints([[2, 0]])}
    return key, value, options | {"sparse_mode": 3, "atten_mask": mask}


@on_npu()
def test_fused_attention_reads_what_was_scattered(torch_npu):
    (key, value, options), query = paged_context(torch_npu), halves(3, 2, 128)
    attend = functools.partial(torch_npu.npu_fused_infer_attention_score, query, **options)
    close(attend(actual_seq_lengths=[3], actual_seq_lengths_kv=[130])[0], causal_attention(query, key, value))
    with code(161002):
        attend(actual_seq_lengths=[2], actual_seq_lengths_kv=[130])
    with code(507035):
        caches = halves(2, 1, 128, 1, 128)
        torch_npu.npu_scatter_pa_kv_cache(key[:1], value[:1], *caches, ints([-1]), cache_mode="Norm")


@on_npu()
def test_host_lengths_are_frozen_until_a_task_update(torch_npu):
    (key, value, options), query, npu = paged_context(torch_npu), halves(1, 2, 128), torch.npu
    options |= {"query": query, "actual_seq_lengths": [1]}
    workspace = torch_npu._npu_fused_infer_attention_score_get_max_workspace(
        actual_seq_lengths_kv=[5], **options
    )
    out = [halves(1, 2, 128), halves(1)]
    attend = functools.partial(
        torch_npu.npu_fused_infer_attention_score.out, workspace=workspace, out=out, **options
    )
    graph, event = npu.NPUGraph(), npu.ExternalEvent()
    with npu.graph(graph):
        frozen, _ = torch_npu.npu_fused_infer_attention_score(actual_seq_lengths_kv=[5], **options)
        event.wait(npu.current_stream())
        event.reset(npu.current_stream())
        npu.graph_task_group_begin(npu.current_stream())
        attend(actual_seq_lengths_kv=[5])
        handle = npu.graph_task_group_end(npu.current_stream())
    graph.replay()
    with npu.stream(side := npu.Stream()):
        npu.graph_task_update_begin(side, handle)
        attend(actual_seq_lengths_kv=[130])
        npu.graph_task_update_end(side)
        event.record(side)
    close(frozen, causal_attention(query, key[:5], value[:5]))
    close(out[0], causal_attention(query, key, value))
    graph.replay()
    with pytest.raises(RuntimeError, match="would now hang"):
        npu.synchronize()


@on_npu(chip="310p")
def test_a_310p_has_tiled_caches_and_lengths_on_the_device(torch_npu):
    key, value, query, out = halves(5, 2, 32), halves(5, 2, 32), halves(3, 4, 32), halves(3, 4, 32)
    slots, table, lengths = ints(range(64, 69)), ints([[1]]), ints([5])
    with code(161002):
        torch_npu._npu_reshape_and_cache(key, value, *halves(2, 2, 4, 64, 16), slots)
    with code(161002):
        key.bfloat16() + 1
    torch.npu.config.allow_internal_format = True
    caches = [
        torch_npu.empty_with_format(size=(2, 4, 64, 16), dtype=key.dtype, device="npu", acl_format=29)
        for _ in "kv"
    ]
    torch_npu._npu_reshape_and_cache(key, value, *caches, slots)
    mask, counts = torch.full((2048, 2048), -1e4).triu(1).half().npu(), torch.tensor([3], dtype=torch.int32)
    torch_npu._npu_paged_attention_splitfuse_v2(
        query, *caches, table, lengths, mask, counts, 2, 4, 0.1, mask_type=5, out=out
    )
    close(out, causal_attention(query, key, value))
    with torch.npu.graph(graph := torch.npu.NPUGraph()):
        torch_npu._npu_paged_attention(query[:1], *caches, 2, 4, 0.1, table, lengths, out[:1])
    lengths.fill_(2)
    graph.replay()
    close(out[:1], causal_attention(query[:1], key[:2], value[:2]))


@on_npu()
def test_the_expert_sequence_sums_this_ranks_experts(torch_npu):
    x, logits, weights = halves(5, 16), halves(5, 4), halves(2, 16, 8) / 4
    shares, ids, _ = torch_npu.npu_moe_gating_top_k_softmax(logits, k=2)
    counting = {"expert_num": 4, "expert_tokens_num_flag": True, "expert_tokens_num_type": 1}
    rows, places, counts, _ = torch_npu.npu_moe_init_routing_v2(
        x, ids, active_expert_range=[2, 4], **counting
    )
    grouping = {"split_item": 2, "group_type": 0, "group_list_type": 1}
    (rows,) = torch_npu.npu_grouped_matmul([rows], [weights], group_list=counts, **grouping)
    found = torch_npu.npu_moe_token_unpermute(rows, places.clamp(min=0), shares * (ids >= 2))
    best = logits.cpu().float().softmax(-1).topk(2)
    dense = torch.zeros(5, 4).scatter(1, best.indices, best.values)[:, 2:]
    close(found, torch.einsum("te,tk,ekn->tn", dense, x.cpu().float(), weights.cpu().float()))
    assert rows[-1].cpu().isnan().all()


@on_npu()
def test_int8_products_and_their_layout(torch_npu):
    torch.npu.config.allow_internal_format = True
    x, weight, scale = (
        halves(3, 32),
        torch.randint(-128, 128, (32, 16), dtype=torch.int8),
        torch.rand(16) / 1e4,
    )
    levels, steps = torch_npu.npu_dynamic_quant(x)
    tiled = torch_npu.npu_format_cast(weight.npu(), 29)
    multiply = functools.partial(torch_npu.npu_quant_matmul, pertoken_scale=steps, output_dtype=torch.float16)
    close(multiply(levels, tiled, scale.npu()), x.cpu().float() @ (weight * scale))
    with code(161002):
        multiply(levels, tiled[:, :8], scale[:8].npu())


@on_npu(hidden_read="npu_swiglu")
def test_capture_refuses_the_host_and_stays_usable(torch_npu):
    x, ids, pinned = halves(2, 4), ints([1, 2]), torch.ones(2, 4, pin_memory=True)
    refused = [(107027, ids.bincount), (107027, x.tolist), (107027, lambda: torch_npu.npu_swiglu(x))]
    for number, function in [*refused, (107030, lambda: ints([1])), (107028, torch.npu.Event().synchronize)]:
        with code(number), torch.npu.graph(torch.npu.NPUGraph()):
            function()
    with torch.npu.graph(graph := torch.npu.NPUGraph()):
        x.copy_(pinned, non_blocking=True)
    graph.replay()
    assert x.sum() == 8


def test_an_old_driver_warns_then_asserts(npu_host, tmp_path):
    def capture():
        import os

        os.dup2(os.open(tmp_path / "printed", os.O_WRONLY | os.O_CREAT), 1)
        with (
            pytest.raises(RuntimeError, match="STATUS_ACTIVE INTERNAL ASSERT"),
            torch.npu.graph(torch.npu.NPUGraph()),
        ):
            pass
        with pytest.raises(RuntimeError, match="captures_underway"):
            torch.npu.empty_cache()

    npu_host.call(capture, npu={"chip": "310p", "can_capture": False})
    assert "Feature is not supportted" in (tmp_path / "printed").read_text()


@on_npu(
    streams=2,
    stream_error=207005,
    memory=1 << 20,
    devices=4,
    environment={"ASCEND_RT_VISIBLE_DEVICES": "1,3"},
)
def test_devices_memory_and_streams_run_out(torch_npu):
    assert torch.npu.device_count() == 2
    held = torch.empty(1 << 19, dtype=torch.int8, device="npu")
    assert torch.npu.mem_get_info() == (1 << 19, 1 << 20)
    with pytest.raises(torch.OutOfMemoryError):
        held.half()
    graphs = [torch.npu.NPUGraph() for _ in range(3)]
    for graph in graphs[:2]:
        with torch.npu.graph(graph):
            pass
    with code(207005), torch.npu.graph(graphs[2]):
        pass


def two_ranks(path):
    def rank(index, connection):
        import torch.distributed as dist

        torch.npu.set_device(index)
        dist.init_process_group("hccl", store=dist.FileStore(path, 2), rank=index, world_size=2)
        x, gathered = torch.ones(2, device="npu"), torch.empty(4, device="npu")
        dist.all_reduce(x)
        with torch.npu.graph(graph := torch.npu.NPUGraph()):
            dist.all_gather_into_tensor(gathered, x)
            dist.all_reduce(x)
        x.fill_(index + 1)
        graph.replay()
        connection.send((x.tolist(), gathered.tolist()))
        connection.recv()

    ranks = [Fork(functools.partial(rank, index)) for index in range(2)]
    return [fork.connection.recv() for fork in ranks]


def test_two_ranks_capture_their_collectives(npu_host, tmp_path):
    assert npu_host.call(two_ranks, str(tmp_path / "store")) == [([3, 3], [1, 1, 2, 2])] * 2
