"""How many streams an engine runs at once. An unknown limit is inferred from requests that queued in the engine."""

import math

# One stream over the inferred limit is tried after this many starts. Each failed try costs a late first token, so the
# interval then doubles, up to the second number.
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
        """Records a first token. `streams` are now decoding; `queued` says that the newest had to wait for a slot."""
        self._starts += 1
        if queued:
            if self._found < math.inf:
                self._probe_after = min(2 * self._probe_after, PROBE_AFTER[1])
            self._found, self._starts = min(streams, self._found), 0
        elif streams > self._found and self._starts > self._probe_after:
            self._found, self._probe_after = math.inf, PROBE_AFTER[0]
