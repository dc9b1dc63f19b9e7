import enum
import json

import pytest

from jumar import LLM, ConfigError
from jumar.config.compilation import GraphSettings, parse_compilation_config
from jumar.config.graphs import GraphMode

# In the two forms that vLLM's logs have had.
OLDER_LOG = """{"level":3,"debug_dump_path":"","cache_dir":"","backend":"","custom_ops":["all"],
"splitting_ops":["vllm.unified_attention","vllm.unified_attention_with_output",
"vllm.unified_ascend_attention_with_output"],"use_inductor":false,"compile_sizes":[],
"inductor_compile_config":{},"inductor_passes":{},"use_cudagraph":true,"cudagraph_num_of_warmups":1,
"cudagraph_capture_sizes":[512,16,8,4,2,1],"cudagraph_copy_inputs":false,"full_cuda_graph":false,
"max_capture_size":512,"local_cache_dir":null}"""
NEWER_LOG = """{"level":null,"mode":3,"debug_dump_path":null,"cache_dir":"","compile_cache_save_format":"binary",
"backend":"inductor","custom_ops":["none"],"splitting_ops":["vllm::unified_attention","vllm::mamba_mixer2"],
"compile_mm_encoder":false,"compile_sizes":[],"cudagraph_mode":[2,1],"cudagraph_num_of_warmups":1,
"cudagraph_capture_sizes":[1,2,4,8,16,512],"cudagraph_copy_inputs":false,"cudagraph_specialize_lora":true,
"use_inductor_graph_partition":false,"pass_config":{},"max_cudagraph_capture_size":512}"""


class CUDAGraphMode(enum.Enum):
    FULL_DECODE_ONLY = (2, 0)


def test_nothing_given_leaves_every_choice_to_the_engine():
    assert parse_compilation_config(None) == parse_compilation_config({}) == GraphSettings()
    assert parse_compilation_config(3).mode is None


@pytest.mark.parametrize(
    ("given", "mode"),
    [
        (0, "NONE"),
        ({"level": 0}, "NONE"),
        ({"mode": "none"}, "NONE"),
        ({"use_cudagraph": False}, "NONE"),
        ({"cudagraph_capture_sizes": []}, "NONE"),
        ({"max_capture_size": 0}, "NONE"),
        ({"full_cuda_graph": True}, "FULL"),
        ({"level": 0, "cudagraph_mode": "full"}, "FULL"),
        ({"cudagraph_mode": 1}, "PIECEWISE"),
        ({"cudagraph_mode": "CUDAGraphMode.PIECEWISE"}, "PIECEWISE"),
        ({"cudagraph_mode": CUDAGraphMode.FULL_DECODE_ONLY}, "FULL_DECODE_ONLY"),
    ],
)
def test_each_of_vllms_spellings_names_a_mode(given, mode):
    assert parse_compilation_config(given).mode is GraphMode[mode]


def test_enforce_eager_wins():
    assert parse_compilation_config({"cudagraph_mode": "FULL"}, enforce_eager=True).mode is GraphMode.NONE


@pytest.mark.parametrize(("logged", "mode"), [(OLDER_LOG, "PIECEWISE"), (NEWER_LOG, "FULL_AND_PIECEWISE")])
def test_a_config_from_a_vllm_log_starts_and_its_idle_keys_are_noted(tiny_model, caplog, logged, mode):
    with LLM(model=tiny_model, compilation_config=json.loads(logged)) as llm:
        report = llm.graph_report()
    assert (report["mode"], report["sizes"], report["fallbacks"]) == (mode, [1, 2, 4, 8, 16, 512], [])
    (note,) = (message for message in caplog.messages if "no effect" in message)
    assert "cache_dir" in note and "cudagraph_capture_sizes" not in note


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("FULL", "must be a dict or a level"),
        (4, "level must be a whole number from 0 to 3"),
        (True, "level must be"),
        ({"cudagraph_mode": "FAST"}, "cudagraph_mode must be one of FULL, "),
        ({"cudagraph_mode": True}, "cudagraph_mode must be"),
        ({"cudagraph_mod": "FULL"}, "Did you mean 'cudagraph_mode'"),
        ({"cudagraph_capture_sizes": 8}, "must be a list"),
        ({"cudagraph_capture_sizes": range(1, 10**9)}, "at most 1024"),
        ({"cudagraph_capture_sizes": [4, 0]}, "from 1 to"),
        ({"cudagraph_capture_sizes": [1.5]}, "whole number"),
        ({"cudagraph_capture_sizes": [8], "max_capture_size": 4}, "at least the smallest"),
        ({"max_capture_size": -1}, "max_capture_size must be"),
        ({"splitting_ops": "vllm.unified_attention"}, "list of operator names"),
        ({"use_cudagraph": "no"}, "true or false"),
        ({"cudagraph_num_of_warmups": 10**6}, "cudagraph_num_of_warmups must be"),
    ],
)
def test_a_bad_value_is_named(given, message):
    with pytest.raises(ConfigError, match=message):
        parse_compilation_config(given)
