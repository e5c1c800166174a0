"""Judges one model by what its callers get. Refusals are judged too, since refusing everything would meet the SLA."""

from collections.abc import Callable, Iterator
from functools import cached_property

from pool.admin.judging import cures
from pool.admin.judging.cures import CapacityCures
from pool.admin.judging.replicas import concern_about, silence_s
from pool.control.plane import ControlPlane
from pool.domain.status import PACE_DROPPED, SlaVerdict
from pool.domain.verdict import Concern, Condition, Cure, Verdict
from pool.telemetry.traffic import LATEST_S, WINDOW_S, Incident, ModelTraffic, Span
from router.protocol import ModelSpec

TOLERATED = 0.01
MANY_REFUSED = 0.02
REPORTED_S = 1.0  # The router reports a request within this time.
FEW = 3  # Fewer misses than this in a few dozen requests are common even within the SLA.

_SLA_VERDICTS = {
    Condition.DOWN: SlaVerdict.DOWN,
    Condition.STALLED: SlaVerdict.BROKEN,
    Condition.BROKEN: SlaVerdict.BROKEN,
    Condition.FAILING: SlaVerdict.FAILING,
    Condition.REFUSING: SlaVerdict.REFUSING,
}
_FAILURES = {
    Incident.LATE: (Condition.BROKEN, "first tokens took over {sla.ttft_s:g} s"),
    Incident.OFF_PACE: (Condition.BROKEN, "streams were under {sla.tokens_per_s:g} tokens/s"),
    Incident.FAILED: (Condition.FAILING, "requests failed or found no replica"),
}


