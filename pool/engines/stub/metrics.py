"""The stub's /metrics, with vLLM's metric names."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

from pool.engines.stub.cache import BLOCK_TOKENS
from pool.engines.stub.scheduler import Scheduler, Sequence

_BUCKETS = (0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 640)


class Metrics:
    def __init__(self, scheduler: Scheduler, model: str) -> None:
        self._registry = CollectorRegistry()
        self._scheduler = scheduler
        self._counted_preemptions = 0
        self._frozen = b""
        own = {"engine": "0", "model_name": model}

        def metric(kind: Any, name: str, labels: dict[str, str] = own, **options: Any) -> Any:
            family = kind(f"vllm:{name}", "Simulated by the stub.", list(labels), registry=self._registry, **options)
            return family.labels(**labels)

        cache = scheduler.cache
        metric(Gauge, "num_requests_running").set_function(lambda: len(scheduler.running))
        metric(Gauge, "num_requests_waiting").set_function(lambda: len(scheduler.waiting))
        metric(Gauge, "kv_cache_usage_perc").set_function(lambda: 1 - cache.free / cache.capacity)
        sizes = {
            "block_size": BLOCK_TOKENS,
            "num_gpu_blocks": cache.capacity,
            "kv_cache_size_tokens": cache.capacity * BLOCK_TOKENS,
        }
        metric(Gauge, "cache_config_info", {"engine": "0"} | {key: str(size) for key, size in sizes.items()}).set(1)
        self._prompt_tokens = metric(Counter, "prompt_tokens")
        self._generation_tokens = metric(Counter, "generation_tokens")
        self._cache_queries = metric(Counter, "prefix_cache_queries")
        self._cache_hits = metric(Counter, "prefix_cache_hits")
        self._preemptions = metric(Counter, "num_preemptions")
        self._ttft = metric(Histogram, "time_to_first_token_seconds", buckets=_BUCKETS)
        self._inter_token = metric(Histogram, "inter_token_latency_seconds", buckets=_BUCKETS)
        self._end_to_end = metric(Histogram, "e2e_request_latency_seconds", buckets=_BUCKETS)
        self._successes = Counter(
            "vllm:request_success", "Simulated by the stub.", ["finished_reason", *own], registry=self._registry
        )
        self._own = own
        for reason in ("stop", "length"):
            self.count_success(reason, 0)

    def count_token(self, sequence: Sequence, since_arrival_s: float, gap_s: float) -> None:
        self._generation_tokens.inc()
        if sequence.generated == 1:
            self._prompt_tokens.inc(sequence.prompt_tokens)
            self._cache_queries.inc(sequence.prompt_tokens)
            self._cache_hits.inc(sequence.cached_tokens or 0)
            self._ttft.observe(since_arrival_s)
        else:
            self._inter_token.observe(gap_s)
        if sequence.finished:
            self._end_to_end.observe(since_arrival_s)

    def count_success(self, finish_reason: str, count: int = 1) -> None:
        reason = "length" if finish_reason == "length" else "stop"
        self._successes.labels(finished_reason=reason, **self._own).inc(count)

    @contextmanager
    def standing_still(self) -> Iterator[None]:
        """vLLM's metrics come from its core, so while that is blocked not even an aborted request changes them."""
        self._frozen = self.render()
        try:
            yield
        finally:
            self._frozen = b""

    def render(self) -> bytes:
        if self._frozen:
            return self._frozen
        self._preemptions.inc(self._scheduler.preemptions - self._counted_preemptions)
        self._counted_preemptions = self._scheduler.preemptions
        return generate_latest(self._registry)
