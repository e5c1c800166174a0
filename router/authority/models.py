"""The models that the authority admits requests to, and what it knows of their engines."""

import math
from collections import Counter
from dataclasses import dataclass, field

from router import errors
from router.admission.controller import Admission
from router.admission.replica import contention
from router.admission.ticket import Demand, Lane, Stage, Ticket
from router.errors import ApiError
from router.protocol import ModelLoad, ModelSpec, ReplicaLoad, ReplicaSpec, Snapshot, Usage


@dataclass(eq=False, slots=True)
class Engine:
    """One replica's engine, as all the workers together have seen it."""

    spec: ReplicaSpec
    last_output_at: float
    down_at: float = -math.inf  # when it last refused a connection, or left the routing
    served_paths: set[str] = field(default_factory=set)


class Model:
    """A name that callers use. An adapter shares its base's admission."""

    def __init__(self, spec: ModelSpec, admission: Admission) -> None:
        self.spec = spec
        self.admission = admission
        self.in_flight = self.flex_in_flight = self.lines = 0

    @property
    def has_replica(self) -> bool:
        return bool(self.admission.fleet.serving(self.spec.adapter))

    def expected_usage(self, demand: Demand) -> Usage:
        profile = self.admission.profile
        prompt_tokens = profile.tokens.estimate(demand.text, demand.caller)
        return Usage(round(prompt_tokens), 0, round(demand.streams * profile.mean_length(demand)), estimated=True)

    def unavailable(self) -> ApiError:
        return errors.model_unavailable(self.spec.name, self.spec.unavailable_reason)

    def refusal(self, ticket: Ticket) -> ApiError:
        """Returns the error for a refused ticket: 400 for a long prompt, 503 with no replica, and otherwise 429."""
        name, sla = self.spec.name, self.spec.sla
        if ticket.stage is Stage.TOO_LONG:
            return errors.prompt_too_long(
                name, round(ticket.tokens), self.admission.profile.longest_prompt(), sla.ttft_s
            )
        if not self.has_replica:
            return self.unavailable()
        if ticket.demand.is_batch and ticket.refusal:
            return errors.line_must_wait(ticket.refusal.retry_after_s)
        if ticket.terms.lane is Lane.NONE or not ticket.refusal:
            return errors.overloaded(f"{name!r} is already counting the tokens of many requests")
        if ticket.refusal.is_shed:
            return errors.router_overloaded(ticket.refusal.retry_after_s)
        if ticket.refusal.has_no_home:
            return errors.overloaded(f"{name!r} has no room for another conversation", ticket.refusal.retry_after_s)
        if ticket.flex:
            cause = f"{name!r} had no room for this flex request within {sla.flex_wait_s:g} s"
            return errors.overloaded(cause, ticket.refusal.retry_after_s)
        cause = f"{name!r} has no room to start this request within {sla.ttft_s:g} s and keep its streams on pace"
        return errors.overloaded(
            cause, ticket.refusal.retry_after_s, ', or send "service_tier": "flex" to wait for room'
        )

    def load(self, waiting: int, stalled: int, saving: bool) -> ModelLoad:
        admission = self.admission
        if self.spec.base:
            return ModelLoad(self.in_flight, self.flex_in_flight, waiting, lines=self.lines, stalled=stalled)
        return ModelLoad(
            self.in_flight,
            self.flex_in_flight,
            waiting,
            admission.profile.tpot_unreachable,
            {kind: profile.save() for kind, profile in admission.fleet.profiles.items() if saving},
            sum(len(replica.holds.outlooks) for replica in admission.fleet.replicas),
            self.lines,
            stalled,
        )


class Models:
    def __init__(self) -> None:
        self.by_name: dict[str, Model] = {}
        self.bases: dict[str, Model] = {}  # the models that have an admission of their own
        self.engines: dict[str, Engine] = {}
        self.stalled: Counter[str] = Counter()  # by model, as of the last check

    def apply(self, snapshot: Snapshot, now: float) -> None:
        """Applies a snapshot. The models and engines that remain keep their state."""
        before = set(self.engines.values())
        bases = [spec for spec in snapshot.models if spec.replicas or not spec.base]
        for name in self.bases.keys() - {spec.name for spec in bases}:
            self.bases[name].admission.refuse_all(now)
        self.bases = {it.name: self.bases.get(it.name) or Model(it, Admission(it.learned)) for it in bases}
        self.by_name = {spec.name: self._model_for(spec) for spec in snapshot.models}
        self.engines = {
            replica.id: self.engines.get(replica.id) or Engine(replica, now)
            for spec in snapshot.models
            for replica in spec.replicas
        }
        for spec in bases:
            for replica in spec.replicas:
                engine = self.engines[replica.id]
                engine.spec = replica
                if not (replica.routable or replica.is_stuck):
                    engine.down_at = now
            self.bases[spec.name].admission.configure(spec.sla, spec.replicas, spec.context_length)
        for engine in before - set(self.engines.values()):
            engine.down_at = now
        contention.link((it for model in self.bases.values() for it in model.admission.fleet.replicas), now)

    def loads(self, saving: bool) -> dict[str, ModelLoad]:
        waiting = {
            name: Counter(it.demand.adapter for it in each.admission.tickets()) for name, each in self.bases.items()
        }
        return {
            name: model.load(waiting[model.spec.base or name][model.spec.adapter], self.stalled[name], saving)
            for name, model in self.by_name.items()
        }

    def replica_loads(self, now: float) -> dict[str, ReplicaLoad]:
        return {
            replica.name: ReplicaLoad(
                replica.in_flight + len(replica.unmetered) + replica.progress.is_slicing,
                now - self.engines[replica.name].last_output_at,
                replica in fleet.calibrating,
                fleet.is_enabled(replica),
                len(replica.holds.outlooks),
                replica.breaker.state(now),
                replica.breaker.faults,
                replica.breaker.last_fault,
                replica.breaker.failing_s,
                replica.runs_only_lines,
            )
            for fleet in (model.admission.fleet for model in self.bases.values())
            for replica in fleet.replicas
        }

    def _model_for(self, spec: ModelSpec) -> Model:
        model = base = self.bases[spec.base or spec.name]
        if spec.base:
            known = self.by_name.get(spec.name)
            model = known if known and known.admission is base.admission else Model(spec, base.admission)
        model.spec = spec
        return model
