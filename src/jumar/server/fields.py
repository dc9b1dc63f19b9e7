"""What becomes of each request field that a route's body does not declare, and so does not apply.

It is another name of one that is applied, or harmless, or refused, or unknown. The names are those of OpenAI,
Anthropic, vLLM, llama.cpp and SGLang, and a few of other servers.
"""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any

from jumar.config.declarations import suggestion
from jumar.logs import log
from jumar.server.errors import ApiError

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
RESPONSES, MESSAGES, COUNT_TOKENS = "/v1/responses", "/v1/messages", "/v1/messages/count_tokens"
EMBEDDINGS, CLASSIFY, POOLING = "/v1/embeddings", "/classify", "/pooling"
SCORE, RERANK = "/score", "/rerank"
TOKENIZE, DETOKENIZE = "/tokenize", "/detokenize"

_ANTHROPIC = (MESSAGES, COUNT_TOKENS)
_AGENTIC = (RESPONSES, *_ANTHROPIC)
CONVERSING = (CHAT, *_AGENTIC)
_GENERATING = (*CONVERSING, COMPLETIONS)
_SCORING = (SCORE, RERANK)
_POOLING = (EMBEDDINGS, CLASSIFY, POOLING, *_SCORING)
_RUNNING = (*_GENERATING, *_POOLING)
_PROMPTED = (*_RUNNING, TOKENIZE)

MAX_LOGGED_NAMES = 256
_LONGEST_NAME = 64

OTHER_NAMES = {
    "n_predict": "max_tokens",
    "max_new_tokens": "max_tokens",
    "max_output_tokens": "max_tokens",
    "max_tokens": "max_output_tokens",
    "min_new_tokens": "min_tokens",
    "n_cmpl": "n",
    "random_seed": "seed",
    "repeat_penalty": "repetition_penalty",
    "stop_sequences": "stop",
    "no_stop_trim": "include_stop_str_in_output",
    "return_tokens": "return_token_ids",
    "add_special": "add_special_tokens",
    "output_dimension": "dimensions",
    "input_type": "prompt_name",
}

_HARMLESS = (
    # Labels, and what is stored.
    "user safety_identifier metadata store session_id rid",
    "client_metadata storage_routing access_programs user_profile_id workspace_id diagnostics betas",
    # When an answer comes, and how fast.
    "service_tier prediction stream_interval sse_ping_interval stream_options.include_obfuscation",
    "prompt_cache_key prompt_cache_options prompt_cache_retention cache_prompt n_cache_reuse id_slot keep_alive",
    "guided_decoding_backend timings_per_token return_progress",
    "cache_control prompt_cache_breakpoint speed inference_geo server_timeout_minutes billing_policy",
    # Settings of something that is refused, or that has no route here.
    "length_penalty early_stopping n_keep mirostat_tau mirostat_eta dynatemp_exponent",
    "dry_base dry_allowed_length dry_penalty_last_n dry_sequence_breakers xtc_threshold adaptive_decay",
    "post_sampling_probs routed_experts_prompt_start return_token_offsets return_mm_kwargs",
    "max_tool_calls background_options fallbacks fallback_credit_token",
    # No space is ever added between tokens, and the model never sees a schema.
    "spaces_between_special_tokens",
    "response_format.name response_format.description",
)
HARMLESS = frozenset(" ".join(_HARMLESS).split())

_EMPTY: tuple[Any, ...] = (False, "", [], {})  # 0 too, which equals False


@dataclass(frozen=True)
class Refusal:
    names: str
    remedy: str
    neutral: tuple[Any, ...] = _EMPTY
    """The values that ask for nothing, beside null."""
    routes: tuple[str, ...] = _GENERATING
    unless: Callable[[Mapping[str, Any]], bool] = lambda body: False
    """Whether the rest of the body leaves the field without effect."""


_MEDIA = "Jumar reads only text and images, and writes only text"
_SAMPLERS = "Jumar lacks this sampler; use temperature, top_k, top_p and min_p"
_PENALTIES = "use repetition_penalty, presence_penalty or frequency_penalty"
_THINKING = "use reasoning_effort, enable_thinking or max_tokens"
_SHORTEN = "Jumar never shortens a conversation here; drop or summarize old turns in the client"
_TEMPLATE = "tools documents chat_template chat_template_kwargs continue_final_message"

