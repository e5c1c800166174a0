"""Keeps the recent events for the dashboard: the pool's warnings, its commands, and each change of a GPU's state."""

import logging
import time
from collections import deque
from collections.abc import Mapping

from msgspec import Struct

MAX_EVENTS = 100
MAX_TEXT = 1000


class Event(Struct, frozen=True):
    at: float  # Unix time
    level: str  # info, warning or error
    text: str


class Journal(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.INFO)
        self.events: deque[Event] = deque(maxlen=MAX_EVENTS)
        self._states: Mapping[str, str] = {}

    def emit(self, record: logging.LogRecord) -> None:
        self.add(record.getMessage().removeprefix("ERROR: "), record.levelname.lower())

    def add(self, text: str, level: str = "info") -> None:
        self.events.append(Event(time.time(), level, text[:MAX_TEXT]))

    def follow(self, states: Mapping[str, str]) -> None:
        """Takes each GPU's present state, and adds one event for all the GPUs that changed to the same state."""
        changed = {name: state for name, state in states.items() if self._states.get(name) != state}
        for state in dict.fromkeys(changed.values()):
            self.add(f"{', '.join(name for name in changed if changed[name] == state)}: {state}")
        self._states = states
