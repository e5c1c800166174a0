"""The reconciler starts, restarts, drains and stops replicas until they match the desired state.

Each step observes, compares and acts. A step does no I/O and never waits, and repeating it is harmless. Ray Serve
restarts an engine that exits; the reconciler decides whether that restart may go ahead, or must back off.
"""

import asyncio
import logging
import math
from collections import Counter
from collections.abc import Callable, Container, Sequence
from typing import NamedTuple, Protocol

from pool.control.adapter_loader import AdapterLoader
from pool.control.answer_check import AnswerCheck, References
from pool.control.health import EXTERNAL, HealthTimeouts, Monitor, managed_timeouts
from pool.control.supervisor import Supervisor
from pool.domain.adapter import AdapterReport
from pool.domain.deployment import Deployment, Exit, Health, HealthReport, Instance
from pool.domain.descriptions import describe_replica
from pool.domain.desired import DesiredReplica
from pool.domain.engine_spec import EngineSpec
from pool.domain.gpu import Gpu
from pool.domain.pool_state import PoolState
from pool.domain.replica import STABLE_S, Backoff, Event, Replica, State
from pool.engines.vllm.client import EngineClient
from pool.node.weights.downloader import Downloader
from pool.scheduling.holding import must_hold
from pool.scheduling.load_order import SLOT_S, Waiting, grant_slots
from router.protocol import ReplicaLoad

ADAPTER_LINGER_S = 60.0  # An unwanted adapter stays loaded for this much longer than a request may wait for it.
ADAPTER_WAIT_S = 10.0  # A model's only replica takes traffic after this long, even if adapters are still loading.
_STARTING = (State.LOADING, State.CALIBRATING)

log = logging.getLogger(__name__)


class Launcher(Protocol):
    """Starts engines and reaches them. ServeLauncher is the real launcher. Neither method may block."""

    def launch(
        self, spec: EngineSpec, gpus: Sequence[Gpu], weights_path: str, secrets: Container[str]
    ) -> Deployment: ...

    def connect(self, address: str, api_key: str | None) -> EngineClient: ...


class _Attendants(NamedTuple):
    """What looks after one instance of an engine. A new instance gets new ones."""

    monitor: Monitor
    loader: AdapterLoader
    answers: AnswerCheck

    async def close(self) -> None:
        self.loader.cancel()
        self.answers.cancel()
        await self.monitor.close()


