"""Keeps a stream's events in case another replica must continue it. They are compressed, and read only then."""

from lz4.block import compress, decompress

from router.memory import Budget, Claim

MAX_KEPT_BYTES = 512 << 20  # for all streams and their requests; a stream that finds no room cannot be continued
LARGE_BYTES = 1 << 20
PAGE_BYTES = 4 << 10


def finds_room(claim: Claim, count: int) -> bool:
    """Adds to a claim, and returns whether it fits. Large claims get half the room, so a few cannot take it all."""
    return claim.add(count) <= MAX_KEPT_BYTES // (2 if claim.size > LARGE_BYTES else 1)


class Transcript:
    def __init__(self, budget: Budget) -> None:
        self.is_kept = True
        self._claim = Claim(budget)
        self._pages: list[bytes] = []
        self._page = bytearray()

    def add(self, events: bytes) -> None:
        if self.is_kept:
            page = self._page
            page += events
            if len(page) >= PAGE_BYTES:
                self._pages.append(packed := compress(page))
                page.clear()
                self.reserve(len(packed))

    def reserve(self, count: int) -> None:
        """Counts memory that a continuation would need, and drops the transcript if there is no room for it."""
        if self.is_kept and not finds_room(self._claim, count):
            self.drop()

    def events(self) -> bytes:
        return b"".join([*map(decompress, self._pages), self._page])

    def drop(self) -> None:
        self.is_kept, self._pages = False, []
        self._page.clear()
        self._claim.release()
