"""Upgrades a pool back and forth between two built wheels under load, and then tries wheels that are broken."""

import asyncio
import contextlib
import json
import shutil
import statistics
import subprocess
import sys
import sysconfig
import time
import venv
from collections.abc import AsyncIterator
from pathlib import Path

from rig import Call, Rig, require

from pool.node.child import is_running

ROOT = Path(__file__).parents[2]
MODELS = ["a-32b-fp8", "b-32b-fp8"]
CATALOG = "[pool]\nrouter_workers = 2\n" + "".join(
    f"[models.{it}]\nprice = {{ input = 1, output = 2 }}\n" for it in MODELS
)
LONG_STREAMS, LONG_TOKENS = 6, 3000
_IN_THE_REAL_POOL = 'import os\nif "POOL_PORT" in os.environ:'  # a rehearsal's pool lacks this variable
# Each of these fails at a later step of the upgrade: a file, and what is appended to it.
BREAKS = {
    "its worker cannot be imported": ("router/worker/server.py", "import a_missing_package"),
    "it cannot take over": ("pool/control/upgrade/facts.py", f"{_IN_THE_REAL_POOL} del adopt_replicas"),
    "its Ray driver fails": ("pool/serve/cluster.py", "import sys\nassert 'driver' not in ' '.join(sys.orig_argv)"),
    "its authority fails": ("router/authority/memory.py", f"{_IN_THE_REAL_POOL} del restore"),
}


async def drill(rig: Rig, count: int) -> None:
    good = [_build(rig.folder, version) for version in ("1.0", "2.0")]
    broken = {fault: _build(rig.folder, f"3.{index}", *BREAKS[fault]) for index, fault in enumerate(BREAKS)}
    rig.python = _make_environment(rig.folder / "venv")
    await _install(rig, good[0])
    rig.write_catalog(CATALOG)
    key = json.loads(await rig.run("keys", "create", "customer", "--json"))["key"]
    rig.headers["x-api-key"], times = key, []
    async with rig.up(4):
        engines = rig.engines()
        async with rig.traffic(MODELS, rate=5) as calls, _long_streams(rig) as long_calls:
            for index in range(1, count + 1):
                times.append(await _upgrade(rig, good[index % 2]))
                require(rig.engines() == engines, "an engine's process changed")
            for fault, wheel in broken.items():
                await _fail_to_upgrade(rig, wheel, fault)
                require(rig.engines() == engines, "an engine's process changed")
            await _upgrade(rig, good[(count + 1) % 2])
        await rig.until_status(lambda it: it["ready"] and len(it["router_pids"]) == 3 and not it["problems"])
        await rig.run("usage")  # this has the pool write its ledger
        family = [process.pid for process in rig.family()]
        rig.process.kill()
        await rig.until(lambda: not any(map(is_running, family)), "a process outlived SIGKILL of the pool")
        shutil.rmtree((rig.folder / "state/run").resolve())
    await _audit(rig, calls + long_calls)
    longest = max(call.ended_at - call.started_at for call in long_calls)
    print(
        f"{count} upgrades took {statistics.median(times):.1f} s at the median and {max(times):.1f} s at worst.\n"
        f"None of {len(calls) + len(long_calls):,} requests failed, and each has one exact row in the ledger.\n"
        f"{len(long_calls)} of them were streams of up to {longest:.0f} s. The longest pause of any stream was "
        f"{max(call.longest_pause_s for call in calls + long_calls):.2f} s, and the longest TTFT "
        f"{max(row['ttft_s'] for row in rig.ledger_rows().values()):.2f} s.\n"
        "No engine's process changed, and SIGKILL left no process."
    )


async def _upgrade(rig: Rig, wheel: Path) -> float:
    await _install(rig, wheel)
    before, began_at = await rig.status(), time.monotonic()
    print((await rig.run("upgrade")).splitlines()[-1], flush=True)
    took_s, after = time.monotonic() - began_at, await rig.status()
    serving = {after["router_pid"], *(it["pid"] for it in after["router"]["workers"] if not it["retiring"])}
    require(after["version"] == wheel.name.split("-")[1], f"{wheel.name} does not run: {after['version']}")
    require(len(serving) == 3 and serving.isdisjoint(before["router_pids"]), "the router was not replaced")
    return took_s


