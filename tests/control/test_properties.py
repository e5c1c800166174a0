"""Random sequences of commands, cancels, failed saves, crashes and restarts, and what must hold after all of them.

Each sequence follows from its seed. SEQUENCES sets how many are run: `SEQUENCES=5000 scripts/test -k properties`.
"""

import asyncio
import logging
import os
import random

import pytest

from pool.control.operations.messages import AddGpu, Apply, Check, Move, Phase, RemoveGpu, Restart
from pool.control.operations.queue import OperationQueue
from pool.control.waiting import until
from pool.domain.gpu import Errors
from pool.errors import PoolError
from pool.store.desired_state import StoredState
from router.protocol import Outcome
from tests.control.fakes import gpu_id
from tests.control.harness import VirtualPool, catalog
from tests.virtual_time import VirtualTimeLoop

SEQUENCES = int(os.environ.get("SEQUENCES", "100"))
BATCH = 50
RARE = (317, 892)  # A restart on a shared GPU that fails midway, and a stand-in for a model that is still loading.
EVENTS = 14


class Sequence:
    KINDS = ["command"] * 6 + ["cancel"] * 2 + ["disk", "crash", "engines", "call", "busy", "ecc", "restart"]

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.pool = VirtualPool(self.any_catalog(), self.random.randint(2, 5))
        self.operations = []

    def any_catalog(self):
        pick = self.random.choice
        models = {
            "a": pick(["", "max_gpus = 2", 'vllm_args = ["--new"]', "min_gpus = 2"]),
            "b": pick(["max_gpus = 1", 'max_gpus = 1\nvllm_args = ["--new"]', 'urls = ["http://b"]']),
            "c": "min_gpus = 0\nmax_gpus = 1",
            "u": pick(['urls = ["http://1"]', 'urls = ["http://2"]', 'urls = ["http://1", "http://2"]']),
        }
        return catalog("idle_s = 20", **{name: it for name, it in models.items() if name == "a" or pick([1, 1, 0])})

    def any_request(self):
        pick = self.random.choice
        gpu, model = str(self.random.randrange(5)), pick("aabc")
        options = {"force": pick([True, False, False]), "drain_s": pick([0, 10]), "deadline_s": pick([4, 60, 60, 60])}
        kinds = [AddGpu(), AddGpu(gpu=gpu), RemoveGpu(gpu=gpu), Move(gpu=gpu, model=model), Restart(gpu=gpu)]
        return pick([*kinds, Restart(model=model), Apply(), Apply(), Check()]).model_copy(update=options)

    async def any_event(self):
        pool, pick, chance = self.pool, self.random.choice, self.random.random
        match pick(self.KINDS):
            case "command":
                if isinstance(request := self.any_request(), Apply):
                    pool.toml = self.any_catalog()
                pool.plane.submit(request)
            case "cancel" if running := [it for it in pool.plane.queue.operations.values() if not it.ended.is_set()]:
                pool.plane.queue.cancel(pick(running))
            case "disk":
                rate = pick([0, 0.3, 1])
                pool.disk.fails = lambda: chance() < rate
            case "crash" if pool.launcher.running:
                pick(pool.launcher.running).end(was_killed=chance() < 0.5)
            case "engines":
                faults = [None] * pick([1, 4]) + [pick([None, "fails", "crashes", "hangs"])]
                pool.launcher.fault = lambda engine: pick(faults)
            case "call":
                pool.call("c", Outcome.UNAVAILABLE)
            case "busy":
                pool.router.in_flight[gpu_id(self.random.randrange(5))] ^= 1
            case "ecc" if chance() < 0.5:
                pool.host.errors[gpu_id(self.random.randrange(1, 5))] = Errors(0, 1)
            case "restart":
                await self.restart()

    async def restart(self):
        self.operations += self.pool.plane.queue.operations.values()
        try:
            await self.pool.restart(wait=False)
        except PoolError as error:
            assert "No GPU can be used" in str(error)
            raise StopAsyncIteration from None

    async def start(self):
        await self.pool.start(wait=False)

    async def run(self):
        await self.start()
        try:
            for _ in range(EVENTS):
                await self.any_event()
                await asyncio.sleep(self.random.choice([0, 1, 3, 8]))
                self.require_no_gpu_given_twice()
            await self.settle()
            self.require_convergence()
        except StopAsyncIteration:
            pass
        finally:
            await self.pool.kill()
        assert all(operation.ended.is_set() for operation in self.operations)

    async def settle(self):
        """Ends all faults, and waits until every operation has ended and nothing more is to be done."""
        pool, state = self.pool, self.pool.state
        pool.disk.fails, pool.launcher.fault = lambda: False, lambda engine: None
        pool.router.in_flight.clear()
        for engine in pool.launcher.running:
            if not engine.answers:
                engine.end()  # A load that hangs has no time limit, so someone must end it.

        def is_settled():
            return pool.plane.queue.is_idle and state.is_ready and not pool.plane.supervisor.problems

        await asyncio.sleep(6)
        assert await until(is_settled, 1500), (pool.gpus(), pool.details(), pool.plane.supervisor.problems)
        self.operations += pool.plane.queue.operations.values()

    def require_no_gpu_given_twice(self):
        stored = self.pool.disk.load()
        for replicas in (self.pool.state.desired.replicas, stored.replicas, (stored.pending or stored).replicas):
            assert all(it.fits_beside([other for other in replicas if other is not it]) for it in replicas)
        assert not self.pool.launcher.double_bookings

    def require_convergence(self):
        pool, stored = self.pool, self.pool.disk.load()
        running = sorted((engine.gpus, engine.spec.model) for engine in pool.launcher.running)
        assert (running, stored.pending) == (sorted((list(it.gpus), it.model) for it in stored.replicas), None)
        assert all(pool.state.desired.catalog.is_current(engine.spec) for engine in pool.launcher.running)
        assert not {gpu for it in stored.replicas for gpu in it.gpus} & {*stored.removed, *stored.quarantined}
        assert sorted(pool.urls()) == sorted((url, True) for it in pool.state.config.models.values() for url in it.urls)


