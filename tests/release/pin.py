"""Records what a release stores and offers. Run it with that release's Python, from a copy in that release's tree:

python -m tests.release.pin
"""

import json
import shutil
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

from pool.config.schema import Config
from tests.release import interface
from tests.release.interface import HELLO, RELEASE, SECRETS
from tests.running import Pool


def record_state(pool):
    """Leaves four GPUs: two serve, one is removed, and the one that `pool add-gpu` plugged in is quarantined."""
    shutil.copy(RELEASE / "models.toml", pool.folder)
    SECRETS["acme"] = pool.create_key("acme", "--rpm", "600", "--budget", "500")
    SECRETS["gone"] = pool.create_key("gone")
    with pool.up("--stub", "3"):
        pool.do("add-gpu")
    with pool.up("--stub", "3", "--plant", "3=corrupt-copies"):
        pool.do("remove-gpu", "2")
        for pool.key in SECRETS.values():
            for model in ("chat", "best", "other"):
                pool.client().chat.completions.create(model=model, messages=HELLO, max_tokens=8)
        pool.do("keys", "revoke", "gone")
    (RELEASE / "state").mkdir()
    for path in pool.state.glob("*.json"):
        shutil.copyfile(path, RELEASE / "state" / path.name)
    with closing(sqlite3.connect(pool.state / "ledger.db")) as ledger:
        ledger.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    shutil.copyfile(pool.state / "ledger.db", RELEASE / "state/ledger.db")
    (RELEASE / "secrets.json").write_text(json.dumps(SECRETS, indent=2) + "\n")
    (RELEASE / "usage.json").write_text(pool.do("usage", "--json"))


def record_interface(pool):
    interface.copy_state(pool)
    with pool.up("--stub", "3"):
        lines = interface.of_running_pool(pool)
    lines += [*interface.commands(), *interface.settings(Config)]
    (RELEASE / "interface.txt").write_text("".join(f"{line}\n" for line in sorted(set(lines))))


if __name__ == "__main__":
    for record in (record_state, record_interface):
        with tempfile.TemporaryDirectory() as folder:
            record(Pool(Path(folder)))
