"""A worker's questions to the control plane, and their answers."""

import asyncio
import itertools
from collections.abc import Callable
from contextlib import suppress
from typing import Any
from weakref import WeakValueDictionary

import msgspec

from router import errors
from router.questions import Ask, Keep, Question, Reply

ANSWER_TIMEOUT_S = 20.0
BYTES_PER_S = 50e6  # a key asks each store one question at a time, and pauses after a large answer, for other keys


class ControlLink:
    def __init__(self, send: Callable[[Ask], None], keep: Callable[[Keep], None]) -> None:
        self.keep = keep
        self._send = send
        self._serials = itertools.count()
        self._pending: dict[int, asyncio.Future[Reply]] = {}
        self._turns = WeakValueDictionary[tuple[str, str], asyncio.Lock]()

    async def ask(self, key: str, question: Question, answer_type: Any, subject: str) -> Any:
        """Returns the answer, or raises a 429 or a 503. `subject` names the store, for the error's code."""
        turn, reply = self._turns.setdefault((key, subject), asyncio.Lock()), Reply(next(self._serials), None)
        with suppress(TimeoutError):
            async with asyncio.timeout(ANSWER_TIMEOUT_S):
                await turn.acquire()
                try:
                    future = self._pending[reply.serial] = asyncio.Future[Reply]()
                    self._send(Ask(reply.serial, question))
                    reply = await future
                finally:
                    del self._pending[reply.serial]
                    asyncio.get_running_loop().call_later(len(reply.answer or b"") / BYTES_PER_S, turn.release)
        if reply.is_busy:
            raise errors.overloaded(f"earlier questions to its {subject} are still being answered")
        if reply.answer is None:
            raise errors.unreadable_store(subject)
        return msgspec.msgpack.decode(reply.answer, type=answer_type)

    def on_reply(self, reply: Reply) -> None:
        if (future := self._pending.get(reply.serial)) and not future.done():
            future.set_result(reply)
