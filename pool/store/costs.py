"""Stores learned step costs in costs.json. Each entry records its model and GPU, and applies only to that setup."""

from pathlib import Path
from typing import Annotated

from msgspec import Meta, Struct

from pool.store import versioned

VERSION = 1
MAX_ENTRIES = 1000
WELL_TIMED_TOKENS = 100_000  # with fewer timed tokens, the router's cautious initial guess still skews the costs

Seconds = Annotated[float, Meta(ge=0, le=1000)]


class Setup(Struct, frozen=True):
    model: str
    source: str
    vllm_args: tuple[str, ...]
    backend: str
    card: str
    memory_bytes: Annotated[int, Meta(gt=0, le=1 << 50)]


class UnitCosts(Struct, frozen=True):
    """Seconds per unit of engine work. The fields are in the same order as those of the router's `Work`."""

    step_s: Annotated[float, Meta(gt=0, le=1000)]
    stream_step_s: Seconds
    context_token_s: Seconds
    prompt_s: Seconds
    prompt_token_s: Seconds
    attended_pair_s: Seconds


class Learned(Struct, frozen=True):
    setup: Setup
    costs: UnitCosts
    timed_prompt_tokens: int
    day: str


class CostsFile(versioned.Versioned):
    learned: list[Learned]  # oldest first


def load(path: Path) -> list[Learned]:
    found = versioned.load(path, CostsFile, VERSION, "Delete it; a running pool learns its costs again")
    return found.learned if found else []


def update(path: Path, news: list[Learned]) -> None:
    """Merges new costs into the file. A short measurement does not replace a longer one."""
    entries = {each.setup: each for each in load(path)}
    for each in news:
        before = entries.get(each.setup)
        if not before or each.timed_prompt_tokens >= min(before.timed_prompt_tokens, WELL_TIMED_TOKENS):
            entries.pop(each.setup, None)
            entries[each.setup] = each
    versioned.save(path, CostsFile(VERSION, list(entries.values())[-MAX_ENTRIES:]))
