"""How many streams a replica may run at once.

Besides the engine's own limit there are two that need no forecast, because they come from requests that went wrong.
They bound the harm from an engine that the cost model does not describe.
"""

import math

from router.admission import tuning


class Slots:
    def __init__(self, known: int | None, is_vllm: bool) -> None:
        self._known = known or math.inf
        # An engine that is not vLLM may show no progress at all, so its limit starts low and rises as answers prove it.
        self._unqueued = math.inf if known or is_vllm else tuning.FIRST_SLOTS
        self._has_queued = False
        self._paced = math.inf  # with more streams, the steps were slower than the pace

    @property
    def count(self) -> float:
        return min(self._known, self._unqueued)

    @property
    def certain_count(self) -> float:
        """The limit on streams if it is known or was observed, and otherwise infinity."""
        return self.count if self._has_queued else self._known

    @property
    def paced_count(self) -> float:
        return self._paced

    def note_start(self, streams: int, queued: bool, is_fresh: bool) -> None:
        """Records that a request started as one of `streams`. `queued` says that it had to wait in the engine.

        The news is not fresh if it came with the end of an unstreamed answer, and the limit then rises more slowly.
        """
        if queued and self._known == math.inf:
            self._unqueued, self._has_queued = max(int(min(streams, self._unqueued)), 1), True
        elif streams + 1 > self._unqueued and self._has_queued:
            self._unqueued += 1 / tuning.SLOT_RETRY_STARTS
        elif streams > 0.9 * self._unqueued and not self._has_queued:
            self._unqueued += 1 if is_fresh else tuning.UNSEEN_SLOT_GROWTH

    def note_too_slow(self, streams: int) -> None:
        self._paced = max(min(streams - 1, self._paced), 1)

    def note_end(self, streams_left: int) -> None:
        """Lets the limit on paced streams rise again: slowly while it binds, and at once when the replica is idle."""
        self._paced = self._paced + 1 / (tuning.PACE_RETRY_ROUNDS * self._paced) if streams_left else math.inf
