"""Stand-ins for everything outside the control plane: the host, the launcher with its engines, the router, the disk."""

import asyncio
import itertools
from collections import Counter

import msgspec

from pool.control.snapshot import with_replicas
from pool.domain.answers import Answers
from pool.domain.deployment import Deployment, Exit, Instance, Served
from pool.domain.gpu import Errors
from pool.engines.vllm.client import NotAnsweringError
from pool.node.hardware.simulated import StubHost
from pool.store.desired_state import VERSION, StoredState
from pool.store.versioned import SaveError
from router.protocol import ModelLoad, ReplicaLoad

START_S, LOAD_S, ADAPTER_S, STOP_S = 1, 4, 1, 1


def now():
    return asyncio.get_running_loop().time()


def gpu_id(index):
    return f"GPU-57ab{index:012x}"


class FakeHost(StubHost):
    """`order` lists the indices of the attached GPUs, for a test that attaches, detaches or renumbers them."""

    def __init__(self, count, plants=()):
        super().__init__(count, plants)
        self.order, self.errors = None, {}

    def gpus(self):
        return super().gpus() if self.order is None else [StubHost(16).gpus()[index] for index in self.order]

    def vitals(self, gpu):
        vitals = super().vitals(gpu)
        return type(vitals)(vitals.path, self.errors.get(gpu.id, Errors(0, 0)), vitals.used_bytes, vitals.iommu)


class FakeDeployment(Deployment):
    """Behaves as under Ray Serve: an engine that exits is started again until the deployment is stopped."""

    def __init__(self, launcher, spec, gpus):
        super().__init__()
        self.spec, self.gpus, self.launched_at = spec, [gpu.id for gpu in gpus], now()
        self.answers, self.bad_answer, self.adapters = False, "", {}
        self._launcher, self._is_stopped = launcher, False
        self._timer = self._after(START_S, self._start)

    def end(self, was_killed=True, error_lines=""):
        if self.instance and not self._is_stopped:
            self.instance, self.answers, self.has_read_weights = None, False, False
            self.exit = Exit(was_killed, error_lines)
            self._timer.cancel()
            self._timer = self._after(START_S, self._start)

    def kill(self):
        self.end(was_killed=False, error_lines="error: the engine hung")

    def stop(self):
        if not self._is_stopped:
            self._is_stopped, self.answers = True, False
            self._timer.cancel()
            self._after(STOP_S, self._leave)

    def _leave(self):
        super().stop()
        self._launcher.running = [other for other in self._launcher.running if other is not self]

    def _start(self):
        pid, self.bad_answer, self.adapters = next(self._launcher.pids), "", {}
        self.instance = Instance(f"engine-{pid}", f"/{pid}.sock", engine_pid=pid)
        self._timer = self._after(LOAD_S, self._finish_loading)

    def _finish_loading(self):
        match self._launcher.fault(self):
            case "fails":
                self.end(was_killed=False, error_lines="ValueError: no kernel")
            case "hangs":
                pass
            case fault:
                self.answers = self.has_read_weights = True
                if fault:
                    self._timer = self._after(5, self.end, fault == "is killed", "Segmentation fault")

    def _after(self, delay_s, call, *args):
        return asyncio.get_running_loop().call_later(delay_s, call, *args)


class FakeLauncher:
    """`fault(deployment)` gives "fails", "hangs", "crashes", "is killed" or None for each start of an engine."""

    def __init__(self):
        self.fault = lambda deployment: None
        self.answer_s, self.answers_of = 0, lambda deployment: Answers()
        self.adapter_fault = lambda deployment, name: ""
        self.launched, self.running, self.double_bookings = [], [], []
        self.down_urls, self.pids = set(), itertools.count(1)

    def launch(self, spec, gpus, weights_path, secrets):
        deployment = FakeDeployment(self, spec, gpus)
        taken = {gpu: sum(it.spec.share for it in self.running if gpu in it.gpus) for gpu in deployment.gpus}
        self.double_bookings += [gpu for gpu, share in taken.items() if round(share + spec.share, 6) > 1]
        self.launched.append(deployment)
        self.running.append(deployment)
        return deployment

    def connect(self, address, api_key):
        return FakeClient(self, address)

    def on(self, index):
        return next(deployment for deployment in self.running if gpu_id(index) in deployment.gpus)

    def answers(self, address):
        if address.startswith("http"):
            return address not in self.down_urls
        return any(it.answers and it.instance.address == address for it in self.running)


class FakeClient:
    def __init__(self, launcher, address):
        self._launcher, self._address = launcher, address

    async def check_health(self):
        if not self._launcher.answers(self._address):
            raise NotAnsweringError("connection refused")

    async def served(self, names):
        return Served(names[0])

    async def answers(self, model, task):
        await asyncio.sleep(self._launcher.answer_s)
        return self._launcher.answers_of(self._engine)

    async def probe(self, model, task):
        return True

    async def find_fault(self, model, task):
        return next(it.bad_answer for it in self._launcher.running if it.instance.address == self._address)

    async def load_adapter(self, name, path):
        await asyncio.sleep(ADAPTER_S)
        if not (engine := self._engine):
            return "connection refused"
        if not (fault := self._launcher.adapter_fault(engine, name)):
            engine.adapters[name] = path
        return fault

    async def unload_adapter(self, name):
        if self._engine:
            del self._engine.adapters[name]

    @property
    def _engine(self):
        return next((it for it in self._launcher.running if it.answers and it.instance.address == self._address), None)

    async def progress(self):
        return None

    async def close(self):
        pass


class FakeRouter:
    """Notes each name in `watched` that could not be served, and each request that lost its replica."""

    def __init__(self, launcher):
        self.models, self.replicas = (), {}
        self.in_flight = Counter()  # By the replica's label, which is its GPU's id.
        self.loads = {}  # By the instance's id, in place of the load of a sound replica.
        self.model_loads = {}
        self.watched, self.unserved, self.cut = set(), set(), []
        self._launcher = launcher

    def route(self, models):
        before, self.models = self.replicas, models
        self.replicas = {replica.id: replica for model in models for replica in model.replicas}
        self.cut += [
            it.label for it in before.values() if it.id not in self.replicas and self.in_flight.pop(it.label, 0)
        ]
        self.unserved |= {name for name in self.watched if not self.serves(name)}

    def serves(self, name):
        models = (model for model in with_replicas(self.models) if name in (model.name, *model.aliases))
        replicas = (it for model in models for it in model.replicas)
        return any(it.routable and self._launcher.answers(it.address) for it in replicas)

    def listed(self):
        return [model.name for model in self.models if model.listed]

    def replica_load(self, instance_id, now):
        if instance_id in self.loads:
            return self.loads[instance_id]
        replica = self.replicas.get(instance_id)
        silent_s = 0 if replica and self._launcher.answers(replica.address) else 1000
        return replica and ReplicaLoad(self.in_flight[replica.label], silent_s, routable=replica.routable)

    def model_load(self, name):
        return self.model_loads.get(name, ModelLoad())

    async def sync(self):
        await asyncio.sleep(0)
        return True


class FakeDisk:
    """Holds target.json. `fails()` is asked at each save."""

    def __init__(self):
        self.fails = lambda: False
        self._json = msgspec.json.encode(StoredState(VERSION, ()))

    async def save(self, stored):
        await asyncio.sleep(0.01)
        if self.fails():
            raise SaveError("Cannot write target.json: No space left on device.")
        self._json = msgspec.json.encode(stored)

    def load(self):
        return msgspec.json.decode(self._json, type=StoredState)

    def committed(self):
        return msgspec.structs.replace(self.load(), pending=None)
