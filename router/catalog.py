"""A worker's view of the models and their replicas, as the last snapshot described them."""

from collections.abc import Callable
from urllib.parse import quote

from router import errors
from router.dialects.requests import ROUTES, Request, Route
from router.protocol import KeySpec, ModelSpec, Snapshot, Task
from router.upstream.connection import Engine
from router.upstream.pump import Pump


class Model:
    def __init__(self, spec: ModelSpec, created: int) -> None:
        self.spec = spec
        self.created = created
        self.quoted_name = quote(spec.name, safe="/:@+").encode()

    def check(self, request: Request) -> None:
        """Raises a 400 if the model cannot take a request of this kind."""
        self.check_route(request.route)
        if request.media:
            request.media.check(self.spec.media_domains, has_key=request.demand.caller is not None)

    def check_route(self, route: Route) -> None:
        spec = self.spec
        if route.task not in (spec.task, None):
            paths = " or ".join(dict.fromkeys(each.engine_path for each in ROUTES if each.task == spec.task))
            raise errors.invalid(f"The model {spec.name!r} does not serve {route.path}. Use {paths}.", "model")


class Catalog:
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self.models: dict[str, Model] = {}
        self.engines: dict[str, Engine] = {}
        self._by_any_name: dict[str, Model] = {}
        self._patterns: list[tuple[list[str], Model]] = []  # the aliases with a *, the most specific first
        self._catch_all: dict[Task, str] = {}
        self.pump = Pump()

    def open_to(self, key: KeySpec) -> list[Model]:
        return [model for model in self.models.values() if key.may_use(model.spec)]

    def find(self, name: str, key: KeySpec, task: Task | None = None) -> Model:
        model = (
            self._by_any_name.get(name)
            or next((model for parts, model in self._patterns if _matches(name, parts)), None)
            or self.models.get(self._catch_all.get(task or "generate", ""))
        )
        if model is None:
            known = (each for each, model in self._by_any_name.items() if key.may_use(model.spec))
            raise errors.model_not_found(name, known)
        if not key.may_use(model.spec):
            raise errors.model_not_allowed(name)
        return model

    def choices(self, request: Request, key: KeySpec) -> list[Model]:
        """Returns the models to try, in order: the requested model, then its fallbacks."""
        first = self.find(request.model, key, request.route.task)
        return self._with_fallbacks(first, key) if first.spec.fallbacks and key.falls_back else [first]

    def is_listed(self, model: Model, key: KeySpec) -> bool:
        return any(each.spec.listed for each in self._with_fallbacks(model, key))

    def _with_fallbacks(self, first: Model, key: KeySpec) -> list[Model]:
        others = filter(None, map(self._by_any_name.get, first.spec.fallbacks))
        return [first, *dict.fromkeys(model for model in others if key.may_use(model.spec))]

    def apply(self, snapshot: Snapshot) -> set[Engine]:
        """Applies a snapshot, and returns the engines that it removed. The rest keep their connections."""
        before, replicas = self.engines, [replica for spec in snapshot.models for replica in spec.replicas]
        self.models = {spec.name: Model(spec, snapshot.created) for spec in snapshot.models}
        self.engines = {it.id: before.get(it.id) or Engine(it, self.pump, self._clock) for it in replicas}
        for replica in replicas:
            self.engines[replica.id].spec = replica
        self._by_any_name, self._catch_all = {}, snapshot.catch_all
        for model in self.models.values():
            self._by_any_name |= dict.fromkeys((model.spec.name, *model.spec.aliases), model)
        patterns = sorted((name for name in self._by_any_name if "*" in name), key=len, reverse=True)
        self._patterns = [(name.split("*"), self._by_any_name[name]) for name in patterns]
        return set(before.values()) - set(self.engines.values())


def _matches(name: str, parts: list[str]) -> bool:
    """Returns whether the name fits the pattern that has a * between each two of the parts."""
    first, *middle, last = parts
    at = len(first)
    for part in middle:
        if (at := name.find(part, at)) < 0:
            return False
        at += len(part)
    return name.startswith(first) and name.endswith(last, at)
