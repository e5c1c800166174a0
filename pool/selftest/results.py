"""The results of a self-test. These fields are its JSON, and programs rely on them."""

from collections.abc import Iterable
from typing import Self

from msgspec import Struct

from pool.node.preflight.report import Level


class Check(Struct, frozen=True):
    name: str
    result: Level
    detail: str
    cure: str = ""
    figures: dict[str, float | None] = {}
    quoted: str = ""  # Text that may come from an engine's log, and so may hold a prompt. A report leaves it out.


class Results(Struct, frozen=True):
    passed: bool  # No check failed.
    simulated: bool  # The engines are stubs, so no figure is that of a GPU.
    checks: list[Check]

    @classmethod
    def of(cls, checks: list[Check], simulated: bool) -> Self:
        return cls(all(check.result is not Level.FAILED for check in checks), simulated, checks)


def severity(level: Level) -> int:
    return list(Level).index(level)


def worst(levels: Iterable[Level]) -> Level:
    return max(levels, key=severity, default=Level.NOT_RUN)
