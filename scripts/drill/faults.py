"""Kills and freezes a pool's processes under load, and holds each failed request against the fault that caused it."""

import asyncio
import contextlib
import itertools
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

CATALOG = '[models."a-32b-fp8"]\n[models."b-32b-fp8"]\n'
LIMITS_S = {"kill engine": 15, "stop engine": 15, "kill replica": 15, "kill controller": 60, "kill router": 5}


@dataclass
class Fault:
    kind: str
    at: float
    gpu: str | None = None
    back_s: float = 0.0
    victims: int = 0

    def explains(self, call: Call) -> bool:
        in_flight = call.started_at <= self.at + 0.05 and self.at <= call.ended_at  # dying takes a moment
        if self.kind == "kill router":
            return in_flight
        return in_flight and call.failure == "engine_failed" and self.gpu is not None and call.replica == self.gpu


async def drill(rig: Rig, count: int) -> None:
    rig.write_catalog(CATALOG)
    kinds = list(itertools.islice(itertools.cycle(LIMITS_S), count))
    random.shuffle(kinds)
    async with rig.up(4):
        async with rig.traffic(["a-32b-fp8", "b-32b-fp8"], rate=10) as calls:
            faults = [await _strike(rig, kind) for kind in kinds]
        await rig.until_status(lambda it: not any(each["in_flight"] for each in it["gpus"] + it["models"]))

    unexplained = []
    for call in (call for call in calls if call.failure):
        if fault := next((fault for fault in faults if fault.explains(call)), None):
            fault.victims += 1
        else:
            unexplained.append(call)
    print(f"\n{len(faults)} faults, {len(calls)} requests. No orphan, and no slot held at the end.\n")
    print("| Fault | Times | Back, median | Back, worst | Requests failed |\n|---|--:|--:|--:|--:|")
    for kind in (kind for kind in LIMITS_S if kind in kinds):
        own = [fault for fault in faults if fault.kind == kind]
        times, victims = [fault.back_s for fault in own], sum(fault.victims for fault in own)
        print(f"| {kind} | {len(own)} | {statistics.median(times):.1f} s | {max(times):.1f} s | {victims} |")
    for call in unexplained:
        fault = max((each for each in faults if each.at <= call.ended_at), key=lambda each: each.at, default=faults[0])
        print(f"{call.failure} on {call.replica}, sent {call.started_at - fault.at:+.2f} s from {fault}")
    require(not unexplained, f"others' requests failed: {dict(Counter(call.failure for call in unexplained))}")
    require(all(fault.back_s <= LIMITS_S[fault.kind] for fault in faults), "a recovery was too slow")


async def _strike(rig: Rig, kind: str) -> Fault:
    await asyncio.sleep(random.uniform(0.5, 1.5))
    before = await rig.status()
    gpu = random.choice(before["gpus"])
    pid = {
        "kill engine": gpu["engine_pid"],
        "stop engine": gpu["engine_pid"],
        "kill replica": gpu["replica_pid"],
        "kill controller": _controller(rig),
        "kill router": before["router_pid"],
    }[kind]
    require(pid, f"there is no process to {kind}")
    fault = Fault(kind, time.monotonic(), gpu["id"] if pid in (gpu["engine_pid"], gpu["replica_pid"]) else None)
    os.kill(pid, signal.SIGSTOP if kind == "stop engine" else signal.SIGKILL)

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
