"""A worker's questions to the control plane, and their answers."""

import asyncio
import itertools
from collections.abc import Callable
from typing import Any
from weakref import WeakValueDictionary

import msgspec

from router import errors
from router.questions import Ask, Keep, Question, Reply

ANSWER_TIMEOUT_S = 20.0
OPEN_FOR_A_KEY = 4  # a key's further questions wait here, so that they delay no other key's


class ControlLink:
    def __init__(self, send: Callable[[Ask], None], keep: Callable[[Keep], None]) -> None:
        self.keep = keep
        self._send = send
        self._serials = itertools.count()
        self._pending: dict[int, asyncio.Future[Reply]] = {}
        self._turns = WeakValueDictionary[str, asyncio.Semaphore]()

    async def ask(self, key: str, question: Question, answer_type: Any, subject: str) -> Any:
        """Returns the answer, or raises a 429 or a 503. `subject` names the store, for the error's code."""
        serial = next(self._serials)
        future = self._pending[serial] = asyncio.Future[Reply]()
        try:
            async with (
                asyncio.timeout(ANSWER_TIMEOUT_S),
                self._turns.setdefault(key, asyncio.Semaphore(OPEN_FOR_A_KEY)),
            ):
                self._send(Ask(serial, question))
                reply = await future
        except TimeoutError:
            reply = Reply(serial, None)
        finally:
            del self._pending[serial]
        if reply.is_busy:
            raise errors.overloaded(f"earlier questions to its {subject} are still being answered")
        if reply.answer is None:
            raise errors.unreadable_store(subject)
        return msgspec.msgpack.decode(reply.answer, type=answer_type)

    def on_reply(self, reply: Reply) -> None:
        if (future := self._pending.get(reply.serial)) and not future.done():
            future.set_result(reply)
