"""The engine's options. Each is declared once, and is both a keyword of `LLM` and a flag."""

# `option` returns a dataclass field, not a shared default.
# ruff: noqa: RUF009

import re
from collections.abc import Callable, Mapping
from dataclasses import MISSING, dataclass, fields
from decimal import Decimal
from functools import cached_property
from typing import Any, Literal

from jumar.config.declarations import normalize_fields, option, suggestion
from jumar.config.environment import note_variables_without_effect
from jumar.config.images import image_limit
from jumar.config.pooling import pooler_keywords
from jumar.config.quantization import FormatName, format_name
from jumar.config.speculation import SpeculativeConfig, parse_speculative_config
from jumar.config.structured import SWITCHES, engine_defaults
from jumar.config.vllm_flags import SHAPES, screen
from jumar.errors import ConfigError
from jumar.logs import log

# vLLM's names. The formats are in frontend/chat/call_formats.py and frontend/parsers/thinking.py.
ToolCallParser = Literal[
    "none", "hermes", "llama3_json", "granite", "qwen3_coder", "qwen3_xml", "glm45", "glm47", "kimi_k2",
    "deepseek_v3", "deepseek_v31", "deepseek_v32", "deepseek_v4", "minimax_m2", "gemma4", "lfm2", "pythonic",
    "mistral", "openai",
]  # fmt: skip
ReasoningParser = Literal[
    "auto", "qwen3", "deepseek_r1", "deepseek_v3", "deepseek_v4", "glm45", "glm47", "kimi_k2", "minimax_m2",
    "nemotron_v3", "gemma4", "mistral", "openai_gptoss",
]  # fmt: skip

_DTYPE_ALIASES = {
    "half": "float16",
    "fp16": "float16",
    "bf16": "bfloat16",
    "float": "float32",
    "fp32": "float32",
}
_UNITS = {"k": 10**3, "m": 10**6, "g": 10**9, "K": 2**10, "M": 2**20, "G": 2**30}


def _dtype_name(value: Any) -> str:
    name = str(value).lower().removeprefix("torch.")
    return _DTYPE_ALIASES.get(name, name)


def _task_name(value: Any) -> Any:
    return "embed" if isinstance(value, str) and value == "embedding" else value


def _count(value: Any) -> Any:
    """Read "32k" as 32,000 and "32K" as 32,768, as vLLM does."""
    if isinstance(value, str) and (match := re.fullmatch(r"(\d+(?:\.\d+)?)([kmgKMG])", value)):
        return int(Decimal(match[1]) * _UNITS[match[2]])
    return value


def _context_length(value: Any) -> Any:
    """vLLM's "auto" and -1 ask for the longest context that fits, which is the default here."""
    return None if isinstance(value, str | int) and value in ("auto", -1) else _count(value)


def _unless_none(value: Any) -> Any:
    """vLLM's ways to ask for no parser."""
    return None if isinstance(value, str) and value in ("", "none") else value


