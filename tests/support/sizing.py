"""A model and a footprint with round sizes, for the tests of KV cache sizing."""

import re

from jumar.backends.cpu.backend import CpuBackend
from jumar.config.model import ModelConfig
from jumar.worker.sizing import Footprint

MIB, GIB = 1 << 20, 1 << 30
MODEL = ModelConfig("model", (), {}, vocab_size=1000, max_model_len=32_768)
# Blocks take 1 MiB, and the weights and a step 2 GiB together.
FOOTPRINT = Footprint(weights=GIB, cache_per_token=MIB // 16, work_per_row=MIB // 2, work_per_sample=2 * MIB)


class Uncapped(CpuBackend):
    default_cache_limit = None


def suggested_length(error):
    return int(re.search(r"Use max_model_len=(\d+)", str(error))[1])