class ModelJudge:
    """The facts about one model at one moment, and the verdict that follows from them."""

    def __init__(self, plane: ControlPlane, spec: ModelSpec, capacity: CapacityCures, now: float) -> None:
        self.spec, self.traffic = spec, plane.traffic.models[spec.name]
        self.load = plane.environment.router.model_load(spec.name)
        self.recent, self.latest = self.traffic.recent(now), self.traffic.recent(now, LATEST_S)
        self.ready_replicas = sum(replica.routable and not replica.calibrate for replica in spec.replicas)
        self.on_demand = plane.state.loads_on_demand(spec.name)
        self.pace_dropped = plane.environment.router.model_load(spec.base or spec.name).pace_dropped
        self._plane, self._state, self._capacity, self._now = plane, plane.state, capacity, now
        self._base = spec.base or spec.name
        self._replicas = [it for it in plane.state.replicas.values() if it.model == self._base and not it.is_leaving]
        engines = list(filter(None, (concern_about(it, plane.context.downloader) for it in self._replicas)))
        self._down = [concern for concern in engines if concern.condition is Condition.ENGINE_DOWN]
        self._engines = [] if spec.base else engines  # Only the base reports them.

    @cached_property
    def verdict(self) -> Verdict:
        if not self.ready_replicas:
            return Verdict.of(self._absence(), Condition.WAITING)
        concerns = *self._stall(), *self._failures(), *self._refusals(), *self._engines, *self._others()
        return Verdict.of(concerns, Condition.KEPT if self.recent.served else Condition.IDLE)

    @property
    def has_failed(self) -> bool:
        """Whether the model has replicas, and every one of them is down."""
        return 0 < len(self._replicas) == len(self._down)

    @property
    def is_answering(self) -> bool:
        """Whether callers have lately been getting answers, or the tokens of answers that have not ended yet."""
        silences = (replica.load.silent_s for replica in self._replicas if replica.load)
        return bool(self.latest.served or (self.load.in_flight and min(silences, default=LATEST_S) < LATEST_S))

    @property
    def sla_verdict(self) -> tuple[SlaVerdict, str]:
        """The verdict in the fewer words that `recent.verdict` has, with its reason."""
        if found := _SLA_VERDICTS.get(self.verdict.condition):
            return found, self.verdict.concerns[0].text
        if not self.ready_replicas:
            is_missed = self.recent.unavailable and not self.on_demand
            return SlaVerdict.DOWN if is_missed else SlaVerdict.WAITING, self._why_absent
        is_served = self.recent.served and self.verdict.condition is not Condition.REJECTING
        return SlaVerdict.KEPT if is_served else SlaVerdict.IDLE, ""

    @property
    def detail(self) -> str:
        """Why the model has no ready replica, and how it can get one."""
        if self.ready_replicas:
            return ""
        return f"{self._why_absent}. {cure}" if (cure := self._cure_for_absence) else self._why_absent

    def _concern(self, condition: Condition, text: str, cure: Cure | None = None, requests: int = 0) -> Concern:
        return Concern(condition, text, cure, self.spec.name, requests=requests)

    def _absence(self) -> Iterator[Concern]:
        is_missed = self.spec.listed or (self.recent.unavailable and not self._replicas)
        if self.has_failed or (is_missed and not self.on_demand):
            adapters = len(self._state.config.family(self.spec.name)) - 1
            text = self._why_absent + f". Its adapters ({adapters:,}) are down with it" * (adapters > 0)
            gpu = next((gpu for replica in self._replicas for gpu in replica.desired.gpus), None)
            yield Concern(Condition.DOWN, text, self._cure_for_absence, self.spec.name, gpu=gpu)
        elif self.latest.unavailable:
            cure = None if self._replicas else self._capacity.for_model(self.spec.name)
            yield self._concern(Condition.PARTLY_READY, f"its callers get 503, because {self._why_absent}", cure)
        else:
            yield self._concern(Condition.WAITING, self._why_absent, self._cure_for_absence)
        yield from () if self.has_failed else self._engines

    @cached_property
    def _why_absent(self) -> str:
        state, spec, downloader = self._state, self.spec, self._plane.context.downloader
        if reason := (state.paused | state.desired.catalog.unservable).get(spec.name):
            return reason
        if spec.base and (adapter := state.desired.catalog.adapters.get(spec.name)):
            if reason := state.adapter_failure(adapter):
                return reason
            if not downloader.path(adapter):
                return downloader.progress(adapter)
        return self._down[0].text if self._down else spec.unavailable_reason

    @cached_property
    def _cure_for_absence(self) -> Cure | None:
        state, name = self._state, self._base
        if self._down:
            return self._down[0].cure
        is_unplaced = state.started and not self.spec.placed
        is_called = self.recent.unavailable and not (self.on_demand or name in state.desired.catalog.unservable)
        if is_unplaced and (is_called or name in state.desired.shortfalls() or state.budget_problems_for(name)):
            return self._capacity.for_model(name)
        return None

    def _stall(self) -> Iterator[Concern]:
        """A request is counted when it ends, so only the open requests show that callers are getting nothing now."""
        load = self.load
        standard = max(load.in_flight - load.flex_in_flight, load.stalled)
        if load.stalled and 2 * load.stalled >= standard:
            text = f"{load.stalled:,} of {standard:,} open requests are overdue for a token"
            yield self._concern(Condition.STALLED, text, self._cure_for_stall(), load.stalled)

    def _cure_for_stall(self) -> Cure:
        if self._is_unguarded:
            return cures.FOR_NO_ADMISSION
        if self.load.waiting >= self.load.stalled and not self._has_silent_engine:
            return self._capacity.for_model(self.spec.name)
        return cures.for_engine(max(self._replicas, key=silence_s))

    @property
    def _has_silent_engine(self) -> bool:
        return any(silence_s(replica) > self.spec.sla.ttft_s for replica in self._replicas)

    @property
    def _is_unguarded(self) -> bool:
        """Whether admission is off, and no engine is to blame for the misses instead."""
        return not (self.spec.sla.enforce or self._has_silent_engine)

    def _failures(self) -> Iterator[Concern]:
        """Judges the last 30 s too, so that five good minutes cannot hide a failure that has just begun."""
        for incident, (condition, what) in _FAILURES.items():
            count, out_of = self._tally(incident, self.recent, WINDOW_S)
            new, new_out_of = self._tally(incident, self.latest, LATEST_S)
            if count > out_of * (TOLERATED if count >= FEW else 10 * TOLERATED):
                text = f"{count:,} of {out_of:,} {what}{_age(self.traffic, incident, self._now)}"
            elif new >= FEW and new > new_out_of * 10 * TOLERATED:
                text = f"{new:,} of {new_out_of:,} {what} in the last {LATEST_S:g} s"
            else:
                continue
            is_avoidable = condition is Condition.BROKEN and self._is_unguarded
            cure = cures.FOR_NO_ADMISSION if is_avoidable else cures.for_request(self.traffic.last[incident].id)
            yield self._concern(condition, text.format(sla=self.spec.sla), cure, count)

    def _tally(self, incident: Incident, span: Span, seconds: float) -> tuple[int, int]:
        """Returns how many of the span's requests had the incident, and how many could have had it."""
        if incident is not Incident.FAILED:
            return (span.late, span.judged) if incident is Incident.LATE else (span.off_pace, span.paced)
        # The 503s of a first load are no failures.
        loaded_s = self._now - self._state.served_since.get(self._base, self._now) - REPORTED_S
        unavailable = span.unavailable and self.traffic.recent(self._now, min(seconds, loaded_s)).unavailable
        return span.failed + unavailable, span.ended - span.rejected - span.unavailable + unavailable

    def _refusals(self) -> Iterator[Concern]:
        recent, asked = self.recent, self.recent.admitted + self.recent.refused
        if recent.refused <= MANY_REFUSED * asked:
            return
        too_long = f"got 400, because their prompts were too long to start within {self.spec.sla.ttft_s:g} s"
        causes: dict[Incident, tuple[str, Callable[[], Cure | None]]] = {
            Incident.NO_ROOM: ("found no room", self._cure_for_overload),
            Incident.TOO_LONG: (too_long, lambda: cures.FOR_LONG_PROMPTS),
            Incident.SHED: ("got 429, because the router itself was overloaded", lambda: cures.FOR_BOTTLENECK),
            Incident.DIVERTED: ("went to a fallback while it had no replica", lambda: None),
        }
        for rank, (cause, count) in enumerate(recent.refusals.most_common()):
            if not rank or count > MANY_REFUSED * asked:
                (what, cure), age = causes[cause], _age(self.traffic, cause, self._now)
                text = f"{count:,} of {asked:,} requests {what}{age}"
                yield self._concern(Condition.REFUSING, text, None if age else cure())

    def _cure_for_overload(self) -> Cure:
        if any((it.ready_at or 0) > self.traffic.last[Incident.NO_ROOM].at for it in self._replicas):
            return Cure("A replica has become ready since then, which may be enough.")
        return self._capacity.for_model(self.spec.name)

    def _others(self) -> Iterator[Concern]:
        if not self.is_answering and (found := rejections(self.traffic, self.latest)):
            yield self._concern(Condition.REJECTING, *found)
        if (failed := self.latest.lines_failed) >= FEW and not self.latest.lines_answered:
            text = f"all {failed:,} lines of batches failed in the last {LATEST_S:g} s"
            yield self._concern(Condition.REJECTING, text, cures.FOR_REQUESTS)
        if self.pace_dropped and not self.spec.base:
            yield self._concern(Condition.NOTE, PACE_DROPPED)


def rejections(traffic: ModelTraffic, latest: Span) -> tuple[str, Cure] | None:
    """Describes the requests that were rejected or left before any output, if there are more than a few."""
    if latest.rejected < FEW:
        return None
    last = traffic.last[Incident.REJECTED]
    cause = f"got the error {last.code}" if last.code else "was left by its client"
    text = f"no request was answered in the last {LATEST_S:g} s; {latest.rejected:,} ended early, and the last {cause}"
    return text, cures.FOR_REQUESTS


def _age(traffic: ModelTraffic, incident: Incident, now: float) -> str:
    """Says when the trouble was last seen, so that a figure of five minutes does not look current."""
    ago_s = now - traffic.last[incident].at
    return "" if ago_s < LATEST_S else f", but none in the last {f'{ago_s // 60:g} min' if ago_s >= 60 else '30 s'}"
