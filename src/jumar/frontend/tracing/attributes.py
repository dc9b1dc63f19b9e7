"""What a span says of its request, under vLLM's names. Only numbers and fixed words: never a user's text."""

from collections.abc import Sequence

from jumar.frontend.observer import Progress

Attributes = dict[str, str | int | float | list[str]]


def describe(choices: Sequence[Progress], arrived: float) -> Attributes:
    """Tokens are summed over prompts and choices. A phase begins with its first choice and ends with its last."""
    if not choices:
        return {}
    prompts = list(dict.fromkeys(choice.answers for choice in choices))
    attributes = _latencies(choices, arrived)
    attributes["gen_ai.usage.prompt_tokens"] = sum(len(each.request.prompt.token_ids) for each in prompts)
    request = prompts[0].request
    if request.sequences[0].sampling.pooling:
        return attributes
    reasons = {answer.finish_reason for prompt in prompts for answer in prompt.output().outputs}
    if finished := sorted(filter(None, reasons)):
        attributes["gen_ai.response.finish_reasons"] = finished
    return attributes | {
        "gen_ai.usage.completion_tokens": sum(choice.tokens for choice in choices),
        "gen_ai.request.max_tokens": max(prompt.request.params.max_tokens or 0 for prompt in prompts),
        "gen_ai.request.temperature": float(request.params.temperature),
        "gen_ai.request.top_p": float(request.params.top_p),
        "gen_ai.request.n": request.params.n,
    }


def _latencies(choices: Sequence[Progress], arrived: float) -> Attributes:
    """In seconds, of the phases that the request got through."""
    queued = choices[0].queued
    scheduled = min(filter(None, (choice.scheduled for choice in choices)), default=None)
    first = min(filter(None, (choice.first_output for choice in choices)), default=None)
    last = max(filter(None, (choice.last_output for choice in choices)), default=None)
    phases = {
        "time_in_queue": (queued, scheduled),
        "time_to_first_token": (arrived, first),
        "time_in_model_prefill": (scheduled, first),
        "time_in_model_decode": (first, last),
        "time_in_model_inference": (scheduled, last),
    }
    return {f"gen_ai.latency.{name}": end - start for name, (start, end) in phases.items() if start and end}
