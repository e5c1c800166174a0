#!/usr/bin/env python3
"""Writes a month of 10 million requests through the real ledger, and times `pool usage`. It needs 2 GB of disk."""

import argparse
import os
import random
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

from pool.store import ledger
from router.protocol import Outcome, Record, Usage

REQUESTS, KEYS, MODELS, DAYS = 10_000_000, 200, 10, 30
BATCH = 50_000
TARGET_S = 2.0


def fill(path: Path) -> None:
    began_at, usage = time.time() - DAYS * ledger.DAY_S, Usage(1200, 512, 250)
    keys, models = [f"customer-{n}" for n in range(KEYS)], [f"model-{n}" for n in range(MODELS)]
    with closing(ledger.for_writing(path)) as book:
        for start in range(0, REQUESTS, BATCH):
            entries = ledger.Entries()
            for index in range(start, start + BATCH):
                at = began_at + index * DAYS * ledger.DAY_S / REQUESTS
                record = Record(f"{int(at * 1000):012x}{index:020x}", Outcome.COMPLETED, random.choice(models))
                record.key, record.ended_at, record.usage, record.cost_nano = random.choice(keys), at, usage, 176_760
                record.route, record.replica = "/v1/chat/completions", "GPU-57ab000000000001"
                record.queue_s, record.ttft_s, record.duration_s = 0.01, 0.3, 7.1
                entries.add(record)
            book.write(entries)


argparse.ArgumentParser(description=__doc__).parse_args()
with tempfile.TemporaryDirectory() as folder:
    fill(path := Path(folder, "ledger.db"))
    print(f"{REQUESTS:,} requests of {KEYS} keys to {MODELS} models take {path.stat().st_size / 1e9:.2f} GB.")
    times = []
    for flags in ([], ["--json"], ["--csv"], ["--by", "key"]):
        started = time.monotonic()
        command = [sys.executable, "-m", "pool", "usage", *flags]
        lines = subprocess.check_output(command, env=os.environ | {"POOL_STATE_DIR": folder}).count(b"\n")
        times.append(time.monotonic() - started)
        print(f"pool usage {' '.join(flags)}: {times[-1]:.2f} s, {lines:,} lines")
sys.exit(max(times) > TARGET_S)
