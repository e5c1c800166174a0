"""Kills and freezes a pool's processes under load. Only the loss of a router worker may fail a request."""

import asyncio
import contextlib
import itertools
import math
import os
import random
import signal
import statistics
import time
from collections import Counter
from dataclasses import dataclass

import psutil
from rig import Call, Rig, Status, require

from pool.node.child import is_running

CATALOG = '[pool]\nrouter_workers = 2\n[models."a-32b-fp8"]\n[models."b-32b-fp8"]\n'
ENGINE_FAULTS = ("kill engine", "stop engine", "kill replica")
OTHER_FAULTS = ("stop replica", "kill controller", "kill authority", "kill worker")
# The engine of a stopped replica keeps serving while Serve waits for three health checks of 30 s, and 20 s for an exit.
LIMITS_S = dict.fromkeys(ENGINE_FAULTS, 15) | {"stop replica": 110 + 15, "kill controller": 60}
LIMITS_S |= {"kill authority": 5, "kill worker": 5}


@dataclass
class Fault:
    kind: str
    at: float
    gpu: str | None = None
    back_s: float = 0.0

    def met(self, calls: list[Call]) -> list[Call]:
        """Returns the requests that were running on what failed, or were sent to it before it was back."""
        until = self.at + (self.back_s if self.gpu else 0.05)  # dying takes a moment
        is_router = self.kind in ("kill authority", "kill worker")
        running = [call for call in calls if call.started_at <= until and self.at <= call.ended_at]
        return [call for call in running if is_router or (self.gpu and call.replica == self.gpu)]


async def drill(rig: Rig, count: int) -> None:
    """Injects `count` faults that end an engine, and a tenth as many of each other kind."""
    rig.write_catalog(CATALOG)
    kinds = list(itertools.islice(itertools.cycle(ENGINE_FAULTS), count))
    kinds += OTHER_FAULTS * math.ceil(count / 10)
    random.shuffle(kinds)
    async with rig.up(4):
        async with rig.traffic(["a-32b-fp8", "b-32b-fp8"], rate=10) as calls:
            faults = [await _strike(rig, kind) for kind in kinds]
        await rig.until_status(lambda it: not any(each["in_flight"] for each in it["gpus"] + it["models"]))
        disturbed = [call for fault in faults for call in fault.met(calls) if call.answer]
        changed = await _count_changed(rig, disturbed)

    print(f"\n{len(faults)} faults, {len(calls)} requests. No orphan, and no slot held at the end.\n")
    print("| Fault | Times | Back, median | Back, worst | Streams on it | Longest pause | Requests failed |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    failures = Counter(_last_fault(faults, call).kind for call in calls if call.failure)
    for kind in (kind for kind in LIMITS_S if kind in kinds):
        own = [fault for fault in faults if fault.kind == kind]
        times, met = [fault.back_s for fault in own], [call for fault in own for call in fault.met(calls)]
        pauses = [call.longest_pause_s for call in met if call.body.get("stream")]
        print(
            f"| {kind} | {len(own)} | {statistics.median(times):.1f} s | {max(times):.1f} s | {len(pauses)} "
            f"| {max(pauses, default=0):.2f} s | {failures[kind]} |"
        )
    print(f"The longest pause of any stream was {max(call.longest_pause_s for call in calls):.2f} s.")
    print(f"Of {len(disturbed)} disturbed requests that were sent again, {changed} got another text or usage.")
    excused = {id(call) for fault in faults if fault.kind == "kill worker" for call in fault.met(calls)}
    failed = [call for call in calls if call.failure and id(call) not in excused]
    for call in failed:
        fault = _last_fault(faults, call)
        print(f"{call.failure} on {call.replica}, sent {call.started_at - fault.at:+.2f} s from {fault}")
    require(not failed, f"requests failed: {dict(Counter(call.failure for call in failed))}")
    require(not changed, "a continued answer differs from an undisturbed one")
    require(all(fault.back_s <= LIMITS_S[fault.kind] for fault in faults), "a recovery was too slow")


def _last_fault(faults: list[Fault], call: Call) -> Fault:
    """Returns the last fault before the request ended. A long request can meet several."""
    return next((fault for fault in reversed(faults) if fault.at <= call.ended_at), faults[0])


async def _count_changed(rig: Rig, calls: list[Call]) -> int:
    again = [Call(0, call.body | {"service_tier": "flex"}) for call in calls]
    for start in range(0, len(again), 40):
        await asyncio.gather(*map(rig.send, again[start : start + 40]))
    return sum(first.answer != second.answer for first, second in zip(calls, again, strict=True))


async def _strike(rig: Rig, kind: str) -> Fault:
    await asyncio.sleep(random.uniform(0.5, 1.5))
    before = await rig.status()
    gpu = random.choice(before["gpus"])
    pid = {
        "kill engine": gpu["engine_pid"],
        "stop engine": gpu["engine_pid"],
        "kill replica": gpu["replica_pid"],
        "stop replica": gpu["replica_pid"],
        "kill controller": _controller(rig),
        "kill authority": before["router_pid"],
        "kill worker": random.choice(before["router"]["workers"])["pid"],
    }[kind]
    require(pid, f"there is no process to {kind}")
    fault = Fault(kind, time.monotonic(), gpu["id"] if pid in (gpu["engine_pid"], gpu["replica_pid"]) else None)
    os.kill(pid, signal.SIGSTOP if kind.startswith("stop") else signal.SIGKILL)

    await rig.until(lambda: not is_running(pid) and _controller(rig), f"nothing followed {kind}")
    doomed = gpu["engine_pid"] if fault.gpu else None
    after = await rig.until_status(lambda it: it["ready"] and doomed not in _engine_pids(it))
    fault.back_s = time.monotonic() - fault.at
    print(f"{kind}: back after {fault.back_s:.1f} s", flush=True)
    require(_engine_pids(before) - _engine_pids(after) <= {doomed}, f"{kind} replaced another GPU's engine")
    require(rig.engines() == _engine_pids(after), f"{kind} left an orphan")
    return fault


def _engine_pids(status: Status) -> set[int]:
    return {gpu["engine_pid"] for gpu in status["gpus"]}


def _controller(rig: Rig) -> int | None:
    for process in rig.family():
        with contextlib.suppress(psutil.Error):
            if "".join(process.cmdline()).startswith("ray::ServeController"):
                return process.pid
    return None
