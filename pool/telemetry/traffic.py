"""Request statistics for each model: totals since startup, and details of the last few minutes."""

import math
from array import array
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from pool.config.schema import Config
from router.protocol import Outcome, Record

WINDOW_S = 300.0
LATEST_S = 30.0
SPAN_S = 5.0
HISTORY_S = 600.0

_CALLERS_FAULT = (Outcome.INVALID, Outcome.UNAUTHORIZED, Outcome.LIMITED)


class Incident(Enum):
    """What can go wrong for a request."""

    LATE = auto()
    OFF_PACE = auto()
    FAILED = auto()  # This includes a request that found no replica.
    REJECTED = auto()  # It was invalid, lacked a key or quota, or was left by its client before any output.
    # These are the causes of a refusal.
    NO_ROOM = auto()
    TOO_LONG = auto()
    SHED = auto()
    DIVERTED = auto()  # It went to a fallback, because its model had no replica.


class Sighting(NamedTuple):
    at: float
    id: str
    code: str | None


def _times() -> "array[float]":
    """Returns an empty list of times. A sample could lose the late requests, so all are kept, at 4 bytes each."""
    return array("f")


@dataclass
class Span:
    """Statistics of the requests that ended within one time interval."""

    ended: int = 0
    admitted: int = 0
    served: int = 0  # the requests whose callers got an answer, or the start of one before they left
    refused: int = 0
    refusals: Counter[Incident] = field(default_factory=Counter)
    rejected: int = 0
    lost: int = 0  # the requests whose records were lost
    failed: int = 0
    unavailable: int = 0
    flex: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    # No other figure counts the lines of batches.
    batch_output_tokens: int = 0
    lines_answered: int = 0
    lines_failed: int = 0
    cost_nano: int = 0
    work_s: float = 0
    refused_work_s: float = 0
    judged: int = 0  # the requests that were held to the TTFT target, whether or not they reached a replica
    late: int = 0
    paced: int = 0
    off_pace: int = 0
    missed: int = 0  # the requests that were late, off pace, or both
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
        self.ended += 1
        self.served += _is_served(record)
        self.rejected += _is_rejected(record)
        self.missed += record.in_time is False or record.on_pace is False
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

    def add_line(self, record: Record) -> None:
        self.batch_output_tokens += record.usage.completion_tokens if record.usage else 0
        self.lines_answered += record.outcome is Outcome.COMPLETED
        self.lines_failed += record.outcome in (Outcome.INVALID, Outcome.FAILED)

    def refuse(self, record: Record) -> None:
        self.refused += 1
        self.refusals[_refusal_cause(record)] += 1
        self.refused_work_s += record.refused_work_s

    @classmethod
    def merge(cls, spans: Iterable["Span"]) -> "Span":
        whole = vars(cls())
        for span in spans:
            for name, value in vars(span).items():
                if value:
                    whole[name] += value
        return cls(**whole)


def _is_served(record: Record) -> bool:
    had_output = record.ttft_s is not None and not record.never_started
    return record.outcome is Outcome.COMPLETED or (record.outcome is Outcome.ABANDONED and had_output)


def _is_rejected(record: Record) -> bool:
    return record.outcome in _CALLERS_FAULT or (record.outcome is Outcome.ABANDONED and record.ttft_s is None)


def _refusal_cause(record: Record) -> Incident:
    if record.outcome is not Outcome.REFUSED and not record.refused_work_s:  # Admission never saw it.
        return Incident.DIVERTED
    return Incident.TOO_LONG if record.code == "prompt_too_long" else Incident.SHED if record.shed else Incident.NO_ROOM


def _incidents(record: Record) -> Iterator[Incident]:
    if record.in_time is False:
        yield Incident.LATE
    if record.on_pace is False:
        yield Incident.OFF_PACE
    if record.outcome is Outcome.REFUSED:
        yield _refusal_cause(record)
    elif record.outcome in (Outcome.FAILED, Outcome.UNAVAILABLE):
        yield Incident.FAILED
    elif _is_rejected(record):
        yield Incident.REJECTED


def p99(times: Sequence[float]) -> float | None:
    rank = math.ceil(0.99 * len(times)) - 1
    return round(float(np.partition(times, rank)[rank]), 4) if times else None


