"""An event loop whose clock jumps to the next timer, so that an hour of waiting takes no time."""

import asyncio
import math
import selectors


class VirtualTimeLoop(asyncio.SelectorEventLoop):
    """It does no I/O, and runs the calls meant for threads at once, so a test always runs the same way."""

    def __init__(self, resolution_s=0.05):
        self._now = 1000.0
        selector = selectors.SelectSelector()
        selector.select = self._advance
        super().__init__(selector)
        self._resolution_s = resolution_s

    def time(self):
        return self._now

    def run_in_executor(self, executor, function, *args):
        async def call():
            return function(*args)

        return self.create_task(call())

    def _advance(self, timeout):
        assert timeout is not None, "every task is waiting, and no timer is set"
        if timeout:
            self._now = math.ceil((self._now + timeout) / self._resolution_s - 1e-6) * self._resolution_s + 1e-9
        return []