REFUSALS = (
    # Tools and thinking
    Refusal("functions", "use tools", routes=_PROMPTED),
    Refusal("function_call", "use tool_choice", (*_EMPTY, "none", "auto")),
    Refusal("mcp_servers container", "Jumar runs no tools; offer your own in tools", routes=_ANTHROPIC),
    Refusal("parallel_tool_calls", "use tool_choice.disable_parallel_tool_use", (True,), _ANTHROPIC),
    Refusal("web_search_options", "Jumar runs no tools; offer your own in tools", (False, "", [])),
    Refusal(
        "thinking_token_budget thinking_budget thinking_budget_tokens reasoning_budget", _THINKING, (-1,)
    ),
    Refusal("thinking think reasoning", _THINKING, ({},)),
    Refusal("reasoning_format", "--reasoning-parser decides; or use include_reasoning", ("auto",)),
    Refusal("separate_reasoning stream_reasoning", "use include_reasoning", (True,)),
    # Prompts
    Refusal(
        "suffix input_prefix input_suffix", "write the model's fill-in-the-middle tokens into the prompt"
    ),
    Refusal("system instructions", "put the text into a system message, or into the prompt"),
    Refusal("verbosity", "ask for the length in the prompt", ("medium",)),
    Refusal("truncate_prompt_tokens", "cut the prompt's tokens yourself", routes=(TOKENIZE,)),
    Refusal("input_ids prompt_token_ids", f"send token ids as the prompt of {COMPLETIONS}"),
    Refusal("prompt", f"put it into messages, or use {COMPLETIONS}", routes=(CHAT,)),
    Refusal("messages mm_processor_kwargs", f"use {CHAT}", routes=(COMPLETIONS,)),
    Refusal("messages", f"put them into input, or use {CHAT}", routes=(RESPONSES,)),
    Refusal("prompt", "there are no stored prompts; send the text in the conversation", routes=_AGENTIC),
    Refusal("conversation", "use previous_response_id, or send the whole history", routes=(RESPONSES,)),
    Refusal("thread resumption", "send the whole history", routes=_ANTHROPIC),
    Refusal("truncation", _SHORTEN, ("disabled",), (RESPONSES,)),
    Refusal(
        "image", _SHORTEN, ({}, *({"context_compression": w} for w in ("auto", "disabled"))), (RESPONSES,)
    ),
    Refusal("truncate_prompt_tokens compaction", _SHORTEN, routes=_AGENTIC),
    Refusal(
        "context_management",
        _SHORTEN,
        routes=_AGENTIC,
        # Anthropic's other edits allow old thinking and results to be left out, and none is.
        unless=lambda body: (
            isinstance(given := body["context_management"], dict) and "compact" not in str(given)
        ),
    ),
    Refusal("tool_choice", f"use {CHAT}", ("none", "auto"), (COMPLETIONS,)),
    Refusal(_TEMPLATE, "it goes to the chat template, so it needs messages", routes=_PROMPTED),
    Refusal("reasoning_effort enable_thinking", "it needs messages", ("",), _PROMPTED),
    Refusal("add_generation_prompt", f"use {CHAT}", routes=(COMPLETIONS,)),
    Refusal("modalities", _MEDIA, (*_EMPTY, ["text"])),
    Refusal("audio prompt_embeds", _MEDIA),
    Refusal("media_io_kwargs", "convert the image before sending it", routes=_PROMPTED),
    Refusal("images image_data multi_modal_data", "send image_url parts in messages", routes=_PROMPTED),
    # Sampling
    Refusal("use_beam_search", "Jumar only samples; ask for n answers"),
    Refusal("num_beams", "Jumar only samples; ask for n answers", (1,)),
    Refusal(
        "best_of",
        "ask for n answers with logprobs, and choose",
        (*_EMPTY, 1),
        unless=lambda body: body["best_of"] == body.get("n"),
    ),
    Refusal("do_sample", "set temperature to 0", (True,), unless=lambda body: body.get("temperature") == 0),
    Refusal("typical_p typ_p tfs tfs_z", _SAMPLERS, (1,)),
    Refusal("mirostat mirostat_mode dynatemp_range xtc_probability top_a smoothing_factor", _SAMPLERS),
    Refusal("epsilon_cutoff eta_cutoff penalty_alpha samplers", _SAMPLERS),
    Refusal("top_n_sigma", _SAMPLERS, (0, -1)),
    Refusal("adaptive_target", _SAMPLERS, (-1,)),
    Refusal("min_keep", _SAMPLERS, (0, 1)),
    Refusal("dry_multiplier no_repeat_ngram_size", _PENALTIES),
    Refusal(
        "repeat_last_n",
        "penalties reach back without a limit; leave it out",
        (-1,),
        unless=lambda body: (
            body.get("repetition_penalty", 1) == 1
            and not (body.get("presence_penalty") or body.get("frequency_penalty"))
        ),
    ),
    Refusal("logits_processors custom_logit_processor", "use logit_bias or structured_outputs"),
    Refusal("structural_tag grammar_lazy grammar_triggers", "use guided_grammar, which can embed schemas"),
    Refusal("guided_decoding", "use structured_outputs"),
    Refusal("format", "use response_format"),
    Refusal("options sampling_params extra_body", "put its fields into the body itself", routes=_PROMPTED),
    # Stopping
    Refusal(
        "repetition_detection",
        f"{_PENALTIES}, and max_tokens",
        unless=lambda body: (
            isinstance(given := body["repetition_detection"], dict) and not given.get("max_pattern_size")
        ),
    ),
    Refusal("stop_regex n_indent", "use stop"),
    Refusal("t_max_predict_ms", "use max_tokens, or close the connection", (0, -1)),
    # What the response holds
    Refusal(
        "logprob_token_ids", "ask for the likeliest tokens' logprobs, or score each with prompt_logprobs"
    ),
    Refusal("n_probs top_logprobs", "use logprobs", routes=(CHAT, COMPLETIONS)),
    Refusal(
        "logprobs top_logprobs n_probs prompt_logprobs return_token_ids return_tokens return_prompt_text echo",
        f"use {CHAT}",
        routes=_AGENTIC,
    ),
    Refusal("include_reasoning", "ignore the reasoning in the answer", (True,), _AGENTIC),
    Refusal("background", "stream the response, or wait for it", routes=(RESPONSES,)),
    Refusal("return_prompt_text", "use echo", routes=(COMPLETIONS,)),
    Refusal("return_prompt_token_ids", "use return_token_ids"),
    Refusal("detokenize", "use return_token_ids, and ignore the text", (True,)),
    Refusal("return_hidden_states", "start the model with --task reward, and use /pooling"),
    Refusal("return_routed_experts response_fields", "responses have one shape; leave it out"),
    # The model and its surroundings
    Refusal(
        "lora_request lora lora_path adapter_id", "choose one of --lora-modules by model", routes=_RUNNING
    ),
    Refusal("watermarking watermark", "Jumar adds no watermark; leave it out"),
    Refusal("moderation", "Jumar has no moderation model; check the text yourself", ()),
    Refusal("vllm_xargs custom_params", "no extension reads it; leave it out", routes=_RUNNING),
    Refusal(
        "kv_transfer_params ec_transfer_params",
        "Jumar shares no caches with other servers; send the whole request to one",
    ),
    # Pooling and tokenizing
    Refusal("padding", "prompts are never padded; send padded token ids", (False, "do_not_pad"), _POOLING),
    Refusal("truncate", "set truncate_prompt_tokens to -1", (False, "NONE"), _POOLING),
    Refusal(
        "instruction", "use prompt_name, or write it into the input", routes=(EMBEDDINGS, CLASSIFY, POOLING)
    ),
    Refusal("input_type prompt_name", "use instruction", routes=_SCORING),
    Refusal("max_chunks_per_doc rank_fields", "send each document as one text", routes=_SCORING),
    Refusal("raw_scores", "set use_activation to false", routes=_SCORING),
    Refusal("top_k", "use top_n", routes=(RERANK,)),
    Refusal("dimensions output_dimension", f"use {EMBEDDINGS}", routes=_SCORING),
    Refusal("embd_normalize", "use normalize", (2,), _POOLING),
    Refusal("output_dtype", "use embed_dtype", ("float",), _POOLING),
    Refusal("dimensions output_dimension normalize", f"use {POOLING}", routes=(CLASSIFY,)),
    Refusal("encoding_format", f"use {POOLING}", ("float",), (CLASSIFY,)),
    Refusal("with_pieces", "use return_token_strs", routes=(TOKENIZE,)),
    Refusal("parse_special", "a prompt's special tokens are always read; leave it out", (True,), (TOKENIZE,)),
)
REFUSED = {(route, name): row for row in REFUSALS for route in row.routes for name in row.names.split()}

