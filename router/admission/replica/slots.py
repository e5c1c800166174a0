"""How many streams an engine runs at once. Where that is not known, a request that had to queue in it tells."""

import math

# One more stream is tried after this many starts, twice as many each time that it fails and costs a late first token.
PROBE_AFTER = (12, 200)


class Slots:
    def __init__(self, known: int | None) -> None:
        self._known = known
        self._found = math.inf
        self._starts = 0
        self._probe_after = PROBE_AFTER[0]

    @property
    def count(self) -> float:
        return self._known or self._found + (self._starts >= self._probe_after)

    def note_start(self, streams: int, queued: bool) -> None:
        """`streams` now decode. `queued`: the newest had to wait for another to end."""
        self._starts += 1
        if queued:
            if self._found < math.inf:
                self._probe_after = min(2 * self._probe_after, PROBE_AFTER[1])
            self._found, self._starts = min(streams, self._found), 0
        elif streams > self._found and self._starts > self._probe_after:
            self._found, self._probe_after = math.inf, PROBE_AFTER[0]
