"""Mixed requests, with cancels and engine kills. The ledger must agree with what the clients were told."""

import asyncio
import itertools
import json
import os
import random
import signal
from collections import Counter
from collections.abc import AsyncIterator
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from rig import Rig, require

REQUESTS = 10_000
USERS = 24
KILL_EVERY_S = 5
LEAVING_SHARE = 0.15
CATALOG = """
[pool]
router_workers = 4
[models.chat-7b-fp4]
min_gpus = 3
price = { input = 0.12, cached_input = 0.0375, output = 0.3 }
[models.embed-1b]
task = "embed"
price = { input = 0.02 }
"""
NANO_A_TOKEN = {"chat-7b-fp4": (120, Fraction(75, 2), 300), "embed-1b": (20, 20, 0)}


@dataclass
class Told:
    key: str
    path: str
    body: dict[str, Any]
    id: str | None = None  # unknown if the client left before the headers
    replica: str | None = None  # the one on which the answer began
    usage: tuple[int, int, int] | None = None
    left: bool = False

    def has_moved(self, rows: dict[str, Any]) -> bool:
        return bool(self.id and self.usage and rows[self.id]["replica"] != self.replica)


async def drill(rig: Rig) -> None:
    rig.write_catalog(CATALOG)
    keys = {name: json.loads(await rig.run("keys", "create", name, "--json"))["key"] for name in "abcd"}
    await rig.run("keys", "set", "c", "--rpm", "2000")
    await rig.run("keys", "set", "d", "--concurrency", "1")
    calls: list[Told] = []

    async def user() -> None:
        while len(calls) < REQUESTS:
            calls.append(told := Told(random.choice("abcd"), *_request()))
            await _call(rig, told, keys[told.key], LEAVING_SHARE)

    async with rig.up(4):
        users, kills = asyncio.gather(*(user() for _ in range(USERS))), 0
        while not (await asyncio.wait([users], timeout=KILL_EVERY_S))[0]:
            if len(engines := rig.engines()) > 2:
                os.kill(random.choice(list(engines)), signal.SIGKILL)
                kills += 1
        await users
        workers = (await rig.status())["router"]["workers"]
        require(len(workers) == 4, f"the router's workers are {workers}")
    totals = json.loads(await rig.run("usage", "--by", "key", "--json"))["rows"]
    rows = rig.ledger_rows()
    _audit(calls, rows, totals)
    outcomes = dict(Counter(row["outcome"] for row in rows.values()))
    exact = sum(told.usage is not None for told in calls)
    print(f"{len(rows):,} rows after {kills} kills: {outcomes}. All {exact:,} usages that were told agree.")
    logged = map(json.loads, (rig.folder / "state/logs/requests.log").read_text().splitlines())
    _require_one_at_a_time(
        [line for line in logged if line["key"] == "d"], sum(it["key"] == "d" for it in rows.values())
    )
    moved = [told for told in calls if told.has_moved(rows)]
    require(moved, "no kill met a stream that could be continued, so run the drill again")
    async with rig.up(4):
        for told in moved:
            await _compare_with_undisturbed(rig, told, keys["a"])
    estimates = sum(rows[told.id]["estimated"] for told in moved)
    print(f"All {len(moved)} continued streams have an undisturbed run's counts; {estimates} are marked as estimates.")


def _require_one_at_a_time(rows: list[Any], expected: int) -> None:
    """A request runs from when it is sent to its engine until it ends. Only the request log has the upload's time."""
    require(len(rows) == expected, f"the request log has {len(rows):,} of the key's {expected:,} requests")
    spans = sorted(
        (row["ended_at"] - row["duration_s"] + row["upload_s"] + row["queue_s"], row["ended_at"])
        for row in rows
        if row["outcome"] == "completed"
    )
    limited = sum(row["outcome"] == "limited" for row in rows)
    overlaps = [(first, second) for first, second in itertools.pairwise(spans) if second[0] < first[1]]
    require(spans and limited and not overlaps, f"a key with a concurrency of 1 had these at once: {overlaps}")
    print(f"A key with a concurrency of 1 had {len(spans):,} answers, never two at once, and {limited:,} refusals.")


