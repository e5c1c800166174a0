"""The models that the router serves and their replicas, as the control plane's last snapshot described them."""

import time
from collections.abc import Callable
from urllib.parse import quote

from router import errors
from router.admission.controller import Admission
from router.admission.ticket import Line, OnChange, Stage, Ticket
from router.dialects.requests import ROUTES, Request
from router.errors import ApiError
from router.protocol import ModelLoad, ModelSpec, Snapshot, Task
from router.tenants.tenant import Tenant
from router.upstream.connection import Engine
from router.upstream.pump import Pump


class Model:
    def __init__(self, spec: ModelSpec) -> None:
        self.spec = spec
        self.admission = Admission(spec.learned)
        self.in_flight = self.flex_in_flight = 0
        self.created = int(time.time())
        self.quoted_name = quote(spec.name, safe="/:@+").encode()

    def expected_tokens(self, request: Request) -> float:
        demand, profile = request.demand, self.admission.profile
        tokens = profile.tokens.estimate(demand.text, demand.caller) + demand.streams * profile.mean_length(demand)
        return tokens if request.route.task else 0

    def submit(self, request: Request, now: float, arrived_at: float, on_change: OnChange) -> Ticket:
        spec = self.spec
        if request.route.task not in (spec.task, None):
            paths = " or ".join(dict.fromkeys(route.engine_path for route in ROUTES if route.task == spec.task))
            raise errors.invalid(f"The model {spec.name!r} does not serve {request.route.path}. Use {paths}.", "model")
        if request.media:
            request.media.check(spec.media_domains, is_shared=request.demand.caller is not None)
        if not self.admission.has_replica:
            raise errors.model_unavailable(spec.name, spec.unavailable_reason)
        if request.route.task is None:
            return self.admission.submit_unmetered(request.demand, now)
        return self.admission.submit(request.demand, now, arrived_at, on_change)

    def refusal(self, ticket: Ticket) -> ApiError:
        """Returns the error for a refused ticket: 400 for a long prompt, 503 with no replica, and otherwise 429."""
        name, sla = self.spec.name, self.spec.sla
        if ticket.stage is Stage.TOO_LONG:
            return errors.prompt_too_long(
                name, round(ticket.tokens), self.admission.profile.longest_prompt(), sla.ttft_s
            )
        if not self.admission.has_replica:
            return errors.model_unavailable(name, self.spec.unavailable_reason)
        if ticket.terms.line is Line.NONE or not ticket.refusal:
            return errors.overloaded(f"{name!r} is already counting the tokens of many requests")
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


class Catalog:
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self.models: dict[str, Model] = {}
        self.engines: dict[str, Engine] = {}
        self._by_any_name: dict[str, Model] = {}
        self._patterns: list[tuple[list[str], Model]] = []  # the aliases with a *, the most specific first
        self._catch_all: dict[Task, str] = {}
        self._pump = Pump()

    def open_to(self, tenant: Tenant) -> list[Model]:
        return [model for model in self.models.values() if tenant.may_use(model.spec)]

    def find(self, name: str, tenant: Tenant, task: Task | None = None) -> Model:
        model = (
            self._by_any_name.get(name)
            or next((model for parts, model in self._patterns if _matches(name, parts)), None)
            or self.models.get(self._catch_all.get(task or "generate", ""))
        )
        if model is None:
            known = (each for each, model in self._by_any_name.items() if tenant.may_use(model.spec))
            raise errors.model_not_found(name, known)
        if not tenant.may_use(model.spec):
            raise errors.model_not_allowed(name)
        return model

    def choices(self, request: Request, tenant: Tenant) -> list[Model]:
        """Returns the models to try, in order: the requested model, then its fallbacks."""
        first = self.find(request.model, tenant, request.route.task)
        return self._with_fallbacks(first, tenant) if first.spec.fallbacks else [first]

    def is_listed(self, model: Model, tenant: Tenant) -> bool:
        return any(each.spec.listed for each in self._with_fallbacks(model, tenant))

    def _with_fallbacks(self, first: Model, tenant: Tenant) -> list[Model]:
        others = filter(None, map(self._by_any_name.get, first.spec.fallbacks))
        return [first, *dict.fromkeys(model for model in others if tenant.may_use(model.spec))]

    def apply(self, snapshot: Snapshot, now: float) -> set[Engine]:
        """Applies a snapshot, and returns the engines that it removed. The rest keep their state and connections."""
        before = set(self.engines.values())
        for name in self.models.keys() - {spec.name for spec in snapshot.models}:
            self.models[name].admission.refuse_all(now)
        self.models = {spec.name: self.models.get(spec.name) or Model(spec) for spec in snapshot.models}
        self.engines = {
            replica.id: self.engines.get(replica.id) or Engine(replica, self._pump, self._clock)
            for spec in snapshot.models
            for replica in spec.replicas
        }
        self._by_any_name, self._catch_all = {}, snapshot.catch_all
        for spec in snapshot.models:
            model = self.models[spec.name]
            model.spec = spec
            for replica in spec.replicas:
                engine = self.engines[replica.id]
                engine.spec = replica
                if not (replica.routable or replica.is_stuck):
                    engine.down_at = now
            model.admission.configure(spec.sla, spec.replicas, spec.context_length)
            self._by_any_name |= dict.fromkeys((spec.name, *spec.aliases), model)
        patterns = sorted((name for name in self._by_any_name if "*" in name), key=len, reverse=True)
        self._patterns = [(name.split("*"), self._by_any_name[name]) for name in patterns]
        for engine in (gone := before - set(self.engines.values())):
            engine.down_at = now
        return gone


def _matches(name: str, parts: list[str]) -> bool:
    """Returns whether the name fits the pattern that has a * between each two of the parts."""
    first, *middle, last = parts
    at = len(first)
    for part in middle:
        if (at := name.find(part, at)) < 0:
            return False
        at += len(part)
    return name.startswith(first) and name.endswith(last, at)
