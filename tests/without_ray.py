"""python tests/without_ray.py ARGS: the `pool` command, with a thread in place of each Ray Serve replica.

Ray takes ten seconds to start, so only the tests of Ray itself use it. Everything else in the pool is real here.
"""

import threading
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import psutil

from pool import cli
from pool.serve import launcher
from pool.serve.replica import ServeReplica


class ThreadCluster:
    def __init__(self, folder):
        self.head = self.driver = SimpleNamespace(run=lambda: None)
        self.problem = ""
        self._run, self._deleted = str(folder.run), {}
        self._starts, self._lock = 0, threading.Lock()

    def publish(self, names):
        for name in names - self._deleted.keys():
            self._deleted[name] = threading.Event()
            threading.Thread(target=self._keep_running, args=[name], daemon=True).start()
        for name in self._deleted.keys() - names:
            self._deleted[name].set()

    def processes(self):
        engines = []
        for child in psutil.Process().children():
            with suppress(psutil.Error):  # Another child may be exiting.
                engines += [child] if "--uds" in child.cmdline() else []
        return engines

    def _keep_running(self, name):
        deleted = self._deleted[name]
        while not deleted.is_set():
            if not self._may_start():
                deleted.wait(0.05)
                continue
            replica = ServeReplica(self._run, name)
            while replica._engine.is_running() and not deleted.wait(0.05):
                pass
            deleted.wait(0.5)  # Serve also takes a while to replace a replica.

    def _may_start(self):
        """See Pool.allow_engines."""
        with self._lock:
            limit = Path("allowed-engines")
            may_start = not limit.exists() or self._starts < int(limit.read_text() or 0)
            self._starts += may_start
            return may_start


if __name__ == "__main__":
    launcher.Cluster = ThreadCluster
    cli.main()
