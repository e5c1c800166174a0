"""The object through which a test controls the stub. pytest always loads this module, so its imports are light."""

import json
import os
from typing import IO, Any

from pool.errors import PoolError


class PoolStub:
    """The value of the `pool_stub` fixture: the stub's base URLs, and methods to script its replies."""

    def __init__(self, orders: IO[str], answers: IO[str]) -> None:
        self._stdin = orders
        self._stdout = answers
        urls = self._receive()
        self.openai_base_url: str = urls["openai_base_url"]
        self.anthropic_base_url: str = urls["anthropic_base_url"]

    def reply(self, **keys: Any) -> None:
        """Adds a reply for this test, with the keys of a [[reply]] table. A mistake raises ValueError."""
        self._send("add", keys)

    def load(self, path: str | os.PathLike[str]) -> None:
        """Adds a file's replies for this test. A mistake raises ValueError."""
        self._send("load", os.path.abspath(path))

    def reset(self) -> None:
        """Forgets all replies, as happens after each test."""
        self._send("reset", None)

    def _send(self, verb: str, value: object) -> None:
        print(json.dumps([verb, value]), file=self._stdin, flush=True)
        if mistake := self._receive():
            raise ValueError(mistake)

    def _receive(self) -> Any:
        if line := self._stdout.readline():
            return json.loads(line)
        raise PoolError("gpu-pool's stub has exited. The captured stderr says why.")