_logged: set[tuple[str, str]] = set()


def applied_fields(body: Mapping[str, Any], route: str, applied: Collection[str]) -> dict[str, Any]:
    """The fields that the route applies, under their own names. Null stands for the default."""
    given = {name: value for name, value in body.items() if value is not None}
    for other, name in OTHER_NAMES.items():
        if other in given and name in applied:
            value = given.pop(other)
            if (other, value) != ("n_predict", -1) and given.setdefault(name, value) != value:
                raise ApiError(
                    400, f"{other} is another name of {name}, but they differ; give only one", other
                )
    for (refusing, name), row in REFUSED.items():
        if refusing == route and name in given and name not in applied:
            if given[name] not in row.neutral and not row.unless(given):
                what = name if row.neutral == _EMPTY else f"this value of {name}"
                raise ApiError(400, f"{what} is not supported here: {row.remedy}", name)
            del given[name]
    log_unknown(given, route, applied)
    return {name: given[name] for name in applied if name in given}


def log_unknown(names: Iterable[str], place: str, applied: Collection[str]) -> None:
    """Names each unknown field once. `place` is a route, or the field that holds them."""
    unknown = (name for name in names if name not in applied and not HARMLESS & {name, f"{place}.{name}"})
    for name in islice(unknown, MAX_LOGGED_NAMES):
        name = name[:_LONGEST_NAME]
        if _is_first(place, name):
            _warn("%s ignores the unknown field %a%s", place, name, suggestion(name, applied))


def log_hosted_tool(route: str, kind: str) -> None:
    """Says once that a type of tool is left out. Agents offer some unasked, so a refusal would fail every request."""
    if _is_first(f"{route} tools", kind := kind[:_LONGEST_NAME]):
        _warn("%s leaves tools of type %a out of the prompt: Jumar has no built-in tools", route, kind)


def _is_first(place: str, name: str) -> bool:
    if is_first := (place, name) not in _logged and len(_logged) < MAX_LOGGED_NAMES:
        _logged.add((place, name))
    return is_first


def _warn(message: str, *values: str) -> None:
    log.warning(message, *values)
    if len(_logged) == MAX_LOGGED_NAMES:
        log.warning("further unknown fields are not logged")
