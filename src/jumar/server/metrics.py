"""Prometheus metrics, with vLLM's names and labels so that its dashboards work. A choice counts as a request."""

import asyncio
import operator
import time
from collections.abc import Iterator, Sequence

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, disable_created_metrics
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.exposition import generate_latest
from prometheus_client.registry import Collector

from jumar.engine.messages import DraftStats
from jumar.frontend.async_engine import AsyncEngine
from jumar.frontend.outputs import Observer, Progress, phase_seconds
from jumar.logs import log
from jumar.replicas.channel import StepReport
from jumar.steps import NOT_FINITE

SUMMARY_SECONDS = 10.0

_SECONDS = [round(step * 10.0**power, 4) for power in range(-3, 4) for step in (1, 1.5, 2.5, 4, 5, 7.5)]
_FINISH_REASONS = ("stop", "length", "abort", "error")


def _counts_up_to(limit: int) -> list[int]:
    """1, 2, 5, 10 and so on."""
    return [step * 10**power for power in range(10) for step in (1, 2, 5) if step * 10**power <= limit]


class Metrics(Collector, Observer):
    """Observes the engine. What the replicas count for themselves is only summed, at each scrape."""

    def __init__(self, engine: AsyncEngine, model_name: str) -> None:
        disable_created_metrics()
        self._engine = engine
        self._labels = {"engine": "0", "model_name": model_name}
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)

        self._prompt_tokens = self._generation_tokens = self._corrupted = 0
        labels = [*self._labels, "finished_reason"]
        ended = Counter("vllm:request_success", "Requests that ended.", labels, registry=self._registry)
        self._ended = {reason: ended.labels(*self._labels.values(), reason) for reason in _FINISH_REASONS}

        labels = ["method", "handler", "status"]
        self._http = Counter("http_requests", "HTTP requests that ended.", labels, registry=self._registry)

        seconds = self._histogram
        self._first_token = seconds("time_to_first_token_seconds", "From arrival to the first token.")
        self._between_tokens = [
            seconds("inter_token_latency_seconds", "From one output of a request to its next."),
            seconds("time_per_output_token_seconds", "The older name of inter_token_latency_seconds."),
        ]
        self._per_token = seconds(
            "request_time_per_output_token_seconds", "A request's mean decode time a token."
        )
        self._phases = {
            "e2e": seconds("e2e_request_latency_seconds", "From arrival to the last token."),
            "queue": seconds("request_queue_time_seconds", "Waiting for the first step."),
            "prefill": seconds("request_prefill_time_seconds", "From the first step to the first token."),
            "decode": seconds("request_decode_time_seconds", "From the first token to the last."),
            "inference": seconds("request_inference_time_seconds", "From the first step to the last token."),
        }

        def counts(name: str, help: str, limit: int = engine.capacity.max_model_len) -> Histogram:
            return self._histogram(name, help, _counts_up_to(limit))

        self._prompt_length = counts("request_prompt_tokens", "Tokens in a prompt.")
        self._answer_length = counts("request_generation_tokens", "Tokens in an answer.")
        self._longest = counts("request_max_num_generation_tokens", "Tokens in a prompt's longest answer.")
        self._max_tokens = counts("request_params_max_tokens", "The max_tokens of requests.")
        self._n = counts("request_params_n", "The n of requests.", 100)
        self._step_tokens = counts(
            "iteration_tokens_total", "Tokens run in a step.", engine.capacity.max_num_batched_tokens
        )

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def count_http(self, method: str, route: str, status: int) -> None:
        self._http.labels(method, route, status).inc()

    async def log_summaries(self) -> None:
        """Log a line for each interval in which there was work, until cancelled."""
        before = self._totals()
        while True:
            await asyncio.sleep(SUMMARY_SECONDS)
            totals = self._totals()
            seconds, prompt, generated, queries, hits = map(operator.sub, totals, before)
            before = totals
            if prompt or generated or self._engine.unfinished:
                running, waiting, usage = self._load()
                log.info(
                    "prompt %.1f tokens/s, output %.1f tokens/s, %d running, %d waiting, "
                    "KV cache %.1f%% used, prefix cache %.1f%% hits",
                    *(prompt / seconds, generated / seconds, running, waiting),
                    *(100 * usage, 100 * hits / max(queries, 1)),
                )

    def _totals(self) -> tuple[float, ...]:
        stats = self._engine.pool.stats()
        tokens = self._prompt_tokens, self._generation_tokens
        return time.monotonic(), *tokens, stats.prefix_queries, stats.prefix_hits

    def _load(self) -> tuple[int, int, float]:
        """The choices that run, those that wait, and the share of KV blocks in use."""
        stats = self._engine.pool.stats()
        # The replicas' own counts lack the requests that have not reached their schedulers yet.
        waiting = max(self._engine.unfinished - stats.running, 0)
        return stats.running, waiting, stats.used_blocks / max(stats.total_blocks, 1)

    def stepped(self, step: StepReport) -> None:
        if step.tokens_run:
            self._step_tokens.observe(step.tokens_run)
        self._corrupted += sum(update.error == NOT_FINITE for update in step.updates)

    def advanced(self, progress: Progress, tokens: int, now: float) -> None:
        self._generation_tokens += tokens
        if progress.last_output is None:
            self._first_token.observe(now - progress.arrived)
            self._prompt_tokens += len(progress.answers.request.prompt.token_ids)
            return
        for histogram in self._between_tokens:
            histogram.observe(now - progress.last_output)

    def ended(self, progress: Progress, reason: str) -> None:
        self._ended[reason].inc()
        if reason in ("abort", "error"):
            return
        seconds = phase_seconds([progress])
        for phase, histogram in self._phases.items():
            histogram.observe(seconds[phase])
        if progress.tokens > 1:
            self._per_token.observe(seconds["decode"] / (progress.tokens - 1))
        request = progress.answers.request
        self._prompt_length.observe(len(request.prompt.token_ids))
        self._answer_length.observe(progress.tokens)
        if progress.answers.finished:
            self._longest.observe(max(progress.answers.token_counts()))
            self._max_tokens.observe(request.params.max_tokens or 0)
            self._n.observe(request.params.n)

    def collect(self) -> Iterator[Metric]:
        engine, pool = self._engine, self._engine.pool
        stats = pool.stats()
        running, waiting, usage = self._load()
        for name, help, value in (
            ("num_requests_running", "Requests in the engine's batch.", running),
            ("num_requests_waiting", "Requests that wait for a place in the batch.", waiting),
            ("kv_cache_usage_perc", "The share of KV blocks that requests hold, from 0 to 1.", usage),
            ("gpu_cache_usage_perc", "The older name of kv_cache_usage_perc.", usage),
        ):
            yield self._sample(GaugeMetricFamily(f"vllm:{name}", help), value)
        for name, help, value in (
            (
                "prompt_tokens",
                "Prompt tokens of the requests that have begun to answer.",
                self._prompt_tokens,
            ),
            ("generation_tokens", "Tokens generated.", self._generation_tokens),
            ("corrupted_requests", "Requests for which the model computed NaN or infinity.", self._corrupted),
            (
                "num_preemptions",
                "Times that a request lost its KV blocks to an older one.",
                stats.preemptions,
            ),
            ("prefix_cache_queries", "Prompt tokens looked up in the prefix cache.", stats.prefix_queries),
            ("prefix_cache_hits", "Prompt tokens found in the prefix cache.", stats.prefix_hits),
        ):
            yield self._sample(CounterMetricFamily(f"vllm:{name}", help), value)
        yield self._sample(
            GaugeMetricFamily("vllm:cache_config_info", "The KV cache's settings, as labels."),
            1,
            block_size=str(engine.capacity.block_size),
            num_gpu_blocks=str(engine.capacity.num_blocks),
            enable_prefix_caching=str(engine.options.enable_prefix_caching),
        )
        steps = CounterMetricFamily("jumar:graph_steps", "Steps by path: replayed from a graph, or eager.")
        for path, count in pool.last_graph_report()["steps"].items():
            self._sample(steps, count, path=path)
        yield steps
        yield self._sample(GaugeMetricFamily("jumar:replicas_up", "Replicas that serve."), len(pool.up))
        for name, help, value in (
            ("replica_restarts", "Lost replicas that came back.", sum(r.restarts for r in pool.replicas)),
            ("resumed_requests", "Times that a request outlived its replica.", pool.resumed),
        ):
            yield self._sample(CounterMetricFamily(f"jumar:{name}", help), value)
        if speculation := engine.options.speculation:
            yield from self._drafts(
                stats.drafts or DraftStats(0, 0, (0,) * speculation.num_speculative_tokens)
            )

    def _drafts(self, stats: DraftStats) -> Iterator[Metric]:
        for name, help, value in (
            ("drafts", "Drafts verified.", stats.drafts),
            ("draft_tokens", "Tokens in those drafts.", stats.tokens),
            ("accepted_tokens", "Draft tokens that equalled the sampled token.", sum(stats.accepted)),
        ):
            yield self._sample(CounterMetricFamily(f"vllm:spec_decode_num_{name}", help), value)
        by_position = CounterMetricFamily(
            "vllm:spec_decode_num_accepted_tokens_per_pos", "Accepted tokens by position in the draft."
        )
        for position, count in enumerate(stats.accepted):
            self._sample(by_position, count, position=str(position))
        yield by_position

    def _sample(self, family: Metric, value: float, **labels: str) -> Metric:
        suffix = "_total" if family.type == "counter" else ""
        family.add_sample(family.name + suffix, self._labels | labels, value)
        return family

    def _histogram(self, name: str, help: str, buckets: Sequence[float] = _SECONDS) -> Histogram:
        family = Histogram(f"vllm:{name}", help, list(self._labels), registry=self._registry, buckets=buckets)
        return family.labels(**self._labels)
