"""Judges whether a model meets its SLA. Refusals are judged too, since refusing everything would meet the SLA."""

from pool.domain.status import SlaVerdict
from pool.telemetry.traffic import Span
from router.protocol import ModelSpec

TOLERATED = 0.01
MANY_REFUSED = 0.02


def judge(recent: Span, spec: ModelSpec, unavailable_reason: str, on_demand: bool = False) -> tuple[SlaVerdict, str]:
    """Returns a model's verdict and its reason. `unavailable_reason` is empty if the model has a replica."""
    sla, asked = spec.sla, recent.admitted + recent.refused
    if unavailable_reason:
        is_down = (spec.listed or recent.unavailable) and not on_demand
        return SlaVerdict.DOWN if is_down else SlaVerdict.WAITING, unavailable_reason
    off = "" if sla.enforce else "; admission is off (enforce = false)"
    if _too_many_misses(late := recent.late, recent.judged):
        return SlaVerdict.BROKEN, f"{late:,} of {recent.judged:,} first tokens took over {sla.ttft_s:g} s{off}"
    if _too_many_misses(slow := recent.off_pace, recent.paced):
        return SlaVerdict.BROKEN, f"{slow:,} of {recent.paced:,} streams were under {sla.tokens_per_s:g} tokens/s{off}"
    if _too_many_misses(failed := recent.failed + recent.unavailable * (not on_demand), asked):
        return SlaVerdict.FAILING, f"{failed:,} requests failed, or found no replica; `pool logs requests` has them"
    if recent.refused > MANY_REFUSED * asked:
        return SlaVerdict.REFUSING, f"{recent.refused / asked:.0%} of requests found no room; `pool add-gpu` adds some"
    return SlaVerdict.KEPT if asked else SlaVerdict.IDLE, ""


def _too_many_misses(misses: int, count: int) -> bool:
    """Whether there are too many misses. One or two in a few dozen requests are common even within the SLA."""
    return misses > count * (TOLERATED if misses >= 3 else 10 * TOLERATED)