async def _fail_to_upgrade(rig: Rig, wheel: Path, fault: str) -> None:
    await _install(rig, wheel)
    before = await rig.status()
    process = await rig.start("upgrade", stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    print(f"A wheel where {fault}: {(await process.communicate())[1].decode()}", flush=True)
    after = await rig.until_status(lambda it: it["ready"])
    serving = [[it["pid"] for it in each["router"]["workers"] if not it["retiring"]] for each in (before, after)]
    require(process.returncode == 1, "the upgrade did not fail")
    require(serving[0] == serving[1], f"the workers changed: {serving}")
    require(all(before[it] == after[it] for it in ("version", "pid")), "the pool changed")
    require(before["router_pid"] == after["router_pid"] or "authority" in fault, "the authority changed")


async def _audit(rig: Rig, calls: list[Call]) -> None:
    failures = [call.failure for call in calls if call.failure]
    require(not failures, f"requests failed: {failures}")
    rows = {name: (row["prompt_tokens"], row["completion_tokens"]) for name, row in rig.ledger_rows().items()}
    told = {call.id: call.answer and call.answer[1:] for call in calls}
    require(rows == told, f"the ledger and the clients differ in {rows.items() ^ told.items()}")
    (total,) = json.loads(await rig.run("usage", "--by", "key", "--json"))["rows"]
    cost = sum(row["cost_nano_usd"] for row in rig.ledger_rows().values())
    require((total["requests"], total["cost_nano_usd"]) == (len(calls), cost), f"the totals count double: {total}")


@contextlib.asynccontextmanager
async def _long_streams(rig: Rig) -> AsyncIterator[list[Call]]:
    calls, done = [], asyncio.Event()

    async def keep_streaming(index: int) -> None:
        await asyncio.sleep(3 * index)
        while not done.is_set():
            body = {"model": MODELS[index % 2], "messages": [{"role": "user", "content": f"{len(calls)} Go on."}]}
            body |= {"max_tokens": LONG_TOKENS, "ignore_eos": True, "stream": True}
            calls.append(call := Call(time.monotonic(), body | {"stream_options": {"include_usage": True}}))
            await rig.send(call)

    async with asyncio.TaskGroup() as tasks:
        for index in range(LONG_STREAMS):
            tasks.create_task(keep_streaming(index))
        yield calls
        done.set()


def _build(folder: Path, version: str, file: str = "pool/__init__.py", appended: str = "") -> Path:
    source = folder / f"source-{version}"
    for package in ("pool", "router"):
        shutil.copytree(ROOT / package, source / package, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("README.md", "models.toml"):
        shutil.copy(ROOT / name, source)
    lines = (ROOT / "pyproject.toml").read_text().splitlines()
    versioned = (f'version = "{version}"' if line.startswith("version = ") else line for line in lines)
    (source / "pyproject.toml").write_text("\n".join(versioned))
    with (source / file).open("a") as module:
        module.write(appended)
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel"], cwd=source, check=True, capture_output=True
    )
    return next(source.glob("dist/*.whl"))


def _make_environment(folder: Path) -> str:
    """Returns the Python of a new environment that borrows this one's packages, so that nothing is downloaded."""
    venv.create(folder, with_pip=True)
    (next(folder.glob("lib/*/site-packages")) / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    return str(folder / "bin/python")


async def _install(rig: Rig, wheel: Path) -> None:
    command = [rig.python, "-m", "pip", "install", "--quiet", "--no-index", "--no-deps", str(wheel)]
    process = await asyncio.create_subprocess_exec(*command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    output, _ = await process.communicate()
    require(process.returncode == 0, f"pip failed: {output.decode()}")