def share(part: float, whole: float) -> float | None:
    return round(part / whole, 4) if whole else None


class ModelTraffic:
    def __init__(self) -> None:
        self._spans: deque[tuple[int, Span]] = deque()  # each span with its number, which is time // SPAN_S
        self._earlier = Span()  # the counts of every span but the last
        self.last: dict[Incident, Sighting] = {}
        self.called_at = self.batch_called_at = -math.inf

    def add(self, record: Record, now: float) -> None:
        if record.batch:
            self.batch_called_at = now
            self._current(now).add_line(record)
        else:
            self.current(now).add(record)
            for incident in _incidents(record):
                self.last[incident] = Sighting(now, record.id, record.code)

    def add_fallen_back(self, record: Record, now: float) -> None:
        """Counts a request that a fallback took in this model's place, as a refusal."""
        self.current(now).refuse(record)
        self.last[_refusal_cause(record)] = Sighting(now, record.id, record.code)

    @property
    def has_requests(self) -> bool:
        return bool(self._spans)

    def current(self, now: float) -> Span:
        """Returns the span that a live request is counted in."""
        self.called_at = now
        return self._current(now)

    def _current(self, now: float) -> Span:
        number, spans = int(now // SPAN_S), self._spans
        if not spans or spans[-1][0] != number:
            self._earlier = self.total()
            spans.append((number, Span()))
            while spans[0][0] <= number - HISTORY_S // SPAN_S:
                spans.popleft()
        return spans[-1][1]

    def total(self) -> Span:
        last = self._spans[-1][1] if self._spans else Span()
        return Span.merge([self._earlier, replace(last, ttfts=_times(), flex_ttfts=_times())])

    def recent(self, now: float, seconds: float = WINDOW_S) -> Span:
        return Span.merge(span for number, span in self._spans if number > (now - seconds) // SPAN_S)

    def history(self, now: float) -> list[Span]:
        """Returns the completed spans of the last HISTORY_S seconds, oldest first."""
        spans = dict(self._spans)
        return [spans.get(number) or Span() for number in _completed(now)]

    def span(self, number: int) -> Span:
        return next((span for each, span in reversed(self._spans) if each == number), Span())


class Traffic:
    def __init__(self) -> None:
        self.models: defaultdict[str, ModelTraffic] = defaultdict(ModelTraffic)
        self.unrouted = ModelTraffic()  # the requests that named no known model, or were over their key's quota
        self.lost_records = 0
        self._history: dict[int, Span] = {}

    def recent(self, names: Iterable[str], now: float, seconds: float = WINDOW_S) -> Span:
        """Returns the recent traffic of several models together, such as a base model and its adapters."""
        return Span.merge(self.models[name].recent(now, seconds) for name in names)

    def history(self, now: float) -> list[Span]:
        """Returns the history of all the models together. A completed span never changes, so it is merged once."""
        self._history = {
            number: self._history.get(number) or Span.merge(model.span(number) for model in self.models.values())
            for number in _completed(now)
        }
        return list(self._history.values())

    def refusals(self, config: Config, names: Iterable[str], now: float) -> dict[str, int]:
        """Returns the recent 429s of each of these models, counting those of its adapters."""
        return {name: self.recent(config.family(name), now).refused for name in names}

    def called_at(self, names: Iterable[str], by_batch: bool = False) -> float:
        return max(self.models[name].batch_called_at if by_batch else self.models[name].called_at for name in names)

    def count(self, records: Iterable[Record], lost: int, now: float) -> None:
        self.lost_records += lost
        if lost:
            self.unrouted.current(now).lost += lost
        for record in records:
            if record.model and record.outcome is not Outcome.LIMITED:
                self.models[record.model].add(record, now)
            else:
                self.unrouted.add(record, now)
            if record.fell_back_from and not record.stayed_on_fallback:
                self.models[record.fell_back_from].add_fallen_back(record, now)


def _completed(now: float) -> range:
    """Returns the numbers of the completed spans of the last HISTORY_S seconds."""
    current = int(now // SPAN_S)
    return range(current + 1 - int(HISTORY_S // SPAN_S), current)
