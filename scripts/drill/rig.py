"""A stub pool in a folder of its own, and steady traffic against it."""

import asyncio
import contextlib
import json
import os
import random
import sqlite3
import sys
import time
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import aiohttp
import psutil

from pool.interpreter import python_module
from pool.node.child import is_running

Status = dict[str, Any]


class DrillError(Exception):
    pass


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise DrillError(otherwise)


@dataclass
class Call:
    started_at: float
    body: dict[str, Any]
    ended_at: float = 0.0
    id: str | None = None
    replica: str | None = None
    failure: str | None = None  # the error's code, or "cut" where none came
    answer: tuple[str, int, int] | None = None  # the text, and the prompt and output tokens
    longest_pause_s: float = 0.0  # between two events of a stream


class Rig:
    def __init__(self, folder: Path) -> None:
        self.folder, self.python = folder, sys.executable
        self.headers: dict[str, str] = {}
        self._env = {key: value for key, value in os.environ.items() if not key.startswith("POOL_")}
        self._env |= {"POOL_STATE_DIR": str(folder / "state"), "POOL_PORT": "0", "POOL_OPS_PORT": "0"}

    def write_catalog(self, text: str) -> None:
        (self.folder / "models.toml").write_text(text)

    async def start(self, *args: str, **pipes: Any) -> asyncio.subprocess.Process:
        return await asyncio.create_subprocess_exec(
            self.python, *python_module("pool")[1:], *args, env=self._env, cwd=self.folder, **pipes
        )

    async def run(self, *args: str) -> str:
        process = await self.start(*args, stdout=asyncio.subprocess.PIPE, stderr=asyncio.subprocess.PIPE)
        output, errors = await process.communicate()
        require(process.returncode == 0, f"`pool {' '.join(args)}` failed:\n{output.decode()}{errors.decode()}")
        return output.decode()

    @contextlib.asynccontextmanager
    async def up(self, gpus: int, backend: str = "--stub", flags: Sequence[str] = ()) -> AsyncIterator[None]:
        with (self.folder / "up.log").open("a") as log:
            self.process = await self.start(
                "up", *([backend, str(gpus)] if gpus else []), *flags, stdout=log, stderr=log
            )
        try:
            first = json.loads(await self.run("status", "--wait", "300", "--json"))
            self.url, self._ops_url, self._run = first["url"], first["ops_url"], (self.folder / "state/run").resolve()
            async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(force_close=True, limit=0)) as self.session:
                yield
        finally:
            with contextlib.suppress(ProcessLookupError):
                self.process.terminate()
            await self.process.wait()
        await self.until(lambda: not self.engines(), "an engine outlived the pool")

    async def status(self) -> Status:
        async with self.session.get(f"{self._ops_url}/status") as response:
            return await response.json()

    async def until(self, condition: Callable[[], object], otherwise: str) -> None:
        deadline = time.monotonic() + 120
        while not condition():
            require(time.monotonic() < deadline, otherwise)
            await asyncio.sleep(0.1)

    async def until_status(self, condition: Callable[[Status], object]) -> Status:
        deadline = time.monotonic() + 120
        while not condition(status := await self.status()):
            require(time.monotonic() < deadline, f"the pool did not recover: {status}")
            await asyncio.sleep(0.1)
        return status

    def ledger_rows(self) -> dict[str, sqlite3.Row]:
        with contextlib.closing(sqlite3.connect(self.folder / "state/ledger.db")) as database:
            database.row_factory = sqlite3.Row
            return {row["id"]: row for row in database.execute("SELECT * FROM requests")}

    def family(self) -> list[psutil.Process]:
        pool = psutil.Process(self.process.pid)
        return [pool, *pool.children(recursive=True)]

    def engines(self) -> set[int]:
        """Every live engine of this pool, whoever its parent is by now."""
        commands = {each.pid: each.info["cmdline"] or [""] for each in psutil.process_iter(["cmdline"])}
        ours = (
            pid for pid, args in commands.items() if args[0] == self.python and args[-1].startswith(f"{self._run}/")
        )
        return {pid for pid in ours if commands[pid][-2] == "--uds" and is_running(pid)}

    @contextlib.asynccontextmanager
    async def traffic(self, models: list[str], rate: float) -> AsyncIterator[list[Call]]:
        """Poisson arrivals of answers that take about a second, a quarter of them unstreamed. Nothing is retried."""
        calls: list[Call] = []

        async def arrive() -> None:
            while True:
                await asyncio.sleep(random.expovariate(rate))
                body = {"model": random.choice(models), "max_tokens": 60, "ignore_eos": True}
                body["messages"] = [{"role": "user", "content": f"{random.random()} " + "word " * 100}]
                if random.random() < 0.75:
                    body |= {"stream": True, "stream_options": {"include_usage": True}}
                calls.append(call := Call(time.monotonic(), body))
                tasks.create_task(self.send(call))

        async with asyncio.TaskGroup() as tasks:
            arriving = tasks.create_task(arrive())
            yield calls
            arriving.cancel()

    async def send(self, call: Call) -> None:
        documents, heard_at = [], None
        try:
            async with self.session.post(
                f"{self.url}/v1/chat/completions", json=call.body, headers=self.headers
            ) as response:
                call.id, call.replica = response.headers["x-request-id"], response.headers.get("x-pool-replica")
                async for line in response.content:
                    if line.startswith((b"data: {", b"{")):
                        documents.append(json.loads(line.removeprefix(b"data: ")))
                        now = time.monotonic()
                        call.longest_pause_s, heard_at = max(call.longest_pause_s, now - (heard_at or now)), now
            _judge(call, documents)
        except aiohttp.ClientError:
            call.failure = "cut"
        call.ended_at = time.monotonic()


def _judge(call: Call, documents: list[dict[str, Any]]) -> None:
    if "error" in (last := documents[-1]):
        call.failure = last["error"]["code"]
    elif not last.get("usage") or len({(each["id"], each["created"]) for each in documents}) > 1:
        call.failure = "cut"
    else:
        parts = [choice.get("delta") or choice["message"] for each in documents for choice in each["choices"]]
        text = "".join(part.get("content") or "" for part in parts)
        call.answer = text, last["usage"]["prompt_tokens"], last["usage"]["completion_tokens"]
