"""Planned changes under load, growth to 30 GPUs, and a pool that is killed in the middle of a change."""

import asyncio
import contextlib
import random
import time
from collections import Counter

import psutil
from rig import Call, Rig, require

A, B = "a-32b-fp8", "b-32b-fp8"
CATALOG = f'[models."{A}"]\n[models."{B}"]\n'
IDLE_S = 60


async def under_load(rig: Rig) -> None:
    rig.write_catalog(CATALOG)
    async with rig.up(4), rig.traffic([A, B], rate=10) as calls:
        await _change(rig, {4}, "add-gpu", "--model", A)
        await _change(rig, {0}, "move", "0", B)
        await _change(rig, {1}, "restart", "1")
        await _change(rig, {2, 4}, "restart", "--model", A)
        rig.write_catalog(CATALOG + 'vllm = "/opt/new/bin/vllm"\n')
        await _change(rig, {0, 1, 3}, "apply")
        await _change(rig, {2}, "remove-gpu", "2")
        await _change(rig, {4}, "restart", "--model", A)  # Its only replica, so the free GPU runs a surge replica.
    _none_failed(calls)


async def grow(rig: Rig) -> None:
    rig.write_catalog(CATALOG)
    async with rig.up(4):
        async with rig.traffic([A, B], rate=10) as calls:
            for index in range(4, 30):
                await _change(rig, {index}, "add-gpu")
        _none_failed(calls)
        await asyncio.sleep(10)
        engines = rig.engines()
        require(len(engines) == 30, f"{len(engines)} engines run")
        plane = [each for each in rig.family() if each.pid not in engines]
        before_s = _cpu_s(plane)
        await asyncio.sleep(IDLE_S)
        cores = (_cpu_s(plane) - before_s) / IDLE_S
        megabytes = sum(each.memory_full_info().pss for each in plane if each.is_running()) / 1e6
    print(f"Without the engines: {megabytes:,.0f} MB (PSS), {megabytes / 30:.0f} MB a GPU, {cores:.2f} cores idle.")
    require(megabytes / 30 < 150 and cores < 1, "the control plane is too heavy")


async def interrupted(rig: Rig, count: int) -> None:
    """Each start is the check of the kill before it."""
    rig.write_catalog(CATALOG)
    for turn in range(count + 1):
        async with rig.up(4):
            async with rig.traffic([A, B], rate=10) as calls:
                await asyncio.sleep(2)
            _none_failed(calls)
            if turn < count:
                gpu = random.choice([gpu for gpu in (await rig.status())["gpus"] if gpu["model"]])
                other = random.choice([["move", gpu["id"], A if gpu["model"] == B else B], ["remove-gpu", gpu["id"]]])
                quiet = dict.fromkeys(("stdout", "stderr"), asyncio.subprocess.DEVNULL)
                commands = [await rig.start(*args, **quiet) for args in (["add-gpu"], other)]
                await asyncio.sleep(delay_s := random.uniform(1, 12))
                rig.process.kill()
                statuses = [await each.wait() for each in commands]
                print(f"Killed {delay_s:.1f} s into add-gpu and {other[0]}, which exited with {statuses}.", flush=True)


async def _change(rig: Rig, touched: set[int], *args: str) -> None:
    before, started_at = await rig.status(), time.monotonic()
    await rig.run(*args)
    after = await rig.status()
    pids = [{gpu["index"]: gpu["engine_pid"] for gpu in status["gpus"]} for status in (before, after)]
    changed = {index for index, pid in pids[1].items() if pids[0].get(index) != pid}
    require(changed == touched, f"`pool {' '.join(args)}` changed the engines of {changed}, not of {touched}")
    print(f"pool {' '.join(args)}: {time.monotonic() - started_at:.1f} s", flush=True)


def _none_failed(calls: list[Call]) -> None:
    failures = Counter(call.failure for call in calls if call.failure)
    print(f"{len(calls)} requests, {failures.total()} failed or refused.")
    require(calls and not failures, f"requests failed: {dict(failures)}")


def _cpu_s(processes: list[psutil.Process]) -> float:
    total = 0.0
    for process in processes:
        with contextlib.suppress(psutil.Error):
            total += sum(process.cpu_times()[:2])
    return total
