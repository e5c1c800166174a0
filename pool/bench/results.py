"""The result of each benchmark request, and the summary of a run. A good request is one that met the SLA."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import Enum, StrEnum, auto

from msgspec import Struct

from pool.bench.workload import RequestSpec
from router.admission.estimate.statistics import GRACE_S
from router.protocol import Sla

MAX_REFUSED_SHARE = 0.01  # the most that a carried load may refuse; refusing everything would meet any latency target


class SampleStatus(Enum):
    SERVED = auto()
    REFUSED = auto()
    FAILED = auto()


@dataclass(eq=False, slots=True)
class Sample:
    request: RequestSpec
    sent_at: float
    status: SampleStatus = SampleStatus.FAILED
    flex: bool = False  # whether it was served as flex
    ttft_s: float | None = None  # None for an unstreamed answer whose engine reports no timing
    ended_at: float = math.nan
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    error: str = ""
    retry_after_s: float | None = None  # set if the request was refused

    def serve(self, prompt_tokens: int, cached_tokens: int, output_tokens: int) -> None:
        self.status, self.prompt_tokens = SampleStatus.SERVED, prompt_tokens
        self.cached_tokens, self.output_tokens = cached_tokens, output_tokens

    @property
    def decode_s(self) -> float:
        return self.ended_at - self.sent_at - (self.ttft_s or 0)

    @property
    def waited_s(self) -> float:
        """The TTFT, or for a request that got no token, the time until it ended."""
        return self.ended_at - self.sent_at if self.ttft_s is None else self.ttft_s

    def is_lost(self, sla: Sla) -> bool:
        """Returns whether this standard request failed, or was left open, after its first token or the TTFT target."""
        is_standard = not (self.flex or self.request.flex)
        was_due = self.ttft_s is not None or self.waited_s > sla.ttft_s
        return self.status is SampleStatus.FAILED and is_standard and was_due

    def is_on_pace(self, sla: Sla) -> bool:
        """Returns whether the answer met the TPOT target. With no TTFT, its total time is held to both targets."""
        spare_s = GRACE_S + (sla.ttft_s if self.ttft_s is None else 0)
        return not sla.tokens_per_s or self.decode_s <= (self.output_tokens - 1) / sla.tokens_per_s + spare_s

    def is_good(self, sla: Sla) -> bool:
        in_time = (self.ttft_s or 0) <= sla.ttft_s
        return self.status is SampleStatus.SERVED and not self.flex and in_time and self.is_on_pace(sla)


class Percentiles(Struct):
    p50: float
    p90: float
    p99: float


class Band(Struct):
    up_to_prompt_tokens: int
    sent: int
    refused: int


class Cap(Struct, frozen=True):
    requests: int  # the most that are open on one replica
    wait_s: float  # how long a request may wait for a place


class Summary(Struct):
    """The summary of one run. TTFT and TPOT cover only the standard tier, except in fields named `all`."""

    label: str
    seconds: float
    sent: int
    served: int
    refused: int
    failed: int
    flex: int
    ttft_s: Percentiles | None
    ttft_p99_all_s: float | None
    inter_token_s: Percentiles | None  # percentiles of each answer's mean TPOT
    on_pace: float | None
    promise_kept: bool
    output_tokens_per_s: float
    good_requests_per_s: float
    good_tokens_per_s: float  # prompt and output tokens together
    cached_share: float
    refusals_by_length: list[Band]
    errors: dict[str, int]
    cap: Cap | None = None  # set if a concurrency cap took the place of admission

    @property
    def is_carried(self) -> bool:
        """Whether the SLA was met, and few requests were refused, failed or served as flex."""
        return self.promise_kept and self.sent - self.served + self.flex <= MAX_REFUSED_SHARE * self.sent


class Source(StrEnum):
    MEASURED = "measured"
    STUB = "stub"
    SIMULATED = "simulated"


class Report(Struct):
    """The output of `pool bench --json`. Programs rely on these fields."""

    source: Source
    model: str
    replicas: int | None  # set only if the benchmark ran its own replicas
    ttft_target_s: float
    tokens_per_s: float
    highest_carried: str | None  # the label of the run that a search found
    runs: list[Summary]


@dataclass(frozen=True)
class Run:
    samples: Sequence[Sample]
    start: float
    summary: Summary


def percentiles(values: Iterable[float]) -> Percentiles | None:
    ordered = sorted(values)
    return Percentiles(*(ordered[math.ceil(q * len(ordered)) - 1] for q in (0.5, 0.9, 0.99))) if ordered else None


def summarize(label: str, samples: Sequence[Sample], sla: Sla, start: float, end: float) -> Summary:
    """Summarizes the requests sent from `start` to `end`. The output rate counts all tokens generated in that time."""
    sent = [each for each in samples if start <= each.sent_at < end]
    statuses = Counter(each.status for each in sent)
    served = [each for each in sent if each.status is SampleStatus.SERVED]
    standard = [each for each in served if not each.flex]
    good = [each for each in standard if each.is_good(sla)]
    lost = [each for each in sent if each.is_lost(sla)]
    ttft_s, ttft_all_s = _ttft_s(standard, lost), _ttft_s(served, lost)
    on_pace = sum(each.is_on_pace(sla) for each in standard) / len(standard + lost) if standard or lost else None
    paced = [each for each in standard if each.output_tokens > 1 and each.ttft_s is not None]
    return Summary(
        label=label,
        seconds=end - start,
        sent=len(sent),
        served=len(served),
        refused=statuses[SampleStatus.REFUSED],
        failed=statuses[SampleStatus.FAILED],
        flex=len(served) - len(standard),
        ttft_s=ttft_s,
        ttft_p99_all_s=ttft_all_s.p99 if ttft_all_s else None,
        inter_token_s=percentiles(each.decode_s / (each.output_tokens - 1) for each in paced),
        on_pace=on_pace,
        promise_kept=(on_pace or 0) >= 0.99 and (ttft_s is None or ttft_s.p99 <= sla.ttft_s),
        output_tokens_per_s=sum(_output_within(each, start, end) for each in samples) / (end - start),
        good_requests_per_s=len(good) / (end - start),
        good_tokens_per_s=sum(each.prompt_tokens + each.output_tokens for each in good) / (end - start),
        cached_share=sum(each.cached_tokens for each in served) / max(sum(each.prompt_tokens for each in served), 1),
        refusals_by_length=_bands(sent),
        errors=commonest_errors(sent),
    )


def commonest_errors(samples: Iterable[Sample]) -> dict[str, int]:
    return dict(Counter(each.error for each in samples if each.status is SampleStatus.FAILED).most_common(5))


def _ttft_s(served: list[Sample], lost: list[Sample]) -> Percentiles | None:
    """Returns the TTFT percentiles, in which a lost request counts with the time that it waited."""
    known = [each.ttft_s for each in served if each.ttft_s is not None]
    return None if served and not known else percentiles(known + [each.waited_s for each in lost])


def _output_within(sample: Sample, start: float, end: float) -> float:
    if sample.status is not SampleStatus.SERVED:
        return 0
    if sample.decode_s <= 0:
        return sample.output_tokens * (start <= sample.ended_at < end)
    overlap_s = min(sample.ended_at, end) - max(sample.ended_at - sample.decode_s, start)
    return sample.output_tokens * max(overlap_s, 0) / sample.decode_s


def _bands(sent: list[Sample]) -> list[Band]:
    """Counts refusals in three bands of prompt length: up to the median, up to P90, and the longest tenth."""
    lengths = sorted(each.request.prompt_tokens for each in sent)
    bands, shorter = [], 0
    for limit in sorted({lengths[math.ceil(q * len(lengths)) - 1] for q in (0.5, 0.9, 1)} if sent else ()):
        within = [each for each in sent if shorter < each.request.prompt_tokens <= limit]
        bands.append(Band(limit, len(within), sum(each.status is SampleStatus.REFUSED for each in within)))
        shorter = limit
    return bands
