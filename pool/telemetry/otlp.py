"""Exports metrics and traces over OTLP. The SDK sends from its own threads, so a slow collector delays nothing."""

import importlib
import logging
import math
import time
from collections.abc import Callable, Iterable
from importlib.metadata import version
from typing import Any

from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics import export as model
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.sdk.util.instrumentation import InstrumentationScope

from pool.config import otel
from pool.telemetry.families import Family, Histogram
from pool.telemetry.traces import Traces
from router.protocol import Record

_CUMULATIVE = model.AggregationTemporality.CUMULATIVE
WARN_EVERY_S = 300.0

log = logging.getLogger(__name__)


class _RateLimitedWarnings(logging.Handler):
    """Passes on the SDK's warnings at most once per WARN_EVERY_S, because the SDK logs every retry."""

    _at = -math.inf

    def emit(self, record: logging.LogRecord) -> None:
        if time.monotonic() >= self._at + WARN_EVERY_S:
            self._at = time.monotonic()
            log.warning("OTLP export is failing; check the collector and OTEL_*: %.300s", record.getMessage())


class Otlp:
    def __init__(self, families: Callable[[], list[Family]]) -> None:
        """Starts the exporters. They call `families` from another thread."""
        logging.getLogger("opentelemetry").addHandler(_RateLimitedWarnings(logging.WARNING))
        ours = Resource.create({"service.name": "gpu-pool", "service.version": version("gpu-pool")})
        resource = ours.merge(OTELResourceDetector().detect())
        self._traces = self._meters = None
        if exporter := _exporter("TRACES", "trace_exporter", "OTLPSpanExporter"):
            self._traces = Traces(resource, BatchSpanProcessor(exporter))
        if exporter := _exporter("METRICS", "metric_exporter", "OTLPMetricExporter"):
            reader = model.PeriodicExportingMetricReader(exporter, metric_producers=[_Producer(families)])
            self._meters = MeterProvider([reader], resource, shutdown_on_exit=False)

    def trace(self, records: Iterable[Record]) -> None:
        if self._traces:
            for record in records:
                self._traces.add(record)

    def close(self) -> None:
        """Blocks until everything has been sent or the exporters give up."""
        if self._traces:
            self._traces.provider.shutdown()
        if self._meters:
            self._meters.shutdown()


def _exporter(signal: otel.Signal, module: str, name: str) -> Any:
    if protocol := otel.protocol(signal):
        transport = protocol.removesuffix("/protobuf")
        return getattr(importlib.import_module(f"opentelemetry.exporter.otlp.proto.{transport}.{module}"), name)()
    return None


class _Producer(model.MetricProducer):
    def __init__(self, families: Callable[[], list[Family]]) -> None:
        self._families = families
        self._started_ns = time.time_ns()

    def produce(self, timeout_millis: float = 10_000) -> Iterable[model.ScopeMetrics]:
        families = [each for each in self._families() if any(each.known())]
        metrics = [model.Metric(it.name, it.description, it.unit, self._data(it)) for it in families]
        return [model.ScopeMetrics(InstrumentationScope("gpu-pool"), metrics, "")]

    def _data(self, family: Family) -> model.DataT:
        started_ns, now_ns, points = self._started_ns, time.time_ns(), list[Any]()
        for labels, it in family.known():
            attributes = {name: str(value) for name, value in zip(family.labels, labels, strict=True) if value}
            if isinstance(it, Histogram):
                unknown: Any = None  # the minimum and maximum are not tracked
                distribution = sum(it.counts), it.sum, it.counts, it.bounds, unknown, unknown
                points.append(model.HistogramDataPoint(attributes, started_ns, now_ns, *distribution))
            else:
                points.append(model.NumberDataPoint(attributes, started_ns, now_ns, it))
        if family.kind == "histogram":
            return model.Histogram(points, _CUMULATIVE)
        return model.Sum(points, _CUMULATIVE, is_monotonic=True) if family.kind == "counter" else model.Gauge(points)
