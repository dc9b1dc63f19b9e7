"""The engine's options. Each is declared once, and is both a keyword of `LLM` and a flag."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal


def option(default: Any, help: str, **rules: Any) -> Any:
    return field(default=default, metadata={"help": help, **rules})


@dataclass(frozen=True)
class EngineOptions:
    model: str = field(metadata={"help": "A folder, or a model id on Hugging Face or ModelScope."})
    tokenizer: str | None = option(None, "Folder or hub id of the tokenizer, if not the model's.")
    tokenizer_mode: Literal["auto", "hf", "slow"] = option("auto", "How the tokenizer is loaded.")
    skip_tokenizer_init: bool = option(False, "Load no tokenizer; prompts and answers are token ids.")
    trust_remote_code: bool = option(False, "Allow Python code from the model's repository to run.")
    revision: str | None = option(None, "Branch, tag or commit of the model.")
    tokenizer_revision: str | None = option(None, "Branch, tag or commit of the tokenizer.")
    download_dir: str | None = option(None, "Where downloads are kept, if not in the hub's own cache.")
    load_format: Literal["auto", "safetensors", "dummy"] = option("auto", "dummy makes random weights.")
    hf_overrides: dict[str, Any] | Callable[[Any], Any] | None = option(None, "Changes to config.json.")
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = option("auto", "How weights are stored.")
    kv_cache_dtype: Literal["auto", "bfloat16", "float16", "float32"] = option(
        "auto", "How the KV cache is stored; auto follows dtype."
    )
    device: str = option("auto", "The back end; auto takes the best one present.")
    seed: int | None = option(None, "Seeds the requests that bring no seed of their own.")
    max_model_len: int | None = option(None, "Longest prompt plus answer; by default the model's own.")
    max_num_seqs: int | None = option(None, "Most sequences in one step.")
    max_num_batched_tokens: int | None = option(None, "Most tokens in one step.")
    block_size: int | None = option(None, "Tokens in one KV block.")
    enable_prefix_caching: bool = option(True, "Reuse the KV blocks of prompts that start alike.")
    gpu_memory_utilization: float = option(0.9, "Share of the device's memory that the engine may take.")
    kv_cache_memory_bytes: int | None = option(None, "Size of the KV cache on each rank.")
    num_gpu_blocks_override: int | None = option(None, "Size of the KV cache in blocks.")
    enforce_eager: bool = option(False, "Capture no graphs.")
    compilation_config: dict[str, Any] | int | None = option(None, "Graph mode and sizes, as in vLLM.")
