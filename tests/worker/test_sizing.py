from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jumar import LLM, SamplingParams
from jumar.backends.cpu.backend import CpuBackend
from jumar.config.options import EngineOptions
from jumar.errors import ConfigError, RequestError
from jumar.ops.backend import Memory
from jumar.worker.sizing import Footprint, fit, fit_stages
from tests.support.sizing import FOOTPRINT, GIB, MIB, MODEL, Uncapped, suggested_length


def sized(
    total=64 * GIB, free=None, backend=CpuBackend, model=MODEL, footprint=FOOTPRINT, ranks=1, **options
):
    return fit(
        EngineOptions("model", **options), model, backend, Memory(total, free or total), footprint, ranks
    )


def test_a_cpus_default_cache_is_modest_and_shared_among_ranks():
    assert sized().cache_bytes == 4 * GIB
    assert sized(ranks=2).cache_bytes == 2 * GIB
    assert (sized().capacity.max_model_len, sized().shortened_from) == (32_768, None)


def test_an_explicit_context_enlarges_the_default_cache():
    model = replace(MODEL, max_model_len=200_000)
    assert sized(model=model).capacity.max_model_len == 65_536
    assert sized(model=model, max_model_len=100_001).cache_tokens == 100_016


def test_the_cache_takes_what_gpu_memory_utilization_leaves():
    assert sized(backend=Uncapped, gpu_memory_utilization=0.5).cache_bytes == 30 * GIB
    assert sized(gpu_memory_utilization=3 / 64).cache_bytes == GIB


def test_the_cache_takes_no_more_than_is_free():
    sizing = sized(free=3 * GIB)
    assert (sizing.cache_bytes, sizing.capacity.max_model_len, sizing.shortened_from) == (GIB, 16_384, 32_768)


def test_a_named_size_overrides_the_default_and_the_utilization():
    assert sized(kv_cache_memory_bytes=10 * GIB + 5, gpu_memory_utilization=0.01).cache_bytes == 10 * GIB
    assert sized(num_gpu_blocks_override=7, kv_cache_memory_bytes=GIB, block_size=5).cache_tokens == 35


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"free": 2 * GIB}, "weights take 1.00 GiB and a step 1.00 GiB.*Free some memory"),
        ({"gpu_memory_utilization": 0.01}, "Raise gpu_memory_utilization"),
        (
            {"free": 3 * GIB, "num_gpu_blocks_override": 1025},
            "num_gpu_blocks_override asks .* room for 1024 blocks",
        ),
        ({"kv_cache_memory_bytes": 63 * GIB}, rf"kv_cache_memory_bytes asks .*\({62 * GIB} bytes\)"),
        ({"kv_cache_memory_bytes": MIB - 1}, "no room for one block .* [Rr]aise kv_cache_memory_bytes"),
        ({"free": 2 * GIB + 5}, "no room for one block .* [Ff]ree some memory"),
        (
            {"max_model_len": 20_000, "gpu_memory_utilization": 3 / 64},
            "=16384, or raise gpu_memory_utilization",
        ),
        ({"max_model_len": 20_000, "free": 3 * GIB}, "or free some memory"),
    ],
    ids=lambda value: str(value) if isinstance(value, dict) else "",
)
def test_a_refusal_names_a_remedy_that_helps(options, message):
    with pytest.raises(ConfigError, match=message):
        sized(**options)


