"""Turns the control plane's state into the facts of a handover, and back."""

from dataclasses import fields, replace

from pool.config.diff import AT_NEXT_START
from pool.config.models_file import SHIPPED
from pool.control import resolver
from pool.control.plane import ControlPlane
from pool.control.upgrade.handover import Live, Lora, PoolFacts, Spec, Wanted
from pool.domain.catalog import Catalog
from pool.domain.deployment import Deployment, HealthReport
from pool.domain.desired import DesiredReplica
from pool.domain.engine_spec import EngineSpec
from pool.domain.pool_state import PoolState
from pool.domain.replica import Replica, State
from pool.node.hardware.host import Host
from pool.serve.deployment import ServeDeployment
from pool.serve.launcher import ServeLauncher
from pool.store.desired_state import StoredState


def facts_of(plane: ControlPlane) -> PoolFacts:
    state, context = plane.state, plane.context
    desired, catalog = state.desired, state.desired.catalog

    def spec(it: EngineSpec) -> Spec:
        return Spec.of(it, context.downloader.path(it.weights))

    def wanted(it: DesiredReplica) -> Wanted:
        if it.endpoint:
            return Wanted(it.id, it.model, url=it.endpoint.url)
        return Wanted(it.id, it.model, spec(it.spec), it.gpus, restarted_at=it.restarted_at)

    return PoolFacts(
        catalog_path=None if catalog.path == SHIPPED else catalog.path,
        catalog=dict(catalog.document),
        settings_at_start={name: getattr(plane.settings_at_start, name) for name in AT_NEXT_START},
        specs=list(map(spec, catalog.specs.values())),
        unservable=catalog.unservable,
        stored=StoredState.of(desired),
        wanted=list(map(wanted, desired.replicas)),
        admitted=desired.admitted,
        suspended=dict(desired.suspended),
        replicas=[_live(replica, wanted(replica.desired)) for replica in state.replicas.values()],
        has_served=state.has_served,
        warnings=state.warnings,
        evidence=context.checks.evidence,
        report=context.checks.report,
        events=list(plane.journal.events),
        adapters=[Lora.of(it, context.downloader.path(it)) for it in catalog.adapters.values()],
    )


def state_from(facts: PoolFacts, catalog: Catalog, host: Host) -> PoolState:
    """Returns the state without its live replicas, which `adopt_replicas` adds. It blocks."""
    stored, at_urls = facts.stored, _at_urls(catalog)
    catalog.specs.update({spec.model: spec.restored() for spec in facts.specs})
    catalog.adapters.update({adapter.name: adapter.restored() for adapter in facts.adapters})
    catalog.unservable.update(facts.unservable)
    host.plug_in_stubs(stored.stub_gpus)
    replicas = tuple(filter(None, (each.restored(at_urls) for each in facts.wanted)))
    desired = replace(stored.restored(catalog, replicas), admitted=facts.admitted, suspended=facts.suspended)
    gpus = {gpu.id: gpu for gpu in host.gpus()}
    return PoolState(desired, gpus, started=True, has_served=facts.has_served, warnings=facts.warnings)


def adopt_replicas(facts: PoolFacts, plane: ControlPlane, launcher: ServeLauncher) -> None:
    """Takes over the running engines, and what was known about them and their GPUs."""
    at_urls = _at_urls(plane.state.desired.catalog)
    plane.context.checks.restore(facts.evidence, facts.report)
    plane.settings_at_start = plane.settings_at_start.model_copy(update=facts.settings_at_start)
    plane.journal.events.extend(facts.events)
    for live in facts.replicas:
        if desired := live.wanted.restored(at_urls):
            replica = Replica(desired, live.created_at, live.state, backoff=live.backoff, is_failing=live.is_failing)
            replica.launched_at, replica.ready_at = live.launched_at, live.ready_at
            replica.drain_until, replica.has_load_slot = live.drain_until, live.has_load_slot
            replica.is_held, replica.crash = live.is_held, live.crash
            if live.application:
                replica.deployment = launcher.adopt(live.application, desired, live.kv_name, live.instance)
            elif desired.endpoint and live.instance:
                replica.deployment = Deployment(live.instance)
            elif live.state is State.LOADING:  # Its launch had not been written yet.
                replica.state = State.PENDING
            plane.reconciler.adopt(replica, live.monitor, live.adapters, plane.environment.clock())


def _live(replica: Replica, wanted: Wanted) -> Live:
    deployment, monitor = replica.deployment, replica.monitor
    served = deployment if isinstance(deployment, ServeDeployment) else None
    return Live(
        wanted=wanted,
        state=replica.state,
        created_at=replica.created_at,
        launched_at=replica.launched_at,
        ready_at=replica.ready_at,
        drain_until=replica.drain_until,
        backoff=replica.backoff,
        is_failing=replica.is_failing,
        has_load_slot=replica.has_load_slot,
        application=served.files.name if served and served.is_launched and not served.is_gone else None,
        kv_name=deployment.kv_name if deployment else "",
        instance=replica.instance,
        monitor=HealthReport(*(getattr(monitor, it.name) for it in fields(HealthReport))) if monitor else None,
        adapters=replica.adapters.loaded,
        is_held=replica.is_held,
        crash=replica.crash,
    )


def _at_urls(catalog: Catalog) -> dict[tuple[str, str | None], DesiredReplica]:
    return {(it.model, it.location): it for it in resolver.url_replicas(catalog)}
