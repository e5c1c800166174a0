"""The pool's metrics. Label values come from the catalog or the router, never from a caller."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import partial

from pool.domain.status import GpuState, GpuStatus, ModelStatus, Status, WorkerStatus
from pool.domain.verdict import Condition
from pool.telemetry.families import Family, Histogram
from router.errors import LINE_MUST_WAIT
from router.protocol import Circuit, Outcome, Record

PROVIDER = "gpu-pool"
OPERATIONS = {
    "/v1/completions": "text_completion",
    "/v1/embeddings": "embeddings",
    **dict.fromkeys(("/v1/rerank", "/v2/rerank", "/rerank"), "rerank"),
    "/v1/messages/count_tokens": "count_tokens",
    "/tokenize": "count_tokens",
}

# Bucket bounds from OpenTelemetry's GenAI conventions. TTFT's also include the default target and the flex wait.
_TTFT_S = (0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1, 1.5, 2, 2.5, 5, 7.5, 10, 30, 120)
_TOKEN_S = (0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5)
_DURATION_S = tuple(0.01 * 2**power for power in range(14))
_TOKENS = tuple(4**power for power in range(14))
_MODEL = "gen_ai.request.model"
_REQUEST = ("gen_ai.operation.name", "gen_ai.provider.name", _MODEL, "pool.tier")
_ERROR_COUNTS = ("ecc_corrected", "ecc_uncorrected", "pcie_corrected", "pcie_uncorrected")
_RESULTS = (Outcome.COMPLETED, Outcome.INVALID)
_POOL_CONDITIONS = [it for it in Condition if it not in (Condition.WAITING, Condition.NOTE)]
_STARTS = {True: "in_time", False: "late", None: "unjudged"}

Labels = tuple[str, ...]


class Metrics:
    def __init__(self) -> None:
        self._ttft, self._token, self._duration, self._tokens = (
            defaultdict[Labels, Histogram](partial(Histogram, bounds))
            for bounds in (_TTFT_S, _TOKEN_S, _DURATION_S, _TOKENS)
        )
        self._requests, self._judged, self._missed, self._cached, self._fallbacks, self._turns, self._slices = (
            Counter[Labels]() for _ in range(7)
        )
        self._retries, self._moves, self._preempted = (Counter[Labels]() for _ in range(3))

    def count(self, records: Iterable[Record]) -> None:
        for it in records:
            model, tier = it.model or "", it.tier
            if it.batch and it.outcome not in _RESULTS:  # The line is only tried again, and no caller sees that.
                self._preempted[model,] += it.code == LINE_MUST_WAIT and it.replica is not None
                continue
            labels = OPERATIONS.get(it.route, "chat"), PROVIDER, model, tier
            self._requests[model, tier, it.outcome] += 1
            self._duration[*labels, it.code or ""].add(it.duration_s)
            if it.ttft_s is not None:
                self._ttft[labels].add(it.ttft_s)
            if usage := it.usage:
                self._tokens[*labels, "input"].add(usage.prompt_tokens)
                self._tokens[*labels, "output"].add(usage.completion_tokens)
                self._cached[model,] += usage.cached_tokens
            if it.token_s is not None:
                self._token[labels].add(it.token_s)
            for target, kept in (("ttft", it.in_time), ("pace", it.on_pace)):
                if kept is not None:
                    self._judged[model, target] += 1
                    self._missed[model, target] += not kept
            if it.protected:
                self._turns[model, _STARTS[it.in_time]] += 1
            if it.slices:
                self._slices[model,] += it.slices
            if it.lost_replica:
                self._retries[model,] += it.retries
                self._moves[model,] += it.moves
            if it.fell_back_from:
                self._fallbacks[it.fell_back_from, model] += 1

    def families(self, status: Status) -> list[Family]:
        self._start_at_zero(status)
        parts = _of_verdict, _of_models, _of_replicas, _of_gpus, _of_router, _of_pool
        return [*self._of_requests(), *(family for part in parts for family in part(status))]

    def _start_at_zero(self, status: Status) -> None:
        """Creates the counters at zero, because rate() misses the first increase of a counter not yet scraped."""
        for model in status.models:
            self._requests.update({(model.name, tier, it): 0 for tier in ("standard", "flex") for it in Outcome})
            self._turns.update({(model.name, start): 0 for start in _STARTS.values()})
            for counter in (self._slices, self._retries, self._moves, self._preempted):
                counter[model.name,] += 0
            for counter in (self._judged, self._missed):
                counter.update({(model.name, "ttft"): 0, (model.name, "pace"): 0})

    def _of_requests(self) -> Iterator[Family]:
        for name, unit, description, more, histograms in (
            ("server.time_to_first_token", "s", "From the request's last byte to its first token", (), self._ttft),
            ("server.time_per_output_token", "s", "Time for each token after the first", (), self._token),
            ("server.request.duration", "s", "Duration of the whole request", ("error.type",), self._duration),
            ("client.token.usage", "{token}", "Tokens of each request", ("gen_ai.token.type",), self._tokens),
        ):
            yield Family(f"gen_ai.{name}", "histogram", unit, description, _REQUEST + more, histograms)
        for name, description, labels, counts in (
            ("requests", "Ended requests", ("pool.tier", "pool.outcome"), self._requests),
            ("promise.judged", "Standard requests that were held to a target", ("pool.target",), self._judged),
            ("promise.missed", "Standard requests that missed a target", ("pool.target",), self._missed),
            ("cached_tokens", "Prompt tokens read from a cache", (), self._cached),
            ("fallbacks", "Requests that another model took", ("gen_ai.response.model",), self._fallbacks),
            ("protected_turns", "Later turns of live conversations", ("pool.start",), self._turns),
            ("prefill_slices", "Slices in which long prompts were prefilled", (), self._slices),
            ("retries", "Attempts made again on another replica before the client had output", (), self._retries),
            ("moved_streams", "Streams that went on from another replica", (), self._moves),
            ("preempted_lines", "Lines of batches that gave way, and lost their work", (), self._preempted),
        ):
            yield Family(f"pool.{name}", "counter", "", description, (_MODEL, *labels), counts)


def _of_verdict(status: Status) -> Iterator[Family]:
    verdict = status.verdict
    conditions = {(condition,): int(verdict.condition is condition) for condition in _POOL_CONDITIONS}
    yield Family("pool.verdict", "gauge", "", "1 for the verdict's condition", ("pool.condition",), conditions)
    concerns = Counter[Labels]()
    for it in verdict.concerns:
        concerns[it.condition, it.model or "", it.replica or "", it.gpu or ""] += it.requests or 1
    labels = "pool.condition", _MODEL, "pool.replica", "hw.id"
    yield Family("pool.concerns", "gauge", "", "Each reason for the verdict: its requests, or else 1", labels, concerns)


def _of_models(status: Status) -> Iterator[Family]:
    def gauge(name: str, unit: str, description: str, read: Callable[[ModelStatus], float | None]) -> Family:
        values = {(it.name,): read(it) for it in status.models}
        return Family(f"pool.model.{name}", "gauge", unit, description, (_MODEL,), values)

    yield gauge("ready_replicas", "", "Replicas that take requests", lambda it: it.ready_replicas)
    yield gauge("on_demand", "", "1 if a call would load it", lambda it: int(it.on_demand))
    yield gauge("in_flight", "", "Requests on an engine", lambda it: it.in_flight)
    yield gauge("waiting", "", "Requests that wait for room", lambda it: it.waiting)
    yield gauge("batch_lines", "", "Lines of batches on an engine", lambda it: it.batch_lines)
    yield gauge("conversations", "", "Live conversations that have a hold", lambda it: it.conversations)
    yield gauge("ttft_target", "s", "The SLA's target for time to first token", lambda it: it.ttft_target_s)


def _of_replicas(status: Status) -> Iterator[Family]:
    labels, replicas = (_MODEL, "pool.replica"), [it for it in status.replicas if it.state != "stopping"]
    circuits = {(it.model, it.label, state): int(it.circuit is state) for it in replicas for state in Circuit}
    description = "1 for the state of the replica's circuit breaker"
    yield Family("pool.replica.circuit", "gauge", "", description, (*labels, "pool.state"), circuits)
    faults = {(it.model, it.label): it.faults for it in replicas}
    yield Family("pool.replica.faults", "counter", "", "Attempts that the replica's engine failed", labels, faults)


def _of_gpus(status: Status) -> Iterator[Family]:
    def gauge(name: str, unit: str, description: str, read: Callable[[GpuStatus], float | None]) -> Family:
        values = {(it.id,): read(it) for it in status.gpus}
        return Family(f"pool.gpu.{name}", "gauge", unit, description, ("hw.id",), values)

    states = {(it.id, it.model or "", state): int(it.state is state) for it in status.gpus for state in GpuState}
    yield Family("pool.gpu.state", "gauge", "", "1 for the GPU's state", ("hw.id", _MODEL, "pool.state"), states)
    yield gauge("memory.limit", "By", "The GPU's memory", lambda it: it.memory_bytes)
    yield gauge("memory.usage", "By", "Memory in use", lambda it: it.sensors.memory_used_bytes)
    yield gauge("utilization", "1", "How busy the GPU is", lambda it: it.sensors.load)
    yield gauge("temperature", "Cel", "The GPU's temperature", lambda it: it.sensors.temperature_c)
    yield gauge("power", "W", "The GPU's power", lambda it: it.sensors.power_w)
    errors = {(it.id, kind): getattr(it.sensors, kind) for it in status.gpus for kind in _ERROR_COUNTS}
    yield Family("pool.gpu.errors", "counter", "", "Errors since the driver loaded", ("hw.id", "error.type"), errors)


def _of_router(status: Status) -> Iterator[Family]:
    def worst(name: str, unit: str, description: str, read: Callable[[WorkerStatus], float]) -> Family:
        value = max(map(read, router.workers), default=None)
        return Family(f"pool.router.{name}", "gauge", unit, f"{description}, in the worst worker", (), {(): value})

    router = status.router
    busy = {("authority",): router.authority_busy, ("worker",): max((it.busy for it in router.workers), default=None)}
    description = "The share of a core that the authority and the busiest worker use"
    yield Family("pool.router.busy", "gauge", "1", description, ("pool.process",), busy)
    yield Family("pool.router.workers", "gauge", "", "Router workers that serve", (), {(): len(router.workers)})
    yield worst("lag", "s", "The time that the router adds to a first token", lambda it: it.lag_s)
    yield worst("token_delay", "s", "The time for which a token waits to be relayed", lambda it: it.token_delay_s)
    yield Family("pool.router.shed", "counter", "", "Requests that waited too long for a worker", (), {(): router.shed})


def _of_pool(status: Status) -> Iterator[Family]:
    def gauge(name: str, unit: str, description: str, value: float | None) -> Family:
        return Family(f"pool.{name}", "gauge", unit, description, (), {(): value})

    backend = {(status.backend,): 1}
    yield Family("pool.info", "gauge", "", "With `stub`, all figures are simulated", ("pool.backend",), backend)
    yield gauge("problems", "", "Failing parts of the pool itself; `pool status` names them", len(status.problems))
    yield gauge("batches.unfinished", "", "Batches that have not ended", status.batches.unfinished)
    yield gauge("batches.lines_left", "", "Their lines that have no result yet", status.batches.lines_left)
    yield gauge("tokens_per_joule", "", "Output tokens for the GPUs' energy, over 5 minutes", status.tokens_per_joule)
    yield Family("pool.lost_records", "counter", "", "Requests left out of all figures", (), {(): status.lost_records})
    if machine := status.machine:
        yield gauge("host.power", "W", "The host's power, from its BMC", machine.power_w)
        temperatures = {(name,): celsius for name, celsius in machine.temperatures.items()}
        yield Family("pool.host.temperature", "gauge", "Cel", "From the host's BMC", ("hw.name",), temperatures)