async def _compare_with_undisturbed(rig: Rig, told: Told, key: str) -> None:
    """Compares the prompt and output tokens. The cached part differs from run to run."""
    await _call(rig, again := Told("a", told.path, told.body), key, leaving_share=0)
    require(told.usage and again.usage and told.usage[::2] == again.usage[::2], f"{told} differs from {again.usage}")


def _audit(calls: list[Told], rows: dict[str, Any], totals: list[dict[str, Any]]) -> None:
    sent, kept = Counter(told.key for told in calls), Counter(row["key"] for row in rows.values())
    require(sent == kept, f"{sent} were sent, and the ledger has {kept}")
    for told in (told for told in calls if told.id):
        row = rows[told.id]
        usage = row["prompt_tokens"], row["cached_tokens"], row["completion_tokens"]
        if told.usage:
            require((usage, row["key"]) == (told.usage, told.key), f"{told} has {dict(row)}")
            # An engine that dies in mid-stream never reports its cached tokens.
            require(not row["estimated"] or told.has_moved(rows), f"{told} has only an estimate: {dict(row)}")
        elif not told.left:
            require(not any(usage) and not row["cost_nano_usd"], f"{told} was billed: {dict(row)}")
        if any(usage):
            fresh, cached, output = NANO_A_TOKEN[row["model"]]
            cost = (usage[0] - usage[1]) * fresh + usage[1] * cached + usage[2] * output
            require(row["cost_nano_usd"] == int(cost + Fraction(1, 2)), f"{dict(row)} should cost {cost}")
    for total in totals:
        own = [row for row in rows.values() if row["key"] == total["key"]]
        require(total["requests"] + total["refused"] + total["failed"] == len(own), f"{total} miscounts")
        for column in ("prompt_tokens", "cached_tokens", "completion_tokens", "cost_nano_usd"):
            require(total[column] == sum(row[column] for row in own), f"{total} is not the sum of its {column}")


async def _call(rig: Rig, told: Told, key: str, leaving_share: float) -> None:
    patience = asyncio.timeout(None)

    async def upload() -> AsyncIterator[bytes]:
        yield json.dumps(told.body).encode()
        if random.random() < leaving_share:  # only from here, or it might leave before the pool has heard of it
            patience.reschedule(asyncio.get_running_loop().time() + random.uniform(0.001, 0.15))

    try:
        async with (
            patience,
            rig.session.post(f"{rig.url}/v1/{told.path}", data=upload(), headers={"x-api-key": key}) as response,
        ):
            told.id, text = response.headers["x-request-id"], await response.text()
            told.replica = response.headers.get("x-pool-replica")
    except TimeoutError:
        told.left = True
        return
    documents = [
        json.loads(each) for each in [it[6:] for it in text.splitlines() if it.startswith("data: {")] or [text]
    ]
    if not any("error" in each for each in documents):
        usages = (each.get("response", each).get("usage") for each in reversed(documents))
        told.usage = _tokens(next(filter(None, usages)))


def _request() -> tuple[str, dict[str, Any]]:
    text = "shared " * random.choice((0, 200)) + f"{random.random()} " + "word " * random.randrange(100)
    turns, length, stream = [{"role": "user", "content": text}], random.randint(1, 40), random.random() < 0.6
    common = {"model": "chat-7b-fp4" if random.random() < 0.99 else "unknown", "stream": stream}
    usage = {"stream_options": {"include_usage": True}} if stream else {}
    return random.choice(
        [
            (
                "chat/completions",
                common | usage | {"messages": turns, "max_tokens": length, "n": random.choice((1, 2))},
            ),
            ("completions", common | usage | {"prompt": text, "max_tokens": length}),
            ("responses", common | {"input": turns, "max_output_tokens": length}),
            ("messages", common | {"messages": turns, "max_tokens": length}),
            ("embeddings", {"model": "embed-1b", "input": [text, "more"], "dimensions": 8}),
        ]
    )


def _tokens(usage: dict[str, Any]) -> tuple[int, int, int]:
    if "cache_read_input_tokens" in usage:
        cached = usage["cache_read_input_tokens"]
        return usage["input_tokens"] + cached + usage["cache_creation_input_tokens"], cached, usage["output_tokens"]
    if "input_tokens" in usage:
        return usage["input_tokens"], usage["input_tokens_details"]["cached_tokens"], usage["output_tokens"]
    cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0)
    return usage["prompt_tokens"], cached, usage.get("completion_tokens", 0)
