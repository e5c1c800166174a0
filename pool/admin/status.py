"""Builds the status of a running pool."""

import asyncio
import contextlib
import os

from pool.admin.judging.cures import CapacityCures
from pool.admin.judging.models import ModelJudge
from pool.admin.judging.pool import Parts, judge
from pool.admin.view import View
from pool.admin.view_builder import view_of
from pool.control.main import RunningPool
from pool.control.plane import ControlPlane
from pool.control.snapshot import model_specs, with_replicas
from pool.domain.adapter import catalog_name
from pool.domain.descriptions import describe_gpu, describe_replica, model_warnings
from pool.domain.gpu import Gpu
from pool.domain.pool_state import PoolState
from pool.domain.replica import Replica
from pool.domain.status import GpuState, GpuStatus, ModelStatus, Recent, ReplicaStatus, Status, UrlStatus
from pool.telemetry.traffic import SPAN_S, WINDOW_S, p99, share
from router.protocol import Circuit

REFRESH_S = 2.0
UNANSWERED = "The router did not answer the control plane, so requests may be waiting for it too"


class StatusReporter:
    def __init__(self, pool: RunningPool) -> None:
        self._pool, self._state = pool, pool.state
        self._started_at = pool.clock()

    async def fresh_status(self) -> Status:
        """Syncs with the router first, so `ready` means that it can serve, and every finished request is counted."""
        if self._pool.stopping.is_set():  # The router may have left already.
            return self.status()
        return self.status(*await self._pool.plane.confirm_ready())

    async def view(self, only_model: str | None = None, wait: bool = False) -> View:
        """With `wait`, it first waits for a refresh period. A stop ends that wait, so a watcher never misses it."""
        if wait:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._pool.stopping.wait(), REFRESH_S)
        return view_of(self._pool.plane, await self.fresh_status(), self._pool.clock() - self._started_at, only_model)

    def status(self, ready: bool = False, router_has_answered: bool = True) -> Status:
        pool, state, now = self._pool, self._state, self._pool.clock()
        judges, window_s = judge_models(pool.plane, now), min(now - self._started_at, WINDOW_S - SPAN_S + now % SPAN_S)
        own = [it.recent for it in judges if not state.config.models[it.spec.base or it.spec.name].urls]
        tokens_per_s = sum(it.output_tokens + it.batch_output_tokens for it in own) / window_s
        bmc, keys, replicas = pool.sensors.bmc, pool.key_watcher.keys, state.replicas.values()
        is_mute = state.has_served and not router_has_answered  # Before that, it may still be starting.
        parts = Parts(
            pool.stopping.is_set(),
            pool.router.outage or (UNANSWERED if is_mute else ""),
            pool.router.last_restart,
            pool.problems,
            bmc.problem if bmc else "",
        )
        return Status(
            ready=ready and not (parts.is_stopping or pool.router.problem),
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
            models=[model_status(state, it, window_s) for it in judges],
            keys=None if keys is None else len(keys),
            problems=list(parts.problems),
            power_w=pool.sensors.power_w(now),
            tokens_per_joule=share(tokens_per_s, pool.sensors.mean_power_w(now) or 0),
            machine=bmc.machine if bmc else None,
            bmc_problem=parts.bmc_problem,
            replicas=[_replica_status(state, it) for it in replicas],
            router_pids=pool.router.pids,
            router=pool.router.status(),
            version=pool.release.version,
            batches=pool.batches.status,
            verdict=judge(pool.plane, judges, parts, now),
        )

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


def judge_models(plane: ControlPlane, now: float) -> list[ModelJudge]:
    capacity = CapacityCures(plane, now)
    return [ModelJudge(plane, spec, capacity, now) for spec in with_replicas(model_specs(plane.state))]


def model_status(state: PoolState, judged: ModelJudge, window_s: float) -> ModelStatus:
    spec, load, total, recent = judged.spec, judged.load, judged.traffic.total(), judged.recent
    base = state.config.models[state.config.base_of(spec.name)]
    return ModelStatus(
        name=spec.name,
        task=spec.task,
        aliases=spec.aliases,
        ttft_target_s=spec.sla.ttft_s,
        tokens_per_s=spec.sla.tokens_per_s,
        ready_replicas=judged.ready_replicas,
        in_flight=load.in_flight,
        admitted=total.admitted + load.in_flight,
        refused=total.refused,
        flex=total.flex + load.flex_in_flight,
        ttft_p99_s=p99(recent.ttfts),
        ttft_p99_all_s=p99(recent.ttfts + recent.flex_ttfts),
        ttft_estimated_share=share(recent.estimated, recent.timed) or 0,
        waiting=load.waiting,
        pace_dropped=judged.pace_dropped,
        tools=spec.tools,
        detail=judged.detail,
        on_demand=judged.on_demand,
        priced=spec.price is not None,
        late=total.late,
        conversations=load.conversations,
        base=spec.base or None,
        gpus_per_replica=base.gpus_per_replica,
        gpu_share=base.gpu_share,
        warnings=model_warnings(state, spec.name),
        batch_lines=load.lines,
        verdict=judged.verdict,
        recent=Recent(
            *judged.sla_verdict,
            requests=recent.refused + recent.admitted,
            refused_share=share(recent.refused, recent.refused + recent.admitted),
            flex_share=share(recent.flex, recent.admitted),
            on_pace_share=share(recent.paced - recent.off_pace, recent.paced),
            cached_share=share(recent.cached_tokens, recent.prompt_tokens),
            output_tokens_per_s=round(recent.output_tokens / window_s, 1),
            late=recent.late,
        ),
    )


def _replica_status(state: PoolState, replica: Replica) -> ReplicaStatus:
    desired = replica.desired
    return ReplicaStatus(
        id=desired.id,
        model=replica.model,
        gpus=desired.gpus,
        state=replica.state,
        engine_pid=replica.instance.engine_pid if replica.instance else None,
        conversations=replica.conversations,
        label=desired.label,
        circuit=replica.circuit,
        faults=replica.load.faults if replica.load else 0,
        gpu_share=desired.spec.share,
        adapters=tuple(sorted(state.config.models.keys() & map(catalog_name, replica.adapters.loaded))),
        log=desired.log_name if desired.gpus else "",
        vllm_version=replica.vllm_version,
        in_flight=replica.in_flight,
        detail=describe_replica(replica),
    )
