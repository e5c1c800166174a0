"""The fleet as an operator sees it."""

import os
import time
from collections import defaultdict
from collections.abc import Iterator

from pool.admin.view import History, Notice, View
from pool.control.health import Health
from pool.control.ports import Ports
from pool.control.router_process import RouterProcess
from pool.control.state import Fleet
from pool.domain.status import GpuState, GpuStatus, ModelStatus, Recent, Status, UrlStatus
from pool.node.preflight.report import Level, Report
from pool.telemetry.recorder import Recorder
from pool.telemetry.sensors import Readings
from pool.telemetry.sla_status import judge
from pool.telemetry.traffic import SPAN_S, WINDOW_S, Span, p99, share
from router.protocol import ModelSpec, Snapshot

LEAST_SPANS = 12


class Overview:
    def __init__(self, fleet: Fleet, router: RouterProcess, telemetry: Recorder, ports: Ports) -> None:
        self.readings = Readings(fleet)
        self._fleet = fleet
        self._router = router
        self._telemetry = telemetry
        self._ports = ports
        self._started_at = time.monotonic()

    def status(self, snapshot: Snapshot, ready: bool, stopping: bool, problems: list[str]) -> Status:
        models, keys = [self._model(spec) for spec in snapshot.models], snapshot.access.keys
        on_cards = sum(it.recent.output_tokens_per_s for it in models if it.name in self._fleet.catalog.managed)
        bmc, mean_power_w = self.readings.bmc, self.readings.mean_power_w
        return Status(
            ready=ready and not stopping,
            backend=self._fleet.lineup.backend,
            url=self._ports.api_url,
            ops_url=self._ports.ops_url,
            pid=os.getpid(),
            router_pid=self._router.pid,
            lost_records=self._telemetry.traffic.lost_records,
            gpus=list(self.gpus(stopping)),
            urls=list(self.urls()),
            models=models,
            keys=None if keys is None else len(keys),
            problems=problems,
            power_w=self.readings.power_w,
            tokens_per_joule=share(on_cards, mean_power_w or 0),
            machine=bmc.machine if bmc else None,
            bmc_problem=bmc.problem if bmc else "",
        )

    def view(self, status: Status, preflight: Report | None) -> View:
        traffic, now = self._telemetry.traffic.models, time.monotonic()
        spans = max(int((now - self._started_at) // SPAN_S), LEAST_SPANS)  # a young pool's few fill the charts
        histories = {
            it.name: _history(traffic[it.name].history(now)[-spans:])
            for it in status.models
            if it.admitted or it.refused
        }
        findings = list(_findings(preflight)) if preflight else []
        subjects: defaultdict[tuple[Level, str], list[str]] = defaultdict(list)
        for subject, level, text in findings:
            if level is not Level.PASSED:
                subjects[level, text].append(subject)
        notices = [Notice(", ".join(dict.fromkeys(each)), *finding) for finding, each in subjects.items()]
        notices.sort(key=lambda notice: -list(Level).index(notice.level))
        passed = sum(level is Level.PASSED for _, level, _ in findings)
        return View(status, SPAN_S, histories, notices, passed, list(reversed(self._telemetry.journal.events)))

    def gpus(self, stopping: bool = False) -> Iterator[GpuStatus]:
        for index, card in enumerate(self._fleet.cards.values()):
            instance = card.deployment.instance if card.deployment else None
            yield GpuStatus(
                index=index,
                id=card.gpu.id,
                pci_address=card.gpu.pci_address,
                model=card.model,
                state=GpuState.DRAINING if stopping and card.model else card.state,
                detail=card.detail,
                engine_pid=instance.engine_pid if instance else None,
                replica_pid=instance.replica_pid if instance else None,
                in_flight=card.in_flight,
                warnings=card.warnings,
                name=card.gpu.name,
                numa_node=card.gpu.numa_node,
                memory_bytes=card.gpu.memory_bytes,
                sensors=self.readings.of(card.gpu.id),
            )

    def urls(self) -> Iterator[UrlStatus]:
        for each in self._fleet.externals:
            silent = "" if each.monitor.health in (Health.READY, Health.LOADING) else "it sends no tokens"
            yield UrlStatus(
                each.url, each.model, each.is_ready, "draining" if each.draining else each.monitor.problem or silent
            )

    def _model(self, spec: ModelSpec) -> ModelStatus:
        traffic, load, now = (
            self._telemetry.traffic.models[spec.name],
            self._router.model_load(spec.name),
            time.monotonic(),
        )
        total, recent = traffic.total(), traffic.recent(now)
        ready_replicas = sum(replica.routable and not replica.calibrate for replica in spec.replicas)
        causes = self._fleet.on_hold | self._fleet.lineup.refusals
        detail, on_demand = causes.get(spec.name, spec.unavailable_reason), self._fleet.is_on_call(spec.name)
        if ready_replicas:
            detail = ""
        elif not spec.placed and (problems := self._fleet.lack_of_room_for(spec.name)):
            detail += f"; beside the running KV tiers there is no room for its own. {problems[0].rstrip('.')}"
        verdict, why = judge(recent, spec, detail, on_demand)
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
            pace_dropped=load.pace_dropped,
            tools=spec.tools,
            detail=detail,
            on_demand=on_demand,
            priced=spec.price is not None,
            recent=Recent(
                verdict,
                why,
                requests=recent.refused + recent.admitted,
                refused_share=share(recent.refused, recent.refused + recent.admitted),
                flex_share=share(recent.flex, recent.admitted),
                on_pace_share=share(recent.paced - recent.off_pace, recent.paced),
                cached_share=share(recent.cached_tokens, recent.prompt_tokens),
                output_tokens_per_s=round(
                    recent.output_tokens / min(now - self._started_at, WINDOW_S - SPAN_S + now % SPAN_S), 1
                ),
            ),
        )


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
