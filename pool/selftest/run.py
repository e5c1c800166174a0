"""One self-test: which models it covers, what it will send, and the order of its checks."""

import asyncio
import contextlib
import math
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from functools import partial

from pool.admin.client import AdminClient
from pool.bench import live
from pool.config.schema import Config
from pool.domain.backend import Backend
from pool.domain.status import Status
from pool.engines.vllm.client import EngineClient
from pool.errors import PoolError, UsageError, did_you_mean
from pool.node.preflight.report import Level, Report
from pool.selftest import load, pool_checks
from pool.selftest.engine_checks import EngineChecks, Replica
from pool.selftest.projection import highest_load
from pool.selftest.results import Check, Results
from pool.selftest.subject import Subject

SENSORS_S = 2.0
MODELS_AT_ONCE = 8

OnProgress = Callable[[str, str], None]  # It takes a subject, and what there is to say about it.


class SelfTest:
    def __init__(self, admin: AdminClient, names: Sequence[str], seconds: float, on_progress: OnProgress) -> None:
        """Reads the pool, and plans the test. Nothing is sent yet. `names` is empty for all models."""
        self.status, self._setup = admin.status(), admin.selftest_setup()
        self.config = Config.model_validate(self._setup.config)
        self._admin, self._seconds, self._say = admin, seconds, on_progress
        self._turns = asyncio.Semaphore(MODELS_AT_ONCE)
        named = set(map(self._owner_of, names))
        self._models = [it for it in self.status.models if it.name in (named or self.config.models)]
        ready = (model for model in self._models if model.ready_replicas)
        self._subjects = [Subject.of(it, self.status, self._setup, self.config, it.name in named) for it in ready]

    def describe_load(self) -> Iterator[str]:
        if self._subjects:
            longest = max(subject.long_tokens for subject in self._subjects)
            yield f"Each replica will get about 15 requests, two of them with prompts of up to {longest:,} tokens."
        for subject in self._subjects:
            if request := subject.request:
                answer = f" and {request.output_tokens:,} out" * (subject.task == "generate")
                yield (
                    f"{subject.name} will get rising load, up to {subject.most_users:,} requests at once, "
                    f"of {request.prompt_tokens:,} tokens in{answer}."
                )
        if waves := load.waves([subject for subject in self._subjects if subject.request]):
            minutes = math.ceil(len(waves) * load.MOST_RUNS * 1.5 * self._seconds / 60)
            yield f"Each model gets up to {load.MOST_RUNS} runs of {self._seconds:g} s. All take up to {minutes} min."

    async def run(self, preflight: Report) -> Results:
        checks = [pool_checks.own_parts(self.status), *pool_checks.preflight(preflight, await self._read_status())]
        by_model = {model.name: [pool_checks.replicas(model, self.status, self._setup)] for model in self._models}
        async with self._watching_sensors() as readings:
            sound = []
            for subject, own in zip(
                self._subjects, await asyncio.gather(*map(self._check_engines, self._subjects)), strict=True
            ):
                by_model[subject.name] += own
                if subject.request and Level.FAILED in (check.result for check in own):
                    by_model[subject.name].append(Check(f"{subject.name}: throughput", Level.NOT_RUN, "a check failed"))
                elif subject.request:
                    sound.append(subject)
            for wave in load.waves(sound):
                for subject, own in zip(wave, await self._measure(wave), strict=True):
                    by_model[subject.name] += own
        checks.append(await self._sensors_after(readings))
        return Results.of(checks + [it for own in by_model.values() for it in own], self.status.backend == Backend.STUB)

    async def _measure(self, wave: list[Subject]) -> list[list[Check]]:
        """The projections come first, as working them out would hold up the reading of tokens."""
        runs = []
        for subject in wave:
            self._say(subject.name, "working out what `pool plan` projects")
            projection = await asyncio.to_thread(highest_load, subject, self.config)
            target = live.Target(
                self.status.url, subject.name, self._setup.key, subject.task == "generate", path=subject.path
            )
            runs.append(
                partial(load.measure, subject, projection, target, self._seconds, partial(self._say, subject.name))
            )
        return await asyncio.gather(*(run() for run in runs))

    @contextlib.asynccontextmanager
    async def _watching_sensors(self) -> AsyncIterator[list[Status]]:
        async def watch() -> None:
            while True:
                await asyncio.sleep(SENSORS_S)
                with contextlib.suppress(PoolError):  # The last reading shows whether the pool has stopped.
                    readings.append(await self._read_status())

        readings, watching = [self.status], asyncio.create_task(watch())
        try:
            yield readings
        finally:
            watching.cancel()

    async def _check_engines(self, subject: Subject) -> list[Check]:
        replicas = [Replica(EngineClient(it.address), it.served.name, it) for it in subject.engines]
        replicas = replicas or [Replica(EngineClient(self.status.url, self._setup.key), subject.name)]
        checks = []
        try:
            async with self._turns:
                async for check in EngineChecks(subject, replicas, self.config, self.status).run():
                    self._say(check.name, check.result)
                    checks.append(check)
        finally:
            await asyncio.gather(*(replica.client.close() for replica in replicas))
        return checks

    async def _sensors_after(self, readings: list[Status]) -> Check:
        try:
            return pool_checks.sensors([*readings, await self._read_status()])
        except PoolError as error:
            return Check("sensors", Level.FAILED, f"the pool did not last through the test: {error}")

    async def _read_status(self) -> Status:
        return await asyncio.to_thread(self._admin.status)

    def _owner_of(self, name: str) -> str:
        if name not in (owners := self.config.owners):
            raise UsageError(
                f"The pool has no model {name[:200]!r}.{did_you_mean(name[:200], owners)} See `pool status`."
            )
        return owners[name]
