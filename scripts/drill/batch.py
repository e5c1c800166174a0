"""A batch of 50,000 lines and 200 MB runs while the pool is killed five times, and each of its other parts once."""

import asyncio
import contextlib
import json
import os
import random
import signal
import time
from collections import Counter
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import psutil
from rig import Rig, require

LINES, LINE_BYTES, KILLS = 50_000, 4000, 5
MAX_GROWTH_MB = 100
CREDIT_USD = 2.705  # The batch costs about $2.70, so counting a hundred lines twice would stop it.
CATALOG = '[models."m-1b"]\nprice = { input = 0.1, output = 0.4, flex_discount = 0.5 }\n'
PARTS = ("router.batches", "router.authority", "router.worker", "pool.engines.stub")


async def drill(rig: Rig) -> None:
    rig.write_catalog(CATALOG)
    key = json.loads(await rig.run("keys", "create", "acme", "--credit", str(CREDIT_USD), "--json"))["key"]
    rig.headers, peaks = {"authorization": f"Bearer {key}"}, Counter[str]()
    for start in range(KILLS + 1):
        async with rig.up(2):
            if not start:
                await _until(rig, warm_up := await _submit(rig, 1), 1)
                before, began_at = _peaks(rig), time.monotonic()
                batch = await _submit(rig, LINES)
            target = round((start + 1) / (KILLS + 1) * LINES)
            if start < len(PARTS):
                await _until(rig, batch, target - LINES // 12)
                peaks |= _peaks(rig)
                os.kill(next(it.pid for it in rig.family() if _role(it) == PARTS[start]), signal.SIGKILL)
            batch = await _until(rig, batch, target)
            peaks |= _peaks(rig)
            print(
                f"{batch['request_counts']['completed']:,} lines after {time.monotonic() - began_at:.0f} s.", flush=True
            )
            if start < KILLS:
                rig.process.kill()
            else:
                results = [it async for it in _results(rig, batch["output_file_id"])]
                account = await _get(rig, "/v1/key")
                peaks |= _peaks(rig)

    rows = {its_id: row for its_id, row in rig.ledger_rows().items() if row["batch"] != warm_up["id"]}
    billed_nano = sum(row["cost_nano_usd"] for row in rig.ledger_rows().values())
    (total,) = json.loads(await rig.run("usage", "--by", "tier", "--json"))["rows"]
    growth = {role: (peaks[role] - before[role]) / 1e6 for role in before}
    print(f"{len(results):,} results and {len(rows):,} charges, for ${billed_nano / 1e9}.")
    print("Growth in MB:", ", ".join(f"{role} {mb:.0f}" for role, mb in Counter(growth).most_common(8)))
    require(sorted(custom_id for custom_id, *_ in results) == list(range(LINES)), "a line has no result, or two")
    require(len(rows) == LINES and total["requests"] == LINES + 1, "a line has no charge, or two")
    require(
        all(rows[its_id]["prompt_tokens"] == tokens for _, its_id, tokens in results), "a charge is not its result's"
    )
    require(
        total["cost_nano_usd"] == billed_nano == round((CREDIT_USD - account["credit_usd"]) * 1e9), "the sums differ"
    )
    require(max(growth.values()) <= MAX_GROWTH_MB, f"a process grew by over {MAX_GROWTH_MB} MB")


async def _submit(rig: Rig, count: int) -> dict[str, Any]:
    with (path := rig.folder / "input.jsonl").open("w") as file:
        file.writelines(map(_line, range(count)))
    with path.open("rb") as file:
        async with rig.session.post(
            f"{rig.url}/v1/files", data={"purpose": "batch", "file": file}, headers=rig.headers
        ) as it:
            upload = await it.json()
    require(upload["bytes"] == count * LINE_BYTES, f"the upload failed: {upload}")
    new = {"input_file_id": upload["id"], "endpoint": "/v1/chat/completions", "completion_window": "24h"}
    async with rig.session.post(f"{rig.url}/v1/batches", json=new, headers=rig.headers) as it:
        return await it.json()


def _line(number: int) -> str:
    """Each line asks about one of 200 documents."""
    text = f"Document {random.randrange(200):03}. " * 200 + f"Question {number}: PAD"
    body = {"model": "m-1b", "max_tokens": 4, "messages": [{"role": "user", "content": text}]}
    line = json.dumps({"custom_id": str(number), "method": "POST", "url": "/v1/chat/completions", "body": body}) + "\n"
    return line.replace("PAD", ("why " * LINE_BYTES)[: LINE_BYTES - len(line) + 3])


async def _get(rig: Rig, path: str) -> dict[str, Any]:
    async with rig.session.get(rig.url + path, headers=rig.headers) as response:
        return await response.json()


async def _until(rig: Rig, batch: dict[str, Any], lines: int) -> dict[str, Any]:
    """Waits until that many lines are completed. If those are all, it waits for the batch's end."""
    deadline = time.monotonic() + 900
    while True:
        counts = (batch := await _get(rig, f"/v1/batches/{batch['id']}"))["request_counts"]
        require(not (counts["failed"] or batch["errors"]) and time.monotonic() < deadline, f"the batch failed: {batch}")
        if batch["status"] == "completed" or counts["total"] > lines <= counts["completed"]:
            return batch
        await asyncio.sleep(0.1)


async def _results(rig: Rig, file_id: str) -> AsyncIterator[tuple[int, str, int]]:
    async with rig.session.get(f"{rig.url}/v1/files/{file_id}/content", headers=rig.headers) as response:
        async for line in response.content:
            answer = (result := json.loads(line))["response"]
            yield int(result["custom_id"]), answer["request_id"], answer["body"]["usage"]["prompt_tokens"]


def _role(process: psutil.Process) -> str:
    command = process.cmdline() or [""]
    return command[command.index("-m") + 1] if "-m" in command else Path(command[0]).name.rpartition(":")[2]


def _peaks(rig: Rig) -> Counter[str]:
    """Returns the most memory that any process of each kind has ever had."""
    peaks = Counter[str]()
    for process in rig.family():
        with contextlib.suppress(psutil.Error, OSError, IndexError):
            kib = Path(f"/proc/{process.pid}/status").read_text().split("VmHWM:")[1].split()[0]
            peaks |= Counter({_role(process): int(kib) * 1024})
    return peaks
