"""Request statistics for each model: totals since startup, and details of the last few minutes."""

import math
from array import array
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from pool.config.schema import Config
from router.protocol import Outcome, Record

WINDOW_S = 300.0
SPAN_S = 5.0
HISTORY_S = 600.0


def _times() -> "array[float]":
    """Returns an empty list of times. A sample could lose the late requests, so all are kept, at 4 bytes each."""
    return array("f")


@dataclass
class Span:
    """Statistics of the requests that ended within one time interval."""

    admitted: int = 0
    refused: int = 0
    failed: int = 0
    unavailable: int = 0
    flex: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    batch_output_tokens: int = 0  # no other figure counts the lines of batches
    cost_nano: int = 0
    work_s: float = 0
    refused_work_s: float = 0
    judged: int = 0  # the requests that were held to the TTFT target, whether or not they reached a replica
    late: int = 0
    paced: int = 0
    off_pace: int = 0
    estimated: int = 0  # how many of the TTFTs are estimates
    timed: int = 0
    ttfts: "array[float]" = field(default_factory=_times)  # standard tier only
    flex_ttfts: "array[float]" = field(default_factory=_times)

    def add(self, record: Record) -> None:
        if record.outcome is Outcome.REFUSED:
            self.refuse(record)
        elif record.replica:
            self.work_s += record.work_s
            self.cost_nano += record.cost_nano
            self.admitted += 1
            self.flex += record.flex
        self.failed += record.outcome is Outcome.FAILED
        self.unavailable += record.outcome is Outcome.UNAVAILABLE
        if usage := record.usage:
            self.prompt_tokens += usage.prompt_tokens
            self.cached_tokens += usage.cached_tokens
            self.output_tokens += usage.completion_tokens
        if record.in_time is not None:
            self.judged += 1
            self.late += not record.in_time
        if record.on_pace is not None:
            self.paced += 1
            self.off_pace += not record.on_pace
        if record.ttft_s is not None:
            self.timed += 1
            self.estimated += record.ttft_estimated
            (self.flex_ttfts if record.flex else self.ttfts).append(record.ttft_s)

    def refuse(self, record: Record) -> None:
        self.refused += 1
        self.refused_work_s += record.refused_work_s

    @classmethod
    def merge(cls, spans: Iterable["Span"]) -> "Span":
        whole = vars(cls())
        for span in spans:
            for name, value in vars(span).items():
                whole[name] += value
        return cls(**whole)


def p99(times: Sequence[float]) -> float | None:
    rank = math.ceil(0.99 * len(times)) - 1
    return round(float(np.partition(times, rank)[rank]), 4) if times else None


def share(part: float, whole: float) -> float | None:
    return round(part / whole, 4) if whole else None


class ModelTraffic:
    def __init__(self) -> None:
        self._spans: deque[tuple[int, Span]] = deque()  # each span with its number, which is time // SPAN_S
        self._earlier = Span()
        self.called_at = self.batch_called_at = -math.inf

    def add(self, record: Record, now: float) -> None:
        if record.batch:
            self.batch_called_at = now
            self._current(now).batch_output_tokens += record.usage.completion_tokens if record.usage else 0
        else:
            self.current(now).add(record)

    def current(self, now: float) -> Span:
        """Returns the span that a live request is counted in."""
        self.called_at = now
        return self._current(now)

    def _current(self, now: float) -> Span:
        number, spans = int(now // SPAN_S), self._spans
        if not spans or spans[-1][0] != number:
            spans.append((number, Span()))
            while spans[0][0] <= number - HISTORY_S // SPAN_S:
                self._earlier = _counts_of([self._earlier, spans.popleft()[1]])
        return spans[-1][1]

    def total(self) -> Span:
        return _counts_of([self._earlier, *(span for _, span in self._spans)])

    def recent(self, now: float, seconds: float = WINDOW_S) -> Span:
        return Span.merge(span for number, span in self._spans if number > (now - seconds) // SPAN_S)

    def history(self, now: float) -> list[Span]:
        """Returns the completed spans of the last HISTORY_S seconds, oldest first."""
        last, spans = int(now // SPAN_S), dict(self._spans)
        return [spans.get(number) or Span() for number in range(last + 1 - int(HISTORY_S // SPAN_S), last)]


class Traffic:
    def __init__(self) -> None:
        self.models: defaultdict[str, ModelTraffic] = defaultdict(ModelTraffic)
        self.lost_records = 0

    def recent(self, names: Iterable[str], now: float, seconds: float = WINDOW_S) -> Span:
        """Returns the recent traffic of several models together, such as a base model and its adapters."""
        return Span.merge(self.models[name].recent(now, seconds) for name in names)

    def refusals(self, config: Config, names: Iterable[str], now: float) -> dict[str, int]:
        """Returns the recent 429s of each of these models, counting those of its adapters."""
        return {name: self.recent(config.family(name), now).refused for name in names}

    def called_at(self, names: Iterable[str], by_batch: bool = False) -> float:
        return max(self.models[name].batch_called_at if by_batch else self.models[name].called_at for name in names)

    def count(self, records: Iterable[Record], lost: int, now: float) -> None:
        self.lost_records += lost
        for record in records:
            if record.model and record.outcome is not Outcome.LIMITED:
                self.models[record.model].add(record, now)
            if record.fell_back_from and not record.stayed_on_fallback:
                self.models[record.fell_back_from].current(now).refuse(record)


def _counts_of(spans: Iterable[Span]) -> Span:
    return Span.merge(replace(span, ttfts=_times(), flex_ttfts=_times()) for span in spans)