class CarefulSequence(Sequence):
    """No command uses --force and no engine fails, so model `a` must be served from start to end."""

    KINDS = ["command"] * 6 + ["cancel"] * 3 + ["disk", "call", "busy"]

    def any_request(self):
        return super().any_request().model_copy(update={"force": False})

    async def start(self):
        await self.pool.start(wait=True)  # An operation protects only the models that are served when it begins.
        self.pool.router.watched = {"a"}

    def require_convergence(self):
        super().require_convergence()
        assert not self.pool.router.unserved


class WideCatalog:
    """Adds groups, shared GPUs and adapters to a sequence, and changes models from one kind to another."""

    def any_catalog(self):
        pick = self.random.choice
        models = {
            "a": pick(["", "gpus_per_replica = 2", "gpus_per_replica = 2\nmax_gpus = 2", "gpu_share = 0.5"]),
            "b": pick(["gpu_share = 0.5", "gpu_share = 0.3\nmax_gpus = 1", "max_gpus = 1", 'base = "a"']),
            "c": "min_gpus = 0\n" + pick(["gpus_per_replica = 2\nmax_gpus = 2", "gpu_share = 0.4\nmax_gpus = 1"]),
            "x": pick(['base = "a"', 'base = "a"\nrevision = "v2"']),
        }
        return catalog("idle_s = 20", **{name: it for name, it in models.items() if name == "a" or pick([1, 1, 0])})

    def require_convergence(self):
        super().require_convergence()
        for engine in self.pool.launcher.running:
            assert {
                it.engine_name for it in self.pool.state.desired.adapters_for(engine.spec)
            } <= engine.adapters.keys()


class WideSequence(WideCatalog, Sequence):
    pass


class CarefulWideSequence(WideCatalog, CarefulSequence):
    pass


def kind_of(seed):
    return [[CarefulSequence, CarefulWideSequence], [Sequence, WideSequence]][bool(seed % 5)][seed % 2]


@pytest.fixture
def changed_by_failures(monkeypatch):
    """Collects the operations that did not succeed, and yet changed the committed state on the disk."""
    changed, run = [], OperationQueue._run

    async def watch(queue, operation, work):
        async def note_start(transaction):
            # The two differ only if an earlier save failed, in which case any later save may catch up.
            before.extend([disk.committed(), StoredState.of(transaction.state.desired)])
            return await work(transaction)

        disk, before = queue._context.writer._save.__self__, []
        try:
            await run(queue, operation, note_start)
        finally:
            if before and operation.phase is not Phase.SUCCEEDED:
                quarantined = set(queue._context.state.desired.quarantined)
                *old, new = (apart_from(quarantined, stored) for stored in (*before, disk.committed()))
                changed.extend([(operation.name, old, new)] if new not in old else [])
                changed.extend(before[1].quarantined.keys() - quarantined)

    monkeypatch.setattr(OperationQueue, "_run", watch)
    return changed


def apart_from(quarantined, stored):
    """A quarantine is a fact that no rollback undoes, and a simulated GPU that was quarantined stays plugged in."""
    replicas = [it for it in (*stored.replicas, *stored.reserved) if quarantined.isdisjoint(it.gpus)]
    plugged = {gpu_id(index) for index in range(*stored.stub_gpus or (0,))} - quarantined
    return replicas, stored.removed, stored.no_preempt, plugged


@pytest.mark.parametrize("seeds", [*(range(it, it + BATCH) for it in range(0, SEQUENCES, BATCH)), RARE], ids=str)
def test_properties_hold_over_random_sequences(seeds, changed_by_failures, caplog):
    for seed in seeds:
        with asyncio.Runner(loop_factory=lambda: VirtualTimeLoop(resolution_s=1)) as runner:
            try:
                runner.run(kind_of(seed)(seed).run())
                assert not changed_by_failures
                assert not [record.exc_info for record in caplog.records if record.exc_info]
                assert not [
                    record for record in caplog.records if record.name == "asyncio" and record.levelno >= logging.ERROR
                ]
            except AssertionError as error:
                error.add_note(f"The seed was {seed}.")
                raise
        caplog.clear()
