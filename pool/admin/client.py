"""How commands reach a running pool: a Unix socket that only its owner can open, and a connection for each order."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, TypeVar

from pool.admin.view import View
from pool.control.operations.messages import (
    Advice,
    CallOff,
    GetAdvice,
    GetStatus,
    GetView,
    News,
    Order,
    Question,
    Reply,
    Task,
)
from pool.domain.status import Status
from pool.errors import PoolError
from pool.store.folder import StateFolder
from router.channel import Channel

ANSWER_TIMEOUT_S = 10.0

T = TypeVar("T")
Caller = Channel[Status | View | Advice | News | Reply, Order]


class NotRunningError(PoolError):
    def __init__(self, state: StateFolder) -> None:
        super().__init__(f"No pool is running from {state.path}. Start one with `pool up`, or set POOL_STATE_DIR.")


@contextlib.asynccontextmanager
async def listening(state: StateFolder, handle: Callable[[Order, Caller], Awaitable[None]]) -> AsyncIterator[None]:
    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        # Python 3.11 prints a traceback for a handler that ends as cancelled.
        with contextlib.suppress(asyncio.CancelledError), contextlib.closing(Caller(reader, writer, Order)) as caller:
            if order := await caller.receive():
                await handle(order, caller)

    with contextlib.closing(await asyncio.start_unix_server(answer, state.control_socket)):
        state.control_socket.chmod(0o600)  # its folder is private already
        yield


async def ask(state: StateFolder, order: Question, timeout_s: float = ANSWER_TIMEOUT_S) -> Status:
    return await _answer(state, order, Status, timeout_s)


async def view(state: StateFolder, timeout_s: float) -> View:
    return await _answer(state, GetView(), View, timeout_s)


async def advice(state: StateFolder) -> Advice:
    return await _answer(state, GetAdvice(), Advice, ANSWER_TIMEOUT_S)


async def carry_out(state: StateFolder, task: Task, on_news: Callable[[News], None], call_off: asyncio.Event) -> Reply:
    await ask(state, GetStatus())  # a task may take any time, so only this finds a pool that is suspended
    async with _calling(state, task, News | Reply) as channel:
        waiting = asyncio.create_task(call_off.wait())
        waiting.add_done_callback(lambda _: channel.send(CallOff()))
        try:
            while isinstance(message := await channel.receive(), News):
                on_news(message)
        finally:
            waiting.cancel()
    if message is None:
        raise PoolError(
            f"The pool stopped before `pool {task.command}` was done, or it is of an older version. "
            "Start it again, see `pool status`, and repeat the command."
        )
    reply: Reply = message
    return reply


async def _answer(state: StateFolder, order: Order, kind: type[T], timeout_s: float) -> T:
    try:
        async with asyncio.timeout(timeout_s), _calling(state, order, kind) as channel:
            answer: T | None = await channel.receive()
    except TimeoutError:
        raise PoolError(f"The pool at {state.path} did not answer. Is `pool up` suspended?") from None
    if answer is None:
        raise NotRunningError(state)
    return answer


@contextlib.asynccontextmanager
async def _calling(state: StateFolder, order: Order, receives: Any) -> AsyncIterator[Channel[Order, Any]]:
    try:
        streams = await asyncio.open_unix_connection(state.control_socket)
    except PermissionError:
        raise PoolError(f"The pool at {state.path} belongs to another user. Run this as that user.") from None
    except OSError:
        raise NotRunningError(state) from None
    with contextlib.closing(Channel[Order, Any](*streams, receives)) as channel:
        channel.send(order)
        yield channel
