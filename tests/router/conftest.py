"""Runs the real router on real sockets. The test plays the clients and the engines, and advances the clock."""

import asyncio
import contextlib
import socket

import msgspec
import pytest
from msgspec.structs import replace

from router.authority.server import Authority
from router.channel import channel_pair
from router.http.listener import Handoff
from router.lag import LagMeter
from router.protocol import (
    Access,
    AuthorityCommand,
    AuthorityReport,
    Expect,
    KeySpec,
    ModelSpec,
    ReplicaSpec,
    Sla,
    Snapshot,
    Stop,
    Sync,
    WorkerCommand,
    WorkerReport,
)
from router.questions import Reply
from router.tenants.auth import digest_of
from router.worker.server import Worker
from tests.accounts import assert_settled
from tests.wire import DONE, END, STREAM_HEAD, Message, chunk, delta, post


def chat(content="Hi", **fields):
    return {"model": "m", "messages": [{"role": "user", "content": content}], **fields}


def key(name, **terms):
    """Returns a key whose secret is its name."""
    return KeySpec(name, digest_of(name.encode()), **terms)


def bearer(name):
    return f"authorization: Bearer {name}\r\n"


async def settle():
    """Runs the event loop until the workers and the authority have had each other's messages."""
    for _ in range(16):
        await asyncio.sleep(0)


class Peer:
    def __init__(self, reader, writer):
        self.reader, self.writer = reader, writer
        self.send = writer.write

    async def head(self):
        return await asyncio.wait_for(Message.read_head(self.reader), 20)

    async def response(self):
        return await asyncio.wait_for((await self.head()).read_body(), 20)

    async def is_closed(self):
        with contextlib.suppress(ConnectionError):
            await asyncio.wait_for(self.reader.read(), 20)
        return True

    def leave(self):
        self.writer.transport.abort()


class EngineCall(Peer):
    """A request as the engine received it, with methods to send the engine's answer."""

    def __init__(self, reader, writer, request, engine):
        super().__init__(reader, writer)
        self.request, self.engine = request, engine

    def begin(self, *events):
        self.send(STREAM_HEAD + b"".join(map(chunk, events)))

    def emit(self, *events):
        self.send(b"".join(map(chunk, events)))

    def finish(self, *events):
        self.send(b"".join(map(chunk, (*events, DONE))) + END)

    async def is_closed(self):
        await asyncio.wait_for(self.closed.wait(), 20)
        return True


