"""On an accelerator, the KV cache gets what a measured step leaves."""

import pytest
from torch import nn

from jumar import LLM, ConfigError, EngineError, ModelRegistry, SamplingParams
from tests.support.engine import engine_of
from tests.support.sim.backend import SimBackend
from tests.support.sim.driver import driver
from tests.support.sim.planted import with_module

MEMORY = 8 << 20
TOKEN_BYTES = 2 * 2 * 2 * 16 * 4


class Hungry(nn.Module):
    """Takes memory that no estimate from the model's layers could foresee."""

    def __init__(self, bytes_per_row):
        super().__init__()
        self.floats = bytes_per_row // 4

    def forward(self, x):
        return x + x.new_zeros(len(x), self.floats)[:, :1]


def serve(folder, bytes_per_row=4, taken_later=0, **options):
    """The cache's bytes, and the most that were in use while it served full steps."""
    ModelRegistry.register_model("Hungry", with_module(lambda: Hungry(bytes_per_row)))
    options = {"compilation_config": {"cudagraph_capture_sizes": [8]}, "max_model_len": 64, **options}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(SimBackend, "default_cache_limit", None)
        patch.setattr(SimBackend, "measures_memory", True)
        llm = LLM(folder, hf_overrides={"architectures": ["Hungry"]}, skip_tokenizer_init=True, **options)
    with llm:
        driver.ledger.peak = 0
        driver.ledger.limit -= taken_later
        params = SamplingParams(max_tokens=2, logprobs=1, presence_penalty=1)
        llm.generate([[1, 2]] * 8, params, use_tqdm=False)
        capacity = engine_of(llm).capacity
        return capacity.num_blocks * capacity.block_size * TOKEN_BYTES, driver.ledger.peak


@pytest.fixture
def run(device_process, tiny_model):
    return lambda **options: device_process.call(serve, tiny_model, device={"memory": MEMORY}, **options)


def test_the_cache_fills_the_share_that_steps_and_graphs_leave(run):
    row, share = 64 << 10, 0.75
    eager_cache, _ = run(bytes_per_row=row, gpu_memory_utilization=share, enforce_eager=True)
    cache, peak = run(bytes_per_row=row, gpu_memory_utilization=share)
    assert 0.95 * share * MEMORY < peak <= share * MEMORY
    assert eager_cache - cache >= 8 * row


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"bytes_per_row": MEMORY // 16}, EngineError, "for the largest step. Lower max_num_batched_tokens"),
        ({"bytes_per_row": MEMORY // 24}, ConfigError, "does not fit.*Raise gpu_memory_utilization"),
        (
            {"bytes_per_row": MEMORY // 128, "taken_later": MEMORY // 5},
            EngineError,
            "for a step. Lower gpu_memory_utilization",
        ),
    ],
    ids=["measuring", "measured", "serving"],
)
def test_running_out_of_memory_says_what_to_change(run, options, error, message):
    with pytest.raises(error, match=message):
        run(**options)