@dataclass(frozen=True)
class EngineOptions:
    model: str = option(MISSING, "A folder, a GGUF file, or a model id on Hugging Face or ModelScope.")
    tokenizer: str | None = option(None, "Folder or hub id of the tokenizer, if not the model's.")
    tokenizer_mode: Literal["auto", "hf", "slow"] = option("auto", "How the tokenizer is loaded.")
    skip_tokenizer_init: bool = option(False, "Load no tokenizer; prompts and answers are token ids.")
    trust_remote_code: bool = option(False, "Allow Python code from the model's repository to run.")
    model_impl: Literal["auto", "jumar", "vllm", "transformers"] = option(
        "auto", "Whose model code runs; auto takes transformers' where Jumar has none. vllm means jumar."
    )
    revision: str | None = option(None, "Branch, tag or commit of the model.")
    tokenizer_revision: str | None = option(None, "Branch, tag or commit of the tokenizer.")
    download_dir: str | None = option(None, "Where downloads are kept, if not in the hub's own cache.")
    load_format: Literal["auto", "safetensors", "gguf", "dummy"] = option(
        "auto", "dummy makes random weights."
    )
    hf_overrides: dict[str, Any] | Callable[[Any], Any] | None = option(None, "Changes to config.json.")
    generation_config: str = option(
        "auto", "Whose sampling defaults apply: auto for the model's, vllm for none, or a folder's."
    )
    override_generation_config: dict[str, Any] | None = option(
        None, "Changes to those defaults. Under serve, max_new_tokens also caps every answer."
    )
    task: Literal["auto", "generate", "embed", "classify", "reward"] = option(
        "auto", "What the model is used for; auto follows the checkpoint.", prepare=_task_name
    )
    runner: Literal["auto", "generate", "pooling"] = option(
        "auto", "With convert, vLLM's newer form of task."
    )
    convert: Literal["auto", "none", "embed", "classify", "reward"] = option("auto", "The task to pool for.")
    pooler_config: dict[str, Any] | None = option(
        None, "How hidden states are pooled.", prepare=pooler_keywords
    )
    override_pooler_config: dict[str, Any] | None = option(
        None, "The older name of pooler_config.", prepare=pooler_keywords
    )
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = option(
        "auto", "How weights are stored.", prepare=_dtype_name
    )
    kv_cache_dtype: Literal["auto", "bfloat16", "float16", "float32", "int8"] = option(
        "auto",
        "How the KV cache is stored; auto follows dtype, and int8 is for the CPU.",
        prepare=_dtype_name,
    )
    quantization: FormatName | None = option(
        None,
        "int8 converts float weights while loading; a checkpoint's own format is detected.",
        prepare=format_name,
    )
    device: str = option("auto", "The back end; auto takes the best one present.")
    tensor_parallel_size: int = option(1, "Ranks that each layer is split across.", at_least=1, at_most=1024)
    pipeline_parallel_size: int = option(
        1, "Stages that the layers are divided into.", at_least=1, at_most=1024
    )
    data_parallel_size: int = option(1, "Independent replicas of the engine.", at_least=1, at_most=1024)
    enable_expert_parallel: bool = option(False, "Give each rank whole experts, not a slice of every expert.")
    distributed_executor_backend: Literal["mp", "uni", "ray"] | None = option(
        None, "Where workers run: mp in child processes, uni in the engine's own, ray on a Ray cluster."
    )
    data_parallel_backend: Literal["mp", "ray"] = option(
        "mp", "ray is another way to say distributed_executor_backend ray; mp changes nothing."
    )
    seed: int | None = option(None, "Seeds the requests that bring no seed of their own.")
    max_model_len: int | None = option(
        None, "Longest prompt plus answer; by default the model's own.", at_least=1, prepare=_context_length
    )
    max_num_seqs: int | None = option(None, "Most sequences in one step.", at_least=1)
    max_num_batched_tokens: int | None = option(None, "Most tokens in one step.", at_least=1, prepare=_count)
    long_prefill_token_threshold: int = option(
        0, "Most tokens of one prompt in one step; 0 for no such limit.", at_least=0, prepare=_count
    )
    scheduling_policy: Literal["fcfs", "priority"] = option(
        "fcfs", "With priority, requests of a lower priority value go first."
    )
    max_logprobs: int = option(
        20, "Most logprobs a request may ask for at a position; -1 for any.", at_least=-1
    )
    reasoning_parser: ReasoningParser | None = option(
        None, "How the model marks its thinking, which no constraint binds.", prepare=_unless_none
    )
    tool_call_parser: ToolCallParser | None = option(
        None,
        "How the model writes its tool calls; by default, as its chat template shows.",
        prepare=lambda value: None if value == "auto" else value,
    )
    allow_control_tokens: bool = option(
        False, "Encode the text of a control token in a user's or a tool's message as that token."
    )
    structured_outputs_config: dict[str, Any] | None = option(
        None, "For all schemas: disable_any_whitespace and disable_additional_properties."
    )
    guided_decoding_disable_any_whitespace: bool = option(
        False, "The older name of that key of structured_outputs_config."
    )
    guided_decoding_disable_additional_properties: bool = option(
        False, "The older name of that key of structured_outputs_config."
    )
    limit_mm_per_prompt: dict[str, Any] | None = option(
        None, 'Most images in a prompt, as in {"image": 4}; 0 leaves the vision tower unloaded.'
    )
    language_model_only: bool = option(False, "Take no images, and leave the vision tower unloaded.")
    mm_processor_kwargs: dict[str, Any] | None = option(
        None, "min_pixels and max_pixels, between which images are scaled."
    )
    allowed_media_domains: list[str] | None = option(None, "The only hosts that images are fetched from.")
    allowed_local_media_path: str | None = option(None, "The only folder that file:// images are read from.")
    block_size: int | None = option(None, "Tokens in one KV block.", at_least=1)
    enable_prefix_caching: bool = option(True, "Reuse the KV blocks of prompts that start alike.")
    gpu_memory_utilization: float = option(
        0.9, "Share of the device's memory that the engine may take.", above=0, at_most=1
    )
    kv_cache_memory_bytes: int | None = option(
        None, "Size of the KV cache on each rank.", at_least=1, prepare=_count
    )
    num_gpu_blocks_override: int | None = option(None, "Size of the KV cache in blocks.", at_least=1)
    enforce_eager: bool = option(False, "Capture no graphs.")
    compilation_config: dict[str, Any] | int | None = option(
        None, "Graph mode and sizes, as in vLLM.", checked=False
    )
    graph_fallback: Literal["auto", "error"] = option(
        "auto", "When graphs fail: step down to what works, or refuse to start."
    )
    verify_graphs: bool = option(True, "Check graphs against eager execution before serving.")
    enable_startup_cache: bool = option(True, "On a CPU, save a start, and reuse it for the next.")
    speculative_config: dict[str, Any] | None = option(
        None, "Speculative decoding: method ngram or mtp, or a draft model, and num_speculative_tokens."
    )
    enable_lora: bool = option(False, "Let requests choose LoRA adapters.")
    max_loras: int = option(4, "Most adapters in one step.", at_least=1, at_most=1024)
    max_lora_rank: int = option(16, "The largest rank of an adapter.", at_least=1, at_most=1024)
    max_cpu_loras: int | None = option(
        None, "Most adapters kept in host memory; by default max_loras, and at least 8.", at_least=1
    )
    lora_dtype: Literal["auto", "bfloat16", "float16", "float32"] = option(
        "auto", "How adapters are stored; auto follows dtype.", prepare=_dtype_name
    )
    otlp_traces_endpoint: str | None = option(None, "The OpenTelemetry collector that gets a span a request.")

    def __post_init__(self) -> None:
        normalize_fields(self, lambda message, _: ConfigError(message))
        engine_defaults(self.structured_outputs_config)
        if older := {name: True for name in SWITCHES if getattr(self, f"guided_decoding_{name}")}:
            object.__setattr__(
                self, "structured_outputs_config", older | (self.structured_outputs_config or {})
            )
        image_limit(self.limit_mm_per_prompt)
        if self.language_model_only:
            object.__setattr__(self, "limit_mm_per_prompt", {"image": 0})
        if not self.reasoning_parser and (
            parser := (self.structured_outputs_config or {}).get("reasoning_parser")
        ):
            object.__setattr__(self, "reasoning_parser", parser)
            normalize_fields(self, lambda message, _: ConfigError(f"structured_outputs_config.{message}"))
        if self.data_parallel_backend == "ray":
            if self.distributed_executor_backend not in (None, "ray"):
                raise ConfigError(
                    "data_parallel_backend='ray' places every worker on the Ray cluster. Leave out "
                    f"distributed_executor_backend={self.distributed_executor_backend!r}."
                )
            object.__setattr__(self, "distributed_executor_backend", "ray")
        if not self.model.strip():
            raise ConfigError("model is empty; give a folder or a model id")
        speculation = parse_speculative_config(self.speculative_config)
        if speculation and speculation.runs_a_model and self.pipeline_parallel_size > 1:
            raise ConfigError(
                f"pipeline_parallel_size does not combine with speculative_config's method "
                f"{speculation.method}. Choose ngram, or split the model with tensor_parallel_size."
            )

    @cached_property
    def speculation(self) -> SpeculativeConfig | None:
        return parse_speculative_config(self.speculative_config)

    @property
    def host_loras(self) -> int:
        return self.max_cpu_loras or max(self.max_loras, 8)

    @property
    def ranks(self) -> int:
        """Workers in one replica. A rank's number is stage * tensor_parallel_size + its place in the stage."""
        return self.tensor_parallel_size * self.pipeline_parallel_size

    @property
    def workers_are_children(self) -> bool:
        """Whether these options put workers outside the engine's process. An isolated back end does so too."""
        return self.ranks > 1 or self.distributed_executor_backend in ("mp", "ray")

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> "EngineOptions":
        """Also takes vLLM's other keywords: those that only tune get a warning, and the rest are refused."""
        known = [member.name for member in fields(cls)]
        for name in keywords:
            if name not in known and name not in SHAPES:
                raise ConfigError(f"unknown option {name}{suggestion(name, [*known, *SHAPES])}")
        warnings = screen({name: value for name, value in keywords.items() if name not in known})
        options = cls(**{name: value for name, value in keywords.items() if name in known})
        for warning in warnings:
            log.warning("%s", warning)
        note_variables_without_effect()
        return options