class Reconciler:
    def __init__(
        self,
        state: PoolState,
        launcher: Launcher,
        downloader: Downloader,
        load_of: Callable[[str, float], ReplicaLoad | None],
        supervisor: Supervisor,
    ) -> None:
        self._state = state
        self._launcher = launcher
        self._downloader = downloader
        self._load_of = load_of
        self._supervisor = supervisor
        self._attendants: dict[Replica, _Attendants] = {}
        self._references: References = {}
        self._closing: set[asyncio.Task[None]] = set()
        self._is_closed = False

    def step(self, now: float) -> None:
        state = self._state
        if self._is_closed:
            return
        wanted = {desired.id: desired for desired in state.desired.replicas}
        for desired in wanted.values():
            if desired.id not in state.replicas:
                state.replicas[desired.id] = Replica(desired, created_at=now)
        has_slot = self._grant_load_slots(now)
        for replica_id, replica in list(state.replicas.items()):
            with self._supervisor.guard(f"A replica of {replica.model} ({replica_id})"):
                try:
                    self._observe(replica, now)
                finally:  # A replica that cannot be observed must still be able to leave.
                    self._compare(replica, wanted.get(replica_id), now)
                    self._act(replica, replica_id in has_slot, now)
                    if replica.state is State.STOPPED:
                        del state.replicas[replica_id]
        self._note_served(now)

    def adopt(self, replica: Replica, report: HealthReport | None, adapters: frozenset[str], now: float) -> None:
        """Takes over a replica from the version before an upgrade, with what that version knew of its health."""
        self._state.replicas[replica.desired.id] = replica
        self._follow(replica, replica.deployment.instance if replica.deployment else None)
        if report and replica in self._attendants:
            self._attendants[replica].monitor.resume(report, now)
            replica.adapters.loaded = adapters

    async def close(self) -> None:
        self._is_closed = True
        await asyncio.gather(*self._closing, *(each.close() for each in self._attendants.values()))

    def _note_served(self, now: float) -> None:
        state, serving = self._state, self._state.serving_counts()
        state.has_served = (state.has_served | serving.keys()) & state.config.models.keys()
        unloaded = set(state.config.on_demand) - {replica.model for replica in state.replicas.values()}
        kept = (state.served_since.keys() | serving.keys()) & (state.has_served - unloaded)
        state.served_since = {name: state.served_since.get(name, now) for name in kept}

    def _observe(self, replica: Replica, now: float) -> None:
        """Turns what the launcher, the health monitor and the router report into events."""
        deployment = replica.deployment
        if deployment is None or replica.state in (State.BACKOFF, State.STOPPING):
            return
        if ended := deployment.exit:
            deployment.exit = None
            return self._on_exit(replica, ended, now)
        if deployment.instance != replica.instance:
            self._follow(replica, deployment.instance)
        if replica.instance:
            monitor, _, answers = self._attendants[replica]
            if failure := answers.failure():
                deployment.stopped_for = failure.error_lines
                replica.ready_at = None  # However long it has served, it did not start well.
                return self._on_exit(replica, failure, now)
            replica.load, monitor.timeouts = self._load_of(replica.instance.id, now), self._timeouts(replica)
            monitor.watch(now, replica.load)
            deployment.is_loading, deployment.is_stalled = replica.state is State.LOADING, monitor.stalled
            if monitor.health is Health.HUNG or monitor.stays_bad:
                deployment.kill()
        is_healthy = replica.health is Health.READY
        if is_healthy and replica.instance:
            self._supply_adapters(replica, now)
        if is_healthy and (replica.state is State.UNRESPONSIVE or self._has_loaded(replica)):
            replica.apply(Event.ANSWERED)
        if replica.state is State.CALIBRATING and replica.load and not replica.load.calibrating:
            replica.apply(Event.CALIBRATED)
            replica.ready_at = now if replica.ready_at is None else replica.ready_at
            replica.is_failing, replica.crash = False, None
        if replica.is_ready and not is_healthy:
            replica.apply(Event.WENT_SILENT)
        if replica.ready_at is not None and replica.backoff.failed_launches and now >= replica.ready_at + STABLE_S:
            replica.backoff = Backoff()

    def _has_loaded(self, replica: Replica) -> bool:
        is_loading = replica.state is State.LOADING
        return is_loading and self._has_sane_answers(replica) and not self._waits_for_adapters(replica)

    def _has_sane_answers(self, replica: Replica) -> bool:
        """Starts the answer check if it has not begun, and returns whether the engine has passed it or needs none."""
        (monitor, _, answers), config = self._attendants[replica], self._state.config
        if not replica.desired.spec.checks_answers:
            return True
        answers.begin(monitor.served.name, config.pool.hang_timeout_s)
        return answers.has_passed

    def _timeouts(self, replica: Replica) -> HealthTimeouts:
        return EXTERNAL if replica.desired.endpoint else managed_timeouts(self._state.config.pool.hang_timeout_s)

    def _supply_adapters(self, replica: Replica, now: float) -> None:
        state, config = self._state, self._state.config
        wanted = {it.engine_name: self._downloader.path(it) for it in state.desired.adapters_for(replica.desired.spec)}
        if wanted or replica.adapters.loaded or replica.adapters.failures or replica.adapters.pending:
            wait_s = (config.sla_of(replica.model) if replica.model in config.models else config.sla).flex_wait_s
            self._attendants[replica].loader.follow(
                {it: path for it, path in wanted.items() if path}, wait_s + ADAPTER_LINGER_S, now
            )

    def _waits_for_adapters(self, replica: Replica) -> bool:
        """Loading adapters would distort the calibration, but a model's only replica must not stay down for that."""
        adapters = replica.adapters
        return bool(
            adapters.pending and (adapters.pending_s < ADAPTER_WAIT_S or self._state.serving_counts()[replica.model])
        )

    def _on_exit(self, replica: Replica, ended: Exit, now: float) -> None:
        """Lets Ray Serve restart the engine at once, or stops the deployment so that the replica backs off."""
        self._follow(replica, None)
        if replica.state is not State.DRAINING:
            replica.apply(replica.backoff.record(ended, replica.launched_at, replica.ready_at, now))
        else:
            replica.apply(Event.DRAINED)
        replica.is_failing |= replica.state is State.BACKOFF
        replica.crash = ended if replica.state is State.LOADING else None
        if not replica.is_leaving:
            log.warning("%s on %s: %s.", replica.model, replica.desired.location, describe_replica(replica))
        replica.launched_at, replica.ready_at, replica.has_load_slot = now, None, False

    def _compare(self, replica: Replica, desired: DesiredReplica | None, now: float) -> None:
        state, is_wanted = self._state, replica.satisfies(desired)
        replica.is_held = not is_wanted and must_hold(state, replica)
        if is_wanted and replica.state is State.DRAINING:
            replica.apply(Event.WANTED_AGAIN)
            replica.drain_until = math.inf
        elif not (is_wanted or replica.is_held or replica.is_leaving):
            replica.apply(Event.UNWANTED)
        if replica.is_leaving:
            is_faulty = any(map(state.desired.quarantine_cause, replica.desired.gpus))
            limit_s = state.config.pool.drain_s if is_faulty else state.desired.drain.timeout_s
            replica.drain_until = min(replica.drain_until, now + limit_s)

    def _act(self, replica: Replica, has_slot: bool, now: float) -> None:
        if replica.state is State.DRAINING:
            is_unrouted = replica.model not in self._state.config.models  # The router has dropped the whole model.
            if replica.is_drained or is_unrouted or now >= replica.drain_until:
                replica.apply(Event.DRAINED)
        if replica.state in (State.STOPPING, State.BACKOFF) and self._stop(replica):
            if replica.state is State.STOPPING:
                replica.apply(Event.GONE)
            elif now >= replica.backoff.retry_at:
                replica.apply(Event.RETRY_DUE)
        elif replica.state is State.PENDING:
            replica.waiting_for = self._obstacle(replica, now)
            if not (replica.waiting_for or has_slot) and self._needs_slot(replica):
                replica.waiting_for = "waiting for its turn to read weights"
            if not replica.waiting_for:
                self._launch(replica, now)

    def _launch(self, replica: Replica, now: float) -> None:
        state, desired = self._state, replica.desired
        if desired.endpoint:
            replica.deployment = Deployment(Instance(f"{desired.id}-{now}", desired.endpoint.url))
        else:
            gpus, path = [state.gpus[gpu] for gpu in desired.gpus], self._downloader.path(desired.spec.weights)
            try:
                replica.deployment = self._launcher.launch(desired.spec, gpus, str(path), state.config.secret_variables)
            except Exception as error:
                replica.launched_at = now
                return self._on_exit(replica, Exit(False, f"the engine could not be launched: {error}"), now)
        replica.launched_at, replica.has_load_slot = now, self._needs_slot(replica)
        replica.apply(Event.LAUNCHED)

    def _stop(self, replica: Replica) -> bool:
        """Stops the replica's deployment, and returns whether it is gone."""
        if replica.deployment:
            replica.deployment.stop()
            self._follow(replica, None)
            if replica.deployment.is_gone:
                replica.deployment = None
        return replica.deployment is None

    def _follow(self, replica: Replica, instance: Instance | None) -> None:
        """Moves the replica to another instance of its engine."""
        if attendants := self._attendants.pop(replica, None):
            self._closing.add(task := asyncio.create_task(attendants.close()))
            task.add_done_callback(self._closing.discard)
        replica.instance = replica.monitor = replica.load = None
        replica.adapters = AdapterReport()
        if instance:
            spec, endpoint = replica.desired.spec, replica.desired.endpoint
            client = self._launcher.connect(instance.address, endpoint.api_key if endpoint else None)
            names = (spec.source, spec.model) if endpoint else (spec.model,)
            monitor, loader = Monitor(client, names, spec.task, self._timeouts(replica)), AdapterLoader(client)
            self._attendants[replica] = _Attendants(monitor, loader, AnswerCheck(client, spec, self._references))
            replica.monitor, replica.adapters = monitor, loader
            replica.instance = instance

    def _obstacle(self, replica: Replica, now: float) -> str:
        """Returns what keeps a pending replica from starting, apart from a load slot."""
        desired = replica.desired
        if self._downloader.path(desired.spec.weights) is None:
            return self._downloader.progress(desired.spec.weights)
        if not all(gpu in self._state.gpus for gpu in desired.gpus):
            return "its GPU has left the host"
        if not self._has_room(desired):
            return "waiting for the previous engine to leave"
        # An engine that allocates memory while its neighbour measures the GPU would upset the neighbour's start.
        neighbours = (other for gpu in desired.gpus for other in self._state.replicas_on(gpu))
        starting = (it for it in neighbours if it.state in _STARTING and now < it.launched_at + SLOT_S)
        return next((f"waiting for {other.model} to start on the same GPU" for other in starting), "")

    def _has_room(self, desired: DesiredReplica) -> bool:
        running = (replica.desired for replica in self._state.replicas.values() if replica.deployment)
        return desired.fits_beside(other for other in running if other.id != desired.id)

    def _needs_slot(self, replica: Replica) -> bool:
        """Stub and `urls` engines read no weights, and the restart of a crashed engine is too urgent to wait."""
        return not (isinstance(replica.desired.spec.weights.location, str) or replica.backoff.had_served)

    def _grant_load_slots(self, now: float) -> list[str]:
        config, replicas = self._state.config, self._state.replicas.values()
        pending = (
            it for it in replicas if it.state is State.PENDING and self._needs_slot(it) and not self._obstacle(it, now)
        )
        if not (waiting := [Waiting(it.desired.id, it.model, it.is_failing) for it in pending]):
            return []
        running = [it for it in replicas if it.deployment and not it.is_leaving]
        reading = [it for it in running if it.state is State.LOADING and it.has_load_slot]
        held_s = [now - it.launched_at for it in reading if it.deployment and not it.deployment.has_read_weights]
        started = Counter(it.model for it in running)
        return grant_slots(waiting, held_s, started, list(config.models), config.pool.parallel_loads)
