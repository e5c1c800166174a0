"""Decides whether an engine works.

vLLM's /health answers 200 even while its core hangs, so only output counts as a sign of life. Output is a token that
the router saw, the answer to a probe request, or a change in the engine's own counters.

Silence is also how it looks when an engine compiles a kernel, which takes minutes and starts anew after a kill. So a
silent engine soon leaves the routing, but counts as hung only much later.

An engine can also be alive and answer only errors. So each fault that the router reports is followed by a test request.
"""

import asyncio
import math
from dataclasses import dataclass

from pool.domain.deployment import Health, HealthReport, Served
from pool.engines.vllm.client import EngineClient, NotAnsweringError, SlowError, UnwellError
from router.protocol import ReplicaLoad, Task

CHECK_S = 1.0
SUSPECT_AFTER_S = 10.0  # An engine that is silent for this long while requests wait is probed.
UNROUTED_AFTER_S = 10.0  # A suspect engine that stays silent for this long leaves the routing.
PROBE_AGAIN_S = 15.0  # A probe may get lost, and an engine with no traffic has no other way to show life.
FLOWING_S = 2.0  # An engine with output this recent is working, however long its health check takes.
REPORT_LAG_S = 0.5  # A late report of the router makes old output look newer by up to this much.
TEST_AGAIN_S = 3.0
# A managed engine is restarted once it has failed its test requests, or the requests that other replicas served, for
# this long.
FAILED_TESTS_S, FAILED_REQUESTS_S = 20.0, 60.0


@dataclass(frozen=True)
class HealthTimeouts:
    read_counters_s: float  # Its counters are read after this much silence while requests wait.
    idle_probe_s: float  # An idle engine is probed this often.
    hung_after_s: float  # A suspect engine counts as hung after this time,
    dead_after_s: float  # or once it has refused connections or reported trouble for this long.


def managed_timeouts(hang_timeout_s: float) -> HealthTimeouts:
    return HealthTimeouts(1.5, idle_probe_s=30, hung_after_s=hang_timeout_s, dead_after_s=min(30, hang_timeout_s))


# Someone else's engine may charge for a probe, and may have no counters to show that it is only busy.
EXTERNAL = HealthTimeouts(read_counters_s=SUSPECT_AFTER_S, idle_probe_s=math.inf, hung_after_s=300, dead_after_s=300)


