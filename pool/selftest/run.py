"""One self-test: which models it covers, what it will send, and the order of its checks."""

import asyncio
import contextlib
import math
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from functools import partial
from itertools import chain, compress

from pool.admin.client import AdminClient
from pool.bench import live
from pool.config.schema import Config
from pool.domain.backend import Backend
from pool.domain.status import ModelStatus, Status
from pool.engines.vllm.client import EngineClient
from pool.errors import PoolError, UsageError, did_you_mean
from pool.node.preflight.report import Level, Report
from pool.selftest import load, pool_checks
from pool.selftest.engine_checks import EngineChecks, Respondent
from pool.selftest.projection import Projection, highest_load
from pool.selftest.results import Check, Results
from pool.selftest.tested_model import TestedModel

SENSORS_S = 2.0
QUIET_S = 30.0
MODELS_AT_ONCE = 8

OnProgress = Callable[[str, str], None]  # It takes a subject, and what there is to say about it.


class SelfTest:
    def __init__(self, admin: AdminClient, names: Sequence[str], seconds: float, on_progress: OnProgress) -> None:
        """Reads the pool, and plans the test. Nothing is sent yet. `names` is empty for all models."""
        self.status, self._setup = admin.status(), admin.selftest_setup()
        self.config = Config.model_validate(self._setup.config)
        self._admin, self._seconds, self._on_progress = admin, seconds, on_progress
        self._said_at = time.monotonic()
        self._turns = asyncio.Semaphore(MODELS_AT_ONCE)
        named = set(map(self._owner_of, names))
        models = [it for it in self.status.models if it.name in (named or self.config.models)]
        self._checks = {model.name: [self._check_replicas(model, model.name in named)] for model in models}
        ready = (model for model in models if model.ready_replicas)
        self._tested = [TestedModel.of(it, self.status, self._setup, self.config, it.name in named) for it in ready]

    def describe_load(self) -> Iterator[str]:
        if self._tested:
            longest = max(model.long_tokens for model in self._tested)
            yield f"Each replica will get about 15 requests, two of them with prompts of up to {longest:,} tokens."
        for model in self._tested:
            if request := model.request:
                answer = f" and {request.output_tokens:,} out" * (model.task == "generate")
                yield (
                    f"{model.name} will get rising load, up to {model.most_users:,} requests at once, "
                    f"of {request.prompt_tokens:,} tokens in{answer}."
                )
        if waves := load.waves([model for model in self._tested if model.request]):
            minutes = math.ceil(len(waves) * load.MOST_RUNS * 1.5 * self._seconds / 60)
            yield f"Each model gets up to {load.MOST_RUNS} runs of {self._seconds:g} s. Allow {minutes} min for all."

    async def run(self, preflight: Report) -> Results:
        checks = [pool_checks.own_parts(self.status), *pool_checks.preflight(preflight, await self._read_status())]
        async with self._watching_sensors() as readings:
            are_sound = await asyncio.gather(*map(self._check_engines, self._tested))
            for wave in load.waves([model for model in compress(self._tested, are_sound) if model.request]):
                # The projections come first, as working them out would hold up the reading of tokens.
                projections = [await self._project(model) for model in wave]
                await asyncio.gather(*map(self._measure, wave, projections))
        checks += await self._sensors_after(readings), *chain(*self._checks.values())
        return Results.of(checks, simulated=self.status.backend == Backend.STUB)

    def _check_replicas(self, model: ModelStatus, is_named: bool) -> Check:
        if reason := self._setup.unservable.get(model.name):
            return pool_checks.unservable(model.name, reason, self.config)
        return pool_checks.replicas(model, self.status, is_named)

    def _say(self, subject: str, text: str) -> None:
        self._said_at = time.monotonic()
        self._on_progress(subject, text)

    async def _check_engines(self, model: TestedModel) -> bool:
        """Returns whether no check failed."""
        replicas = [Respondent(EngineClient(it.address), it.served.name, it) for it in model.engines]
        replicas = replicas or [Respondent(EngineClient(self.status.url, self._setup.key), model.name)]
        checks = []
        try:
            async with self._turns:
                async for check in EngineChecks(model, replicas, self.config, self.status).run():
                    self._say(check.name, check.result)
                    checks.append(check)
        finally:
            await asyncio.gather(*(replica.client.close() for replica in replicas))
        is_sound = all(check.result is not Level.FAILED for check in checks)
        if model.request and not is_sound:
            checks.append(Check(f"{model.name}: throughput", Level.NOT_RUN, "an earlier check failed"))
        self._checks[model.name] += checks
        return is_sound

    async def _project(self, model: TestedModel) -> Projection | None:
        self._say(model.name, "working out what `pool plan` projects")
        return await asyncio.to_thread(highest_load, model, self.config)

    async def _measure(self, model: TestedModel, projection: Projection | None) -> None:
        target = live.Target(self.status.url, model.name, self._setup.key, model.task == "generate", path=model.path)
        say = partial(self._say, model.name)
        self._checks[model.name] += await load.measure(model, projection, target, self._seconds, say)

    @contextlib.asynccontextmanager
    async def _watching_sensors(self) -> AsyncIterator[list[Status]]:
        async def watch() -> None:
            while True:
                await asyncio.sleep(SENSORS_S)
                if time.monotonic() > self._said_at + self._seconds + QUIET_S:
                    self._say("", "Still waiting for an engine, which may be compiling a kernel. See `pool status`.")
                with contextlib.suppress(PoolError):  # The last reading shows whether the pool has stopped.
                    readings.append(await self._read_status())

        readings, watching = [self.status], asyncio.create_task(watch())
        try:
            yield readings
        finally:
            watching.cancel()

    async def _sensors_after(self, readings: list[Status]) -> Check:
        try:
            return pool_checks.sensors([*readings, await self._read_status()])
        except PoolError as error:
            return Check("pool at the end", Level.FAILED, f"it did not last through the test: {error}")

    async def _read_status(self) -> Status:
        return await asyncio.to_thread(self._admin.status)

    def _owner_of(self, name: str) -> str:
        if name not in (owners := self.config.owners):
            raise UsageError(
                f"The pool has no model {name[:200]!r}.{did_you_mean(name[:200], owners)} See `pool status`."
            )
        return owners[name]
