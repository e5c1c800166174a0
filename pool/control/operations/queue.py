"""Runs operations one at a time. An operation that fails, is cancelled or misses its deadline is rolled back."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Awaitable, Callable

from pool.control.operations.messages import Options, Phase, Result
from pool.control.operations.operation import Operation
from pool.control.operations.transaction import Context, Transaction
from pool.errors import PoolError
from pool.store.audit import THE_POOL, Actor

MAX_OPERATIONS = 100  # The queue remembers this many operations, and accepts no more unfinished ones.
BACKGROUND = Options(deadline_s=2 * 3600)
FORCED_ROLLBACK_S = 10.0  # Once a forced command is waiting, a rollback must end within this time.

Work = Callable[[Transaction], Awaitable[Result]]

log = logging.getLogger(__name__)


class OperationQueue:
    def __init__(self, context: Context, on_end: Callable[[Operation], None]) -> None:
        self.operations: dict[str, Operation] = {}  # The oldest comes first.
        self.started = asyncio.Event()  # No operation runs before the pool has placed its models.
        self._context = context
        self._on_end = on_end
        self._lock = asyncio.Lock()
        self._tasks: dict[Operation, asyncio.Task[None]] = {}
        self._is_closed = False

    @property
    def is_idle(self) -> bool:
        return self.started.is_set() and not self._tasks

    def require_open(self) -> None:
        if self._is_closed:
            raise PoolError("The pool is stopping. Start it again with `pool up`.")
        if len(self._tasks) >= MAX_OPERATIONS:
            raise PoolError(f"{MAX_OPERATIONS} operations are already waiting. Try again when some have ended.")

    def submit(
        self, name: str, work: Work, options: Options = BACKGROUND, actor: Actor = THE_POOL, *, resumed_id: str = ""
    ) -> Operation:
        """`resumed_id` names an operation that the version before an upgrade began."""
        self.require_open()
        if options.overrides_others:
            self.cancel_background()
            for other in (other for other in self._tasks if other.phase is Phase.ROLLING_BACK):
                other.shorten_deadline(self._context.clock() + FORCED_ROLLBACK_S)
        operation = Operation(name, options, self._context.clock() + options.deadline_s, options is BACKGROUND, actor)
        operation.id = resumed_id or operation.id
        if not self.is_idle:
            ahead = next((other.title for other in self._tasks if self.started.is_set()), "the start of the pool")
            operation.report_waiting_for(ahead)
        if len(self.operations) >= MAX_OPERATIONS:
            del self.operations[next(old.id for old in self.operations.values() if old not in self._tasks)]
        self.operations[operation.id] = operation
        self._tasks[operation] = asyncio.create_task(self._run(operation, work))
        return operation

    async def run_background(self, name: str, work: Work) -> Operation:
        """Runs an operation for one of the pool's own controllers, and returns it once it has ended."""
        operation = self.submit(name, work)
        await operation.ended.wait()
        return operation

    def cancel(self, operation: Operation) -> None:
        if operation.can_be_cancelled and operation.phase in (Phase.QUEUED, Phase.RUNNING):
            operation.is_cancelled = True
            operation.shorten_deadline(self._context.clock())

    def cancel_background(self) -> None:
        for operation in self._tasks:
            if operation.is_background:
                self.cancel(operation)

    async def close(self) -> None:
        """Ends all operations with no rollback. The next start begins from the committed state."""
        self._is_closed = True
        await asyncio.sleep(0)  # A task that is cancelled before its first step could not record its end.
        for task in self._tasks.values():
            task.cancel()
        await asyncio.gather(*self._tasks.values(), return_exceptions=True)

    async def _run(self, operation: Operation, work: Work) -> None:
        operation.error = PoolError(f"The pool stopped before {operation.name} was done. Start it, and try again.")
        try:
            async with contextlib.AsyncExitStack() as turn:
                transaction = None
                try:
                    async with _before_deadline(operation):
                        await self.started.wait()
                        await turn.enter_async_context(self._lock)
                        transaction = self._begin(operation)
                        result = await work(transaction)
                    await transaction.commit()  # It is outside the deadline, so that it is never left half done.
                    operation.result, operation.error = result, None
                except Exception as error:
                    failure = _explain(operation, error)
                    if transaction and (outcome := await self._roll_back(operation, transaction)):
                        failure.args = (f"{failure}\n{outcome}",)
                    operation.error = failure
        finally:
            failed = Phase.CANCELLED if operation.is_cancelled else Phase.FAILED
            operation.phase = failed if operation.error else Phase.SUCCEEDED
            del self._tasks[operation]
            operation.ended.set()
            self._on_end(operation)

    def _begin(self, operation: Operation) -> Transaction:
        operation.phase, operation.has_started = Phase.RUNNING, True
        for waiting in (other for other in self._tasks if other.phase is Phase.QUEUED):
            waiting.report_waiting_for(operation.title)
        return Transaction(self._context, operation)

    async def _roll_back(self, operation: Operation, transaction: Transaction) -> str:
        is_hurried = any(other.options.overrides_others and other.phase is Phase.QUEUED for other in self._tasks)
        limit_s = FORCED_ROLLBACK_S if is_hurried else transaction.rollback_limit_s()
        operation.phase, operation.deadline = Phase.ROLLING_BACK, self._context.clock() + limit_s
        try:
            async with _before_deadline(operation):
                await transaction.roll_back()
        except TimeoutError:
            pass
        except Exception:
            log.exception("The rollback of %s failed, so its remaining steps are undone at once.", operation.name)
        return " ".join(filter(None, (await transaction.finish_rollback(), transaction.irreversible_note)))


@contextlib.asynccontextmanager
async def _before_deadline(operation: Operation) -> AsyncIterator[None]:
    try:
        async with asyncio.timeout_at(operation.deadline) as operation.timeout:
            yield
    finally:
        operation.timeout = None


def _explain(operation: Operation, error: Exception) -> PoolError:
    if isinstance(error, PoolError):
        return error
    if isinstance(error, TimeoutError):
        limit = f"It did not finish within its deadline of {operation.options.deadline_s:g} s."
        return PoolError("It was called off." if operation.is_cancelled else limit)
    log.error("%s failed", operation.name, exc_info=error)
    return PoolError(f"{operation.name} failed: {error!r}.")
