"""Runs the preflight checks: reads each GPU's state, then tests it alone, in pairs and in one all-reduce."""

import asyncio
import contextlib
import os
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from pool.config.schema import Config
from pool.domain.gpu import Gpu, Hop, Vitals
from pool.engines.vllm import command
from pool.node.hardware.host import Host
from pool.node.hardware.simulated import CpuHost, StubHost
from pool.node.preflight.blame import rounds
from pool.node.preflight.evidence import Evidence, Group, Job, Outcome, Readings, Result
from pool.node.preflight.report import Report
from pool.node.preflight.runners import ProcessRunner, Runner, SimulatedRunner
from pool.node.preflight.verdict import ReportBuilder
from pool.store.folder import try_lock

SAMPLE_S = 1.0
MAX_HANGS = 3  # each hang costs a full timeout, so after this many a GPU is tested only with its neighbours
MAX_FUTILE_TRIES = 2  # if the probe has worked on no GPU after this many second tries, the software is at fault

_DOUBTFUL = (Outcome.HUNG, Outcome.CRASHED)

OnProgress = Callable[[str], None]


def runner_for(host: Host, config: Config, log: Path | None) -> Runner:
    if isinstance(host, StubHost):
        return SimulatedRunner(host)
    device_type = "cpu" if isinstance(host, CpuHost) else "cuda"
    return ProcessRunner(command.python_of_engine(config), host, device_type, config, log)


