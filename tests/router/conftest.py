"""Runs the real router on real sockets. The test plays the clients and the engines, and advances the clock."""

import asyncio
import contextlib
import socket

import pytest
from msgspec.structs import replace

from router.channel import Channel
from router.protocol import Access, Command, KeySpec, ModelSpec, ReplicaSpec, RouterReport, Sla, Snapshot, Sync
from router.server import Router
from router.tenants.auth import digest_of
from tests.accounts import assert_settled
from tests.wire import DONE, END, STREAM_HEAD, Message, chunk, delta, post


def chat(content="Hi", **fields):
    return {"model": "m", "messages": [{"role": "user", "content": content}], **fields}


def key(name, **terms):
    """Returns a key whose secret is its name."""
    return KeySpec(name, digest_of(name.encode()), **terms)


def bearer(name):
    return f"authorization: Bearer {name}\r\n"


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
    def __init__(self, stack):
        self.now = 1000.0
        self.calls = asyncio.Queue()
        self._stack = stack
        self._records = []
        self._serial = 0

    async def start(self):
        listening = self._stack.enter_context(socket.create_server(("127.0.0.1", 0), backlog=1024))
        self.port = listening.getsockname()[1]
        ours, theirs = socket.socketpair()
        self.control = await Channel.over(ours, RouterReport)
        channel = await Channel.over(theirs, Command)
        self.router = Router(listening, channel, lambda: self.now)
        self.running = asyncio.create_task(self.router.run())
        for cleanup in (self.control.close, channel.close, self.router.listener.close, self.running.cancel):
            self._stack.callback(cleanup)
        self.a, self.b = await self.engine("a"), await self.engine("b")
        self.serve(ModelSpec("m", replicas=(self.a,)))

    def serve(self, *models, **sla):
        """Sets the models. With no SLA given, admission is off, because the fake engines have no realistic timing."""
        self._models = tuple(replace(it, sla=Sla(bool(sla), **sla)) for it in models)
        self.router.handle(Snapshot(self._models, access=self.router.state.auth.access))

    def allow(self, *keys, **access):
        self.router.handle(Snapshot(self._models, access=Access(**{"keys": keys} | access)))

    @property
    def admission(self):
        return self.router.catalog.models["m"].admission

    def circuit(self, name):
        return self.admission.fleet.candidates[name].breaker.state(self.now)

    def advance(self, seconds):
        self.now += seconds
        self.router.admit(self.now)
        self.router.tick(self.now)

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

    async def connect(self, data=b""):
        client = Peer(*await asyncio.open_connection("127.0.0.1", self.port))
        self._stack.callback(client.leave)
        client.send(data)
        return client

    async def ask(self, body, **options):
        """Sends a request that never reaches an engine, and returns the response."""
        return await (await self.connect(post(body, **options))).response()

    async def get(self, path, method="GET", headers=""):
        return await (await self.connect(f"{method} {path} HTTP/1.1\r\nhost: x\r\n{headers}\r\n".encode())).response()

    async def relay(self, body, engine_sends, **options):
        client, call = await self.send(body, **options)
        call.send(engine_sends)
        return await client.response()

    async def call(self):
        return await asyncio.wait_for(self.calls.get(), 20)

    async def send(self, body, **options):
        return await self.connect(post(body, **options)), await self.call()

    async def streaming(self, **fields):
        """Starts a stream, and returns once its first token has reached the client."""
        client, call = await self.send(chat(stream=True, **fields))
        call.begin(delta(content="first"))
        response = await client.head()
        assert await response.read_chunk() == delta(content="first")
        return client, call, response

    async def report(self):
        self._serial += 1
        self.control.send(Sync(self._serial))
        while True:
            report = await self.control.receive()
            self._records += report.records
            if report.serial == self._serial:
                return report

    async def records(self, count=1):
        """Waits for `count` requests to end, checks that they released everything, and returns their records."""
        async with asyncio.timeout(20):
            report = await self.report()
            while len(self._records) < count:
                report = await self.report()
        assert len({record.id for record in self._records}) == len(self._records) == count
        assert not any(load.in_flight for load in report.models.values())
        assert not self.router.state.exchanges
        assert not any(tenant.in_flight for tenant in self.router.state.auth._tenants.values())
        state = self.router.state
        assert state.body_budget.held_bytes == state.answer_budget.held_bytes == state.transcript_budget.held_bytes == 0
        assert not state.deliveries
        for model in self.router.catalog.models.values():
            assert_settled(model.admission)
        return self._records


@pytest.fixture
async def rig():
    with contextlib.ExitStack() as stack:
        rig = Rig(stack)
        await rig.start()
        yield rig
