"""The flags of vLLM that Jumar lacks, and what becomes of each. They are also keywords of `LLM`.

A flag that only tunes is ignored with a warning. One that would change answers, or who can reach them,
is refused, unless its value asks for what Jumar does anyway.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from numbers import Number
from typing import Any

from jumar.errors import ConfigError


class Shape(Enum):
    """What follows a flag on a command line."""

    SWITCH = auto()
    VALUE = auto()
    LIST = auto()
    JSON = auto()


# What a refused flag of each shape may always be: off, or empty.
_NOTHING: dict[Shape, tuple[Any, ...]] = {
    Shape.SWITCH: (False,),
    Shape.VALUE: ("",),
    Shape.LIST: ([],),
    Shape.JSON: ({},),
}


@dataclass(frozen=True)
class FlagGroup:
    """Flags that share a reason. Each shape's names are separated by spaces."""

    reason: str
    switches: str = ""
    values: str = ""
    lists: str = ""
    json: str = ""
    neutral: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)
    """Further flags of one value, each with the values that change nothing."""

    @property
    def shapes(self) -> dict[str, Shape]:
        names = {
            Shape.SWITCH: self.switches.split(),
            Shape.VALUE: [*self.neutral, *self.values.split()],
            Shape.LIST: self.lists.split(),
            Shape.JSON: self.json.split(),
        }
        return {name: shape for shape in names for name in names[shape]}

    def is_neutral(self, name: str, value: Any) -> bool:
        comparable = isinstance(value, Number | str | list | dict)  # an array's == gives no bool
        return comparable and value in (*_NOTHING[SHAPES[name]], *self.neutral.get(name, ()))


