"""Answers the workers' questions about the ledger and the stored responses."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

import msgspec

from pool.errors import PoolError
from pool.store.key_watcher import KeyWatcher
from pool.store.ledger_writer import LedgerWriter
from pool.store.responses import ResponseStore
from router.questions import Ask, CostsOf, Question, Reply, SpendingOf

MAX_COST_QUERIES = 32


class _BusyError(Exception):
    pass


@dataclass
class Answerer:
    ledger_writer: LedgerWriter
    key_watcher: KeyWatcher
    responses: ResponseStore
    hear_other_workers: Callable[[], Awaitable[None]]  # The asker has sent its own news with its question.
    bill_batches: Callable[[], Awaitable[None]]
    _cost_queries: int = 0

    async def reply(self, ask: Ask) -> Reply:
        try:
            return Reply(ask.serial, msgspec.msgpack.encode(await self._answer(ask.question)))
        except (PoolError, _BusyError) as error:
            return Reply(ask.serial, None, isinstance(error, _BusyError))

    async def _answer(self, question: Question) -> object:
        if isinstance(question, CostsOf):
            return await self._costs(question)
        if isinstance(question, SpendingOf):
            await self._catch_up()
            return self.key_watcher.spent(question.key)
        answer, is_whole = await self.responses.answer(question)
        if is_whole:
            return answer
        await self.hear_other_workers()  # The response may have ended a moment ago, on another worker.
        return (await self.responses.answer(question))[0]

    async def _costs(self, question: CostsOf) -> dict[str, int]:
        if self._cost_queries >= MAX_COST_QUERIES:
            raise _BusyError
        self._cost_queries += 1
        try:
            await self._catch_up()
            return await self.ledger_writer.costs(question.key, question.request_ids)
        finally:
            self._cost_queries -= 1

    async def _catch_up(self) -> None:
        await self.hear_other_workers()
        await self.bill_batches()
