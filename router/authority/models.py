"""The models that the authority admits requests to, and what it knows of their engines."""

import math
from dataclasses import dataclass, field

from router import errors
from router.admission.controller import Admission
from router.admission.ticket import Demand, Line, Stage, Ticket
from router.errors import ApiError
from router.protocol import ModelLoad, ModelSpec, ReplicaLoad, ReplicaSpec, Snapshot


@dataclass(eq=False, slots=True)
class Engine:
    """One replica's engine, as all the workers together have seen it."""

    spec: ReplicaSpec
    last_output_at: float
    down_at: float = -math.inf  # when it last refused a connection, or left the routing
    served_paths: set[str] = field(default_factory=set)


class Model:
    def __init__(self, spec: ModelSpec) -> None:
        self.spec = spec
        self.admission = Admission(spec.learned)
        self.in_flight = self.flex_in_flight = 0

    def expected_tokens(self, demand: Demand) -> float:
        profile = self.admission.profile
        return profile.tokens.estimate(demand.text, demand.caller) + demand.streams * profile.mean_length(demand)

    def unavailable(self) -> ApiError:
        return errors.model_unavailable(self.spec.name, self.spec.unavailable_reason)

    def refusal(self, ticket: Ticket) -> ApiError:
        """Returns the error for a refused ticket: 400 for a long prompt, 503 with no replica, and otherwise 429."""
        name, sla = self.spec.name, self.spec.sla
        if ticket.stage is Stage.TOO_LONG:
            return errors.prompt_too_long(
                name, round(ticket.tokens), self.admission.profile.longest_prompt(), sla.ttft_s
            )
        if not self.admission.has_replica:
            return self.unavailable()
        if ticket.terms.line is Line.NONE or not ticket.refusal:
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

    def load(self, saving: bool) -> ModelLoad:
        admission = self.admission
        return ModelLoad(
            self.in_flight,
            self.flex_in_flight,
            admission.waiting,
            admission.profile.tpot_unreachable,
            {kind: profile.save() for kind, profile in admission.fleet.profiles.items() if saving},
            sum(len(replica.holds.outlooks) for replica in admission.fleet.replicas),
        )


class Models:
    def __init__(self) -> None:
        self.by_name: dict[str, Model] = {}
        self.engines: dict[str, Engine] = {}

    def apply(self, snapshot: Snapshot, now: float) -> None:
        """Applies a snapshot. The models and engines that remain keep their state."""
        before = set(self.engines.values())
        for name in self.by_name.keys() - {spec.name for spec in snapshot.models}:
            self.by_name[name].admission.refuse_all(now)
        self.by_name = {spec.name: self.by_name.get(spec.name) or Model(spec) for spec in snapshot.models}
        self.engines = {
            replica.id: self.engines.get(replica.id) or Engine(replica, now)
            for spec in snapshot.models
            for replica in spec.replicas
        }
        for spec in snapshot.models:
            model = self.by_name[spec.name]
            model.spec = spec
            for replica in spec.replicas:
                engine = self.engines[replica.id]
                engine.spec = replica
                if not (replica.routable or replica.is_stuck):
                    engine.down_at = now
            model.admission.configure(spec.sla, spec.replicas, spec.context_length)
        for engine in before - set(self.engines.values()):
            engine.down_at = now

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
            )
            for fleet in (model.admission.fleet for model in self.by_name.values())
            for replica in fleet.replicas
        }
