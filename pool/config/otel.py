"""Reads the OTEL_* variables that say where traces and metrics go. If none is set, nothing is sent."""

import os
from contextlib import suppress
from typing import Literal

from pool.errors import UsageError

Signal = Literal["TRACES", "METRICS"]


def protocol(signal: Signal) -> str | None:
    """Returns the OTLP protocol for traces or metrics, or None if that signal is turned off."""
    exporters = set(_variable(f"OTEL_{signal}_EXPORTER").lower().replace(",", " ").split())
    is_asked_for = "otlp" in exporters if exporters else bool(_otlp(signal, "ENDPOINT"))
    if _variable("OTEL_SDK_DISABLED").lower() == "true" or not is_asked_for:
        return None
    if (chosen := _otlp(signal, "PROTOCOL").lower() or "http/protobuf") not in ("http/protobuf", "grpc"):
        raise UsageError(f"OTEL_EXPORTER_OTLP_PROTOCOL is {chosen!r}. Use http/protobuf or grpc.")
    return chosen


def traces_endpoint() -> str | None:
    if (chosen := protocol("TRACES")) is None:
        return None
    base = _variable("OTEL_EXPORTER_OTLP_ENDPOINT") or f"http://localhost:{4317 if chosen == 'grpc' else 4318}"
    default = base if chosen == "grpc" else f"{base.rstrip('/')}/v1/traces"
    return _variable("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT") or default


def sampled_share() -> float | None:
    """Returns the share of new traces to sample. The router needs it to tell an engine whether to trace."""
    sampler = _variable("OTEL_TRACES_SAMPLER").lower()
    if protocol("TRACES") is None:
        return None
    if sampler.removeprefix("parentbased_") not in ("", "always_on", "always_off", "traceidratio"):
        raise UsageError(f"OTEL_TRACES_SAMPLER is {sampler!r}. Use always_on, always_off or traceidratio.")
    if not sampler.endswith("traceidratio"):
        return 0 if sampler.endswith("always_off") else 1
    with suppress(ValueError):
        if 0 <= (ratio := float(_variable("OTEL_TRACES_SAMPLER_ARG") or 1)) <= 1:
            return ratio
    raise UsageError("OTEL_TRACES_SAMPLER_ARG is the share of requests to trace. Use a number from 0 to 1.")


def _otlp(signal: Signal, setting: str) -> str:
    return _variable(f"OTEL_EXPORTER_OTLP_{signal}_{setting}") or _variable(f"OTEL_EXPORTER_OTLP_{setting}")


def _variable(name: str) -> str:
    return os.environ.get(name, "").strip()
