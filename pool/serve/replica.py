"""The class that Ray Serve runs for each replica."""

from pathlib import Path

from pool.node.engine_process import EngineProcess, ReplicaFiles


class ServeReplica:
    """Runs one engine.

    Serve stops retrying a constructor that keeps failing, but always restarts a replica that fails its health check.
    So the constructor does not wait for the engine, and `check_health` reports a failed start.
    """

    def __init__(self, run: str, name: str) -> None:
        self._engine = EngineProcess(ReplicaFiles(Path(run), name))

    def check_health(self) -> None:
        if not self._engine.is_running():
            raise RuntimeError("the engine has exited")

    def __del__(self) -> None:
        self._engine.stop()
