"""A whole control plane over the fakes, which a test drives as an operator would."""

import asyncio
import contextlib
import tomllib
from pathlib import Path

from pool.admin.judging.pool import Parts, judge
from pool.admin.status import judge_models, model_status
from pool.config.schema import Config
from pool.control.operations.messages import Phase
from pool.control.plane import ControlPlane, Environment
from pool.control.resolver import catalog_of
from pool.control.startup import initial_state
from pool.control.waiting import until
from pool.domain.backend import Backend
from pool.domain.descriptions import describe_gpu
from pool.domain.host_budget import HostBudget
from pool.node.hardware.simulated import Plant
from pool.store.folder import StateFolder
from pool.telemetry.journal import Journal
from pool.telemetry.traffic import Traffic
from router.protocol import Outcome, Record
from tests.control.fakes import FakeDisk, FakeHost, FakeLauncher, FakeRouter, now

NOWHERE = Path("/nowhere")


def catalog(pool="", **models):
    return f"[pool]\n{pool}\n" + "".join(f"[models.{name}]\n{settings}\n" for name, settings in models.items())


async def eventually(condition, timeout_s=600):
    assert await until(condition, timeout_s), "it never happened"


class VirtualPool:
    """The disk, the host and models.toml (`toml`) outlast a restart. The engines and the router do not."""

    def __init__(self, toml, gpus, *plants, backend=Backend.STUB):
        self.toml, self.backend, self.budget = toml, backend, HostBudget()
        self.host, self.disk = FakeHost(gpus, list(map(Plant.parse, plants))), FakeDisk()
        self.launcher, self.plane, self._gpus = FakeLauncher(), None, gpus

    async def start(self, wait=True):
        self.host.count, self.launcher.running, self.router = self._gpus, [], FakeRouter(self.launcher)
        self.state = initial_state(self._read(), self.disk.load(), self.host)
        outside = self.host, self.launcher, self.router, StateFolder(NOWHERE), self.disk.save, self._read
        self.plane = ControlPlane(
            self.state, Environment(*outside, lambda _: self.budget, now, None), Traffic(), Journal()
        )
        await self.plane.start(lambda text: None)
        if wait:
            await self.until_ready()
        return self

    async def kill(self):
        """Stops everything at once, with no chance to save."""
        await asyncio.gather(self.plane.supervisor.stop(), self.plane.stop())

    async def restart(self, wait=True):
        await self.kill()
        await self.start(wait)

    async def until_ready(self):
        await eventually(lambda: self.state.is_ready)
        await self.plane.sync_router()

    async def begin(self, request, until):
        """Returns an operation that is under way, once its progress has said this."""
        operation = self.plane.submit(request)
        await eventually(lambda: until in said(operation) or operation.ended.is_set())
        assert not operation.ended.is_set(), said(operation)
        return operation

    async def run(self, request):
        return await ended(self.plane.submit(request))

    async def do(self, request):
        operation = await self.run(request)
        assert operation.phase is Phase.SUCCEEDED, said(operation)
        return operation

    async def refused(self, request):
        """Returns the progress and the error of an operation that must fail."""
        operation = await self.run(request)
        assert operation.phase is Phase.FAILED, said(operation)
        return said(operation)

    @contextlib.contextmanager
    def serving_throughout(self, *names):
        self.router.watched = set(names)
        yield
        self.router.watched = set()
        assert (self.router.unserved, self.router.cut) == (set(), [])

    def call(self, model, outcome=Outcome.COMPLETED, **fields):
        """Records a request, as the router would report it."""
        replica = "gpu" if outcome is Outcome.COMPLETED else None
        self.plane.traffic.count([Record("id", outcome, model, replica, **fields)], 0, now())

    def gpus(self):
        """Returns each GPU's model if it is ready, and its state if not."""
        states = {gpu.id: describe_gpu(self.state, gpu)[0] for gpu in self.state.gpus.values()}
        return [
            "+".join(self.state.models_on(gpu)) if state == "ready" else str(state) for gpu, state in states.items()
        ]

    def details(self):
        return [describe_gpu(self.state, gpu)[1] for gpu in self.state.gpus.values()]

    def pids(self):
        replicas = (next(iter(self.state.replicas_on(gpu)), None) for gpu in self.state.gpus)
        return [replica and replica.instance and replica.instance.engine_pid for replica in replicas]

    def urls(self):
        return [(it.desired.endpoint.url, it.is_ready) for it in self.state.replicas.values() if it.desired.endpoint]

    def model(self, name):
        return model_status(self.state, next(it for it in judge_models(self.plane, now()) if it.spec.name == name), 60)

    def verdict(self, parts=None):
        return judge(self.plane, judge_models(self.plane, now()), parts or Parts(), now())

    def _read(self):
        return catalog_of(Config.model_validate(tomllib.loads(self.toml)), self.backend, NOWHERE / "models.toml", {})


async def ended(operation):
    await operation.ended.wait()
    return operation


def said(operation):
    lines = [f"{line.subject}: {line.text}" for line in operation.progress]
    return "\n".join([*lines, operation.result.message if operation.result else str(operation.error or "")])