@given(
    free=st.integers(3 * GIB, 8 * GIB),
    length=st.integers(1, 200_000),
    block_size=st.sampled_from([1, 5, 16, 128]),
    limit=st.sampled_from(
        [
            {},
            {"gpu_memory_utilization": 0.04},
            {"kv_cache_memory_bytes": GIB // 3},
            {"num_gpu_blocks_override": 99},
        ]
    ),
)
def test_a_suggested_context_works_even_with_a_little_less_memory_free(free, length, block_size, limit):
    try:
        sizing = sized(free=free, max_model_len=length, block_size=block_size, **limit)
    except ConfigError as error:
        length = suggested_length(error)
        sizing = sized(free=free - free // 200, max_model_len=length, block_size=block_size, **limit)
    assert sizing.capacity.max_model_len == length <= sizing.cache_tokens


def test_a_context_beyond_the_models_own_must_be_allowed(monkeypatch):
    with pytest.raises(ConfigError, match=r"longer than the 32768 tokens .* Use max_model_len=32768"):
        sized(max_model_len=32_769)
    monkeypatch.setenv("VLLM_ALLOW_LONG_MAX_MODEL_LEN", "1")
    assert sized(max_model_len=32_769).capacity.max_model_len == 32_769


def test_every_sequence_has_a_row_in_a_step():
    assert sized(max_num_seqs=2000).capacity.max_num_batched_tokens == 2000
    assert sized(max_num_batched_tokens=10).capacity.max_num_seqs == 10


def test_slots_fit_in_32_bits():
    assert 2**31 - 16 <= sized(backend=Uncapped, footprint=Footprint(1, 1, 1, 1)).cache_tokens < 2**31


@pytest.mark.parametrize(
    "limit", [{"kv_cache_memory_bytes": 80_000}, {"num_gpu_blocks_override": 4}], ids=str
)
def test_an_engine_serves_the_whole_of_a_shortened_or_suggested_context(unpadded_model, limit):
    with pytest.raises(ConfigError) as caught:
        LLM(unpadded_model, max_model_len=1000, **limit)
    assert suggested_length(caught.value) == 64
    for length in (64, None):
        with LLM(unpadded_model, max_model_len=length, **limit) as llm:
            outputs = llm.generate(
                [[1] * 9, [2] * 63], SamplingParams(max_tokens=None, ignore_eos=True), use_tqdm=False
            )
            assert [len(output.outputs[0].token_ids) for output in outputs] == [55, 1]
            with pytest.raises(RequestError, match="too long"):
                llm.generate([1] * 65)


# Five layers in six slide, as in Gemma 3.
SLIDING = replace(FOOTPRINT, cache_per_token=6 << 14, window_per_token=5 << 14, window=1024)
RECURRENT = replace(FOOTPRINT, state=32 * MIB, is_recurrent=True)


def test_a_long_context_needs_few_window_blocks():
    unwindowed = 32_000 * SLIDING.cache_per_token
    sizing = sized(footprint=SLIDING, max_model_len=32_000, kv_cache_memory_bytes=unwindowed // 4)
    assert sizing.capacity.max_model_len == 32_000 and sizing.cache_bytes <= unwindowed // 4


def test_a_short_context_or_a_number_of_blocks_keeps_one_table():
    assert sized(footprint=SLIDING).capacity.window == 1024
    assert not sized(footprint=SLIDING, max_model_len=2048).capacity.is_hybrid
    assert not sized(footprint=SLIDING, num_gpu_blocks_override=500).capacity.is_hybrid


def test_states_that_do_not_fit_lower_the_number_of_sequences():
    capacity = sized(footprint=RECURRENT).capacity
    assert (capacity.num_states, capacity.max_num_seqs, capacity.num_blocks) == (128, 48, 4096)
    assert sized(footprint=RECURRENT, max_num_seqs=4).capacity.max_num_seqs == 4
    with pytest.raises(ConfigError, match="no room for one block"):
        sized(footprint=RECURRENT, kv_cache_memory_bytes=90 * MIB)


ALL_SLIDE = replace(SLIDING, window_per_token=SLIDING.cache_per_token)
STATE_ONLY = replace(RECURRENT, cache_per_token=0)


@given(
    footprints=st.lists(
        st.sampled_from([FOOTPRINT, SLIDING, ALL_SLIDE, RECURRENT, STATE_ONLY]), min_size=1, max_size=3
    ),
    spare=st.integers(200 * MIB, 9 * GIB),
    length=st.sampled_from([None, 100, 3000, 32_768]),
)
def test_every_stage_of_a_hybrid_model_fits_its_memory(footprints, spare, length):
    def fitted(length):
        options = EngineOptions("model", max_model_len=length, pipeline_parallel_size=len(footprints))
        stages = [(Memory(64 * GIB, 2 * GIB + spare), footprint) for footprint in footprints]
        return fit_stages(options, MODEL, CpuBackend, stages, 1).capacity

    try:
        capacity = fitted(length)
    except ConfigError as error:
        capacity = fitted(suggested_length(error))
    assert all(footprint.cache_bytes(capacity) <= spare for footprint in footprints)
    assert capacity.num_blocks * capacity.block_size >= capacity.max_model_len
    assert capacity.num_window_blocks >= capacity.window_claim + capacity.window_reserve
    assert bool(capacity.num_states) == any(footprint.state for footprint in footprints)
    assert capacity.max_samples >= capacity.max_num_seqs
