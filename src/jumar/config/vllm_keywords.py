"""Keywords of vLLM's calls that Jumar lacks. Each is accepted while it asks for nothing, and else refused by name."""

from jumar.config.declarations import Lacking

_HINT = Lacking((False, True))  # changes no answer
_OFF = Lacking((False,))

SAMPLING = {
    "best_of": Lacking((1,), "ask for n answers with logprobs=0, and compare their cumulative_logprob"),
    "use_beam_search": _OFF,
    "early_stopping": _OFF,
    "length_penalty": Lacking((1,)),
    "logits_processors": Lacking(([],), "use logit_bias, allowed_token_ids or structured_outputs"),
    "extra_args": Lacking(({},)),
    "flat_logprobs": _OFF,
    "logprob_token_ids": Lacking(([],), "ask for logprobs=-1, with max_logprobs=-1"),
    "prompt_logprob_token_ids": Lacking(),
    "prompt_logprob_start": Lacking((0,)),
    "repetition_detection": Lacking(),
    "routed_experts_prompt_start": Lacking((0,)),
    "skip_clone": _HINT,
    "skip_reading_prefix_cache": Lacking((False,), "set enable_prefix_caching=False"),
    "stream_interval": Lacking((1,)),
    "thinking_token_budget": Lacking(),
    "trace_decode_token_ids": Lacking(),
    "watermarking": _OFF,
}
POOLING = {
    "extra_kwargs": Lacking(({},)),
    "late_chunking_params": Lacking(),
    "late_interaction_params": Lacking(),
    "requires_token_ids": _HINT,
    "skip_reading_prefix_cache": SAMPLING["skip_reading_prefix_cache"],
}
STRUCTURED = {"structural_tag": Lacking((), "write it as a grammar, or pass tools to chat")}
CALLS = {
    "tokenization_kwargs": Lacking(({},), "set truncate_prompt_tokens in the parameters, or pass token ids"),
    "mm_processor_kwargs": Lacking(({},), "put it in each prompt's dict"),
    "media_io_kwargs": Lacking(({},)),
    "chat_template_content_format": Lacking(("auto",)),
    "cache_salt": Lacking(),
    "data_parallel_rank": Lacking(),
    "kv_hints": Lacking(),
    "prompt_text": Lacking((), "put it in the prompt's dict, as prompt"),
    "reasoning_ended": Lacking(),
    "reasoning_parser_kwargs": Lacking(({},)),
    "session_id": Lacking(),
    "trace_headers": Lacking(({},)),
    "reset_running_requests": _OFF,
    "reset_connector": _HINT,
    "start_engine_loop": _HINT,
    "stat_loggers": Lacking(([],)),
}
