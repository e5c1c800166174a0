"""Builds the status and the dashboard's view of a running pool. Only `fresh_status` waits for anything."""

import os
import shlex
from collections import defaultdict
from collections.abc import Iterator

from pool.admin.view import History, Notice, View
from pool.control.main import RunningPool
from pool.control.plane import ControlPlane
from pool.control.snapshot import model_specs, with_replicas
from pool.domain.adapter import catalog_name
from pool.domain.descriptions import describe_gpu, describe_replica, model_warnings
from pool.domain.gpu import Gpu
from pool.domain.pool_state import PoolState
from pool.domain.status import GpuState, GpuStatus, ModelStatus, Recent, ReplicaStatus, Status, UrlStatus
from pool.node.preflight.report import Level, Report
from pool.scheduling.layout import Layout, Need
from pool.scheduling.moves import to_minimum
from pool.scheduling.placement import describe_gap
from pool.telemetry.sla_status import judge
from pool.telemetry.traffic import SPAN_S, WINDOW_S, Span, p99, share
from router.protocol import Circuit, ModelSpec

LEAST_SPANS = 12


class StatusReporter:
    def __init__(self, pool: RunningPool) -> None:
        self._pool, self._state = pool, pool.state
        self._started_at = pool.clock()

    async def fresh_status(self) -> Status:
        """Syncs with the router first, so `ready` means that it can serve, and every finished request is counted."""
        return self.status(await self._pool.plane.confirm_ready())

    def status(self, ready: bool = False) -> Status:
        pool, state, now = self._pool, self._state, self._pool.clock()
        specs = with_replicas(model_specs(state))
        models = [model_status(pool.plane, spec, now, now - self._started_at) for spec in specs]
        own = pool.recorder.traffic.recent((it.name for it in models if not state.config.models[it.name].urls), now)
        tokens_per_s = (own.output_tokens + own.batch_output_tokens) / _window_s(now, now - self._started_at)
        bmc, keys, replicas = pool.sensors.bmc, pool.key_watcher.keys, state.replicas.values()
        return Status(
            ready=ready and not (pool.stopping.is_set() or pool.router.problem),
            backend=state.desired.catalog.backend,
            url=pool.ports.api_url,
            ops_url=pool.ports.ops_url,
            pid=os.getpid(),
            router_pid=pool.router.authority.pid,
            lost_records=pool.recorder.traffic.lost_records,
            gpus=[self._gpu_status(index, gpu, now) for index, gpu in enumerate(state.gpus.values())],
            urls=[
                UrlStatus(
                    it.desired.endpoint.url,
                    it.model,
                    it.is_ready and it.circuit is not Circuit.OPEN,
                    describe_replica(it),
                    it.conversations,
                    it.circuit,
                )
                for it in replicas
                if it.desired.endpoint
            ],
            models=models,
            keys=None if keys is None else len(keys),
            problems=pool.problems,
            power_w=pool.sensors.power_w(now),
            tokens_per_joule=share(tokens_per_s, pool.sensors.mean_power_w(now) or 0),
            machine=bmc.machine if bmc else None,
            bmc_problem=bmc.problem if bmc else "",
            replicas=[
                ReplicaStatus(
                    it.desired.id,
                    it.model,
                    it.desired.gpus,
                    it.state,
                    it.instance.engine_pid if it.instance else None,
                    it.conversations,
                    it.desired.label,
                    it.circuit,
                    it.load.faults if it.load else 0,
                    it.desired.spec.share,
                    tuple(sorted(state.config.models.keys() & map(catalog_name, it.adapters.loaded))),
                    it.desired.log_name if it.desired.gpus else "",
                    it.vllm_version,
                )
                for it in replicas
            ],
            router_pids=pool.router.pids,
            router=pool.router.status(),
            version=pool.release.version,
            batches=pool.batches.status,
        )

    def view(self) -> View:
        status, recorder, now = self.status(self._state.is_ready), self._pool.recorder, self._pool.clock()
        # The charts leave out the time before the pool started, but show at least LEAST_SPANS intervals.
        spans = max(int((now - self._started_at) // SPAN_S), LEAST_SPANS)
        used = [model.name for model in status.models if model.admitted or model.refused or model.late]
        histories = {name: _history(recorder.traffic.models[name].history(now)[-spans:]) for name in used}
        findings = list(_findings(report)) if (report := self._pool.plane.context.checks.report) else []
        subjects: defaultdict[tuple[Level, str], list[str]] = defaultdict(list)
        for subject, level, text in findings:
            if level is not Level.PASSED:
                subjects[level, text].append(subject)
        notices = [Notice(", ".join(dict.fromkeys(each)), *finding) for finding, each in subjects.items()]
        notices.sort(key=lambda notice: -list(Level).index(notice.level))
        passed = sum(level is Level.PASSED for _, level, _ in findings)
        return View(status, SPAN_S, histories, notices, passed, list(reversed(recorder.journal.events)))

    def _gpu_status(self, index: int, gpu: Gpu, now: float) -> GpuStatus:
        state = self._state
        replicas, models, (word, detail) = state.replicas_on(gpu.id), state.models_on(gpu.id), describe_gpu(state, gpu)
        instance, model = replicas[0].instance if replicas else None, next(iter(models), None)
        group = next((it.gpus for it in state.occupants(gpu.id)[:1] if len(it.gpus) > 1), ())
        return GpuStatus(
            index=index,
            id=gpu.id,
            pci_address=gpu.pci_address,
            model=model,
            state=GpuState.DRAINING if model and self._pool.stopping.is_set() else word,
            detail=detail,
            engine_pid=instance.engine_pid if instance else None,
            replica_pid=instance.replica_pid if instance else None,
            in_flight=sum(replica.in_flight for replica in replicas),
            warnings=self._state.warnings.get(gpu.id, ()),
            name=gpu.name,
            numa_node=gpu.numa_node,
            memory_bytes=gpu.memory_bytes,
            sensors=self._pool.sensors.of(gpu.id, now),
            conversations=sum(replica.conversations for replica in replicas),
            models=tuple(models),
            group=tuple(position for position, each in enumerate(state.gpus) if each in group),
        )


def model_status(plane: ControlPlane, spec: ModelSpec, now: float, uptime_s: float) -> ModelStatus:
    state, traffic, load = plane.state, plane.traffic.models[spec.name], plane.environment.router.model_load(spec.name)
    total, recent, on_demand = traffic.total(), traffic.recent(now), state.loads_on_demand(spec.name)
    base = state.config.models[state.config.base_of(spec.name)]
    ready_replicas = sum(replica.routable and not replica.calibrate for replica in spec.replicas)
    detail = (state.paused | state.desired.catalog.unservable).get(spec.name, spec.unavailable_reason)
    if ready_replicas:
        detail = ""
    elif spec.base and (adapter := state.desired.catalog.adapters.get(spec.name)):
        downloader = plane.context.downloader
        detail = state.adapter_failure(adapter) or (
            detail if downloader.path(adapter) else downloader.progress(adapter)
        )
    elif not spec.placed and (problems := state.budget_problems_for(spec.name)):
        detail += f"; beside the running KV tiers there is no room for its own. {problems[0].rstrip('.')}"
    elif not spec.placed and state.started and spec.name in state.desired.shortfalls():
        detail += _ways_to_a_replica(state, spec.name)
    return ModelStatus(
        name=spec.name,
        task=spec.task,
        aliases=spec.aliases,
        ttft_target_s=spec.sla.ttft_s,
        tokens_per_s=spec.sla.tokens_per_s,
        ready_replicas=ready_replicas,
        in_flight=load.in_flight,
        admitted=total.admitted + load.in_flight,
        refused=total.refused,
        flex=total.flex + load.flex_in_flight,
        ttft_p99_s=p99(recent.ttfts),
        ttft_p99_all_s=p99(recent.ttfts + recent.flex_ttfts),
        ttft_estimated_share=share(recent.estimated, recent.timed) or 0,
        waiting=load.waiting,
        pace_dropped=plane.environment.router.model_load(spec.base or spec.name).pace_dropped,
        tools=spec.tools,
        detail=detail,
        on_demand=on_demand,
        priced=spec.price is not None,
        late=total.late,
        conversations=load.conversations,
        base=spec.base or None,
        gpus_per_replica=base.gpus_per_replica,
        gpu_share=base.gpu_share,
        warnings=model_warnings(state, spec.name),
        batch_lines=load.lines,
        recent=Recent(
            *judge(recent, spec, detail, on_demand),
            requests=recent.refused + recent.admitted,
            refused_share=share(recent.refused, recent.refused + recent.admitted),
            flex_share=share(recent.flex, recent.admitted),
            on_pace_share=share(recent.paced - recent.off_pace, recent.paced),
            cached_share=share(recent.cached_tokens, recent.prompt_tokens),
            output_tokens_per_s=round(recent.output_tokens / _window_s(now, uptime_s), 1),
            late=recent.late,
        ),
    )


def _window_s(now: float, uptime_s: float) -> float:
    return min(uptime_s, WINDOW_S - SPAN_S + now % SPAN_S)


def _ways_to_a_replica(state: PoolState, name: str) -> str:
    layout, need, ways = Layout.of(state), Need.of(name, state.config.models[name]), ""
    if need.gpus > 1 and not any(layout.choices(need)):
        ways += f"; it needs {describe_gap(layout, need)}"
    if move := to_minimum(state, name):
        if move.old:
            ways += f"; {' and '.join(move.donors)} can spare some: `pool move {move.gpu} {shlex.quote(name)}`"
        else:
            ways += f"; there is room for it: `pool add-gpu {move.gpu} --model {shlex.quote(name)}`"
    return ways


def _history(spans: list[Span]) -> History:
    return History(
        [p99(it.ttfts) for it in spans],
        [p99(it.ttfts + it.flex_ttfts) if it.flex_ttfts else None for it in spans],
        [share(it.refused, it.refused + it.admitted) for it in spans],
        [share(it.flex, it.admitted) for it in spans],
        [it.output_tokens / SPAN_S for it in spans],
        [share(it.cached_tokens, it.prompt_tokens) for it in spans],
    )


def _findings(report: Report) -> Iterator[tuple[str, Level, str]]:
    groups = [("Host", report.host), ("Fabric", report.fabric), *((f"#{it.index}", it.findings) for it in report.gpus)]
    return ((subject, each.result, f"{each.check}: {each}") for subject, findings in groups for each in findings)