class Monitor(HealthReport):
    def __init__(self, client: EngineClient, names: tuple[str, ...], task: Task, timeouts: HealthTimeouts) -> None:
        super().__init__(Served(names[0]))
        self._client = client
        self._names = names
        self._task = task
        self.timeouts = timeouts
        self._alive_at = self._idle_at = self._probed_at = 0.0
        self._suspect_at = math.inf  # Only output ends a suspicion. A passed health check does not.
        self._checks_fail_since = self._refuses_since = math.inf
        self._progress: list[bytes] | None = None
        self._probe: asyncio.Task[bool] | None = None
        self._checking: asyncio.Task[None] | None = None
        self._check_at = 0.0
        self._test: asyncio.Task[str] | None = None
        self._faults_tested, self._tested_at, self._bad_since = 0, -math.inf, math.inf
        self._stalled_at = -math.inf
        self.stays_bad = False

    def resume(self, report: HealthReport, now: float) -> None:
        """Goes on from an earlier monitor's report."""
        vars(self).update(vars(report))
        self._alive_at = self._idle_at = now

    def watch(self, now: float, load: ReplicaLoad | None) -> None:
        """Starts the next check if it is due. Checks run in the background, so a slow engine delays no other."""
        if self._checking and self._checking.done():
            finished, self._checking = self._checking, None
            finished.result()
        if not self._checking and (now >= self._check_at or self.health is Health.LOADING):
            self._checking, self._check_at = asyncio.create_task(self.check(now, load)), now + CHECK_S

    async def check(self, now: float, load: ReplicaLoad | None) -> None:
        if load and now - load.silent_s > self._alive_at + REPORT_LAG_S and load.silent_s < SUSPECT_AFTER_S:
            self._trust(now - load.silent_s)
        if not (load and load.in_flight):
            self._idle_at = now
        if load:
            self._test_answers(now, load)
        try:
            await self._client.check_health()
            if self.health is Health.LOADING or self.problem:
                self.served = await self._client.served(self._names)
                self.problem, self.is_reachable = "", True
        except Exception as error:  # Whatever an engine sends can only make that engine unready.
            if isinstance(error, SlowError) and self.health is not Health.LOADING and now < self._alive_at + FLOWING_S:
                self.health, self.problem = Health.READY, ""
                return
            self.is_reachable = isinstance(error, UnwellError)
            self.problem = str(error) if isinstance(error, NotAnsweringError) else f"its answer is unreadable: {error}"
            if self.health is not Health.LOADING:
                self._checks_fail_since = min(self._checks_fail_since, now)
                self._refuses_since = math.inf if isinstance(error, SlowError) else min(self._refuses_since, now)
                self._judge(now, at_best=Health.UNRESPONSIVE)
            return
        self._checks_fail_since = self._refuses_since = math.inf
        if self.health is Health.LOADING:
            self._trust(now)
        waited_s, quiet_s = now - max(self._alive_at, self._idle_at), now - self._alive_at
        suspect = self._suspect_at <= now or waited_s >= SUSPECT_AFTER_S or quiet_s >= self.timeouts.idle_probe_s
        silent = waited_s >= self.timeouts.read_counters_s
        # A stalled engine whose requests have moved away is not idle. It must answer a probe before it gets more.
        suspect |= self.stalled and not silent
        before, self._progress = self._progress, await self._client.progress() if suspect or silent else None
        moved = before != self._progress if before and self._progress else None
        self.stalled = moved is False if silent else self.stalled
        if suspect:
            self._look_for_life(now, bool(moved))
        else:
            self.health = Health.READY

    async def close(self) -> None:
        for task in filter(None, (self._probe, self._test, self._checking)):
            task.cancel()
        await self._client.close()

    def _test_answers(self, now: float, load: ReplicaLoad) -> None:
        if self._test and self._test.done():
            self.bad_answer, self._test = self._test.result(), None
        if now - load.silent_s > self._tested_at + CHECK_S:  # it has served a caller since
            self.bad_answer = ""
        self._bad_since = min(self._bad_since, now) if self.bad_answer else math.inf
        if self.stalled or self.health is not Health.READY:
            self._stalled_at = now
        failing_s = min(load.failing_s, now - self._stalled_at)  # Requests that left during a stall do not count.
        self.stays_bad = now >= self._bad_since + FAILED_TESTS_S or failing_s >= FAILED_REQUESTS_S
        is_wanted = self.bad_answer or load.faults != self._faults_tested
        if is_wanted and not self._test and now >= self._tested_at + TEST_AGAIN_S:
            self._test = asyncio.create_task(self._client.find_fault(self.served.name, self._task))
            self._faults_tested, self._tested_at = load.faults, now

    def _look_for_life(self, now: float, counters_moved: bool) -> None:
        if self._probe and self._probe.done():
            answered, self._probe = self._probe.result(), None
            if answered:
                self._trust(now)
                self.health = Health.READY
                return
        if self._probe is None or now >= self._probed_at + PROBE_AGAIN_S:
            if self._probe:
                self._probe.cancel()
            self._probe, self._probed_at = asyncio.create_task(self._client.probe(self.served.name, self._task)), now
        self._suspect_at = now if counters_moved else min(self._suspect_at, now)
        self._judge(now, at_best=Health.READY)

    def _trust(self, alive_at: float) -> None:
        self._alive_at, self._progress, self.stalled = alive_at, None, False
        self._suspect_at = self._checks_fail_since = self._refuses_since = math.inf
        if self._probe:
            self._probe.cancel()
            self._probe = None

    def _judge(self, now: float, at_best: Health) -> None:
        suspect_s = now - min(self._suspect_at, self._checks_fail_since)
        if suspect_s >= self.timeouts.hung_after_s or now - self._refuses_since >= self.timeouts.dead_after_s:
            self.health = Health.HUNG
        else:
            self.health = Health.UNRESPONSIVE if suspect_s >= UNROUTED_AFTER_S else at_best
