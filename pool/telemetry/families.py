"""Metrics as plain data, which is converted for both Prometheus and OTLP.

They are aggregated here because the OpenTelemetry SDK takes 10 µs per value, a sixth of a short request's cost.
"""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, Literal

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric

_SUFFIXES = {"s": "_seconds", "By": "_bytes", "W": "_watts", "Cel": "_celsius", "1": "_ratio"}


class Histogram:
    def __init__(self, bounds: Sequence[float]) -> None:
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)
        self.sum = 0.0

    def add(self, value: float) -> None:
        self.counts[bisect_left(self.bounds, value)] += 1
        self.sum += value


@dataclass
class Family:
    name: str
    kind: Literal["counter", "gauge", "histogram"]
    unit: str
    description: str
    labels: tuple[str, ...]
    values: Mapping[Any, float | Histogram | None]  # keyed by label values; None means unknown and is not exported

    def known(self) -> Iterator[tuple[tuple[str, ...], float | Histogram]]:
        return ((labels, value) for labels, value in self.values.items() if value is not None)


def for_prometheus(families: Iterable[Family]) -> bytes:
    class Source:
        def collect(self) -> Iterable[Metric]:
            return map(_translated, families)

    return generate_latest(Source())


def _translated(family: Family) -> Metric:
    """Converts a family for Prometheus by OpenTelemetry's naming rules, so that scraping and OTLP give equal names."""
    name = family.name.replace(".", "_") + _SUFFIXES.get(family.unit, "")
    kind = {"counter": CounterMetricFamily, "gauge": GaugeMetricFamily, "histogram": HistogramMetricFamily}[family.kind]
    metric = kind(name, family.description, labels=[each.replace(".", "_") for each in family.labels])
    for labels, value in family.known():
        if isinstance(value, Histogram):
            buckets = zip([*map(str, map(float, value.bounds)), "+Inf"], accumulate(value.counts), strict=True)
            metric.add_metric(labels, list(buckets), value.sum)
        else:
            metric.add_metric(labels, value)
    return metric  # type: ignore[no-any-return]