class Rig:
    """An authority and its workers. Each worker has a port of its own, so that a test can choose between them."""

    def __init__(self, stack):
        self.now = 1000.0
        self.calls = asyncio.Queue()
        self.workers = []
        self._stack = stack
        self._records = []
        self._serial = 0
        self._snapshot = Snapshot(())
        self._handoff = Handoff(*map(stack.enter_context, socket.socketpair(type=socket.SOCK_DGRAM)))
        self._has_authority = asyncio.Event()

    async def start(self):
        self.a, self.b = await self.engine("a"), await self.engine("b")
        await self.start_authority()
        self.worker = await self.add_worker()
        self.port, self.control, self.running = self.worker.port, self.worker.control, self.worker.running
        await self.serve(ModelSpec("m", replicas=(self.a,)))

    async def start_authority(self, expected=(), memory=b""):
        self._reports, channel = await channel_pair(AuthorityReport, AuthorityCommand)
        self.authority = Authority(None, channel, lambda: self.now)
        self.authority.handle(Expect(list(expected), memory))
        self.authority.handle(self._snapshot)
        self._admitting = asyncio.create_task(self.authority.run())
        for cleanup in (self._reports.close, channel.close, self._admitting.cancel):
            self._stack.callback(cleanup)
        self._has_authority.set()

    async def kill_authority(self):
        self._has_authority.clear()
        self.authority.handle(Stop(0))
        for link in self.authority.workers:
            link.channel.close()
        await settle()

    async def renew_authority(self):
        """Replaces the authority as an upgrade does."""
        self._has_authority.clear()
        self.authority.handle(Stop(0, has_successor=True))
        while (report := await self._reports.receive()).memory is None:
            pass
        await self.start_authority(memory=report.memory)
        await settle()

    async def add_worker(self):
        async def dial():
            await self._has_authority.wait()
            ours, theirs = map(self._stack.enter_context, socket.socketpair())
            await self.authority.attach(theirs)
            return ours

        listening = self._stack.enter_context(socket.create_server(("127.0.0.1", 0), backlog=1024))
        control, channel = await channel_pair(WorkerReport, WorkerCommand)
        worker = Worker(listening, channel, dial, self._handoff, lambda: self.now)
        worker.state.lag = LagMeter(lambda: 1.0)  # a busy test machine must not make the worker shed
        worker.port, worker.control = listening.getsockname()[1], control
        worker.running = asyncio.create_task(worker.run())
        for cleanup in (control.close, channel.close, worker.listener.close, worker.link.close, worker.running.cancel):
            self._stack.callback(cleanup)
        await control.receive()
        self.workers.append(worker)
        return worker

    async def serve(self, *models, **sla):
        """Sets the models. With no SLA given, admission is off, because the fake engines have no realistic timing."""
        await self._publish(models=tuple(replace(it, sla=Sla(bool(sla), **sla)) for it in models))

    async def allow(self, *keys, **access):
        await self._publish(access=Access(**{"keys": keys} | access))

    async def _publish(self, **changes):
        self._snapshot = replace(self._snapshot, **changes)
        self.authority.handle(self._snapshot)
        await settle()

    @property
    def admission(self):
        return self.authority.state.models.by_name["m"].admission

    def circuit(self, name):
        return self.admission.fleet.candidates[name].breaker.state(self.now)

    async def advance(self, seconds):
        await settle()
        for worker in self.workers:
            worker.link.flush()
        await settle()
        self.now += seconds
        self.authority.admit()
        for worker in self.workers:
            await worker.check(self.now)
        await settle()
        self.authority.check()
        await settle()

    async def engine(self, name, **options):
        async def accept(reader, writer):
            closed = asyncio.Event()
            self._stack.callback(writer.close)
            with contextlib.suppress(asyncio.IncompleteReadError, ConnectionError):
                while True:
                    call = EngineCall(reader, writer, await (await Message.read_head(reader)).read_body(), name)
                    call.closed = closed
                    self.calls.put_nowait(call)
            closed.set()

        server = await asyncio.start_server(accept, "127.0.0.1", 0, backlog=1024, **options)
        self._stack.callback(server.close)
        scheme = "https" if options else "http"
        return ReplicaSpec(name, f"GPU-{name}", f"{scheme}://127.0.0.1:{server.sockets[0].getsockname()[1]}", "served")

    async def connect(self, data=b"", to=None):
        client = Peer(*await asyncio.open_connection("127.0.0.1", (to or self.worker).port))
        self._stack.callback(client.leave)
        client.send(data)
        return client

    async def ask(self, body, to=None, **options):
        """Sends a request that never reaches an engine, and returns the response."""
        return await (await self.connect(post(body, **options), to)).response()

    async def get(self, path, method="GET", headers=""):
        return await (await self.connect(f"{method} {path} HTTP/1.1\r\nhost: x\r\n{headers}\r\n".encode())).response()

    async def relay(self, body, engine_sends, **options):
        client, call = await self.send(body, **options)
        call.send(engine_sends)
        return await client.response()

    async def call(self):
        return await asyncio.wait_for(self.calls.get(), 20)

    async def send(self, body, to=None, **options):
        return await self.connect(post(body, **options), to), await self.call()

    async def streaming(self, to=None, headers="", **fields):
        """Starts a stream, and returns once its first token has reached the client."""
        client, call = await self.send(chat(stream=True, **fields), to, headers=headers)
        call.begin(delta(content="first"))
        response = await client.head()
        assert await response.read_chunk() == delta(content="first")
        await settle()
        return client, call, response

    async def answer(self, answer):
        """Answers the worker's next question to the control plane, and returns that question."""
        while not (ask := (report := await self.control.receive()).ask):
            self._records += report.records
        self.control.send(Reply(ask.serial, msgspec.msgpack.encode(answer)))
        return ask.question

    async def report(self, control=None):
        """Returns a fresh report of the authority, or of the worker with this channel."""
        await settle()
        control, self._serial = control or self._reports, self._serial + 1
        control.send(Sync(self._serial))
        while True:
            report = await control.receive()
            self._records += report.records
            if report.serial == self._serial:
                return report

    async def records(self, count=1):
        """Waits for `count` requests to end, checks that they released everything, and returns their records."""
        async with asyncio.timeout(20):
            while True:
                for worker in self.workers:
                    await self.report(worker.control)
                report = await self.report()
                if len(self._records) >= count:
                    break
        assert len({record.id for record in self._records}) == len(self._records) == count
        assert not any(load.in_flight for load in report.models.values())
        assert not any(quota.in_flight for quota in self.authority.state.quotas.by_digest.values())
        assert not any(link.requests for link in self.authority.workers)
        for state in (worker.state for worker in self.workers):
            assert not (state.exchanges or state.link.sessions)
            assert {it.held_bytes for it in (state.body_budget, state.answer_budget, state.transcript_budget)} == {0}
        for model in self.authority.state.models.by_name.values():
            assert_settled(model.admission)
        return self._records


@pytest.fixture
async def rig():
    with contextlib.ExitStack() as stack:
        rig = Rig(stack)
        await rig.start()
        yield rig
