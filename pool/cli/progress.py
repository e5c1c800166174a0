"""What `pool up` prints: preflight, the placement, each engine's progress, and the address with a request to try."""

import json
import shlex
from collections.abc import Iterator
from typing import Any

from pool.admin.status import StatusReporter
from pool.cli.output import Narrator, say, say_table
from pool.cli.running import gpus_by_warning
from pool.control.main import RunningPool
from pool.domain.backend import Backend
from pool.domain.catalog import Catalog
from pool.domain.descriptions import describe_replica
from pool.domain.desired import DesiredReplica, DesiredState
from pool.domain.replica import State
from pool.domain.status import GpuStatus, Status
from pool.domain.weights import Download
from pool.node.preflight.report import Level, Report
from pool.node.weights import hub
from pool.scheduling.placement import describe_shortfall
from pool.sizing.fit import gigabytes

_EXAMPLES: dict[str, tuple[str, dict[str, Any]]] = {
    "generate": ("chat/completions", {"messages": [{"role": "user", "content": "Hello!"}]}),
    "embed": ("embeddings", {"input": "Hello!"}),
    "rerank": ("rerank", {"query": "fruit", "documents": ["a chair", "an apple"]}),
}


class StartProgress:
    def __init__(self, pool: RunningPool, reporter: StatusReporter) -> None:
        self._pool, self._state, self._reporter = pool, pool.state, reporter
        self._narrator = Narrator()
        self._announced = pool.state.started  # After an upgrade, the address is known.

    def on_preflight(self, text: str) -> None:
        self._narrator.tell("preflight", text)

    def on_started(self, report: Report | None) -> None:
        gpus, desired = self._reporter.status().gpus, self._state.desired
        if report:
            rows = [(it.index, it.id, it.name, it.use or f"({it.state})", _weights_on(desired, it.id)) for it in gpus]
            say_table(("#", "GPU", "TYPE", "MODEL", "WEIGHTS"), rows)
        for note in [*(_preflight_notes(gpus, report) if report else ()), *_placement_notes(desired)]:
            say(note)

    async def step(self, now: float) -> None:
        """Prints what has changed, and announces the pool's address once every first start has had a result."""
        if self._pool.stopping.is_set():
            return
        # A surge replica on a shared GPU has the same title as the replica that it covers, so only the later one shows.
        for replica in {it.desired.title: it for it in self._state.replicas.values()}.values():
            if text := describe_replica(replica) or ("ready" if replica.is_ready else ""):
                is_down = replica.desired.endpoint and replica.state in (State.LOADING, State.UNRESPONSIVE)
                self._narrator.tell(replica.desired.title, f"down: {text}" if is_down else text)
        if self._announced or not (self._state.started and self._state.serving()):
            return
        if all(map(self._has_result, self._state.desired.replicas)) and await self._pool.plane.sync_router():
            self._announced = True
            _announce(await self._reporter.fresh_status())

    def _has_result(self, desired: DesiredReplica) -> bool:
        replica, downloader = self._state.live(desired), self._pool.plane.context.downloader
        if replica and desired.endpoint:
            return replica.has_been_checked
        if replica and replica.is_ready:
            return all(
                self._state.adapter_failure(it) or downloader.failure(it)
                for it in self._state.missing_adapters(replica)
            )
        return bool(replica and (replica.is_failing or downloader.failure(desired.spec.weights)))


def unservable_lines(catalog: Catalog) -> list[str]:
    return [f"{name} is not served: {reason}." for name, reason in catalog.unservable.items()]


def _weights_on(desired: DesiredState, gpu: str) -> str | None:
    total = sum(replica.spec.weights.shape.weight_bytes / len(replica.gpus) for replica in desired.on_gpu(gpu))
    return gigabytes(total) if total else None


def _preflight_notes(gpus: list[GpuStatus], report: Report) -> Iterator[str]:
    yield from (f"Warning: {each}." for each in (*report.host, *report.fabric) if each.result is Level.WARNING)
    yield from (f"Warning for {names}: {warning}." for warning, names in gpus_by_warning(gpus).items())
    yield from (f"{gpu.id} is {gpu.state}: {gpu.detail}." for gpu in gpus if gpu.detail and not gpu.model)


def _placement_notes(desired: DesiredState) -> Iterator[str]:
    catalog, counts, shortfalls = desired.catalog, desired.gpu_counts(), desired.shortfalls()
    yield from unservable_lines(catalog)
    yield from catalog.warnings()
    if on_call := [name for name in catalog.config.on_demand if name not in catalog.unservable and not counts[name]]:
        yield f"Loaded when called: {', '.join(on_call)}."
    models = catalog.config.models
    if waiting := [name for name in shortfalls if not counts[name] and models[name].gpus_per_replica == 1]:
        yield f"Waiting for a GPU: {', '.join(waiting)}. `pool add-gpu` adds one."
    yield from (describe_shortfall(name, models[name], counts[name]) for name in shortfalls if name not in waiting)
    locations = {replica.model: replica.spec.weights.location for replica in desired.managed}
    locations |= {it.name: it.location for replica in desired.managed for it in desired.adapters_for(replica.spec)}
    if sizes := [f"{name} ({gigabytes(it.total_bytes)})" for name, it in locations.items() if isinstance(it, Download)]:
        cache, free = hub.free_space()
        yield f"To download into {cache}, which has {gigabytes(free)} free: {', '.join(sizes)}."


def _announce(status: Status) -> None:
    serving = [model for model in status.models if model.ready_replicas]
    say(f"\n{'Ready' if status.ready else 'Partly ready (see `pool status`)'} at {status.url}/v1")
    say(f"The dashboard is at {status.ops_url}")
    if status.backend == Backend.STUB and status.gpus:
        say("The GPUs are simulated and the engines are stubs: answers are made up.")
    for warning in status.model_warnings:
        say(warning)
    if serving:
        example = next((model for model in serving if model.task == "generate"), serving[0])
        path, fields = _EXAMPLES[example.task]
        body = json.dumps({"model": example.name, **fields}, ensure_ascii=False)
        say(f"Models: {', '.join(model.name for model in serving)}. Try:\n")
        key = "" if status.keys is None else ' -H "authorization: Bearer $KEY"'
        say(f"  curl {status.url}/v1/{path}{key} -H 'content-type: application/json' -d {shlex.quote(body)}\n")