IGNORED = (
    FlagGroup(
        "only `jumar serve` uses it",
        switches="trust_request_chat_template enable_auto_tool_choice allow_credentials enable_request_id_headers "
        "disable_log_stats disable_log_requests enable_log_requests disable_uvicorn_access_log",
        values="host port shutdown_timeout send_timeout max_body_bytes max_n max_num_queued_reqs read_timeout "
        "uds root_path ssl_keyfile ssl_certfile ssl_ca_certs ssl_cert_reqs ssl_ciphers uvicorn_log_level "
        "disable_access_log_for_endpoints allowed_origins allowed_methods allowed_headers max_stored_response_bytes",
        lists="served_model_name api_key",
    ),
    FlagGroup("`reasoning_parser` needs no switch", switches="enable_reasoning"),
    FlagGroup("it tunes vLLM's platform plugins", json="additional_config"),
    FlagGroup(
        "Jumar always chunks long prompts and schedules steps in its own way",
        switches="enable_chunked_prefill async_scheduling disable_async_output_proc use_v2_block_manager "
        "multi_step_stream_outputs",
        values="scheduler_cls scheduler_delay_factor num_scheduler_steps preemption_mode "
        "max_num_partial_prefills max_long_partial_prefills stream_interval performance_mode",
    ),
    FlagGroup(
        "speculation is set through speculative_config alone",
        values="speculative_model num_speculative_tokens speculative_draft_tensor_parallel_size "
        "ngram_prompt_lookup_max ngram_prompt_lookup_min num_lookahead_slots spec_method spec_model spec_tokens",
    ),
    FlagGroup(
        "Jumar manages its own KV cache, and keeps it and the weights on the device",
        switches="enable_sleep_mode enable_extensible_kv_cache",
        values="swap_space cpu_offload_gb kv_offloading_size kv_offloading_backend prefix_caching_hash_algo "
        "offload_group_size offload_num_in_group offload_prefetch_step",
        lists="offload_params",
    ),
    FlagGroup(
        "Jumar frees the blocks that windows have passed, and chooses where to keep snapshots of recurrent state",
        switches="disable_hybrid_kv_cache_manager",
        values="mamba_cache_mode mamba_block_size",
    ),
    FlagGroup(
        "graphs are set by `compilation_config`",
        values="optimization_level max_cudagraph_capture_size max_seq_len_to_capture",
        lists="cudagraph_capture_sizes cuda_graph_sizes",
    ),
    FlagGroup(
        "the back end chooses its own kernels and collectives",
        switches="disable_custom_all_reduce disable_cascade_attn enable_flashinfer_autotune enable_dbo "
        "enable_eplb numa_bind",
        values="attention_backend moe_backend all2all_backend expert_placement_strategy num_redundant_experts "
        "dbo_decode_token_threshold dbo_prefill_token_threshold",
        json="attention_config kernel_config eplb_config",
    ),
    FlagGroup(
        "Jumar reads weights in its own way",
        switches="use_tqdm_on_load",
        values="safetensors_load_strategy max_parallel_loading_workers pt_load_map_location",
        lists="ignore_patterns",
        json="model_loader_extra_config",
    ),
    FlagGroup(
        "replicas are independent, and `distributed_executor_backend` alone places them: on this host, or by Ray",
        switches="disable_nccl_for_dp_synchronization ray_workers_use_nsight",
        values="data_parallel_size_local data_parallel_address data_parallel_rpc_port "
        "master_addr master_port cp_kv_cache_interleave_size distributed_timeout_seconds",
    ),
    FlagGroup(
        "Jumar arranges its own server processes",
        switches="disable_frontend_multiprocessing disable_fastapi_docs "
        "enable_prompt_tokens_details enable_server_load_tracking",
        values="api_server_count tokenizer_pool_size tokenizer_pool_type "
        "h11_max_incomplete_event_size h11_max_header_count",
    ),
    FlagGroup(
        "Jumar has its own log, metrics and spans, and never logs prompts",
        switches="enable_log_outputs aggregate_engine_logging log_error_stack",
        values="max_log_len log_config_file show_hidden_metrics_for_version",
        lists="collect_detailed_traces",
        json="profiler_config",
    ),
    FlagGroup(
        "Jumar has one way to read, cache and encode images",
        switches="disable_mm_preprocessor_cache disable_chunked_mm_input skip_mm_profiling",
        values="mm_processor_cache_gb mm_processor_cache_type mm_encoder_tp_mode",
        json="media_io_kwargs",
    ),
    FlagGroup(
        "each rank holds its own share of an adapter, and adapters add no tokens",
        switches="fully_sharded_loras",
        values="lora_extra_vocab_size",
    ),
    FlagGroup(
        "every grammar goes to llguidance",
        switches="guided_decoding_disable_fallback",
        values="guided_decoding_backend",
    ),
)

