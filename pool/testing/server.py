"""Runs the real router and an instant stub engine in one process. Files are kept in a temporary folder."""

import asyncio
import socket
import tempfile
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import get_args

import msgspec
from aiohttp import web
from msgspec.structs import replace

from pool.config.schema import PoolTable
from pool.engines.stub.answers import ServedModel
from pool.engines.stub.api import Api
from pool.engines.stub.engine import Engine
from pool.engines.stub.scheduler import Limits, Scheduler
from pool.engines.stub.script import Script
from pool.engines.stub.timing import Timing, Work
from pool.errors import PoolError
from pool.sizing.shape import from_name
from pool.store.folder import StateFolder
from pool.store.responses import ResponseStore
from router.authority.server import Authority
from router.batches.runner import BatchRunner
from router.channel import Channel, channel_pair
from router.http.listener import raise_file_limit
from router.protocol import (
    AuthorityCommand,
    AuthorityReport,
    ModelSpec,
    ReplicaSpec,
    Sla,
    Snapshot,
    Software,
    Stop,
    Storage,
    Task,
    WorkerCommand,
    WorkerReport,
)
from router.questions import CostsOf, Reply, SpendingOf
from router.worker.server import Worker

HOST = "127.0.0.1"
BACKLOG = 2048
CONTEXT_LENGTH = 262_144
EMBEDDING_WIDTH = 1024
FILES_BYTES = round(PoolTable().files_gb_per_key * 1e9)


class _Instant(Timing):
    def step_s(self, work: Work) -> float:
        return 0.0


@asynccontextmanager
async def serving(port: int, script: Script) -> AsyncIterator[dict[str, str]]:
    """Serves the stub and yields its URLs. Leaving the block ends any requests that are still running."""
    raise_file_limit()
    with _listen(port) as listening, tempfile.TemporaryDirectory(prefix="pool-stub-") as folder:
        async with _engines(script) as snapshot, _router(listening, snapshot, StateFolder(Path(folder))):
            url = _url(listening)
            yield {"url": url, "openai_base_url": f"{url}/v1", "anthropic_base_url": url}


@asynccontextmanager
async def _engines(script: Script) -> AsyncIterator[Snapshot]:
    """Starts one stub model for each task, and yields the router's snapshot. Each model accepts any name."""
    engine = Engine(Scheduler(_Instant(from_name("stub")), Limits(kv_tokens=8 * CONTEXT_LENGTH)), "stub")
    async with AsyncExitStack() as stack:
        stack.callback(asyncio.create_task(engine.run()).cancel)
        models = []
        for task in get_args(Task):
            served = ServedModel("", "stub", CONTEXT_LENGTH, EMBEDDING_WIDTH, True, False, pooling=task != "generate")
            app = Api(engine, served, script=script).application()
            runner = web.AppRunner(app, access_log=None, handler_cancellation=True)
            await runner.setup()
            stack.push_async_callback(runner.cleanup)
            await web.SockSite(runner, listening := _listen(0), backlog=BACKLOG).start()
            replicas = (ReplicaSpec(task, "stub", _url(listening), served_name="", software=Software.SCRIPTED_STUB),)
            models.append(ModelSpec(f"stub-{task}", task, (), Sla(False), replicas, context_length=CONTEXT_LENGTH))
        yield Snapshot(tuple(models), {model.task: model.name for model in models})


@asynccontextmanager
async def _router(listening: socket.socket, snapshot: Snapshot, folder: StateFolder) -> AsyncIterator[None]:
    """Runs the authority, one worker and the batch runner on this event loop."""

    async def dial() -> socket.socket:
        ours, theirs = socket.socketpair()
        await authority.attach(theirs)
        return ours

    to_authority, of_authority = await channel_pair(AuthorityReport, AuthorityCommand)
    to_worker, of_worker = await channel_pair(WorkerReport, WorkerCommand)
    to_runner, of_runner = await channel_pair(WorkerReport, WorkerCommand)
    authority, responses = Authority(None, of_authority), ResponseStore(folder.responses, PoolTable)
    workers = Worker(listening, of_worker, dial), BatchRunner(of_runner, dial)
    authority.handle(replace(snapshot, created=int(time.time()), storage=Storage(str(folder.path), FILES_BYTES)))
    async with asyncio.TaskGroup() as tasks:
        serving = [tasks.create_task(worker.run()) for worker in workers]
        for work in (
            authority.run(),
            _discard(to_authority),
            _answer(to_worker, responses),
            _answer(to_runner, responses),
        ):
            tasks.create_task(work)
        await workers[0].is_configured.wait()
        yield
        for worker in workers:
            worker.handle(Stop(grace_s=0))
        await asyncio.wait(serving)
        for channel in (to_authority, to_worker, to_runner):
            channel.close()
    await responses.close()


async def _discard(reports: Channel[AuthorityCommand, AuthorityReport]) -> None:
    """Reports would pile up if nobody read them."""
    async for _ in reports:
        pass


async def _answer(reports: Channel[WorkerCommand, WorkerReport], responses: ResponseStore) -> None:
    """Plays the control plane. There is no ledger, so nothing has been spent."""
    async for report in reports:
        if report.keep:
            responses.keep(report.keep)
        if ask := report.ask:
            answer = {} if isinstance(ask.question, CostsOf | SpendingOf) else (await responses.answer(ask.question))[0]
            reports.send(Reply(ask.serial, msgspec.msgpack.encode(answer)))


def _listen(port: int) -> socket.socket:
    try:
        return socket.create_server((HOST, port), backlog=BACKLOG)
    except OSError as error:
        cause = (error.strerror or "").partition(" (")[0]
        raise PoolError(f"Cannot listen on port {port}: {cause}. Choose another with --port; 0 picks one.") from None


def _url(sock: socket.socket) -> str:
    return f"http://{HOST}:{sock.getsockname()[1]}"
