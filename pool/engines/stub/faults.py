"""Faults that can be planted in a stub engine, to see how the pool deals with them."""

import math
import time
from enum import StrEnum

from pool.errors import PoolError

VARIABLE = "POOL_STUB_FAULTS"
STALL_S = 200.0
SLOWDOWN = 10
LONG_PROMPT_TOKENS = 2048


class EngineFault(StrEnum):
    GARBAGE = "garbage"  # Every token is "!" and every score is NaN, as when a kernel overflows.
    LONG_GARBAGE = "garbage-when-long"
    BROKEN_TOOLS = "broken-tools"  # A tool call comes back as text, as with the wrong parser.
    NO_PREFIX_CACHE = "no-prefix-cache"
    SMALL_CACHE = "small-cache"
    SLOW = "slow"
    STALL = "stall"  # One step takes STALL_S, as when a kernel is compiled.
    HANG = "hang"


class Faults:
    def __init__(self, setting: str = "") -> None:
        """`setting` is a list such as "slow,garbage@30", where a number gives the seconds until the fault appears."""
        self._due_at: dict[EngineFault, float] = {}
        for name, _, after_s in (each.partition("@") for each in setting.replace(",", " ").lower().split()):
            if name not in list(EngineFault) or not (after_s or "0").isdecimal():
                raise PoolError(f"{VARIABLE} takes FAULT or FAULT@SECONDS, with one of {', '.join(EngineFault)}")
            self._due_at[EngineFault(name)] = time.monotonic() + int(after_s or 0)

    def __contains__(self, fault: EngineFault) -> bool:
        return fault in self._due_at and time.monotonic() >= self._due_at[fault]

    def garbles(self, prompt_tokens: int) -> bool:
        return EngineFault.GARBAGE in self or (EngineFault.LONG_GARBAGE in self and prompt_tokens > LONG_PROMPT_TOKENS)

    def step_s(self, healthy_s: float) -> float:
        return SLOWDOWN * healthy_s if EngineFault.SLOW in self else healthy_s

    def pause_s(self) -> float:
        """Returns how long the engine stands still before its next step."""
        if EngineFault.STALL in self:
            del self._due_at[EngineFault.STALL]
            return STALL_S
        return math.inf if EngineFault.HANG in self else 0