REFUSED = (
    FlagGroup(
        "only `jumar serve`, `run-batch` and `LLM.chat` take a template",
        values="chat_template",
        json="default_chat_template_kwargs chat_template_config",
    ),
    FlagGroup(
        "one server runs all the replicas of `data_parallel_size`, and balances them itself",
        switches="headless data_parallel_hybrid_lb data_parallel_external_lb enable_elastic_ep",
        neutral={
            "data_parallel_rank": (0,),
            "data_parallel_start_rank": (0,),
        },
    ),
    FlagGroup(
        "Jumar splits a model only by tensor and by pipeline, and spans hosts only through Ray",
        neutral={
            "decode_context_parallel_size": (1,),
            "prefill_context_parallel_size": (1,),
            "nnodes": (1,),
            "node_rank": (0,),
        },
    ),
    FlagGroup(
        "Jumar shares no caches with other servers",
        json="kv_transfer_config kv_events_config ec_transfer_config",
    ),
    FlagGroup(
        "Jumar always shows the model a request's tools, and runs none itself",
        switches="exclude_tools_when_tool_choice_none",
        values="tool_server",
    ),
    FlagGroup(
        "Jumar has only its built-in parsers",
        values="tool_parser_plugin reasoning_parser_plugin",
        json="reasoning_config",
    ),
    FlagGroup(
        "Jumar runs no logits processors, and reports the model's own logprobs",
        values="logits_processor_pattern",
        lists="logits_processors",
        neutral={"logprobs_mode": ("raw_logprobs",)},
    ),
    FlagGroup(
        "Jumar loads only LoRA adapters",
        switches="enable_prompt_adapter",
        lists="prompt_adapters",
    ),
    FlagGroup(
        "only `jumar serve` and `run-batch` name adapters; in Python, pass `lora_request`",
        lists="lora_modules",
    ),
    FlagGroup(
        "Jumar reads only text, token ids and images",
        switches="enable_prompt_embeds enable_mm_embeds",
        values="io_processor_plugin",
    ),
    FlagGroup(
        "Jumar reads the model's own config.json; change it with `hf_overrides`",
        switches="disable_sliding_window",
        values="rope_theta hf_config_path",
        json="rope_scaling quantization_config",
        neutral={"config_format": ("auto", "hf")},
    ),
    FlagGroup(
        "Jumar runs its own models and workers",
        switches="calculate_kv_scales kv_sharing_fast_prefill",
        values="code_revision worker_extension_cls",
        neutral={"worker_cls": ("auto",)},
    ),
    FlagGroup("set HF_TOKEN in the environment instead", values="hf_token"),
    FlagGroup(
        "the form of prompts and responses is fixed",
        switches="return_tokens_as_token_ids enable_force_include_usage tokens_only "
        "enable_return_routed_experts return_sampling_mask",
        neutral={"response_role": ("assistant",), "chat_template_content_format": ("auto",)},
    ),
    FlagGroup(
        "Jumar serves only its own HTTP routes, and reads its certificate once; use a reverse proxy for more",
        switches="enable_ssl_refresh grpc",
        values="middleware",
    ),
)

SHAPES = {name: shape for group in IGNORED + REFUSED for name, shape in group.shapes.items()}

ALIASES = {
    "-tp": "tensor_parallel_size",
    "-ep": "enable_expert_parallel",
    "-q": "quantization",
    "-O": "compilation_config",
    "-cc": "compilation_config",
    "-pp": "pipeline_parallel_size",
    "-dp": "data_parallel_size",
    "-dpl": "data_parallel_size_local",
    "-dpn": "data_parallel_rank",
    "-dpr": "data_parallel_start_rank",
    "-dpa": "data_parallel_address",
    "-dpp": "data_parallel_rpc_port",
    "-dpb": "data_parallel_backend",
    "-dph": "data_parallel_hybrid_lb",
    "-dpe": "data_parallel_external_lb",
    "-dcp": "decode_context_parallel_size",
    "-pcp": "prefill_context_parallel_size",
    "-n": "nnodes",
    "-r": "node_rank",
    "-i": "input_file",
    "-o": "output_file",
    "-asc": "api_server_count",
    "-sc": "speculative_config",
    "-ac": "attention_config",
    "--device-memory-utilization": "gpu_memory_utilization",
    "--kv-cache-memory": "kv_cache_memory_bytes",
}


def screen(given: Mapping[str, Any], spell: Callable[[str], str] = str) -> list[str]:
    """A warning for each ignored flag among `given`, or one `ConfigError` that names every refused one.

    None stands for vLLM's default. No message holds a value, since some values are secrets.
    """
    given = {name: value for name, value in given.items() if value is not None}
    refusals = []
    for group in REFUSED:
        names = [name for name in given if name in group.shapes and not group.is_neutral(name, given[name])]
        if names:
            listed = ", ".join(spell(name) + _other_than(group.neutral.get(name)) for name in names)
            refusals.append(f"{listed} {'is' if len(names) == 1 else 'are'} not supported: {group.reason}")
    if refusals:
        raise ConfigError(". ".join(refusals))
    return [
        f"{spell(name)} has no effect: {group.reason}"
        for name in given
        for group in IGNORED
        if name in group.shapes
    ]


def _other_than(neutral: tuple[Any, ...] | None) -> str:
    return f" (other than {' or '.join(map(str, neutral))})" if neutral else ""
