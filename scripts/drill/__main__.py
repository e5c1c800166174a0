"""Runs a failure drill on a temporary stub pool, and exits 1 if it fails. docs/benchmarks.md describes the drills."""

import argparse
import asyncio
import shutil
import sys
import tempfile
from pathlib import Path

import agents
import bad_engines
import batch
import catalog
import changes
import faults
import ledger
import stalls
import upgrades
from rig import DrillError, Rig

parser = argparse.ArgumentParser(description=__doc__)
names = "faults bad-engines stalls changes grow interrupted ledger agents slices upgrades catalog batch"
parser.add_argument("drill", choices=names.split())
parser.add_argument(
    "--count", type=int, help="how many engine faults (default 100), interruptions (8) or upgrades (10)"
)
args = parser.parse_args()
if args.count is not None and not 1 <= args.count <= 1000:
    parser.error("--count takes 1 to 1,000")

rig = Rig(Path(tempfile.mkdtemp(prefix="drill-")))
drills = {
    "agents": lambda: agents.overload(rig),
    "batch": lambda: batch.drill(rig),
    "catalog": lambda: catalog.drill(rig),
    "slices": lambda: agents.slices(rig),
    "faults": lambda: faults.drill(rig, args.count or 100),
    "bad-engines": lambda: bad_engines.drill(rig),
    "changes": lambda: changes.under_load(rig),
    "stalls": lambda: stalls.drill(rig),
    "ledger": lambda: ledger.drill(rig),
    "upgrades": lambda: upgrades.drill(rig, args.count or 10),
    "grow": lambda: changes.grow(rig),
    "interrupted": lambda: changes.interrupted(rig, args.count or 8),
}
try:
    asyncio.run(drills[args.drill]())
except* DrillError as errors:
    sys.exit(f"Failed: {errors.exceptions[0]}\nThe logs are in {rig.folder}.")
shutil.rmtree(rig.folder)