class Preflight:
    def __init__(self, host: Host, runner: Runner, config: Config, evidence: Evidence, on_progress: OnProgress) -> None:
        self._host = host
        self._runner = runner
        self._settings = config.pool
        self._evidence = evidence
        self._on_progress = on_progress
        self._gpus: list[Gpu] = []

    @contextlib.asynccontextmanager
    async def holding(self, gpus: Sequence[Gpu]) -> AsyncIterator[list[Gpu]]:
        """Locks and yields the GPUs that no engine is using. Their state is read before, during and after the block."""
        with contextlib.ExitStack() as locks:
            idle = [gpu for gpu in gpus if _lock(gpu, locks)]
            await self.read(gpus, idle)
            sampling = asyncio.create_task(self._keep_reading(idle))
            try:
                yield idle
            finally:
                sampling.cancel()
            await self._read_again(idle)

    async def read(self, gpus: Sequence[Gpu], idle: Sequence[Gpu] = ()) -> None:
        host, evidence = self._host, self._evidence
        self._gpus = await asyncio.to_thread(host.gpus)
        evidence.gpus_on_bus, evidence.balances_numa = await asyncio.to_thread(host.gpus_on_bus), host.balances_numa()
        for gpu in gpus:
            vitals = await asyncio.to_thread(host.vitals, gpu)
            evidence.readings[gpu.id] = Readings(vitals, vitals, in_use=gpu not in idle)

    async def examine(self, gpus: Sequence[Gpu]) -> None:
        async with self.holding(gpus) as idle:
            await self.together(await self.alone(idle))

    async def alone(self, gpus: Sequence[Gpu]) -> list[Gpu]:
        """Tests each GPU alone, and returns the GPUs that are fit to be tested with others."""
        gpus = self.usable(gpus)
        if Job.COMPUTE in self._settings.skip_checks or not gpus:
            return gpus
        self._on_progress("testing memory and a matrix product")
        await self._run(Job.COMPUTE, [[gpu] for gpu in gpus])
        await self._try_again([gpu for gpu in gpus if self._compute_result(gpu).outcome in _DOUBTFUL])
        return [gpu for gpu in gpus if self._compute_result(gpu).passed]

    async def together(self, gpus: Sequence[Gpu]) -> None:
        """Tests the GPUs in pairs and as one group."""
        gpus = sorted(gpus, key=lambda gpu: gpu.numa_node or 0)  # GPUs on the same socket become neighbours
        if Job.PEER not in self._settings.skip_checks:
            await self._in_pairs(Job.PEER, gpus)
        if Job.COLLECTIVE not in self._settings.skip_checks:
            await self._in_one_group(self.usable(gpus))

    def usable(self, gpus: Sequence[Gpu]) -> list[Gpu]:
        return list(filter(ReportBuilder(self._gpus, self._evidence, self._settings, {}).is_usable, gpus))

    def report(self, quarantined: Mapping[str, str]) -> Report:
        builder = ReportBuilder(self._gpus, self._evidence, self._settings, quarantined)
        return builder.report(simulated=isinstance(self._host, StubHost))

    async def _try_again(self, gpus: list[Gpu]) -> None:
        """Repeats the compute probe on one GPU at a time, since probes that start together can starve each other."""
        for tried, gpu in enumerate(gpus):
            if tried == MAX_FUTILE_TRIES and not any(it.passed for it in self._evidence.results[Job.COMPUTE].values()):
                return
            self._on_progress(f"testing {gpu.id} again, alone, because its probe did not finish")
            await self._run(Job.COMPUTE, [[gpu]])

    def _compute_result(self, gpu: Gpu) -> Result:
        return self._evidence.results[Job.COMPUTE][Group([gpu.id])]

    async def _in_one_group(self, gpus: list[Gpu]) -> None:
        if len(gpus) < 2:
            return
        self._on_progress(f"testing an all-reduce across {len(gpus)} GPUs")
        (result,) = await self._run(Job.COLLECTIVE, [gpus])
        if result.failed and len(gpus) > 2:
            await self._in_pairs(Job.COLLECTIVE, gpus)
            if len(rest := self.usable(gpus)) < len(gpus):
                await self._in_one_group(rest)

    async def _in_pairs(self, job: Job, gpus: list[Gpu]) -> None:
        what = "peer copies" if job is Job.PEER else "all-reduces"
        hangs: Counter[int] = Counter()
        schedule = rounds(range(len(gpus)))
        for number, pairs in enumerate(schedule, 1):
            self._on_progress(f"testing {what}: round {number}/{len(schedule)}")
            pairs = [(a, b) for a, b in pairs if b == a + 1 or max(hangs[a], hangs[b]) < MAX_HANGS]
            results = await self._run(job, [[gpus[a], gpus[b]] for a, b in pairs])
            for pair, result in zip(pairs, results, strict=True):
                hangs.update(pair if result.outcome is Outcome.HUNG else ())

    async def _run(self, job: Job, groups: Iterable[list[Gpu]]) -> list[Result]:
        async def run(gpus: list[Gpu]) -> Result:
            try:
                async with asyncio.timeout(self._runner.deadline_s):
                    result = await self._runner.run(job, gpus)
            except TimeoutError:
                result = Result(Outcome.HUNG, f"it hung, and was killed after {self._runner.deadline_s:g} s")
            self._evidence.results[job][Group(gpu.id for gpu in gpus)] = result
            return result

        return await asyncio.gather(*map(run, groups))

    async def _keep_reading(self, gpus: Sequence[Gpu]) -> None:
        while True:
            await asyncio.sleep(SAMPLE_S)
            await self._read_again(gpus)

    async def _read_again(self, gpus: Sequence[Gpu]) -> None:
        for gpu in gpus:
            readings = self._evidence.readings[gpu.id]
            readings.after = _with_best_speeds(await asyncio.to_thread(self._host.vitals, gpu), readings.after.path)


def _lock(gpu: Gpu, locks: contextlib.ExitStack) -> bool:
    if gpu.device is None or not gpu.device.is_dir():
        return True
    if (lock := try_lock(gpu.device)) is not None:
        locks.callback(os.close, lock)
    return lock is not None


def _with_best_speeds(vitals: Vitals, earlier: Sequence[Hop]) -> Vitals:
    best = {hop.address: hop.gt_per_s or 0 for hop in earlier}
    path = [replace(it, gt_per_s=max(it.gt_per_s or 0, best.get(it.address, 0)) or None) for it in vitals.path]
    return replace(vitals, path=tuple(path))
